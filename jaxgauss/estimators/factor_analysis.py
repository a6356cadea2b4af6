"""Maximum-likelihood factor analysis, from any square root of the sample covariance."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxgauss.covariances import LowRank
from jaxgauss.estimators.iteration import Outcome, fixed_point, largest
from jaxgauss.kernels.factors import spectrum
from jaxgauss.kernels.moments.scatter import row_factor
from jaxgauss.linalg import matmul, rules
from jaxgauss.linalg.rules import safe_root


def _best_loadings(rank: int, log_noise: Array, root: Array) -> tuple[Array, Array, Array]:
    """For given noise variances ψ: the loadings, ψ's next value over ψ, and each leverage.

    Divided by sqrt(ψ), the data have principal variances λ. A factor takes λ - 1 of each of the
    largest, and the noise takes the rest.
    """
    scale = jnp.exp(0.5 * log_noise)[..., None]
    scaled = root / scale
    variances, axes = spectrum.principal_axes(row_factor(scaled))
    variances, axes = variances[:, None, :rank], axes[..., :rank]
    image, used = matmul(scaled, axes), variances > 1
    inverse = 1 / jnp.where(used, variances, 1)
    rest = ((scaled - matmul(image, axes.mT)) ** 2).sum(-1) + (image**2 * inverse).sum(-1)
    leverage = jnp.where(used, image**2 * inverse, 0).sum(-1)
    return scale * image * safe_root(1 - inverse), rest, leverage


def _step(rank: int, log_noise: Array, root: Array, active: Array | None) -> tuple[Array, Array]:
    _, ratio, leverage = _best_loadings(rank, log_noise, root)
    floor, slope = jnp.log(32 * rules.rounding(root)).astype(root.dtype), rules.logarithm(ratio)
    # The plain update, ψ · ratio, crawls as a leverage nears 1. Dividing by 1 - leverage cures
    # that, and cannot overshoot: it is the sum of that row of the Hessian.
    pace = jnp.clip(slope / jnp.maximum(1 - leverage, rules.rounding(root) ** 0.5), -2, 2)
    moved = jnp.maximum(log_noise + pace, floor)
    return moved, largest(jnp.where(moved == log_noise, 0, jnp.clip(slope, -2, 2)))


def factor_analysis(
    root: Array, rank: int, max_iter: int, tol: float | None
) -> tuple[LowRank, Outcome]:
    """For the sample covariance root rootᵀ, with `root` (..., p, m). O(p m²) a step."""
    *batch, size, width = root.shape
    deviation = safe_root((root**2).sum(-1, keepdims=True))
    unit = (root / rules.nonzero(deviation)).reshape(-1, size, width)
    unit = jnp.pad(unit, ((0, 0), (0, 0), (0, max(rank - width, 0))))
    start = jnp.full(unit.shape[:2], -0.7, root.dtype)
    outcome = fixed_point(partial(_step, rank), start, unit, max_iter, tol)
    loadings = _best_loadings(rank, outcome.parameters, unit)[0].reshape(*batch, size, rank)
    scale = jnp.exp(0.5 * outcome.parameters).reshape(*batch, size)
    return LowRank(deviation[..., 0] * scale, deviation * loadings), outcome
