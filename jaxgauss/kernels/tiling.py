"""Feeding a batch to a kernel: in tiles that stay in a CPU's cache, or whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.layout import row_major
from jaxgauss.kernels.routes import Arithmetic

_MERGED = (True, False, True)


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
    streams: bool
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
        batch = self.batch_shape(operands)
        return [
            self.extent(batch, problems=True, points=result.per_point) + result.shape
            for result in self.results
        ]


def feed(call: Call, platform: str, devices: int, *operands: Array) -> list[Array]:
    """Run the kernel of `call` over the whole batch."""
    batch, dtype = call.batch_shape(operands), operands[0].dtype
    shapes = call.result_shapes(operands)
    axes = [axis for axis, point in enumerate(call.point_axes) if not point and batch[axis] != 1]
    if any(batch[axis] == 0 for axis in axes):
        return [jnp.zeros(shape, dtype) for shape in shapes]
    if len(axes) != 1 and (axes or call.point_axes != _MERGED):
        return _merged(
            call,
            axes,
            partial(feed, replace(call, point_axes=_MERGED), platform, devices),
            operands,
        )
    axis = axes[0] if axes else 1
    problems, points = batch[axis], call.extent(batch, problems=False, points=True)
    numbers = max(math.prod(s) // s[axis] for s in [*shapes, *(a.shape for a in operands)])
    route, lanes = routes.choose(platform, devices, call.size, problems, numbers, dtype.itemsize)
    if call.streams and math.prod(points) >= max(
        routes.MANY_POINTS, routes.LONG_DATASET * call.size
    ):
        lanes = problems

    def cut(a: Array, start: Array | int) -> Array:
        if a.shape[axis] > lanes:
            a = lax.dynamic_slice_in_dim(a, start, lanes, axis, allow_negative_indices=False)
        own = points if call.varies_by_point(a.shape) else (1,) * len(batch)
        a = jnp.broadcast_to(a, _with(own, axis, lanes) + a.shape[len(batch) :])
        rows = math.prod(a.shape[:-1]) // lanes
        tile = jnp.moveaxis(a, axis, 0).reshape(lanes, rows, a.shape[-1])
        # Or XLA would copy the whole batch into the library's layout ahead of the loop.
        return (
            row_major(tile) if route.arithmetic is Arithmetic.LIBRARY and lanes < problems else tile
        )

    def compute(start: Array | int) -> list[Array]:
        tiles = call.kernel(route, *(cut(a, start) for a in operands))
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
    empty = [lax.empty(shape, dtype) for shape in shapes]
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

    def view(a: Array) -> Array:
        varies = any(a.shape[axis] != 1 for axis in axes)
        own = call.extent(batch, problems=varies, points=call.varies_by_point(a.shape))
        lengths = (math.prod(own[axis] for axis in group) for group in (before, axes, after))
        whole = jnp.broadcast_to(a, own + a.shape[depth:])
        return jnp.moveaxis(whole, order, range(depth)).reshape(*lengths, *a.shape[depth:])

    return [
        jnp.moveaxis(a.reshape(*(shape[axis] for axis in order), *a.shape[3:]), range(depth), order)
        for a, shape in zip(method(*map(view, operands)), call.result_shapes(operands), strict=True)
    ]
