"""Whitening, Mahalanobis distances and log-densities under a full covariance."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine.fusion import short_sum
from jaxgauss.engine.operations import repair
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.factors import semidefinite
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.linalg import Triangle, diagonal, outer, product

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def normal_log_density(distance: Array, log_determinant: Array, size: Array | int) -> Array:
    """Equation 1-17. A singular Gaussian has no density, which gives NaN."""
    constant = 2 * HALF_LOG_TWO_PI * size + log_determinant
    return -0.5 * (distance + jnp.where(abs(constant) < jnp.inf, constant, jnp.nan))


def overflowed(distance: Array, magnitude: Array) -> Array:
    """Infinity where a distance is NaN only because 0 × inf arose in a residual free of NaN."""
    return jnp.where(jnp.isnan(distance) & ~jnp.isnan(magnitude), jnp.inf, distance)


def explained(distance: Array, x: Array, mean: Array) -> Array:
    """`overflowed` for distances (n, 1), which reads the points again only if there is a NaN."""

    def again() -> Array:
        return overflowed(distance, abs(x - mean).sum(1, keepdims=True))

    return repair(jnp.isnan(distance), again, distance, light=True)


@jax.custom_jvp
def distances(lower: Array, x: Array, mean: Array) -> Array:
    """Squared Mahalanobis distances (n, 1) of points (n, p), under one factor."""
    return explained(short_sum(linalg.solve(lower, (x - mean).T).T ** 2, 1)[:, None], x, mean)


@distances.defjvp
def _distances_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # With y = L⁻¹ r and a = L⁻ᵀ y: d|y|² = 2 aᵀ (dr - dL y). The tangents need no solve.
    (lower, x, mean), (d_lower, d_x, d_mean) = primals, tangents
    white = linalg.solve(lower, (x - mean).T)
    pull = 2 * linalg.solve_transposed(lower, white)
    change = pull * ((d_x - d_mean).T - product(d_lower, white))
    return distances(*primals), change.sum(0)[:, None]


def log_densities(lower: Array, x: Array, mean: Array) -> Array:
    return normal_log_density(distances(lower, x, mean), linalg.log_determinant(lower), len(lower))


@jax.custom_jvp
def _factor_and_score(cov: Array, x: Array, mean: Array) -> Array:
    return log_densities(semidefinite.factor(cov), x, mean)


@_factor_and_score.defjvp
def _factor_and_score_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # With a = Σ⁻¹ r: d ln f = ½ aᵀ dΣ a - ½ tr(Σ⁻¹ dΣ) - aᵀ dr. The factor needs no tangent.
    (cov, x, mean), (d_cov, d_x, d_mean) = primals, tangents
    whitener = Triangle(linalg.inverse(semidefinite.factor(cov)))
    precision, pull = outer(whitener.T), product(whitener.T, product(whitener, (x - mean).T))
    if pull.shape[1] == 1:
        by_cov = (0.5 * (pull * pull.T - precision) * d_cov).sum()
    else:
        by_cov = (
            0.25 * (pull * product(d_cov + d_cov.T, pull)).sum(0) - 0.5 * (precision * d_cov).sum()
        )
    return _factor_and_score(*primals), (by_cov - (pull * (d_x - d_mean).T).sum(0))[:, None]


def _logpdf_kernel(cov: Array, x: Array, mean: Array, *, complete: bool) -> list[Array]:
    if complete:
        return [_factor_and_score(cov, x, mean)]
    return [log_densities(semidefinite.clear_factor(cov), x, mean)]


def logpdf(x: Array, mean: Array, cov: Array, *, complete: bool) -> Array:
    """ln N(x; mean, cov), factorising and scoring in one pass. NaN unless `cov` is definite.

    If it need not be `complete`, it compiles sooner, and is NaN unless `cov` is clearly so.
    """
    return run(_logpdf_kernel, [cov], [x, mean], [(1,)], complete=complete)[0][..., 0]


def _log_prob_kernel(stored: Array, x: Array, mean: Array) -> list[Array]:
    return [log_densities(lower_part(stored), x, mean)]


def log_prob(lower: Array, x: Array, mean: Array) -> Array:
    return run(_log_prob_kernel, [lower], [x, mean], [(1,)])[0][..., 0]


def _if_definite(lower: Array, value: Array) -> Array:
    pivots = abs(diagonal(lower))
    return jnp.where(((pivots > 0) & (pivots < jnp.inf)).all(), value, jnp.nan)


def _distance_kernel(stored: Array, x: Array, mean: Array) -> list[Array]:
    return [_if_definite(stored, distances(lower_part(stored), x, mean))]


def distance(lower: Array, x: Array, mean: Array) -> Array:
    return run(_distance_kernel, [lower], [x, mean], [(1,)])[0][..., 0]


def _total_kernel(lower: Array, columns: Array) -> list[Array]:
    return [(linalg.solve(lower, columns) ** 2).sum(0).sum()]


def total_distance(lower: Array, columns: Array) -> Array:
    """The sum of the squared distances of `columns` (..., p, m) from zero."""
    return run(_total_kernel, [lower, columns], [], [(1, 1)])[0][..., 0, 0]


def _whiten_kernel(stored: Array, x: Array, mean: Array) -> list[Array]:
    return [_if_definite(stored, linalg.solve(lower_part(stored), (x - mean).T).T)]


def whiten(lower: Array, x: Array, mean: Array) -> Array:
    return run(_whiten_kernel, [lower], [x, mean], [lower.shape[-1:]])[0]
