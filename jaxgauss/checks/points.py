"""Points and masks, in the order of a model's columns and with shapes that suit its batch."""

from typing import Any

import numpy as np
from jax import Array

from jaxgauss.checks import frames
from jaxgauss.checks.arrays import as_array, cast, float_type, is_single
from jaxgauss.checks.shapes import as_vector, batch_shape


def in_order(
    name: str,
    value: Any,
    columns: frames.Columns,
    *,
    like: frames.Columns = None,
    point: bool = True,
    fill: Any = np.nan,
) -> Any:
    """`as_array`, with the last axis in the order of `columns` if both sides have names.

    A `value` without names is taken to have those in `like`.
    """
    given = (frames.columns(value, columns, point=point) if columns else None) or like
    order, array = frames.order(name, given, columns), as_array(name, value, fill)
    return array if order is None or array.shape[-1:] != (len(order),) else array[..., order]


def read(
    name: str, value: Any, columns: frames.Columns, *dtypes: Any, point: bool = True
) -> tuple[Any, Array]:
    """`value` in order, as it came and in the working type. Too large a number becomes ±inf."""
    if is_single(value) and np.float64 not in dtypes:
        return value, value
    array = in_order(name, value, columns, point=point)
    return array, cast(array, float_type([value], [array], *dtypes))


def point_shaped(x: Array, model: Any) -> Array:
    x = as_vector("x", x, model.dim, "; the coordinates go on the last axis")
    advice = "; score_samples scores one dataset with each member of the batch"
    batch_shape(advice, model=model.batch_shape, x=x.shape[:-1])
    return x


def dataset_shaped(x: Array, model: Any) -> Array:
    """`x` (..., n, p), with one dataset for each member of the batch of `model`."""
    x = x[:, None] if x.ndim == 1 and model.dim == 1 else x
    if x.ndim < 2 or x.shape[-1] != model.dim:
        raise ValueError(
            f"x must have shape (..., n, {model.dim}), but has shape {x.shape};"
            " log_prob scores single points"
        )
    batch_shape(model=model.batch_shape, x=x.shape[:-2])
    return x


def as_mask(
    observed: Any, x: Array, model: Any, like: frames.Columns = None, name: str = "x"
) -> Array | None:
    """A mask for the points `x`, which came with the columns `like`. A missing entry is false."""
    if observed is None:
        return None
    mask = in_order("observed", observed, model.columns or like, like=like, fill=False)
    if mask.dtype != bool:
        raise TypeError(
            f"observed must be a boolean mask like {name}, but its type is {mask.dtype}"
        )
    mask = as_vector("observed", mask, model.dim)
    batch_shape("", model=model.batch_shape, **{name: x.shape[:-1]}, observed=mask.shape[:-1])
    return mask
