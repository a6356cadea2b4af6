"""Feeding a batch to a kernel: in tiles that stay in a CPU's cache, or whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes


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


class _Grid:
    """Views an array as (points before, problems, points after, *core), if possible for free."""

    def __init__(self, call: Call, batch: tuple[int, ...]) -> None:
        self.call, self.batch = call, batch
        problems = [axis for axis, point in enumerate(call.point_axes) if not point]
        before = list(range(problems[0] if problems else 0))
        after = [axis for axis in range(len(batch)) if axis not in before + problems]
        self.groups = before, problems, after
        self.order = before + problems + after

    def shape(self, extent: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(math.prod(extent[axis] for axis in group) for group in self.groups)

    def view(self, a: Array) -> Array:
        depth = len(self.batch)
        extent = self.call.extent(
            self.batch,
            problems=any(a.shape[axis] != 1 for axis in self.groups[1]),
            points=self.call.varies_by_point(a.shape),
        )
        a = jnp.broadcast_to(a, extent + a.shape[depth:])
        return jnp.moveaxis(a, self.order, range(depth)).reshape(
            self.shape(extent) + a.shape[depth:]
        )

    def restore(self, a: Array, shape: tuple[int, ...]) -> Array:
        a = a.reshape(tuple(shape[axis] for axis in self.order) + a.shape[3:])
        return jnp.moveaxis(a, range(len(self.order)), self.order)


def feed(call: Call, platform: str, devices: int, *operands: Array) -> list[Array]:
    """Run the kernel of `call` over the whole batch."""
    batch, dtype = call.batch_shape(operands), operands[0].dtype
    shapes = call.result_shapes(operands)
    grid = _Grid(call, batch)
    before, problems, after = grid.shape(batch)
    if problems == 0:
        return [jnp.zeros(shape, dtype) for shape in shapes]
    views = [grid.view(a) for a in operands]
    grids = [
        grid.shape(shape) + result.shape for shape, result in zip(shapes, call.results, strict=True)
    ]
    elements = max(
        math.prod(shape) // shape[1] for shape in [*grids, *(view.shape for view in views)]
    )
    route, lanes = routes.choose(platform, devices, call.size, problems, elements, dtype.itemsize)

    def compute(start: Array | int) -> list[Array]:
        tiles = []
        for view in views:
            if view.shape[1] > 1:
                view = lax.dynamic_slice_in_dim(view, start, lanes, 1, allow_negative_indices=False)
            rows = math.prod(view.shape[:1] + view.shape[2:-1])
            tile = view.swapaxes(0, 1).reshape(view.shape[1], rows, view.shape[-1])
            tiles.append(jnp.broadcast_to(tile, (lanes, *tile.shape[1:])))
        return [
            jnp.broadcast_to(tile, result.tile_shape(lanes, before * after))
            .reshape(lanes, shape[0], *shape[2:])
            .swapaxes(0, 1)
            for tile, result, shape in zip(
                call.kernel(route, *tiles), call.results, grids, strict=True
            )
        ]

    def step(index: Array, outputs: list[Array]) -> list[Array]:
        # The last tile steps back to end with the batch, so that nothing is padded or copied.
        start = jnp.minimum(index * lanes, problems - lanes)
        return [
            lax.dynamic_update_slice_in_dim(output, tile, start, 1, allow_negative_indices=False)
            for output, tile in zip(outputs, compute(start), strict=True)
        ]

    if lanes == problems:
        outputs = compute(0)
    else:
        empty = [lax.empty(shape, dtype) for shape in grids]
        outputs = lax.fori_loop(0, -(-problems // lanes), step, empty)
    return [grid.restore(a, shape) for a, shape in zip(outputs, shapes, strict=True)]
