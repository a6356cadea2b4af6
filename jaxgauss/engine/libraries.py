"""Keeping the calls of LAPACK, cuSOLVER and cuBLAS within what those can take."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import unstable

_BLOCKS = jax.__version_info__ < (0, 11, 1)
"""Whether batched LAPACK calls can deadlock.

Such a call hands its matrices to XLA's threads, and blocks one of those threads until they are
done. If as many calls run at once as there are threads, none ever finishes. A call on a single
matrix hands nothing over.
"""
_MATRICES = 2**14
"""cuSOLVER's batched eigensolvers need thousands of bytes for each, and count those in 32 bits."""
_COLUMNS = 8 * 65_535
"""cuBLAS has solved for eight columns in each block of a grid that holds at most 65,535."""


def within_limits(ctx: Any, platform: str) -> Any:
    """A lowering context like `ctx`, in which large calls are cut up."""
    if platform == "cuda":
        return unstable.with_linear_algebra_as(ctx, _on_cuda)
    if platform == "cpu" and _BLOCKS:
        return unstable.with_linear_algebra_as(ctx, lambda _, *call: _in_turn(None, *call))
    return ctx


def _in_turn(count: int | None, function: Any, *operands: Array) -> Any:
    batch = operands[0].shape[:-2]
    flat = [a.reshape(math.prod(batch), *a.shape[-2:]) for a in operands]
    results = lax.map(lambda matrices: function(*matrices), flat, batch_size=count)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


def _on_cuda(name: str, function: partial, *operands: Array) -> Any:
    if name in ("eigh", "svd") and math.prod(operands[0].shape[:-2]) > _MATRICES:
        return _in_turn(_MATRICES, function, *operands)
    if name == "triangular_solve":
        (lower, right), axis = operands, -1 if function.keywords["left_side"] else -2
        parts = jnp.split(right, list(range(_COLUMNS, right.shape[axis], _COLUMNS)), axis)
        return jnp.concatenate([function(lower, part) for part in parts], axis)
    return function(*operands)
