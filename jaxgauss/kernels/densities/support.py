"""A Gaussian that may be singular, on the affine subspace that holds its mass.

The coordinates are first put in an order in which the free ones fix the rest with small
coefficients. So no answer depends on the order in which they came.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.primitive import run
from jaxgauss.kernels.densities import density, maps
from jaxgauss.kernels.factors import dependence, factor, roots
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.linalg import matmul, rules


def off_support(departure: Array, size: Array, deviation: Array | float) -> Array:
    """Whether a fixed coordinate's `departure` from what the others imply is more than rounding.

    That is the rounding of numbers of this `size`, or half the digits of the `deviation` that the
    others give it, since a covariance holds its root to no more.
    """
    noise = rules.rounding(departure)
    return abs(departure) > 4 * noise * size + noise**0.5 * deviation


def restricted(value: Array, fixed: Array, x: Array, departed: Array) -> Array:
    """`value`, which scored each `fixed` coordinate as a standard normal at 0, on the support."""
    outside = ((fixed & departed) | jnp.isinf(x)).any(-1)
    value = value + density.HALF_LOG_TWO_PI * fixed.sum(-1).astype(x.dtype)
    return jnp.where(outside & ~jnp.isnan(x).any(-1), -jnp.inf, value)


def _reorder_kernel(lower: Array) -> list[Array]:
    order = dependence.free_first(lower)
    return [
        dependence.reordered(lower, order, dependence.is_singular(lower)),
        order.astype(lower.dtype),
    ]


def _reordered(lower: Array, *points: Array) -> tuple[Any, ...]:
    """Which coordinates are fixed, the factor, its zero columns made unit ones, and the points."""
    size = lower.shape[-1]
    lower, order = run(_reorder_kernel, [lower], [], [(size, size), (1, size)])
    order, fixed = (
        lax.stop_gradient(order[..., 0, :]).astype(jnp.int32),
        lower.diagonal(0, -2, -1) == 0,
    )
    unit = jnp.where(fixed[..., None], _identity(lower), 0)
    return fixed, lower, unit, *(jnp.take_along_axis(a, order, -1, mode="clip") for a in points)


def _identity(lower: Array) -> Array:
    return jnp.eye(lower.shape[-1], dtype=lower.dtype)[(None,) * (lower.ndim - 2)]


def _gram_kernel(rows: Array, head: Array) -> list[Array]:
    return [roots.factor(Stack(head[0], rows, jnp.zeros_like(head[0])))]


def _gram_factor(rows: Array, zero: Array) -> Array:
    """The factor of `rows` `rows`ᵀ for independent rows, with a pivot of 1 for each `zero` one."""
    head = zero[..., None, :].astype(rows.dtype)
    return run(_gram_kernel, [rows, head], [], [(rows.shape[-2],) * 2])[0]


def log_prob(lower: Array, x: Array, mean: Array) -> Array:
    """With the pseudo-determinant, det(LᵀL) over the columns of L that are not zero."""
    fixed, lower, unit, x, mean = _reordered(lower, x, mean)
    white = density.whiten(lower + unit, x, mean)
    distance = (jnp.where(fixed, 0, white) ** 2).sum(-1)
    # Without a zero pivot the factor's own pivots are the more accurate.
    pivots = (a.diagonal(0, -2, -1) for a in (_gram_factor(lower.mT, fixed), lower))
    log_det = 2 * rules.logarithm(jnp.where(fixed.any(-1, keepdims=True), *pivots)).sum(-1)
    value = density.normal_log_density(distance, log_det, lower.shape[-1])
    lower, x, mean, distance = lax.stop_gradient((lower, x, mean, distance))
    size = maps.times(abs(factor.inverse(lower + unit)), abs(x) + abs(mean))
    deviation = abs(lower).max(-1) * jnp.sqrt(distance)[..., None]
    return restricted(value, fixed, x, off_support(white, size, deviation))


def distance(lower: Array, x: Array, mean: Array) -> Array:
    """Under the pseudo-inverse: the distance of the point of the support that is nearest to x."""
    fixed, lower, _, residual = _reordered(lower, x - mean)
    # L = (R₁ R₂ B)ᵀ with orthonormal rows in B. The second pass removes the error of the first.
    basis, inverses = lower.mT, []
    for _ in range(2):
        inverses.append(factor.inverse(_gram_factor(basis, fixed)))
        basis = matmul(inverses[-1], basis)
    source = maps.times(matmul(inverses[1], inverses[0]).mT, maps.times(basis, residual))
    # Without a zero pivot, substitution is the more accurate.
    singular = fixed.any(-1, keepdims=True)
    regular = jnp.where(singular[..., None], _identity(lower), lower)
    white = jnp.where(singular, source, density.whiten(regular, residual, jnp.zeros_like(mean)))
    magnitude = abs(residual).sum(-1) + 0 * lower[..., -1, -1]
    return density.overflowed((white**2).sum(-1), magnitude)
