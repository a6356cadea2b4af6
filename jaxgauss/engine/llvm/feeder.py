"""Feeding one group of lanes to a kernel: loading its operands and storing its results.

A lane takes a *task*: one problem, or one segment of a problem's points or rows. How many there are
of each is read at run time, so one compiled kernel serves every batch size and number of rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgauss.engine.llvm import arrays, moves
from jaxgauss.engine.llvm.arrays import Array, Stored
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.layout import Layout, Operand, Sharing, Sizes, Use
from jaxgauss.engine.llvm.program import Program
from jaxgauss.engine.llvm.translate import Translation
from jaxgauss.engine.llvm.values import DTYPES, Index, Value


class Table(Array):
    """A long operand or result, which stays in memory and is visited in blocks of rows."""

    def __init__(
        self, feeder: "Feeder", base: Value, width: int, problem: Any, problems: Any
    ) -> None:
        code, sizes, self.width = feeder.code, feeder.sizes, width
        super().__init__(code, (1, width), feeder.kind, code.lanes > 1, self._refuse)
        self.base, self.count, self.end = base, feeder.count, problems * sizes.rows * width
        self.first = (problem * sizes.rows + feeder.first_row) * width
        self.lead = sizes.lead * width

    def _refuse(self, *_: Any) -> Value:
        raise NotImplementedError("a kernel must reach the rows of a dataset through `engine.rows`")

    def _staging(self, numbers: int) -> Value:
        own = self.code.allocate(self.code.lanes * numbers * DTYPES[self.kind].itemsize)
        return self.code.address(own, self.kind, arrays.lane_numbers(self.code) * numbers)

    def _places(self, addresses: Value) -> moves.Places:
        starts = moves.table(addresses)
        return lambda lane, offset: self.code.address(starts(lane), self.kind, offset)

    def read(self, start: Value, rows: int, zeros: bool = False) -> Array:
        """`rows` rows from `start` on. Past the end of the task's come any numbers, or `zeros`."""
        code, shape = self.code, (rows, self.width)
        start = code.least(code.most(start.to("i64"), 0), self.count - 1 + int(code.lanes > 1))
        left, offset = self.count - start, code.splat(self.first + start * self.width)
        addresses = code.address(self.base, self.kind, offset)
        if code.lanes == 1:
            own = Stored(code, shape, self.kind, False, addresses)
            block = own.view(
                shape, lambda i, j: (Index.of(code.least(i, left - 1)) if rows > 1 else 0, j)
            )
        else:
            block = self._gathered(addresses, offset, shape)

        def at(i: Any, j: Any) -> Value:
            return code.where(code.value(i).to("i32") < left.to("i32"), block[i, j], 0)

        return Array(code, shape, self.kind, self.varying, at, False) if zeros else block

    def _gathered(self, addresses: Value, offset: Value, shape: tuple[int, int]) -> Array:
        code, size, numbers = self.code, DTYPES[self.kind].itemsize, max(math.prod(shape), 4)

        def staged() -> list[Value]:
            copy = self._staging(numbers)
            moves.copy_lanes(copy, addresses, code.least(self.end - offset, numbers) * size)
            return [copy]

        # Reading on into the next dataset does no harm, but the buffer's end must not be passed.
        overruns = code.anywhere(offset + numbers > self.end)
        places = self._places(code.branch(overruns, lambda: [addresses], staged)[0])

        def ahead(start: Any, _: int) -> list[Value]:
            lanes = range(code.lanes if shape[0] > 1 and moves.opens_line(start, self.kind) else 0)
            return [code.address(places(i, start), self.kind, self.lead) for i in lanes]

        return moves.gathered(code, shape, self.kind, places, ahead)

    def write(self, start: Value, block: Array) -> None:
        code = self.code
        rows = code.most(code.least(self.count - start, block.shape[0]), 0)
        addresses = code.address(self.base, self.kind, code.splat(self.first + start * self.width))
        short, copy = code.anywhere(rows < block.shape[0]), self._staging(block.size)
        size = rows * (self.width * DTYPES[self.kind].itemsize)
        if block.shape[0] == 1:
            return moves.store(block, addresses)
        target = code.where(short, copy, addresses)
        moves.store(block, target) if code.lanes == 1 else moves.scatter(
            block, self._places(target)
        )
        code.branch(short, list, lambda: moves.copy_lanes(addresses, copy, size) or [])


class _Buffers(NamedTuple):
    operands: Sequence[Value]
    indices: dict[int, Value]
    """For each operand that is `Sharing.INDEXED`, the entry that each problem reads."""
    results: Sequence[Value]


class Feeder:
    def __init__(
        self, code: Code, program: Program, layout: Layout, buffers: Sequence[Value], sizes: Sizes
    ) -> None:
        """Writes the work on operands that all problems share. `buffers` is in XLA's order."""
        self.code, self.layout, self.sizes, self.kind = code, layout, sizes, layout.kind
        self.program, self.translation = program, Translation(code, program)
        count = len(layout.operands)
        indexed = [i for i, own in enumerate(layout.operands) if own.sharing is Sharing.INDEXED]
        indices = dict(zip(indexed, buffers[count:], strict=False))
        self.buffers = _Buffers(buffers[:count], indices, buffers[count + len(indices) :])
        self.used = {i: own for i, own in enumerate(layout.operands) if program.uses[i]}
        self.translation.provide(
            {
                i: Stored(code, own.shape, self.kind, False, buffers[i])
                for i, own in self.used.items()
                if own.sharing is Sharing.SHARED and own.use is Use.WHOLE
            }
        )

    def feed(self, first: Value) -> None:
        """Writes the work on the tasks from `first` on. Lanes past the end repeat the last task."""
        code, sizes, layout = self.code, self.sizes, self.layout
        self.first, self.is_short = first, first + code.lanes > sizes.tasks
        self.task = code.least(first + arrays.lane_numbers(code), sizes.tasks - 1)
        self.problem = self.task // sizes.segments if layout.segmented else self.task
        self.first_row = (self.task - self.problem * sizes.segments) * sizes.segment_rows
        self.count = code.least(sizes.rows - self.first_row, sizes.segment_rows)
        known = self.translation.known
        arguments = {i: self._operand(i, own) for i, own in self.used.items() if i not in known}
        tables: dict[int, Any] = {
            i: a for i, a in arguments.items() if self.used[i].use is Use.POINTS
        }
        self.translation.provide({i: a for i, a in arguments.items() if i not in tables})
        results = list(zip(self.program.results, layout.results, self.buffers.results, strict=True))
        ready = [own for own in results if own[1] is Use.WHOLE and own[0] in known]
        for variable, _, base in ready:
            self._store(known[variable], base)
        if layout.block:
            self._visit_points(tables, [None if own in ready else own for own in results])

    def _operand(self, i: int, operand: Operand) -> Array:
        code, base, problem = self.code, self.buffers.operands[i], self.problem
        if operand.sharing is Sharing.INDEXED:
            problem = (
                Stored(code, (1,), "i32", False, self.buffers.indices[i]).flat(problem).to("i64")
            )
        elif operand.sharing is Sharing.SHARED:
            problem = code.constant(0, "i64")
        if operand.use is not Use.WHOLE:
            return Table(self, base, operand.shape[1], problem, self.sizes.lengths[i])
        numbers = math.prod(operand.shape)
        if code.lanes == 1:
            return moves.load(
                code.address(base, self.kind, problem * numbers), operand.shape, self.kind
            )

        def staged() -> list[Value]:
            copy, lanes, size = self._staging(numbers)
            moves.copy_lanes(lanes, code.address(base, self.kind, problem * numbers), size)
            return [copy]

        apart = self.is_short | (self.sizes.segments > 1) | (operand.sharing is Sharing.INDEXED)
        in_place = code.address(base, self.kind, self.first * numbers)
        return moves.load(
            code.branch(apart, lambda: [in_place], staged)[0], operand.shape, self.kind
        )

    def _staging(self, numbers: int) -> tuple[Value, Value, Value]:
        """Room for `numbers` in each lane: its address, each lane's address, and their size."""
        code, size = self.code, numbers * DTYPES[self.kind].itemsize
        copy = code.allocate(code.lanes * size)
        lanes = code.address(copy, self.kind, arrays.lane_numbers(code) * numbers)
        return copy, lanes, code.constant(size, "i64")

    def _store(self, a: Array, base: Value) -> None:
        code = self.code
        target = code.address(base, self.kind, self.first * a.size)
        if code.lanes == 1:
            return moves.store(a, target)
        copy, _, size = self._staging(a.size)
        moves.store(a, code.where(self.is_short, copy, target))
        arguments = target, copy, (self.sizes.tasks - self.first) * size, code.constant(False, "i1")
        copy_back = ("llvm.memcpy.p0.p0.i64", "void", False, *arguments)
        code.branch(self.is_short, list, lambda: code.call(*copy_back) or [])

    def _visit_points(self, tables: dict[int, Table], results: list[Any]) -> None:
        """Writes the loop over blocks of points, and stores the `results` that are not None."""
        code, block, known = self.code, self.layout.block, self.translation.known
        zero, uses = code.constant(0, self.kind), self.program.uses
        sums = {
            own: Array(code, shape, self.kind, False, lambda *_: zero).stored(code.lanes > 1)
            for own, shape in zip(results, self.layout.result_shapes, strict=True)
            if own and own[1] is Use.SUMMED
        }

        def add(total: Array, new: Array) -> None:
            total.fill(Array(code, new.shape, self.kind, True, lambda *i: total[i] + new[i]))

        def step(index: Any) -> None:
            start = code.value(index * block)
            blocks = {i: table.read(start, block, zeros=bool(sums)) for i, table in tables.items()}
            self.translation.provide(
                {i: a.computed() if uses[i] > 1 else a for i, a in blocks.items()}
            )
            for variable, use, base in filter(None, results):
                new = known[variable]
                if use is Use.POINTS:
                    Table(self, base, new.shape[1], self.problem, 0).write(start, new)
                elif use is Use.SUMMED:
                    add(sums[variable, use, base], new)
                else:
                    # It is the same for every block, but shares a branch with what is not.
                    self._store(new, base)

        # No lane has more points than the first segment of a problem, and one lane knows its own.
        longest = self.count if code.lanes == 1 else self.sizes.segment_rows
        code.each(0, (longest + (block - 1)) // block, step)
        for (*_, base), total in sums.items():
            self._store(total, base)
