"""The steps of the factorisations that decide accuracy, elementwise and shared by both back ends.

Every tolerance is relative, so rescaling a coordinate rescales the result and nothing else.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LOST_UNITS = 256
"""The error, in units of rounding, from which a method that squares gives way to a slower one."""


def rounding(a: Array) -> float:
    """The relative error that a few operations in the type of `a` can leave."""
    return 4 * float(jnp.finfo(a.dtype).eps)


def total(terms: Iterable[Array]) -> Array:
    return reduce(operator.add, terms)


def peak(a: Array, axis: int | None = None) -> Array:
    """The largest magnitude."""
    return abs(a).max(axis, initial=0)


def larger_magnitude(known: Array, other: Array) -> Array:
    return lax.max(known, abs(other))


def symmetrised(entry: Array, mirror: Array, scale: Array) -> Array:
    """The mean of two mirrored entries, or NaN if they differ in the first half of their digits.

    A computed inverse is symmetric only to its condition number times the rounding error.
    """
    close = abs(entry - mirror) <= rounding(entry) ** 0.5 * scale
    return jnp.where(close, 0.5 * entry + 0.5 * mirror, jnp.nan)


def pivot(left: Array, variance: Array) -> Array:
    """The root of what is `left` of a `variance`, or NaN if that is only rounding."""
    return lax.sqrt(jnp.where(left > rounding(left) * variance, left, jnp.nan))


def nonzero(a: Array) -> Array:
    """1 in place of 0, to divide by."""
    return jnp.where(a == 0, 1, a)


def safe_root(a: Array) -> Array:
    """sqrt(a), with its slope at zero taken as zero."""
    return jnp.where(a == 0, 0, jnp.sqrt(nonzero(a)))


def logarithm(a: Array) -> Array:
    """ln a, with a slope of zero at zero, where a masked cotangent would otherwise become NaN."""
    return jnp.where(a == 0, -jnp.inf, jnp.log(nonzero(a)))


def rotation(
    kept: Array, cleared: Array, dependent: Array, size: Array | None = None
) -> tuple[Array, Array]:
    """The cosine and sine that turn (kept, cleared) into (length, 0). A `dependent` row stays.

    `size` is about the larger of the two, if that is known sooner than they are.
    """
    size = larger_magnitude(abs(kept), cleared) if size is None else size
    still, tiny = dependent | ((cleared == 0) & (kept >= 0)), float(jnp.finfo(kept.dtype).tiny)
    # Without this scaling the squares could underflow, and the rotation would change lengths.
    scale = 1 / jnp.clip(size, 2 * tiny, 0.5 / tiny)
    kept, cleared = kept * scale, cleared * scale
    length = lax.sqrt(cleared * cleared + kept * kept)
    return jnp.where(still, 1, kept / length), jnp.where(still, 0, cleared / length)


def rotated(
    cosine: Array, sine: Array, kept: Array, cleared: Array, share: Any
) -> tuple[Array, Array]:
    """Two columns after a rotation.

    What cancels to less than this `share` of its terms becomes exactly zero: a later exact
    observation would otherwise take the residue for information.
    """
    own = cosine * cleared
    rest = own - sine * kept
    rest = jnp.where(abs(rest) < share * abs(own), 0, rest)
    return cosine * kept + sine * cleared, rest


def round_robin(half: int) -> np.ndarray:
    """The next pairs to rotate. Seat i meets seat half + i; then all but the first move along."""
    ring = [*range(1, half), *range(2 * half - 1, half - 1, -1)]
    seats = np.arange(2 * half)
    seats[ring] = np.roll(ring, 1)
    return seats
