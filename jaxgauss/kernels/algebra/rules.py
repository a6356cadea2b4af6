"""The steps of the factorisations that decide accuracy, elementwise and shared by every route.

Every tolerance is relative, so rescaling a coordinate rescales the result and nothing else.
"""

import operator
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes


def rounding(a: Array) -> float:
    """The relative error that a few operations in the type of `a` can leave."""
    return 4 * float(jnp.finfo(a.dtype).eps)


def total(terms: Iterable[Array]) -> Array:
    """A sum written out, which XLA vectorises over the lanes where it would not a reduction."""
    return reduce(operator.add, terms)


def rows(a: Array, axis: int = 0) -> list[Array]:
    return [lax.index_in_dim(a, i, axis, keepdims=False) for i in range(a.shape[axis])]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def row_sum(a: Array, axis: int = 0) -> Array:
    return total(rows(a, axis)) if 0 < a.shape[axis] <= routes.UNROLLED_SUM else a.sum(axis)


@row_sum.defjvp
def _row_sum_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of the written-out sum is a pad for each row, and that of this one a broadcast.
    return row_sum(primals[0], axis), tangents[0].sum(axis)


def row_product(a: Array) -> Array:
    return reduce(lax.mul, rows(a)) if 0 < len(a) <= routes.UNROLLED_SUM else a.prod(0)


def row_peak(a: Array, axis: int = 0) -> Array:
    """The largest magnitude along an axis."""
    if not 0 < a.shape[axis] <= routes.UNROLLED_SUM:
        return abs(a).max(axis, initial=0)
    return reduce(lax.max, map(abs, rows(a, axis)))


def along(a: Array, axis: int, add: bool = True) -> Array:
    """The sum, or else the maximum, over an axis that may be short and need not be the first."""
    a = jnp.moveaxis(a, axis, 0)
    if len(a) > 2 * routes.PANEL:
        return a.sum(0) if add else a.max(0)
    return reduce(jnp.add if add else jnp.maximum, rows(a))


def every_row(a: Array) -> Array:
    return row_sum(jnp.where(a, 0, 1)) == 0


def symmetrised(entry: Array, mirror: Array, scale: Array) -> Array:
    """The mean of two mirrored entries, or NaN if they differ in the first half of their digits.

    A computed inverse is symmetric only to its condition number times the rounding error.
    """
    close = abs(entry - mirror) <= rounding(entry) ** 0.5 * scale
    return jnp.where(close, 0.5 * entry + 0.5 * mirror, jnp.nan)


def pivot_scale(pivot: Array, variance: Array) -> Array:
    """1/sqrt(pivot), or NaN if rounding is all that is left of `variance`."""
    return lax.rsqrt(jnp.where(pivot > rounding(pivot) * variance, pivot, jnp.nan))


def nonzero(a: Array) -> Array:
    """1 in place of 0, to divide by."""
    return jnp.where(a == 0, 1, a)


def safe_root(a: Array) -> Array:
    """sqrt(a), with its slope at zero taken as zero."""
    return jnp.where(a == 0, 0, jnp.sqrt(nonzero(a)))


def logarithm(a: Array) -> Array:
    """ln a, with a slope of zero at zero, where a masked cotangent would otherwise become NaN."""
    return jnp.where(a == 0, -jnp.inf, jnp.log(nonzero(a)))


def rotation(kept: Array, cleared: Array, dependent: Array) -> tuple[Array, Array]:
    """The cosine and sine that turn (kept, cleared) into (length, 0). A `dependent` row stays."""
    # Without this scaling the squares could underflow, and the rotation would change lengths.
    larger = lax.max(abs(kept), abs(cleared))
    still = dependent | ((cleared == 0) & (kept >= 0))
    kept, cleared = kept / larger, cleared / larger
    inverse = lax.rsqrt(kept * kept + cleared * cleared)
    return jnp.where(still, 1, kept * inverse), jnp.where(still, 0, cleared * inverse)


def rotated(cosine: Array, sine: Array, kept: Array, cleared: Array) -> tuple[Array, Array]:
    """Two columns after a rotation.

    What cancels to rounding error becomes exactly zero: a later exact observation would otherwise
    take the residue for information.
    """
    own = cosine * cleared
    rest = own - sine * kept
    rest = jnp.where(abs(rest) < rounding(rest) * abs(own), 0, rest)
    return cosine * kept + sine * cleared, rest


def round_robin(half: int) -> np.ndarray:
    """The next pairs to rotate. Seat i meets seat half + i; then all but the first move along."""
    ring = [*range(1, half), *range(2 * half - 1, half - 1, -1)]
    seats = np.arange(2 * half)
    seats[ring] = np.roll(ring, 1)
    return seats
