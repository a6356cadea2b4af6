"""Standard normal numbers."""

import math

import jax
from jax import Array, lax

from jaxgauss.engine import partition
from jaxgauss.host import CORES

_STEP = math.lcm(*range(1, min(CORES, 8) + 1), CORES, math.isqrt(CORES - 1) + 1)
"""Any number of threads that XLA may give one loop divides this."""


def normal(key: Array, shape: tuple[int, ...], like: Array) -> Array:
    """`jax.random.normal` in the type of `like`, drawn in one row where that is faster.

    A CPU vectorises the generator only along a long last axis, of a length that its threads divide.
    """
    count = math.prod(shape)
    # Only the default generator gives the same numbers for any shape, and for a longer draw.
    stable = jax.threefry_partitionable.value and jax.random.key_impl(key) == "threefry2x32"
    alone = jax.default_backend() == "cpu" and partition.are_plain([like])
    if not (stable and alone and count >= max(_STEP, 512)):
        return jax.random.normal(key, shape, like.dtype)
    row = jax.random.normal(key, (count + -count % _STEP,), like.dtype)
    return lax.optimization_barrier(row)[:count].reshape(shape)
