"""The log-probability of one box, by quasi-Monte Carlo points that double until they agree."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.probabilities import averages, integrand, interval, ordering, tilting
from jaxgauss.kernels.probabilities.averages import Estimate
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.kernels.probabilities.ordering import Order, Plan
from jaxgauss.kernels.probabilities.sobol import BLOCK
from jaxgauss.kernels.probabilities.tilting import Findings
from jaxgauss.linalg import rules

_UNSEEN = 0.4
"""All the points may miss a corner of the cube that holds about this much of one point's share."""
_SHORTFALL = 0.01
"""The share of its distance below the largest log-weight that counts as an estimate's error."""
_HARD = 4
"""If the first block misses the tolerance by this factor, the next plan gets a try."""
_TRIALS = (
    *((0.3, False), (0.1, False), (0.6, False)),
    *((0.0, False), (0.0, True), (0.3, True), (0.1, False), (0.6, False)),
)
"""The plans in turn: the share for `ordering.chosen`, and whether the stiffest rows lead."""
_PLAIN = 3
"""The plans after this many are tilted."""
_RARE, _VERY_RARE = math.log(1e-2), math.log(1e-6)
"""Below the first log-probability tilting is tried, and below the second nothing else counts."""
_TILTED_COST = 1.5
"""A tilted point takes longer, so its plan must have an error this many times smaller."""


class Tolerance(NamedTuple):
    absolute: float
    relative: float

    def at(self, log: Array) -> Array:
        """The relative error that meets both, as far as the log-probability can hold it."""
        log_absolute = math.log(self.absolute) if self.absolute else -math.inf
        log = jnp.where(log == -jnp.inf, 0, log)
        rounding = rules.rounding(log) * abs(log)
        return jnp.minimum(jnp.exp(log_absolute - log), self.relative + rounding)


class _Best(NamedTuple):
    order: Order
    plan: Plan
    estimate: Estimate
    cost: Array
    """Of the plan: the error of its first block, weighted by the time that a point takes."""


class _Search(NamedTuple):
    best: _Best
    blocks: Array
    """In its estimate."""
    trial: Array
    """The next one."""
    found: Findings
    """By the last tilting, in the order of the rows."""

    def error(self) -> Array:
        """Relative, or that of the logarithm."""
        log, error = self.best.estimate.log(), self.best.estimate.error()
        # If a few points have all the weight, they may have missed the mode by any amount.
        error = jnp.where(error > 1, jnp.fmax(error, _SHORTFALL * (self.found.bound - log)), error)
        error = jnp.maximum(error, _UNSEEN / (BLOCK * self.blocks.astype(log.dtype)))
        # No number of points would confirm that a box is empty.
        return jnp.where((log == -jnp.inf) & self.found.empty, 0, error)


def _select(mask: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(partial(jnp.where, mask), chosen, other)


def _search(rows: Array, box: Interval, tolerance: Tolerance, most: int) -> _Search:
    """Tries plans on one block each, and then doubles the points of the best."""
    shares, by_stiffness = zip(*_TRIALS, strict=True)
    nothing = averages.nothing(rows)

    def trying(search: _Search) -> Array:
        log, error = search.best.estimate.log(), search.best.estimate.error()
        trials = jnp.where(log < _RARE, len(_TRIALS), _PLAIN)
        hard = error > jnp.minimum(_HARD * tolerance.at(log), 1)
        return hard & (search.blocks == 1) & (search.trial < trials)

    def planned(search: _Search) -> tuple[Order, Plan]:
        stiffness = jnp.where(jnp.asarray(by_stiffness)[search.trial], search.found.stiffness, 0)
        return ordering.chosen(rows, box, jnp.asarray(shares, rows.dtype)[search.trial], stiffness)

    def advance(search: _Search) -> _Search:
        # One loop both tries plans and doubles the points, so the integrand compiles once.
        (best, count, trial, found), fresh = search, trying(search)
        order, plan = lax.cond(fresh, planned, lambda search: search.best[:2], search)
        tilts = fresh & (trial >= _PLAIN)
        plan, found = tilting.tilted(plan, order, tilts, found)
        first, near = _select(fresh, (0 * count, nothing), (count, best.estimate))
        new = averages.of_blocks(plan, first, count, near)
        # Without tilting, the weights underflow or miss the mode in a far tail.
        spoilt = fresh & ~tilts & (new.log() < _VERY_RARE)
        cost = jnp.where(tilts, _TILTED_COST * new.error(), new.error())
        tried = _select(~spoilt & (cost <= best.cost), _Best(order, plan, new, cost), best)
        doubled = best._replace(estimate=best.estimate.joined(new))
        trial = jnp.where(spoilt, _PLAIN, trial + 1)
        best, count = _select(fresh, (tried, count), (doubled, 2 * count))
        return _Search(best, count, trial, found)

    def unsettled(search: _Search) -> Array:
        short = search.error() > tolerance.at(search.best.estimate.log())
        return trying(search) | (short & (search.blocks < most))

    types = jax.eval_shape(ordering.chosen, rows, box, rows[0, 0], box.low)
    order, plan = jax.tree.map(jnp.zeros_like, types)
    best = _Best(order, plan, nothing, jnp.asarray(jnp.inf, rows.dtype))
    # Only tilted plans keep the digits of a narrow interval.
    trial = jnp.where(box.width.min() < integrand.NARROW, _PLAIN, jnp.int32(0))
    start = _Search(best, jnp.int32(1), trial, Findings(plan.own, jnp.bool(False), plan.own[0]))
    return lax.while_loop(unsettled, advance, start)


def note_count(size: int) -> int:
    return 3 + 5 * size


def _notes(search: _Search) -> Array:
    """The estimate, its error and its blocks, and then the choices behind its plan."""
    order, plan, estimate, _ = search.best
    parts = jnp.minimum(estimate.log(), 0), search.error(), search.blocks, *order, *plan[3:]
    return jnp.hstack([a.astype(plan.own.dtype) for a in parts])


def log_probability(
    rows: Array, box: Interval, notes: Array | None, *, tolerance: Tolerance, max_points: int
) -> tuple[Array, Array, Array]:
    """The estimate, its relative error, and the notes, which spare a later call the search.

    `rows` (p, p) is a square root of a correlation matrix, and the limits (p,) are standardised.
    """
    most = 1 << ((max_points // BLOCK).bit_length() - 1)
    # An interval is cheaper to draw from if its open end is the lower one.
    mirrored = box.high >= interval.reach(rows)
    rows, box = jnp.where(mirrored[:, None], -rows, rows), box.mirrored(mirrored)
    if notes is None:
        notes = _notes(_search(rows, box, tolerance, most))
        return notes[0], notes[1], notes
    (log, error, count), choices = notes[:3], notes[3:].reshape(5, -1)
    places, leaders, live, role = choices[:4].astype(jnp.int32)
    plan = ordering.replayed(rows, box, Order(places, leaders, live > 0))
    plan = plan._replace(role=role, tilt=choices[4])
    return averages.with_slopes(log, plan, count.astype(jnp.int32), most), error, notes
