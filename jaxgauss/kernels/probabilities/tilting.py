"""Botev's minimax tilting: the means to draw a plan's z from, so that its weights vary little.

Row t of the plan limits y = A z, and is left a spread d by the earlier z. Let its normal be centred
at c, and let its limits move its mean from there by d² a. The tilt that minimises the largest
weight has c + d² a = A Aᵀ a, and draws each z about its part of Aᵀ a, less what its own group
supplies. That equation makes a convex function of a stationary, so Newton's method with a line
search solves it. Any tilt gives an unbiased estimate, so an inexact one only costs points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxgauss.kernels.probabilities import interval
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.kernels.probabilities.ordering import FOLLOWER, TILTED, Order, Plan
from jaxgauss.linalg import matmul, rules

_LEAST_SPREAD = 0.01
"""A dependent row has no spread of its own, and would make the equation singular."""
_SHRINK = 0.3
"""The equation is easy with spreads of 1 and limits within 1 of zero. From there the spreads shrink
and the limits grow by this factor, each time that it is solved."""
_CLOSE = 0.01
"""The residual that is small enough, in units of each row's spread."""
_BALANCED = 1e-3
"""Pushes that cancel to this share of their sizes may come from contradictory limits."""
_NEWTON_STEPS, _SOLVER_STEPS, _HALVINGS = 200, 100, 16


class Findings(NamedTuple):
    stiffness: Array
    """For each row, one over the distance within which the box keeps it near a limit."""
    empty: Array
    """Whether the box misses the support of a singular Gaussian."""
    bound: Array
    """Roughly the largest log-weight, which is above the log-probability."""


class _Equation(NamedTuple):
    """With the rows of A scaled to length 1. The a are called pushes."""

    rows: Array
    limits: Interval
    deviation: Array

    def pushes(self, centre: Array) -> Array:
        return interval.mean(self.limits.minus(centre).over(self.deviation)) / self.deviation

    def image(self, pushes: Array) -> Array:
        return matmul(self.rows, matmul(pushes, self.rows))

    def objective(self, centre: Array) -> Array:
        """The logarithm of the largest weight, once the equation holds."""
        standard = self.limits.minus(centre).over(self.deviation)
        mean, nearest = interval.mean(standard), standard.nearest()
        # The squares in the mean and in the log-probability nearly cancel, so they are paired.
        own = jnp.log(interval.scaled_mass(standard)) - 0.5 * (mean - nearest) ** 2
        own -= mean / self.deviation * jnp.clip(centre, self.limits.low, self.limits.high)
        return own.sum() + 0.5 * (matmul(mean / self.deviation, self.rows) ** 2).sum()

    def is_contradictory(self, pushes: Array, share: float) -> Array:
        """Whether the pushes cancel to that `share`, while their limits do not (Farkas' lemma)."""
        length = jnp.linalg.norm(matmul(pushes, self.rows))
        support = (pushes * jnp.where(pushes > 0, self.limits.low, self.limits.high)).sum()
        # If there is a solution, it has a slack of about 1 / |a| at each limit that binds.
        return (length < share * abs(pushes).sum()) & (support > length**2 - 0.5)

    def newton(self, centre: Array) -> tuple[Array, Array]:
        """The next centre, and whether to stop."""
        deviation, rounding = self.deviation, rules.rounding(centre)
        pushes, slopes = jax.jvp(self.pushes, (centre,), (jnp.ones_like(centre),))
        residual = self.image(pushes) - deviation**2 * pushes - centre
        # The limits take this share of the variance. In these terms the system is symmetric.
        taken = jnp.clip(-slopes * deviation**2, 0, 1)
        root = lax.sqrt(taken) / deviation
        left = 1 - taken + 16 * rounding * root**2
        scaled, _ = cg(
            lambda q: left * q + root * self.image(root * q),
            root * residual,
            M=lambda q: q / (left + root**2),
            tol=1e-4,
            maxiter=min(2 * len(centre), _SOLVER_STEPS),
        )
        free = (residual - self.image(root * scaled)) / jnp.maximum(left, 0.5)
        step = jnp.where(taken > 0.5, scaled / rules.nonzero(root), free)

        lengths = jnp.append(0.5 ** jnp.arange(_HALVINGS, dtype=centre.dtype), 0)
        trials = centre[None] + lengths[:, None] * jnp.nan_to_num(step, posinf=0, neginf=0)[None]
        # The step takes no account of a limit that does not bind yet, so it stops just beyond one.
        held = jnp.clip(
            trials, (self.limits.low - deviation)[None], (self.limits.high + deviation)[None]
        )
        trials = jnp.where((taken < 0.5)[None], held, trials)
        values = jnp.nan_to_num(jax.vmap(self.objective)(trials), nan=jnp.inf, posinf=jnp.inf)
        good = values <= values.min() + rounding * (1 + abs(values.min()))
        noise = jnp.where(good[-1], rounding * (abs(pushes) + abs(slopes * centre)).sum(), 0)
        done = (abs(residual) <= _CLOSE * deviation + noise).all() | ~good[:-1].any()
        return trials[good.argmax()], done | self.is_contradictory(pushes, 4 * rounding)


def _tilt(plan: Plan, order: Order, wanted: Array) -> tuple[Array, Findings]:
    size, leads = len(plan.own), plan.role != FOLLOWER
    index, others = jnp.arange(size), plan.earlier + jnp.diag(plan.own)
    leader = lax.cummin(jnp.where(leads, index, size), reverse=True)
    rows = others + (index[None] == leader[:, None]).astype(others.dtype)
    length = jnp.linalg.norm(rows, axis=1)
    rows, limits = rows / length[:, None], plan.limits.over(length)
    distance = abs(limits.nearest()).max(initial=1)
    # A push is a distance from a limit over d², which magnifies the rounding of a far limit.
    least = jnp.clip(lax.sqrt(16 * rules.rounding(rows) * distance), _LEAST_SPREAD, 1)
    least = jnp.maximum(jnp.where(leads, 1, abs(plan.own)) / length, least)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        centre, deviation, unit, _, count = state
        equation = _Equation(rows, limits.over(unit), deviation)
        centre, done = equation.newton(centre)
        shrink = jnp.where(done, _SHRINK, jnp.ones_like(unit))
        smaller, finer = jnp.maximum(shrink * deviation, least), jnp.maximum(shrink * unit, 1)
        centre += (deviation**2 - smaller**2) * equation.pushes(centre)
        done &= (deviation == smaller).all() & (unit == finer)
        return centre * (unit / finer), smaller, finer, done, count + 1

    centre, deviation, unit, *_ = lax.while_loop(
        lambda state: wanted & ~state[3] & (state[4] < _NEWTON_STEPS),
        advance,
        (jnp.zeros_like(least), jnp.ones_like(least), distance, jnp.bool(False), jnp.int32(0)),
    )
    centre *= unit
    equation = _Equation(rows, limits, deviation)
    pushes = equation.pushes(centre)
    mean = centre + deviation**2 * pushes
    slack = jnp.maximum(jnp.minimum(mean - limits.low, limits.high - mean), deviation)
    stiffness = jnp.maximum(abs(pushes), 1 / jnp.minimum(slack, limits.width))
    stiffness = stiffness[jnp.argsort(order.rows[order.steps()])]
    found = Findings(
        stiffness, equation.is_contradictory(pushes, _BALANCED), equation.objective(centre)
    )
    return matmul(pushes / length, others), found


def tilted(plan: Plan, order: Order, wanted: Array, earlier: Findings) -> tuple[Plan, Findings]:
    """The tilted plan and what was found on the way, or the arguments if that is not `wanted`."""
    # Under vmap both branches run, so the loop must know too.
    tilt, found = lax.cond(wanted, _tilt, lambda *_: (plan.tilt, earlier), plan, order, wanted)
    role = jnp.where(wanted & (plan.role != FOLLOWER), TILTED, plan.role)
    return plan._replace(role=role, tilt=tilt), found
