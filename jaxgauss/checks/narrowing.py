"""What input loses when it is wider than the working type, and how to lose less."""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxgauss import host
from jaxgauss.checks.arrays import cast
from jaxgauss.checks.faults import USE_FLOAT64, fetched, refuse
from jaxgauss.unstable import Tracer


def is_wider(x: Any, dtype: np.dtype) -> bool:
    """Whether the array `x` can be looked at, and may hold numbers that `dtype` does not."""
    return x.dtype != dtype and not (isinstance(x, Tracer) or np.can_cast(x.dtype, dtype))


def difference(a: np.ndarray, b: np.ndarray, dtype: np.dtype, out_of_range: Any = None) -> Any:
    """a - b, rounded only afterwards. `out_of_range` is called if it overflows or underflows."""
    action = "call" if out_of_range else "ignore"

    def subtract(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(over=action, under=action, invalid="ignore", call=out_of_range):
            np.subtract(a, b, out=out, dtype=np.float64, casting="unsafe")

    return host.computed(subtract, dtype, a, b.astype(np.float64, copy=False))


def lost(x: Any, dtype: np.dtype) -> np.ndarray:
    """x less its rounded value, or zero where that is not finite."""
    x = fetched(x)
    error = difference(x, np.asarray(cast(x, dtype)), dtype)
    return np.where(np.isfinite(error), error, 0)


def less(a: Any, b: Any, dtype: np.dtype) -> Array:
    """a - b in `dtype`, with the digits of both. Either may be traced."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return difference(a, b, dtype)
    depth = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (depth - x.ndim) + x.shape) for x in (a, b))
    gap = cast(a, dtype) - cast(b, dtype)
    for x, sign in (a, 1), (b, -1):
        if is_wider(x, dtype) and (error := lost(x, dtype)).any():
            # Without the barrier, XLA would add the two parts of a constant together again.
            gap = lax.optimization_barrier(gap) + sign * error
    return gap


def refuse_underflow(name: str, scales: Any, dtype: np.dtype) -> None:
    """Raise if rounding would turn one of `scales` (..., k), such as variances, into zero."""
    if isinstance(scales, np.ndarray) and scales.dtype.kind == "f" and is_wider(scales, dtype):
        size = abs(np.atleast_1d(scales))
        if (small := size < np.finfo(dtype).tiny).any():
            cause = {f"is too small for {dtype}": (small & (size > 0)).any(-1)}
            refuse(name, cause, f"; rescale it, {USE_FLOAT64}")
