"""The points, masks, limits and values that the methods of Gaussians and mixtures take.

Each function matches columns by name, converts, checks shapes and judges the rounding. It also
returns the model, in which a traced member has become NaN if rounding would have falsified it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.checks.faults import USE_FLOAT64
from jaxgauss.checks.points import dataset_shaped, point_shaped, read
from jaxgauss.distributions import rounding


class Points(NamedTuple):
    model: Any
    x: Array
    observed: Array | None


def _is_clear(gaussian: Any, x: Array, strict: bool) -> bool:
    """By the cheap tests alone, whose results a Gaussian caches."""
    return (not strict and rounding.is_harmless(x, gaussian._least_pivot)) or not gaussian._suspect


class Limits(NamedTuple):
    high: Array
    low: Array | None
    lost: Any
    """What rounding took from high - low, if anything is known of it."""


def _judged(
    name: str, model: Any, exact: Any, x: Array, placed: Callable[[Any], Any], *, strict: bool
) -> Any:
    """`model`, given that `exact` was rounded to `x`. `placed` makes points (..., p) of them."""
    if exact is x or not narrowing.is_wider(exact, x.dtype):
        return model
    gaussian = getattr(model, "components", model)
    if gaussian._collapsed or (not checks.is_traced(gaussian) and _is_clear(gaussian, x, strict)):
        return model
    exact = placed(checks.fetched(exact).reshape(x.shape))
    if gaussian is model:
        return rounding.checked_points(name, model, exact, strict=strict)
    components = rounding.checked_points(name, gaussian, exact[..., None, :], strict=strict)
    return replace(model, components=components)


def points(model: Any, given: Any, observed: Any = None) -> Points:
    exact, x = read("x", given, model.columns, model.dtype)
    x, mask = point_shaped(x, model), None
    if observed is not None:
        mask = checks.as_mask(observed, x, model, frames.columns(given, model.columns, point=True))

    def seen(exact: np.ndarray) -> np.ndarray:
        known = mask is not None and not checks.is_traced(mask)
        return np.where(checks.fetched(mask), exact, np.nan) if known else exact

    return Points(_judged("x", model, exact, x, seen, strict=True), x, mask)


def datasets(model: Any, given: Any) -> tuple[Any, Array]:
    exact, x = read("x", given, model.columns, model.dtype, point=False)
    x = dataset_shaped(x, model)

    def rows_first(exact: np.ndarray) -> np.ndarray:
        depth = max(len(model.batch_shape) + 2 - exact.ndim, 0)
        return np.moveaxis(exact[(None,) * depth], -2, 0)

    return _judged("x", model, exact, x, rows_first, strict=True), x


def incomplete(model: Any, given: Any, name: str = "x") -> tuple[Any, Array]:
    """Points to condition on, in which NaN is a missing entry."""
    exact, x = read(name, given, model.columns, model.dtype)
    x = point_shaped(refusing_overflow(name, exact, x), model)
    return _judged(name, model, exact, x, lambda a: a, strict=False), x


def refusing_overflow(name: str, exact: Any, x: Array) -> Array:
    """A point at infinity has a density, but nothing can be conditioned on it."""
    if exact is not x and isinstance(x, np.ndarray) and np.isinf(x).any():
        checks.cast(exact, x.dtype, name)
    return x


def values(model: Any, indices: Any, given: Any) -> tuple[Any, tuple[int, ...], Array]:
    """For `condition`: the model, the coordinates and their values."""
    known = checks.coordinates(indices, model.dim, model.columns)
    if len(known) == model.dim:
        raise checks.CoordinateError(f"indices name all {model.dim} coordinates; leave one free")
    exact, x = read("values", given, taken(model.columns, known), model.dtype)
    x = refusing_overflow("values", exact, x)
    x = checks.as_vector("values", x, len(known), "; give one for each index")
    checks.batch_shape(model=model.batch_shape, values=x.shape[:-1])

    def among_all(exact: np.ndarray) -> np.ndarray:
        point = np.full((*exact.shape[:-1], model.dim), np.nan)
        point[..., list(known)] = exact
        return point

    return _judged("values", model, exact, x, among_all, strict=False), known, x


def taken(columns: frames.Columns, kept: Any) -> frames.Columns:
    return columns and tuple(columns[index] for index in kept)


def limits(model: Any, upper: Any, lower: Any) -> tuple[Any, Limits]:
    """For `cdf`: the model and the box."""
    model, x, _ = points(model, upper)
    if lower is None:
        return model, Limits(x, None, None)
    like = frames.columns(upper, model.columns, point=True)
    exact = checks.in_order("lower", lower, model.columns or like, like=like)
    low = checks.cast(exact, checks.float_type([lower], [exact], x.dtype))
    if low.ndim:
        checks.as_vector("lower", low, model.dim, "; give one limit for each coordinate")
        checks.batch_shape(model=model.batch_shape, x=x.shape[:-1], lower=low.shape[:-1])

    def as_point(exact: np.ndarray) -> np.ndarray:
        return np.broadcast_to(exact, (*exact.shape[:-1], model.dim))

    model = _judged("lower", model, exact, low, as_point, strict=True)
    high = checks.in_order("x", upper, model.columns)
    wide = narrowing.is_wider(high, low.dtype) or narrowing.is_wider(exact, low.dtype)
    lost = None
    if wide and not checks.is_traced(x, low):
        lost = _lost_widths(checks.fetched(high), checks.fetched(exact), low.dtype)
    return model, Limits(x, low if low.ndim else low[None], lost)


def _lost_widths(high: np.ndarray, low: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A narrow box's probability is proportional to its widths, whatever the spread."""
    with np.errstate(all="ignore"):
        width = np.atleast_1d(np.subtract(high, low, dtype=float))
        held = np.subtract(high.astype(dtype), low.astype(dtype), dtype=float)
        held = np.where(abs(held) < np.finfo(dtype).tiny, 0, held)
        lost = np.where(np.isfinite(held), width - held, 0)
        change = lost / width
    faults = (width > 0).all(-1) & (np.nansum(change**2, -1) > (2 * rounding.LIMIT) ** 2)
    cause = {f"and x are too close together for {dtype}": faults}
    checks.refuse("lower", cause, f"; widen the box, {USE_FLOAT64}")
    return lost.astype(dtype)
