"""From centred moments to a `Fit`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import rounding
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine.primitive import run
from jaxgauss.estimators import shrinkage
from jaxgauss.estimators.factor_analysis import factor_analysis
from jaxgauss.estimators.options import Options
from jaxgauss.estimators.result import Fit
from jaxgauss.estimators.summary import Summary, row_weight
from jaxgauss.kernels.densities import density
from jaxgauss.linalg import diagonal, rules
from jaxgauss.linalg.rules import safe_root
from jaxgauss.status import Status


def pooled(deviation: Array, shares: Array | None = None) -> Isotropic:
    """The root of the mean square, or of the mean weighted by `shares`, with no overflow."""
    peak = lax.stop_gradient(deviation).max(-1)
    squares = (deviation / rules.nonzero(peak)[..., None]) ** 2
    mean = squares.mean(-1) if shares is None else (squares * shares).sum(-1)
    return Isotropic(peak * safe_root(mean), deviation.shape[-1])


def with_status(
    model: Gaussian, count: Array, empty: Array, options: Options, distance: Array
) -> Fit:
    """The fit of `model` to rows whose squared distances add up to `distance`."""
    judged = model.structure.log_determinant(), too_fine(model.structure, model.mean)
    return _fit(model, *judged, count, empty, options, distance)


def _fit(
    model: Gaussian,
    log_det: Array,
    fine: Array,
    count: Array,
    empty: Array,
    options: Options,
    distance: Array,
) -> Fit:
    causes = {
        Status.EMPTY: empty,
        Status.NON_FINITE: jnp.isnan(log_det) | (log_det == jnp.inf),
        Status.SINGULAR: log_det == -jnp.inf,
        Status.LOW_PRECISION: fine | _underflows(count),
    }
    return Fit(
        model=model,
        status=first_cause(causes),
        count=count,
        log_likelihood=density.normal_log_density(distance, count * log_det, count * model.dim),
        iterations=jnp.zeros(log_det.shape, jnp.int32),
        shrinkage=jnp.zeros_like(log_det),
        parameters=options.parameters(model.dim),
    )


def too_fine(structure: Covariance, size: Array) -> Array:
    """Whether rounding a mean or a point of about `size` (..., p) changes log-densities."""
    structure, size = lax.stop_gradient((structure, size))
    if isinstance(structure, Full):
        return run(_too_fine_kernel, [structure.lower], [size], [(1,)])[0][..., 0] != 0
    distance = None if isinstance(structure, Independent) else structure.distance
    return _too_fine(rounding.pivots(structure), distance, size)


def _too_fine_kernel(lower: Array, size: Array) -> list[Array]:
    found = _too_fine(diagonal(lower)[None], lambda *a: density.distance(lower, *a), size)
    return [found[:, None].astype(size.dtype)]


def _full_kernel(root: Array, mean: Array, error: Array, terms: Array) -> list[Array]:
    """The plain estimate and all that its status needs, in one pass over the roots."""
    divisor, empty, blank = terms[0]
    lower = jnp.where(empty != 0, jnp.nan, root * (1 / divisor))
    mean = jnp.where(blank != 0, jnp.nan, mean + error)
    log_det = 2 * rules.logarithm(abs(diagonal(lower))).sum()
    return [lower, mean, log_det, *_too_fine_kernel(*lax.stop_gradient((lower, mean)))]


def _too_fine(
    pivots: Array, distance: Callable[[Array, Array], Array] | None, size: Array
) -> Array:
    # Numbers below the smallest normal one are flushed to zero.
    error = jnp.maximum(rounding.unit(size), float(jnp.finfo(size.dtype).tiny))
    found = (jnp.where(pivots > 0, error / pivots, 0) ** 2).sum(-1) > rounding.LIMIT**2
    if distance is None:
        return found
    # An error also counts against the pivots of the coordinates that depend on it. Irregular signs
    # and sizes keep the errors of two columns from cancelling in their sum or their difference.
    turn = np.cos(2.4 * np.arange(size.shape[-1]))
    pattern = ((np.sign(turn) + turn) / 3).astype(size.dtype)
    error = error * jnp.broadcast_to(pattern, error.shape)
    return found | (distance(error, jnp.zeros_like(error)) > rounding.LIMIT**2)


def _underflows(count: Array) -> Array:
    """Whether weights that add up to `count` are so small that some may have become zero."""
    limits = jnp.finfo(count.dtype)
    return (count > 0) & (count < float(limits.tiny / limits.eps))


def with_underflow_flagged(fit: Fit) -> Fit:
    """For a fit that adds up squares without scaling them, which may then underflow."""
    limits, squares = jnp.finfo(fit.count.dtype), lax.stop_gradient(fit.model.variance)
    squares = squares * jnp.minimum(fit.count, 1)[..., None]
    faint = (squares < float(limits.tiny / limits.eps)).any(-1) & (fit.status == int(Status.OK))
    return replace(fit, status=jnp.where(faint, int(Status.LOW_PRECISION), fit.status))


def lost_to_ddof(count: Array, typical: Array, options: Options) -> tuple[Any, Array]:
    """The weight that `ddof` takes from the divisor, and whether none is left."""
    if options.ddof is None:
        return 0, count <= 0
    unit = row_weight(typical)
    margin = jnp.where(unit == 1, unit, unit * (1 + 4 * rules.rounding(count)))
    return options.ddof * unit, count <= options.ddof * margin


def first_cause(causes: dict[Status, Array]) -> Array:
    found = jnp.zeros((), jnp.int32)
    for status, mask in reversed(causes.items()):
        found = jnp.where(mask, int(status), found)
    return found


def _distance(structure: Covariance, root: Array) -> Array:
    """The sum of the rows' squared distances, from a root (..., p, m) of their scatter."""
    if isinstance(structure, Full):
        return density.total_distance(structure.lower, root)
    columns = jnp.moveaxis(root, -1, 0)
    model = Gaussian(jnp.zeros_like(columns[0]), structure)
    return model.mahalanobis_squared(columns).sum(0)


def estimate(
    summary: Summary, options: Options, *, fourth: Array | None = None, root: Array | None = None
) -> Fit:
    """`fourth` is for Ledoit-Wolf. `root` (..., p, m) stands in for a factor that is too large."""
    count, size = summary.count, summary.mean.shape[-1]
    spent, empty = lost_to_ddof(count, summary.typical, options)
    divisor = jnp.sqrt(jnp.where(empty, 1, count - spent))
    blank = (count == 0) & (options.mean is None)
    root = summary.root if root is None else root
    unshrunk = options.rule is None and options.shrinkage is None
    # At the estimate itself, the rows' squared distances add up to p (n - ddof).
    distance = size * (count - spent)
    if options.covariance == "full" and unshrunk:
        terms = jnp.stack([a.astype(root.dtype) for a in (divisor, empty, blank)], -1)
        rows = [a[..., None, :] for a in (summary.mean, summary.mean_error, terms)]
        results = [(size, size), (1, size), (1, 1), (1, 1)]
        lower, mean, log_det, fine = run(_full_kernel, [root, *rows], [], results)
        model, fine = Gaussian(mean[..., 0, :], Full(lower)), fine[..., 0, 0] != 0
        return _fit(model, log_det[..., 0, 0], fine, count, empty, options, distance)

    mean = jnp.where(blank[..., None], jnp.nan, summary.mean + summary.mean_error)
    # An empty dataset's NaN must not flow back into the gradient of its neighbours' weights.
    scaled = root / jnp.expand_dims(divisor, range(divisor.ndim, root.ndim))
    scaled = jnp.where(jnp.expand_dims(empty, range(empty.ndim, root.ndim)), jnp.nan, scaled)

    if options.covariance == "low_rank":
        structure, outcome = factor_analysis(scaled, options.rank, options.max_iter, options.tol)
        fit = with_status(
            Gaussian(mean, structure), count, empty, options, _distance(structure, root)
        )
        late = (fit.status == int(Status.OK)) & ~outcome.converged.reshape(count.shape)
        status = jnp.where(late, int(Status.NOT_CONVERGED), fit.status)
        return replace(fit, status=status, iterations=outcome.iterations.reshape(count.shape))
    if options.covariance == "full":
        structure = Full(scaled)
    else:
        deviation = safe_root((scaled**2).sum(-1)) if summary.full else scaled
        structure = Diagonal(deviation) if options.covariance == "diagonal" else pooled(deviation)
    if unshrunk:
        return with_status(Gaussian(mean, structure), count, empty, options, distance)

    if options.shrinkage is None:
        rows = count / row_weight(summary.typical)
        share = shrinkage.intensity(str(options.rule), root, count, rows, fourth)
    else:
        share = jnp.broadcast_to(options.shrinkage, count.shape)
        share = jnp.where((share >= 0) & (share <= 1), share, jnp.nan)
    if options.covariance == "full":
        structure = shrinkage.shrunk_full(root, jnp.where(empty, jnp.nan, 1 / divisor), share)
    else:
        structure = shrinkage.shrunk(structure, share)
    distance = _distance(structure, root if root.ndim > mean.ndim else root[..., None])
    return replace(
        with_status(Gaussian(mean, structure), count, empty, options, distance), shrinkage=share
    )
