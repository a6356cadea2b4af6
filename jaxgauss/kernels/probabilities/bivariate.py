"""The log-probability of a rectangle under two standard normals with correlation cos θ ≥ 0.

It is the integral, over the first coordinate, of its density times the probability of the second's
interval given it. That probability rises and falls in two steps of width tan θ, and is 1 between
them. So the integral is a closed form between two pieces that Gauss-Legendre quadrature resolves at
any correlation. Positions and densities are taken relative to the rectangle's *mode*, its point of
highest density, so that nothing underflows or cancels in the tails.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.engine.fusion import short_sum
from jaxgauss.kernels.probabilities import interval, normal
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.linalg import rules

_RULES = {4: (24, 6.0), 8: (56, 9.0)}
"""By item size: the nodes for each piece, and the deviation beyond which a density is ignored."""
_THIN, _THIN_NODES = 0.1, 4
"""A side is thin if the log-integrand changes by less than this along it. Its nodes."""
_LEAST_SINE = 1e-15
"""Below this, the two coordinates count as one."""


def _nodes(count: int, dtype: Any) -> Array:
    """(count, 2): Gauss-Legendre nodes on (0, 1), and their weights."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return jnp.asarray(np.stack([nodes + 1, weights], 1) / 2, dtype)


def _residual(side: Interval, value: Array, cosine: Array, sine: Array) -> Interval:
    """side - cos θ · value. Near a correlation of 1, only the sine has the digits of 1 - cos θ."""
    close = side.minus(value).minus(-value * sine**2 / (1 + cosine))
    return interval.where(cosine > sine, close, side.minus(cosine * value))


def _given(side: Interval, value: Array, cosine: Array, sine: Array) -> Interval:
    """One `side` in units of its coordinate's spread, given the other coordinate's `value`."""
    return _residual(side, value, cosine, sine).over(sine)


class _Mode(NamedTuple):
    value: Array
    """Of the first coordinate."""
    offsets: Interval
    """The first side, measured from there."""
    given: Interval
    """The second side, given that value."""


def _mode(first: Interval, second: Interval, cosine: Array, sine: Array) -> _Mode:
    nearest = second.nearest()
    residual = _residual(first, nearest, cosine, sine)
    free = residual.nearest() == 0
    value = jnp.where(residual.low > 0, first.low, first.high)
    value = jnp.where(free, cosine * nearest, value)
    # The product above is rounded, which a small sine would magnify.
    exact = second.from_nearest().over(sine).minus(-nearest * sine)
    given = interval.where(free, exact, _given(second, value, cosine, sine))
    return jax.tree.map(lax.optimization_barrier, _Mode(value, residual.from_nearest(), given))


def _extent(value: Array, given: Interval, cosine: Array, sine: Array, window: float) -> Array:
    """How far above the mode the highest density of a section has fallen by exp(window² / 2)."""

    def root(slope: Array, level: Array, square: Array) -> Array:
        """The larger solution of x² + 2 slope x = level, where square = slope² + level."""
        length = lax.sqrt(jnp.maximum(square, 0))
        return jnp.where(slope > 0, level / (slope + length), length - slope)

    # The log-density is one parabola between the steps, and another beyond the edge of each.
    nearest = given.nearest()
    level = window**2 + nearest**2
    between = root(value, level, value**2 + level)
    moved = between * cosine / sine
    edge = jnp.clip(moved, given.low, given.high)
    along, across = value * sine, edge * cosine
    square = jnp.where(
        edge == nearest,
        (along - across) ** 2 + window**2,
        along * (along - 2 * across) - (edge * sine) ** 2 + level,
    )
    beyond = root(along - across, window**2 + (nearest - edge) * (nearest + edge), square)
    return jnp.where(edge == moved, between, sine * beyond)


def _integral(mode: _Mode, cosine: Array, sine: Array) -> Array:
    """The probability, relative to the density at the mode times 2π sin θ."""
    (value, offsets, given), (count, window) = mode, _RULES[sine.dtype.itemsize]
    slope, nearest = cosine / sine, given.nearest()
    downwards = given.mirrored(jnp.ones_like(sine, bool))
    start = jnp.maximum(offsets.low, -_extent(-value, downwards, cosine, sine, window))
    end = jnp.minimum(offsets.high, _extent(value, given, cosine, sine, window))
    start, end = lax.optimization_barrier(start), lax.optimization_barrier(end)
    steps = jnp.stack([given.low + window, given.high - window]) / rules.nonzero(slope)[None]
    rise, fall = jnp.clip(steps, start[None], end[None])
    level = (rise < fall) & (slope > 0)
    rise, fall = (jnp.where(level, a, 0.5 * (start + end)) for a in (rise, fall))
    flat = Interval(value + rise, value + fall, fall - rise)
    offset = jnp.clip(-value, rise, fall)
    fallen = 0.5 * nearest**2 - offset * (value + 0.5 * offset)
    closed = jnp.where(level, interval.scaled_mass(flat) * jnp.exp(fallen), 0)

    starts, lengths = jnp.concatenate([start, fall]), jnp.concatenate([rise - start, end - fall])
    value, slope, given = jax.tree.map(lambda a: jnp.tile(a, 2), (value, slope, given))
    nearest, moves = given.nearest(), given.from_nearest()

    def add(total: Array, node: Array) -> tuple[Array, None]:
        offset = starts + lengths * node[0]
        shift = slope * offset
        moved = jnp.clip(-nearest, moves.low - shift, moves.high - shift)
        fallen = offset * (value + 0.5 * offset) + moved * (nearest + 0.5 * moved)
        return total + node[1] * interval.scaled_mass(given.minus(shift)) * jnp.exp(-fallen), None

    sums = lax.scan(add, jnp.zeros_like(starts), _nodes(count, sine.dtype))[0]
    return closed + normal.PEAK * short_sum((lengths * sums).reshape(2, -1))


@jax.jit
def _measure(sides: Interval, cosine: Array, sine: Array) -> tuple[Array, Array]:
    """The log-probability, and the `_integral`."""
    mode = _mode(interval.at(sides, 0), interval.at(sides, 1), cosine, sine)
    # Only limits near `interval.reach` take this out of range, and their squares then dwarf it.
    integral = jnp.fmax(_integral(mode, cosine, sine), float(jnp.finfo(sine.dtype).tiny))
    integral = jnp.minimum(integral, 2)
    return jnp.log(integral) - 0.5 * (mode.value**2 + mode.given.nearest() ** 2), integral


@jax.custom_jvp
def _wide(sides: Interval, cosine: Array, sine: Array, known: Array, integral: Array) -> Array:
    """The `known` result of `_measure`, with its derivatives."""
    return known


@jax.jit
def _shares(sides: Interval, given: Interval, cosine: Array, sine: Array, integral: Array) -> Array:
    """(2, 2, n): the density along each edge over the probability, both measured from the mode."""
    others, angle = interval.at(sides, slice(None, None, -1)), (cosine[None], sine[None])
    value, offsets, at_mode = jax.tree.map(lambda a: a[None], _mode(sides, others, *angle))
    offset, nearest = jnp.concatenate([offsets.low, offsets.high]), at_mode.nearest()
    shift, moving = offset * (cosine / sine)[None, None], at_mode.from_nearest()
    moved = jnp.where(
        abs(shift) <= abs(nearest),
        jnp.clip(-nearest, moving.low - shift, moving.high - shift),
        given.nearest() - nearest,
    )
    fallen = offset * (value + 0.5 * offset) + moved * (nearest + 0.5 * moved)
    shares = normal.PEAK * interval.scaled_mass(given) * jnp.exp(-fallen) / integral[None, None]
    return lax.optimization_barrier(jnp.nan_to_num(shares, posinf=0))


@_wide.defjvp
def _wide_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # An edge that moves adds its density times the other side's probability given that edge.
    # By Plackett's identity the slope in cos θ is the signed sum of the densities at the corners,
    # so that in θ is -sin θ times as much, and stays finite near a correlation of 1.
    (sides, cosine, sine, _, integral), (moves, d_cosine, d_sine, *_) = primals, tangents
    result, turn = _wide(*primals), cosine * d_sine - sine * d_cosine
    others, edges = interval.at(sides, (None, slice(None, None, -1))), jnp.stack(sides[:2])
    given = _given(others, edges, cosine[None, None], sine[None, None])
    given = Interval(*map(lax.optimization_barrier, jnp.broadcast_arrays(*given)))
    # The edges' shares take their values from the mode, and their derivatives from the logarithms.
    shares = _shares(*lax.stop_gradient((sides, given, cosine, sine, integral)))
    logs = interval.log_mass(given) - 0.5 * edges**2 - result[None, None]
    shares *= jnp.exp(_zero_with_slope(logs))
    corners = shares[:, 0] * interval.mean(interval.at(given, (slice(None), 0)))
    change = short_sum(shares[1] * moves.high - shares[0] * moves.low)
    return result, change + lax.optimization_barrier(corners[1] - corners[0]) * turn


@jax.custom_jvp
def _zero_with_slope(a: Array) -> Array:
    """Unlike a - stop_gradient(a), this is 0 even if the compiler rounds `a` in two ways."""
    return jnp.zeros_like(a)


_zero_with_slope.defjvp(lambda primals, tangents: (_zero_with_slope(*primals), *tangents))


@jax.jit
def _are_thin(sides: Interval, cosine: Array, sine: Array) -> Array:
    """(2, n), for each side."""
    slope = (cosine / sine)[None]
    others = interval.at(sides, slice(None, None, -1))
    given = _given(others, sides.low, cosine[None], sine[None])
    window = _RULES[sine.dtype.itemsize][1]
    level = (given.low < -window) & (given.high - slope * sides.width > window)
    rate = 1 + abs(sides.low) + jnp.where(level, 0, slope * (1 + abs(given.nearest())))
    return sides.width * rate < _THIN


def _thin(side: Interval, other: Interval, cosine: Array, sine: Array) -> Array:
    """A few nodes along a thin `side`, whose two edges' shares of the derivative would cancel."""
    nodes = _nodes(_THIN_NODES, sine.dtype)
    offset = nodes[:, :1] * side.width[None]
    given = interval.at(_given(other, side.low, cosine, sine), None)
    logs = interval.log_mass(given.minus(offset * (cosine / sine)[None]))
    logs -= offset * (side.low[None] + 0.5 * offset)
    average = jax.nn.logsumexp(lax.optimization_barrier(logs + jnp.log(nodes[:, 1:])), 0)
    return average + jnp.log(side.width) - 0.5 * side.low**2 + math.log(normal.PEAK)


def note_count(near_one: bool) -> int:
    return 6 if near_one else 2


def rectangle(
    sides: Interval, cosine: Array, sine: Array, notes: Array | None
) -> tuple[Array, Array]:
    """For sides (2, n) of positive width, and any cos θ and sin θ ≥ 0, (n,), and notes (2, n)."""
    sides = sides.mirrored(jnp.stack([jnp.zeros_like(cosine, bool), cosine < 0]))
    cosine = jnp.where(cosine < 0, -cosine, cosine)
    first, second = interval.at(sides, 0), interval.at(sides, 1)
    harmless, common, same = interval.around_zero(sine), first.meet(second), sine < _LEAST_SINE
    line = interval.log_mass(interval.where(common.width > 0, common, harmless))
    line = jnp.where(common.width > 0, line, -jnp.inf)

    cosine, sine = jnp.where(same, 0, cosine), jnp.where(same, 1, sine)
    thin = (
        lax.optimization_barrier(
            _are_thin(*lax.stop_gradient((sides, cosine, sine))).astype(sine.dtype)
        )
        > 0
    )
    side = interval.where(thin[0], first, interval.where(thin[1], second, harmless))
    other = interval.where(thin[0], second, interval.where(thin[1], first, harmless))
    thin = thin[0] | thin[1]
    box = interval.where(thin[None], interval.at(harmless, None), sides), cosine, sine
    notes = jnp.stack(_measure(*lax.stop_gradient(box))) if notes is None else notes
    wide = _wide(*box, *notes)
    value = jnp.where(same, line, jnp.where(thin, _thin(side, other, cosine, sine), wide))
    return value - lax.stop_gradient(jnp.maximum(value, 0)), notes


def near_one(
    sides: Interval, cosine: Array, sine: Array, notes: Array | None
) -> tuple[Array, Array]:
    """`rectangle`, from the mass outside where that is small, so as to keep its digits near 0."""
    first, second = interval.at(sides, 0), interval.at(sides, 1)
    far = jnp.full_like(sine, interval.reach(sine))
    # Beside a side that is open there is nothing, and the side itself stands in.
    closed = jnp.stack([second.low > -far, second.high < far])
    lower = interval.where(closed[0], Interval(-far, second.low, far), second)
    upper = interval.where(closed[1], Interval(second.high, far, far), second)
    three = jax.tree.map(
        lambda a, *b: jnp.stack([jnp.tile(a, 3), jnp.concatenate(b)]), first, second, lower, upper
    )
    known = None if notes is None else notes.reshape(2, -1)
    logs, notes = rectangle(three, jnp.tile(cosine, 3), jnp.tile(sine, 3), known)
    logs = logs.reshape(3, -1)
    outside = short_sum(jnp.where(closed, jnp.exp(logs[1:]), 0))
    outside -= jnp.expm1(interval.log_mass(first))
    log = jnp.where(outside < 0.5, jnp.log1p(-jnp.minimum(outside, 0.5)), logs[0])
    return log, notes.reshape(6, -1)
