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

from jaxgauss import linalg
from jaxgauss.engine import operations
from jaxgauss.engine.operations import anywhere, argmax, put, repair, take
from jaxgauss.linalg import diagonal, rules


class Basis(NamedTuple):
    """Independent rows that span the others with small coefficients."""

    when: Array
    """The step at which each row was chosen, or q if it never was."""
    root: Array
    """A square root of the same matrix, with one column for each chosen row and zeros after."""

    @property
    def chosen(self) -> Array:
        return self.when < len(self.when)


def basis(rows: Array, floor: Array, most: Array | None = None) -> Basis:
    """Gram-Schmidt on the row with the largest share left, for at `most` so many steps.

    A row is dependent once it has shrunk by the ratio of its `floor` to its largest entry. Rows
    whose floor is zero go first. There is no derivative.
    """
    rows, floor = lax.stop_gradient((rows, floor))
    count, steps = len(rows), min(rows.shape)
    index, peak = jnp.arange(count, dtype=jnp.int32), rules.nonzero(rules.peak(rows, 1))
    limit, rows = floor / peak, rows / peak[:, None]
    whole = rules.nonzero((rows**2).sum(1))
    limit = limit**2 * whole

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rest, columns, when, at, _ = state
        squares = (rest**2).sum(1)
        eligible = (when == count) & (squares > limit)
        eligible = eligible if most is None else eligible & (at < most.astype(at.dtype))
        share = jnp.where(eligible, jnp.where(floor == 0, 2, squares / whole), -1)
        best, going = argmax(share), eligible.any()
        unit = jnp.where(going, take(rest, best) / lax.sqrt(take(squares, best)), 0)
        # Computed again for each of its readers, it could round differently in each.
        column = lax.optimization_barrier(jnp.where(when == count, (rest * unit[None]).sum(1), 0))
        when = jnp.where(going & (index == best), at, when)
        rest = rest - column[:, None] * unit[None]
        return rest, put(columns, column, at), when, at + 1, anywhere(going)

    when = jnp.full(count, count, jnp.int32)
    start = rows, jnp.zeros((steps, count), rows.dtype), when, jnp.int32(0), jnp.bool(True)
    _, columns, when, _, _ = lax.while_loop(lambda s: s[4] & (s[3] < steps), step, start)
    return Basis(when, columns.T * peak[:, None] + 0 * whole[:, None])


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
        return ((self.pivots == 0) & varying).sum(dtype=jnp.int32)

    def map_rows(self, head: Array) -> Array:
        """[N, A], balanced. If L is definite, the same rows are dependent as in [N, A L]."""
        assert self.matrix is not None and self.lower is not None
        return balanced(jnp.concatenate([head, self.matrix * abs(self.lower).max(1)[None]], 1))


def may_lack_rank(lower: Array, floor: Array, head: Array, source: Source) -> Array:
    """Whether a row fell below its floor while there was still rank to be found."""
    most = (source.pivots != 0).sum(dtype=jnp.int32) + (head != 0).sum(dtype=jnp.int32)
    early = jnp.arange(len(lower), dtype=jnp.int32) < most
    return ((diagonal(lower) == 0) & (floor != 0) & early).any()


def _rank(lower: Array) -> Array:
    return (diagonal(lower) != 0).sum(dtype=jnp.int32)


def with_rank_kept(lower: Array, matrix: Array, source: Source) -> Array:
    """`lower`, the factor of `matrix` = [N, A L], or one that keeps the rank that it lost.

    By Sylvester's inequality, the rank is at least that of [N, A] less the nullity of L.
    """
    floor, rank = jnp.zeros_like(lower[0]), len(lower)
    if source.matrix is not None:
        # A first pass finds the independent rows of [N, A], and the second keeps just those.
        rows = source.map_rows(matrix[:, : len(lower)])
        found = linalg.triangularise(rows, linalg.dependence_floor(rows))
        floor, rank = jnp.where(diagonal(found) != 0, floor, jnp.inf), _rank(found)
    short = (source.nullity == 0) | (_rank(lower) < rank - source.nullity)
    return jnp.where(short, linalg.triangularise(matrix, floor), lower)


def ranked(rows: Array, most: Array | None = None) -> Array:
    """The canonical factor of `rows` `rows`ᵀ, for rows of data whose rank is at `most` as given."""
    floor = linalg.dependence_floor(rows)
    return linalg.square_root(basis(rows, 2 * floor, most).root, floor)


def is_clear(lower: Array) -> Array:
    """Whether every row of a factor is well above its floor, in any order."""
    unit = lower / rules.nonzero(rules.peak(lower, 1))[:, None]
    limit = (16 * linalg.dependence_share(lower)) ** -2
    return linalg.kept_digits(unit, (unit**2).sum(1), limit)


def rotated(rows: Array) -> Array:
    """The factor of rows [L, V] in which L is a canonical factor, by rotations alone."""
    return linalg.triangularise(rows, 4 * linalg.dependence_floor(rows))


@jax.custom_jvp
def widened(rows: Array) -> Array:
    """`ranked`, for rows [L, V] in which L is a canonical factor."""
    lower = rotated(rows)
    if len(lower) == 1:
        return lower
    # A row that is already dependent counts as one of its own.
    free = jnp.where((diagonal(lower) == 0)[:, None], linalg.identity(lower), lower)
    return repair(~is_clear(free) & jnp.isfinite(lower[-1, -1]), partial(ranked, rows), lower)


@widened.defjvp
def _widened_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = widened(*primals)
    return lower, linalg.root_tangent(lower, primals, tangents)


def is_singular(lower: Array) -> Array:
    return (diagonal(lower) == 0).any()


def free_first(lower: Array) -> Array:
    """An order of a factor's rows, with a basis first. A definite one keeps its own."""

    def pivoted() -> Array:
        floor = jnp.full(len(lower), rules.rounding(lower) ** 2, lower.dtype)
        when = basis(balanced(lower), floor, _rank(lower)).when
        return operations.inverse_order(operations.ranks(when))

    return repair(is_singular(lower), pivoted, jnp.arange(len(lower), dtype=jnp.int32))


def reordered(lower: Array, order: Array, moved: Array) -> Array:
    """The factor of the coordinates in `order`, which is their own unless they `moved`."""
    return repair(
        moved, lambda: linalg.square_root(take(lower, order), jnp.zeros_like(lower[0])), lower
    )
