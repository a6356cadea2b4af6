"""Covariances that are a product of columns plus a diagonal."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, lanes
from jaxgauss.kernels.density import explained
from jaxgauss.kernels.layout import from_lanes, to_lanes
from jaxgauss.kernels.library import matmul
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Route


def _dense(route: Route, columns: Array, spread: Array) -> Array:
    product = blocks.product(route, columns, blocks.transpose(columns))
    return product + blocks.identity(product) * spread**2


def _rotated(route: Route, columns: Array, spread: Array) -> Array:
    diagonal = jnp.eye(len(columns), dtype=spread.dtype)[..., None] * spread
    floor = jnp.where(spread[0] == 0, blocks.dependence_floor(columns), 0)
    return blocks.triangularise(route, jnp.concatenate([diagonal, columns], axis=1), floor)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _factor(route: Route, columns: Array, spread: Array) -> Array:
    dense = _dense(route, columns, spread)
    lower = blocks.cholesky(route, dense)
    failed = ~blocks.kept_digits(route, lower, lanes.diagonal(dense))
    again = partial(_rotated, route.compact(len(lower)))
    return repaired(lower, failed, again, (columns, spread), axis=-1)


@_factor.defjvp
def _factor_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower, tangent = _factor(route, *primals), jax.jvp(partial(_dense, route), primals, tangents)[1]
    return lower, blocks.covariance_tangent(route, lower, tangent)


def _factor_kernel(route: Route, columns: Array, spread: Array) -> list[Array]:
    return [from_lanes(route, _factor(route, to_lanes(route, columns), to_lanes(route, spread)))]


def factor(columns: Array, spread: Array) -> Array:
    """The canonical factor of columns columnsᵀ + diag(spread²), for (..., p, m) and (..., p)."""
    size = columns.shape[-2]
    return run(_factor_kernel, [columns, spread[..., None, :]], [], [(size, size)], size=size)[0]


def _distance_kernel(
    route: Route, scaled: Array, inverse: Array, spread: Array, x: Array, mean: Array
) -> list[Array]:
    common = matmul(x - mean, scaled / spread.mT)
    common = matmul(matmul(common, inverse.mT), inverse)
    # The residual of a least-squares fit: nothing cancels, and an error in `common` counts squared.
    misfit = (x - mean) * (1 / spread) - matmul(common, scaled.mT)
    distance = lax.optimization_barrier((misfit**2).sum(-1)) + (common**2).sum(-1)
    return [explained(distance, x, mean)[..., None]]


def distance(scaled: Array, inverse: Array, spread: Array, x: Array, mean: Array) -> Array:
    """Under D (I + V Vᵀ) D, with V `scaled`, D diag(spread) and the inverse factor of I + VᵀV."""
    matrices = [scaled, inverse, spread[..., None, :]]
    return run(_distance_kernel, matrices, [x, mean], [(1,)], size=scaled.shape[-1])[0][..., 0]
