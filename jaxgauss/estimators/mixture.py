"""Gaussian mixtures by EM, for each dataset in a batch."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.checks.narrowing import refuse_underflow
from jaxgauss.covariances import Diagonal, Full, Isotropic, check_dense
from jaxgauss.distributions import batch as batches
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.log_weights import logarithm
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.engine import shards
from jaxgauss.engine.partition import are_plain
from jaxgauss.estimators import inputs, iteration, mixture_start, summary
from jaxgauss.estimators.estimate import first_cause, pooled, too_fine
from jaxgauss.estimators.inputs import Data
from jaxgauss.estimators.mixture_step import Form, Parameters, Rows, expect, step
from jaxgauss.estimators.narrowing import rounded
from jaxgauss.estimators.options import mixture_parameters, tolerance
from jaxgauss.estimators.progress import advance, bar
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.kernels.densities.density import HALF_LOG_TWO_PI
from jaxgauss.status import Status

_MOST_COMPONENTS, _MOST_RESTARTS, _MOST_STARTS = 2**16, 10_000, 2**20
"""Limits on k, on `restarts` and on their product, since all the starts run side by side."""
_SPARE_COMPONENTS = 1024
"""Up to this, k may exceed the number of rows, so that a short dataset gets a status."""


class _Plan(NamedTuple):
    covariance: str
    missing: str
    k: int
    restarts: int
    max_iter: int
    tol: float
    progress: bool


def fit_mixture(
    key: Array,
    x: Any,
    k: int,
    *,
    covariance: str = "full",
    weights: Any = None,
    init: Mixture | None = None,
    restarts: int = 1,
    max_iter: int = 5000,
    tol: float | None = None,
    added_variance: Any = None,
    missing: str = "flag",
    progress: bool = False,
    axis_name: Any = None,
) -> Fit[Mixture]:
    """Fit a mixture of `k` Gaussians to each dataset in `x` (..., n, p). O(n k p²) a step.

    Gradients are those of the converged fit, found with the memory of one step.

    Args:
        key: For the k-means++ starts.
        x: As in `fit`, like `weights`, `missing` and `axis_name`.
        covariance: "full", "tied" (one for all components), "diagonal" or "isotropic".
        init: A mixture to start from, in place of k-means.
        restarts: How many starts to run. The likeliest fit that has not collapsed is kept.
        max_iter: The most steps.
        tol: A dataset stops once a step promises less than this in log-likelihood per row. The
            default is 1e-8, or 1e-11 in float64. With 0 it takes exactly `max_iter` steps.
        added_variance: A number or (..., p), in the data's units, that each step adds to the
            diagonal of every covariance. It keeps components from collapsing.
        progress: Show a bar, in a direct call on one device.
    """
    checks.option("covariance", covariance, ["full", "tied", "diagonal", "isotropic"])
    checks.option("missing", missing, ["flag", "drop", "em"])
    if init is not None and not isinstance(init, Mixture):
        raise TypeError(
            f"init must be a Mixture, not {type(init).__name__}; see Mixture.from_weights"
        )
    x, weights, dtype, columns = table = inputs.table(x, weights)
    axes = checks.axis_names(axis_name)
    k = checks.whole_number("k", k, 1, _MOST_COMPONENTS)
    restarts = checks.whole_number("restarts", restarts, 1, min(_MOST_RESTARTS, _MOST_STARTS // k))
    rows = x.shape[-2] * shards.total(1, axes)
    if init is None and k > max(rows, _SPARE_COMPONENTS):
        raise ValueError(
            f"k is {k:,}, but x has only {rows:,} rows; the limit is the number of rows, or"
            f" {_SPARE_COMPONENTS:,} if that is more"
        )
    if covariance in ("full", "tied"):
        check_dense(x.shape[-1])
    shapes = {"x": x.shape[:-2], "weights": () if weights is None else weights.shape[:-1]}
    if init is not None:
        if order := frames.order("init", init.columns, columns):
            init = init.marginal(order)
        table = table._replace(columns=columns or init.columns)
        if (init.log_weights.shape[-1], init.dim, restarts) != (k, x.shape[-1], 1):
            raise ValueError(
                f"init must have k = {k} and p = {x.shape[-1]}, and restarts must be 1: {init}"
            )
        shapes["init"] = init.batch_shape
    added = None if added_variance is None else _added(added_variance, table)
    if added is not None:
        shapes["added_variance"] = added.shape[:-1]
    checks.batch_shape(**shapes)
    tol = tolerance(tol)
    tol = (1e-8 if dtype == np.float32 else 1e-11) if tol is None else tol
    max_iter = checks.whole_number("max_iter", max_iter, 0)
    data, source = rounded(table, missing, axes)
    progress = bool(progress) and are_plain(jax.tree.leaves((data, init, added)))
    plan = _Plan(covariance, missing, k, restarts, max_iter, tol**0.5, progress)
    start = mixture_start.chances(key, k, restarts, dtype) if init is None else init
    with bar(progress):
        return reported(_fit(data, start, added, plan=plan, axis_name=axes), source)


def _added(variance: Any, table: inputs.Table) -> Array:
    added, size = checks.in_order("added_variance", variance, table.columns), table.x.shape[-1]
    refuse_underflow("added_variance", added, table.dtype)
    added = checks.cast(added, table.dtype, "added_variance").copy()
    added = checks.as_vector("added_variance", added if added.ndim else added.repeat(size), size)
    valid = ((added >= 0) & (added < np.inf)).all(-1)
    if not checks.is_traced(valid):
        checks.refuse("added_variance", {"is negative or not finite": ~valid})
    return jnp.where(valid[..., None], added, jnp.nan)


def _standardised(form: Form, x: Array, weights: Array | None) -> tuple[Rows, Array, Array]:
    """The rows with their frame, and each column's observed weight and spread."""
    values, counts = lax.stop_gradient((x, weights))
    if form.holes and counts is not None:
        own = jnp.where(jnp.isnan(values), 0, counts[..., None]).mT
        moments = summary.of_rows(values.mT[..., None], own, None, full=False, axes=form.axes)
        centre, root = moments.mean[..., 0], moments.root[..., 0]
        seen = jnp.where(jnp.isnan(x), 0, jnp.asarray(weights)[..., None]).sum(1)
        seen = shards.total(seen, form.axes)
    else:
        moments = summary.of_rows(values, counts, None, full=False, axes=form.axes)
        centre, root = moments.mean, moments.root
        seen = moments.count if weights is None else shards.total(weights.sum(1), form.axes)
        seen = jnp.broadcast_to(seen[:, None], centre.shape)
    deviation = scale = root / jnp.sqrt(lax.stop_gradient(seen))
    if form.covariance == "isotropic":
        scale = pooled(deviation).deviation()
    scale = jnp.where(scale == 0, jnp.where(centre == 0, 1, abs(centre)), scale)
    return Rows(x, weights, jnp.stack([centre, 1 / scale], axis=1)), seen, deviation


def _collapsed(parameters: Parameters) -> Array:
    unused = parameters.weights < jnp.finfo(parameters.weights.dtype).eps ** 2
    return parameters.at_floor().any((1, 2)) | unused.any(1)


def _best(form: Form, outcome: iteration.Outcome, rows: Rows, restarts: int) -> iteration.Outcome:
    likelihood = expect(form, outcome.parameters, lax.stop_gradient(rows), None).log_likelihood
    likelihood = jnp.nan_to_num(likelihood, nan=-jnp.inf).reshape(-1, restarts)
    bad = (_collapsed(outcome.parameters) | outcome.broken).reshape(-1, restarts)
    best = jnp.where(bad & ~bad.all(1, keepdims=True), -jnp.inf, likelihood).argmax(1)
    return jax.tree.map(lambda a: a[jnp.arange(len(best)) * restarts + best], outcome)


def _leading(data: Data, init: Any, added: Any) -> Any:
    return data.leading(), len(getattr(init, "batch_shape", ())), inputs.depth(added)


@shards.program(_leading)
def _fit(data: Data, init: Any, added: Any, *, plan: _Plan, axes: shards.Axes) -> Fit:
    """`init` is a mixture, or the chances from which k-means++ draws."""
    covariance, missing, count, restarts, max_iter, tol, progress = plan
    form, given = Form(covariance, missing == "em", axes), isinstance(init, Mixture)
    vectors = [data.x[..., 0], data.weights, added, init.log_weights if given else None]
    batch = np.broadcast_shapes(*(a.shape[:-1] for a in vectors if a is not None))
    if 0 in batch:
        return _of_no_datasets(batch, data.x, plan)
    x, origin = batches.flatten(data.x, batch, 2), batches.flatten(data.origin, batch, 1)
    x, weights = inputs.padded(x, batches.flatten(inputs.row_weights(data, missing), batch, 1))
    rows, seen, deviation = _standardised(form, x, weights)
    origin = jnp.zeros_like(deviation) if origin is None else origin
    centre, scale = origin + rows.frame[:, 0], 1 / rows.frame[:, 1]
    if added is not None:
        rows = rows._replace(added=batches.flatten(added, batch, 1) / scale / scale)
    if not given:
        start = mixture_start.by_k_means(form, init, lax.stop_gradient(rows))
    else:
        init = batches.deepen(init.broadcast(), len(batch) - len(init.batch_shape))
        init = jax.tree.map(
            lambda a: batches.flatten(a.astype(x.dtype), batch, a.ndim - len(batch)), init
        )
        start = mixture_start.from_mixture(
            form, init, rows._replace(frame=rows.frame.at[:, 0].set(centre))
        )

    outcome = iteration.iterate(
        partial(step, form), start, rows, max_iter, tol, advance if progress else None
    )
    outcome = _best(form, outcome, rows, restarts) if restarts > 1 else outcome
    found = iteration.implicit(partial(step, form), max_iter, axes, outcome.parameters, rows)
    likelihood = expect(form, found, rows, None).log_likelihood
    likelihood = likelihood - (seen * (HALF_LOG_TWO_PI + jnp.log(scale))).sum(1)

    empty = (seen == 0).any(1)
    failed = empty | ~jnp.isfinite(deviation).all(1)
    if rows.added is not None:
        failed |= jnp.isnan(rows.added).any(1)
    offset = scale[:, None] * found.means
    means = origin[:, None] + (rows.frame[:, :1] + offset)
    model = _in_units(form, found, means, scale[:, None])
    # The rows were rounded as given, again less the origin, and again when standardised.
    size = jnp.maximum(abs(means), jnp.maximum(abs(means - origin[:, None]), abs(offset)))
    causes = {
        Status.EMPTY: empty,
        Status.NON_FINITE: failed,
        Status.COLLAPSED: _collapsed(found) | outcome.broken,
        Status.LOW_PRECISION: too_fine(model.components.structure, size).any(1),
        Status.NOT_CONVERGED: ~outcome.converged,
    }
    total = jnp.full(len(x), x.shape[1], x.dtype) if weights is None else weights.sum(1)
    total = shards.total(total, axes)
    model, likelihood = jax.tree.map(
        lambda a: jnp.where(jnp.expand_dims(failed, range(1, a.ndim)), jnp.nan, a),
        (model, likelihood),
    )
    parameters = mixture_parameters(covariance, count, x.shape[2])
    fit = Fit(
        model, first_cause(causes), total, likelihood, outcome.iterations, 0 * total, parameters
    )
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), fit)


def _of_no_datasets(batch: tuple[int, ...], x: Array, plan: _Plan) -> Fit:
    """The empty arrays of a fit, with the shapes that one dataset would have given them."""
    data = Data(jnp.zeros((1, x.shape[-1]), x.dtype), None, None)
    start = jnp.ones((plan.restarts, plan.k, 1), x.dtype)
    one = jax.eval_shape(partial(_fit, plan=plan, axis_name=()), data, start, None)
    return jax.tree.map(lambda a: jnp.zeros(batch + a.shape, a.dtype), one)


def _in_units(form: Form, found: Parameters, means: Array, scale: Array) -> Mixture:
    if found.root.ndim == 4:
        structure = Full(found.root * scale[..., None])
    elif form.covariance == "diagonal":
        structure = Diagonal(found.root * scale)
    else:
        structure = Isotropic((found.root * scale)[..., 0], scale.shape[-1])
    return Mixture(logarithm(found.weights), Gaussian(means, structure))
