"""The maximum-likelihood Gaussian of each dataset in a batch."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.distributions.batch import flatten
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import shards
from jaxgauss.engine.shards import Axes
from jaxgauss.estimators import inputs, shrinkage, summary
from jaxgauss.estimators.estimate import estimate
from jaxgauss.estimators.inputs import Data
from jaxgauss.estimators.missing import fit_incomplete
from jaxgauss.estimators.narrowing import rounded
from jaxgauss.estimators.options import Options, checked
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.estimators.summary import Summary
from jaxgauss.kernels.moments.groups import Groups
from jaxgauss.kernels.moments.rows import weighted
from jaxgauss.linalg.rules import safe_root


def fit(
    x: Any,
    *,
    covariance: str = "full",
    ddof: Any = 0,
    mean: Any = None,
    weights: Any = None,
    shrinkage: Any = None,
    missing: str = "flag",
    rank: int | None = None,
    max_iter: int = 10_000,
    tol: float | None = None,
    axis_name: Any = None,
) -> Fit[Gaussian]:
    """Fit a Gaussian to each dataset in `x` (..., n, p) (1-18, 1-19). O(n p²), or O(n p).

    A dataset that cannot be fitted well has a `status` that says why, and harms no other. A direct
    call also gives one warning for all of them.

    Args:
        x: Shape (n,) is one dataset with p = 1.
        covariance: "full", "diagonal", "isotropic", or "low_rank" for factor analysis.
        ddof: The scatter is divided by the total weight less this many rows' weight.
        mean: A known mean (..., p), which is then not estimated.
        weights: How often each row counts, (..., n). Zero removes a row, whatever it holds.
        shrinkage: Towards a multiple of the identity: a share from 0 to 1, "ledoit_wolf" or "oas".
        missing: What NaN means. "flag" fails the dataset, "drop" removes the row, and "em" gives
            the maximum-likelihood estimate from every observed entry.
        rank: The number of factors, for "low_rank".
        max_iter: The most steps of "em" and "low_rank".
        tol: They stop at a relative change this small. The default is near the rounding error.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the rows are split.
    """
    table = inputs.table(x, weights, mean)
    options = checked(
        table.shape,
        table.dtype,
        table.columns,
        covariance=covariance,
        ddof=ddof,
        mean=mean,
        shrinkage=shrinkage,
        missing=missing,
        rank=rank,
        max_iter=max_iter,
        tol=tol,
    )
    axes = checks.axis_names(axis_name)
    data, source = rounded(table, missing, axes)
    return reported(_fit(data, options, axis_name=axes), source)


def _fit_shard(data: Data, options: Options, *, axes: Axes) -> Fit:
    count, size = data.x.shape[-2:]
    # With fewer rows than columns, the centred rows are a smaller root than any triangle.
    shrunk = options.covariance == "full" and (options.rule or options.shrinkage is not None)
    wide = bool(shrunk or options.covariance == "low_rank") and 0 < shards.total(count, axes) < size
    if wide and axes:
        return _fit_shard(data.gathered(axes), options, axes=())
    weights = inputs.row_weights(data, options.missing)
    if options.missing == "em" and weights is not None and weights.size:
        return _as_groups(data._replace(weights=weights), options, axes)
    full = options.correlated and not wide
    moments = summary.of_rows(data.x, weights, data.origin, full=full, axes=axes)
    if options.mean is not None:
        moments = summary.about(moments, *options.mean)
    if not wide and options.rule != "ledoit_wolf":
        return estimate(moments, options)
    weights = jnp.ones(count, data.x.dtype) if weights is None else weights
    weights = jnp.broadcast_to(weights, (*moments.count.shape, count))[..., None]
    centred = jnp.where(weights == 0, 0, _centred(data, moments))
    # Stored once, where XLA would make a copy in another layout for each of its readers.
    root = (
        lax.optimization_barrier(weighted(centred, safe_root(weights)).mT) if wide else moments.root
    )
    level = shrinkage.mean_variance(root, moments.count)[..., None]
    fourth = (weights[..., 0] * ((centred**2).sum(-1) / level) ** 2).sum(-1)
    return estimate(moments, options, fourth=shards.total(fourth, axes), root=root)


_fit = shards.program(lambda data, options: (data.leading(), options.leading()))(_fit_shard)


def _centred(data: Data, moments: Summary) -> Array:
    mean = moments.mean
    mean = mean if data.origin is None else mean - jnp.broadcast_to(data.origin, mean.shape)
    x = jnp.broadcast_to(data.x, (*moments.count.shape, *data.x.shape[-2:]))
    return (x - mean[..., None, :]) - moments.mean_error[..., None, :]


def _as_groups(data: Data, options: Options, axes: Axes) -> Fit:
    """A batch is a long table whose groups all have the same length."""
    assert data.weights is not None
    count, size = data.x.shape[-2:]
    known = () if options.mean is None else options.mean[0].shape[:-1]
    batch = np.broadcast_shapes(data.weights.shape[:-1], known)
    inputs.check_rows(math.prod(batch) * count, 'a batch under missing="em"', "fit it in parts")
    labels = jnp.arange(math.prod(batch) * count) // count
    groups = Groups.of(labels, flatten(data.weights, batch, 1).ravel(), math.prod(batch), axes)
    mean = jax.tree.map(lambda a: jnp.broadcast_to(a, (*batch, size)), options.mean)
    x, options = flatten(data.x, batch, 2), replace(options, mean=flatten(mean, batch, 1))
    result = fit_incomplete(groups, x.reshape(-1, size), flatten(data.origin, batch, 1), options)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), result)
