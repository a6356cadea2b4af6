"""Affine maps of points."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.layout import points_from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.algebra.products import matmul, product
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.routes import Route


def _affine_kernel(route: Route, matrix: Array, x: Array, offset: Array) -> list[Array]:
    count, size = x.shape[1:]
    if count >= routes.MANY_POINTS or (size > routes.SCALAR_POINT_SIZE and count > 1):
        return [matmul(x, matrix.mT) + offset]
    route = route.batch_first()
    image = product(route, to_lanes(route, matrix), points_to_lanes(route, x))
    return [points_from_lanes(route, image) + offset]


def affine(matrix: Array, x: Array, offset: Array) -> Array:
    """matrix x + offset, with no copy of a shared matrix."""
    shape = matrix.shape[-2:]
    return run(_affine_kernel, [matrix], [x, offset], [shape[:1]], size=max(shape), streams=0)[0]


def times(matrix: Array, x: Array) -> Array:
    return affine(matrix, x, jnp.zeros(matrix.shape[-2], x.dtype))
