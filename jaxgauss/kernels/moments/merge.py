"""Adding to a scatter, with the rounding error carried along so that it cannot pile up."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks
from jaxgauss.kernels.algebra.layout import from_lanes, to_lanes
from jaxgauss.kernels.algebra.products import flipped, product
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.routes import Route


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b, and exactly what rounding took from it."""
    total = lax.optimization_barrier(a + b)
    part = total - a
    return total, lax.stop_gradient((a - (total - part)) + (b - part))


def _kernel(route: Route, *matrices: Array) -> list[Array]:
    lower, error, columns = (to_lanes(route, a) for a in matrices)
    rows = jnp.concatenate([lower, columns], axis=1)
    rotated = dependence.widened(route, rows)
    # One Newton step on T Tᵀ = L Lᵀ + V Vᵀ. For a small V, L - T is exact and so is the step.
    new, old, error, columns = lax.stop_gradient((rotated, lower, error, columns))
    whitener = blocks.inverse(route, blocks.with_unit_pivots(new))
    left, right = (
        product(route, whitener, jnp.concatenate([part, columns], axis=1))
        for part in ((old - new) + error, old + new)
    )
    misfit = product(route, left, flipped(right))
    step = blocks.factor_tangent(route, new, 0.5 * (misfit + blocks.transpose(misfit)))
    definite = (blocks.pivots(route, new) > 0).all(0)[None, None]
    return [from_lanes(route, a) for a in two_sum(rotated, jnp.where(definite, step, 0))]


def widened(lower: Array, error: Array, columns: Array) -> tuple[Array, Array]:
    """The factor of L Lᵀ + V Vᵀ and its rounding error, with L = `lower` + `error`."""
    shape = lower.shape[-2:]
    root, error = run(_kernel, [lower, error, columns], [], [shape, shape], size=shape[0])
    return root, error
