"""The maximum-likelihood estimate when entries are missing, for the groups of a long table."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.covariances import Diagonal, Full
from jaxgauss.covariances.base import embed_diagonal
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.estimators.estimate import lost_to_ddof, pooled, with_status, with_underflow_flagged
from jaxgauss.estimators.iteration import fixed_point, largest
from jaxgauss.estimators.options import Options
from jaxgauss.estimators.result import Fit
from jaxgauss.estimators.summary import typical_weight
from jaxgauss.kernels.densities import density, maps
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.moments.groups import Groups
from jaxgauss.kernels.updates import masked
from jaxgauss.linalg import matmul, rules
from jaxgauss.linalg.rules import safe_root
from jaxgauss.status import Status


def _column_terms(centre: tuple[Array, Array], x: Array) -> Array:
    seen = ~jnp.isnan(x)
    d = jnp.where(seen, (x - centre[0]) - centre[1], 0)
    return jnp.concatenate([seen.astype(x.dtype), d, d * d], axis=1)


def _columns(groups: Groups, x: Array, known: Any) -> tuple[Array, tuple[Array, Array], Array]:
    """Each column's observed weight, its mean in two parts, and its scatter."""
    if known is None:
        peaks = jnp.full((len(groups.sizes), x.shape[1]), -jnp.inf, x.dtype)
        entries = jnp.where(jnp.isnan(x), -jnp.inf, lax.stop_gradient(x))
        if groups.weights is not None:
            # A row of slight weight may lie anywhere, so the shift comes from the heaviest.
            votes = jnp.where(jnp.isnan(x), 0, lax.stop_gradient(groups.weights)[:, None])
            top = groups.shift(peaks.at[groups.labels].max(votes, mode="drop"))
            entries = jnp.where(votes < top.at[groups.labels].get(mode="clip"), -jnp.inf, entries)
        shift = groups.shift(peaks.at[groups.labels].max(entries, mode="drop"))
        seen, total, _ = jnp.split(groups.sum(_column_terms, (shift, 0 * shift), x), 3, axis=1)
        known = shift, total / rules.nonzero(seen)
    seen, _, squares = jnp.split(groups.sum(_column_terms, known, x), 3, axis=1)
    return seen, known, squares


def _row_terms(shared: Any, x: Array) -> Array:
    (shift, offset), deviation, mean, whitener = shared
    # A column without spread says nothing about the others, so it counts as missing throughout.
    seen = ~jnp.isnan(x) & (deviation > 0)
    standard = jnp.where(seen, (x - shift) - offset, 0) / jnp.where(deviation > 0, deviation, 1)
    return masked.expectations(whitener, jnp.where(seen, standard - mean, 0), seen.astype(x.dtype))


def _expect(parameters: Any, data: Any) -> tuple[Array, Array, Array]:
    (mean, lower), (groups, x, centre, deviation, count) = parameters, data
    size = x.shape[1]
    sums = (
        groups.sum(_row_terms, (centre, deviation, mean, factor.inverse(lower)), x) / count[:, None]
    )
    return sums[:, : size * size].reshape(-1, size, size), sums[:, size * size : -1], sums[:, -1]


def _step(known: bool, parameters: Any, data: Any, active: Array | None) -> tuple[Any, Array]:
    """One step of EM on standardised columns. The moments are whitened, so they are near (0, I)."""
    mean, lower = parameters
    second, first, _ = _expect(parameters, data)
    first = 0 * first if known else first
    change = factor.of_covariance(second - first[:, :, None] * first[:, None])
    gauge = largest((first, change - embed_diagonal(jnp.ones_like(first))))
    moved = mean + maps.times(lower, first), matmul(lower, change)
    # The likelihood has no maximum if the covariance keeps shrinking towards a singular one.
    definite = (moved[1].diagonal(0, 1, 2) > 4 * rules.rounding(mean)).all(1)
    return moved, jnp.where(definite, gauge, jnp.nan)


def fit_incomplete(groups: Groups, x: Array, origin: Array | None, options: Options) -> Fit:
    size, known = x.shape[1], options.mean
    origin = jnp.zeros((len(groups.sizes), size), x.dtype) if origin is None else origin
    if known is not None:
        known = (
            jnp.broadcast_to(known[0], origin.shape) - origin,
            jnp.broadcast_to(known[1], origin.shape),
        )
    seen, centre, squares = _columns(groups, x, known)
    count = groups.sum(lambda _, x: jnp.ones_like(x[:, :1]), (), x)[:, 0]
    never = seen == 0
    spent, nothing = lost_to_ddof(count, typical_weight(groups, count), options)
    deviation = safe_root(squares / jnp.where(never, 1, seen))
    offset, iterations, status = centre[1], 0, int(Status.OK)
    # ddof rescales the finished estimate, as it does for complete data.
    share = jnp.where(nothing, 1, (count - spent) / jnp.where(nothing, 1, count))
    invented = jnp.where(never | nothing[:, None], jnp.nan, 1 / jnp.sqrt(share)[:, None])
    total = seen.sum(1)
    log_det = -total * jnp.log(share)

    if options.covariance == "isotropic":
        scale = pooled(deviation, seen / rules.nonzero(total)[:, None]).scale
        deviation = jnp.broadcast_to(scale[:, None], deviation.shape)
        structure = pooled(deviation * jnp.where(nothing, jnp.nan, 1 / jnp.sqrt(share))[:, None])
    else:
        structure = Diagonal(deviation * invented)
    log_det = log_det + 2 * (seen * rules.logarithm(jnp.where(never, 1, deviation))).sum(1)
    if options.covariance == "full":
        data = groups, x, centre, deviation, rules.nonzero(count)
        start = jnp.zeros_like(deviation), embed_diagonal(jnp.ones_like(deviation))
        step = partial(_step, known is not None)
        outcome = fixed_point(step, start, data, options.max_iter, options.tol, groups.axes)
        shift, lower = outcome.parameters
        free = (deviation > 0)[:, None]
        offset = offset + deviation * shift
        structure = Full(jnp.where(free, lower, 0) * (deviation * invented)[..., None])
        own = _expect(outcome.parameters, data)[2] + Full(lower).log_determinant()
        log_det, iterations = log_det + count * own - total, outcome.iterations
        late = jnp.where(outcome.converged, status, int(Status.NOT_CONVERGED))
        status = jnp.where(outcome.broken, int(Status.SINGULAR), late)

    mean = origin + (centre[0] + offset)
    mean = mean if known is not None else jnp.where(never, jnp.nan, mean)
    fit = with_status(Gaussian(mean, structure), count, nothing | never.any(1), options, total)
    fit = with_underflow_flagged(fit)
    return replace(
        fit,
        status=jnp.where(fit.status == int(Status.OK), status, fit.status),
        log_likelihood=density.normal_log_density(total * share, log_det, total),
        iterations=fit.iterations + iterations,
    )
