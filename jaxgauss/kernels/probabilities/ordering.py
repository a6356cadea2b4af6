"""Turning a box under a Gaussian into a sequence of intervals for independent normals.

With y = L z, each row of L limits one z given those before it (Genz's separation of variables).
Two choices make the product of those intervals' probabilities vary little:

- The next *leader* is the row with the least probable interval, given typical earlier values.
- A row that the leader's z nearly fixes would make that product a step. It becomes a *follower*:
  its own z is drawn first and freely, and it limits the leader's z. A dependent row always does.

Far in a tail, the rows that bind at the box's mode need not be the least probable ones. Once
tilting has found how stiffly each row binds, the stiffest can lead instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.probabilities import interval
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.linalg import matmul, rules

FOLLOWER, BELOW, BETWEEN, TILTED = range(4)
"""The roles of a step. The last three are leaders: of a group that has only upper limits, of any
other group, and of any group in a plan that is tilted."""


class Plan(NamedTuple):
    """Step t limits its group's leading z to limits - earlier · z - own · z[t].

    The followers of a group come first, and its leader, whose `own` is 0, comes last.
    """

    limits: Interval
    earlier: Array
    own: Array
    role: Array
    tilt: Array
    """The mean of the normal from which z[t] is drawn."""


class Order(NamedTuple):
    """The choices behind a plan, which have no derivatives."""

    rows: Array
    """In the order in which they are orthogonalised."""
    leaders: Array
    """For each of those, the place of its leader in that order."""
    live: Array
    """Whether more than rounding error was left of it."""

    def steps(self) -> Array:
        """The places in this order of a plan's steps."""
        leads = self.leaders == jnp.arange(len(self.rows), dtype=self.leaders.dtype)
        return jnp.argsort(2 * self.leaders + leads.astype(self.leaders.dtype), stable=True)


def _noise(rows: Array) -> float:
    return rules.rounding(rows) * (1 + len(rows) ** 0.5)


def _eliminated(rest: Array, row: Array, live: Array, done: Array) -> tuple[Array, Array]:
    """What is left of the rows without their parts along one, and the lengths of those parts."""
    # Gram-Schmidt on the rows never squares them, so a nearly dependent one keeps its digits.
    unit = jnp.where(live, rest[row], 0) * lax.rsqrt(jnp.where(live, (rest[row] ** 2).sum(), 1))
    column = jnp.where(done, 0, matmul(rest, unit))
    return rest - column[:, None] * unit[None], column


def chosen(rows: Array, box: Interval, share: Array, stiffness: Array) -> tuple[Order, Plan]:
    """For a square root (p, p) of a correlation matrix, and standardised limits (p,).

    A row follows if what is left of it is at most the `share` of its weight on the leader. Rows
    lead by their `stiffness` (p,), unless that is zero throughout.
    """
    index = jnp.arange(len(rows), dtype=jnp.int32)

    def step(state: tuple[Array, ...], at: Array) -> tuple[tuple[Array, ...], tuple[Order, Array]]:
        rest, done, shift, lead, leader = state
        deviation = lax.sqrt((rest**2).sum(1))
        deviation = jnp.where(deviation > _noise(rows), deviation, 0)
        limits = box.minus(shift).over(rules.nonzero(deviation))
        steepness = jnp.where(deviation == 0, 0, deviation / abs(lead))
        steepness = jnp.where(done, jnp.inf, steepness)
        follows = (steepness.min() <= share) & (at > 0)
        chance = jnp.where(stiffness > 0, -stiffness * deviation, interval.log_mass(limits))
        chance = jnp.where(done, 2, jnp.where(deviation == 0, 1, chance))
        row = lax.argmin(jnp.where(follows, steepness, chance), 0, jnp.int32)
        rest, column = _eliminated(rest, row, deviation[row] > 0, done)
        shift += jnp.where(follows, 0, column * interval.mean(interval.at(limits, row)))
        lead, leader = jnp.where(follows, lead, column), jnp.where(follows, leader, at)
        state = rest, done | (index == row), shift, lead, leader
        return state, (Order(row, leader, deviation[row] > 0), column)

    zero = jnp.zeros_like(box.low)
    order, columns = lax.scan(step, (rows, zero != 0, zero, zero, index[0]), index)[1]
    return order, _assembled(columns, box, order)


def replayed(rows: Array, box: Interval, order: Order) -> Plan:
    """The plan of a given `order`, as a differentiable function."""
    index = jnp.arange(len(rows), dtype=jnp.int32)

    def step(state: tuple[Array, Array], own: Order) -> tuple[tuple[Array, Array], Array]:
        rest, column = _eliminated(state[0], own.rows, own.live, state[1])
        return (rest, state[1] | (index == own.rows)), column

    return _assembled(lax.scan(step, (rows, index < 0), order)[1], box, order)


def _assembled(columns: Array, box: Interval, order: Order) -> Plan:
    index, far = jnp.arange(len(columns), dtype=jnp.int32), interval.reach(columns)
    lower, box, leaders = columns.T[order.rows], interval.at(box, order.rows), order.leaders
    weight = lower[index, leaders]
    weight = jnp.where(abs(weight) > _noise(lower), weight, _noise(lower))
    group = index[None] == leaders[:, None]
    scaled = jnp.where(group, 0, lower / weight[:, None])
    limits = box.mirrored(weight < 0).over(abs(weight))
    bounded = (group & (limits.low > -far)[:, None]).any(0)
    role = jnp.where(leaders == index, jnp.where(bounded, BETWEEN, BELOW), FOLLOWER)
    steps = order.steps()
    scaled, limits, role = scaled[steps][:, steps], interval.at(limits, steps), role[steps]
    own = scaled.diagonal()
    return Plan(limits, jnp.tril(scaled, -1), own, role.astype(jnp.int32), jnp.zeros_like(own))
