"""Σ = (1 - s) S + s μ I, where μ is the mean variance of the sample covariance S."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic
from jaxgauss.covariances.base import embed_diagonal
from jaxgauss.kernels import ridge, rules
from jaxgauss.kernels.products import matmul
from jaxgauss.kernels.rules import safe_root


def mean_variance(root: Array, count: Array) -> Array:
    """μ, from a factor of the scatter. 1 in place of 0, to divide by."""
    level = (root**2).sum(-1).mean(-1) / rules.nonzero(count)
    return rules.nonzero(level)


def intensity(rule: str, root: Array, count: Array, fourth: Array | None) -> Array:
    """s by Ledoit and Wolf's rule, or by oracle approximating shrinkage as scikit-learn has it.

    `fourth` is the sum over rows of (|x - mean|² / μ)².
    """
    size = root.shape[-2]
    unit = root / jnp.sqrt(count * mean_variance(root, count))[..., None, None]
    # The smaller of the two products has the same eigenvalues, but for zeros.
    cov = matmul(unit, unit.mT) if size <= root.shape[-1] else matmul(unit.mT, unit)
    distance = ((cov - embed_diagonal(jnp.ones_like(cov[..., 0]))) ** 2).sum((-2, -1))
    distance = distance + (size - cov.shape[-1])
    squares = distance + size
    if rule == "oas":
        noise = (squares + size**2) / (count + 1)
    else:
        assert fourth is not None
        noise = jnp.maximum(fourth / count - squares, 0) / count
    share = jnp.where(noise >= distance, 1, noise / jnp.where(noise >= distance, 1, distance))
    return share if size > 1 else jnp.zeros_like(share)


def shrunk(structure: Covariance, share: Array) -> Covariance:
    """A full `structure` may hold any square root here, not only a triangle."""
    if isinstance(structure, Isotropic):
        return structure
    variance, share = structure.variance(), share[..., None]
    target = jnp.broadcast_to(share * variance.mean(-1, keepdims=True), variance.shape)
    if isinstance(structure, Diagonal):
        return Diagonal(safe_root((1 - share) * variance + target))
    assert isinstance(structure, Full)
    return Full(ridge.factor(safe_root(1 - share)[..., None] * structure.lower, safe_root(target)))
