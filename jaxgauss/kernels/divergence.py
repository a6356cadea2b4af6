"""The Kullback-Leibler divergence, as a sum of terms that are never negative.

With M = Lb⁻¹ La, twice the divergence is the `excess` of each pivot of M, plus the squares of its
other entries, plus the squared Mahalanobis distance between the means.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import blocks, routes, rules
from jaxgauss.kernels.layout import fenced, points_to_lanes, to_lanes
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.routes import Arithmetic, Route
from jaxgauss.kernels.support import off_support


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


def _in_lanes(route: Route, a: Array, b: Array, gap: Array) -> tuple[Array, ...]:
    """The pivots of both; Lb⁻¹ [La - Lb, gap]; and the squares of M below its diagonal. Lanes last.

    Solving for M - I keeps the digits of a small difference. A zero pivot of b counts as 1, and its
    row is left out of the squares.
    """
    a, b, gap = to_lanes(route, a), to_lanes(route, b), points_to_lanes(route, gap)
    size, pivots = len(a), blocks.pivots(route, b)
    unit = b + blocks.identity(b) * (pivots == 0).astype(b.dtype)[None]
    solved = blocks.solve(route, unit, jnp.concatenate([a - b, gap], 1))
    change = jnp.where(jnp.tri(size, k=-1, dtype=bool)[..., None], solved[:, :size], 0)
    squares = rules.row_sum(jnp.where(pivots == 0, 0, rules.row_sum(blocks.transpose(change) ** 2)))
    return blocks.pivots(route, a), pivots, solved, squares


def _by_library(a: Array, b: Array, gap: Array) -> tuple[Array, ...]:
    """The same, with the batch first. The library reads by columns, so transposes cost no copy."""
    size, pivots = a.shape[-1], b.diagonal(0, 1, 2)
    fixed = (pivots == 0)[..., None]
    upper = (b + (fixed & np.eye(size, dtype=bool)[None]).astype(b.dtype)).mT
    solved = lax.linalg.triangular_solve(upper, jnp.concatenate([a - b, gap.mT], 2).mT).mT
    counted = np.tri(size, k=-1, dtype=bool)[None] & ~fixed
    squares = (fenced(jnp.where(counted, solved[..., :size], 0)).reshape(len(a), -1) ** 2).sum(1)
    return a.diagonal(0, 1, 2).T, pivots.T, jnp.moveaxis(solved, 0, -1), squares


def _kernel(route: Route, a: Array, b: Array, mean_a: Array, mean_b: Array) -> list[Array]:
    size = a.shape[-1]
    library = route.arithmetic is Arithmetic.LIBRARY or size > routes.WIDE_SOLVE_SIZE
    method = _by_library if library else partial(_in_lanes, route)
    pivots_a, pivots_b, solved, squares = method(a, b, mean_a - mean_b)
    fixed = pivots_b == 0
    free = jnp.where(fixed[:, None], 0, solved[:, size:])
    own = rules.row_sum(excess(rules.nonzero(pivots_a), rules.nonzero(pivots_b)))
    value = (own + squares)[None] + rules.row_sum(free**2)

    def supports_differ() -> Array:
        # Equal supports have their zero pivots in the same rows, and nothing is left in those rows.
        peak = abs(b).max(2).T
        turned = abs(solved[:, :size]).max(1) > rules.rounding(b) ** 0.5 * peak
        terms = peak[:, None] * abs(free).max(0, keepdims=True)
        moved = off_support(solved[:, size:], mean_a.T, mean_b.T, terms)
        unlike = ((pivots_a == 0) != fixed) | (fixed & turned)
        return (unlike[:, None] | (fixed[:, None] & moved)).any(0)

    singular = (fixed | (pivots_a == 0)).any()
    apart = lax.cond(singular, supports_differ, lambda: jnp.zeros(value.shape, bool))
    return [infinite(0.5 * value, apart).T[..., None]]


def full(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For canonical factors `a` and `b`, (..., p, p)."""
    return run(_kernel, [a, b], [mean_a, mean_b], [(1,)], size=a.shape[-1])[0][..., 0]
