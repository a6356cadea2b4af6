"""The back end that runs generated code: whether it suits a call, and how to cut the work up."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss.engine import operations, partition, program, spans, thresholds
from jaxgauss.engine.call import Call, Per, Result, Shape, Steps, point_count
from jaxgauss.engine.llvm.layout import Layout, Operand, Sharing, Sizes, Use
from jaxgauss.engine.llvm.values import KINDS
from jaxgauss.engine.operations import Reading

_CHOSEN_BY = {"cpu": ("auto", "llvm"), "cuda": ("llvm",)}
_LIBRARY_CALLS = {"eigh", "qr", "svd"}
"""A kernel that calls LAPACK, as some do at large orders, is XLA's."""
_Plan = tuple[Call, Layout, Sizes]


@cache
def _program(
    call: Call, shapes: tuple[Shape, ...], dtype: np.dtype, reading: Reading
) -> program.Program | None:
    types = (jax.ShapeDtypeStruct(own, dtype) for own in shapes)
    x64 = jax.enable_x64(dtype == np.float64)
    with operations.target("llvm"), operations.reading(reading), partition.no_mesh(), x64:
        closed = jax.make_jaxpr(call.evaluate)(*types)
    return program.pruned(closed) if _LIBRARY_CALLS.isdisjoint(program.operations(closed)) else None


class _Device(NamedTuple):
    """The thresholds that differ between a CPU and a GPU."""

    block: int
    """Points or rows at a time. Up to half as many points come all at once."""
    busy: int
    """The tasks that keep it busy."""
    entries: int


_DEVICES = {
    "cpu": _Device(thresholds.BLOCK_ROWS, thresholds.BUSY_TASKS, thresholds.GENERATED_ENTRIES),
    # A thread has little memory to itself.
    "cuda": _Device(
        thresholds.BLOCK_ROWS // 4, 1000 * thresholds.BUSY_TASKS, thresholds.GENERATED_ENTRIES // 32
    ),
}


def _segments(call: Call, device: _Device, problems: int, count: int) -> tuple[int, int]:
    """How many segments a problem's `count` points or rows make, and their length."""
    longest = count
    if call.merge:
        # The order of a dataset's sums must not depend on the size of the batch.
        longest = 32 * device.block
    elif not call.datasets and 2 * count > device.block:
        # A segment repeats the work on the matrices. It may be the longer, the more tasks remain.
        longest = min(max(count * problems // device.busy, device.block), 4 * device.block**2)
    length = -(-count // -(-count // longest))
    length += -length % device.block
    return -(-count // length), length


def _operand(a: Array, use: Use, block: int, problems: int) -> Operand:
    own = math.prod(a.shape[:-2])
    sharing = Sharing.SHARED if own == 1 else Sharing.OWN if own == problems else Sharing.INDEXED
    count = {Use.POINTS: block, Use.ROWS: 1}.get(use, a.shape[-2])
    return Operand((count, a.shape[-1]), sharing, use)


def _suits(call: Call, platform: str, layout: Layout, sizes: Sizes) -> bool:
    device = _DEVICES[platform]
    if call.datasets and not call.merge:
        # A longer dataset goes to XLA, whose passes over the rows come back here in segments.
        many = sizes.tasks >= device.busy
        if sizes.rows > thresholds.SEGMENT_ROWS * (8 if many else 1):
            return False
    pairs = zip(layout.operands, sizes.lengths, strict=True)
    if any(own.sharing is Sharing.INDEXED and n > spans.MOST_ROWS for own, n in pairs):
        return False
    results = sum(math.prod(own.shape) for own in layout.results)
    entries = results + sum(math.prod(own.shape) for own in layout.operands)
    if call.datasets:
        # It also holds a block of rows, and that block's own results.
        entries += results + layout.operands[0].shape[1] * device.block
    if platform == "cpu" and sizes.tasks < thresholds.FEW_PROBLEMS and call.backend == "auto":
        entries *= 4 * (1 + bool(call.datasets) * sizes.rows // 256)
    return entries <= device.entries


def _plan(call: Call, device: _Device, problems: int, operands: Sequence[Array]) -> _Plan:
    points = point_count(operands, call.ranks)
    block = device.block if 2 * points > device.block else 0
    count = operands[0].shape[-2] if call.datasets else points
    segments, length = _segments(call, device, problems, count)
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
        KINDS[operands[0].dtype.name],
        tuple(_operand(a, use, block, problems) for a, use in zip(operands, uses, strict=True)),
        tuple(
            Operand(own.in_kernel(block or points), Sharing.OWN, results.get(own.per, Use.WHOLE))
            for own in call.outputs
        ),
        block,
        bool(block or call.merge),
    )
    return call, layout, Sizes(problems * segments, segments, count, length, _lengths(operands))


def _plan_steps(call: Call, steps: Steps, problems: int, operands: Sequence[Array]) -> _Plan:
    """The call is that of one step. It keeps the whole state, which the next step needs."""
    kept = tuple(sorted({*range(steps.carried), *call.kept}))
    uses = (
        [Use.POINTS] * call.datasets + [Use.CARRIED] * steps.carried + [Use.WHOLE] * len(operands)
    )
    layout = Layout(
        KINDS[operands[0].dtype.name],
        tuple(_operand(a, use, 1, problems) for a, use in zip(operands, uses, strict=False)),
        tuple(
            Operand(steps.results[i], Sharing.OWN, Use.CARRIED if i < steps.carried else Use.POINTS)
            for i in kept
        ),
        block=1,
        segmented=False,
        reverse=steps.reverse,
    )
    results, count = tuple(Result(own, Per.PROBLEM) for own in steps.results), operands[0].shape[-2]
    step = replace(call, kernel=steps.kernel, results=results, kept=kept, datasets=0, steps=None)
    return step, layout, Sizes(problems, 1, count, count, _lengths(operands))


def _lengths(operands: Sequence[Array]) -> list[int]:
    return [math.prod(a.shape[:-2]) for a in operands]


def run(call: Call, platform: str, shape: Shape, operands: Sequence[Array]) -> list[Array] | None:
    """For operands as `Call.feed` arranges them. None if the work is better left to XLA."""
    if not call.generated or call.backend not in _CHOSEN_BY.get(platform, ()):
        return None
    if not all(a.size for a in operands) or any(0 in own.shape for own in call.outputs):
        return None
    dtype, problems, wanted = operands[0].dtype, math.prod(shape), call.kept
    if call.steps:
        call, layout, sizes = _plan_steps(call, call.steps, problems, operands)
    else:
        call, layout, sizes = _plan(call, _DEVICES[platform], problems, operands)
    shapes = tuple(own.shape for own in layout.operands)
    long = bool(call.datasets) and sizes.segment_rows > thresholds.SEGMENT_ROWS
    bare, reading = replace(call, point_axes=(), backend=""), Reading(platform != "cpu", long)
    if not _suits(call, platform, layout, sizes) or not (
        traced := _program(bare, shapes, dtype, reading)
    ):
        return None
    indices = [
        jnp.broadcast_to(jnp.arange(n, dtype=jnp.int32).reshape(a.shape[:-2]), shape)
        for a, n, own in zip(operands, sizes.lengths, layout.operands, strict=True)
        if own.sharing is Sharing.INDEXED
    ]
    types = [
        jax.ShapeDtypeStruct(
            (problems, sizes.rows, math.prod(own) // layout.block)
            if use is Use.POINTS
            else (problems, sizes.segments, *own),
            dtype,
        )
        for own, _, use in layout.results
    ]
    # llvmlite is slow to import, and only a program that runs generated code needs it.
    feeder: Any = importlib.import_module(f"jaxgauss.engine.llvm.{platform}")
    # XLA cannot see which operands the kernel reads, and would compute them all.
    read = [a if traced.uses[i] else jnp.zeros(1, dtype) for i, a in enumerate(operands)]
    found = feeder.launch(traced, layout, sizes, [*read, *indices], types)

    def joined(a: Array, use: Use) -> Array:
        merge = call.merge or (spans.pairwise_sum if use is Use.SUMMED else None)
        if use is Use.POINTS:
            return a
        return jax.vmap(merge)(a) if merge and sizes.segments > 1 else a[:, 0]

    results = zip(call.kept, found, layout.results, strict=True)
    with operations.on_xla(platform):
        return [joined(a, own.use) for i, a, own in results if i in wanted]
