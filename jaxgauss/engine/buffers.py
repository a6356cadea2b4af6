"""Calling a compiled program on NumPy arrays that the caller may change once it has returned.

JAX returns before a program has run, and the program may read a NumPy array where it lies. So a
small array is copied first, and a call on a large one waits for its result.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxgauss import host
from jaxgauss.unstable import Tracer

_COPIED = 2**14
"""Up to this many numbers, a copy costs less than handing the call to a thread and waiting."""


def _is_interpreted() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def _call(program: Callable[..., Any], trees: Any, leaves: list[Any], static: Any) -> Any:
    """`program(*trees, **static)`, which has finished with the NumPy `leaves` on return."""
    lent = [a for a in leaves if isinstance(a, np.ndarray)]
    if not lent:
        return program(*trees, **static)
    waits = any(a.size > _COPIED and not host.is_private(a) for a in lent)
    # Waiting would not help here: a derivative keeps its operands for the backward pass, and a
    # function that is not compiled may return them.
    kept = waits and (any(isinstance(a, Tracer) for a in leaves) or _is_interpreted())

    def safe(a: Any) -> Any:
        if not isinstance(a, np.ndarray):
            return a
        if a.size <= _COPIED:
            return a.copy()
        # XLA's own copy of an array that it cannot read in place is slower: one core, small pages.
        in_reach = a.flags.c_contiguous and a.ctypes.data % host.ALIGNMENT == 0
        return a if in_reach and (host.is_private(a) or not kept) else host.copied(a, a.dtype)

    # Rebuilding the distributions among the trees would add a tenth to a small call.
    nested = len(lent) > sum([isinstance(tree, np.ndarray) for tree in trees])
    result = program(*(jax.tree.map(safe, trees) if nested else map(safe, trees)), **static)
    return jax.block_until_ready(result) if waits and not kept else result


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, for a function that is handed the caller's arrays."""
    program = jax.jit(function, **options)

    @wraps(function)
    def run(*trees: Any, **static: Any) -> Any:
        return _call(program, trees, jax.tree.leaves(trees), static)

    return run
