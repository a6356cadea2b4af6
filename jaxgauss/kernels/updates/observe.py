"""The one update behind conditionals and posteriors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import from_lanes, points_from_lanes, to_lanes
from jaxgauss.kernels.algebra.products import flipped, outer, product, triangle
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.densities.density import log_determinant, overflowed
from jaxgauss.kernels.factors import dependence, roots, triangles
from jaxgauss.kernels.factors.dependence import Source
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.routes import Route

_DOUBT = 0.01
"""A pivot below this share of its row's terms may be rounding that earlier rows have magnified."""


class Rank(NamedTuple):
    """What tells whether an observation only repeats others."""

    floor: Array
    """As for `blocks.triangularise`. It is zero for a row that is known to be independent."""
    source: Source | None = None
    """If the seen rows are the image of a factor."""

    def doubtful(self, route: Route, seen: Array) -> Array:
        """For each lane, given a factor whose pivots are no larger than those of the seen part."""
        pivots = abs(blocks.pivots(route, seen)) * blocks.dependence_share(seen)
        return ~rules.every_row(~(pivots < _DOUBT * self.floor))

    def independent(self, rows: Array) -> Array:
        """The seen `rows`, with zeros for all but a well-conditioned basis.

        In their given order, the first few could fix the rest only by a far extrapolation.
        """
        tested, floor = rows, self.floor
        if self.source is not None:
            definite = (self.source.nullity == 0)[None]
            own = self.source.map_rows(rows[:, : len(rows)])
            tested = jnp.where(definite[None], own, rows)
            floor = jnp.where(definite & (floor > 0), blocks.dependence_floor(own), floor)
        return jnp.where((dependence.basis(tested, floor).chosen | (floor == 0))[:, None], rows, 0)


class Joint(NamedTuple):
    """A square root [[N, B], [C, L]] of (seen, hidden), laid out as `blocks.triangularise` asks."""

    seen: Array
    seen_by_hidden: Array | None
    hidden_by_seen: Array | None
    hidden: Array

    def rows(self) -> list[Array]:
        """[N, B] and [C, L]."""
        seen, above, below, lower = self
        if above is None:
            above = jnp.zeros_like(seen, shape=(len(seen), *lower.shape[1:]))
        if below is None:
            below = jnp.zeros_like(lower, shape=(len(lower), *seen.shape[1:]))
        return [jnp.concatenate(row, 1) for row in [(seen, above), (below, lower)]]


Pose = Callable[..., tuple[tuple[Joint, Array, Array], Rank]]
"""Takes a route and tiles. Gives the joint root, the residual, the hidden mean and the `Rank`."""


class Update(NamedTuple):
    """The hidden part given the seen one, and the two terms of the seen part's log-density."""

    lower: Array
    shift: Array
    distance: Array
    log_determinant: Array


def _redone(route: Route, joint: Joint, rank: Rank, usual: list[Array]) -> Any:
    """`usual`, or which is [S] or [S, K, R], redone in doubtful lanes without repeated rows."""
    doubtful, count = rank.doubtful(route, usual[0]), len(usual[0])

    def again() -> Any:
        rows = joint.rows()[: len(usual)]
        stacked = jnp.concatenate([rank.independent(rows[0]), *rows[1:]])
        whole = blocks.square_root(route.for_repairs(), stacked, jnp.zeros_like(stacked[:, 0]))
        pairs = zip(_blocks(whole, count), usual, strict=False)
        return [jnp.where(doubtful[None, None], *pair) for pair in pairs]

    return lax.cond(doubtful.any(), again, lambda: usual)


def _blocks(whole: Array, count: int) -> list[Array]:
    return [whole[:count, :count], whole[count:, :count], whole[count:, count:]]


def seen_factor(route: Route, joint: Joint, rank: Rank) -> Array:
    """The S of `rotate`."""
    assert joint.seen_by_hidden is not None
    seen = roots.factor(route, Stack(joint.seen, joint.seen_by_hidden, rank.floor))
    return _redone(route, joint, rank, [seen])[0]


def rotate(route: Route, joint: Joint, rank: Rank, residual: Array) -> Update:
    """Triangularise to [[S, 0], [K, R]]: S is the seen part's factor and K S⁻¹ is the gain.

    An observation that only repeats others has a zero column, and so no effect.
    """
    seen, above, gain, lower = joint
    if above is not None:
        whole = blocks.triangularise(route, jnp.concatenate(joint.rows()), rank.floor)
        seen, gain, lower = _blocks(whole, len(seen))
    assert gain is not None
    seen, gain, lower = _redone(route, joint, rank, [seen, gain, lower])
    white = blocks.solve(route, blocks.with_unit_pivots(seen), residual)
    shift = product(route, gain, white)
    return Update(lower, shift, rules.row_sum(white**2), log_determinant(route, seen))


def _inform(route: Route, joint: Joint, rank: Rank, residual: Array) -> Update:
    """The same update in products, at a third of the cost. Lanes that lose digits are rotated.

    With E = N⁻¹ B, the noise behind the hidden part has precision I + EᵀE = U Uᵀ. U is upper
    triangular, so the new factor (L - C E) U⁻ᵀ is lower triangular. No variance is subtracted.
    """
    seen, above, below, lower = joint
    assert above is not None
    times = partial(product, route)
    white = blocks.solve(route, seen, residual)
    # Reversing the hidden coordinates makes U a Cholesky factor.
    effect = blocks.solve(route, seen, above[:, ::-1])
    precision = outer(route, flipped(effect)) + blocks.identity(lower)
    root = blocks.cholesky(route, precision)
    lower = lower[:, ::-1] if below is None else lower[:, ::-1] - times(below, effect)
    pull = blocks.solve(route, root, times(flipped(effect), white))
    source = blocks.solve_transposed(route, root, pull)
    shift = times(lower, source) if below is None else times(lower, source) + times(below, white)
    update = Update(
        blocks.mirrored(blocks.divide(route, root, blocks.transpose(lower[::-1]))),
        shift,
        rules.row_sum((white - times(effect, source)) ** 2) + rules.row_sum(source**2),
        log_determinant(route, seen) + log_determinant(route, root),
    )
    # No eigenvalue of the precision is below 1, so its diagonal bounds what squaring cost.
    sound = rules.every_row(blocks.pivots(route, precision) < routes.LOST_UNITS)
    sound &= ~rank.doubtful(route, seen)
    again = partial(rotate, route.for_repairs())
    return repaired(update, ~sound, again, (joint, rank, residual), axis=-1)


def tangent(
    route: Route, lower: Array, seen: Array, primals: Sequence[Array], tangents: Sequence[Array]
) -> Update:
    """The change of an update with the new factor `lower`, where the seen part's factor is `seen`.

    `primals` are the square root's seen rows P and hidden rows H, and the residual r. Q = S⁻¹ P has
    orthonormal rows, the gain is G S⁻¹ with G = H Qᵀ, and M = H - G Q is a root of the new
    covariance. That gain makes M Mᵀ least, so its own change drops out: dM = dH - G S⁻¹ dP.
    """
    (above, below, residual), (d_above, d_below, d_residual) = primals, tangents
    times, live = partial(product, route), (blocks.pivots(route, seen) != 0)[:, None]
    whitener = triangle(jnp.where(live, blocks.inverse(route, blocks.with_unit_pivots(seen)), 0))
    basis, turned, white = (times(whitener, a) for a in (above, d_above, residual))
    gain, source = times(below, flipped(basis)), times(flipped(basis), white)
    rest, d_rest = below - times(gain, basis), d_below - times(gain, turned)
    d_white = times(whitener, d_residual)
    return Update(
        blocks.root_tangent(route, lower, [rest], [d_rest]),
        times(d_rest, source) + times(rest, times(flipped(turned), white)) + times(gain, d_white),
        2 * (white * (d_white - times(turned, source))).sum(0),
        2 * (turned * basis).sum((0, 1)),
    )


def _as_tiles(route: Route, update: Update, mean: Array) -> list[Array]:
    return [
        from_lanes(route, update.lower),
        points_from_lanes(route, mean + update.shift),
        update.distance.T[..., None],
        update.log_determinant[:, None, None],
    ]


def _kernel(route: Route, *tiles: Array, pose: Pose, wanted: int, **options: Any) -> list[Array]:
    (joint, residual, mean), rank = pose(route, *tiles, **options)
    many = routes.informs(route, len(joint.seen), len(joint.hidden))
    method = _inform if many and joint.seen_by_hidden is not None else rotate
    update = method(route, joint, rank, residual)
    update = update._replace(distance=overflowed(update.distance, rules.row_sum(abs(residual))))
    return _as_tiles(route, update, mean)[:wanted]


def _rule(
    route: Route, results: Any, tiles: Any, moved: Any, *, pose: Pose, wanted: int, **options: Any
) -> list[Array]:
    posed = partial(pose, route, **options)
    (joint, residual, _), change, rank = jax.jvp(posed, tiles, moved, has_aux=True)
    if joint.seen_by_hidden is None:
        kernel = partial(_kernel, route, pose=pose, wanted=wanted, **options)
        return jax.jvp(kernel, tiles, moved)[1]
    seen = seen_factor(route, joint, rank)
    rows = [*joint.rows(), residual], [*change[0].rows(), change[1]]
    update = tangent(route, to_lanes(route, results[0]), seen, *rows)
    return _as_tiles(route, update, change[2])[:wanted]


def of_batch(
    pose: Pose, matrices: Any, points: Any, count: int, *, evidence: bool, **options: Any
) -> Sequence[Array]:
    """The factor and mean of `count` hidden coordinates, and the two terms of the `evidence`."""
    results = [(count, count), (count,), (1,), (1, 1)][: 4 if evidence else 2]
    size = max(a.shape[-1] for a in matrices)
    options |= {"pose": pose, "wanted": len(results), "tangent": _rule}
    return triangles.run(_kernel, matrices, points, results, size=size, **options)
