"""The one update behind conditionals and posteriors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.fusion import short_sum
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.densities.density import overflowed
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.factors.dependence import Source
from jaxgauss.kernels.updates import rotations
from jaxgauss.linalg import Triangle, diagonal, outer, product, rules

_DOUBT = 0.01
"""A pivot below this share of its row's terms may be rounding that earlier rows have magnified."""


class Rank(NamedTuple):
    """What tells whether an observation only repeats others."""

    floor: Array
    """As for `linalg.triangularise`. It is zero for a row that is known to be independent."""
    source: Source | None = None
    """If the seen rows are the image of a factor."""

    def doubtful(self, seen: Array) -> Array:
        """Given a factor whose pivots are no larger than those of the seen part."""
        return (abs(diagonal(seen)) * linalg.dependence_share(seen) < _DOUBT * self.floor).any()

    def independent(self, rows: Array) -> Array:
        """The seen `rows`, with zeros for all but a well-conditioned basis.

        In their given order, the first few could fix the rest only by a far extrapolation.
        """
        tested, floor = rows, self.floor
        if self.source is not None:
            definite = self.source.nullity == 0
            own = self.source.map_rows(rows[:, : len(rows)])
            tested = jnp.where(definite, own, rows)
            floor = jnp.where(definite & (floor > 0), linalg.dependence_floor(own), floor)
        return jnp.where((dependence.basis(tested, floor).chosen | (floor == 0))[:, None], rows, 0)


class Joint(NamedTuple):
    """A square root [[N, B], [C, L]] of (seen, hidden), laid out as `linalg.triangularise` asks."""

    seen: Array
    seen_by_hidden: Array | None
    hidden_by_seen: Array | None
    hidden: Array

    def rows(self) -> list[Array]:
        """[N, B] and [C, L]."""
        seen, above, below, lower = self
        if above is None:
            above = jnp.zeros_like(seen, shape=(len(seen), len(lower)))
        if below is None:
            below = jnp.zeros_like(lower, shape=(len(lower), len(seen)))
        return [jnp.concatenate(row, 1) for row in [(seen, above), (below, lower)]]


class Update(NamedTuple):
    """The hidden part given the seen one, and the two terms of the seen part's log-density."""

    lower: Array
    shift: Array
    distance: Array
    log_determinant: Array


def _without_repeats(joint: Joint, rank: Rank) -> list[Array]:
    above, below = joint.rows()
    stacked = jnp.concatenate([rank.independent(above), below])
    return _blocks(linalg.square_root(stacked, jnp.zeros_like(stacked[:, 0])), len(above))


def _blocks(whole: Array, count: int) -> list[Array]:
    return [whole[:count, :count], whole[count:, :count], whole[count:, count:]]


def rotate(joint: Joint, rank: Rank, residual: Array) -> Update:
    """Triangularise to [[S, 0], [K, R]]: S is the seen part's factor and K S⁻¹ is the gain.

    An observation that only repeats others has a zero column, and so no effect.
    """
    seen, above, gain, lower = joint
    if above is not None:
        whole = linalg.triangularise(jnp.concatenate(joint.rows()), rank.floor)
        seen, gain, lower = _blocks(whole, len(seen))
    assert gain is not None
    again = partial(_without_repeats, joint, rank)
    seen, gain, lower = repair(rank.doubtful(seen), again, [seen, gain, lower])
    white = linalg.solve(linalg.with_unit_pivots(seen), residual)
    return Update(lower, product(gain, white), short_sum(white**2), linalg.log_determinant(seen))


def _inform(joint: Joint, rank: Rank, residual: Array) -> Update:
    """The same update in products, at a third of the cost. If it loses digits, it rotates.

    With E = N⁻¹ B, the noise behind the hidden part has precision I + EᵀE = U Uᵀ. U is upper
    triangular, so the new factor (L - C E) U⁻ᵀ is lower triangular. No variance is subtracted.
    """
    seen, above, below, lower = joint
    assert above is not None
    white = linalg.solve(seen, residual)
    # Reversing the hidden coordinates makes U a Cholesky factor.
    effect = linalg.solve(seen, above[:, ::-1])
    precision = outer(effect.T) + linalg.identity(lower)
    root = linalg.cholesky(precision)
    lower = lower[:, ::-1] if below is None else lower[:, ::-1] - product(below, effect)
    source = linalg.solve_transposed(root, linalg.solve(root, product(effect.T, white)))
    shift = product(lower, source)
    found = Update(
        linalg.mirrored(linalg.divide(root, lower[::-1].T)),
        shift if below is None else shift + product(below, white),
        short_sum((white - product(effect, source)) ** 2) + short_sum(source**2),
        linalg.log_determinant(seen) + linalg.log_determinant(root),
    )
    # No eigenvalue of the precision is below 1, so its diagonal bounds what squaring cost.
    sound = (diagonal(precision) < rules.LOST_UNITS).all() & ~rank.doubtful(seen)
    return repair(~sound, partial(rotate, joint, rank, residual), found)


def split(method: Any, head: Array, rows: Array, rank: Rank, share: Array) -> tuple[Array, Array]:
    """A `method` of `rotations` for the seen rows, without any that only repeat others."""
    seen, turn = method(head, rows, rank.floor, share)

    def without_repeats() -> Any:
        kept = rank.independent(jnp.concatenate([head, rows], 1))
        return method(*jnp.split(kept, [len(head)], 1), jnp.zeros_like(rank.floor), share)

    return repair(rank.doubtful(seen), without_repeats, (seen, turn))


def tangent(lower: Array, primals: Any, tangents: Any) -> Update:
    """The change of `update(*primals)`, whose new factor is `lower`.

    With the seen rows [S, 0] Θᵀ and the hidden rows H, the gain is H Θ₁ S⁻¹, and H Θ₂ is a root of
    the new covariance. Nothing is subtracted from H, which may be far larger than that root.
    """

    def by_rotations(joint: Joint, rank: Rank, residual: Array) -> Update:
        (above, below), count = joint.rows(), len(joint.seen)
        share = jnp.asarray(rules.rounding(above), above.dtype)
        seen, turn = split(rotations.whole, joint.seen, above[:, count:], rank, share)
        white = linalg.solve(linalg.with_unit_pivots(seen), residual)
        if joint.hidden_by_seen is None:
            below, turn = Triangle(joint.hidden), turn[count:]
        shift, root = (
            product(below, product(turn[:, :count], white)),
            product(below, turn[:, count:]),
        )
        return Update(root, shift, (white**2).sum(0), rotations.log_determinant(seen))

    found, moved = jax.jvp(by_rotations, primals, tangents)
    return moved._replace(lower=linalg.root_tangent(lower, [found.lower], [moved.lower]))


@jax.custom_jvp
def _coupled(joint: Joint, rank: Rank, residual: Array) -> Update:
    seen, hidden = len(joint.seen), len(joint.hidden)
    informs = seen >= thresholds.INFORMATION_COUNT and 4 * seen >= hidden
    rotates = not informs and linalg.rotates_well(seen + hidden, seen + hidden, seen)
    return (rotate if rotates else _inform)(joint, rank, residual)


@_coupled.defjvp
def _coupled_jvp(primals: Any, tangents: Any) -> tuple[Update, Update]:
    found = _coupled(*primals)
    return found, tangent(found.lower, primals, tangents)


def update(joint: Joint, rank: Rank, residual: Array) -> Update:
    """Given the seen part's `residual` (q, n), with one column for each point."""
    found = (rotate if joint.seen_by_hidden is None else _coupled)(joint, rank, residual)
    return found._replace(distance=overflowed(found.distance, short_sum(abs(residual))))
