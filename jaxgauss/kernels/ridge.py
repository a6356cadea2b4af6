"""Covariances that are a product of columns plus a diagonal."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, roots
from jaxgauss.kernels.density import explained
from jaxgauss.kernels.layout import to_lanes
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.products import matmul
from jaxgauss.kernels.roots import Stack
from jaxgauss.kernels.routes import Route


def _stack(route: Route, columns: Array, spread: Array) -> Stack:
    columns, spread = to_lanes(route, columns), to_lanes(route, spread)[0]
    return Stack(spread, columns, jnp.where(spread == 0, blocks.dependence_floor(columns), 0))


def factor(columns: Array, spread: Array) -> Array:
    """The canonical factor of columns columnsᵀ + diag(spread²), for (..., p, m) and (..., p)."""
    return roots.of_batch(_stack, [columns, spread[..., None, :]], columns.shape[-2])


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
