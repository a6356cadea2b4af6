"""Affine maps of points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.layout import fenced, points_from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.algebra.products import matmul, product
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import triangles
from jaxgauss.kernels.routes import Route


@jax.custom_jvp
def images(matrix: Array, x: Array) -> Array:
    """Of many points (lanes, n, p), under one matrix for each lane."""
    if not 0 < x.shape[2] < routes.SCALAR_POINT_SIZE:
        return matmul(x, matrix.mT)
    columns = fenced(matrix.mT)
    return rules.total(x[..., j : j + 1] * columns[:, j : j + 1] for j in range(x.shape[2]))


@images.defjvp
def _images_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of the written-out sum would be a reduction and a pad for each term.
    (matrix, x), (d_matrix, d_x) = primals, tangents
    return images(matrix, x), matmul(d_x, matrix.mT) + matmul(x, d_matrix.mT)


def _affine_kernel(route: Route, matrix: Array, x: Array, offset: Array) -> list[Array]:
    count, size = x.shape[1:]
    if count >= routes.MANY_POINTS or (size > routes.SCALAR_POINT_SIZE and count > 1):
        return [images(matrix, x) + offset]
    route = route.batch_first()
    image = product(route, to_lanes(route, matrix), points_to_lanes(route, x))
    return [points_from_lanes(route, image) + offset]


def affine(matrix: Array, x: Array, offset: Array) -> Array:
    """matrix x + offset, with no copy of a shared matrix."""
    shape = matrix.shape[-2:]
    return run(_affine_kernel, [matrix], [x, offset], [shape[:1]], size=max(shape), streams=0)[0]


def unwhiten(stored: Array, white: Array, mean: Array) -> Array:
    """`affine`, for a factor."""
    size = stored.shape[-1]
    return triangles.run(_affine_kernel, [stored], [white, mean], [(size,)], size=size, streams=0)[
        0
    ]


def times(matrix: Array, x: Array) -> Array:
    return affine(matrix, x, jnp.zeros(matrix.shape[-2], x.dtype))
