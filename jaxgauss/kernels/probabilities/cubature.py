"""The probability of one box, by quasi-Monte Carlo points that double until their parts agree."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.layout import fenced
from jaxgauss.kernels.probabilities import normal, sobol
from jaxgauss.kernels.probabilities.ordering import Plan
from jaxgauss.kernels.probabilities.sobol import BLOCK

Numbers = tuple[Array, Array, Array, Array]
"""The fields of a `Plan` that have derivatives."""

_PARTS = 16
"""The error is judged from the means of this many consecutive parts of the points."""
_STANDARD_ERRORS = 4
"""The parts fill each other's gaps, so the true error is usually well below even one."""
_UNSEEN = 0.4
"""All the points may miss a corner of the cube that holds about this much of one point's share."""
_HARD = 4
"""If the first block misses the tolerance by this factor, the other plans get a try."""


def _block(plan: Plan, block: Array) -> Array:
    """The integrand's mean over each part of one block of points."""
    size, dtype = len(plan.low), plan.low.dtype
    far = jnp.full(BLOCK, normal.reach(plan.low), dtype)
    cube = ((sobol.block(size, block) >> 9).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-23

    def step(state: tuple[Array, ...], inputs: Any) -> tuple[tuple[Array, ...], None]:
        (z, product, low, high), (at, row, u) = state, inputs
        shift = rules.row_sum(row.earlier[:, None] * z)

        def narrowed(shift: Array) -> tuple[Array, Array]:
            return jnp.maximum(low, row.low - shift), jnp.minimum(high, row.high - shift)

        def follow() -> tuple[Array, ...]:
            drawn = fenced(normal.quantile(u))
            return drawn, product, *narrowed(shift + row.own * drawn)

        def lead_below() -> tuple[Array, ...]:
            mass = fenced(normal.quick_below(narrowed(shift)[1]))
            return normal.quantile(u * mass), product * mass, -far, far

        def lead_between() -> tuple[Array, ...]:
            low, high = narrowed(shift)
            mirrored = low + high > 0
            foot = fenced(normal.quick_below(jnp.where(mirrored, -high, low)))
            mass = fenced(
                jnp.maximum(normal.quick_below(jnp.where(mirrored, -low, high)) - foot, 0)
            )
            drawn = normal.quantile(foot + jnp.where(mirrored, 1 - u, u) * mass)
            return jnp.where(mirrored, -drawn, drawn), product * mass, -far, far

        drawn, *rest = lax.switch(row.role, [follow, lead_below, lead_between])
        return (lax.dynamic_update_index_in_dim(z, drawn, at, 0), *rest), None

    start = jnp.zeros((size, BLOCK), dtype), jnp.ones_like(far), -far, far
    return lax.scan(step, start, (jnp.arange(size), plan, cube))[0][1].reshape(_PARTS, -1).mean(1)


def _error(means: Array) -> Array:
    return _STANDARD_ERRORS * means.std(ddof=1) / math.sqrt(_PARTS)


def _pick(plans: Any, index: Array) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), plans)


def _parts(plan: Plan, first: Array, count: Array, centre: Array) -> Array:
    """The means over the parts of `count` blocks from the `first`, which lie near `centre`."""
    parts = jnp.arange(_PARTS, dtype=count.dtype)

    def add(block: Array, sums: Array) -> Array:
        # Summing departures keeps the digits of a long sum.
        departures = _block(plan, first + block) - centre
        part = (_PARTS * block + parts) // count
        return sums + jnp.where(part[None] == parts[:, None], departures[None], 0).sum(1)

    sums = lax.fori_loop(0 * count, count, add, jnp.zeros(_PARTS, centre.dtype))
    return centre + sums / count.astype(centre.dtype)


def _adaptive(plans: Plan, tolerance: float, most: int) -> tuple[Array, Array, Array]:
    """The estimate, the plan that gave it, and how many blocks it took."""

    def trying(means: Array, count: Array, tried: Array) -> Array:
        hard = (count == 1) & (tried < len(plans.low)) & (_error(means) > _HARD * tolerance)
        return (tried == 0) | hard

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # One loop both tries plans and doubles the points, so the integrand compiles once.
        means, best, count, tried = state
        trial = trying(means, count, tried)
        plan = _pick(plans, jnp.where(trial, tried, best))
        new = _parts(plan, jnp.where(trial, 0, count), count, jnp.where(trial, 0, means.mean()))
        better = trial & ((tried == 0) | (_error(new) < _error(means)))
        doubled = jnp.concatenate([means, new]).reshape(_PARTS, 2).mean(1)
        means = jnp.where(better, new, jnp.where(trial, means, doubled))
        return means, jnp.where(better, tried, best), jnp.where(trial, 1, 2 * count), tried + 1

    def unsettled(state: tuple[Array, ...]) -> Array:
        means, _, count, tried = state
        unseen = _UNSEEN * means.mean() / (BLOCK * count.astype(means.dtype))
        return (tried == 0) | ((jnp.maximum(_error(means), unseen) > tolerance) & (count < most))

    start = jnp.zeros(_PARTS, plans.low.dtype), jnp.int32(0), jnp.int32(1), jnp.int32(0)
    means, best, count, _ = lax.while_loop(unsettled, advance, start)
    return means.mean(), best, count


def _block_slopes(role: Array, block: Array, numbers: Numbers) -> Numbers:
    return jax.grad(lambda numbers: _block(Plan._make((*numbers, role)), block).mean())(numbers)


def _plus(a: Numbers, b: Numbers) -> Numbers:
    return jax.tree.map(jnp.add, a, b)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slopes(most: int, role: Array, count: Array, numbers: Numbers) -> Numbers:
    """The gradient of the integrand's mean, summed over `count` blocks."""
    zero = jax.tree.map(jnp.zeros_like, numbers)
    return lax.fori_loop(
        0 * count, count, lambda i, s: _plus(s, _block_slopes(role, i, numbers)), zero
    )


@_slopes.defjvp
def _slopes_jvp(most: int, primals: Any, tangents: Any) -> Any:
    # Reverse mode needs loops of a fixed length. Nested ones skip the unused blocks in bulk.
    role, count, numbers = primals
    zero = jax.tree.map(jnp.zeros_like, numbers)

    def total(span: int, first: Array, numbers: Numbers) -> Numbers:
        if span == 1:
            return _block_slopes(role, first, numbers)
        parts = min(span, 64)

        @jax.checkpoint
        def part(first: Array) -> Numbers:
            return lax.cond(
                first < count, lambda: total(span // parts, first, numbers), lambda: zero
            )

        starts = first + span // parts * jnp.arange(parts, dtype=count.dtype)
        return jax.tree.map(lambda a: a.sum(0), lax.map(part, starts))

    return jax.jvp(partial(total, most, 0 * count), (numbers,), (tangents[2],))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _estimate(plans: Plan, tolerance: float, most: int) -> Array:
    return _adaptive(plans, tolerance, most)[0]


@_estimate.defjvp
def _estimate_jvp(tolerance: float, most: int, primals: Any, tangents: Any) -> Any:
    # The plan and the points are constant almost everywhere, so this is the integrand's mean slope.
    _, best, count = _adaptive(lax.stop_gradient(*primals), tolerance, most)
    plan, moves = _pick(primals[0], best), _pick(tangents[0][:-1], best)
    slopes = _slopes(most, plan.role, count, plan[:-1])
    change = rules.total((slope * move).sum() for slope, move in zip(slopes, moves, strict=True))
    return _estimate(*primals, tolerance, most), change / count.astype(change.dtype)


def probability(plans: Plan, tolerance: float, max_points: int) -> Array:
    """By the best of `plans`, with a number of points that is a power of two."""
    return _estimate(plans, tolerance, 1 << ((max_points // BLOCK).bit_length() - 1))
