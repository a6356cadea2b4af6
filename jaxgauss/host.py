"""NumPy arrays that XLA reads where they lie, and filling them on every core."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ALIGNMENT = 64
"""Bytes. XLA copies an array that does not start at a multiple of this."""
_SHARED = 2**20
"""Numbers from which a conversion is worth sharing among threads."""


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "jaxgauss")


def pool() -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return _pool(os.getpid())


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can read without a copy."""
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def computed(function: Callable[..., object], dtype: np.dtype, *arrays: np.ndarray) -> np.ndarray:
    """A new array, filled by the elementwise `function(*arrays, out)`."""
    shape = np.broadcast(*arrays).shape
    if math.prod(shape) < _SHARED:
        function(*arrays, out := np.empty(shape, dtype))
        return out
    out, operands = aligned(shape, dtype), np.broadcast_arrays(*arrays)
    axis = next((i for i, length in enumerate(out.shape) if length >= CORES), 0)
    list(pool().map(function, *(np.array_split(a, CORES, axis) for a in (*operands, out))))
    return out


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.size < _SHARED or array.dtype == dtype:
        return np.asarray(array, dtype)
    return copied(array, dtype)


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return computed(lambda a, out: np.copyto(out, a, "unsafe"), dtype, array)
