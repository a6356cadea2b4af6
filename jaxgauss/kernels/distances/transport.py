"""The squared Bures distance, min |La - Lb Q|² over orthogonal Q, and its derivatives.

It equals tr(Σa + Σb - 2 (Σb^½ Σa Σb^½)^½), but as a sum of squares it has nothing to cancel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.primitive import run
from jaxgauss.kernels.distances import procrustes
from jaxgauss.kernels.factors.triangles import canonical_part
from jaxgauss.linalg import product, rules


def _lyapunov(symmetric: Array, right: Array) -> Array:
    """X with H X + X H = `right`, for a semi-definite H. Where H leaves X free, it is zero."""
    fixed = lax.stop_gradient(symmetric)
    values, axes = jnp.linalg.eigh(jnp.where(jnp.isfinite(fixed), fixed, 0))
    sums = values[:, None] + values[None]
    weights = jnp.where(sums <= rules.rounding(sums) ** 2 * values[-1], 0, 1 / sums)

    def solve(_: Any, right: Array) -> Array:
        return product(product(axes, weights * product(product(axes.T, right), axes)), axes.T)

    return lax.custom_linear_solve(
        lambda x: product(symmetric, x) + product(x, symmetric), right, solve, symmetric=True
    )


@jax.custom_jvp
def _aligned(a: Array, b: Array) -> tuple[Array, Array]:
    return procrustes.align(a, b)[:2]


@_aligned.defjvp
def _aligned_jvp(primals: Any, tangents: Any) -> Any:
    # M = BᵀA = Q H with H symmetric. Put dQ = Q Ω, with Ω skew. The skew part of Qᵀ dM = Ω H + dH
    # gives H Ω + Ω H = Qᵀ dM - dMᵀ Q. That divides by sums of singular values and not by their
    # differences, so repeated ones do no harm.
    (a, b), (d_a, d_b) = primals, tangents
    turn, residual = _aligned(a, b)
    turned, moved = product(b, turn), product(d_b, turn)
    half = product(turned.T, d_a) + product(moved.T, a)
    spin = _lyapunov(product(turned.T, a), half - half.T)
    return (turn, residual), (product(turn, spin), d_a - moved - product(turned, spin))


@jax.custom_jvp
def _bures(a: Array, b: Array) -> Array:
    return procrustes.align(a, b)[2]


@_bures.defjvp
def _bures_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # At a minimum the change of Q does not count: with R = A - B Q, d|R|² = 2 <R, dA - dB Q>.
    (turn, residual), (d_a, d_b) = _aligned(*primals), tangents
    slope = residual * (d_a - product(d_b, turn))
    return (residual**2).sum(), 2 * slope.sum()


def length(gap: Array, shape: Array) -> Array:
    """sqrt(|gap|² + shape). A NaN stays out of the gradient of what it shares with others."""
    gap = jnp.broadcast_to(gap, (*jnp.broadcast_shapes(gap.shape[:-1], shape.shape), gap.shape[-1]))
    raw = lax.stop_gradient((gap**2).sum(-1) + shape)
    finite = jnp.isfinite(raw)
    square = (jnp.where(finite[..., None], gap, 0) ** 2).sum(-1) + jnp.where(finite, shape, 0)
    return jnp.where(finite, rules.safe_root(square), raw)


def _kernel(a: Array, b: Array, mean: Array, other: Array) -> list[Array]:
    return [length(mean - other, _bures(canonical_part(a), canonical_part(b)))[:, None]]


def full(a: Array, b: Array, mean: Array, other: Array) -> Array:
    """The Wasserstein distance, from stored factors (..., p, p) and the two means."""
    return run(_kernel, [a, b], [mean, other], [(1,)])[0][..., 0]


def _independent_kernel(a: Array, b: Array) -> list[Array]:
    return [((a - b) ** 2).sum(-1, keepdims=True)]


def squared_gap(a: Array, b: Array) -> Array:
    """Σ (a - b)², which is the same for standard deviations (..., p)."""
    deviations = [abs(a)[..., None, :], abs(b)[..., None, :]]
    return run(_independent_kernel, deviations, [], [(1, 1)])[0][..., 0, 0]
