"""The factor of a covariance that may be singular, or too close to singular to tell.

A matrix is singular where its pivoted factorisation shows a *gap*: the pivots fall abruptly to
what rounding leaves. The pivots of a smooth kernel also reach that level, but gradually. Its last
directions are small and not absent, so it is taken for a definite matrix within rounding of it.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, lanes, library, rules, scalar
from jaxgauss.kernels.algebra.products import flipped, outer
from jaxgauss.kernels.algebra.repair import repaired, where_needed
from jaxgauss.kernels.algebra.scalar import Entries
from jaxgauss.kernels.routes import Arithmetic, Route

_GAP = 8
"""A gap is a fall of the pivots by at least this factor, and this much steeper than any before."""
_PANEL_SHARE = 32
"""One update of the whole matrix follows p over this many steps, so it is a matrix product."""


def _clear_limit(like: Array) -> float:
    """A matrix whose plain factor loses fewer units of rounding than this is clearly definite."""
    return 0.04 / rules.rounding(like)


def is_clear_by_entries(matrix: Entries, lower: Entries) -> Array:
    """`is_clear`, from a bound on the rows of its factor's inverse."""
    worst = [
        [-abs(entry) if j < i else entry for j, entry in enumerate(row)]
        for i, row in enumerate(lower)
    ]
    spread = [row[i] * lax.rsqrt(row[i]) for i, row in enumerate(matrix)]
    bound = reduce(lax.max, scalar.substitute(worst, spread))
    return bound < _clear_limit(bound) ** 0.5


def is_clear(route: Route, lower: Array, variances: Array) -> Array:
    """For each lane, whether the matrix with this plain factor is clearly definite."""
    return blocks.kept_digits(route, lower, variances, _clear_limit(lower))


def clear_factor(route: Route, matrix: Array) -> Array:
    """`factor` for a matrix that is clearly definite. For any other, its last pivot is NaN."""
    lower = blocks.cholesky(route, matrix, check=True)
    last = jnp.where(is_clear(route, lower, lanes.diagonal(matrix)), lower[-1, -1], jnp.nan)
    return lax.dynamic_update_slice(lower, last[None, None], (len(lower) - 1,) * 2 + (0,))


class _Elimination(NamedTuple):
    """correlation = columnsᵀ columns + rest."""

    columns: Array
    """(steps, p, lanes), with zeros for the steps that were not taken."""
    rest: Array
    when: Array
    """(p, lanes): the step at which each coordinate was the pivot, or p if it never was."""


def _eliminate(route: Route, correlation: Array) -> _Elimination:
    """Cholesky on the largest remaining variance, until only rounding error is left.

    Eliminating in the given order magnifies rounding until a singular matrix looks indefinite.
    """
    size, eps = len(correlation), float(jnp.finfo(correlation.dtype).eps)
    width, index = -(-size // _PANEL_SHARE), jnp.arange(size, dtype=jnp.int32)[:, None]

    def step(rest: Array, first: Array, j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        panel, shares, when, going = state
        free = when == size
        best = lax.argmax(jnp.where(free, shares, -jnp.inf), 0, jnp.int32)[None]
        earlier = (lanes.gather(panel, best[None], 1) * panel).sum(0) if width > 1 else 0
        row = jnp.where(free, lanes.gather(rest, best[None], 0)[0] - earlier, 0)
        pivot = lanes.gather(row, best, 0)
        # A negative variance, or a covariance above every variance, shows how large the errors are.
        error = jnp.maximum(jnp.where(free, -shares, 0), abs(row) / 2).max(0, keepdims=True)
        going &= pivot > jnp.maximum(error, eps)
        row = jnp.where(going, row / lax.sqrt(pivot), 0)
        when = jnp.where(going & (index == best), first + j, when)
        return lanes.put(panel, row, j), shares - row**2, when, going

    def next_panel(state: tuple[_Elimination, Array, Array]) -> tuple[_Elimination, Array, Array]:
        (columns, rest, when), first, going = state
        start = jnp.zeros_like(columns[:width]), lanes.diagonal(rest), when, going
        steps = jnp.int32(0), jnp.int32(width), partial(step, rest, first)
        panel, _, when, going = lax.fori_loop(*steps, start)
        columns = lax.dynamic_update_slice_in_dim(columns, panel, first, 0)
        return (
            _Elimination(columns, rest - outer(route, flipped(panel)), when),
            first + width,
            going,
        )

    columns = jnp.zeros((size + -size % width, *correlation.shape[1:]), correlation.dtype)
    when = jnp.full(correlation.shape[1:], size, jnp.int32)
    start = _Elimination(columns, correlation, when), jnp.int32(0), when[:1] == size
    found = lax.while_loop(lambda s: s[2].any() & (s[1] < size), next_panel, start)[0]
    return found._replace(columns=found.columns[:size])


def _gap(pivots: Array, taken: Array) -> Array:
    """The number of `pivots` (p, lanes) before their gap, or p. The first `taken` are real ones."""
    size = len(pivots)
    after = jnp.arange(1, size, dtype=jnp.int32)[:, None]
    falls = jnp.where(after <= taken, pivots[:-1] / pivots[1:], 0)
    rank = jnp.where(falls >= _GAP, after, 0).max(0, keepdims=True, initial=0)
    # Rounding errors differ among themselves, so a plunge to their level outranks any later fall.
    plunges = (falls > _GAP**6) & (pivots[1:] < size * rules.rounding(pivots))
    rank = jnp.where(plunges, after, rank).min(0, keepdims=True, initial=size)
    last, before = (
        jnp.where(chosen, falls, 1).max(0, keepdims=True, initial=1)
        for chosen in (after == rank, after < rank)
    )
    # A gradual decay would pass through many of the coordinates, and not just the last few.
    few = size - rank <= jnp.maximum(rank // _GAP, 1)
    return jnp.where((rank > 0) & (few | (last >= _GAP * before)), rank, size)


def _is_rounding(route: Route, lower: Array, left: Array, rank: Array) -> Array:
    """Whether rounding explains the variances that are `left` after `rank` pivots of `lower`.

    Each belongs to a combination of the coordinates that should be constant. The rounding of the
    matrix gives that a variance of a few eps times the squared length of its coefficients.
    """
    late = jnp.arange(len(lower), dtype=jnp.int32)[:, None] >= rank
    combinations = blocks.inverse(route, jnp.where(late[None], blocks.identity(lower), lower))
    lengths = (combinations**2).sum(1)
    # Equal entries round alike, so their errors add up with the number of terms.
    errors = float(jnp.finfo(lower.dtype).eps) * lengths * (2.5 + 0.5 * lax.sqrt(lengths))
    return jnp.where(late, left - errors, 0).sum(0, keepdims=True) <= 0


def pivoted_root(route: Route, matrix: Array) -> tuple[Array, Array, Array]:
    """A square root with one column for each unit of rank, that rank, and whether the root fits.

    It is not triangular. It fits if `matrix` is semi-definite in the first half of its digits.
    """
    size, eps = len(matrix), float(jnp.finfo(matrix.dtype).eps)
    spread = lax.sqrt(lanes.diagonal(matrix))
    scale = spread[:, None] * spread[None]
    matrix = rules.symmetrised(matrix, blocks.transpose(matrix), scale)
    # A constant coordinate goes through as an independent one, and is then multiplied by zero.
    correlation = jnp.where(matrix == 0, blocks.identity(matrix), matrix / scale)
    columns, rest, when = _eliminate(route, correlation)

    free, index = when == size, jnp.arange(size, dtype=jnp.int32)[:, None]
    dropped = jnp.where(free[None] & free[:, None], abs(rest), 0).max(1)
    fits = (abs(rest) <= rules.rounding(rest) ** 0.5).all((0, 1))
    # What is left of each variance becomes independent noise, of the size of what it replaces.
    error = jnp.where(free, jnp.maximum(dropped, eps), 0)
    later = (free[None] & (index[None] >= index[:, None])).sum(1, jnp.int32)
    placed = jnp.where(free, size - later, when)[:, None] == index[None]
    noise = jnp.where(free, lax.sqrt(jnp.maximum(lanes.diagonal(rest), error / 4)), 0)
    root = blocks.transpose(columns) + jnp.where(placed, noise[:, None], 0)

    order, taken = lax.argmax(placed, 0, jnp.int32), (~free).sum(0, jnp.int32, keepdims=True)
    lower = lanes.gather(root, order[:, None], 0)
    pivots = jnp.where(index < taken, lanes.diagonal(lower) ** 2, error.max(0, keepdims=True))
    rank = _gap(pivots, taken)
    left = jnp.where((index >= rank)[:, None], columns**2, 0).sum(0) + lanes.diagonal(rest)
    rank = jnp.where(_is_rounding(route, lower, lanes.gather(left, order, 0), rank), rank, size)
    root = jnp.where((index < rank)[None], root, 0)
    # What was dropped or added would otherwise all show in a few of the variances.
    return root * (spread / lax.sqrt((root**2).sum(1)))[:, None], rank[0], fits


def _pivoted(route: Route, matrix: Array, plain: Array) -> Array:
    root, rank, fits = pivoted_root(route, matrix)
    definite = rank == len(matrix)
    share = jnp.where(definite, 0, rules.rounding(root) * (1 + lax.sqrt(rank.astype(root.dtype))))
    floor = share[None] * abs(root).max(1)

    def triangularised() -> Array:
        if route.arithmetic is Arithmetic.LIBRARY:
            return library.of_known_rank(root, floor, rank)
        return blocks.square_root(route, root, floor)

    # Where the plain factor of a definite matrix exists, it is the closer one to that matrix.
    needed = fits & ~(definite & jnp.isfinite(plain[-1, -1]))
    lower = where_needed(route, needed[None, None], triangularised, plain, heavy=True)
    return jnp.where(fits[None, None], lower, jnp.nan)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def factor(route: Route, matrix: Array) -> Array:
    """The canonical factor, or NaN throughout unless `matrix` is symmetric and semi-definite."""
    lower = blocks.cholesky(route, matrix, check=True)
    clear = is_clear(route, lower, lanes.diagonal(matrix))
    return repaired(lower, ~clear, partial(_pivoted, route.for_repairs()), (matrix, lower), axis=-1)


@factor.defjvp
def _factor_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = factor(route, *primals)
    return lower, blocks.covariance_tangent(route, lower, *tangents)
