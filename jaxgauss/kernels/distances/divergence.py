"""The Kullback-Leibler divergence, as a sum of terms that are never negative.

With M = Lb⁻¹ La, twice the divergence is the `excess` of each pivot of M, plus the squares of its
other entries, plus the squared Mahalanobis distance between the means.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import fenced, points_to_lanes, to_lanes
from jaxgauss.kernels.densities.support import off_support
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.routes import Route


def excess(a: Array, b: Array) -> Array:
    """r² - 1 - 2 ln r for r = a / b > 0, to full relative accuracy near r = 1.

    With e = r - 1 and t = e / (2 + e), ln r = 2 artanh t, whose series leaves
    e² + 2 e t - 4 (t³/3 + t⁵/5 + ...).
    """
    change = (a - b) / b
    near = abs(change) < 0.25
    t = jnp.where(near, change, 0) / (2 + jnp.where(near, change, 0))
    series = jnp.zeros_like(t)
    for power in range(9 if t.dtype == jnp.float32 else 19, 1, -2):
        series = series * t**2 + 1 / power
    far = change - jnp.log(a / b)
    return change**2 + 2 * jnp.where(near, change * t - 2 * t**3 * series, far)


def infinite(value: Array, apart: Array) -> Array:
    """Infinity where the supports are `apart`, unless an operand was NaN."""
    return jnp.where(apart & ~jnp.isnan(value), jnp.inf, value)


def _independent_kernel(
    route: Route, a: Array, b: Array, mean_a: Array, mean_b: Array
) -> list[Array]:
    gap, fixed = mean_a - mean_b, b == 0
    spread = excess(rules.nonzero(a), rules.nonzero(b))
    spread = jnp.where((a == 0) | fixed, infinite(0 * (a + b), (a == 0) != fixed), spread)
    moved = (gap * jnp.where(fixed, 0, 1 / rules.nonzero(b))) ** 2
    moved = infinite(moved, fixed & off_support(gap, mean_a, mean_b, 0))
    repeats = gap.shape[-1] // spread.shape[-1]
    return [0.5 * (repeats * spread.sum(-1, keepdims=True) + moved.sum(-1, keepdims=True))]


def independent(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For standard deviations `a` and `b`, (..., p) or (..., 1) if all p are alike."""
    spreads = [a[..., None, :], b[..., None, :]]
    return run(_independent_kernel, spreads, [mean_a, mean_b], [(1,)], size=1)[0][..., 0]


def _kernel(route: Route, a: Array, b: Array, mean_a: Array, mean_b: Array) -> list[Array]:
    size, a, b = a.shape[-1], to_lanes(route, a), to_lanes(route, b)
    pivots_a, pivots_b = blocks.pivots(route, a), blocks.pivots(route, b)
    # A zero pivot of b counts as 1, and its row is left out of the squares.
    unit = blocks.with_unit_pivots(b)
    # Solving for M - I keeps the digits of a small difference.
    change = blocks.divide(route, unit, a - b)
    gap = blocks.solve(route, unit, points_to_lanes(route, mean_a - mean_b))
    fixed = pivots_b == 0
    free = jnp.where(fixed[:, None], 0, gap)
    counted = np.tri(size, k=-1, dtype=bool)[..., None] & ~fixed[:, None]
    squares = blocks.squares(route, jnp.where(counted, change, 0))
    own = rules.row_sum(excess(rules.nonzero(pivots_a), rules.nonzero(pivots_b)))
    value = fenced((own + squares)[None] + rules.row_sum(free**2))

    def supports_differ() -> Array:
        # Equal supports have their zero pivots in the same rows, and nothing is left in those rows.
        peak = abs(b).max(1)
        turned = abs(change).max(1) > rules.rounding(b) ** 0.5 * peak
        terms = peak[:, None] * abs(free).max(0, keepdims=True)
        moved = off_support(gap, mean_a.T, mean_b.T, terms)
        unlike = ((pivots_a == 0) != fixed) | (fixed & turned)
        return (unlike[:, None] | (fixed[:, None] & moved)).any(0)

    singular = (fixed | (pivots_a == 0)).any()
    apart = lax.cond(singular, supports_differ, lambda: jnp.zeros(value.shape, bool))
    return [infinite(0.5 * value, apart).T[..., None]]


def full(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For canonical factors `a` and `b`, (..., p, p)."""
    return run(_kernel, [a, b], [mean_a, mean_b], [(1,)], size=a.shape[-1])[0][..., 0]
