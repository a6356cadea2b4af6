"""The one update behind conditionals and posteriors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxgauss.kernels import blocks, routes, rules
from jaxgauss.kernels.density import log_determinant, overflowed
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Route

Floor = Partial
"""Gives the `floor` of `blocks.triangularise`. It is called only if there are rotations to do."""


class Joint(NamedTuple):
    """A square root [[N, B], [C, L]] of (seen, hidden), laid out as `blocks.triangularise` asks."""

    seen: Array
    seen_by_hidden: Array | None
    hidden_by_seen: Array | None
    hidden: Array


class Update(NamedTuple):
    """The hidden part given the seen one, and the two terms of the seen part's log-density."""

    lower: Array
    shift: Array
    distance: Array
    log_determinant: Array


def rotate(route: Route, joint: Joint, floor: Floor, residual: Array) -> Update:
    """Triangularise to [[S, 0], [K, R]]: S is the seen part's factor and K S⁻¹ is the gain.

    An observation that only repeats others has a zero column, and so no effect.
    """
    seen, above, gain, lower = joint
    if gain is None:
        gain = jnp.zeros_like(lower, shape=(len(lower), *seen.shape[1:]))
    if above is not None:
        stacked = jnp.concatenate(
            [jnp.concatenate(row, 1) for row in [(seen, above), (gain, lower)]]
        )
        whole, count = blocks.triangularise(route, stacked, floor()), len(seen)
        seen, gain, lower = whole[:count, :count], whole[count:, :count], whole[count:, count:]
    white = blocks.solve(route, blocks.with_unit_pivots(seen), residual)
    shift = blocks.product(route, gain, white)
    return Update(lower, shift, rules.row_sum(white**2), log_determinant(route, seen))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inform(route: Route, joint: Joint, floor: Floor, residual: Array) -> Update:
    """The same update in products, at a third of the cost. Lanes that lose digits are rotated.

    With E = N⁻¹ B, the noise behind the hidden part has precision I + EᵀE = U Uᵀ. U is upper
    triangular, so the new factor (L - C E) U⁻ᵀ is lower triangular. No variance is subtracted.
    """
    seen, above, below, lower = joint
    assert above is not None
    times = partial(blocks.product, route)
    white = blocks.solve(route, seen, residual)
    # Reversing the hidden coordinates makes U a Cholesky factor.
    effect = blocks.solve(route, seen, above[:, ::-1])
    precision = times(blocks.transpose(effect), effect) + blocks.identity(lower)
    root = blocks.cholesky(route, precision)
    lower = lower[:, ::-1] if below is None else lower[:, ::-1] - times(below, effect)
    pull = blocks.solve(route, root, times(blocks.transpose(effect), white))
    source = blocks.solve_transposed(route, root, pull)
    shift = times(lower, source) if below is None else times(lower, source) + times(below, white)
    update = Update(
        blocks.transpose(blocks.solve(route, root, blocks.transpose(lower))[::-1]),
        shift,
        rules.row_sum((white - times(effect, source)) ** 2) + rules.row_sum(source**2),
        log_determinant(route, seen) + log_determinant(route, root),
    )
    # No eigenvalue of the precision is below 1, so its diagonal bounds what squaring cost.
    sound = rules.every_row(blocks.pivots(route, precision) < routes.LOST_UNITS)
    return repaired(update, ~sound, partial(rotate, route), (joint, floor, residual), axis=-1)


@_inform.defjvp
def _inform_jvp(route: Route, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(rotate, route), primals, tangents)


def observe(route: Route, joint: Joint, floor: Floor, residual: Array) -> Update:
    """Condition on the seen part being `residual` (count, points, lanes) away from its mean."""
    count = len(joint.seen)
    many = count >= routes.INFORMATION_COUNT and 4 * count >= len(joint.hidden)
    method = _inform if many and joint.seen_by_hidden is not None else rotate
    update = method(route, joint, floor, residual)
    return update._replace(distance=overflowed(update.distance, rules.row_sum(abs(residual))))
