"""Turning a box under a Gaussian into a sequence of intervals for independent normals.

With y = L z, each row of L limits one z given those before it (Genz's separation of variables).
Two choices make the product of those intervals' probabilities vary little:

- The next *leader* is the row with the least probable interval, given typical earlier values.
- A row that the leader's z nearly fixes would make that product a step. It becomes a *follower*:
  its own z is drawn first and freely, and it limits the leader's z. A dependent row always does.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.probabilities import normal

_SHARES = (0.3, 0.1, 0.6)
"""A row follows if what is left of it is at most such a share of its weight on the leader."""


class Plan(NamedTuple):
    """Step t limits its group's leading z to (low, high) - earlier · z - own · z[t].

    The followers of a group come first, and its leader, whose `own` is 0, comes last.
    """

    low: Array
    high: Array
    earlier: Array
    own: Array
    role: Array
    """0 for a follower, 1 for a leader whose group has only upper limits, 2 for any other."""


def _typical(low: Array, high: Array) -> Array:
    """The mean of a standard normal within the limits."""
    mean = (normal.density(low) - normal.density(high)) / rules.nonzero(normal.between(low, high))
    return jnp.clip(mean, low, high)


def _plan(rows: Array, low: Array, high: Array, share: Array) -> Plan:
    size = len(rows)
    index, noise = jnp.arange(size), rules.rounding(rows) * (1 + size**0.5)
    # An interval is cheaper to draw from if its open end is the lower one.
    mirrored = high >= normal.reach(high)
    low, high = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    rows = jnp.where(mirrored[:, None], -rows, rows)
    fixed_low, fixed_high = lax.stop_gradient((low, high))

    def step(state: tuple[Array, ...], at: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        rest, done, shift, lead, leader = state
        spread = lax.sqrt((lax.stop_gradient(rest) ** 2).sum(1))
        spread = jnp.where(spread > noise, spread, 0)
        limits = [(limit - shift) / rules.nonzero(spread) for limit in (fixed_low, fixed_high)]
        steepness = jnp.where(spread == 0, 0, spread / abs(lead))
        steepness = jnp.where(done, jnp.inf, steepness)
        follows = (steepness.min() <= share) & (at > 0)
        chance = jnp.where(done, 3, jnp.where(spread == 0, 2, normal.between(*limits)))
        row = jnp.where(follows, steepness, chance).argmin()
        # Gram-Schmidt on the rows never squares them, so a nearly dependent one keeps its digits.
        live = spread[row] > 0
        unit = jnp.where(live, rest[row], 0) * lax.rsqrt(jnp.where(live, (rest[row] ** 2).sum(), 1))
        column = jnp.where(done, 0, matmul(rest, unit))
        weights = lax.stop_gradient(column)
        shift += jnp.where(follows, 0, weights * _typical(limits[0][row], limits[1][row]))
        lead, leader = jnp.where(follows, lead, weights), jnp.where(follows, leader, at)
        state = rest - column[:, None] * unit[None], done | (index == row), shift, lead, leader
        return state, (row, leader, column)

    zero = jnp.zeros_like(fixed_low)
    _, (order, leaders, columns) = lax.scan(step, (rows, zero != 0, zero, zero, index[0]), index)
    lower, leads = columns.T[order], leaders == index
    weight = lower[index, leaders]
    weight = jnp.where(abs(weight) > noise, weight, noise)
    group = index[None] == leaders[:, None]
    scaled = jnp.where(group, 0, lower / weight[:, None])
    low, high = low[order], high[order]
    low, high = jnp.where(weight < 0, high, low), jnp.where(weight < 0, low, high)
    bounded = (group & (low * jnp.sign(weight) > -normal.reach(low))[:, None]).any(0)
    low, high, role = low / weight, high / weight, jnp.where(leads, jnp.where(bounded, 2, 1), 0)
    steps = jnp.argsort(2 * leaders + leads.astype(leaders.dtype), stable=True)
    scaled = scaled[steps][:, steps]
    return Plan(low[steps], high[steps], jnp.tril(scaled, -1), scaled.diagonal(), role[steps])


def plans(rows: Array, low: Array, high: Array) -> Plan:
    """A few plans for one square root (p, p) of a correlation matrix and standardised limits (p,).

    They lie along the first axis, with the one that is usually best first.
    """
    return jax.vmap(partial(_plan, rows, low, high))(jnp.asarray(_SHARES, rows.dtype))
