"""Feeding one group of lanes to a kernel: loading its operands and storing its results.

A lane takes a *task*: one problem, or one segment of a problem's points or rows. How many there are
of each is read at run time, so one compiled kernel serves every batch size and number of rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgauss.engine.llvm import arrays, moves, wide
from jaxgauss.engine.llvm.arrays import Array, Passed, Registers, Stored
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.layout import Layout, Operand, Sharing, Sizes, Use
from jaxgauss.engine.llvm.tables import Segment, Table
from jaxgauss.engine.llvm.translate import Translation
from jaxgauss.engine.llvm.values import DTYPES, Value
from jaxgauss.engine.program import Program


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
        row = (self.task - self.problem * sizes.segments) * sizes.segment_rows
        count = code.least(sizes.rows - row, sizes.segment_rows)
        self.segment = Segment(self.problem, sizes.tasks // sizes.segments, row, count)
        known = self.translation.known
        arguments = {i: self._operand(i, own) for i, own in self.used.items() if i not in known}
        tables: dict[int, Any] = {
            i: a for i, a in arguments.items() if self.used[i].use is Use.POINTS
        }
        state = {i: a for i, a in arguments.items() if self.used[i].use is Use.CARRIED}
        self.translation.provide({i: a for i, a in arguments.items() if i not in tables | state})
        results = list(zip(self.program.results, layout.results, self.buffers.results, strict=True))
        if layout.block == 1:
            return self._take_steps(tables, state, results)
        ready = [own for own in results if own[1].use is Use.WHOLE and own[0] in known]
        for variable, _, base in ready:
            self._store(known[variable], base)
        if layout.block:
            self._visit_points(tables, [own for own in results if own not in ready])

    def _operand(self, i: int, operand: Operand) -> Array:
        code, base, problem = self.code, self.buffers.operands[i], self.problem
        if operand.sharing is Sharing.INDEXED:
            problem = (
                Stored(code, (1,), "i32", False, self.buffers.indices[i]).flat(problem).to("i64")
            )
        elif operand.sharing is Sharing.SHARED:
            problem = code.constant(0, "i64")
        if operand.use in (Use.POINTS, Use.ROWS):
            segment = self.segment._replace(problem=problem, problems=self.sizes.lengths[i])
            return Table(base, self.kind, operand.shape[1], self.sizes, segment)
        if operand.sharing is Sharing.SHARED:
            return Stored(code, operand.shape, self.kind, False, base)
        numbers = math.prod(operand.shape)
        if code.lanes == 1:
            run = wide.Run(base, self.kind, problem * numbers, numbers)
            return moves.load_alone(run, operand.shape)

        def staged() -> list[Value]:
            copy, lanes = moves.staging(code, numbers, self.kind)
            size = code.constant(numbers * DTYPES[self.kind].itemsize, "i64")
            moves.copy_lanes(lanes, code.address(base, self.kind, problem * numbers), size)
            return [copy]

        apart = self.is_short | (self.sizes.segments > 1) | (operand.sharing is Sharing.INDEXED)
        in_place = code.address(base, self.kind, self.first * numbers)
        return moves.load(
            code.branch(apart, lambda: [in_place], staged)[0], operand.shape, self.kind
        )

    def _store(self, a: Array, base: Value) -> None:
        code, run = self.code, wide.Run(base, self.kind, self.first * a.size, a.size)
        if code.lanes == 1:
            return moves.store_alone(a, run)
        copy, target = moves.staging(code, a.size, self.kind)[0], run.address(0)
        moves.store(a, code.where(self.is_short, copy, target))
        size = (self.sizes.tasks - self.first) * (a.size * DTYPES[self.kind].itemsize)
        code.branch(self.is_short, list, lambda: moves.copy(target, copy, size))

    def _visit_points(self, tables: dict[int, Table], results: list[Any]) -> None:
        """Writes the loop over blocks of points, and stores these `results`."""
        code, block, known = self.code, self.layout.block, self.translation.known
        zero = code.constant(0, self.kind)
        sums = {
            own: Array(code, own[1].shape, self.kind, False, lambda *_: zero).stored(code.lanes > 1)
            for own in results
            if own[1].use is Use.SUMMED
        }

        def add(total: Array, new: Array) -> None:
            total.fill(Array(code, new.shape, self.kind, True, lambda *i: total[i] + new[i]))

        def step(index: Any) -> None:
            start = code.value(index * block)
            self.translation.provide(
                {i: table.read(start, block, zeros=bool(sums)) for i, table in tables.items()}
            )
            for variable, result, base in results:
                new = known[variable]
                if result.use is Use.POINTS:
                    Table(base, self.kind, new.shape[1], self.sizes, self.segment).write(start, new)
                elif result.use is Use.SUMMED:
                    add(sums[variable, result, base], new)
                else:
                    # It is the same for every block, but shares a branch with what is not.
                    self._store(new, base)

        # No lane has more points than the first segment of a problem, and one lane knows its own.
        longest = self.segment.rows if code.lanes == 1 else self.sizes.segment_rows
        code.each(0, (longest + (block - 1)) // block, step)
        for (*_, base), total in sums.items():
            self._store(total, base)

    def _take_steps(self, tables: dict[int, Table], state: dict[int, Array], results: Any) -> None:
        """Writes the loop over single rows, in which the first results are the next `state`."""
        code, sizes, known = self.code, self.sizes, self.translation.known
        places = [i for i, own in enumerate(self.layout.operands) if own.use is Use.CARRIED]
        types = [(self.layout.operands[i].shape, self.kind, code.lanes > 1) for i in places]
        zero = code.constant(0, self.kind)

        def counter(value: Value) -> Array:
            return Registers(code, (), "i64", False, [value])

        def step(now: list[Array]) -> list[Array]:
            done = now[-1][()]
            row = sizes.rows - 1 - done if self.layout.reverse else done
            rows = {i: table.read(row, 1) for i, table in tables.items()}
            self.translation.provide(rows | dict(zip(places, now, strict=False)))
            for variable, _, base in results[len(places) :]:
                new = known[variable]
                Table(base, self.kind, new.size, sizes, self.segment).write_row(row, new)
            return [*(known[own[0]] for own in results[: len(places)]), counter(done + 1)]

        # A part of the state that no step reads has no buffer.
        start = [
            state.get(i) or Array(code, *own, lambda *_: zero)
            for i, own in zip(places, types, strict=True)
        ]
        last = Passed(code, [*types, ((), "i64", False)]).loop(
            [*start, counter(code.constant(0, "i64"))], lambda now: now[-1][()] < sizes.rows, step
        )
        for a, (*_, base) in zip(last[:-1], results, strict=False):
            self._store(a, base)
