"""Adding to a scatter, with the rounding error carried along so that it cannot pile up."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.factors import dependence
from jaxgauss.linalg import Triangle, diagonal, product


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b, and exactly what rounding took from it."""
    total = lax.optimization_barrier(a + b)
    part = total - a
    return total, lax.stop_gradient((a - (total - part)) + (b - part))


def accumulated(total: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """A running sum and its error, with one more term. An infinite sum has no error."""
    value, lost = two_sum(total[0], term + total[1])
    return value, jnp.where(jnp.isfinite(value), lost, 0)


def _kernel(lower: Array, error: Array, columns: Array) -> Sequence[Array]:
    rotated = dependence.widened(jnp.concatenate([lower, columns], axis=1))
    # One Newton step on T Tᵀ = L Lᵀ + V Vᵀ. For a small V, L - T is exact and so is the step.
    new, old, error, columns = lax.stop_gradient((rotated, lower, error, columns))
    whitener = Triangle(linalg.inverse(linalg.with_unit_pivots(new)))
    left, right = (
        product(whitener, jnp.concatenate([part, columns], axis=1))
        for part in ((old - new) + error, old + new)
    )
    misfit = product(left, right.T)
    step = linalg.factor_tangent(new, 0.5 * (misfit + misfit.T))
    return two_sum(rotated, jnp.where((diagonal(new) > 0).all(), step, 0))


def widened(lower: Array, error: Array, columns: Array) -> tuple[Array, Array]:
    """The factor of L Lᵀ + V Vᵀ and its rounding error, with L = `lower` + `error`."""
    shape = lower.shape[-2:]
    root, error = run(_kernel, [lower, error, columns], [], [shape, shape])
    return root, error
