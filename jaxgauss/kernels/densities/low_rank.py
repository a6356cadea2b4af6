"""Densities and whitening under a diagonal plus a few factors, in O(p r) for each point.

In units of each coordinate's own noise, the covariance is I + V Vᵀ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.held import Held
from jaxgauss.kernels.algebra.layout import fenced
from jaxgauss.kernels.algebra.repair import where_needed
from jaxgauss.kernels.densities import density, least_squares
from jaxgauss.kernels.densities.least_squares import Span
from jaxgauss.kernels.engine import spans
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import ridge, roots
from jaxgauss.kernels.routes import Route

_Points = tuple[Array, Array, Array]
"""Tiles of x and the mean, and the inverse of the noise. Scaling is left to each pass."""


def _held(route: Route, loadings: Array, x: Array, mean: Array) -> Held:
    return Held.for_vectors(route, x.shape[2], max(x.shape[1], mean.shape[1]) + loadings.shape[2])


def _scaled(held: Held, x: Array, mean: Array, unit: Array) -> Array:
    return held.enter(x - mean) * unit


def _whitened(held: Held, found: Span, points: _Points, finish: Callable[[Array], Array]) -> Array:
    """`finish` of y - y Bᵀ (I + W)⁻¹ B, the reflection of y that takes [B, W] to [0, -I]."""
    link = held.to_lanes(found.whitener + held.eye(found.whitener))
    link = held.from_lanes(blocks.inverse(held.route, link))
    link, (x, mean, unit) = fenced(held.times(link, found.basis)), points

    def careful(x: Array, mean: Array) -> Array:
        misfit, fitted = least_squares.solve(held, found, _scaled(held, x, mean, unit))
        return finish(misfit + held.times(fitted, link))

    y, (lanes, _, size) = _scaled(held, x, mean, unit), x.shape
    plain = fenced(finish(y - held.through(y, found.basis, link)))
    # Points that stream past untiled must not all be stored on the slow path either.
    span = routes.span(lanes * size // routes.LONG_DATASET + 1, held.route.tiled)
    again = partial(spans.mapped, careful, span) if held.first else lambda tiles: careful(*tiles)
    rough = found.loss > routes.LOST_UNITS * size**0.5 / 2
    return where_needed(held.route, rough, partial(again, (x, mean)), plain, heavy=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _distance(held: Held, found: Span, columns: Array, points: _Points) -> Array:
    return _whitened(held, found, points, lambda white: held.sum(white**2, 1))


@_distance.defjvp
def _distance_jvp(held: Held, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # u is the best, so its own change drops out: the distance moves by 2 (y - V u)ᵀ (dy - dV u).
    (found, _, points), (_, d_columns, d_points) = primals, tangents
    y, d_y = jax.jvp(partial(_scaled, held), points, d_points)
    misfit, fitted = least_squares.solve(held, found, y)
    change = d_y - held.times(held.times(fitted, found.order), d_columns)
    return _distance(held, *primals), 2 * held.sum(misfit * change, 1)


def _terms_kernel(route: Route, loadings: Array, spread: Array, x: Array, mean: Array) -> Any:
    if routes.scores_densely(max(x.shape[1], mean.shape[1]), x.shape[2]):
        lower = roots.factor(route, ridge.stack(route, loadings, spread))
        volume = 2 * rules.row_sum(rules.logarithm(blocks.pivots(route, lower)))
        return density.tile_distance(route, lower, x, mean)[..., None], volume[:, None, None]
    held, eps = _held(route, loadings, x, mean), rules.rounding(spread)
    spread, columns = held.enter(spread), held.columns(loadings)
    # Noise this far below rounding stands in for none. Such a row must then be a large pivot.
    least = rules.nonzero(held.sum(abs(lax.stop_gradient(columns)), 0)) * (eps / 4) ** 2
    exact, unit = spread == 0, fenced(1 / jnp.where(spread == 0, least, spread))
    columns = fenced(columns * unit)
    found = least_squares.span(held, columns)
    singular = exact & (found.strength * eps < 64)
    volume = held.leave(-2 * held.sum(jnp.where(singular, jnp.inf, jnp.log(unit)), 1))
    distance = held.leave(_distance(held, found, columns, (x, mean, unit)))[..., 0]
    distance = density.explained(distance, x, mean)
    return distance[..., None], volume + least_squares.volume(held, found)


def _whiten_kernel(route: Route, loadings: Array, spread: Array, x: Array, mean: Array) -> Any:
    held = _held(route, loadings, x, mean)
    unit = fenced(1 / held.enter(spread))
    found = least_squares.span(held, fenced(held.columns(loadings) * unit))
    white = held.leave(_whitened(held, found, (x, mean, unit), lambda white: white))
    return [jnp.where((spread > 0).all(2, keepdims=True), white, jnp.nan)]


def terms(loadings: Array, spread: Array, x: Array, mean: Array) -> tuple[Array, Array]:
    """The squared distance and ln det Σ, for Σ = diag(spread²) + loadings loadingsᵀ."""
    matrices, rank = [loadings, spread[..., None, :]], loadings.shape[-1]
    streams = routes.low_rank_streams(rank)
    distance, volume = run(
        _terms_kernel, matrices, [x, mean], [(1,), (1, 1)], size=rank, streams=streams
    )
    return distance[..., 0], volume[..., 0, 0]


def whiten(loadings: Array, spread: Array, x: Array, mean: Array) -> Array:
    """NaN unless every coordinate has noise of its own."""
    matrices, (size, rank) = [loadings, spread[..., None, :]], loadings.shape[-2:]
    return run(_whiten_kernel, matrices, [x, mean], [(size,)], size=rank)[0]
