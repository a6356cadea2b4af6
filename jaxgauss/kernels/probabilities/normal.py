"""The density, the tails and the quantiles of the standard normal, elementwise."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

PEAK = 1 / math.sqrt(2 * math.pi)
"""The density at zero."""

# By item size: k, and (z + k) Φ(-z) exp(z²/2) in powers of t = (z - k) / (z + k), interpolated at
# Chebyshev points for all z ≥ 0.
_SCALED_TAIL = {
    4: (4.0, (
        0.75528513, -0.607896397, 0.387137399, -0.186526806, 0.0603966048, -7.51189197e-3,
        -3.47983088e-3, 1.56333708e-3, 1.33510242e-4, -1.57121555e-4, -1.67331537e-6,
    )),
    8: (5.0, (
        0.769193049750063, -0.6653825028900577, 0.4953056159699768, -0.3135331566712138,
        0.16502036617034282, -0.06911863870881432, 0.020795066800941616, -2.99337673822322e-3,
        -7.978694094808063e-4, 5.4489883090093e-4, -5.9375673286488655e-5, -4.976177118979218e-5,
        1.6681099115863468e-5, 3.977912640593242e-6, -2.769337871043854e-6, -3.310698071526862e-7,
        4.340262594829775e-7, 3.581840051543223e-8, -6.782555313291156e-8, -5.015649939857857e-9,
        9.446827519677366e-9, 5.037302126379857e-10, -8.166192624428987e-10,
    )),
}  # fmt: skip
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


def density(z: Array) -> Array:
    return PEAK * jnp.exp(-0.5 * z * z)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def scaled_tail(z: Array) -> Array:
    """Φ(-z) exp(z²/2) for z ≥ 0. Unlike `erfcx`, its derivatives keep their digits far out."""
    shift, coefficients = _SCALED_TAIL[z.dtype.itemsize]
    inverse = 1 / (z + shift)
    return inverse * _polynomial(coefficients, 1 - 2 * shift * inverse)


@jax.custom_jvp
def below(z: Array) -> Array:
    """Φ(z), without the branches of `erfc`."""
    tail = jnp.exp(-0.5 * z * z) * scaled_tail(abs(z))
    return jnp.where(z < 0, tail, 1 - tail)


@below.defjvp
def _below_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return below(*primals), density(*primals) * tangents[0]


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
    return z, jnp.exp(0.5 * z * z) / PEAK * tangents[0]


def quantile(u: Array) -> Array:
    """Φ⁻¹(u), held where its second derivative is still in range. In float32, to six digits."""
    limits = jnp.finfo(u.dtype)
    return _quantile(jnp.clip(u, 100 * float(limits.tiny) ** 0.5, 1 - float(limits.eps)))
