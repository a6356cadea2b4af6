"""Rounding data and weights to the working type, without losing their spread or their ratios.

An origin is subtracted from wide data first, and extreme weights are scaled by a power of two.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.checks.narrowing import difference, is_wider, lost
from jaxgauss.engine import shards
from jaxgauss.estimators.inputs import Data, Table, check_rows
from jaxgauss.estimators.membership import BATCHED, Batched, Membership


class Source(NamedTuple):
    """What a fit must still be told of the input, once it is computed from the rounded `Data`."""

    columns: frames.Columns = None
    exponent: Any = None
    """For each dataset, the weights were divided by two to this power, which is even."""
    out_of_range: Any = None
    """Whether a column's deviations overflowed or underflowed, for each dataset."""


def rounded(
    table: Table, missing: str, axes: shards.Axes, members: Membership = BATCHED
) -> tuple[Data, Source]:
    x, weights, dtype, columns = table
    check_rows(x.shape[-2], "x", "use fit_stream, or merge the Moments of its parts")
    if not x.size:
        return Data(checks.cast(x, dtype), _cast(weights, dtype), None), Source(columns)
    if isinstance(x, Array) and is_wider(x, dtype):
        # Integers on a device stay there if float32 holds them all.
        with jax.ensure_compile_time_eval():
            x = checks.fetched(x) if max(int(x.max()), -int(x.min())) > 2**24 else x
    with np.errstate(all="ignore"):
        weights, exponent = _scaled(x, weights, dtype, missing, members)
        source = Source(columns, exponent)
        if not (isinstance(x, np.ndarray) and is_wider(x, dtype)):
            return Data(checks.cast(x, dtype), weights, None), source
        if checks.is_traced(weights, members):
            return _centred_on_device(x, weights, dtype, missing, members, axes), source
        known, faults = None if weights is None else checks.fetched(weights), []
        origin = _origin(x, known, missing, members).astype(dtype)
        origin = np.nan_to_num(origin, copy=False, posinf=0, neginf=0)
        gaps = difference(x, members.to_rows(origin), dtype, lambda *_: faults.append(True))
        if faults:
            sizes = np.where(_votes(x, known, missing) > 0, abs(x - members.to_rows(origin)), 0)
            peak, limits = members.peak(np.nan_to_num(sizes, posinf=0)), np.finfo(dtype)
            outside = (peak > limits.max) | ((peak > 0) & (peak < limits.tiny / limits.eps))
            source = source._replace(out_of_range=outside.any(-1))
    return Data(gaps, weights, origin), source


def _cast(weights: Any, dtype: np.dtype) -> Any:
    return None if weights is None else checks.cast(weights, dtype)


def _votes(x: np.ndarray, weights: Any, missing: str) -> Any:
    """How much each entry counts, (..., n, 1 or p)."""
    counted = np.isfinite(x)
    counted = counted if missing == "em" else counted.all(-1, keepdims=True)
    if weights is None:
        return counted.astype(float)
    xp: Any = jnp if checks.is_traced(weights) else np
    return xp.where(*xp.broadcast_arrays(counted, weights[..., None]), 0)


def _mean(x: Any, votes: Any, members: Membership, axes: shards.Axes = ()) -> Any:
    total, weight = (members.total(votes, a) for a in (x, np.ones(x.shape[-2], x.dtype)[:, None]))
    total, weight = shards.total((total, weight), axes)
    return total / (jnp.broadcast_to(weight, total.shape) if checks.is_traced(total) else weight)


def _origin(x: np.ndarray, weights: Any, missing: str, members: Membership) -> np.ndarray:
    """A point (..., p) among the rows that count."""
    if weights is None and isinstance(members, Batched):
        # The median of three rows is not moved by an outlier, and takes no pass over the data.
        a, b, c = (x[..., row, :].astype(np.float32) for row in (0, x.shape[-2] // 2, -1))
        origin = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    else:
        votes = np.ones(x.shape[-2]) if weights is None else weights.astype(float)
        origin = _mean(x, votes[..., None], members)
    # A NaN in any row that was used shows in the origin, even under a weight of zero.
    if np.isfinite(origin).all() or np.isfinite(x).all():
        return origin
    votes = _votes(x, weights, missing)
    return _mean(np.where(np.isfinite(x), x, 0), votes.astype(float), members)


def _centred_on_device(
    x: np.ndarray,
    weights: Any,
    dtype: np.dtype,
    missing: str,
    members: Membership,
    axes: shards.Axes,
) -> Data:
    """Only the device knows which rows count, so it gets x in two parts that add up to it."""
    high: Any = checks.cast(x, dtype)
    votes = _votes(np.asarray(high), weights, missing).astype(dtype)
    origin = _mean(jnp.where(np.isfinite(high), high, 0), jnp.asarray(votes), members, axes)
    origin = lax.stop_gradient(jnp.nan_to_num(origin, posinf=0, neginf=0))
    high, low, centre = jnp.broadcast_arrays(high, lost(x, dtype), members.to_rows(origin))
    # Without the barrier, XLA would add the two parts together again.
    return Data(lax.optimization_barrier(high - centre) + low, weights, origin)


def _scaled(x: Any, weights: Any, dtype: np.dtype, missing: str, members: Membership) -> Any:
    """The weights in `dtype`, and the exponents by which they were scaled, or None.

    Tiny weights stay below 1 and huge ones far above, so that `ddof` still means the same.
    """
    if not isinstance(weights, np.ndarray) or weights.dtype.kind != "f" or not weights.size:
        return _cast(weights, dtype), None
    limit = np.finfo(dtype).maxexp // 4
    least, most = np.float64(2.0**-limit), np.float64(2.0**limit)
    if weights.max() <= most and not ((weights < least) & (weights > 0)).any():
        return _cast(weights, dtype), None
    votes: Any = weights[..., None].astype(float)
    traced = checks.is_traced(members)
    if missing != "flag" and not checks.is_traced(x):
        holes = np.isnan(checks.fetched(x))
        dropped = (holes.any if missing == "drop" else holes.all)(-1, keepdims=True)
        votes = np.where(dropped, 0, votes)
    members = BATCHED if traced else members
    power = np.frexp(members.peak(votes))[1]
    exponent = np.select([power < -limit, power > limit], [power + 2, power - limit]) // 2 * 2
    # A row outside every group may have any weight, which must still stay finite.
    scaled = np.minimum(np.ldexp(votes, -members.to_rows(exponent)), 4 * most)[..., 0]
    return _cast(scaled, dtype), exponent[..., 0].astype(dtype) if exponent.any() else None
