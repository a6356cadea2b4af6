"""Turning what users pass into arrays, and saying clearly what is wrong with it."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.experimental import multihost_utils

from jaxgauss import host

_SHOWN = 5
_SINGLE = np.dtype(np.float32)
_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)


class CoordinateError(ValueError, IndexError):
    """A list of coordinates that does not suit the Gaussian."""


def is_traced(*values: Any) -> bool:
    """Whether any of `values` is under a JAX transformation, and so cannot be looked at."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


@lru_cache(64)
def _is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def as_array(name: str, value: Any) -> Any:
    """A JAX or NumPy array of real numbers, in the precision that it came in."""
    if isinstance(value, Array):
        array = value
    elif isinstance(value, list | tuple) and value and is_traced(value[0], value[-1]):
        array = jnp.asarray(value)
    else:
        try:
            array = np.asanyarray(value)
            if array.dtype == object and value is not None:
                # pandas has its own marker for a missing entry.
                missing = getattr(value, "isna", lambda: False)()
                array = np.asarray(np.where(missing, np.nan, array), dtype=float)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not (_is_floating(array.dtype) or getattr(array.dtype, "kind", "") in tuple("iub")):
        raise TypeError(f"{name} must hold real numbers, but its type is {array.dtype}")
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(array), np.nan, array.data)
    return np.asarray(array) if isinstance(array, np.ndarray) else array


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


def _is_single(a: Any) -> bool:
    """Whether `a` is a float32 array that needs no conversion. Small calls depend on this."""
    ready = type(a) is np.ndarray or (isinstance(a, Array) and not a.weak_type)
    return ready and a.dtype == _SINGLE


def as_floats(*others: Any, **named: Any) -> list[Array]:
    """The named values as arrays of one floating-point type, no narrower than any in `others`."""
    values = list(named.values())
    if all(map(_is_single, values)) and np.float64 not in others:
        return values
    arrays = [as_array(name, value) for name, value in named.items()]
    dtype = float_type(list(named.values()), arrays, *others)
    return [cast(array, dtype) for array in arrays]


def cast(array: Any, dtype: np.dtype) -> Array:
    if isinstance(array, np.ndarray):
        return host.converted(array, dtype)  # pyright: ignore[reportReturnType]
    return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)


def as_vector(name: str, array: Array, size: int, advice: str = "") -> Array:
    """`array`, which must be (..., size). A number serves as a vector of length one."""
    if array.ndim == 0 and size == 1:
        return array[None]
    if array.shape[-1:] != (size,):
        raise ValueError(
            f"{name} must have shape (..., {size}), but has shape {array.shape}{advice}"
        )
    return array


def as_points(x: Any, model: Any) -> Array:
    """`x` (..., p), which must broadcast against the batch of the distribution `model`."""
    (x,) = as_floats(model.dtype, x=x)
    x = as_vector("x", x, model.dim, "; the coordinates go on the last axis")
    advice = "; score_samples scores one dataset with each member of the batch"
    batch_shape(advice, model=model.batch_shape, x=x.shape[:-1])
    return x


def as_datasets(x: Any, model: Any) -> Array:
    """`x` (..., n, p), with one dataset for each member of the batch of `model`."""
    (x,) = as_floats(model.dtype, x=x)
    x = x[:, None] if x.ndim == 1 and model.dim == 1 else x
    if x.ndim < 2 or x.shape[-1] != model.dim:
        raise ValueError(
            f"x must have shape (..., n, {model.dim}), but has shape {x.shape};"
            " log_prob scores single points"
        )
    batch_shape(model=model.batch_shape, x=x.shape[:-2])
    return x


def as_mask(observed: Any, x: Array, model: Any) -> Array | None:
    if observed is None:
        return None
    mask = as_array("observed", observed)
    if mask.dtype != bool:
        raise TypeError(f"observed must be a boolean mask like x, but its type is {mask.dtype}")
    mask = as_vector("observed", mask, model.dim)
    batch_shape(model=model.batch_shape, x=x.shape[:-1], observed=mask.shape[:-1])
    return mask


def sample_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Sequence) else [shape]
    return tuple(whole_number("each length in shape", length, 0) for length in lengths)


def whole_number(name: str, value: Any, least: int) -> int:
    """A static integer, such as one that sets a shape."""
    if is_traced(value) or np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer that is not traced, but is {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")
    return int(value)


def square_size(name: str, array: Array) -> int:
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (..., p, p) with p at least 1, but has shape {array.shape};"
            " for variances use Gaussian.diagonal or Gaussian.isotropic"
        )
    return array.shape[-1]


def map_rows(name: str, matrix: Array, size: int) -> int:
    """The number of rows q of a linear map, which must be (..., q, size)."""
    if matrix.ndim < 2 or matrix.shape[-1] != size or matrix.shape[-2] == 0:
        raise ValueError(
            f"{name} must have shape (..., q, {size}) with q at least 1, but has shape"
            f" {matrix.shape}; give it one row for each output and one column for each coordinate"
        )
    return matrix.shape[-2]


def batch_shape(advice: str = "", **shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of the named batch shapes."""
    try:
        return _broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the batch shapes do not broadcast: {listed}{advice}") from None


def option(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def coordinates(indices: Any, size: int) -> tuple[int, ...]:
    """Distinct positions in range(size), from integers, a slice or a boolean mask."""
    if isinstance(indices, slice):
        return tuple(range(size)[indices])
    if is_traced(indices):
        raise TypeError(
            "indices set the result's shape, so they cannot be traced;"
            " pass a list or a NumPy array, or mark the argument static"
        )
    array = np.atleast_1d(np.asarray(indices))
    if array.dtype == bool and array.shape == (size,):
        return tuple(np.flatnonzero(array).tolist())
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a list of integers or a mask of length {size}, but are {indices!r}"
        )
    listed = array.tolist()
    if outside := [index for index in listed if not -size <= index < size]:
        raise CoordinateError(
            f"indices {outside[:_SHOWN]} are out of range for a Gaussian of dimension {size}"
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


def fetched(array: Any) -> np.ndarray:
    """`array` on this host, even if other hosts hold parts of it."""
    if isinstance(array, Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.asarray(array)


def positions(mask: Any) -> str:
    """Words for where `mask` is true, such as " at batch positions 1, 4". Empty without a batch."""
    mask = np.asarray(mask)
    if mask.ndim == 0:
        return ""
    found = np.argwhere(mask)
    shown = ", ".join(
        str(row[0] if len(row) == 1 else tuple(row)) for row in found[:_SHOWN].tolist()
    )
    more = f" and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else ""
    return f" at batch position{'s' * (len(found) > 1)} {shown}{more}"


def refuse(name: str, causes: dict[str, Any]) -> None:
    """Raise if any of the masks in `causes` is true, giving each position its first cause only."""
    explained, faults = np.False_, []
    for cause, mask in causes.items():
        mask = fetched(mask) & ~explained
        explained = explained | mask
        if mask.any():
            faults.append(cause + positions(mask))
    if faults:
        raise ValueError(f"{name} " + ", and ".join(faults))
