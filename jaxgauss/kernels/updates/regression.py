"""The posterior of a small state under many independent observations, in O(q p²)."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.densities.density import explained
from jaxgauss.kernels.densities.maps import affine, times
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.moments.scatter import row_factor
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.updates import update


def _noisy(design: Array, lower: Array, residual: Array, rare: bool) -> tuple[Array, ...]:
    """The new factor, the mean's shift and the evidence's two terms, under unit noise.

    Write the state as mean + L u. With B = design L, u has precision I + BᵀB = (G Gᵀ)⁻¹, and the
    rows [B G; G] have orthonormal columns.
    """
    effect = matmul(design, lower)
    size = lower.shape[-1]
    prior = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), (*effect.shape[:-2], size, size))
    # Reversing the columns makes G lower triangular.
    mirrored = row_factor(
        jnp.concatenate([effect[..., ::-1], prior], axis=-2), definite=True, rare=rare
    )
    root = factor.inverse(mirrored).mT[..., ::-1, ::-1]
    basis = matmul(effect, root)
    fitted = times(basis.mT, residual)
    for _ in range(2):
        # Refinement removes what the basis lacks in orthogonality, and the error of the long sum.
        misfit, source = residual - times(basis, fitted), times(root, fitted)
        fitted = fitted + times(basis.mT, misfit) - times(root.mT, source)
    misfit, source = residual - times(basis, fitted), times(root, fitted)
    distance = (misfit**2).sum(-1) + (source**2).sum(-1)
    volume = 2 * jnp.log(mirrored.diagonal(0, -2, -1)).sum(-1)
    return matmul(lower, root), times(lower, source), distance, volume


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
    *result, volume = update.posterior(
        triangle.mT, lower, noise, mean, rotated, jnp.zeros(size, lower.dtype)
    )
    independent = size - unused.sum(-1) == exact.sum(-1).astype(lower.dtype)
    return *result, jnp.where(independent, volume, -jnp.inf)


def posterior(
    matrix: Array, lower: Array, spread: Array, mean: Array, z: Array, *, rare: bool = False
) -> tuple[Array, Array, Array, Array]:
    """As `update.posterior`, for noise with standard deviations `spread` and a mean of zero.

    All operands have the same number of batch axes. `rare` trades speed for compile time.
    """
    exact = spread == 0
    spread = jnp.where(exact, 1, spread)
    weight = jnp.where(exact, 0, 1 / spread)
    residual = affine(-matrix, mean, z) * weight
    lower, shift, distance, volume = _noisy(matrix * weight[..., None], lower, residual, rare)
    volume = volume + 2 * jnp.log(spread).sum(-1)
    lower, mean, more_distance, more_volume = lax.cond(
        exact.any(),
        lambda lower, mean: _exact(matrix, exact, lower, mean, z),
        lambda lower, mean: (lower, mean, jnp.zeros_like(distance), jnp.zeros_like(volume)),
        lower,
        mean + shift,
    )
    return lower, mean, distance + more_distance, volume + more_volume


def _evidence_kernel(route: Route, matrix: Array, spread: Array, x: Array, mean: Array) -> Any:
    size, matrix = matrix.shape[-1], matrix[:, None]
    prior, zero = jnp.eye(size, dtype=x.dtype)[None, None], jnp.zeros((1, 1, size), x.dtype)
    distance, volume = posterior(matrix, prior, spread, zero, x - mean, rare=True)[2:]
    return explained(distance, x, mean)[..., None], volume[..., None]


def evidence(matrix: Array, spread: Array, x: Array, mean: Array) -> tuple[Array, Array]:
    """The last two results of `posterior` for a standard normal state, in the memory of a tile."""
    matrices = [matrix, spread[..., None, :]]
    distance, volume = run(_evidence_kernel, matrices, [x, mean], [(1,), (1, 1)], size=1)
    return distance[..., 0], volume[..., 0, 0]
