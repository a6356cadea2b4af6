"""Covariances that are a product of columns plus a diagonal."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks
from jaxgauss.kernels.algebra.layout import to_lanes
from jaxgauss.kernels.algebra.products import flipped, outer
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.routes import Route


def stack(route: Route, columns: Array, spread: Array, gain: Array | None = None) -> Stack:
    columns, spread = to_lanes(route, columns), to_lanes(route, spread)[0]
    columns = columns if gain is None else columns * to_lanes(route, gain)
    return Stack(spread, columns, jnp.where(spread == 0, blocks.dependence_floor(columns), 0))


def factor(columns: Array, spread: Array, gain: Array) -> Array:
    """The factor of gain² columns columnsᵀ + diag(spread²), for (..., p, m), (..., p) and (...)."""
    matrices = [columns, spread[..., None, :], gain[..., None, None]]
    return roots.of_batch(stack, matrices, columns.shape[-2])


def _unevenness_kernel(route: Route, root: Array, unit: Array) -> list[Array]:
    root = to_lanes(route, root) * to_lanes(route, unit)
    # The smaller of the two products has the same eigenvalues, but for zeros.
    square = outer(route, root if len(root) <= root.shape[1] else flipped(root))
    distance = blocks.squares(route, square - blocks.identity(square))
    return [(distance + (len(root) - len(square)))[:, None, None]]


def unevenness(root: Array, level: Array) -> Array:
    """The sum of the squares of root rootᵀ / level - I, for (..., p, m) and (...)."""
    matrices = [root, lax.rsqrt(level)[..., None, None]]
    return run(_unevenness_kernel, matrices, [], [(1, 1)], size=max(root.shape[-2:]))[0][..., 0, 0]
