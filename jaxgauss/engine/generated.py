"""The back end that runs generated code: whether it suits a call, and how to cut the work up."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss.engine import operations, partition, spans, thresholds
from jaxgauss.engine.call import Call, Per, Shape, point_count
from jaxgauss.engine.llvm import program
from jaxgauss.engine.llvm.layout import Layout, Operand, Sharing, Sizes, Use
from jaxgauss.engine.llvm.values import KINDS

_LIBRARY_CALLS = {"eigh", "qr", "svd"}
"""A kernel that calls LAPACK, as some do at large orders, is XLA's."""
_BUSY = 128
"""Points are cut into at least this many tasks if they can be, to fill lanes and threads."""


@cache
def _program(call: Call, shapes: tuple[Shape, ...], dtype: np.dtype) -> program.Program | None:
    with operations.target("llvm"), partition.no_mesh(), jax.enable_x64(dtype == np.float64):
        closed = jax.make_jaxpr(call.evaluate)(
            *(jax.ShapeDtypeStruct(own, dtype) for own in shapes)
        )
    return program.pruned(closed) if _LIBRARY_CALLS.isdisjoint(program.operations(closed)) else None


def _segments(call: Call, problems: int, count: int, block: int) -> tuple[int, int]:
    """How many segments a problem's `count` points or rows make, and their length."""
    longest = count
    if call.merge:
        # The order of a dataset's sums must not depend on the size of the batch.
        longest = thresholds.SEGMENT_ROWS // 4
    elif block == 1:
        # Neighbouring threads of a GPU take neighbouring points, unless they must add them up.
        longest = (
            4 * thresholds.BLOCK_ROWS if any(own.per is Per.SUM for own in call.outputs) else 1
        )
    elif block:
        longest = min(max(count * problems // _BUSY, block), thresholds.SEGMENT_ROWS // 2)
    length = -(-count // -(-count // longest))
    length += -length % (block or thresholds.BLOCK_ROWS)
    return -(-count // length), length


def _operand(a: Array, use: Use, block: int, problems: int) -> Operand:
    own = math.prod(a.shape[:-2])
    sharing = Sharing.SHARED if own == 1 else Sharing.OWN if own == problems else Sharing.INDEXED
    count = {Use.WHOLE: a.shape[-2], Use.POINTS: block, Use.ROWS: 1}[use]
    return Operand((count, a.shape[-1]), sharing, use)


def _suits(call: Call, platform: str, layout: Layout, sizes: Sizes) -> bool:
    # A long dataset goes to XLA, whose passes over the rows come back here in segments.
    if call.datasets and not call.merge and sizes.rows > thresholds.SEGMENT_ROWS:
        return False
    results = sum(map(math.prod, layout.result_shapes))
    entries = results + sum(math.prod(own.shape) for own in layout.operands)
    if call.datasets:
        # It also holds a block of rows, and that block's own results.
        entries += results + layout.operands[0].shape[1] * thresholds.BLOCK_ROWS
    if platform != "cpu":
        # A thread of a GPU has little memory to itself.
        return 32 * entries <= thresholds.GENERATED_ENTRIES
    if sizes.tasks < thresholds.FEW_PROBLEMS and call.backend == "auto":
        entries *= 4 * (1 + bool(call.datasets) * sizes.rows // 256)
    return entries <= thresholds.GENERATED_ENTRIES


def run(call: Call, platform: str, shape: Shape, operands: Sequence[Array]) -> list[Array] | None:
    """For operands as `Call.feed` arranges them. None if the work is better left to XLA."""
    dtype, problems, points = operands[0].dtype, math.prod(shape), point_count(operands, call.ranks)
    if not all(a.size for a in operands) or any(0 in own.shape for own in call.outputs):
        return None
    block = thresholds.BLOCK_ROWS if 2 * points > thresholds.BLOCK_ROWS else 0
    block = block if platform == "cpu" else int(points > 1)
    count = operands[0].shape[-2] if call.datasets else points
    segments, length = _segments(call, problems, count, block)
    uses = [
        Use.ROWS
        if i < call.datasets
        else Use.POINTS
        if block and rank == 1 and a.shape[-2] > 1
        else Use.WHOLE
        for i, (a, rank) in enumerate(zip(operands, call.ranks, strict=True))
    ]
    results = {Per.POINT: Use.POINTS, Per.SUM: Use.SUMMED} if block else {}
    layout = Layout(
        KINDS[dtype.name],
        tuple(_operand(a, use, block, problems) for a, use in zip(operands, uses, strict=True)),
        tuple(results.get(own.per, Use.WHOLE) for own in call.outputs),
        tuple(own.in_kernel(block or points) for own in call.outputs),
        block,
        bool(block or call.merge),
    )
    lengths = [math.prod(a.shape[:-2]) for a in operands]
    sizes = Sizes(problems * segments, segments, count, length, 0, lengths)
    shapes = tuple(own.shape for own in layout.operands)
    if not _suits(call, platform, layout, sizes) or not (
        traced := _program(replace(call, point_axes=(), backend=""), shapes, dtype)
    ):
        return None
    indices = [
        jnp.broadcast_to(jnp.arange(n, dtype=jnp.int32).reshape(a.shape[:-2]), shape)
        for a, n, own in zip(operands, lengths, layout.operands, strict=True)
        if own.sharing is Sharing.INDEXED
    ]
    types = [
        jax.ShapeDtypeStruct(
            (problems, *((count, own[1]) if use is Use.POINTS else (segments, *own))), dtype
        )
        for use, own in zip(layout.results, layout.result_shapes, strict=True)
    ]
    # llvmlite is slow to import, and only a program that runs generated code needs it.
    feeder: Any = importlib.import_module(f"jaxgauss.engine.llvm.{platform}")
    found = feeder.launch(traced, layout, sizes, [*operands, *indices], types)

    def joined(a: Array, use: Use) -> Array:
        merge = call.merge or (spans.pairwise_sum if use is Use.SUMMED else None)
        return a if use is Use.POINTS else jax.vmap(merge)(a) if merge and segments > 1 else a[:, 0]

    with operations.target("cpu" if platform == "cpu" else "accelerator"):
        return list(map(joined, found, layout.results))
