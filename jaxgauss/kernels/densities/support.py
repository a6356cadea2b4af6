"""The density of a Gaussian that may be singular, on the affine subspace that holds its mass."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.densities import density, maps
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.moments.scatter import row_factor


def off_support(departure: Array, x: Array, mean: Array, terms: Array | float) -> Array:
    """Whether a fixed coordinate's `departure` from what the others imply is more than rounding.

    That is the rounding of x and the mean, or half the digits of the `terms` that imply it.
    """
    noise = rules.rounding(departure)
    return abs(departure) > 4 * noise * (abs(x) + abs(mean)) + noise**0.5 * terms


def restricted(
    value: Array, fixed: Array, x: Array, mean: Array, terms: Array, departure: Array
) -> Array:
    """`value`, which scored each `fixed` coordinate as a standard normal at 0, on the support."""
    outside = ((fixed & off_support(departure, x, mean, terms)) | jnp.isinf(x)).any(-1)
    value = value + density.HALF_LOG_TWO_PI * fixed.sum(-1).astype(x.dtype)
    return jnp.where(outside & ~jnp.isnan(x).any(-1), -jnp.inf, value)


def log_prob(lower: Array, x: Array, mean: Array) -> Array:
    """With the pseudo-determinant, det(LᵀL) over the columns of L that are not zero."""
    size = lower.shape[-1]
    fixed = lower.diagonal(0, -2, -1) == 0
    unit = _unit_columns(lower)
    white = density.whiten(lower + unit, x, mean)
    free = jnp.where(fixed, 0, white)
    root = row_factor(jnp.concatenate([lower, unit], axis=-2), definite=True)
    # Without a zero pivot the factor's own pivots are the more accurate.
    pivots = jnp.where(
        fixed.any(-1, keepdims=True), *(a.diagonal(0, -2, -1) for a in (root, lower))
    )
    volume = 2 * rules.logarithm(pivots).sum(-1)
    value = density.normal_log_density((free**2).sum(-1), volume, size)
    return restricted(value, fixed, x, mean, maps.times(abs(lower), abs(free)), white)


def distance(lower: Array, x: Array, mean: Array) -> Array:
    """Under the pseudo-inverse: the least |u|² among the u that bring L u closest to x - mean."""
    fixed = lower.diagonal(0, -2, -1) == 0
    unit = _unit_columns(lower)
    # The fixed rows of (L + unit)⁻¹ span the directions that are normal to the support.
    normals = jnp.where(fixed[..., None], factor.inverse(lower + unit), 0)
    root = row_factor(normals.mT, definite=True)
    basis = matmul(factor.inverse(root + (_identity(lower) - unit)), normals)
    residual = x - mean
    residual = jnp.where(
        fixed.any(-1, keepdims=True),
        residual - maps.times(basis.mT, maps.times(basis, residual)),
        residual,
    )
    white = density.whiten(lower + unit, residual, jnp.zeros_like(mean))
    return density.overflowed(
        (jnp.where(fixed, 0, white) ** 2).sum(-1), abs(x - mean).sum(-1) + 0 * lower[..., -1, -1]
    )


def _identity(lower: Array) -> Array:
    return jnp.eye(lower.shape[-1], dtype=lower.dtype)[(None,) * (lower.ndim - 2)]


def _unit_columns(lower: Array) -> Array:
    """The identity's columns in the places of the factor's zero columns."""
    return jnp.where(lower.diagonal(0, -2, -1)[..., None] == 0, _identity(lower), 0)
