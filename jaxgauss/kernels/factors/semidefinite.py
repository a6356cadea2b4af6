"""The factor of a covariance that may be singular, or too close to singular to tell.

A matrix is singular where its pivoted factorisation shows a *gap*: the pivots fall abruptly to
what rounding leaves. The pivots of a smooth kernel also reach that level, but gradually. Its last
directions are small and not absent, so it is taken for a definite matrix within rounding of it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import operations
from jaxgauss.engine.operations import anywhere, argmax, loop, put, repair, take
from jaxgauss.linalg import diagonal, outer, rules

_GAP = 8
"""A gap is a fall of the pivots by at least this factor, and this much steeper than any before."""
_PANEL_SHARE = 32
"""One update of the whole matrix follows p over this many steps, so it is a matrix product."""


def _clear_limit(like: Array) -> float:
    """A matrix whose plain factor loses fewer units of rounding than this is clearly definite."""
    return 0.04 / rules.rounding(like)


def is_clear(lower: Array, variances: Array) -> Array:
    """Whether the matrix with this plain factor is clearly definite."""
    return linalg.kept_digits(lower, variances, _clear_limit(lower))


def clear_factor(matrix: Array) -> Array:
    """`factor` for a matrix that is clearly definite. For any other, it is NaN."""
    lower = linalg.cholesky(linalg.symmetrised(matrix))
    return repair(~is_clear(lower, diagonal(matrix)), lambda: jnp.nan * lower, lower, light=True)


class _Elimination(NamedTuple):
    """correlation = columnsᵀ columns + rest."""

    columns: Array
    """(steps, p), with zeros for the steps that were not taken."""
    rest: Array
    when: Array
    """The step at which each coordinate was the pivot, or p if it never was."""


def _eliminate(correlation: Array) -> _Elimination:
    """Cholesky on the largest remaining variance, until only rounding error is left.

    Eliminating in the given order magnifies rounding until a singular matrix looks indefinite.
    """
    size, eps = len(correlation), float(jnp.finfo(correlation.dtype).eps)
    width, index = -(-size // _PANEL_SHARE), jnp.arange(size, dtype=jnp.int32)

    def step(rest: Array, first: Array, j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, panel, shares, when, going = state
        free = when == size
        best = argmax(jnp.where(free, shares, -jnp.inf))
        earlier = (take(panel.T, best)[:, None] * panel).sum(0) if width > 1 else 0
        row = jnp.where(free, take(rest, best) - earlier, 0)
        pivot = take(row, best)
        # A negative variance, or a covariance above every variance, shows how large the errors are.
        error = jnp.maximum(jnp.where(free, -shares, 0), abs(row) / 2).max()
        going &= pivot > jnp.maximum(error, eps)
        row = jnp.where(going, row / lax.sqrt(pivot), 0)
        when = jnp.where(going & (index == best), first + j, when)
        return put(columns, row, first + j), put(panel, row, j), shares - row**2, when, going

    def next_panel(state: tuple[_Elimination, Array, Array]) -> tuple[_Elimination, Array, Array]:
        (columns, rest, when), first, going = state
        start = columns, jnp.zeros_like(columns[:width]), diagonal(rest), when, going
        columns, panel, _, when, going = loop(width, partial(step, rest, first), start)
        return _Elimination(columns, rest - outer(panel.T), when), first + width, going

    columns = jnp.zeros((size + -size % width, size), correlation.dtype)
    when = jnp.full(size, size, jnp.int32)
    start = _Elimination(columns, correlation, when), jnp.int32(0), jnp.bool(True)
    found = lax.while_loop(lambda s: anywhere(s[2]) & (s[1] < size), next_panel, start)[0]
    return found._replace(columns=found.columns[:size])


def _gap(pivots: Array, taken: Array) -> Array:
    """The number of `pivots` before their gap, or p. The first `taken` are real ones."""
    size = len(pivots)
    after = jnp.arange(1, size, dtype=jnp.int32)
    falls = jnp.where(after <= taken, pivots[:-1] / pivots[1:], 0)
    rank = jnp.where(falls >= _GAP, after, 0).max(initial=0)
    # Rounding errors differ among themselves, so a plunge to their level outranks any later fall.
    plunges = (falls > _GAP**6) & (pivots[1:] < size * rules.rounding(pivots))
    rank = jnp.where(plunges, after, rank).min(initial=size)
    last, before = (
        jnp.where(chosen, falls, 1).max(initial=1) for chosen in (after == rank, after < rank)
    )
    # A gradual decay would pass through many of the coordinates, and not just the last few.
    few = (size - rank) * _GAP <= jnp.maximum(rank, _GAP)
    return jnp.where((rank > 0) & (few | (last >= _GAP * before)), rank, size)


def _is_rounding(lower: Array, left: Array, rank: Array) -> Array:
    """Whether rounding explains the variances that are `left` after `rank` pivots of `lower`.

    Each belongs to a combination of the coordinates that should be constant. The rounding of the
    matrix gives that a variance of a few eps times the squared length of its coefficients.
    """
    late = jnp.arange(len(lower), dtype=jnp.int32) >= rank
    lengths = (linalg.inverse(jnp.where(late[None], linalg.identity(lower), lower)) ** 2).sum(1)
    # Equal entries round alike, so their errors add up with the number of terms.
    errors = float(jnp.finfo(lower.dtype).eps) * lengths * (2.5 + 0.5 * lax.sqrt(lengths))
    return jnp.where(late, left - errors, 0).sum() <= 0


def pivoted_root(matrix: Array) -> tuple[Array, Array, Array]:
    """A square root with one column for each unit of rank, that rank, and whether the root fits.

    It is not triangular. It fits if `matrix` is semi-definite in the first half of its digits.
    """
    size, eps = len(matrix), float(jnp.finfo(matrix.dtype).eps)
    deviations, matrix = lax.sqrt(diagonal(matrix)), linalg.symmetrised(matrix)
    scale = deviations[:, None] * deviations[None]
    # A constant coordinate goes through as an independent one, and is then multiplied by zero.
    columns, rest, when = _eliminate(
        jnp.where(matrix == 0, linalg.identity(matrix), matrix / scale)
    )

    free, index = when == size, jnp.arange(size, dtype=jnp.int32)
    dropped = jnp.where(free[None] & free[:, None], abs(rest), 0).max(1)
    fits = (abs(rest) <= rules.rounding(rest) ** 0.5).all()
    # What is left of each variance becomes independent noise, of the size of what it replaces.
    error = jnp.where(free, jnp.maximum(dropped, eps), 0)
    place = operations.ranks(when)
    noise = jnp.where(free, lax.sqrt(jnp.maximum(diagonal(rest), error / 4)), 0)
    root = columns.T + jnp.where(place[:, None] == index[None], noise[:, None], 0)

    order, taken = operations.inverse_order(place), (~free).sum(dtype=jnp.int32)
    lower = take(root, order)
    rank = _gap(jnp.where(index < taken, diagonal(lower) ** 2, error.max()), taken)
    left = jnp.where((index >= rank)[:, None], columns**2, 0).sum(0) + diagonal(rest)
    rank = jnp.where(_is_rounding(lower, take(left, order), rank), rank, size)
    root = jnp.where((index < rank)[None], root, 0)
    # What was dropped or added would otherwise all show in a few of the variances.
    return root * (deviations / lax.sqrt((root**2).sum(1)))[:, None], rank, fits


def _pivoted(matrix: Array, plain: Array) -> Array:
    root, rank, fits = pivoted_root(matrix)
    definite = rank == len(matrix)
    share = jnp.where(definite, 0, rules.rounding(root) * (1 + lax.sqrt(rank.astype(root.dtype))))
    # Where the plain factor of a definite matrix exists, it is the closer one to that matrix.
    needed = fits & ~(definite & jnp.isfinite(plain[-1, -1]))
    lower = repair(
        needed, lambda: linalg.square_root(root, share * rules.peak(root, 1), rank), plain
    )
    return jnp.where(fits, lower, jnp.nan)


@jax.custom_jvp
def factor(matrix: Array) -> Array:
    """The canonical factor, or NaN throughout unless `matrix` is symmetric and semi-definite."""
    lower = linalg.cholesky(linalg.symmetrised(matrix))
    return repair(~is_clear(lower, diagonal(matrix)), partial(_pivoted, matrix, lower), lower)


@factor.defjvp
def _factor_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = factor(*primals)
    return lower, linalg.covariance_tangent(lower, *tangents)
