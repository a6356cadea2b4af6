"""Checking the arguments of `cdf`."""

from typing import Any

import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.kernels.probabilities import sobol

TOLERANCE, MAX_POINTS = 1e-4, 2**22


def box(x: Any, lower: Any, model: Any) -> tuple[Array, Array]:
    """The lower and upper limits, (..., p). A number serves as every lower limit."""
    x = checks.as_points(x, model)
    (lower,) = checks.as_floats(x.dtype, lower=-np.inf if lower is None else lower)
    if not lower.ndim:
        return lower[None].repeat(model.dim), x
    lower = checks.as_vector("lower", lower, model.dim, "; give one limit for each coordinate")
    checks.batch_shape(model=model.batch_shape, x=x.shape[:-1], lower=lower.shape[:-1])
    return lower, x


def accuracy(tolerance: Any, max_points: Any) -> tuple[float, int]:
    if checks.is_traced(tolerance) or checks.as_array("tolerance", tolerance).ndim:
        raise TypeError(f"tolerance must be a number that is not traced, but is {tolerance!r}")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, but is {tolerance}")
    max_points = checks.whole_number("max_points", max_points, sobol.BLOCK)
    return float(tolerance), min(max_points, 2**32)
