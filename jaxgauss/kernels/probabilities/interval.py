"""Intervals under the standard normal, elementwise, with relative accuracy however narrow or far.

Every formula is free of cancellation, and so are its derivatives.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.probabilities import normal

_NARROW = 0.5
"""Below this width, in units of the length over which the density changes, a series takes over."""
_TERMS = {4: 4, 8: 8}
"""Of that series, by item size."""


def reach(a: Array) -> float:
    """What stands in for an infinite limit in the type of `a`. Its square is still finite."""
    return 1e18 if a.dtype == jnp.float32 else 1e150


class Interval(NamedTuple):
    """The width is held too, because the limits of a narrow interval lose it when they move."""

    low: Array
    high: Array
    width: Array

    def minus(self, shift: Array) -> "Interval":
        return Interval(self.low - shift, self.high - shift, self.width)

    def over(self, scale: Array) -> "Interval":
        """Divided by a positive `scale`, and kept within `reach`."""
        far = reach(scale)

        def divided(a: Array) -> Array:
            inside = abs(a) < far * scale
            return jnp.where(inside, jnp.where(inside, a, 0) / scale, jnp.sign(a) * far)

        return Interval(*map(divided, self))

    def mirrored(self, mask: Array) -> "Interval":
        low, high = jnp.where(mask, -self.high, self.low), jnp.where(mask, -self.low, self.high)
        return Interval(low, high, self.width)

    def nearest(self) -> Array:
        """The point that is closest to zero."""
        return jnp.where(self.low > 0, self.low, jnp.where(self.high < 0, self.high, 0))

    def from_nearest(self) -> "Interval":
        """Measured from `nearest`."""
        above, below = self.low > 0, self.high < 0
        low = jnp.where(above, 0, jnp.where(below, -self.width, self.low))
        high = jnp.where(above | below | (self.width < 1), low + self.width, self.high)
        return Interval(low, high, self.width)

    def meet(self, other: "Interval") -> "Interval":
        """The intersection, whose width is not positive if it is empty."""
        low, high = jnp.maximum(self.low, other.low), jnp.minimum(self.high, other.high)
        own = (self.low >= other.low) & (self.high <= other.high)
        others = (other.low >= self.low) & (other.high <= self.high)
        width = jnp.where(own, self.width, jnp.where(others, other.width, high - low))
        return Interval(
            low, high, jnp.where(own & others, jnp.minimum(self.width, other.width), width)
        )


def where(mask: Array, chosen: Interval, other: Interval) -> Interval:
    return Interval(*(jnp.where(mask, a, b) for a, b in zip(chosen, other, strict=True)))


def around_zero(like: Array, radius: float = 1) -> Interval:
    """A harmless stand-in, which keeps NaN out of the gradient of a result that is not used."""
    edge = jnp.full_like(like, radius)
    return Interval(-edge, edge, 2 * edge)


def at(interval: Interval, index: object) -> Interval:
    return jax.tree.map(lambda a: a[index], interval)


def _mean_density(middle: Array, radius: Array) -> Array:
    """Over middle ± radius, relative to that at the middle: Σ He₂ₖ(middle) radius²ᵏ / (2k + 1)!."""
    slope, square = middle * radius, radius * radius
    earlier, term, total = jnp.ones_like(slope), slope, jnp.ones_like(slope)
    for order in range(2, 2 * _TERMS[slope.dtype.itemsize] - 1):
        earlier, term = term, slope * term - (order - 1) * square * earlier
        total += 0 if order % 2 else term * (1 / math.factorial(order + 1))
    return total


@jax.jit
def _parts(interval: Interval) -> tuple[Array, Array, Array]:
    """`scaled_mass`, a mask of wide intervals around zero, and the mass outside those."""
    near, far, width = interval.mirrored(interval.low + interval.high < 0)
    middle, aside = 0.5 * (near + far), near > 0
    narrow = width * jnp.maximum(middle, 1) < _NARROW
    radius, centre = jnp.where(narrow, 0.5 * width, 0), jnp.where(narrow, middle, 0)
    to_centre = jnp.where(aside, radius * (2 * centre - radius), centre * centre)
    fall = jnp.exp(-0.5 * jnp.where(narrow, to_centre, near * near))
    thin = 2 * radius * normal.PEAK * fall * _mean_density(centre, radius)
    first = normal.scaled_tail(jnp.where(aside, near, -near))
    second = normal.scaled_tail(far) * jnp.exp(-width * middle)
    around = ~narrow & ~aside
    outside = jnp.where(around, fall * (first + second), 0)
    return jnp.where(narrow, thin, jnp.where(aside, first - second, 1 - outside)), around, outside


def _moves(interval: Interval, moves: Interval) -> tuple[Interval, Array]:
    """The interval mirrored so that its lower limit is the nearer one, and that limit's move."""
    mirrored = interval.low + interval.high < 0
    return interval.mirrored(mirrored), moves.mirrored(mirrored).low


def _gap(interval: Interval) -> Array:
    """φ(low) - φ(high) for a lower limit that is the nearer one, in the units of `scaled_mass`."""
    near, far, width = interval
    return -jnp.expm1(-0.5 * width * (near + far)) * normal.density(jnp.where(near > 0, 0, near))


def _far_density(interval: Interval) -> Array:
    """At the upper limit, which is the farther one, in the units of `scaled_mass`."""
    near, far, width = interval
    return normal.PEAK * jnp.exp(-0.5 * jnp.where(near > 0, width * (near + far), far * far))


@jax.custom_jvp
def scaled_mass(interval: Interval) -> Array:
    """The probability times exp(nearest² / 2), which does not underflow in the tails."""
    return _parts(interval)[0]


@jax.jit
def _shift_slope(interval: Interval) -> Array:
    """Of `scaled_mass`. Its closed form would cancel in the tails."""
    zero = jnp.zeros_like(interval.low)
    return jax.jvp(lambda shift: _parts(interval.minus(-shift))[0], (zero,), (zero + 1,))[1]


@scaled_mass.defjvp
def _scaled_mass_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    upright, shift = _moves(*primals, *tangents)
    change = (
        lax.optimization_barrier(_shift_slope(upright)) * shift
        + _far_density(upright) * tangents[0].width
    )
    return scaled_mass(*primals), change


@jax.custom_jvp
def log_mass(interval: Interval) -> Array:
    """The logarithm of the probability, for a positive width."""
    scaled, around, outside = _parts(interval)
    return jnp.where(around, jnp.log1p(-outside), jnp.log(scaled) - 0.5 * interval.nearest() ** 2)


@log_mass.defjvp
def _log_mass_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The shares of the two limits would cancel if they moved together, unlike a shift and a width.
    upright, shift = _moves(*primals, *tangents)
    mass = lax.optimization_barrier(scaled_mass(*primals))
    change = _far_density(upright) / mass * tangents[0].width - _gap(upright) / mass * shift
    return log_mass(*primals), change


def mean(interval: Interval) -> Array:
    """Of a standard normal within the interval: (φ(low) - φ(high)) / probability."""
    mirrored = interval.low + interval.high < 0
    gap = _gap(interval.mirrored(mirrored))
    return jnp.where(mirrored, -gap, gap) / scaled_mass(interval)
