"""Covariances that are a product of columns plus a diagonal."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.linalg import outer


def _kernel(columns: Array, deviations: Array, gain: Array) -> list[Array]:
    columns, deviations = columns * gain, deviations[0]
    floor = jnp.where(deviations == 0, linalg.dependence_floor(columns), 0)
    return [roots.factor(Stack(deviations, columns, floor))]


def factor(columns: Array, deviations: Array, gain: Array) -> Array:
    """Of gain² columns columnsᵀ + diag(deviations²), for (..., p, m), (..., p) and (...)."""
    matrices, size = [columns, deviations[..., None, :], gain[..., None, None]], columns.shape[-2]
    return run(_kernel, matrices, [], [(size, size)])[0]


def _unevenness_kernel(root: Array, unit: Array) -> list[Array]:
    root = root * unit
    # The smaller of the two products has the same eigenvalues, but for zeros.
    square = outer(root if len(root) <= root.shape[1] else root.T)
    return [((square - linalg.identity(square)) ** 2).sum() + (len(root) - len(square))]


def unevenness(root: Array, level: Array) -> Array:
    """The sum of the squares of root rootᵀ / level - I, for (..., p, m) and (...)."""
    matrices = [root, lax.rsqrt(level)[..., None, None]]
    return run(_unevenness_kernel, matrices, [], [(1, 1)])[0][..., 0, 0]
