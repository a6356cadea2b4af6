"""EM a step at a time, under scikit-learn's rule for stopping."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss.estimators.mixture_step import Form, Parameters, Rows, expect, floor, maximise
from jaxgauss.kernels.densities.density import HALF_LOG_TWO_PI
from jaxgauss.sklearn import layout
from jaxgauss.sklearn.layout import Model
from jaxgauss.sklearn.table import Table


class Run(NamedTuple):
    """EM from one start."""

    model: Model
    added: np.ndarray
    """What each step added to the variances, (p,)."""
    bounds: list[float]
    """The mean log-likelihood before each step."""
    converged: bool
    collapsed: bool

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -np.inf


class Rule(NamedTuple):
    """When to stop, and whom to tell of each step's number and gain."""

    max_iter: int
    tol: float
    last_bound: float
    report: Callable[[int, float], None]


@partial(jax.jit, static_argnums=0)
def _advance(form: Form, now: Parameters, rows: Rows) -> tuple[Parameters, Array]:
    """The next parameters, the likelihood of `now`, and whether the step failed or collapsed."""
    sums = expect(form, now, rows, None)
    following, gain = maximise(form, now, sums)
    facts = sums.log_likelihood[0], jnp.isnan(gain[0]), following.at_floor().any()
    return following, jnp.stack([fact.astype(gain.dtype) for fact in facts])


def _frame(table: Table, added: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale that standardise the rows.

    EM's floor on a standard deviation is a share of the scale, so that must not grow with an
    outlier, nor hide what is `added`. Both are round in binary, so that a sentinel stays exact.
    """
    most = np.where(added > 0, np.sqrt(added) / (1024 * floor(table.on_device[0])), np.inf)
    scale = np.exp2(np.round(np.log2(np.minimum(table.spread, most))))
    centre = np.where(table.deviation > 0, np.round(table.median / scale) * scale, table.median)
    return centre, scale


def climb(table: Table, start: Model, added: np.ndarray, rule: Rule, *, give_up: bool) -> Run:
    """With `give_up`, the run ends as soon as a component collapses."""
    form, (centre, scale) = Form(layout.STRUCTURES[table.kind], holes=False), _frame(table, added)
    frame, noise = jax.device_put((np.array([[centre, 1 / scale]]), (added / scale**2)[None]))
    rows = Rows(*table.on_device, frame, noise)
    unit = scale[:, None] if table.kind in layout.DENSE else scale
    roots = start.roots / unit
    pivots = np.einsum("kii->ki", roots) if table.kind in layout.DENSE else roots
    np.maximum(pivots, floor(rows.x), out=pivots)
    standard = start.weights, (start.means - centre) / scale, roots
    now = Parameters(*jax.device_put([part[None] for part in standard]))
    constant = (HALF_LOG_TWO_PI + np.log(scale)).sum()
    last, bounds, converged, collapsed, failed = rule.last_bound, [], False, False, False
    while len(bounds) < rule.max_iter and not (converged or failed or (give_up and collapsed)):
        following, facts = _advance(form, now, rows)
        likelihood, failed, at_floor = np.asarray(facts)
        bounds.append(float(likelihood / table.weights.sum() - constant))
        gain, last = bounds[-1] - last, bounds[-1]
        rule.report(len(bounds), gain)
        now = now if failed else following
        converged, collapsed = abs(gain) < rule.tol, bool(failed or at_floor)
    weights, means, roots = (np.asarray(leaf)[0] for leaf in now)
    model = Model(weights.copy(), centre + scale * means, roots * unit)
    return Run(model, added, bounds, converged, collapsed)
