"""The probability of a box under a Gaussian or a mixture."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import batch
from jaxgauss.distributions.log_weights import log_average
from jaxgauss.kernels.probabilities import box, sobol

TOLERANCE, MAX_POINTS = 1e-4, 2**22


def _limits(x: Any, lower: Any, model: Any) -> tuple[Array, Array]:
    """The lower and upper limits, (..., p). A number serves as every lower limit."""
    x = checks.as_points(x, model)
    (lower,) = checks.as_floats(x.dtype, lower=-np.inf if lower is None else lower)
    if not lower.ndim:
        return lower[None].repeat(model.dim), x
    lower = checks.as_vector("lower", lower, model.dim, "; give one limit for each coordinate")
    checks.batch_shape(model=model.batch_shape, x=x.shape[:-1], lower=lower.shape[:-1])
    return lower, x


def _accuracy(tolerance: Any, max_points: Any) -> tuple[float, int]:
    if checks.is_traced(tolerance) or checks.as_array("tolerance", tolerance).ndim:
        raise TypeError(f"tolerance must be a number that is not traced, but is {tolerance!r}")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, but is {tolerance}")
    max_points = checks.whole_number("max_points", max_points, sobol.BLOCK)
    return float(tolerance), min(max_points, 2**32)


def of_gaussian(
    gaussian: Any, x: Any, lower: Any, tolerance: Any, max_points: Any, *, log: bool
) -> Array:
    value = _cdf(gaussian, *_limits(x, lower, gaussian), accuracy=_accuracy(tolerance, max_points))
    return jnp.log(value) if log else value


def of_mixture(
    mixture: Any, x: Any, lower: Any, tolerance: Any, max_points: Any, *, log: bool
) -> Array:
    low, high = (limit[..., None, :] for limit in _limits(x, lower, mixture))
    values = of_gaussian(mixture.components, high, low, tolerance, max_points, log=log)
    return _average(mixture, values, log=log)


@batch.program(None, 1, 1)
def _cdf(gaussian: Any, low: Array, high: Array, *, accuracy: tuple[float, int]) -> Array:
    structure = gaussian.structure
    if isinstance(structure, Independent):
        return box.independent(structure.spread(), low, high, gaussian.mean)
    return box.full(structure.factor(), low, high, gaussian.mean, accuracy)


@batch.program(None, 1)
def _average(mixture: Any, values: Array, *, log: bool) -> Array:
    if log:
        return log_average(mixture.log_weights, jnp.moveaxis(values, -1, 0))
    weights = mixture.weights
    return (weights * jnp.where((weights == 0) & jnp.isnan(values), 0, values)).sum(-1)
