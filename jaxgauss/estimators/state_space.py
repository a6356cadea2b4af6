"""Learning a state-space model for each series, by EM."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.distributions import batch, rounding, series
from jaxgauss.distributions.series import Parts
from jaxgauss.distributions.state_space import StateSpace
from jaxgauss.engine import shards
from jaxgauss.engine.partition import are_plain
from jaxgauss.estimators import iteration, state_space_step
from jaxgauss.estimators.estimate import first_cause
from jaxgauss.estimators.narrowing import Source
from jaxgauss.estimators.options import covariance_parameters, tolerance
from jaxgauss.estimators.progress import advance, bar
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.estimators.state_space_step import FIELDS
from jaxgauss.status import Status


class _Plan(NamedTuple):
    learn: tuple[str, ...]
    max_iter: int
    tol: float | None
    progress: bool


def fit_state_space(
    z: Any,
    init: StateSpace,
    *,
    learn: str | Sequence[str] = ("transition_noise", "observation_noise"),
    max_iter: int = 10_000,
    tol: float | None = None,
    progress: bool = False,
) -> Fit[StateSpace]:
    """The maximum-likelihood model of each series in `z` (..., T, q), by EM from `init`.

    NaN is a missing entry. Each series stops by itself. Each noise keeps its structure, its mean
    and its directions without noise. The fit's `count` is that of the times with any entry.

    Args:
        learn: Any of "transition_noise", "observation_noise", "transition_matrix",
            "observation_matrix" and "initial". A part that varies over time cannot be learnt.
        tol: A series stops at a relative change this small. The default is near the rounding error,
            and 0 runs exactly `max_iter` steps.
        progress: Show the steps, and how many series are still running.
    """
    if not isinstance(init, StateSpace):
        raise TypeError(f"init must be a StateSpace, but is a {type(init).__name__}")
    names = (learn,) if isinstance(learn, str) else tuple(learn)
    if not names:
        raise ValueError(f"learn must name at least one of {', '.join(map(repr, FIELDS))}")
    for name in names:
        checks.option("each name in learn", name, list(FIELDS))
    parts, rows = init._read(z)
    for name in names:
        if name != "initial" and state_space_step.varies(getattr(parts, FIELDS[name])):
            raise ValueError(
                f"{name} varies over time, so it cannot be learnt; leave it out of learn"
            )
    progress = bool(progress) and are_plain(jax.tree.leaves((parts, rows)))
    learn = tuple(name for name in FIELDS if name in names)
    plan = _Plan(learn, checks.whole_number("max_iter", max_iter, 0), tolerance(tol), progress)
    with bar(progress):
        fit = _fit(parts, rows, plan=plan)
    return reported(replace(fit, model=init._of(fit.model)), Source(), _EXPLANATIONS)


_EXPLANATIONS = {
    Status.EMPTY: "fewer than two times have data, or an entry is never observed",
    Status.NON_FINITE: "the series holds infinity, or init holds NaN",
    Status.SINGULAR: "the series has no density under the model, which leaves an entry no noise",
    Status.COLLAPSED: "a noise shrank to the rounding of the data, as for a constant series",
}


def _free_parameters(parts: Parts, learn: tuple[str, ...]) -> int:
    def count(name: str, own: Any) -> int:
        if name.endswith("matrix"):
            return math.prod(own.shape[-2:])
        rank = own.structure.sources(own.dim) - own.dim
        return covariance_parameters(own.kind, own.dim, rank) + own.dim * (name == "initial")

    return sum(count(name, getattr(parts, FIELDS[name])) for name in learn)


@shards.program(lambda parts, z: (parts.depths(), z.ndim - 2))
def _fit(parts: Parts, z: Array, *, plan: _Plan) -> Fit:
    parts, (z,) = series.aligned(parts, z)
    shape = np.broadcast_shapes(z.shape[:-2], *parts.batch_shapes().values())
    parts, z = jax.tree.map(lambda a: batch.flatten(a, shape, a.ndim - len(shape)), (parts, z))
    seen = ~jnp.isnan(z)
    count, learn = seen.any(-1).sum(-1).astype(z.dtype), plan.learn
    observes = any(name.startswith("observation") for name in learn)
    empty = (count < 2) | (~seen.any(1).all(-1) & observes)
    invalid = jnp.isinf(z).any((1, 2)) | jnp.isnan(iteration.largest(parts))

    step = partial(state_space_step.step, learn)
    start, data = state_space_step.parameters(parts, learn), (parts, z, empty)
    outcome = iteration.iterate(
        step, start, data, plan.max_iter, plan.tol, advance if plan.progress else None
    )
    found = _differentiable(step, plan.max_iter, outcome.parameters, data)
    parts = state_space_step.replaced(parts, found)
    likelihood = series.log_likelihood(series.Pass.of(parts, z))
    coarseness = state_space_step.coarseness(*lax.stop_gradient((parts, z)))
    causes = {
        Status.EMPTY: empty,
        Status.NON_FINITE: invalid,
        Status.SINGULAR: outcome.broken & (outcome.iterations == 0),
        Status.COLLAPSED: outcome.broken | jnp.isnan(likelihood) | (coarseness > 0.25),
        Status.LOW_PRECISION: coarseness > rounding.LIMIT,
        Status.NOT_CONVERGED: ~outcome.converged,
    }
    failed = empty | invalid
    found = batch.where(failed, jax.tree.map(lambda a: jnp.full_like(a, jnp.nan), found), found)
    fit = Fit(
        model=state_space_step.replaced(parts, found),
        status=first_cause(causes),
        count=count,
        log_likelihood=jnp.where(failed, jnp.nan, likelihood),
        iterations=outcome.iterations,
        shrinkage=jnp.zeros_like(count),
        parameters=_free_parameters(parts, learn),
    )
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), fit)


def _differentiable(step: iteration.Step, max_iter: int, found: Any, data: Any) -> Any:
    """`iteration.implicit` needs parameters that are free of units."""

    def unit(a: Array) -> Array:
        peak = abs(lax.stop_gradient(a)).max(-1, keepdims=True) if a.ndim > 3 else abs(a)
        return lax.stop_gradient(jnp.where(peak > 0, peak, 1))

    def scaled_step(scaled: Any, data: Any, active: Array | None) -> tuple[Any, Array]:
        new, gauge = step(jax.tree.map(jnp.multiply, scaled, data[0]), data[1], active)
        return jax.tree.map(jnp.divide, new, data[0]), gauge

    units = jax.tree.map(unit, found)
    scaled = jax.tree.map(jnp.divide, found, units)
    scaled = iteration.implicit(scaled_step, max_iter, (), scaled, (units, data))
    return jax.tree.map(jnp.multiply, scaled, units)
