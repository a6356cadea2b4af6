"""Covariances that are a product of columns plus a diagonal."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, roots
from jaxgauss.kernels.density import explained
from jaxgauss.kernels.layout import to_lanes
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.products import flipped, matmul, outer
from jaxgauss.kernels.roots import Stack
from jaxgauss.kernels.routes import Route


def _stack(route: Route, columns: Array, spread: Array, gain: Array) -> Stack:
    columns, spread = to_lanes(route, columns) * to_lanes(route, gain), to_lanes(route, spread)[0]
    return Stack(spread, columns, jnp.where(spread == 0, blocks.dependence_floor(columns), 0))


def factor(columns: Array, spread: Array, gain: Array) -> Array:
    """The factor of gain² columns columnsᵀ + diag(spread²), for (..., p, m), (..., p) and (...)."""
    matrices = [columns, spread[..., None, :], gain[..., None, None]]
    return roots.of_batch(_stack, matrices, columns.shape[-2])


def _unevenness_kernel(route: Route, root: Array, unit: Array) -> list[Array]:
    root = to_lanes(route, root) * to_lanes(route, unit)
    # The smaller of the two products has the same eigenvalues, but for zeros.
    square = outer(route, root if len(root) <= root.shape[1] else flipped(root))
    distance = blocks.squares(route, square - blocks.diagonal(jnp.ones_like(square[0])))
    return [(distance + (len(root) - len(square)))[:, None, None]]


def unevenness(root: Array, level: Array) -> Array:
    """The sum of the squares of root rootᵀ / level - I, for (..., p, m) and (...)."""
    matrices = [root, lax.rsqrt(level)[..., None, None]]
    return run(_unevenness_kernel, matrices, [], [(1, 1)], size=max(root.shape[-2:]))[0][..., 0, 0]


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
