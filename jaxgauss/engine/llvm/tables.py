"""Long operands and results, which stay in memory and are visited in blocks of rows."""

import math
from typing import Any, NamedTuple

from jaxgauss.engine import thresholds
from jaxgauss.engine.llvm import moves, wide
from jaxgauss.engine.llvm.arrays import Array, Stored
from jaxgauss.engine.llvm.layout import Sizes
from jaxgauss.engine.llvm.values import DTYPES, Index, Value


class Segment(NamedTuple):
    """The rows of a problem that one task takes."""

    problem: Value
    problems: Value
    """How many the buffer holds."""
    first: Value
    rows: Value


class Table(Array):
    """The `segment` of one problem in a buffer (problems, rows, width)."""

    def __init__(
        self, buffer: Value, kind: str, width: int, sizes: Sizes, segment: Segment
    ) -> None:
        super().__init__(buffer.code, (1, width), kind, buffer.code.lanes > 1, self._refuse)
        self.buffer, self.width, self.sizes, self.count = buffer, width, sizes, segment.rows
        self.first = (segment.problem * sizes.rows + segment.first) * width
        self.end = segment.problems * sizes.rows * width

    def _refuse(self, *_: Any) -> Value:
        raise NotImplementedError("a kernel must reach the rows of a dataset through `engine.rows`")

    def _run(self, start: Value) -> wide.Run:
        offset = self.code.splat(self.first + start * self.width)
        return wide.Run(self.buffer, self.kind, offset, self.width)

    def read(self, start: Value, rows: int, zeros: bool = False) -> Array:
        """`rows` rows from `start` on. Past the end of the task's come any numbers, or `zeros`."""
        code, shape = self.code, (rows, self.width)
        start = code.least(code.most(start.to("i64"), 0), self.count - 1 + int(code.lanes > 1))
        left, run = self.count - start, self._run(start)
        if code.lanes == 1:
            own = Stored(code, shape, self.kind, False, run.address(0))
            block = own.view(
                shape, lambda i, j: (Index.of(code.least(i, left - 1)) if rows > 1 else 0, j)
            )
            if code.on_card:
                live = code.least(left, rows) * self.width if rows > 1 else self.width
                block = wide.Loaded(run, shape, live, block)
        else:
            block = self._gathered(run, shape)

        def at(i: Any, j: Any) -> Value:
            return code.where(code.value(i).to("i32") < left.to("i32"), block[i, j], 0)

        return Array(code, shape, self.kind, self.varying, at, False) if zeros else block

    def _gathered(self, run: wide.Run, shape: tuple[int, int]) -> Array:
        code, sizes, numbers = self.code, self.sizes, max(math.prod(shape), 4)
        addresses, end = run.address(0), self.end

        def staged() -> list[Value]:
            copy = moves.staging(code, numbers, self.kind)[1]
            size = code.least(end - run.offset, numbers) * DTYPES[self.kind].itemsize
            moves.copy_lanes(copy, addresses, size)
            return [copy]

        # Reading on into the next dataset does no harm, but the buffer's end must not be passed.
        overruns = code.anywhere(run.offset + numbers > end)
        places = moves.scattered(code.branch(overruns, lambda: [addresses], staged)[0], self.kind)
        # Short tasks lie close together, and prefetch the next group's. Long ones their own.
        group = code.least(sizes.rows, sizes.segment_rows) * (code.lanes * self.width)
        lead = code.where(group <= thresholds.CHUNK_NUMBERS, group, 2 * numbers)

        def ahead(start: Any, _: int) -> list[Value]:
            lanes = range(code.lanes if shape[0] > 1 and moves.opens_line(start, self.kind) else 0)
            return [code.address(places(i, start), self.kind, lead) for i in lanes]

        return moves.gathered(code, shape, self.kind, places, ahead)

    def write(self, start: Value, block: Array) -> None:
        code, run = self.code, self._run(start)
        rows = code.most(code.least(self.count - start, block.shape[0]), 0)
        short, addresses = code.anywhere(rows < block.shape[0]), run.address(0)
        if code.lanes == 1:
            block, plain = block.computed(), Stored(code, block.shape, self.kind, False, addresses)

            def row(i: Any) -> None:
                own = block.view((1, self.width), lambda _, j: (i, j))
                plain.fill(own, lambda _, j: (i, j))

            code.branch(
                short, lambda: moves.store_alone(block, run), lambda: code.each(0, rows, row)
            )
            return
        copy = moves.staging(code, block.size, self.kind)[1]
        moves.scatter(block, moves.scattered(code.where(short, copy, addresses), self.kind))
        size = rows * (self.width * DTYPES[self.kind].itemsize)
        code.branch(short, list, lambda: moves.copy_lanes(addresses, copy, size))

    def write_row(self, index: Value, row: Array) -> None:
        """`row` may have any shape."""
        run = self._run(index)
        if self.code.lanes == 1:
            return moves.store_alone(row, run)
        moves.scatter(row, moves.scattered(run.address(0), self.kind))
