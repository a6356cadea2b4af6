"""Avoiding a deadlock in the batched LAPACK calls of JAX before 0.11.1.

Such a call hands its matrices to XLA's threads, and blocks one of those threads until they are
done. If as many calls run at once as there are threads, none ever finishes. A call on a single
matrix hands nothing over.
"""

import math
from typing import Any

import jax
from jax import Array, lax

from jaxgauss import unstable

_BLOCKS = jax.__version_info__ < (0, 11, 1)


def unbatched(ctx: Any) -> Any:
    """A lowering context like `ctx`, in which LAPACK gets one matrix at a time if it has to."""
    return unstable.with_linear_algebra_as(ctx, _in_turn) if _BLOCKS else ctx


def _in_turn(function: Any, *operands: Array) -> Any:
    batch = operands[0].shape[:-2]
    flat = [a.reshape(math.prod(batch), *a.shape[-2:]) for a in operands]
    results = lax.map(lambda matrices: function(*matrices), flat)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)
