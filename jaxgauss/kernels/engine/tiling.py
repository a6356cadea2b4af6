"""Feeding a batch to a kernel: in tiles that stay in a CPU's cache, or whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.layout import fenced, row_major
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.engine.fused import Fused
from jaxgauss.kernels.routes import Arithmetic

TILE_LOOP = "jaxgauss_tiles"
"""The name that such a loop has in a lowered program."""


@dataclass(frozen=True)
class Result:
    """The core shape of an output, and whether each point has its own."""

    shape: tuple[int, ...]
    per_point: bool

    def tile_shape(self, lanes: int, count: int) -> tuple[int, ...]:
        if len(self.shape) == 2:
            return (lanes, *self.shape)
        return (lanes, count if self.per_point else 1, *self.shape)


@dataclass(frozen=True)
class Call:
    """Everything static about one use of a kernel. All operands have the same batch rank."""

    kernel: Callable[..., Sequence[Array]]
    ranks: tuple[int, ...]
    results: tuple[Result, ...]
    point_axes: tuple[bool, ...]
    """For each batch axis, whether it counts points (no matrix varies along it) or problems."""
    size: int
    streams: float
    fused: Fused | None
    tangent: Callable[..., Sequence[Array]] | None
    sums_points: bool = False
    """Set on pullbacks, which add up their points: a later `vmap` axis must not join those."""

    def batch_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return np.broadcast_shapes(*(a.shape[: len(self.point_axes)] for a in operands))

    def varies_by_point(self, shape: tuple[int, ...]) -> bool:
        return any(point and n != 1 for point, n in zip(self.point_axes, shape, strict=False))

    def extent(self, batch: tuple[int, ...], *, problems: bool, points: bool) -> tuple[int, ...]:
        """`batch` with size 1 on the kinds of axis that are switched off."""
        kept = (points if point else problems for point in self.point_axes)
        return tuple(n if keep else 1 for n, keep in zip(batch, kept, strict=True))

    def result_shapes(self, operands: Sequence[Any]) -> list[tuple[int, ...]]:
        return self.shapes_for(self.batch_shape(operands))

    def shapes_for(self, batch: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [
            self.extent(batch, problems=True, points=result.per_point) + result.shape
            for result in self.results
        ]


def feed(call: Call, platform: str, *operands: Array) -> list[Array]:
    """Run the kernel of `call` over the whole batch."""
    batch = call.batch_shape(operands)
    single = math.prod(call.extent(batch, problems=False, points=True)) == 1
    if call.fused and single and math.prod(batch) and routes.fuses(call.fused.steps, platform):
        flat = [jnp.broadcast_to(a, batch + a.shape[len(batch) :]) for a in operands]
        flat = [a.reshape(-1, *a.shape[len(batch) :]) for a in flat]
        value = call.fused.over(platform, flat)
        if call.fused.retried:
            value = repaired(value, jnp.isnan(value), partial(_unfused, call, platform), flat, 0)
        return [value.reshape(call.shapes_for(batch)[0])]
    axes = [axis for axis, point in enumerate(call.point_axes) if not point and batch[axis] != 1]
    if any(batch[axis] == 0 for axis in axes):
        return [jnp.zeros(shape, operands[0].dtype) for shape in call.result_shapes(operands)]
    if len(axes) == 1:
        return _tiled(call, platform, batch, axes[0], [(a, None) for a in operands])
    merged = partial(_tiled, replace(call, point_axes=(True, False, True)), platform)
    return _merged(call, axes, merged, operands)


def _unfused(call: Call, platform: str, *operands: Array) -> Array:
    flat, batch = replace(call, point_axes=(False,)), operands[0].shape[:1]
    return _tiled(flat, platform, batch, 0, [(a, None) for a in operands])[0].ravel()


def _tiled(
    call: Call,
    platform: str,
    batch: tuple[int, ...],
    axis: int,
    operands: Sequence[tuple[Array, Array | None]],
) -> list[Array]:
    """The problems lie along `axis`. Some operands come with the index that each problem reads."""
    dtype, shapes = operands[0][0].dtype, call.shapes_for(batch)
    problems, points = batch[axis], call.extent(batch, problems=False, points=True)
    numbers = max(math.prod(s) // s[axis] for s in [*shapes, *(a.shape for a, _ in operands)])
    route, lanes = routes.choose(platform, call.size, problems, numbers, dtype.itemsize)
    lanes = problems if math.prod(points) >= call.streams else lanes
    window = partial(lax.dynamic_slice_in_dim, slice_size=lanes, allow_negative_indices=False)

    def cut(a: Array, index: Array | None, start: Array | int) -> Array:
        if index is not None:
            a = jnp.take(a, window(index, start), axis, mode="clip")
        elif a.shape[axis] > lanes:
            a = window(a, start, axis=axis)
        own = points if call.varies_by_point(a.shape) else (1,) * len(batch)
        a = jnp.broadcast_to(a, _with(own, axis, lanes) + a.shape[len(batch) :])
        rows = math.prod(a.shape[:-1]) // lanes
        tile = jnp.moveaxis(a, axis, 0).reshape(lanes, rows, a.shape[-1])
        # Or XLA would copy the whole batch into the library's layout ahead of the loop.
        pinned = route.arithmetic is Arithmetic.LIBRARY and lanes < problems
        return row_major(tile) if pinned else tile

    def compute(start: Array | int) -> list[Array]:
        tiles = call.kernel(route, *(cut(a, index, start) for a, index in operands))
        if route.tiled and math.prod(batch[:axis]) > 1:
            # Or the kernel's loop would run in the order of the result, across the problems.
            tiles = [fenced(row_major(tile)) for tile in tiles]
        return [
            jnp.moveaxis(
                jnp.broadcast_to(tile, result.tile_shape(lanes, math.prod(points))).reshape(
                    lanes, *shape[:axis], *shape[axis + 1 :]
                ),
                0,
                axis,
            )
            for tile, result, shape in zip(tiles, call.results, shapes, strict=True)
        ]

    def step(index: Array, outputs: list[Array]) -> list[Array]:
        # The last tile steps back to end with the batch, so that nothing is padded or copied.
        start = jnp.minimum(index * lanes, problems - lanes)
        return [
            lax.dynamic_update_slice_in_dim(output, tile, start, axis, allow_negative_indices=False)
            for output, tile in zip(outputs, compute(start), strict=True)
        ]

    if lanes == problems:
        return compute(0)
    # XLA would fill equal arrays once, and copy that on one core.
    empty = [jnp.full(shape, index, dtype) for index, shape in enumerate(shapes)]
    with jax.named_scope(TILE_LOOP):
        return lax.fori_loop(0, -(-problems // lanes), step, empty)


def _with(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _merged(
    call: Call, axes: list[int], method: Callable[..., list[Array]], operands: Sequence[Array]
) -> list[Array]:
    """`method` on views with the three batch axes (points before, problems, points after)."""
    batch = call.batch_shape(operands)
    depth = len(batch)
    before = list(range(axes[0] if axes else 0))
    after = [axis for axis in range(depth) if axis not in before + axes]
    order = before + axes + after

    def lengths(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(math.prod(shape[axis] for axis in group) for group in (before, axes, after))

    def view(a: Array) -> tuple[Array, Array | None]:
        points = call.extent(batch, problems=False, points=call.varies_by_point(a.shape))
        own = tuple(a.shape[axis] if axis in axes else points[axis] for axis in range(depth))
        a = jnp.moveaxis(jnp.broadcast_to(a, own + a.shape[depth:]), order, range(depth))
        a = a.reshape(lengths(own) + a.shape[depth:])
        if a.shape[1] in (1, lengths(batch)[1]):
            return a, None
        # It is shared along only some of the axes, and repeating it would take the memory of all.
        index = jnp.arange(a.shape[1]).reshape([own[axis] for axis in axes])
        return a, jnp.broadcast_to(index, [batch[axis] for axis in axes]).ravel()

    results = method(lengths(batch), 1, [view(a) for a in operands])
    return [
        jnp.moveaxis(a.reshape(*(shape[axis] for axis in order), *a.shape[3:]), range(depth), order)
        for a, shape in zip(results, call.shapes_for(batch), strict=True)
    ]
