"""The eigenvalues and eigenvectors of a covariance, from its factor."""

from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, to_lanes
from jaxgauss.kernels.algebra.products import flipped, matmul, product, triangle
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.routes import Arithmetic, Route

_SWEEPS = 30


def _dots(a: Array, b: Array) -> Array:
    return fenced(rules.total(map(lax.mul, rules.rows(a, 1), rules.rows(b, 1))))


def _orthogonal_columns(lower: Array) -> Array:
    """Rotate pairs of columns until all are orthogonal. Gives them as rows. Nothing is squared."""
    size = len(lower)
    half = -(-size // 2)
    seats, enough = rules.round_robin(half), rules.rounding(lower)
    pair, other = seats % half, (seats + half) % (2 * half)
    sign = np.where(seats < half, -1, 1).astype(lower.dtype)[:, None]

    def turn(going: Array, _: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, largest_tilt, largest_slope = state
        (aa, bb), ab = jnp.split(_dots(rows, rows), 2), _dots(rows[:half], rows[half:])
        tilt = fenced(
            jnp.where(jnp.minimum(aa, bb) > 0, abs(ab) * lax.rsqrt(aa) * lax.rsqrt(bb), 0)
        )
        ratio = abs(bb - aa) / (2 * abs(ab))
        slope = 1 / (ratio + jnp.where(ratio < 1e9, lax.sqrt(1 + ratio**2), ratio))
        slope = jnp.where((bb < aa) == (ab < 0), slope, -slope)
        slope = fenced(jnp.where(going[None] & (tilt > enough), slope, 0))
        cosine = fenced(1 / lax.sqrt(1 + slope**2))
        own, given = fenced(cosine[pair]), fenced((cosine * slope)[pair] * sign)
        rows = own[:, None] * rows[seats] + given[:, None] * rows[other]
        return rows, jnp.maximum(largest_tilt, tilt), jnp.maximum(largest_slope, abs(slope))

    def sweep(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        rows, going, count = state
        zero = jnp.zeros_like(rows[:half, 0])
        rows, *seen = lax.fori_loop(0, 2 * half - 1, partial(turn, going), (rows, zero, zero))
        # A rotation passes on only the product of its angle and the tilts that are still there.
        tilt, slope = map(rules.row_peak, seen)
        return rows, going & (tilt * jnp.maximum(tilt, slope) > enough), count + 1

    rows = jnp.pad(blocks.transpose(lower), ((0, 2 * half - size), (0, 0), (0, 0)))
    start = rows, jnp.ones(lower.shape[2], bool), 0
    return lax.while_loop(lambda s: s[1].any() & (s[2] < _SWEEPS), sweep, start)[0][:size]


def _by_rotations(route: Route, lower: Array) -> tuple[Array, Array]:
    """L V = U S has the axes for columns, unless one of those is zero."""
    rows = _orthogonal_columns(to_lanes(route, lower))
    variances, index = _dots(rows, rows), jnp.arange(len(rows))
    rows = rows * fenced(1 / lax.sqrt(rules.nonzero(variances)))[:, None]
    highest, lowest = (reduce(pick, rules.rows(rows, 1)) for pick in (lax.max, lax.min))
    # Counting ranks and multiplying by the permutation is far faster than a sort in each lane.
    earlier = (index[:, None] < index[None])[..., None]
    own, other = variances[None], variances[:, None]
    rank = rules.row_sum(jnp.where(earlier, other >= own, other > own).astype(index.dtype))
    order = (index[:, None, None] == fenced(rank)[None]).astype(rows.dtype)
    axes = product(route, flipped(rows * fenced(_sign(highest, lowest))[:, None]), flipped(order))
    variances = product(route, order, variances[:, None])
    return from_lanes(route, variances)[..., 0], from_lanes(route, axes)


def _sign(highest: Array, lowest: Array) -> Array:
    return jnp.where(highest < -lowest, -1, 1).astype(highest.dtype)


def _by_library(lower: Array, *, squared: bool) -> tuple[Array, Array]:
    failed = jnp.isnan(lower[:, -1:, -1:])
    lower = jnp.where(failed, 0, lower)
    if squared:
        variances, axes = jnp.linalg.eigh(matmul(lower, lower.mT), symmetrize_input=False)
        variances, axes = variances[:, ::-1], axes[..., ::-1]
    else:
        axes, spreads, _ = jnp.linalg.svd(lower)
        variances = spreads**2
    sign = jnp.where(failed, jnp.nan, _sign(axes.max(1), axes.min(1))[:, None])
    return jnp.where(failed[:, 0], jnp.nan, variances), axes * sign


def _kernel(route: Route, lower: Array) -> list[Array]:
    if route.arithmetic is Arithmetic.LIBRARY or lower.shape[1] > routes.JACOBI_SIZE:
        variances, axes = _by_library(lower, squared=True)
        least = variances[:, 0] / routes.LOST_UNITS
    else:
        variances, axes = _by_rotations(route, lower)
        least = float(jnp.finfo(lower.dtype).tiny) / rules.rounding(lower)
    again = partial(_by_library, squared=False)
    variances, axes = repaired((variances, axes), variances[:, -1] <= least, again, (lower,), 0)
    return [variances[:, None], axes]


def _rule(route: Route, results: Any, tiles: Any, moved: Any) -> list[Array]:
    # With X = Uᵀ dΣ U: dλ_i = X_ii and du_j = Σ_i u_i X_ij / (λ_j - λ_i). Axes of equal variance
    # are not determined, and are taken not to turn into each other.
    (variances,), axes, lower, moved = (to_lanes(route, a) for a in (*results, *tiles, *moved))
    moved, rows = (product(route, flipped(axes), a) for a in (moved, triangle(lower)))
    half = product(route, moved, flipped(rows))
    change = half + blocks.transpose(half)
    gap = variances[None] - variances[:, None]
    tied = abs(gap) <= rules.rounding(gap) * (variances[None] + variances[:, None])
    turn = change * jnp.where(tied, 0, 1 / jnp.where(tied, 1, gap))
    changes = blocks.pivots(route, change)[None], product(route, axes, turn)
    return [from_lanes(route, a) for a in changes]


def principal_axes(lower: Array) -> tuple[Array, Array]:
    """Variances, largest first, and axes in columns, each with its largest entry positive."""
    size = lower.shape[-1]
    variances, axes = run(_kernel, [lower], [], [(1, size), (size, size)], size=size, tangent=_rule)
    return variances[..., 0, :], axes
