"""Probabilities of intervals under the standard normal, elementwise and accurate in both tails."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxgauss.kernels.algebra import rules

# Φ(-z) exp(z²/2) / t in powers of t = 1 / (1 + 0.3 z), interpolated at Chebyshev points to z = 14.
_TAIL = (
    *(0.11961444, 0.12099556, 0.098327768, 0.13402115),
    *(-0.064374303, 0.21831546, -0.16431852, 0.037418482),
)
# Φ⁻¹(u) / (2u - 1) as a ratio of polynomials in w = -ln 4u(1 - u), by least squares to w = 86.
_NUMERATOR = (
    1.2533145,
    0.47547259,
    0.098432579,
    0.013572865,
    1.2175841e-3,
    3.9807426e-5,
    8.6458e-8,
)
_DENOMINATOR = (1.0, 0.11757786, 0.034706244, 2.8705637e-3, 2.0564326e-4, 2.0575613e-6)


def reach(a: Array) -> float:
    """The limit beyond which a tail underflows in the type of `a`. It stands in for infinity."""
    return 15.0 if a.dtype == jnp.float32 else 40.0


def density(z: Array) -> Array:
    return jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def below(z: Array) -> Array:
    """Φ(z)."""
    return 0.5 * lax.erfc(-math.sqrt(0.5) * z)


def between(low: Array, high: Array) -> Array:
    """Φ(high) - Φ(low), or 0 if high is not above low. The upper tail is mirrored to the lower."""
    mirrored = low + high > 0
    low, high = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    return jnp.where(high <= low, 0, below(high) - below(low))


def standardised(limit: Array, mean: Array, spread: Array) -> Array:
    """(limit - mean) / spread, within `reach`. A constant is below a limit that it equals."""
    gap, far = limit - mean, reach(limit)
    inside = abs(gap) < far * spread
    ratio = jnp.where(inside, gap, 0) / jnp.where(inside, rules.nonzero(spread), 1)
    edge = jnp.where(gap < 0, -far, jnp.full_like(ratio, far))
    return jnp.where(inside, ratio, jnp.where(jnp.isnan(gap) | jnp.isnan(spread), jnp.nan, edge))


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


@jax.custom_jvp
def quick_below(z: Array) -> Array:
    """Φ(z). In float32 it gives up a digit for the speed of a single branch."""
    if z.dtype != jnp.float32:
        return below(z)
    t = 1 / (1 + 0.3 * abs(z))
    tail = jnp.exp(-0.5 * z * z) * t * _polynomial(_TAIL, t)
    return jnp.where(z < 0, tail, 1 - tail)


@quick_below.defjvp
def _quick_below_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return quick_below(*primals), density(*primals) * tangents[0]


@jax.custom_jvp
def _quantile(u: Array) -> Array:
    if u.dtype != jnp.float32:
        return ndtri(u)
    w = -jnp.log(4 * u * (1 - u))
    return (2 * u - 1) * _polynomial(_NUMERATOR, w) / _polynomial(_DENOMINATOR, w)


@_quantile.defjvp
def _quantile_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # From Φ(z) = u: φ(z) dz = du.
    z = _quantile(*primals)
    return z, math.sqrt(2 * math.pi) * jnp.exp(0.5 * z * z) * tangents[0]


def quantile(u: Array) -> Array:
    """Φ⁻¹(u), held where its second derivative is still in range. In float32, to six digits."""
    limits = jnp.finfo(u.dtype)
    return _quantile(jnp.clip(u, 100 * float(limits.tiny) ** 0.5, 1 - float(limits.eps)))
