"""Iterating a batch of problems to their fixed points, and differentiating the result.

A step maps (parameters, data) to (parameters, gauge). Every leaf of the parameters has the problems
on its first axis and is free of units. The gauge has one number for each problem: the size of its
step, zero at the fixed point and NaN if the step failed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.distributions import batch
from jaxgauss.engine import shards

Step = Callable[[Any, Any, Array | None], tuple[Any, Array]]
"""Its last argument says which problems are still running. It may skip the others.

It is None where the step is differentiated.
"""

_PATIENCE = 20


class Outcome(NamedTuple):
    parameters: Any
    iterations: Array
    converged: Array
    broken: Array
    """A step gave NaN, and the parameters are those from before it."""


def largest(tree: Any) -> Array:
    """The largest magnitude in each problem. NaN if there is one."""
    flat = [
        a.reshape(len(a), -1) if a.size else jnp.zeros((len(a), 1), a.dtype)
        for a in jax.tree.leaves(tree)
    ]
    joined = jnp.concatenate(flat, axis=1)
    return jnp.where(jnp.isnan(joined).any(1), jnp.nan, abs(joined).max(1))


def iterate(
    step: Step,
    start: Any,
    data: Any,
    max_iter: int,
    tol: float | None,
    report: Callable[[Array], None] | None = None,
) -> Outcome:
    """Each problem stops at `tol` or when rounding has stalled it, but never if `tol` is 0."""
    start, data = lax.stop_gradient((start, data))
    first = jax.tree.leaves(start)[0]
    eps = float(jnp.finfo(first.dtype).eps)
    enough = eps**0.8 if tol is None else tol

    def running(outcome: Outcome) -> Array:
        return ~outcome.converged & ~outcome.broken & (outcome.iterations < max_iter)

    def advance(state: tuple[Outcome, Array, Array]) -> tuple[Outcome, Array, Array]:
        outcome, best, waited = state
        active = running(outcome)
        proposed, gauge = step(outcome.parameters, data, active)
        moved = active & ~jnp.isnan(gauge)
        best, waited = jnp.minimum(gauge, best), jnp.where(gauge < best, 0, waited + 1)
        done = (gauge <= enough) | ((waited >= _PATIENCE) & (gauge < eps**0.5))
        if report is not None:
            jax.debug.callback(report, active.sum())
        outcome = Outcome(
            batch.where(moved, proposed, outcome.parameters),
            outcome.iterations + moved.astype(jnp.int32),
            outcome.converged | (moved & done & (enough > 0)),
            outcome.broken | (active & ~moved),
        )
        return outcome, best, waited

    zero, no = jnp.zeros(len(first), jnp.int32), jnp.zeros(len(first), bool)
    state = Outcome(start, zero, no, no), jnp.full(len(first), jnp.inf, first.dtype), zero
    return lax.while_loop(lambda state: running(state[0]).any(), advance, state)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def implicit(step: Step, max_iter: int, axes: shards.Axes, parameters: Any, data: Any) -> Any:
    """`parameters`, which are a fixed point of `step`, as a function of `data`."""
    return parameters


@implicit.defjvp
def _implicit_jvp(step: Step, max_iter: int, axes: shards.Axes, primals: Any, tangents: Any) -> Any:
    # θ = F(θ, data) gives (I - J) dθ = F' d(data), with J = ∂F/∂θ. The series Σ Jᵏ converges at the
    # rate of the iteration itself, and needs the memory of one step.
    parameters, data = implicit(step, max_iter, axes, *primals), primals[1]
    _, pushed = jax.jvp(lambda data: step(parameters, data, None)[0], (data,), (tangents[1],))
    _, jacobian = jax.linearize(lambda theta: step(theta, data, None)[0], parameters)

    def series(apply: Callable[[Any], Any], right: Any) -> Any:
        def add_term(total: Any, _: None, active: Array | None) -> tuple[Any, Array]:
            change = jax.tree.map(jnp.subtract, right, apply(total))
            scale = largest(total)
            return jax.tree.map(jnp.add, total, change), largest(change) / jnp.where(
                scale == 0, 1, scale
            )

        return iterate(add_term, right, None, max(max_iter, 1000), None).parameters

    def agreed(tree: Any) -> Any:
        # This changes no tangent. Its transpose gives all the devices one series to sum.
        return jax.tree.map(lambda a: shards.total(a, axes) / shards.total(1, axes), tree)

    def apply(direction: Any) -> Any:
        return jax.tree.map(jnp.subtract, direction, jacobian(agreed(direction)))

    return parameters, agreed(lax.custom_linear_solve(apply, pushed, series, series))


def fixed_point(
    step: Step, start: Any, data: Any, max_iter: int, tol: float | None, axes: shards.Axes = ()
) -> Outcome:
    outcome = iterate(step, start, data, max_iter, tol)
    return outcome._replace(parameters=implicit(step, max_iter, axes, outcome.parameters, data))
