"""Loads and stores of 16 bytes, for a GPU thread that has a run of numbers to itself.

A GPU moves 16 bytes at once only from an address that is a multiple of 16. A run may start
anywhere, so the thread moves the aligned pieces that cover it, and shifts numbers among registers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgauss.engine.llvm.arrays import Array, Registers, Stored
from jaxgauss.engine.llvm.values import DTYPES, Value

BYTES = 16


class Run(NamedTuple):
    """The numbers from `offset` on, in a buffer that is aligned."""

    buffer: Value
    kind: str
    offset: Value
    unit: int
    """The offset is known to be a multiple of this."""

    @property
    def width(self) -> int:
        """The numbers in a piece."""
        return BYTES // DTYPES[self.kind].itemsize

    @property
    def grain(self) -> int:
        """The most numbers that can move together from the start of the run."""
        return math.gcd(self.unit, self.width)

    def address(self, offset: Any) -> Value:
        code = self.buffer.code
        return code.address(code.address(self.buffer, self.kind, self.offset), self.kind, offset)

    def shifted(self, read: Any, index: int, shift: Value) -> Value:
        """`read(index + shift)`, for a multiple of the grain that is below the width."""

        def choose(index: int, bit: int) -> Value:
            if bit == self.width:
                return read(index)
            moved, usual = (choose(i, 2 * bit) for i in (index + bit, index))
            return shift.code.where((shift.to("i32") & bit).differs(0), moved, usual)

        return choose(index, self.grain)


class Loaded(Registers):
    """Each piece is loaded when it is first read, so an unread triangle costs nothing."""

    def __init__(self, run: Run, shape: tuple[int, ...], live: Any, plain: Array) -> None:
        """Only the first `live` numbers need be right. A rare path reads `plain` instead."""
        super().__init__(run.buffer.code, shape, run.kind, False)
        self.run, self.live, self.plain = run, live, plain

    def flat(self, offset: Any) -> Value:
        # Reading the buffer again spares the usual path from keeping the numbers.
        if self.code.rare or self.size < self.run.width:
            return self.plain.flat(offset)
        return super().flat(offset)

    def __getitem__(self, index: Any) -> Value:
        return self.plain[index] if self.code.rare else super().__getitem__(index)

    def stored(self, varying: bool) -> Stored:
        return self.plain.stored(varying) if self.code.rare else super().stored(varying)

    def entry(self, offset: int) -> Value:
        code, run, width = self.code, self.run, self.run.width
        shift = run.offset & (width - 1) if run.grain < width else code.constant(0, "i64")
        first = run._replace(offset=run.offset - shift)

        def read(index: int) -> Value:
            place: Any = index - index % width
            if not isinstance(self.live, int) or place >= self.live:
                # A piece that holds no live number could lie outside the buffer.
                last = (shift + self.live - 1).to("i32") & -width
                place = code.least(last, place)
            kind = f"<{width} x {self.kind}>"
            piece = code.pure(f"load {kind}, {first.address(place)}, align {BYTES}", kind)
            return code.pure(f"extractelement {piece}, i32 {index % width}", self.kind)

        return run.shifted(read, offset, shift)


def _store_piece(values: Sequence[Value], address: Value) -> None:
    code, kind = address.code, values[0].kind
    piece = Value(code, "poison", f"<{len(values)} x {kind}>", False)
    for i, value in enumerate(values):
        piece = piece.like(f"insertelement {piece}, {value}, i32 {i}")
    code.lines.append(f"store {piece}, {address}, align {len(values) * DTYPES[kind].itemsize}")


def store(a: Array, run: Run) -> None:
    code, width, grain = a.code, run.width, run.grain
    # Wherever the run starts, this much of it lies in whole pieces.
    middle = max(a.size - (width - grain), 0) // width * width
    lead = -run.offset & (width - 1) if grain < width else code.constant(0, "i64")
    aligned = run._replace(offset=run.offset + lead)
    for start in range(0, middle, width):
        values = [run.shifted(a.flat, start + i, lead) for i in range(width)]
        _store_piece(values, aligned.address(start))
    # The two ends may repeat some of the middle, which needs no branch.
    for start in range(0, a.size, grain):
        if start < width - grain or start >= middle:
            _store_piece([a.flat(start + i) for i in range(grain)], run.address(start))
