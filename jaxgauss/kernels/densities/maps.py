"""Affine maps of points."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.engine.primitive import run
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.linalg import product


def _affine_kernel(matrix: Array, x: Array, offset: Array) -> list[Array]:
    return [product(x, matrix.T) + offset]


def affine(matrix: Array, x: Array, offset: Array) -> Array:
    """matrix x + offset, with no copy of a shared matrix."""
    return run(_affine_kernel, [matrix], [x, offset], [matrix.shape[-2:-1]])[0]


def _unwhiten_kernel(stored: Array, white: Array, mean: Array) -> list[Array]:
    return _affine_kernel(lower_part(stored), white, mean)


def unwhiten(stored: Array, white: Array, mean: Array) -> Array:
    """`affine`, for a factor."""
    return run(_unwhiten_kernel, [stored], [white, mean], [stored.shape[-1:]])[0]


def times(matrix: Array, x: Array) -> Array:
    return affine(matrix, x, jnp.zeros(matrix.shape[-2], x.dtype))
