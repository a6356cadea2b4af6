"""Densities and whitening under a diagonal plus a few factors, in O(p r) for each point.

In units of each coordinate's own noise, the covariance is I + V Vᵀ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import spans
from jaxgauss.engine.operations import repair
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.densities import density, least_squares
from jaxgauss.kernels.densities.least_squares import Span
from jaxgauss.linalg import Triangle, product, rules

_Points = tuple[Array, Array, Array]
"""x, the mean and the inverse of the noise. Each pass scales anew, so XLA stores nothing."""


def _scaled(x: Array, mean: Array, unit: Array) -> Array:
    return (x - mean) * unit


def _whitened(found: Span, points: _Points, finish: Callable[[Array], Array]) -> Array:
    """`finish` of y - y Bᵀ (I + W)⁻¹ B, the reflection of y that takes [B, W] to [0, -I]."""
    link = linalg.inverse(found.whitener + linalg.identity(found.whitener))
    link = product(Triangle(link), found.basis)

    def careful(*points: Array) -> Array:
        misfit, fitted = least_squares.solve(found, _scaled(*points))
        return finish(misfit + product(fitted, link))

    y = _scaled(*points)
    plain = finish(y - product(product(y, found.basis.T), link))
    rough = found.loss > rules.LOST_UNITS * y.shape[1] ** 0.5 / 2
    return repair(rough, partial(spans.by_points, careful, *points), plain)


@jax.custom_jvp
def _distance(found: Span, columns: Array, points: _Points) -> Array:
    distance = _whitened(found, points, lambda white: (white**2).sum(1, keepdims=True))
    return density.explained(distance, *points[:2])


@_distance.defjvp
def _distance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # u is the best, so its own change drops out: the distance moves by 2 (y - V u)ᵀ (dy - dV u).
    (found, _, points), (_, d_columns, d_points) = primals, tangents
    y, d_y = jax.jvp(_scaled, points, d_points)
    misfit, fitted = least_squares.solve(found, y)
    change = d_y - product(product(fitted, found.order), d_columns)
    return _distance(*primals), 2 * (misfit * change).sum(1, keepdims=True)


def _terms_kernel(loadings: Array, deviations: Array, x: Array, mean: Array) -> list[Array]:
    eps, exact = rules.rounding(deviations), deviations == 0
    # Noise this far below rounding stands in for none. Such a row must then be a large pivot.
    least = rules.nonzero(abs(lax.stop_gradient(loadings)).sum(1))[None] * (eps / 4) ** 2
    unit = 1 / jnp.where(exact, least, deviations)
    found = least_squares.span(columns := loadings.T * unit)
    singular = exact & (found.strength[None] * eps < 64)
    own = -2 * jnp.where(singular, jnp.inf, jnp.log(unit)).sum()
    distance = _distance(found, columns, (x, mean, unit))
    return [distance, own + least_squares.log_determinant(found)]


def _whiten_kernel(loadings: Array, deviations: Array, x: Array, mean: Array) -> list[Array]:
    unit = 1 / deviations
    white = _whitened(least_squares.span(loadings.T * unit), (x, mean, unit), lambda white: white)
    return [jnp.where((deviations > 0).all(), white, jnp.nan)]


def terms(loadings: Array, deviations: Array, x: Array, mean: Array) -> tuple[Array, Array]:
    """The squared distance and ln det Σ, for Σ = diag(deviations²) + loadings loadingsᵀ."""
    matrices = [loadings, deviations[..., None, :]]
    distance, log_determinant = run(_terms_kernel, matrices, [x, mean], [(1,), (1, 1)])
    return distance[..., 0], log_determinant[..., 0, 0]


def whiten(loadings: Array, deviations: Array, x: Array, mean: Array) -> Array:
    """NaN unless every coordinate has noise of its own."""
    matrices = [loadings, deviations[..., None, :]]
    return run(_whiten_kernel, matrices, [x, mean], [loadings.shape[-2:-1]])[0]
