"""Hints for code that runs on XLA, which is slow to reduce a short axis and may repeat work."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine import operations, thresholds


def stored(a: Array) -> Array:
    """`a`, which a CPU is to compute once for all its readers. A GPU had better not store it."""
    return lax.optimization_barrier(a) if operations.target.value == "cpu" else a


def _is_written_out(length: int) -> bool:
    return 0 < length <= thresholds.BLOCK_ROWS and operations.target.value != "llvm"


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def short_sum(a: Array, axis: int = 0) -> Array:
    return (
        reduce(jnp.add, jnp.unstack(a, axis=axis))
        if _is_written_out(a.shape[axis])
        else a.sum(axis)
    )


@short_sum.defjvp
def _short_sum_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of the written-out sum is a pad for each term, and that of this one a broadcast.
    return short_sum(primals[0], axis), tangents[0].sum(axis)


def short_max(a: Array, axis: int = 0) -> Array:
    return (
        reduce(jnp.maximum, jnp.unstack(a, axis=axis))
        if _is_written_out(a.shape[axis])
        else a.max(axis)
    )
