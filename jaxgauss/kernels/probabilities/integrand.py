"""The weights of one block of points under a plan. Their mean estimates the box's probability."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.fusion import short_sum
from jaxgauss.kernels.probabilities import interval, normal, sobol
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.kernels.probabilities.ordering import Plan

NARROW, _FAR = 0.01, 5.0
"""Beyond this width or this distance from zero, an interval is not drawn from by inverting Φ."""


def _inverted(limits: Interval, u: Array) -> tuple[Array, Array]:
    """The quantile `u` of a standard normal within the limits, and their probability."""
    mirrored = limits.low + limits.high > 0
    low, high, _ = limits.mirrored(mirrored)
    foot = lax.optimization_barrier(normal.below(low))
    mass = lax.optimization_barrier(jnp.maximum(normal.below(high) - foot, 0))
    drawn = normal.quantile(foot + jnp.where(mirrored, 1 - u, u) * mass)
    return jnp.where(mirrored, -drawn, drawn), mass


def _from_edge(near: Array, width: Array, u: Array) -> tuple[Array, Array]:
    """A depth x into an interval that starts at `near`, and ln(its weight / φ(near)).

    The depth has the hazard rate + x. That is nearly the normal's own in a far tail, and any smooth
    density suits a narrow interval. The weight corrects what difference there is.
    """
    rate = jnp.maximum(near, 1)
    rate += 1 / rate
    mass = -jnp.expm1(-width * (rate + 0.5 * width))
    hazard = -2 * jnp.log1p(-u * mass)
    depth = hazard / (rate + lax.sqrt(rate * rate + hazard))
    return depth, jnp.log(mass) - jnp.log(rate + depth) + (rate - near) * depth


def _tilted(limits: Interval, tilt: Array, u: Array) -> tuple[Array, Array]:
    """A draw within limits of positive width from a normal of mean `tilt`, and its log-weight."""
    moved = limits.minus(tilt)
    mirrored = moved.low + moved.high < 0
    near, _, width = moved.mirrored(mirrored)
    special = (near > _FAR) | (width < NARROW)
    drawn, mass = _inverted(interval.where(special, interval.around_zero(u), moved), u)
    depth, weight = _from_edge(jnp.where(special, near, 0), width, jnp.where(mirrored, 1 - u, u))
    edge, depth = jnp.where(mirrored, limits.high, limits.low), jnp.where(mirrored, -depth, depth)
    weight += math.log(normal.PEAK) - 0.5 * edge * edge - tilt * depth
    return (
        jnp.where(special, edge + depth, tilt + drawn),
        jnp.where(special, weight, jnp.log(mass) - tilt * (drawn + 0.5 * tilt)),
    )


def weights(plan: Plan, block: Array) -> tuple[Array, Array]:
    """The weights (BLOCK,) in units of exp(scale), and that scale. It is 0 without tilting."""
    size, dtype, far = len(plan.own), plan.own.dtype, interval.reach(plan.own)
    cube = ((sobol.block(size, block) >> 9).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-23
    ones = jnp.ones(sobol.BLOCK, dtype)
    unlimited = interval.around_zero(ones, far)

    def step(state: Any, inputs: Any) -> tuple[Any, None]:
        (z, product, exponent, limits), (at, row, u) = state, inputs
        shift = short_sum(row.earlier[:, None] * z)

        def narrowed(shift: Array) -> Interval:
            return limits.meet(row.limits.minus(shift))

        def follow() -> Any:
            drawn = lax.optimization_barrier(normal.quantile(u)) + row.tilt
            weight = row.tilt * (0.5 * row.tilt - drawn)
            return drawn, product, exponent + weight, narrowed(shift + row.own * drawn)

        def lead_below() -> Any:
            mass = lax.optimization_barrier(normal.below(narrowed(shift).high))
            return normal.quantile(u * mass), product * mass, exponent, unlimited

        def lead_between() -> Any:
            drawn, mass = _inverted(narrowed(shift), u)
            return drawn, product * mass, exponent, unlimited

        # Reverse mode stores what any branch needs, which would slow the plans that are not tilted.
        @partial(jax.checkpoint, prevent_cse=False)
        def lead_tilted() -> Any:
            own = narrowed(shift)
            hit = own.width > 0
            drawn, weight = _tilted(interval.where(hit, own, unlimited), row.tilt, u)
            return drawn, jnp.where(hit, product, 0), exponent + weight, unlimited

        drawn, *rest = lax.switch(row.role, [follow, lead_below, lead_between, lead_tilted])
        return (lax.dynamic_update_index_in_dim(z, drawn, at, 0), *rest), None

    start = jnp.zeros((size, sobol.BLOCK), dtype), ones, jnp.zeros_like(ones), unlimited
    _, product, exponent, _ = lax.scan(step, start, (jnp.arange(size), plan, cube))[0]
    exponent = jnp.where(product > 0, exponent, -jnp.inf)
    scale = lax.stop_gradient(exponent).max(initial=-far * far)
    return product * jnp.exp(exponent - scale), scale
