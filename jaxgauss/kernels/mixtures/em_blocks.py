"""What both forms of EM's pass share: the model, the sums, and the loop over blocks of rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.rules import along
from jaxgauss.kernels.engine.spans import fold
from jaxgauss.kernels.moments.rows import block_sum, weighted
from jaxgauss.kernels.routes import Route


class Model(NamedTuple):
    """A mixture of the standardised rows, (x - centre) · inverse_scale."""

    frame: Array
    """(..., 2, p): the centre and the inverse scale."""
    means: Array
    whitener: Array
    """(..., k p, p) for triangles, or (..., k, p) for inverse standard deviations."""
    bias: Array
    """(..., k, 1): ln weight + ln det W."""
    sharpness: Array
    """(..., 1, 1): multiplies the logits. A large one gives each row to its nearest component."""


class Sums(NamedTuple):
    """Σ r, Σ r y and Σ r y yᵀ (or its diagonal), and Σ ln f without its constant."""

    mass: Array
    first: Array
    second: Array
    log_likelihood: Array


def share(model: Model, distance: Array, weights: Array) -> tuple[Array, Array]:
    """Weighted responsibilities (lanes, k, m) and the rows' summed log-density."""
    logits = (model.bias - 0.5 * lax.optimization_barrier(distance)) * model.sharpness
    peak = lax.optimization_barrier(lax.stop_gradient(along(logits, 1, add=False)))[:, None]
    terms = lax.optimization_barrier(jnp.exp(logits - peak))
    total = along(terms, 1)[:, None]
    likelihood = weighted(jnp.log(total) + peak, weights).sum(2, keepdims=True)
    return lax.optimization_barrier(terms * lax.optimization_barrier(weights / total)), likelihood


def _add_block(
    method: Callable[..., Any], total: Any, shared: Any, rows: tuple[Array, ...], fresh: Array
) -> Any:
    (x, *rest), frame = rows, shared[0].frame
    weights = jnp.where(fresh[None, None], rest[0].mT if rest else jnp.ones_like(x[..., :1]).mT, 0)
    x = (x - frame[:, :1]) * frame[:, 1:]
    x = jnp.where(weights.mT == 0, 0, x) if rest else x
    return jax.tree.map(jnp.add, total, method(*shared, x, weights))


def _side_by_side(method: Callable[..., Any], *arguments: Any) -> Any:
    """`method` on many blocks at once, so that no running sum is long and every core has work."""
    *shared, x, weights = arguments
    (lanes, count, size), blocks = x.shape, -(-x.shape[1] // routes.BLOCK_ROWS)
    x, weights = (jnp.pad(a, ((0, 0), (0, -count % blocks), (0, 0))) for a in (x, weights.mT))
    pieces = x.reshape(lanes, blocks, -1, size), weights.reshape(lanes, blocks, 1, -1)
    return jax.tree.map(block_sum, jax.vmap(partial(method, *shared), 1, 1)(*pieces))


def add_up(
    route: Route, method: Callable[..., Any], width: int, zero: Any, shared: Any, rows: Any
) -> Any:
    """The sum of `method(route, *shared, x, weights)` over the blocks of the rows."""
    method, span = partial(method, route), routes.span(len(rows[0]) * width, route.tiled)
    if route.tiled:
        span = min(max(span * routes.EM_SPANS, routes.EM_ROWS), 8 * routes.BLOCK_ROWS)
    else:
        method = partial(_side_by_side, method)
    return fold(partial(_add_block, method), span, 1, zero, shared, rows)
