"""Whitening, Mahalanobis distances and log-densities under a full covariance."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules, scalar
from jaxgauss.kernels.algebra.layout import (
    fenced,
    from_lanes,
    points_from_lanes,
    points_to_lanes,
    to_lanes,
    transposed,
)
from jaxgauss.kernels.algebra.products import flipped, matmul, outer, product, triangle
from jaxgauss.kernels.algebra.scalar import Entries
from jaxgauss.kernels.densities import maps
from jaxgauss.kernels.engine.fused import Fused, evenly
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import semidefinite, triangles
from jaxgauss.kernels.factors.factor import volume_entries
from jaxgauss.kernels.routes import Route

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def normal_log_density(distance: Array, log_determinant: Array, size: Array | int) -> Array:
    """Equation 1-17. A singular Gaussian has no density, which gives NaN."""
    constant = 2 * HALF_LOG_TWO_PI * size + log_determinant
    return -0.5 * (distance + jnp.where(abs(constant) < jnp.inf, constant, jnp.nan))


def overflowed(distance: Array, magnitude: Array) -> Array:
    """Infinity where a distance is NaN only because 0 × inf arose in a residual free of NaN."""
    return jnp.where(jnp.isnan(distance) & ~jnp.isnan(magnitude), jnp.inf, distance)


def explained(distance: Array, x: Array, mean: Array) -> Array:
    """`overflowed`, whose pass over the points runs only if there is a NaN to explain."""

    def explain() -> Array:
        return overflowed(distance, abs(x - mean).sum(-1))

    return lax.cond(jnp.isnan(distance.sum()), explain, lambda: distance)


def log_determinant(route: Route, lower: Array) -> Array:
    return 2 * rules.row_sum(jnp.log(abs(blocks.pivots(route, lower))))


def _many(*points: Array) -> bool:
    return routes.are_many(max(a.shape[1] for a in points), points[0].shape[2])


def _image_entries(matrix: Array, x: Array, mean: Array, part: slice = slice(None)) -> Array:
    x, mean = (a[:, part] if a.shape[1] > 1 else a for a in (x, mean))
    r = [x[..., j] - mean[..., j] for j in range(x.shape[2])]
    rows = (rules.total(matrix[:, i, j, None] * r[j] for j in range(i + 1)) for i in range(len(r)))
    return overflowed(rules.total(row**2 for row in rows), rules.total(map(abs, r)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _squared_image(route: Route, matrix: Array, x: Array, mean: Array) -> Array:
    """|matrix (x - mean)|² for triangles (lanes, p, p) and points (lanes, n, p), in one pass."""
    largest = routes.SCALAR_DISTANCE_SIZE if route.tiled else routes.SCALAR_POINT_SIZE
    if matrix.shape[-1] > largest:
        distance = lax.optimization_barrier((matmul(x - mean, matrix.mT) ** 2).sum(-1))
        return explained(distance, x, mean)
    if len(matrix) > 1:
        return _image_entries(matrix, x, mean)
    count = max(x.shape[1], mean.shape[1])
    return evenly(partial(_image_entries, matrix, x, mean), count, route.tiled)


@_squared_image.defjvp
def _squared_image_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # With the points in columns, every step is vectorised along them, however small p is.
    wide = route.batch_first()
    (matrix, residual), (d_matrix, d_residual) = (
        (to_lanes(wide, matrix), to_lanes(wide, transposed(route, x - mean)))
        for matrix, x, mean in (primals, tangents)
    )
    white = product(wide, matrix, residual)
    moved = product(wide, matrix, d_residual) + product(wide, d_matrix, residual)
    change = from_lanes(wide, white) * from_lanes(wide, moved)
    return _squared_image(route, *primals), 2 * change.sum(1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solved_squares(route: Route, lower: Array, residual: Array) -> Array:
    return rules.row_sum(blocks.solve(route, lower, residual) ** 2)


@_solved_squares.defjvp
def _solved_squares_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # With y = L⁻¹ r and a = L⁻ᵀ y: d|y|² = 2 aᵀ (dr - dL y). The tangents need no solve.
    (lower, residual), (d_lower, d_residual) = primals, tangents
    white = blocks.solve(route, lower, residual)
    pull = fenced(2 * blocks.solve_transposed(route, lower, white))
    change = pull * (d_residual - product(route, d_lower, white))
    return _solved_squares(route, *primals), change.sum(0)


def tile_distance(route: Route, lower: Array, x: Array, mean: Array) -> Array:
    """Squared Mahalanobis distances (lanes, n), for a factor that is already in the lanes."""
    if _many(x, mean):
        return _squared_image(route, from_lanes(route, blocks.inverse(route, lower)), x, mean)
    residual = points_to_lanes(route, x - mean)
    distance = overflowed(_solved_squares(route, lower, residual), rules.row_sum(abs(residual)))
    return from_lanes(route, distance[None])[:, 0]


def tile_log_prob(route: Route, lower: Array, x: Array, mean: Array) -> Array:
    volume = log_determinant(route, lower)[:, None]
    return normal_log_density(tile_distance(route, lower, x, mean), volume, len(lower))


def _distance_entries(lower: Entries, x: Sequence[Array], mean: Sequence[Array]) -> Array:
    residual = [a - b for a, b in zip(x, mean, strict=True)]
    distance = rules.total(a * a for a in scalar.substitute(lower, residual))
    return overflowed(distance, rules.total(map(abs, residual)))


def log_prob_entries(lower: Entries, x: Sequence[Array], mean: Sequence[Array]) -> Array:
    return normal_log_density(_distance_entries(lower, x, mean), volume_entries(lower), len(x))


def _logpdf_entries(cov: Entries, x: Sequence[Array], mean: Sequence[Array]) -> Array:
    lower = scalar.factorise(cov, check=True)
    return jnp.where(
        semidefinite.is_clear_by_entries(cov, lower), log_prob_entries(lower, x, mean), jnp.nan
    )


def _mahalanobis_entries(lower: Entries, x: Sequence[Array], mean: Sequence[Array]) -> Array:
    least = reduce(jnp.minimum, (abs(row[i]) for i, row in enumerate(lower)))
    return jnp.where(least > 0, _distance_entries(lower, x, mean), jnp.nan)


def _factor_and_score(route: Route, cov: Array, x: Array, mean: Array) -> Array:
    return tile_log_prob(route, semidefinite.factor(route, cov), x, mean)


_score_few = jax.custom_jvp(_factor_and_score, nondiff_argnums=(0,))


@_score_few.defjvp
def _score_few_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # With a = Σ⁻¹ r: d ln f = ½ aᵀ dΣ a - ½ tr(Σ⁻¹ dΣ) - aᵀ dr. The factor needs no tangent.
    (cov, x, mean), (d_cov, d_x, d_mean) = primals, tangents
    whitener = triangle(blocks.inverse(route, semidefinite.factor(route, cov)))
    precision = outer(route, flipped(whitener))
    whitened = product(route, whitener, points_to_lanes(route, x - mean))
    pull = product(route, flipped(whitener), whitened)
    slope = 0.5 * (pull[:, None] * pull[None] - precision[:, :, None])
    by_point = (pull * points_to_lanes(route, d_x - d_mean)).sum(0)
    return _score_few(route, *primals), ((slope * d_cov[:, :, None]).sum((0, 1)) - by_point).T


def _logpdf_kernel(
    route: Route, cov: Array, x: Array, mean: Array, *, complete: bool
) -> list[Array]:
    if not complete:
        lower = semidefinite.clear_factor(route, to_lanes(route, cov))
        return [tile_log_prob(route, lower, x, mean)[..., None]]
    score = _factor_and_score if _many(x, mean) else _score_few
    return [score(route, to_lanes(route, cov), x, mean)[..., None]]


def _log_prob_kernel(route: Route, lower: Array, x: Array, mean: Array) -> list[Array]:
    return [tile_log_prob(route, to_lanes(route, lower), x, mean)[..., None]]


def _definite(route: Route, lower: Array) -> Array:
    return jnp.isfinite(log_determinant(route, lower))[:, None, None]


def _distance_kernel(route: Route, lower: Array, x: Array, mean: Array) -> list[Array]:
    lower = to_lanes(route, lower)
    return [
        jnp.where(_definite(route, lower), tile_distance(route, lower, x, mean)[..., None], jnp.nan)
    ]


def _whiten_kernel(route: Route, lower: Array, x: Array, mean: Array) -> list[Array]:
    lower, residual = to_lanes(route, lower), x - mean
    if _many(residual):
        whitener = from_lanes(route, blocks.inverse(route, lower))
        return [maps.images(jnp.where(_definite(route, lower), whitener, jnp.nan), residual)]
    white = points_from_lanes(route, blocks.solve(route, lower, points_to_lanes(route, residual)))
    return [jnp.where(_definite(route, lower), white, jnp.nan)]


def _streams(size: int) -> int:
    return max(routes.MANY_POINTS, routes.LONG_DATASET * size)


def _per_point(run: Any, kernel: Any, fused: Fused, matrix: Array, x: Array, mean: Array) -> Array:
    size = matrix.shape[-1]
    (value,) = run(
        kernel, [matrix], [x, mean], [(1,)], size=size, streams=_streams(size), fused=fused
    )
    return value[..., 0]


def logpdf(x: Array, mean: Array, cov: Array, *, complete: bool) -> Array:
    """ln N(x; mean, cov), factorising and scoring in one pass. NaN unless `cov` is definite.

    If it need not be `complete`, it compiles far sooner, and is NaN unless `cov` is clearly so.
    """
    fused = Fused(_logpdf_entries, cov.shape[-1] ** 3, retried=complete)
    return _per_point(partial(run, complete=complete), _logpdf_kernel, fused, cov, x, mean)


def log_prob(lower: Array, x: Array, mean: Array) -> Array:
    fused = Fused(log_prob_entries, 4 * lower.shape[-1] ** 2)
    return _per_point(triangles.run, _log_prob_kernel, fused, lower, x, mean)


def distance(lower: Array, x: Array, mean: Array) -> Array:
    fused = Fused(_mahalanobis_entries, 4 * lower.shape[-1] ** 2)
    return _per_point(triangles.run, _distance_kernel, fused, lower, x, mean)


def _total_kernel(route: Route, lower: Array, columns: Array) -> list[Array]:
    white = blocks.solve(route, to_lanes(route, lower), to_lanes(route, columns))
    return [blocks.squares(route, white)[:, None, None]]


def total_distance(lower: Array, columns: Array) -> Array:
    """The sum of the squared distances of `columns` (..., p, m) from zero."""
    return run(_total_kernel, [lower, columns], [], [(1, 1)], size=lower.shape[-1])[0][..., 0, 0]


def whiten(lower: Array, x: Array, mean: Array) -> Array:
    size = lower.shape[-1]
    # A library product would store all the residuals first.
    streams = _streams(size) if size < routes.SCALAR_POINT_SIZE else math.inf
    return triangles.run(_whiten_kernel, [lower], [x, mean], [(size,)], size=size, streams=streams)[
        0
    ]
