"""What both forms of EM's pass share: the model, the sums, and the responsibilities of a block."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.fusion import short_max, short_sum
from jaxgauss.engine.rows import Block
from jaxgauss.kernels.moments.rows import weighted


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


def standardised(block: Block, model: Model) -> tuple[Array, Array]:
    """The block's columns (p, m) in the model's units, and its weights (1, m)."""
    weights = block.live.astype(block.x.dtype) if block.weights is None else block.weights
    return jnp.where(weights == 0, 0, (block.x - model.frame[:1]) * model.frame[1:]).T, weights.T


def share(model: Model, distance: Array, weights: Array) -> tuple[Array, Array]:
    """Weighted responsibilities (k, m) and the rows' summed log-density.

    The barriers keep XLA from computing each of these again for every one of its readers.
    """
    logits = (model.bias - 0.5 * lax.optimization_barrier(distance)) * model.sharpness
    peak = lax.optimization_barrier(lax.stop_gradient(short_max(logits)))[None]
    terms = lax.optimization_barrier(jnp.exp(logits - peak))
    total = short_sum(terms)[None]
    likelihood = weighted(jnp.log(total) + peak, weights).sum(1, keepdims=True)
    return lax.optimization_barrier(terms * lax.optimization_barrier(weights / total)), likelihood
