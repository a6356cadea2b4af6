"""Using every CPU core in a direct call, by running pieces of the batch as separate programs.

XLA runs a loop over tiles on one core, and two loops of one program in turn, because they share
their scratch memory. Programs started from different threads do run side by side.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxgauss import host
from jaxgauss.kernels import routes
from jaxgauss.kernels.engine import buffers, lapack
from jaxgauss.kernels.engine.tiling import TILE_LOOP
from jaxgauss.unstable import Tracer

# XLA stops at 256-bit vectors unless told. Each piece has one core, so it must not split its loops.
_WIDE = {"xla_cpu_prefer_vector_width": 512}
_ALONE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def _placement(leaves: Sequence[Any]) -> tuple[bool, Any]:
    """Whether the arrays are concrete and on one CPU, and where, if they are committed."""
    if any(isinstance(a, Tracer) for a in leaves) or not jax.sharding.get_abstract_mesh().empty:
        return False, None
    shardings = {a.sharding for a in leaves if isinstance(a, Array) and a.committed}
    if not shardings:
        return jax.default_backend() == "cpu" and jax.default_device.value is None, None
    sharding = shardings.pop()
    platforms = [device.platform for device in sharding.device_set]
    return not shardings and platforms == ["cpu"] and not hasattr(sharding, "mesh"), sharding


def _starts(length: int, size_bytes: int, stride: int) -> tuple[list[int], int]:
    """Where the pieces start, and their one length. They overlap a little so as to be aligned."""
    least, most = routes.PIECE_BYTES
    cores = min(host.CORES, max(size_bytes // least, 1))
    count, step = (
        cores * -(-size_bytes // (cores * most)),
        host.ALIGNMENT // math.gcd(host.ALIGNMENT, stride),
    )
    step = step if length >= 8 * step * count else 1
    gap = max(-(-(length // step) // count) * step, 2)
    span = gap + length % step
    return [*range(0, length - span, gap), length - span], span


def _cut(shapes: Sequence[tuple[int, ...]], depths: Sequence[int]) -> tuple[int, dict[int, int]]:
    """The first batch axis that is not of length 1, and its place in each leaf that has it."""
    batch = np.broadcast_shapes(*(shape[:n] for shape, n in zip(shapes, depths, strict=True)))
    axis = next((i for i, length in enumerate(batch) if length != 1), 0)
    places = enumerate(axis - len(batch) + depth for depth in depths)
    worthwhile = batch and batch[axis] >= 4 and 0 not in batch
    return axis, {i: at for i, at in places if worthwhile and at >= 0 and shapes[i][at] != 1}


class _Plan(NamedTuple):
    """Where to cut a batch of one shape, and the program for each piece."""

    axis: int
    places: dict[int, int]
    starts: list[int]
    span: int
    compiled: Any
    outputs: Any


@lru_cache(256)
def _plan(
    program: Any, leading: Any, structure: Any, types: Any, static: Any, sharding: Any, *_: Any
) -> _Plan | None:
    """Compiled here, under the caller's settings, which other threads lack.

    None for a program that gains nothing: XLA shares it among the cores itself, and it takes too
    little fresh memory to lose time to page faults.
    """
    shapes, sizes = [t[0] for t in types], [math.prod(s) * dtype.itemsize for s, dtype in types]
    axis, places = _cut(shapes, leading(*structure.unflatten(ShapeDtypeStruct(*t) for t in types)))
    divided = [sizes[i] for i in places]
    # Every piece repeats the work on what is shared.
    if 5 * sum(divided) < 4 * sum(sizes):
        return None
    length = next(shapes[i][at] for i, at in places.items())
    starts, span = _starts(length, sum(divided), max(divided) // length)
    pieces = (
        ShapeDtypeStruct(
            [span if j == places.get(i) else n for j, n in enumerate(shape)],
            jax.dtypes.canonicalize_dtype(dtype),
            sharding=sharding,
        )
        for i, (shape, dtype) in enumerate(types)
    )
    with routes.alone(alone := len(starts) >= host.CORES):
        lowered = program.lower(*structure.unflatten(pieces), **dict(static))
    text = lowered.as_text(debug_info=True)
    if lapack.may_deadlock(text):
        return None
    compiled = lowered.compile(_WIDE | _ALONE if alone else _WIDE)
    memory = compiled.memory_analysis()
    fresh = len(starts) * (memory.output_size_in_bytes + memory.temp_size_in_bytes)
    gains = TILE_LOOP in text or fresh >= routes.FRESH_BYTES
    return _Plan(axis, places, starts, span, compiled, lowered.out_info) if gains else None


def in_pieces(program: Any, leading: Callable[..., Any], /, *trees: Any, **static: Any) -> Any:
    """`program(*trees, **static)`, for a jitted function of batches that broadcast from the right.

    `leading(*trees)` gives the number of batch axes of each leaf. Every result has all the batch
    axes, or is a single flag that is true if it is true for any piece.
    """
    leaves, structure = jax.tree.flatten(trees)
    if sum([math.prod(a.shape) for a in leaves]) < routes.LEAST_SPLIT:
        return buffers.call(program, trees, leaves, static)
    plain, sharding = _placement(leaves)
    # JAX looks for the source of a NaN only in a whole program that the caller's thread runs.
    if not plain or jax.debug_nans.value or jax.debug_infs.value:
        return buffers.call(program, trees, leaves, static)
    types, wide = tuple((a.shape, a.dtype) for a in leaves), jax.enable_x64.value
    settings = tuple(static.items()), sharding, wide, routes.forced.value
    if not (plan := _plan(program, leading, structure, types, *settings)):
        leaves = list(map(_in_reach, leaves))
        return buffers.call(program, structure.unflatten(leaves), leaves, static)

    axis, cut, starts, span, compiled, outputs = plan
    (outputs, returned), length = jax.tree.flatten(outputs), starts[-1] + span
    views = [np.asarray(a) if i in cut else a for i, a in enumerate(leaves)]
    arrays = {
        i: host.aligned((*t.shape[:axis], length, *t.shape[axis + 1 :]), t.dtype)
        for i, t in enumerate(outputs)
        if t.shape[axis : axis + 1] == (span,)
    }

    def piece(start: int) -> list[Any]:
        return [_part(a, cut[i], start, span) if i in cut else a for i, a in enumerate(views)]

    def compute(start: int, end: int) -> list[Any]:
        with jax.enable_x64(wide):
            values = jax.tree.leaves(compiled(*structure.unflatten(piece(start))))
        for i, array in arrays.items():
            own = _part(np.asarray(values[i]), axis, 0, end - start)
            np.copyto(_part(array, axis, start, end - start), own)
        return [arrays[i] if i in arrays else np.asarray(a) for i, a in enumerate(values)]

    parts = zip(*host.each(compute, starts, [*starts[1:], length]), strict=True)
    joined = [values[0] if values[0].ndim else np.any(values) for values in parts]
    return returned.unflatten(jax.device_put(joined, sharding, may_alias=True))


def _in_reach(a: Any) -> Any:
    """XLA's own copy of a NumPy array runs on one core, and in small pages."""
    if not isinstance(a, np.ndarray) or a.size < routes.LEAST_SPLIT:
        return a
    if a.flags.c_contiguous and a.ctypes.data % host.ALIGNMENT == 0:
        return a
    return host.copied(a, a.dtype)


def _part(a: np.ndarray, axis: int, start: int, length: int) -> np.ndarray:
    return a[(*(slice(None),) * axis, slice(start, start + length))]
