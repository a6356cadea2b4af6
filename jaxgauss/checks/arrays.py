"""Reading whatever users pass as an array of real numbers, and choosing its type."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jax import Array

from jaxgauss import host
from jaxgauss.checks import frames
from jaxgauss.checks.faults import USE_FLOAT64
from jaxgauss.unstable import Tracer

_SINGLE = np.dtype(np.float32)


def is_traced(*values: Any) -> bool:
    """Whether any of `values` is under a JAX transformation, and so cannot be looked at."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


@lru_cache(64)
def _is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def as_array(name: str, value: Any, fill: Any = np.nan) -> Any:
    """A JAX or NumPy array of real numbers, in the precision that it came in.

    Entries that are masked, None or null become `fill`.
    """
    if isinstance(value, Array) or (type(value) is np.ndarray and value.dtype != object):
        array = value
    elif (table := frames.wrapped(value)) is not None and frames.is_frame(table):
        array = _of_frame(name, table, fill)
    else:
        value = _with_parts_read(name, value, fill) if isinstance(value, list | tuple) else value
        try:
            array = _filled(value if table is None else frames.entries(table), fill)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not (_is_floating(array.dtype) or getattr(array.dtype, "kind", "") in tuple("iub")):
        raise TypeError(f"{name} must hold real numbers, but its type is {array.dtype}")
    return array


def _of_frame(name: str, frame: Any, fill: Any) -> np.ndarray:
    if (values := frames.block(frame)) is not None:
        return values
    parts = [as_array(f"column {c.name!r} of {name}", c, fill) for c in frame.iter_columns()]
    return np.column_stack(parts)


def _with_parts_read(name: str, parts: Any, fill: Any) -> Any:
    """A nested list, in which NumPy will not overlook a mask or the order of a frame's columns."""
    level = parts
    while (kinds := set(map(type, level))) and kinds <= {list, tuple}:
        level = list(chain.from_iterable(level))
    plain = Number, np.generic, Array, Tracer, str, type(None)
    if all(kind is np.ndarray or issubclass(kind, plain) for kind in kinds):
        return parts
    wanted = frames.columns(parts)

    def read(part: Any) -> Any:
        order = frames.order(name, frames.columns(part, wanted, point=True), wanted)
        array = as_array(name, part, fill)
        return array if order is None else array[..., order]

    absent = _absent()
    return [fill if id(part) in absent else read(part) for part in parts]


def _absent() -> set[int]:
    """The identities of the objects that stand for a missing entry."""
    return {id(None), id(np.ma.masked), id(getattr(nw.dependencies.get_pandas(), "NA", None))}


def _filled(value: Any, fill: Any) -> np.ndarray:
    array = np.asanyarray(value)
    if np.ma.is_masked(array):
        data = np.ma.getdata(array)
        if data.dtype == np.uint64 and fill < 0:
            # NumPy has no integer type for both, and would take floats.
            data = data.clip(max=2**63 - 1).astype(np.int64)
        array = np.where(np.ma.getmaskarray(array), fill, data)
    if array.dtype != object or value is None:
        return np.asarray(array)
    absent = _absent()
    entries = [fill if id(entry) in absent else entry for entry in array.flat]
    if any(issubclass(kind, str | bytes) for kind in set(map(type, entries))):
        raise TypeError("it holds strings")
    array = np.array(entries).reshape(array.shape)
    return array.astype(float) if array.dtype == object else array


def float_type(values: Sequence[Any], arrays: Sequence[Any], *others: Any) -> np.dtype:
    """The widest floating-point type among `others` and the arrays, and at least float32.

    Python numbers, lists and integer arrays adopt it. If nothing sets it, it is JAX's default.
    """
    types = [
        array.dtype
        for value, array in zip(values, arrays, strict=True)
        if _is_floating(array.dtype)
        and not isinstance(value, float | list | tuple)
        and not getattr(value, "weak_type", False)
    ]
    sizes = [np.dtype(dtype).itemsize for dtype in [*types, *others]]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def is_single(a: Any) -> bool:
    """Whether `a` is a float32 array that needs no conversion. Small calls depend on this."""
    ready = type(a) is np.ndarray or (isinstance(a, Array) and not a.weak_type)
    return ready and a.dtype == _SINGLE


def as_floats(*others: Any, **named: Any) -> list[Array]:
    """The named values as arrays of one floating-point type, no narrower than any in `others`."""
    values = list(named.values())
    if all(map(is_single, values)) and np.float64 not in others:
        return values
    arrays = [as_array(name, value) for name, value in named.items()]
    dtype = float_type(values, arrays, *others)
    return [cast(array, dtype, name) for name, array in zip(named, arrays, strict=True)]


def cast(array: Any, dtype: np.dtype, name: str | None = None) -> Array:
    """`array` in `dtype`. Too large a number is an error if it has a `name`, or else ±inf."""
    if not isinstance(array, np.ndarray):
        return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)
    if array.dtype.itemsize <= dtype.itemsize:
        return host.converted(array, dtype)  # pyright: ignore[reportReturnType]

    def copy(part: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(over="raise" if name else "ignore", under="ignore"):
            np.copyto(out, part, "unsafe")

    try:
        return host.computed(copy, dtype, array)  # pyright: ignore[reportReturnType]
    except FloatingPointError:
        raise ValueError(f"{name} is too large for {dtype}; rescale it, {USE_FLOAT64}") from None
