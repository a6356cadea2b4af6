"""The values and the column names of pandas, polars and Arrow tables, through Narwhals."""

from collections.abc import Hashable, Iterable
from typing import Any

import narwhals as nw
import numpy as np
from jax import Array

from jaxgauss.checks.faults import SHOWN

Columns = tuple[Hashable, ...] | None

_NOT_TABLES = (np.ndarray, float, int, list, tuple, type(None), np.generic, Array)


def wrapped(value: Any) -> Any:
    """`value` as a Narwhals frame or series, or None if it is neither."""
    if isinstance(value, _NOT_TABLES):
        return None
    # Narwhals knows Arrow's tables and chunked arrays, but not the pieces that they are made of.
    if arrow := nw.dependencies.get_pyarrow():
        value = arrow.table(value) if isinstance(value, arrow.RecordBatch) else value
        value = arrow.chunked_array([value]) if isinstance(value, arrow.Array) else value
    # It also refuses the repeated names that pandas allows.
    if nw.dependencies.is_pandas_like_dataframe(value) and not value.columns.is_unique:
        value = value.set_axis(range(value.shape[1]), axis=1)
    table = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError("a lazy frame holds no values yet; collect it first")
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def is_frame(table: Any) -> bool:
    return isinstance(table, nw.DataFrame)


def entries(series: Any) -> np.ndarray:
    """The entries of a Narwhals series, with its nulls masked."""
    kind = series.dtype
    if kind.is_temporal() or kind == nw.String:
        raise TypeError(f"its type is {kind}")
    if not series.null_count():
        return series.to_numpy()
    known = series.drop_nulls().to_numpy()
    values = np.ma.masked_all((len(series), *known.shape[1:]), known.dtype)
    values[~series.is_null().to_numpy()] = known
    return values


def block(frame: Any) -> np.ndarray | None:
    """A Narwhals frame as one array, often with no copy, if its columns are all plain numbers."""
    kinds = frame.schema.dtypes()
    if not all(kind.is_numeric() for kind in kinds):
        return None
    values = frame.to_numpy() if kinds else np.empty(frame.shape)
    return None if values.dtype == object else values


def _labels(value: Any, frame: Any) -> tuple[Hashable, ...]:
    """Those of pandas come from `value` itself, since `wrapped` replaces repeated ones."""
    pandas = frame.implementation.is_pandas_like() and frame is not value
    return tuple(value.columns.tolist() if pandas else frame.columns)


def columns(value: Any, known: Columns = None, *, point: bool = False) -> Columns:
    """The names along the last axis of `value`, or None if it has none.

    A pandas series that stands for one `point` is named by its index, if that holds strings. Labels
    that may be no more than positions count as names only if they are the `known` ones.
    """
    while isinstance(value, list | tuple) and value:
        value, point = value[0], True
    if (table := wrapped(value)) is None:
        return None
    if is_frame(table):
        labels = _labels(value, table)
        named = labels != tuple(range(len(labels)))
    elif point and (index := nw.maybe_get_index(table)) is not None:
        labels = tuple(index.tolist())
        named = all(isinstance(label, str) for label in labels)
    else:
        return None
    return labels if labels and (named or set(labels) == set(known or ())) else None


def rows(value: Any) -> Columns:
    """The names of a pandas frame's rows, if its index holds strings."""
    table = wrapped(value)
    index = nw.maybe_get_index(table) if is_frame(table) else None
    labels = () if index is None else tuple(index.tolist())
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def checked(names: Any, size: int) -> Columns:
    """Names that a user gives for `size` coordinates. An empty list stands for none."""
    if names is None:
        return None
    names = names.tolist() if isinstance(names, np.ndarray) else names
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"columns must be a list of names, but is {names!r}")
    # NumPy stores the tuples of a pandas MultiIndex as rows.
    names = tuple(tuple(name) if isinstance(name, list) else name for name in names)
    if len(names) not in (0, size):
        raise ValueError(f"columns must be {size} names, one for each coordinate: {listed(names)}")
    return names or None


def listed(names: Iterable[Hashable]) -> str:
    names = list(names)
    more = f" and {len(names) - 2 * SHOWN:,} more" if len(names) > 2 * SHOWN else ""
    return f"{names[: 2 * SHOWN]}{more}"


def order(name: str, given: Columns, wanted: Columns) -> list[int] | None:
    """Where each of `wanted` lies among `given`. None if they agree, or if either has no names."""
    if given is None or wanted is None or given == wanted:
        return None
    places, asked = {label: place for place, label in enumerate(given)}, set(wanted)
    faults = {
        "lacks": [label for label in wanted if label not in places],
        "also has": [label for label in given if label not in asked],
    }
    found = [f"{words} {listed(labels)}" for words, labels in faults.items() if labels]
    if found or not len(given) == len(places) == len(wanted):
        fault = " and ".join(found) or f"has {listed(given)}, and a repeated name matches no column"
        raise ValueError(f"{name} must have the columns {listed(wanted)}, but {fault}")
    return [places[label] for label in wanted]
