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

_CONSTANT = 1024 * float(np.finfo(np.float64).eps)
_MATRICES = ("cov", "precision", "lower")
_TINY = float(np.finfo(np.float32).tiny)


def built(
    cls: Any, factory: Callable[..., tuple[Array, Covariance]], mean: Any, **given: Any
) -> Any:
    """The Gaussian from `factory(mean, *given)`. The first of `given` sets the scales."""
    name, scales = next(iter(given.items()))
    if is_single(mean) and is_single(scales):
        return cls(*factory(mean, *given.values()))
    columns = frames.columns(mean, point=True)
    if name != "isotropic" and (own := frames.columns(scales, columns, point=True)):
        mean = checks.in_order("mean", mean, own) if columns else mean
        columns = own
    exact, own = checks.as_array("mean", mean), _own_scales(name, scales)
    least = 0 if own is None or own.size == 0 else float(own.min())
    # Before the factory, to which a variance that became zero may look like an indefinite matrix.
    if own is not None and not least >= _TINY:
        label = "variance" if name == "isotropic" else name
        dtype = checks.float_type([mean, scales], [exact, checks.as_array(label, scales)])
        narrowing.refuse_underflow(label, own, dtype)
    gaussian = cls(*factory(mean, *given.values()))
    deviation = {"lower": least, "precision": 0}.get(name, max(least, 0) ** 0.5)
    if narrowing.is_wider(exact, gaussian.dtype) and not rounding.is_harmless(exact, deviation):
        if own is not None and name in ("cov", "variance"):
            gaussian = _with_constants(gaussian, factory, exact, own, given)
        gaussian = rounding.checked_mean("mean", gaussian, exact)
    return gaussian.with_columns(columns) if columns and len(columns) == gaussian.dim else gaussian


def _with_constants(
    gaussian: Any,
    factory: Callable[..., Any],
    mean: Any,
    variances: np.ndarray,
    given: Any,
) -> Any:
    """`gaussian`, or the same with zero for each variance that is only the rounding of float64.

    NumPy gives a constant column such a variance, because its mean is not quite the constant.
    """
    constant = variances <= (_CONSTANT * checks.fetched(mean)) ** 2
    if not (constant & (variances > 0)).any():
        return gaussian
    (name, scales), *others = given.items()
    constant = constant[..., None] | constant[..., None, :] if name == "cov" else constant
    scales = np.where(constant, 0, checks.as_array(name, scales))
    return type(gaussian)(*factory(mean, scales, *(value for _, value in others)))


def _own_scales(name: str, scales: Any) -> np.ndarray | None:
    """The variances or the matrix's diagonal, (..., p or 1), if they are on the host."""
    scales = checks.as_array("variance" if name == "isotropic" else name, scales)
    if not isinstance(scales, np.ndarray):
        return None
    if name in _MATRICES and scales.ndim > 1:
        return scales.diagonal(0, -2, -1)
    return scales[..., None] if name == "isotropic" else scales


def is_data(value: Any) -> bool:
    """Whether `value` is numbers, rather than what JAX puts in their place, such as an axis."""
    return isinstance(value, float | list) or hasattr(value, "__array__")
