"""Checking data and weights, and the form in which the compiled fits take them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.engine import shards
from jaxgauss.engine.shards import Axes, WithRows
from jaxgauss.engine.spans import MOST_ROWS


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


class Table(NamedTuple):
    """Rows (..., n, p) and weights (..., n) as they came, and the working type."""

    x: Any
    weights: Any
    dtype: np.dtype
    columns: frames.Columns

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the fitted means."""
        own = () if self.weights is None else self.weights.shape[:-1]
        return (*checks.batch_shape(x=self.x.shape[:-2], weights=own), self.x.shape[-1])


def table(x: Any, weights: Any, mean: Any = None) -> Table:
    """A masked weight leaves its row out. A known `mean` has a say in the working type."""
    rows, own = checks.as_array("x", x), None
    values, arrays = [x], [rows]
    if weights is not None:
        own = checks.as_array("weights", weights, fill=0)
        values, arrays = [*values, weights], [*arrays, own]
    if mean is not None:
        values, arrays = [*values, mean], [*arrays, checks.as_array("mean", mean)]
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim < 2 or rows.shape[-1] == 0:
        raise ValueError(
            f"x must have shape (..., n, p) with p at least 1, but has shape {rows.shape}"
        )
    if own is not None:
        own = checks.as_vector("weights", own, rows.shape[-2], "; give one for each row of x")
        checks.batch_shape(x=rows.shape[:-2], weights=own.shape[:-1])
        if not checks.is_traced(own) and own.dtype != bool:
            valid = (own >= 0) & (own < np.inf) if own.dtype.kind not in "iu" else own >= 0
            if not checks.is_traced(valid):
                checks.refuse("weights", {"are negative or not finite": ~valid.all(-1)})
    return Table(rows, own, checks.float_type(values, arrays), frames.columns(x))


def check_rows(count: int, holder: str, advice: str) -> None:
    if count > MOST_ROWS:
        raise ValueError(f"{holder} has {count:,} rows, above the limit of {MOST_ROWS:,}; {advice}")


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
