"""One Gaussian for each group of rows in a long table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances import check_dense
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import shards
from jaxgauss.estimators import inputs, shrinkage, summary
from jaxgauss.estimators.estimate import estimate, with_underflow_flagged
from jaxgauss.estimators.inputs import Data
from jaxgauss.estimators.membership import BATCHED, Labelled
from jaxgauss.estimators.missing import fit_incomplete
from jaxgauss.estimators.narrowing import Source, rounded
from jaxgauss.estimators.options import Options, checked
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.kernels.moments import groups

_FACTORIZE = "pandas.factorize(keys) turns any keys into labels 0, 1, 2, ..."
_SPARSE = 2**20
_MOST_GROUPS, _MOST_NUMBERS = 2**25, 2**29
"""Limits on the groups and on the entries of their covariances, if groups outnumber rows."""


def fit_groups(
    x: Any,
    labels: Any,
    num_groups: int | None = None,
    *,
    weights: Any = None,
    covariance: str = "full",
    ddof: Any = 0,
    mean: Any = None,
    shrinkage: Any = None,
    missing: str = "flag",
    rank: int | None = None,
    max_iter: int = 10_000,
    tol: float | None = None,
    axis_name: Any = None,
) -> Fit[Gaussian]:
    """Fit a Gaussian to the rows of `x` (n, p) that have each label. O(n p²).

    `labels` (n,) are integers in any order, and a negative or masked one leaves its row out.
    `num_groups` defaults to the largest label plus one, and must be given under a transformation.
    `weights` (n,) and the other options are those of `fit`. Memory is O(n p + groups · p²).
    """
    x, weights, dtype, columns = table = inputs.table(x, weights, mean)
    if x.ndim != 2 or (weights is not None and weights.ndim != 1):
        raise ValueError(
            f"x must be one table (n, p) with weights (n,), but has shape {x.shape};"
            " use jax.vmap for a batch of tables"
        )
    labels, count = _labels(labels, len(x), num_groups)
    settings = checked(
        (count, x.shape[1]),
        dtype,
        columns,
        covariance=covariance,
        ddof=ddof,
        mean=mean,
        shrinkage=shrinkage,
        rank=rank,
        max_iter=max_iter,
        tol=tol,
        missing=missing,
    )
    if settings.mean is not None and settings.mean[0].ndim > 2:
        raise ValueError(f"mean must have shape (p,) or (groups, p), not {settings.mean[0].shape}")
    if settings.correlated:
        check_dense(x.shape[1])
    axes = checks.axis_names(axis_name)
    _check_count(count, len(x) * shards.total(1, axes), x.shape[1] ** (1 + settings.correlated))
    members = Labelled(labels, count) if count else BATCHED
    data, source = rounded(table, settings.missing, axes, members)
    source = source if count else Source(columns)
    return reported(_fit_groups(data, labels, settings, count=count, axis_name=axes), source)


def _check_count(count: int, rows: int, numbers: int) -> None:
    """Each group takes `numbers` numbers, even if it is empty."""
    if count > (most := max(rows, min(_MOST_GROUPS, _MOST_NUMBERS // numbers))):
        raise ValueError(
            f"num_groups is {count:,}, above the limit of {most:,} for {rows:,} rows of this width,"
            f" and most groups would be empty; {_FACTORIZE}"
        )


def _labels(labels: Any, rows: int, count: int | None) -> tuple[Any, int]:
    try:
        labels = checks.as_array("labels", labels, fill=np.int8(-1))
    except TypeError as error:
        raise TypeError(f"{error}; {_FACTORIZE}") from None
    if labels.size and labels.dtype.kind not in "iub":
        raise TypeError(f"labels must be integers, but their type is {labels.dtype}; {_FACTORIZE}")
    if labels.shape != (rows,):
        raise ValueError(f"labels must have shape ({rows},), one for each row, not {labels.shape}")
    count = None if count is None else checks.whole_number("num_groups", count, 0)
    if checks.is_traced(labels):
        if count is None:
            raise TypeError("num_groups sets the result's shape, so give it when labels are traced")
        return (labels.clip(-1, count) if labels.dtype == np.int64 else labels).astype(
            np.int32
        ), count
    with jax.ensure_compile_time_eval():
        top = int(labels.max()) if rows else -1
    if count is None and top >= max(_SPARSE, 10 * rows):
        raise ValueError(
            f"the largest label, {top:,}, is far above the {rows:,} rows; {_FACTORIZE}"
        )
    count = max(top + 1, 0) if count is None else count
    if top >= count or count >= 2**31:
        raise ValueError(
            f"labels must be below num_groups, {count:,}, and that below 2**31, but the largest is"
            f" {top:,}; {_FACTORIZE}"
        )
    if labels.dtype == np.int64:
        labels = labels.clip(-1)
    return labels.astype(np.int32), count


def _fourth_terms(shared: tuple[Array, Array, Array], x: Array) -> Array:
    mean, error, level = shared
    return ((((x - mean) - error) ** 2).sum(-1) / level)[:, None] ** 2


@shards.program(lambda data, *_: (data.leading()._replace(origin=0), shards.WithRows(0), 0))
def _fit_groups(
    data: Data, labels: Array, options: Options, *, count: int, axes: shards.Axes
) -> Fit:
    x, weights = data.x, inputs.row_weights(data, options.missing)
    if not len(x) or not count:
        shape = (count, 0, x.shape[1])
        empty = summary.of_rows(jnp.zeros(shape, x.dtype), None, None, full=options.correlated)
        return estimate(empty, options, fourth=empty.count)
    members = groups.Groups.of(labels, weights, count, axes)
    origin = None if data.origin is None else jnp.broadcast_to(data.origin, (count, x.shape[1]))
    if options.missing == "em":
        return fit_incomplete(members, x, origin, options)
    weight, sums = groups.scatter(members, x, full=options.correlated)
    moments = summary.of_scatter(weight, summary.typical_weight(members, weight), sums, origin)
    if options.mean is not None:
        moments = summary.about(moments, *options.mean)
    if options.rule != "ledoit_wolf":
        return with_underflow_flagged(estimate(moments, options))
    mean = moments.mean if origin is None else moments.mean - origin
    shared = mean, moments.mean_error, shrinkage.mean_variance(moments.root, moments.count)
    fourth = members.sum(_fourth_terms, shared, x)[:, 0]
    return with_underflow_flagged(estimate(moments, options, fourth=fourth))
