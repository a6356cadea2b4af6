"""What the factories do around `parameters`: match names, and check what rounding took."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.checks.arrays import is_single
from jaxgauss.covariances import Covariance
from jaxgauss.distributions import rounding

_MATRICES = ("cov", "precision", "lower")


def built(
    cls: Any, factory: Callable[..., tuple[Array, Covariance]], mean: Any, **spreads: Any
) -> Any:
    """The Gaussian from `factory(mean, *spreads)`. The first of `spreads` sets the scales."""
    name, scales = next(iter(spreads.items()))
    if is_single(mean) and is_single(scales):
        return cls(*factory(mean, *spreads.values()))
    columns = frames.columns(mean, point=True)
    if name != "isotropic" and (own := frames.columns(scales, columns, point=True)):
        mean = checks.in_order("mean", mean, own) if columns else mean
        columns = own
    try:
        gaussian = cls(*factory(mean, *spreads.values()))
    except ValueError:
        # A variance that became zero can make the matrix look indefinite.
        _refuse_underflow(name, scales, checks.float_type([], []))
        raise
    _refuse_underflow(name, scales, gaussian.dtype)
    if narrowing.is_wider(exact := checks.as_array("mean", mean), gaussian.dtype):
        gaussian = rounding.checked_mean("mean", gaussian, exact)
    return gaussian.with_columns(columns) if columns and len(columns) == gaussian.dim else gaussian


def _refuse_underflow(name: str, scales: Any, dtype: np.dtype) -> None:
    scales = checks.as_array(name, scales)
    if not isinstance(scales, np.ndarray):
        return
    if name == "isotropic":
        name, scales = "variance", scales[..., None]
    elif name in _MATRICES and scales.ndim > 1:
        scales = scales.diagonal(0, -2, -1)
    narrowing.refuse_underflow(name, scales, dtype)


def is_data(value: Any) -> bool:
    """Whether `value` is numbers, rather than what JAX puts in their place, such as an axis."""
    return isinstance(value, float | list) or hasattr(value, "__array__")
