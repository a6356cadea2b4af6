"""The probability that a Gaussian lies in a box, low < y ≤ high."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.probabilities import bivariate, cubature, normal, ordering
from jaxgauss.kernels.routes import Route


def _limits(spread: Array, low: Array, high: Array, mean: Array) -> tuple[Array, ...]:
    """Standardised limits, and the answer where it is plainly NaN or 0, with 1 elsewhere.

    Where it is plain the limits are harmless ones, which keeps NaN out of shared gradients.
    """
    low, high = (normal.standardised(limit, mean, spread) for limit in (low, high))
    low, high = jnp.broadcast_arrays(low, high)
    bad, empty = (jnp.isnan(low) | jnp.isnan(high)).any(-1), (high <= low).any(-1)
    known, far = (bad | empty)[..., None], normal.reach(low)
    factor = jnp.where(bad, jnp.nan, (~empty).astype(low.dtype))
    return jnp.where(known, -far, low), jnp.where(known, 1 - far, high), factor


def _scaled(value: Array, factor: Array) -> Array:
    return jnp.where(factor == 1, value, factor)


def independent(spread: Array, low: Array, high: Array, mean: Array) -> Array:
    low, high, factor = _limits(spread, low, high, mean)
    return _scaled(normal.between(low, high).prod(-1), factor)


def _pairs(rows: Array, low: Array, high: Array) -> Array:
    return bivariate.rectangle(low.T, high.T, rows[:, 1, 0], rows[:, 1, 1])


def _sampled(route: Route, tolerance: float, max_points: int, *boxes: Array) -> Array:
    plans = jax.vmap(ordering.plans)(*boxes)
    one = partial(cubature.probability, tolerance=tolerance, max_points=max_points)
    # One after the other, each box takes only the points that it needs.
    return lax.map(one, plans) if route.tiled else jax.vmap(one)(plans)


def _in_chunks(method: Callable[..., Array], width: int, rows: Array, *limits: Array) -> Array:
    """`method` on `width` boxes at a time, for `rows` (lanes, p, p) and `limits` (lanes, n, p)."""
    lanes, count, size = limits[0].shape
    total = lanes * count
    chunks = -(-total // width)
    width = -(-total // chunks)
    # The last chunk is filled up with boxes that hold nothing, which cost the least.
    far = normal.reach(rows)
    low, high = (
        jnp.pad(a.reshape(-1, size), ((0, chunks * width - total), (0, 0)), constant_values=edge)
        for a, edge in zip(limits, (-far, 1 - far), strict=True)
    )

    @jax.checkpoint
    def chunk(inputs: tuple[Array, ...]) -> Array:
        first, low, high = inputs
        return method(
            jnp.take(rows, (first + jnp.arange(width)) // count, 0, mode="clip"), low, high
        )

    inputs = width * jnp.arange(chunks), *(a.reshape(chunks, width, size) for a in (low, high))
    return lax.map(chunk, inputs).ravel()[:total].reshape(lanes, count)


def _kernel(
    route: Route, lower: Array, low: Array, high: Array, mean: Array, *, accuracy: tuple[float, int]
) -> list[Array]:
    size = lower.shape[-1]
    peak = rules.nonzero(abs(lax.stop_gradient(lower)).max(2, keepdims=True))
    length = rules.safe_root(((lower / peak) ** 2).sum(2, keepdims=True))
    # A constant is inside its limits or not, so any independent coordinate can stand in for it.
    eye = jnp.eye(size, dtype=lower.dtype)[None]
    rows = jnp.where(length > 0, lower / peak / jnp.where(length > 0, length, 1), eye)
    low, high, factor = _limits((peak * length).mT, low, high, mean)
    if not factor.size:
        return [factor[..., None]]
    method, width = _pairs, routes.BOX_PAIRS
    if size > 2:
        method, width = partial(_sampled, route, *accuracy), max(routes.BOX_NUMBERS // size**2, 1)
    width *= 1 if route.tiled else routes.ACCELERATOR_BOXES
    return [_scaled(_in_chunks(method, width, rows, low, high), factor)[..., None]]


def full(lower: Array, low: Array, high: Array, mean: Array, accuracy: tuple[float, int]) -> Array:
    """For a canonical factor (..., p, p). `accuracy` is the tolerance and the most points."""
    size = lower.shape[-1]
    if size == 1:
        return independent(lower[..., 0], low, high, mean)
    return run(_kernel, [lower], [low, high, mean], [(1,)], size=size, accuracy=accuracy)[0][..., 0]
