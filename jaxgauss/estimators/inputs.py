"""Checking data and weights, and rounding them to the working type without losing their spread."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks, host
from jaxgauss.kernels.engine import shards
from jaxgauss.kernels.engine.shards import Axes, WithRows


class Data(NamedTuple):
    """Rows x + origin, with x (..., n, p), weights (..., n) and origin (..., p)."""

    x: Array
    weights: Array | None
    origin: Any

    def leading(self) -> Any:
        """For `shards.program`."""
        parts: Any = WithRows(self.x.ndim - 2), WithRows(depth(self.weights)), depth(self.origin)
        return Data(*parts)

    def gathered(self, axes: Axes) -> "Data":
        """The rows of all the devices."""

        def join(a: Array, axis: int) -> Array:
            return jnp.concatenate(list(shards.stacked(a, axes)), axis)

        weights = None if self.weights is None else join(self.weights, -1)
        return Data(join(self.x, -2), weights, self.origin)


def depth(vectors: Any) -> int:
    """The number of batch axes of optional vectors, for which a number may stand."""
    return 0 if vectors is None else max(vectors.ndim - 1, 0)


def table(x: Any, weights: Any, *others: Any) -> tuple[Any, Any, np.dtype]:
    """`x` as (..., n, p) in the type that it came in, the weights, and the working type."""
    values = [x, *(value for value in (weights, *others) if value is not None)]
    arrays = [checks.as_array("x", x), *(checks.as_array("weights or mean", v) for v in values[1:])]
    dtype = checks.float_type(values, arrays)
    x = arrays[0][:, None] if arrays[0].ndim == 1 else arrays[0]
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(
            f"x must have shape (..., n, p) with p at least 1, but has shape {x.shape}"
        )
    if weights is None:
        return x, None, dtype
    weights = checks.as_vector("weights", arrays[1], x.shape[-2], "; give one for each row of x")
    checks.batch_shape(x=x.shape[:-2], weights=weights.shape[:-1])
    weights = checks.cast(weights, dtype)
    if not checks.is_traced(weights):
        valid = (weights >= 0) & (weights < np.inf)
        if not checks.is_traced(valid):
            checks.refuse("weights", {"are negative or not finite": ~valid.all(-1)})
    return x, weights, dtype


def is_wider(x: Any, dtype: np.dtype) -> bool:
    return isinstance(x, np.ndarray) and x.size > 0 and not np.can_cast(x.dtype, dtype)


def less(x: np.ndarray, origin: np.ndarray, dtype: np.dtype) -> Any:
    """x - origin, rounded only afterwards."""

    def subtract(x: np.ndarray, origin: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            np.subtract(x, origin, out=out, dtype=np.float64, casting="unsafe")

    return host.computed(subtract, dtype, x, origin.astype(np.float64))


def rounded(x: Any, weights: Any, dtype: np.dtype) -> Data:
    """If `x` is wider than `dtype`, its first usable entry in each column becomes the origin."""
    if not is_wider(x, dtype):
        return Data(checks.cast(x, dtype), weights, None)
    first = x[..., :1, :]
    live = None if weights is None or checks.is_traced(weights) else np.asarray(weights) > 0
    if live is not None or not np.isfinite(first).all():
        usable = np.isfinite(x) if live is None else np.isfinite(x) & live[..., None]
        index = usable.argmax(-2, keepdims=True)
        first = np.take_along_axis(np.broadcast_to(x, usable.shape), index, axis=-2)
    with np.errstate(over="ignore"):
        origin = np.nan_to_num(first.astype(dtype), nan=0, posinf=0, neginf=0)
    return Data(less(x, origin, dtype), weights, origin[..., 0, :])


def padded(x: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """With one row of weight zero if there are none, because the kernels need a row."""
    if x.shape[-2]:
        return x, weights
    batch = x.shape[:-2] if weights is None else weights.shape[:-1]
    return jnp.zeros((*x.shape[:-2], 1, x.shape[-1]), x.dtype), jnp.zeros((*batch, 1), x.dtype)


def row_weights(data: Data, missing: str) -> Array | None:
    """The weights, with NaN for an invalid one and with the rows that `missing` drops at zero."""
    weights = data.weights
    if weights is not None:
        weights = jnp.where(weights == 0, 0, jnp.where(weights > 0, weights, jnp.nan))
    if missing == "flag":
        return weights
    holes = jnp.isnan(data.x)
    dropped = holes.any(-1) if missing == "drop" else holes.all(-1)
    if weights is None:
        return (~dropped).astype(data.x.dtype)
    dropped, weights = jnp.broadcast_arrays(dropped, weights)
    return jnp.where(dropped, 0, weights)
