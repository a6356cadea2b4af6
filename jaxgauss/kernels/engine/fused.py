"""Kernels with one number for a result, written out entry by entry and read straight from memory.

XLA makes a single loop of such code, and shares it among all the cores of a CPU or gives each
problem a thread of a GPU. With several results it would repeat the arithmetic for each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes


@dataclass(frozen=True)
class Fused:
    function: Callable[..., Array]
    """Takes nested lists of entries, each a vector over the problems."""
    steps: int
    """How long its code is, on the scale of `routes.FUSED_STEPS`."""
    retried: bool = False
    """Whether the problems for which it gives NaN then go to the kernel itself."""

    def over(self, platform: str, operands: Sequence[Array]) -> Array:
        """(problems,), from operands (problems, r, c) and (problems, k)."""

        def nested(*flat: list[Array]) -> Array:
            pairs = zip(flat, operands, strict=True)
            return self.function(*(_rows(entries, a.shape[1:]) for entries, a in pairs))

        def compute(part: slice) -> Array:
            return nested(*([a[part, *i] for i in np.ndindex(a.shape[1:])] for a in operands))

        if routes.forced.value and routes.forced.value.pallas:
            from jaxgauss.kernels.engine import pallas

            return pallas.per_problem(nested, *operands)
        return evenly(compute, len(operands[0]), platform == "cpu")


def evenly(compute: Callable[[slice], Array], count: int, shared: bool) -> Array:
    """`compute` of all `count` places on its last axis, in a loop that vectorises if `shared`."""
    even = count - count % routes.SHARED_LOOP_STEP
    if not shared or even == count or even < routes.UNSHARED_LOOP:
        # Or a reduction of the result would take in the whole kernel, and not vectorise it.
        return lax.optimization_barrier(compute(slice(None)))
    parts = compute(slice(even)), compute(slice(even, None))
    return jnp.concatenate(lax.optimization_barrier(parts), axis=-1)


def _rows(entries: list[Array], shape: tuple[int, ...]) -> list:
    return (
        [entries[i : i + shape[1]] for i in range(0, len(entries), shape[1])]
        if shape[1:]
        else entries
    )
