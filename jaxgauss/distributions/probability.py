"""The probability of a box under a Gaussian or a mixture."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import batch
from jaxgauss.distributions.arguments import Limits
from jaxgauss.distributions.log_weights import log_average, shares
from jaxgauss.kernels.probabilities import box, sobol
from jaxgauss.kernels.probabilities.cubature import Tolerance
from jaxgauss.kernels.probabilities.interval import Interval

MAX_POINTS = 2**22
LARGEST_SIZE = 2**11
"""Ordering the variables takes O(p³), and each point O(p²), so beyond this one box takes hours."""

_AIM = Tolerance(absolute=1e-4, relative=1e-2)
_ENOUGH = Tolerance(absolute=1e-3, relative=5e-2)
"""What a caller who names no tolerance still gets, from a box that has used `MAX_POINTS`."""


class _Accuracy(NamedTuple):
    aim: Tolerance
    enough: Tolerance
    max_points: int


def _accuracy(tolerance: Any, max_points: Any) -> _Accuracy:
    max_points = min(checks.whole_number("max_points", max_points, sobol.BLOCK), 2**32)
    if tolerance is None:
        return _Accuracy(_AIM, _ENOUGH if max_points >= MAX_POINTS else _AIM, max_points)
    if checks.is_traced(tolerance) or checks.as_array("tolerance", tolerance).ndim:
        raise TypeError(f"tolerance must be a number that is not traced, but is {tolerance!r}")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, but is {tolerance}")
    aim, enough = (
        Tolerance(float(tolerance), max(own.relative, float(tolerance))) for own in (_AIM, _ENOUGH)
    )
    return _Accuracy(aim, enough, max_points)


def _is_sampled(gaussian: Any) -> bool:
    return gaussian.dim > 2 and not isinstance(gaussian.structure, Independent)


def _check_size(gaussian: Any) -> None:
    if _is_sampled(gaussian) and gaussian.dim > LARGEST_SIZE:
        raise ValueError(
            f"cdf and logcdf take at most {LARGEST_SIZE:,} correlated coordinates, but there are"
            f" {gaussian.dim:,}; take the marginal of those that have finite limits, or use"
            " Gaussian.diagonal, which has no limit, if they are independent"
        )


def _checked(value: Array, short: Array, gaussian: Any, accuracy: _Accuracy) -> Array:
    if not _is_sampled(gaussian) or checks.is_traced(short):
        return value
    if (faults := checks.fetched(short)).any():
        absolute, relative = accuracy.enough
        raise ValueError(
            f"the probability is not within the tolerance ({absolute:g}, and {relative:.0%} of"
            f" itself) after max_points={accuracy.max_points:,}{checks.positions(faults)}; raise"
            " max_points or tolerance. Under jax.jit such a box is NaN, and the rest are returned"
        )
    return value


def of_gaussian(
    gaussian: Any, limits: Limits, tolerance: Any, max_points: Any, *, log: bool
) -> Array:
    _check_size(gaussian)
    accuracy = _accuracy(tolerance, max_points)
    value, short = _of_gaussian(gaussian, *limits, accuracy=accuracy, log=log)
    return _checked(value, short, gaussian, accuracy)


def of_mixture(
    mixture: Any, limits: Limits, tolerance: Any, max_points: Any, *, log: bool
) -> Array:
    _check_size(mixture.components)
    accuracy = _accuracy(tolerance, max_points)
    value, short = _of_mixture(mixture, *limits, accuracy=accuracy, log=log)
    return _checked(value, short, mixture.components, accuracy)


def _box(high: Array, low: Array | None, lost: Array | None) -> Interval:
    low = jnp.full_like(high, -jnp.inf) if low is None else low
    return Interval(
        *jnp.broadcast_arrays(low, high, high - low if lost is None else high - low + lost)
    )


def _estimate(
    gaussian: Any, sides: Interval, accuracy: _Accuracy, log: bool
) -> tuple[Array, Array]:
    """The log-probability and its relative error."""
    structure, mean = gaussian.structure, gaussian.mean
    if isinstance(structure, Independent):
        value = box.independent(structure.deviation(), sides, mean)
        return value, jnp.zeros_like(value)
    budget = accuracy.aim, accuracy.max_points
    return box.full(structure.factor(), sides, mean, budget, near_one=log)


def _spoilt(value: Array, short: Array) -> Array:
    """NaN where `short`. So are derivatives, unless the caller leaves those entries out."""
    # No product turns every cotangent but zero into NaN, but a solver may be any function.
    marked = lax.custom_linear_solve(
        lambda a: a, value, lambda _, a: jnp.where(a == 0, a, jnp.nan), symmetric=True
    )
    return jnp.where(short, marked + jnp.nan, value)


def _judged(
    value: Array, logs: Array, error: Array, gaussian: Any, accuracy: _Accuracy
) -> tuple[Array, Array]:
    """`value`, and where the `error` of the log-probabilities `logs` is too large."""
    if not _is_sampled(gaussian):
        return value, jnp.zeros_like(value, bool)
    # The margin covers the rounding of an error that was just small enough to stop at.
    short = error > 1.001 * accuracy.enough.at(logs)
    short |= error == jnp.inf
    return _spoilt(value, short), short


@batch.program(None, 1, 1, 1)
def _of_gaussian(
    gaussian: Any, high: Array, low: Any, lost: Any, *, accuracy: _Accuracy, log: bool
) -> tuple[Array, Array]:
    logs, error = _estimate(gaussian, _box(high, low, lost), accuracy, log)
    return _judged(logs if log else jnp.exp(logs), logs, error, gaussian, accuracy)


@batch.program(None, 1, 1, 1)
def _of_mixture(
    mixture: Any, high: Array, low: Any, lost: Any, *, accuracy: _Accuracy, log: bool
) -> tuple[Array, Array]:
    sides = Interval(*(a[..., None, :] for a in _box(high, low, lost)))
    logs, errors = _estimate(mixture.components, sides, accuracy, log)
    log_weights, weights = mixture.log_weights, mixture.weights
    unused = log_weights == -jnp.inf
    logs = jnp.where(unused & jnp.isnan(logs), -jnp.inf, logs)
    # Where every component gives 0, the logarithm of their average would have a slope of NaN.
    empty = (unused | (logs == -jnp.inf)).all(-1)
    scores = jnp.moveaxis(jnp.where(empty[..., None], 0, logs), -1, 0)
    total = jnp.where(empty, -jnp.inf, log_average(log_weights, scores))
    if log:
        outside = -(weights * jnp.expm1(logs)).sum(-1)
        value = jnp.where(outside < 0.5, jnp.log1p(-jnp.minimum(outside, 0.5)), total)
    else:
        value = (weights * jnp.exp(logs)).sum(-1)
    # A component's error counts as far as it contributes. An infinite one is not known to be small.
    errors = jnp.where(unused, 0, errors)
    error = jnp.where(errors == jnp.inf, errors, shares(log_weights, scores) * errors).sum(-1)
    return _judged(value, total, error, mixture.components, accuracy)
