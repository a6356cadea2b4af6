"""Checking the arguments that are not data: counts, choices, coordinates and axis names."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgauss.checks import frames
from jaxgauss.checks.arrays import is_traced
from jaxgauss.checks.faults import SHOWN


class CoordinateError(ValueError, IndexError):
    """A list of coordinates that does not suit the Gaussian."""


def sample_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Sequence) else [shape]
    return tuple(whole_number("each length in shape", length, 0) for length in lengths)


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """A static integer, such as one that sets a shape."""
    if is_traced(value) or np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer that is not traced, but is {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} is {value:,}, above the limit of {most:,}")
    return int(value)


def option(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def coordinates(indices: Any, size: int, columns: frames.Columns = None) -> tuple[int, ...]:
    """Distinct positions in range(size), from integers, a slice, a mask or names in `columns`."""
    if isinstance(indices, slice):
        return tuple(range(size)[indices])
    if is_traced(indices):
        raise TypeError(
            "indices set the result's shape, so they cannot be traced;"
            " pass a list or a NumPy array, or mark the argument static"
        )
    array = np.atleast_1d(np.asarray(indices))
    if columns and array.ndim == 1 and array.dtype.kind in "UO":
        if unknown := [name for name in array.tolist() if columns.count(name) != 1]:
            raise CoordinateError(
                f"indices {frames.listed(unknown)} do not each name one of the columns"
                f" {frames.listed(columns)}"
            )
        array = np.array([columns.index(name) for name in array.tolist()])
    if array.dtype == bool and array.shape == (size,):
        return tuple(np.flatnonzero(array).tolist())
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a list of integers or a mask of length {size}, but are {indices!r}"
        )
    listed = array.tolist()
    if outside := [index for index in listed if not -size <= index < size]:
        raise CoordinateError(
            f"indices {outside[:SHOWN]} are out of range for a Gaussian of dimension {size}"
        )
    chosen = tuple(index % size for index in listed)
    if len(set(chosen)) < len(chosen):
        raise CoordinateError(f"indices must be distinct, but {listed} repeats a coordinate")
    return chosen


def axis_names(axis_name: Any) -> tuple[Hashable, ...]:
    """The mapped axes that `axis_name` names, which must be those of an enclosing map."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if axis_name is None:
        return ()
    try:
        jax.lax.axis_size(names)
    except NameError:
        raise ValueError(
            f"axis_name {axis_name!r} is not an axis of an enclosing shard_map or vmap;"
            " outside them, sharded rows need no axis_name"
        ) from None
    return names
