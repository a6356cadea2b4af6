"""The squared Bures distance, min |La - Lb Q|² over orthogonal Q, and its derivatives.

It equals tr(Σa + Σb - 2 (Σb^½ Σa Σb^½)^½), but as a sum of squares it has nothing to cancel.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.blocks import transpose
from jaxgauss.kernels.algebra.layout import to_lanes
from jaxgauss.kernels.algebra.products import flipped, product
from jaxgauss.kernels.distances import procrustes
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.routes import Route


def _lyapunov(route: Route, symmetric: Array, right: Array) -> Array:
    """X with H X + X H = `right`, for a semi-definite H. Where H leaves X free, it is zero."""
    times, fixed = partial(product, route), lax.stop_gradient(symmetric)
    values, axes = jnp.linalg.eigh(jnp.moveaxis(jnp.where(jnp.isfinite(fixed), fixed, 0), -1, 0))
    values, axes = values.T, jnp.moveaxis(axes, 0, -1)
    sums = values[:, None] + values[None]
    free = sums <= rules.rounding(sums) ** 2 * values[None, -1:]
    weights = jnp.where(free, 0, 1 / sums)

    def solve(_: Any, right: Array) -> Array:
        turned = times(times(flipped(axes), right), axes)
        return times(times(axes, weights * turned), transpose(axes))

    return lax.custom_linear_solve(
        lambda x: times(symmetric, x) + times(x, symmetric), right, solve, symmetric=True
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _aligned(route: Route, a: Array, b: Array) -> tuple[Array, Array]:
    return procrustes.align(route, a, b)[:2]


@_aligned.defjvp
def _aligned_jvp(route: Route, primals: Any, tangents: Any) -> Any:
    # M = BᵀA = Q H with H symmetric. Put dQ = Q Ω, with Ω skew. The skew part of Qᵀ dM = Ω H + dH
    # gives H Ω + Ω H = Qᵀ dM - dMᵀ Q. That divides by sums of singular values and not by their
    # differences, so repeated ones do no harm.
    (a, b), (d_a, d_b), times = primals, tangents, partial(product, route)
    turn, residual = _aligned(route, a, b)
    turned, moved = times(b, turn), times(d_b, turn)
    half = times(flipped(turned), d_a) + times(flipped(moved), a)
    spin = _lyapunov(route, times(flipped(turned), a), half - transpose(half))
    return (turn, residual), (times(turn, spin), d_a - moved - times(turned, spin))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bures(route: Route, a: Array, b: Array) -> Array:
    return procrustes.align(route, a, b)[2]


@_bures.defjvp
def _bures_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # At a minimum the change of Q does not count: with R = A - B Q, d|R|² = 2 <R, dA - dB Q>.
    (turn, residual), (d_a, d_b) = _aligned(route, *primals), tangents
    slope = residual * (d_a - product(route, d_b, turn))
    return (residual**2).sum((0, 1)), 2 * slope.sum((0, 1))


def _kernel(route: Route, a: Array, b: Array) -> list[Array]:
    route = route.for_products(a.shape[-1])
    return [_bures(route, to_lanes(route, a), to_lanes(route, b))[:, None, None]]


def squared_bures(a: Array, b: Array) -> Array:
    """For canonical factors `a` and `b`, (..., p, p)."""
    return run(_kernel, [a, b], [], [(1, 1)], size=a.shape[-1])[0][..., 0, 0]


def _independent_kernel(route: Route, a: Array, b: Array) -> list[Array]:
    return [((a - b) ** 2).sum(-1, keepdims=True)]


def squared_gap(a: Array, b: Array) -> Array:
    """Σ (a - b)², which is the same for standard deviations (..., p)."""
    spreads = [abs(a)[..., None, :], abs(b)[..., None, :]]
    return run(_independent_kernel, spreads, [], [(1, 1)], size=1)[0][..., 0, 0]
