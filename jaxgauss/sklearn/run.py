"""`fit_mixture` a step at a time, under scikit-learn's rule for stopping."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgauss.distributions.mixture import Mixture
from jaxgauss.estimators.mixture import fit_mixture
from jaxgauss.sklearn import layout
from jaxgauss.status import Status


class Table(NamedTuple):
    """The rows that have weight, less `centre`, which keeps float32 means exact between steps."""

    x: np.ndarray
    weights: np.ndarray
    centre: np.ndarray
    variance: np.ndarray
    """The columns' own, pooled for spherical components. A constant column counts as 1."""
    on_device: tuple[Array, Array]

    @classmethod
    def from_rows(cls, kind: str, x: np.ndarray, weights: np.ndarray) -> "Table":
        x, weights = x[weights > 0], weights[weights > 0] / weights.max()
        # Measuring from a row makes a constant column exactly zero.
        centre = (x[0] + weights @ (x - x[0]) / weights.sum()).astype(x.dtype)
        x -= centre
        variance = weights @ np.square(x, dtype=np.float64) / weights.sum()
        limits = np.finfo(x.dtype)
        if ((variance > limits.max) | ((variance > 0) & (variance < limits.tiny))).any():
            raise ValueError(f"a column's variance is outside the range of {x.dtype}; rescale X")
        variance = np.full_like(variance, variance.mean()) if kind == "spherical" else variance
        on_device = jax.device_put((layout.padded(x), layout.padded(weights.astype(x.dtype))))
        return cls(x, weights, centre, np.where(variance > 0, variance, 1), on_device)


class Run(NamedTuple):
    """EM from one start."""

    model: Mixture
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
def _advance(
    covariance: str, x: Array, weights: Array, added: Array, model: Mixture
) -> tuple[Mixture, Array, Array]:
    """The next model, its mean log-likelihood and its status."""
    options: dict[str, Any] = {"weights": weights, "init": model, "added_variance": added}
    count = len(model.weights)
    fit = fit_mixture(jax.random.key(0), x, count, covariance=covariance, max_iter=1, **options)
    return fit.model, fit.log_likelihood / fit.count, fit.status


def climb(
    kind: str, table: Table, model: Mixture, added: np.ndarray, rule: Rule, *, give_up: bool
) -> Run:
    """With `give_up`, the run ends as soon as a component collapses."""
    scores = np.asarray(model.log_prob(table.on_device[0]))[: len(table.x)]
    bound, last, bounds = np.average(scores, weights=table.weights), rule.last_bound, []
    added, converged, collapsed = added.astype(table.x.dtype), False, False
    while len(bounds) < rule.max_iter and not converged and not (give_up and collapsed):
        bounds.append(float(bound))
        gain, last = bounds[-1] - last, bounds[-1]
        rule.report(len(bounds), gain)
        model, bound, status = _advance(layout.STRUCTURES[kind], *table.on_device, added, model)
        converged, collapsed = abs(gain) < rule.tol, int(status) == Status.COLLAPSED
    return Run(model, bounds, converged, collapsed)
