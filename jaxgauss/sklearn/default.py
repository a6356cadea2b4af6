"""What `reg_covar=None` does: scikit-learn's fit, unless one that is free of units is as good.

Neither will do alone. scikit-learn's 1e-6 swamps a column in small units, and its start sees only
the widest columns. But where a component has no variance of its own, any other amount scores either
the training rows or new ones far worse, and another start may end at a worse optimum.
"""

from collections.abc import Callable

import numpy as np

from jaxgauss.sklearn.held_out import leave_one_out
from jaxgauss.sklearn.run import Run
from jaxgauss.sklearn.table import Table

REG_COVAR = 1e-6
"""scikit-learn's default."""
_SHARE = 1e-4
"""Of a variance that `REG_COVAR` would swamp: what is added in its place."""
_FAR = 300
"""In spreads: how far out k-means takes an outlier to lie, so that it still sees the rest."""
_TRAINING_SLACK, _HELD_OUT_SLACK = 0.005, 0.03
"""In log-density per row: what two runs that stop near one optimum may differ by."""


def one_fit_may_do(table: Table) -> bool:
    """Whether a second fit would take long, and standardising would hardly change its start."""
    return len(table.x) > len(table.sample) and table.deviation.max() < 4 * table.deviation.min()


def blinds_k_means(table: Table) -> bool:
    """Whether outliers round the clusters away in scikit-learn's k-means, which expands squares."""
    return bool((table.deviation * np.finfo(table.x.dtype).eps ** 0.5 > table.spread / 100).any())


def is_swamped(run: Run) -> bool:
    """Whether what was added is more than a trace of some component's variance."""
    roots = run.model.roots
    pivots = roots.diagonal(0, 1, 2) if roots.ndim == 3 else roots
    return bool((run.added > _SHARE * pivots**2).any())


def unit_free(table: Table, added: np.ndarray | None, fit: Callable[..., Run]) -> Run | None:
    """The fit on standardised columns that adds the least, or None if it has nothing to offer.

    `added` is that of the last fit, after a warm start. `fit(points, added, give_up)` starts from
    the clusters of `points`.
    """
    x, varies = table.x, table.deviation > 0
    added = np.where(varies, 0, REG_COVAR) if added is None else added
    median, deviation = (a.astype(x.dtype) for a in (table.median, table.deviation))
    run = fit((x - median) / np.where(varies, deviation, 1), added, True)
    # Rounding to a column's spacing has this variance. A narrower component sits on one value.
    finest, variances = table.spacing**2 / 12, run.model.variances()
    if not run.collapsed and (variances >= finest)[:, varies].all():
        return run
    # Tight clusters may lie far apart, so the variance within the components is what counts.
    within = np.minimum(run.model.weights @ variances, table.spread**2)
    swamped = (within < 100 * REG_COVAR) & (finest < REG_COVAR)
    if not (swamped.any() or blinds_k_means(table)):
        return None
    points = (x - table.median) / table.spread
    usual = np.ma.masked_outside(points, -_FAR, _FAR).std(0).filled(0)
    added = np.where(swamped, np.maximum(_SHARE * within, finest), REG_COVAR)
    return fit(points.clip(-_FAR, _FAR) / np.where(usual > 0, usual, 1), added, False)


def is_as_good(table: Table, run: Run, other: Run) -> bool:
    """Whether `run` matches `other` on the training rows and, beyond doubt, on new ones."""
    if not run.bound >= other.bound - _TRAINING_SLACK:
        return False
    (ours, alone), (theirs, also_alone) = (leave_one_out(table, r.model) for r in (run, other))
    # An outlier with a component to itself in both fits says nothing about either.
    gains, weights = np.where(alone & also_alone, 0, ours - theirs), table.weights[table.sample]
    shares = weights / weights.sum()
    gain = shares @ gains
    # Differences of log-densities have heavy tails, hence as many as five standard errors.
    return bool(gain - 5 * np.hypot.reduce(shares * (gains - gain)) > -_HELD_OUT_SLACK)
