"""NumPy arrays that XLA reads where they lie, and filling them on every core."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ALIGNMENT = 64
"""Bytes. XLA copies an array that does not start at a multiple of this."""
_SHARED = 2**20
"""Numbers from which a conversion is worth sharing among threads."""


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(CORES, "jaxgauss")


def each(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """`list(map(function, *arguments))`, on every core."""
    tasks, futures = list(zip(*arguments, strict=True)), []
    try:
        # A pool refuses work once the main thread has ended. The caller then does the rest itself.
        with contextlib.suppress(RuntimeError):
            for task in tasks:
                futures.append(_pool(os.getpid()).submit(function, *task))
        rest = [function(*task) for task in tasks[len(futures) :]]
        return [future.result() for future in futures] + rest
    finally:
        for future in futures:
            future.cancel()


class _Block(np.ndarray):
    """Memory that this library allocated."""


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can read without a copy. Never change it after a program has it."""
    block = _Block(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)


def is_private(array: np.ndarray) -> bool:
    """Whether `array` is a view of one from `aligned`, which no user can change."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, _Block)


def computed(function: Callable[..., object], dtype: np.dtype, *arrays: np.ndarray) -> np.ndarray:
    """A new array, filled by the elementwise `function(*arrays, out)`."""
    shape = np.broadcast(*arrays).shape
    if math.prod(shape) < _SHARED:
        function(*arrays, out := np.empty(shape, dtype))
        return out
    out, operands = aligned(shape, dtype), np.broadcast_arrays(*arrays)
    axis = next((i for i, length in enumerate(out.shape) if length >= CORES), 0)
    each(function, *(np.array_split(a, CORES, axis) for a in (*operands, out)))
    return out


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.size < _SHARED or array.dtype == dtype:
        return np.asarray(array, dtype)
    return copied(array, dtype)


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return computed(lambda a, out: np.copyto(out, a, "unsafe"), dtype, array)
