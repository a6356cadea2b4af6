"""Arithmetic on the logarithms of a mixture's weights, which cannot underflow.

A weight of zero has a derivative, but its logarithm has none. So where a log-weight is -inf, its
tangent stands for that of the weight itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.fusion import short_max, short_sum
from jaxgauss.linalg.rules import nonzero

_LARGEST_EXPONENT = 80
"""Its exponential is finite in float32, so zero times that is still zero."""


@jax.custom_jvp
def _zero(log_weights: Array) -> Array:
    """The weight of a log-weight of -inf."""
    return jnp.zeros_like(log_weights)


@_zero.defjvp
def _zero_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _zero(*primals), tangents[0]


def logarithm(weights: Array) -> Array:
    return jnp.where(weights == 0, weights - jnp.inf, jnp.log(nonzero(weights)))


def _terms(log_weights: Array, scores: Array) -> tuple[Array, Array, Array]:
    """weights · exp(scores - peak), its logarithm, and the peak, with k on the first axis."""
    log_weights = jnp.moveaxis(log_weights.astype(scores.dtype), -1, 0)
    unused = log_weights == -jnp.inf
    joint = scores + jnp.where(unused, 0, log_weights)
    peak = short_max(lax.stop_gradient(jnp.where(unused, -jnp.inf, joint)))
    peak = lax.optimization_barrier(jnp.where(peak == -jnp.inf, 0, peak))
    gap = joint - peak[None]
    capped = jnp.minimum(jnp.where(jnp.isnan(gap), -jnp.inf, gap), _LARGEST_EXPONENT)
    terms = jnp.where(unused, _zero(log_weights), 1) * jnp.exp(jnp.where(unused, capped, gap))
    return terms, jnp.where(unused, -jnp.inf, gap), peak


def _no_scores(log_weights: Array) -> Array:
    return jnp.zeros_like(jnp.moveaxis(log_weights, -1, 0))


def log_average(log_weights: Array, scores: Array) -> Array:
    """ln of the weighted mean of exp(scores), for log-weights (..., k) and scores (k, ...)."""

    def log_sum(scores: Array) -> Array:
        terms, _, peak = _terms(log_weights, scores)
        return jnp.log(short_sum(terms)) + peak

    return log_sum(scores) - log_sum(_no_scores(log_weights).astype(scores.dtype))


def shares(log_weights: Array, scores: Array | None = None) -> Array:
    """weights · exp(scores), scaled to add up to 1, of shape (..., k)."""
    terms = _terms(log_weights, _no_scores(log_weights) if scores is None else scores)[0]
    terms = lax.optimization_barrier(terms)
    return jnp.moveaxis(terms / lax.optimization_barrier(short_sum(terms))[None], 0, -1)


def log_shares(log_weights: Array, scores: Array | None = None) -> Array:
    """The logarithm of `shares`."""
    terms, gap, _ = _terms(log_weights, _no_scores(log_weights) if scores is None else scores)
    total = short_sum(terms)[None]
    logs = jnp.where(gap == -jnp.inf, terms / total - jnp.inf, gap - jnp.log(total))
    return jnp.moveaxis(logs, 0, -1)
