"""Checking the shapes of arrays."""

from functools import lru_cache

import numpy as np
from jax import Array

_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)


def as_vector(name: str, array: Array, size: int, advice: str = "") -> Array:
    """`array`, which must be (..., size). A number serves as a vector of length one."""
    if array.ndim == 0 and size == 1:
        return array[None]
    if array.shape[-1:] != (size,):
        raise ValueError(
            f"{name} must have shape (..., {size}), but has shape {array.shape}{advice}"
        )
    return array


def square_size(name: str, array: Array) -> int:
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (..., p, p) with p at least 1, but has shape {array.shape};"
            " for variances use Gaussian.diagonal or Gaussian.isotropic"
        )
    return array.shape[-1]


def map_rows(name: str, matrix: Array, size: int) -> int:
    """The number of rows q of a linear map, which must be (..., q, size)."""
    if matrix.ndim < 2 or matrix.shape[-1] != size or matrix.shape[-2] == 0:
        raise ValueError(
            f"{name} must have shape (..., q, {size}) with q at least 1, but has shape"
            f" {matrix.shape}; give it one row for each output and one column for each coordinate"
        )
    return matrix.shape[-2]


def batch_shape(advice: str = "", **shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of the named batch shapes."""
    try:
        return _broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the batch shapes do not broadcast: {listed}{advice}") from None
