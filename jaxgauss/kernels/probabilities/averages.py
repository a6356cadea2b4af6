"""The mean weight of a plan's points, with its error and its derivatives."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.probabilities import integrand, interval
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.kernels.probabilities.ordering import Plan
from jaxgauss.linalg import rules

Numbers = tuple[Interval, Array, Array]
"""The fields of a `Plan` that have derivatives."""

_PARTS = 16
"""The error is judged from the means of this many consecutive parts of the points."""
_STANDARD_ERRORS = 4
"""The parts fill each other's gaps, so the true error is usually well below even one."""


class Estimate(NamedTuple):
    means: Array
    """Of the parts of the points, in units of exp(scale)."""
    scale: Array

    def log(self) -> Array:
        return jnp.log(self.means.mean()) + self.scale

    def error(self) -> Array:
        """Relative, and infinite if no point has any weight."""
        mean = self.means.mean()
        deviation = (self.means / mean).std(ddof=1)
        return jnp.where(mean > 0, _STANDARD_ERRORS * deviation / math.sqrt(_PARTS), jnp.inf)

    def in_units(self, scale: Array) -> Array:
        return self.means * jnp.exp(self.scale - scale)

    def joined(self, later: "Estimate") -> "Estimate":
        scale = jnp.maximum(self.scale, later.scale)
        means = jnp.concatenate([self.in_units(scale), later.in_units(scale)])
        return Estimate(means.reshape(_PARTS, 2).mean(1), scale)


def _block(plan: Plan, block: Array) -> Estimate:
    weights, scale = integrand.weights(plan, block)
    return Estimate(weights.reshape(_PARTS, -1).mean(1), scale)


def of_blocks(plan: Plan, first: Array, count: Array, near: Estimate) -> Estimate:
    """`count` blocks from the `first`. Their departures from `near` keep a long sum's digits."""
    parts = jnp.arange(_PARTS, dtype=count.dtype)

    def add(block: Array, sums: Estimate) -> Estimate:
        new = _block(plan, first + block)
        scale = jnp.maximum(sums.scale, new.scale)
        departures = new.in_units(scale) - near.in_units(scale).mean()
        part = (_PARTS * block + parts) // count
        added = jnp.where(part[None] == parts[:, None], departures[None], 0).sum(1)
        return Estimate(sums.in_units(scale) + added, scale)

    sums, scale = lax.fori_loop(0 * count, count, add, near._replace(means=0 * near.means))
    return Estimate(near.in_units(scale).mean() + sums / count.astype(sums.dtype), scale)


def nothing(like: Array) -> Estimate:
    """An estimate from no points."""
    scale = jnp.asarray(-(interval.reach(like) ** 2), like.dtype)
    return Estimate(jnp.zeros(_PARTS, like.dtype), scale)


class _Fixed(NamedTuple):
    """What derivatives hold constant. Any tilt gives an unbiased estimate and slope."""

    tilting: tuple[Array, Array]
    blocks: Array
    log: Array


Sums = tuple[Array, Numbers]
"""Of the blocks' means, and of their gradients, in units of the estimate."""


def _block_sums(fixed: _Fixed, block: Array, numbers: Numbers) -> Sums:
    def mean(numbers: Numbers) -> Array:
        means, scale = _block(Plan(*numbers, *fixed.tilting), block)
        # In a very far tail, the rounding error of a logarithm alone could overflow.
        return means.mean() * jnp.exp(jnp.clip(scale - fixed.log, -30, 30))

    return jax.value_and_grad(mean)(numbers)


def _no_sums(fixed: _Fixed, numbers: Numbers) -> Sums:
    return jax.tree.map(jnp.zeros_like, (fixed.log, numbers))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sums(most: int, fixed: _Fixed, numbers: Numbers) -> Sums:
    def add(block: Array, sums: Sums) -> Sums:
        return jax.tree.map(jnp.add, sums, _block_sums(fixed, block, numbers))

    return lax.fori_loop(0 * fixed.blocks, fixed.blocks, add, _no_sums(fixed, numbers))


@_sums.defjvp
def _sums_jvp(most: int, primals: Any, tangents: Any) -> Any:
    # Reverse mode needs loops of a fixed length. Nested ones skip the unused blocks in bulk.
    fixed, numbers = primals
    zero = _no_sums(fixed, numbers)

    def total(span: int, first: Array, numbers: Numbers) -> Sums:
        if span == 1:
            return _block_sums(fixed, first, numbers)
        parts = min(span, 64)

        @jax.checkpoint
        def part(first: Array) -> Sums:
            return lax.cond(
                first < fixed.blocks, lambda: total(span // parts, first, numbers), lambda: zero
            )

        starts = first + span // parts * jnp.arange(parts, dtype=first.dtype)
        return jax.tree.map(lambda a: a.sum(0), lax.map(part, starts))

    return jax.jvp(partial(total, most, 0 * fixed.blocks), (numbers,), (tangents[1],))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(most: int, fixed: _Fixed, numbers: Numbers) -> Array:
    return fixed.log


@_differentiable.defjvp
def _differentiable_jvp(most: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The plan and the points are constant almost everywhere, so this is the integrand's mean slope.
    total, slopes = _sums(most, *primals)
    pairs = zip(*map(jax.tree.leaves, (slopes, tangents[1])), strict=True)
    change = rules.total((slope / rules.nonzero(total) * move).sum() for slope, move in pairs)
    return _differentiable(most, *primals), change


def with_slopes(log: Array, plan: Plan, count: Array, most: int) -> Array:
    """`log`, which `count` blocks of the plan gave, as a function of it. `most` bounds `count`."""
    return _differentiable(most, _Fixed(plan[3:], count, log), plan[:3])
