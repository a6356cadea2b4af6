"""Which rows of a square root depend on the others.

A row is dependent when no more is left of it than its *floor*, the rounding error of its terms.
Triangularising tests the rows in their given order. That can magnify rounding, or mistake a small
row for it, so the doubtful cases come here.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, lanes, rules
from jaxgauss.kernels.algebra.repair import where_needed
from jaxgauss.kernels.routes import Route


class Basis(NamedTuple):
    """Independent rows that span the others with small coefficients."""

    when: Array
    """(q, lanes): the step at which each row was chosen, or q if it never was."""
    root: Array
    """A square root of the same matrix, with one column for each chosen row and zeros after."""

    @property
    def chosen(self) -> Array:
        return self.when < len(self.when)


def basis(rows: Array, floor: Array, most: Array | None = None) -> Basis:
    """Gram-Schmidt on the row with the largest share left, for at `most` so many steps in a lane.

    A row is dependent once it has shrunk by the ratio of its `floor` to its largest entry. Rows
    whose floor is zero go first. There is no derivative.
    """
    rows, floor = lax.stop_gradient((rows, floor))
    count, steps = len(rows), min(rows.shape[:2])
    index, peak = jnp.arange(count, dtype=jnp.int32)[:, None], rules.nonzero(abs(rows).max(1))
    limit, rows = floor / peak, rows / peak[:, None]
    whole = rules.nonzero((rows**2).sum(1))
    limit = limit**2 * whole

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rest, columns, when, at, _ = state
        squares = (rest**2).sum(1)
        eligible = (when == count) & (squares > limit)
        eligible = eligible if most is None else eligible & (at < most.astype(at.dtype))[None]
        share = jnp.where(eligible, jnp.where(floor == 0, 2, squares / whole), -1)
        best, going = lax.argmax(share, 0, jnp.int32)[None], eligible.any(0, keepdims=True)
        length = lax.sqrt(lanes.gather(squares, best, 0))
        unit = jnp.where(going[None], lanes.gather(rest, best[None], 0) / length[None], 0)
        column = lax.optimization_barrier(jnp.where(when == count, (rest * unit).sum(1), 0))
        when = jnp.where(going & (index == best), at, when)
        rest = rest - column[:, None] * unit
        return rest, lanes.put(columns, column, at), when, at + 1, going.any()

    when = jnp.full(peak.shape, count, jnp.int32)
    start = rows, jnp.zeros((steps, *peak.shape), rows.dtype), when, jnp.int32(0), jnp.bool(True)
    _, columns, when, _, _ = lax.while_loop(lambda s: s[4] & (s[3] < steps), step, start)
    return Basis(when, blocks.transpose(columns) * peak[:, None] + 0 * whole[:, None])


def balanced(rows: Array) -> Array:
    """`rows` with each column brought to the same size, which changes no dependence among them."""
    rows = lax.stop_gradient(rows)
    rows = rows / rules.nonzero(abs(rows).max(1, keepdims=True))
    return rows / rules.nonzero(abs(rows).max(0, keepdims=True))


class Source(NamedTuple):
    """What rows [N, A L] were made from. Without a `matrix`, A selects rows of L."""

    pivots: Array
    """Those of L."""
    matrix: Array | None = None
    lower: Array | None = None

    @property
    def nullity(self) -> Array:
        """Of L. Under a `matrix`, its constant coordinates only remove columns of that."""
        varying = True if self.lower is None else (self.lower != 0).any(1)
        return ((self.pivots == 0) & varying).sum(0, jnp.int32)

    def map_rows(self, head: Array) -> Array:
        """[N, A], balanced. If L is definite, the same rows are dependent as in [N, A L]."""
        assert self.matrix is not None and self.lower is not None
        return balanced(jnp.concatenate([head, self.matrix * abs(self.lower).max(1)[None]], 1))


def may_lack_rank(route: Route, lower: Array, floor: Array, head: Array, source: Source) -> Array:
    """For each lane, whether a row fell below its floor while there was still rank to be found."""
    most = rules.row_sum(jnp.where(jnp.concatenate([source.pivots, head]) != 0, 1, 0))
    early = jnp.arange(len(lower), dtype=most.dtype)[:, None] < most[None]
    return ~rules.every_row((blocks.pivots(route, lower) != 0) | (floor == 0) | ~early)


def with_rank_kept(route: Route, lower: Array, matrix: Array, source: Source) -> Array:
    """`lower`, the factor of `matrix` = [N, A L], or one that keeps the rank that it lost.

    By Sylvester's inequality, the rank is at least that of [N, A] less the nullity of L.
    """

    def keeping(floor: Array, rows: Array) -> tuple[Array, tuple[Array, Array]]:
        found = blocks.triangularise(route, rows, floor)
        independent = blocks.pivots(route, found) != 0
        return jnp.where(independent, 0, jnp.full_like(floor, jnp.inf)), (found, independent)

    if source.matrix is None:
        kept, rank = keeping(jnp.zeros_like(lower[0]), matrix)[1][0], len(lower)
    else:
        # The first pass finds the independent rows of [N, A], and the second keeps just those.
        rows = source.map_rows(matrix[:, : len(lower)])
        passes = lax.scan(keeping, blocks.dependence_floor(rows), jnp.stack([rows, matrix]))[1]
        kept, rank = passes[0][1], passes[1][0].sum(0, jnp.int32)
    found = (blocks.pivots(route, lower) != 0).sum(0, jnp.int32)
    short = (source.nullity == 0) | (found < rank - source.nullity)
    return jnp.where(short[None, None], kept, lower)


def ranked(route: Route, rows: Array, most: Array | None = None) -> Array:
    """The canonical factor of `rows` `rows`ᵀ, for rows of data whose rank is at `most` as given."""
    floor = blocks.dependence_floor(rows)
    return blocks.square_root(route, basis(rows, 2 * floor, most).root, floor)


def is_clear(route: Route, lower: Array) -> Array:
    """For each lane, whether every row of a factor is well above its floor, in any order."""
    unit = lower / rules.nonzero(abs(lower).max(1, keepdims=True))
    limit = (16 * blocks.dependence_share(lower)) ** -2
    return blocks.kept_digits(route, unit, (unit**2).sum(1), limit)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def widened(route: Route, rows: Array) -> Array:
    """`ranked`, for rows [L, V] in which L is a canonical factor."""
    lower = blocks.triangularise(route, rows, 4 * blocks.dependence_floor(rows))
    if len(lower) == 1:
        return lower
    # A row that is already dependent counts as one of its own.
    free = jnp.where((blocks.pivots(route, lower) == 0)[:, None], blocks.identity(lower), lower)
    doubtful = ~is_clear(route, free) & jnp.isfinite(lower[-1, -1])
    again = partial(ranked, route.for_repairs(), rows)
    return where_needed(route, doubtful[None, None], again, lower, heavy=True)


@widened.defjvp
def _widened_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = widened(route, *primals)
    return lower, blocks.root_tangent(route, lower, primals, tangents)


def is_singular(route: Route, lower: Array) -> Array:
    return ~rules.every_row(blocks.pivots(route, lower) != 0)


def free_first(route: Route, lower: Array) -> Array:
    """An order (p, lanes) of a factor's rows, with a basis first. A definite one keeps its own."""
    own = lax.broadcasted_iota(jnp.int32, lower.shape[1:], 0)

    def pivoted() -> Array:
        rank = (blocks.pivots(route, lower) != 0).sum(0)
        floor = jnp.full(own.shape, rules.rounding(lower) ** 2, lower.dtype)
        return jnp.argsort(basis(balanced(lower), floor, rank).when, axis=0).astype(own.dtype)

    return where_needed(route, is_singular(route, lower)[None], pivoted, own, heavy=True)


def reordered(route: Route, lower: Array, order: Array, moved: Array) -> Array:
    """The factor of the coordinates in `order`, which differs from theirs in the `moved` lanes."""

    def rotated() -> Array:
        rows = lanes.gather(lower, order[:, None], 0)
        return blocks.square_root(route.for_repairs(), rows, jnp.zeros_like(rows[0]))

    return where_needed(route, moved[None, None], rotated, lower, heavy=True)
