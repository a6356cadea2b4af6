"""Σ = (1 - s) S + s μ I, where μ is the mean variance of the sample covariance S."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic
from jaxgauss.covariances.base import embed_diagonal
from jaxgauss.estimators.summary import safe_root
from jaxgauss.kernels import factor, update


def mean_variance(root: Array, count: Array) -> Array:
    """μ, from a factor of the scatter. 1 in place of 0, to divide by."""
    level = (root**2).sum(-1).mean(-1) / jnp.where(count == 0, 1, count)
    return jnp.where(level == 0, 1, level)


def intensity(rule: str, root: Array, count: Array, fourth: Array | None) -> Array:
    """s by Ledoit and Wolf's rule, or by oracle approximating shrinkage as scikit-learn has it.

    `fourth` is the sum over rows of (|x - mean|² / μ)².
    """
    size = root.shape[-1]
    cov = factor.covariance(root / jnp.sqrt(count * mean_variance(root, count))[..., None, None])
    distance = ((cov - embed_diagonal(jnp.ones_like(cov[..., 0]))) ** 2).sum((-2, -1))
    squares = distance + size
    if rule == "oas":
        noise = (squares + size**2) / (count + 1)
    else:
        assert fourth is not None
        noise = jnp.maximum(fourth / count - squares, 0) / count
    share = jnp.where(noise >= distance, 1, noise / jnp.where(noise >= distance, 1, distance))
    return share if size > 1 else jnp.zeros_like(share)


def shrunk(structure: Covariance, share: Array) -> Covariance:
    if isinstance(structure, Isotropic):
        return structure
    variance, share = structure.variance(), share[..., None]
    target = jnp.broadcast_to(share * variance.mean(-1, keepdims=True), variance.shape)
    if isinstance(structure, Diagonal):
        return Diagonal(safe_root((1 - share) * variance + target))
    kept = safe_root(1 - share)[..., None] * structure.factor()
    eye = jnp.eye(variance.shape[-1], dtype=variance.dtype)
    return Full(update.predict(kept, eye, embed_diagonal(safe_root(target))))
