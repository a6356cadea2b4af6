"""The posterior of a small state under many independent observations, in O(q p²)."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.densities import least_squares
from jaxgauss.kernels.densities.density import HALF_LOG_TWO_PI, normal_log_density
from jaxgauss.kernels.densities.maps import affine, times
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.moments.scatter import row_factor
from jaxgauss.kernels.updates import update
from jaxgauss.linalg import diagonal, matmul, product


def _noisy_kernel(effect: Array, residual: Array) -> list[Array]:
    """The posterior of a standard normal u, given `residual` = `effect` u + unit noise."""
    # Reversing the coordinates makes the transposed whitener lower triangular, unless they moved.
    found = least_squares.span(effect[:, ::-1].T)
    misfit, fitted = least_squares.solve(found, residual)
    root = product(found.order.T, found.whitener.T)[::-1, ::-1]
    moved = (diagonal(found.order) != 1).any()
    return [
        repair(moved, partial(linalg.square_root, root, jnp.zeros_like(root[0])), root),
        product(fitted, found.order)[:, ::-1],
        (misfit**2).sum(1, keepdims=True) + (fitted**2).sum(1, keepdims=True),
        least_squares.log_determinant(found),
    ]


def _noisy(design: Array, lower: Array, residual: Array) -> tuple[Array, ...]:
    """The new factor, the mean's shift and the evidence's two terms, under unit noise."""
    size = lower.shape[-1]
    results = [(size, size), (size,), (1,), (1, 1)]
    root, source, distance, log_det = run(
        _noisy_kernel, [matmul(design, lower)], [residual], results
    )
    return matmul(lower, root), times(lower, source), distance[..., 0], log_det[..., 0, 0]


def _exact(matrix: Array, exact: Array, lower: Array, mean: Array, z: Array) -> tuple[Array, ...]:
    """The update by the rows marked `exact`, rotated into at most p that say the same."""
    size = lower.shape[-1]
    rows = jnp.where(exact[..., None], matrix, 0)
    triangle = row_factor(rows, rare=True)
    unused = (triangle.diagonal(0, -2, -1) == 0).astype(lower.dtype)
    # The places left over hold 0 = 0 y + unit noise, which changes nothing.
    noise = unused[..., None] * jnp.eye(size, dtype=lower.dtype)[(None,) * (unused.ndim - 1)]
    basis = matmul(factor.inverse(triangle + noise), rows.mT)
    rotated = times(basis, jnp.where(exact, z, 0)) * (1 - unused)
    *result, evidence = update.posterior(
        triangle.mT, lower, noise, mean, rotated, jnp.zeros(size, lower.dtype)
    )
    independent = size - unused.sum(-1) == exact.sum(-1).astype(lower.dtype)
    # The caller counts the constant of the density for every row, and so not for these places.
    return *result, jnp.where(independent, evidence + size * HALF_LOG_TWO_PI, jnp.nan)


def posterior(
    matrix: Array, lower: Array, deviation: Array, mean: Array, z: Array
) -> tuple[Array, Array, Array]:
    """As `update.posterior`, for noise with standard deviations `deviation` and a mean of zero.

    All operands have the same number of batch axes.
    """
    exact = deviation == 0
    deviation = jnp.where(exact, 1, deviation)
    weight = jnp.where(exact, 0, 1 / deviation)
    residual = affine(-matrix, mean, z) * weight
    lower, shift, distance, log_det = _noisy(matrix * weight[..., None], lower, residual)
    log_det = log_det + 2 * jnp.log(deviation).sum(-1)
    lower, mean, more = lax.cond(
        exact.any(),
        lambda lower, mean: _exact(matrix, exact, lower, mean, z),
        lambda lower, mean: (lower, mean, jnp.zeros_like(distance)),
        lower,
        mean + shift,
    )
    return lower, mean, normal_log_density(distance, log_det, matrix.shape[-2]) + more
