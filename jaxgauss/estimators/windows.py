"""A Gaussian for each moving window of a series, or after each row under decaying weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import narrowing
from jaxgauss.distributions import batch
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import shards
from jaxgauss.estimators import inputs, summary
from jaxgauss.estimators.estimate import estimate
from jaxgauss.estimators.inputs import Data
from jaxgauss.estimators.moments import check_one_pass
from jaxgauss.estimators.narrowing import Source, rounded
from jaxgauss.estimators.options import Options, checked, number
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.estimators.summary import Summary
from jaxgauss.kernels.moments import windows
from jaxgauss.kernels.moments.running import Row, Running
from jaxgauss.linalg import rules
from jaxgauss.status import Status

_EXPLANATIONS = {
    Status.NON_FINITE: 'the data hold NaN or infinity; missing="drop" leaves out the rows with NaN'
}


def fit_rolling(
    x: Any,
    window: int,
    *,
    step: int = 1,
    covariance: str = "full",
    ddof: Any = 0,
    mean: Any = None,
    weights: Any = None,
    shrinkage: Any = None,
    missing: str = "flag",
) -> Fit[Gaussian]:
    """`fit` of every `step`-th run of `window` consecutive rows of `x` (..., n, p).

    The batch gains a last axis, of (n - window) // step + 1 windows, and window i starts at row
    i · step. Rows outside a window have no effect on it at all. It costs O(p²) a row and O(p³) a
    window, whatever their length. The options are those of `fit` that read each row once.
    """
    window, step = checks.whole_number("window", window, 1), checks.whole_number("step", step, 1)
    data, error, options, source = _read(x, covariance, ddof, mean, weights, shrinkage, missing)
    if window > (shape := data.x.shape)[-2]:
        raise ValueError(
            f"window is {window:,}, but x has only {shape[-2]:,} rows; its shape {shape} must be"
            " (..., n, p): the series, then time, then the columns"
        )
    return reported(_rolling(data, error, options, window=window, step=step), source, _EXPLANATIONS)


def fit_decaying(
    x: Any,
    halflife: Any,
    *,
    covariance: str = "full",
    ddof: Any = 0,
    mean: Any = None,
    weights: Any = None,
    shrinkage: Any = None,
    missing: str = "flag",
) -> Fit[Gaussian]:
    """After each row of `x` (..., n, p), `fit` of the rows so far, whose weights halve with age.

    A row that is k steps old counts 2^(-k / halflife) times, as in pandas' `ewm(halflife=...)`,
    whose `cov` is `ddof=1`. The batch gains a last axis of length n. It costs O(p²) a row.

    The first fits have too few rows, as their `status` says, but they raise no warning. A NaN never
    decays, so leave it out with `missing="drop"`. The options are as for `fit_rolling`.
    """
    data, error, options, source = _read(x, covariance, ddof, mean, weights, shrinkage, missing)
    life = number("halflife", halflife, data.x.dtype)
    if not checks.is_traced(life) and life == 0:
        raise ValueError(f"halflife must be above 0, but is {halflife}")
    fit, expected = _decaying(data, error, options, life)
    return reported(fit, source, _EXPLANATIONS, expected)


def _read(
    x: Any, covariance: str, ddof: Any, mean: Any, weights: Any, shrinkage: Any, missing: str
) -> tuple[Data, Any, Options, Source]:
    """A series may wander far from any origin, so each row keeps what rounding took from it."""
    checks.option("covariance", covariance, ["full", "diagonal", "isotropic"])
    check_one_pass(missing, shrinkage)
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
        rank=None,
        max_iter=0,
        tol=None,
    )
    data, source = rounded(table._replace(x=checks.cast(table.x, table.dtype, "x")), missing, ())
    error = (
        narrowing.lost(table.x, table.dtype) if narrowing.is_wider(table.x, table.dtype) else None
    )
    exponent = None if source.exponent is None else source.exponent[..., None]
    return data, error, options, source._replace(exponent=exponent)


def _leading(data: Data, error: Any, options: Options, *numbers: Array) -> Any:
    """The rows of a series stay together."""
    depth = data.x.ndim - 2
    own: Any = depth, inputs.depth(data.weights), 0
    return Data(*own), depth, options.leading(), *(0 for _ in numbers)


def _rows(data: Data, error: Any, options: Options) -> Row:
    weights = inputs.row_weights(data, options.missing)
    arrays = data.x, error, None if weights is None else weights[..., None]
    depth = max(a.ndim for a in jax.tree.leaves(arrays))
    return jax.tree.map(lambda a: batch.deepen(a, depth - a.ndim)[..., None, :], Row(*arrays))


def _fit(found: Running, options: Options) -> Fit:
    count, squares = found.weights[..., 0, 0], found.weights[..., 0, 1]
    root = found.root if options.correlated else found.root[..., 0, :]
    mean, error = jnp.unstack(found.mean, axis=-2)
    typical, zero = squares / rules.nonzero(count), jnp.zeros_like(count)
    sums = Summary(count, zero, mean, error, root, jnp.zeros_like(root), typical)
    if options.mean is not None:
        sums = summary.about(sums, *(a[..., None, :] if a.ndim else a for a in options.mean))
    return estimate(sums, options)


@shards.program(_leading)
def _rolling(data: Data, error: Any, options: Options, *, window: int, step: int) -> Fit:
    rows = _rows(data, error, options)
    return _fit(windows.rolling(rows, window, step, full=options.correlated), options)


@shards.program(_leading)
def _decaying(data: Data, error: Any, options: Options, halflife: Array) -> tuple[Fit, Array]:
    """Also the statuses without those of the first rows, which cannot be otherwise."""
    rows, rate = (
        _rows(data, error, options),
        jnp.where(halflife > 0, math.log(2) / halflife, jnp.nan),
    )
    fit = _fit(windows.decaying(rows, -rate, full=options.correlated), options)
    counted = (
        jnp.ones(rows.x.shape[-3], bool) if rows.weight is None else rows.weight[..., 0, 0] != 0
    )
    needed = rows.x.shape[-1] if options.correlated else 1
    early = jnp.cumsum(counted, -1) <= (
        needed if options.ddof is None else needed + options.ddof.astype(int)
    )
    early = jnp.broadcast_to(early, fit.status.shape) & (fit.status != int(Status.NON_FINITE))
    return fit, jnp.where(early, int(Status.OK), fit.status)
