"""The Kullback-Leibler divergence, as a sum of terms that are never negative.

With M = Lb⁻¹ La, twice the divergence is the `excess` of each pivot of M, plus the squares of its
other entries, plus the squared Mahalanobis distance between the means.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, lanes, rules
from jaxgauss.kernels.algebra.layout import fenced, points_to_lanes, row_major, to_lanes
from jaxgauss.kernels.algebra.products import product
from jaxgauss.kernels.algebra.repair import where_needed
from jaxgauss.kernels.densities.support import off_support
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import dependence, triangles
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
    moved = infinite(moved, fixed & off_support(gap, abs(mean_a) + abs(mean_b), 0))
    repeats = gap.shape[-1] // spread.shape[-1]
    return [0.5 * (repeats * spread.sum(-1, keepdims=True) + moved.sum(-1, keepdims=True))]


def independent(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For standard deviations `a` and `b`, (..., p) or (..., 1) if all p are alike."""
    spreads = [abs(a)[..., None, :], abs(b)[..., None, :]]
    return run(_independent_kernel, spreads, [mean_a, mean_b], [(1,)], size=1)[0][..., 0]


def _of_factors(route: Route, a: Array, b: Array, gap: Array) -> tuple[Array, Array, Array]:
    """The divergence (n, lanes) if the supports agree, with M - I and the whitened `gap`."""
    pivots_a, pivots_b = blocks.pivots(route, a), blocks.pivots(route, b)
    # A zero pivot of b counts as 1, and its row is left out of the squares.
    unit, fixed = blocks.with_unit_pivots(b), pivots_b == 0
    # Solving for M - I keeps the digits of a small difference.
    change, gap = blocks.divide(route, unit, a - b), blocks.solve(route, unit, gap)
    counted = np.tri(len(a), k=-1, dtype=bool)[..., None] & ~fixed[:, None]
    squares = blocks.squares(route, jnp.where(counted, change, 0))
    own = rules.row_sum(excess(rules.nonzero(pivots_a), rules.nonzero(pivots_b)))
    distance = rules.row_sum(jnp.where(fixed[:, None], 0, gap) ** 2)
    return 0.5 * fenced((own + squares)[None] + distance), change, gap


def _on_support(route: Route, odd: Array, a: Array, b: Array, gap: Array, size: Array) -> Array:
    """For Gaussians that may be singular in the `odd` lanes, and whose means have this `size`."""
    order = dependence.free_first(route, b)
    a, b = lax.map(lambda lower: dependence.reordered(route, lower, order, odd), jnp.stack([a, b]))
    gap, size = (lanes.gather(part, order[:, None], 0) for part in (gap, size))
    value, *departures = _of_factors(route, a, b, gap)
    # Equal supports have their zero pivots in the same rows, and nothing is left in those rows.
    a, b, size, (change, gap) = lax.stop_gradient((a, b, size, departures))
    fixed, whitener = (
        blocks.pivots(route, b) == 0,
        blocks.inverse(route, blocks.with_unit_pivots(b)),
    )
    size = product(route, abs(whitener), jnp.concatenate([abs(b).max(1, keepdims=True), size], 1))
    turned = off_support(abs(change).max(1), size[:, 0], abs(a).max(1))
    unlike = ((blocks.pivots(route, a) == 0) != fixed) | (fixed & turned)
    reach = abs(jnp.where(fixed[:, None], 0, gap)).max(0, keepdims=True)
    moved = off_support(gap, size[:, 1:], abs(b).max(1, keepdims=True) * reach)
    return infinite(value, (unlike[:, None] | (fixed[:, None] & moved)).any(0))


def _kernel(route: Route, a: Array, b: Array, mean_a: Array, mean_b: Array) -> list[Array]:
    a, b, gap = to_lanes(route, a), to_lanes(route, b), points_to_lanes(route, mean_a - mean_b)
    # Reordering also turns a negative pivot, which an optimiser may have left, positive.
    odd = ~rules.every_row(~((blocks.pivots(route, a) <= 0) | (blocks.pivots(route, b) <= 0)))

    def on_support() -> Array:
        size = points_to_lanes(route, abs(mean_a) + abs(mean_b))
        return _on_support(route.for_repairs(), odd, *map(row_major, (a, b, gap, size)))

    usual = _of_factors(route, a, b, gap)[0]
    return [where_needed(route, odd[None], on_support, usual, heavy=True).T[..., None]]


def full(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For stored factors `a` and `b`, (..., p, p)."""
    options = {"size": a.shape[-1], "factors": (0, 1)}
    return triangles.run(_kernel, [a, b], [mean_a, mean_b], [(1,)], **options)[0][..., 0]
