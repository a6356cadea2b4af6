"""Functions that LLVM would hand to the C library one lane at a time, written in arithmetic."""

import math
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LOG_TWO = 0.693145751953125, 1.4286068203094173e-06
"""ln 2 in two parts. The first has so few bits that its multiples are exact."""


def _polynomial(coefficients: list[float], x: Array) -> Array:
    last = jnp.full_like(x, coefficients[-1])
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], last)


def log(x: Array) -> Array:
    """With x = 2ᵏ (1 + f) and s = f / (2 + f): ln(1 + f) = f - s (f - 2 s²/3 - 2 s⁴/5 ...)."""
    limits, whole = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    faint = x < limits.tiny
    bits = lax.bitcast_convert_type(lax.select(faint, x * 2.0**limits.nmant, x), whole)
    power = (bits - np.array(0.5**0.5, x.dtype).view(whole)) >> limits.nmant
    f = lax.bitcast_convert_type(bits - (power << limits.nmant), x.dtype) - 1
    k = power.astype(jnp.int32).astype(x.dtype)
    k, s = lax.select(faint, k - limits.nmant, k), f / (2 + f)
    rest = (
        s
        * s
        * _polynomial([2 / n for n in range(3, 11 if x.dtype == np.float32 else 23, 2)], s * s)
    )
    value = k * _LOG_TWO[0] + (f - (s * (f - rest) - k * _LOG_TWO[1]))
    unusual = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return lax.select((x > 0) & (x < jnp.inf), value, unusual)


def exp(x: Array) -> Array:
    """With x = k ln 2 + r: 2ᵏ times the series of eʳ. 2ᵏ comes in halves, to stay in range."""
    limits, whole = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    x = jnp.clip(x, -0.8 * limits.maxexp - 9, 0.8 * limits.maxexp)
    power = (x * (1 / math.log(2)) + (2 * limits.maxexp + 0.5)).astype(
        jnp.int32
    ) - 2 * limits.maxexp
    k = power.astype(x.dtype)
    r = (x - k * _LOG_TWO[0]) - k * _LOG_TWO[1]
    terms = 8 if x.dtype == np.float32 else 14
    value = 1 + (r + r * r * _polynomial([1 / math.factorial(n) for n in range(2, terms)], r))
    for half in (power >> 1, power - (power >> 1)):
        bits = (half + (limits.maxexp - 1)).astype(whole) << limits.nmant
        value = value * lax.bitcast_convert_type(bits, x.dtype)
    return value
