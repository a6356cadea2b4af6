"""Between memory, where each problem lies in one piece, and the lanes, where each entry does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgauss.engine.llvm import arrays, wide
from jaxgauss.engine.llvm.arrays import Array, Registers, Stored
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.values import DTYPES, Index, Value

_CACHE_LINE = 64
Places = Callable[[int, Any], Value]
"""Takes a lane and an offset, and gives the address of that entry of that lane's problem."""


def _vector(code: Code, instruction: str, kind: str, length: int) -> Value:
    return code.emit(instruction, f"<{length} x {kind}>")


def _shuffled(a: Value, b: Value, picks: Sequence[int], kind: str) -> Value:
    mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    return _vector(a.code, f"shufflevector {a}, {b}, {mask}", kind, len(picks))


def _joined(pieces: list[Value], length: int, kind: str) -> Value:
    while len(pieces) > 1:
        length *= 2
        pieces = [
            _shuffled(*pieces[i : i + 2], range(length), kind) for i in range(0, len(pieces), 2)
        ]
    return pieces[0]


def _narrowest(kind: str) -> int:
    """Entries in 128 bits. Every processor shuffles fastest within those, and moves them whole."""
    return 16 // DTYPES[kind].itemsize


def _transposed(vectors: list[Value], kind: str) -> list[Value]:
    """Transposes each square of entries that the vectors have side by side."""
    lanes, count, part = vectors[0].code.lanes, len(vectors), _narrowest(kind)
    zipped = [k // part * part + k % part // 2 + k % 2 * lanes for k in range(lanes)]
    for _ in range(part.bit_length() - 1):
        vectors = [
            _shuffled(vectors[i], vectors[i + part // 2], [k + half for k in zipped], kind)
            for first in range(0, count, part)
            for i in range(first, first + part // 2)
            for half in (0, part // 2)
        ]
    while part < count:
        low = [k - part + lanes if k & part else k for k in range(lanes)]
        vectors = [
            _shuffled(vectors[i & ~part], vectors[i | part], [k + (i & part) for k in low], kind)
            for i in range(count)
        ]
        part *= 2
    return vectors


def _tiles(code: Code, count: int, kind: str, written_out: bool, step: Any) -> None:
    """`step(start, width)` for runs that cover `count` entries. The last one may step back."""
    width = max(min(1 << count.bit_length() - 1, code.lanes), _narrowest(kind))
    if written_out:
        for start in range(0, count - width + 1, width):
            step(start, width)
    else:
        # One turn of the loop covers a cache line.
        line = max(_CACHE_LINE // DTYPES[kind].itemsize, width)
        code.each(
            0, count // line, lambda i: [step(i * line + k, width) for k in range(0, line, width)]
        )
        for start in range(count - count % line, count - width + 1, width):
            step(start, width)
    if rest := count % width:
        width = max(1 << (rest - 1).bit_length(), _narrowest(kind))
        step(max(count - width, 0), width)


def opens_line(start: Any, kind: str) -> bool:
    """Whether a run of entries from `start` is the first of a cache line's worth."""
    known = start.constant if isinstance(start, Index) else start
    return known * DTYPES[kind].itemsize % _CACHE_LINE == 0


def gathered(code: Code, shape: tuple[int, ...], kind: str, places: Places, ahead: Any) -> Array:
    """An array in the lanes. It reads at least 128 bits for each lane, even if it has fewer.

    `ahead(start, width)` gives the addresses to prefetch while it loads that run of entries.
    """
    count = int(np.prod(shape))
    flat = arrays.empty(code, (count,), kind, True)

    def tile(start: Any, width: int) -> None:
        pieces = [code.load(places(i, start), f"<{width} x {kind}>") for i in range(code.lanes)]
        vectors = _transposed([_joined(pieces[i::width], width, kind) for i in range(width)], kind)
        for i, vector in enumerate(vectors[:count]):
            flat[start + i,] = Value(code, vector.text, kind, True)
        for address in ahead(start, width):
            hints = (code.constant(hint, "i32") for hint in (0, 2, 1))
            code.call("llvm.prefetch.p0", "void", False, address, *hints)

    _tiles(code, count, kind, isinstance(flat, Registers), tile)
    if isinstance(flat, Stored):
        return Stored(code, shape, kind, True, flat.base)
    assert isinstance(flat, Registers)
    return Registers(code, shape, kind, True, flat.values)


def scatter(a: Array, places: Places) -> None:
    """The reverse, which writes no more than the array."""
    code, small = a.code, arrays.is_small(a.code, a.size)
    if a.size < _narrowest(a.kind):
        for offset in range(a.size):
            vector = code.splat(a.flat(offset))
            for lane in range(code.lanes):
                entry = code.emit(f"extractelement {vector}, i32 {lane}", a.kind)
                code.store(entry, places(lane, offset))
        return
    a = a.computed() if small else a.stored(a.varying)

    def tile(start: Any, width: int) -> None:
        vectors = _transposed([code.splat(a.flat(start + i)) for i in range(width)], a.kind)
        for lane in range(code.lanes):
            vector, first = vectors[lane % width], lane - lane % width
            piece = _shuffled(vector, vector, range(first, first + width), a.kind)
            code.store(piece, places(lane, start))

    _tiles(code, a.size, a.kind, small, tile)


def _side_by_side(base: Value, count: int, kind: str) -> Places:
    return lambda lane, offset: base.code.address(base, kind, offset + lane * count)


def load_alone(run: wide.Run, shape: tuple[int, ...]) -> Array:
    """One problem, for a single lane."""
    plain = Stored(run.buffer.code, shape, run.kind, False, run.address(0))
    return wide.Loaded(run, shape, plain.size, plain) if plain.code.on_card else plain


def store_alone(a: Array, run: wide.Run) -> None:
    small = arrays.is_small(a.code, a.size)
    if small and a.code.on_card:
        wide.store(a.computed(), run)
    else:
        Stored(a.code, a.shape, a.kind, False, run.address(0)).fill(a, written_out=small)


def load(base: Value, shape: tuple[int, ...], kind: str) -> Array:
    """The problems that lie one after another from `base`."""
    code, count = base.code, int(np.prod(shape))
    if count >= _narrowest(kind):
        line, lead = _CACHE_LINE // DTYPES[kind].itemsize, max(count, 32) * code.lanes

        def next_group(start: Any, width: int) -> list[Value]:
            offsets = range(lead, lead + width * code.lanes, line)
            return [code.address(base, kind, start * code.lanes + offset) for offset in offsets]

        return gathered(code, shape, kind, _side_by_side(base, count, kind), next_group)
    whole = code.load(base, f"<{count * code.lanes} x {kind}>")
    picked = (
        _shuffled(whole, whole, range(i, count * code.lanes, count), kind) for i in range(count)
    )
    return Registers(code, shape, kind, True, [Value(code, a.text, kind, True) for a in picked])


def store(a: Array, base: Value) -> None:
    code = a.code
    if a.size >= _narrowest(a.kind):
        scatter(a, _side_by_side(base, a.size, a.kind))
    else:
        vectors = [code.splat(a.flat(i)) for i in range(a.size)]
        whole = _joined((vectors * 2)[: 1 << (a.size - 1).bit_length()], code.lanes, a.kind)
        picks = [k % a.size * code.lanes + k // a.size for k in range(a.size * code.lanes)]
        code.store(_shuffled(whole, whole, picks, a.kind), base)


def _table(vector: Value) -> Callable[[Any], Value]:
    """The entries of a vector, by lane."""
    code = vector.code
    base = code.allocate(8 * code.lanes)
    code.store(code.splat(vector), base)
    return lambda lane: code.load(code.address(base, "i64", lane), vector.kind).into(vector)


def scattered(addresses: Value, kind: str) -> Places:
    starts = _table(addresses)
    return lambda lane, offset: addresses.code.address(starts(lane), kind, offset)


def staging(code: Code, numbers: int, kind: str) -> tuple[Value, Value]:
    """Working memory for `numbers` in each lane: its address, and that of each lane's part."""
    room = code.allocate(code.lanes * numbers * DTYPES[kind].itemsize)
    return room, code.address(room, kind, arrays.lane_numbers(code) * numbers)


def copy(target: Value, source: Value, size: Value) -> None:
    volatile = target.code.constant(False, "i1")
    target.code.call("llvm.memcpy.p0.p0.i64", "void", False, target, source, size, volatile)


def copy_lanes(target: Value, source: Value, size: Value) -> None:
    """In each lane, copy `size` bytes."""
    code, tables = target.code, [_table(a) for a in (target, source, size)]
    code.each(0, code.lanes, lambda lane: copy(*(own(lane) for own in tables)))
