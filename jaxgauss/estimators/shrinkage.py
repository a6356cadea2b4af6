"""Σ = (1 - s) S + s μ I, where μ is the mean variance of the sample covariance S."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic
from jaxgauss.kernels.factors import factor, ridge
from jaxgauss.linalg import rules
from jaxgauss.linalg.rules import safe_root


def mean_variance(root: Array, count: Array) -> Array:
    """μ, from a factor of the scatter. 1 in place of 0, to divide by."""
    level = factor.variance(root).mean(-1) / rules.nonzero(count)
    return rules.nonzero(level)


def intensity(rule: str, root: Array, count: Array, rows: Array, fourth: Array | None) -> Array:
    """s by Ledoit and Wolf's rule, or by oracle approximating shrinkage as scikit-learn has it.

    `count` is the weight of the `rows`, and `fourth` their weighted sum of (|x - mean|² / μ)².
    """
    size = root.shape[-2]
    distance = ridge.unevenness(root, count * mean_variance(root, count))
    squares = distance + size
    if rule == "oas":
        noise = (squares + size**2) / (rows + 1)
    else:
        assert fourth is not None
        noise = jnp.maximum(fourth / count - squares, 0) / rows
    share = jnp.where(noise >= distance, 1, noise / jnp.where(noise >= distance, 1, distance))
    return share if size > 1 else jnp.zeros_like(share)


def shrunk(structure: Covariance, share: Array) -> Covariance:
    """For independent coordinates."""
    if isinstance(structure, Isotropic):
        return structure
    variance, share = structure.variance(), share[..., None]
    return Diagonal(safe_root((1 - share) * variance + share * variance.mean(-1, keepdims=True)))


def shrunk_full(root: Array, unit: Array, share: Array) -> Full:
    """For S = unit² root rootᵀ, with any square root (..., p, m). No scaled copy is made."""
    target = unit * safe_root(share * factor.variance(root).mean(-1))
    deviation = jnp.broadcast_to(target[..., None], root.shape[:-1])
    return Full(ridge.factor(root, deviation, unit * safe_root(1 - share)))
