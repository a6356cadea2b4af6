"""Canonical factors from covariances, precisions and triangles, and the matrices back again.

An invalid matrix gives a factor that is NaN throughout.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, lanes, routes, rules
from jaxgauss.kernels.layout import from_lanes, to_lanes
from jaxgauss.kernels.library import matmul
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Route


def pivoted_columns(matrix: Array) -> tuple[Array, Array]:
    """A square root, not triangular, of a matrix that may be singular, and whether it fits.

    Eliminating in the given order magnifies rounding until a singular matrix looks indefinite.
    Taking the largest remaining share of variance first does not.
    """
    spread = lax.sqrt(lanes.diagonal(matrix))
    scale = spread[:, None] * spread[None]
    matrix = rules.symmetrised(matrix, blocks.transpose(matrix), scale)
    noise = rules.rounding(matrix) * len(matrix) ** 0.5

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        shares = lanes.diagonal(rest)
        row = jnp.take_along_axis(rest, shares.argmax(0)[None, None], axis=0)[0]
        pivot = shares.max(0, keepdims=True)
        row = jnp.where(pivot > noise, row * lax.rsqrt(pivot), 0)
        return rest - row[:, None] * row[None], row

    correlation = jnp.where(matrix == 0, 0, matrix / scale)
    rest, columns = lax.scan(eliminate, correlation, length=len(matrix))
    fits = (abs(rest) <= 16 * noise).all((0, 1), keepdims=True)
    return blocks.transpose(columns) * spread[:, None], fits


def _pivoted(route: Route, matrix: Array) -> Array:
    rows, fits = pivoted_columns(matrix)
    lower = blocks.square_root(route.compact(len(rows)), rows, 2 * blocks.dependence_floor(rows))
    return jnp.where(fits, lower, jnp.nan)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def semidefinite_factor(route: Route, matrix: Array) -> Array:
    lower = blocks.cholesky(route, matrix)
    # Closer to singular than this, a pivot that should be zero can pass for a real one.
    clear = blocks.kept_digits(route, lower, lanes.diagonal(matrix), 0.01 / rules.rounding(lower))
    return repaired(lower, ~clear, partial(_pivoted, route), (matrix,), axis=-1)


@semidefinite_factor.defjvp
def _semidefinite_factor_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = semidefinite_factor(route, *primals)
    return lower, blocks.covariance_tangent(route, lower, *tangents)


def _of_covariance(route: Route, cov: Array) -> Array:
    return from_lanes(route, semidefinite_factor(route, to_lanes(route, cov)))


def _of_precision(route: Route, precision: Array) -> Array:
    # Factorising in reverse order gives Λ = U Uᵀ with U upper triangular, so U⁻ᵀ is the factor.
    mirrored = blocks.cholesky(route, to_lanes(route, precision)[::-1, ::-1])
    lower = blocks.transpose(blocks.inverse(route, mirrored))[::-1, ::-1]
    return from_lanes(route, lower + 0 * mirrored[-1:, -1:])


def _of_triangle(route: Route, triangle: Array) -> Array:
    below = jnp.tri(triangle.shape[-1], dtype=bool)[None]
    valid = jnp.where(below, jnp.isfinite(triangle), triangle == 0).all((1, 2), keepdims=True)
    pivots = lax.stop_gradient(triangle).diagonal(0, 1, 2)[:, None]
    lower = jnp.where(below, triangle, 0) * jnp.where(pivots < 0, -1, 1).astype(triangle.dtype)
    stray = ((pivots == 0) & (lower != 0)).any((1, 2), keepdims=True)

    def rotate(lower: Array) -> Array:
        rows = to_lanes(route, lower)
        canonical = blocks.square_root(
            route.compact(len(rows)), rows, blocks.dependence_floor(rows)
        )
        return jnp.where(stray, from_lanes(route, canonical), lower)

    return jnp.where(valid, lax.cond(stray.any(), rotate, lambda a: a, lower), jnp.nan)


def _covariance(route: Route, lower: Array) -> Array:
    lower = to_lanes(route, lower)
    return from_lanes(route, blocks.product(route, lower, blocks.transpose(lower)))


def _precision(route: Route, lower: Array) -> Array:
    whitener = blocks.inverse(route, to_lanes(route, lower))
    if len(whitener) > routes.LANES_PRODUCT_SIZE:
        whitener = from_lanes(route, whitener)
        return matmul(whitener.mT, whitener) + 0 * whitener[:, -1:, :1]
    precision = blocks.product(route, blocks.transpose(whitener), whitener)
    return from_lanes(route, precision + 0 * whitener[-1:, :1])


def _inverse(route: Route, lower: Array) -> Array:
    return from_lanes(route, blocks.inverse(route, to_lanes(route, lower)))


def _square_kernel(route: Route, matrix: Array, *, function: Any) -> list[Array]:
    return [function(route, matrix)]


def _square(function: Any, matrix: Array) -> Array:
    shape = matrix.shape[-2:]
    return run(_square_kernel, [matrix], [], [shape], size=shape[0], function=function)[0]


of_covariance = partial(_square, _of_covariance)
of_precision = partial(_square, _of_precision)
of_triangle = partial(_square, _of_triangle)
precision = partial(_square, _precision)
inverse = partial(_square, _inverse)


def covariance(lower: Array) -> Array:
    large = lower.shape[-1] > routes.LANES_PRODUCT_SIZE
    return matmul(lower, lower.mT) if large else _square(_covariance, lower)


def _tangent_kernel(route: Route, lower: Array, tangent: Array) -> list[Array]:
    moved = blocks.covariance_tangent(route, to_lanes(route, lower), to_lanes(route, tangent))
    return [from_lanes(route, moved)]


@jax.custom_jvp
def known(lower: Array, cov: Array) -> Array:
    """`lower`, a factor of `cov` found by other means, with the derivative that `cov` gives it."""
    return lower


@known.defjvp
def _known_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower, shape = known(*primals), primals[0].shape[-2:]
    return lower, run(_tangent_kernel, [lower, tangents[1]], [], [shape], size=shape[0])[0]
