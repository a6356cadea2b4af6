"""Cholesky, solve, product and triangularisation, as index loops that any `Machine` can run.

They work on squares of `machine.width` running sums, so that each number loaded is used several
times. Every sum runs in the order of its index, and so has the same bits at any width.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxgauss.engine.operations import Machine
from jaxgauss.linalg import rules

Sums = dict[tuple[int, int], Any]
"""Running sums, by their row and column within a block."""


def _add_products(machine: Machine, sums: Sums, span: Any, left: Any, right: Any) -> Sums:
    """Adds left(r, k) right(k, c) to each sum, for each k in the `span`."""

    def step(k: Any, totals: list[Any]) -> list[Any]:
        rows = {r: left(r, k) for r in sorted({r for r, _ in sums})}
        columns = {c: right(k, c) for c in sorted({c for _, c in sums})}
        pairs = zip(sums, totals, strict=True)
        return [machine.multiply_add(rows[r], columns[c], total) for (r, c), total in pairs]

    start, stop = span
    return dict(zip(sums, machine.add_up(start, stop, list(sums.values()), step), strict=True))


def _places(rows: list[Any], columns: list[Any]) -> list[tuple[int, int]]:
    """Those of a block, or of its lower triangle if it lies on the diagonal."""
    every = ((r, c) for r in range(len(rows)) for c in range(len(columns)))
    return [(r, c) for r, c in every if rows is not columns or c <= r]


def _lower_blocks(machine: Machine, size: int, step: Callable[[Any, Any], None]) -> None:
    """`step(rows, columns)` down each column of blocks. On the diagonal the two are one list."""
    width = machine.width

    def downwards(j: Any) -> None:
        columns = [j * width + k for k in range(width)]
        step(columns, columns)
        machine.blocks(j + 1, size, lambda rows: step(rows, columns))

    machine.each(0, size // width, downwards)
    if rest := list(range(size - size % width, size)):
        step(rest, rest)


def product(machine: Machine, a: Any, b: Any, sides: tuple[str, str], symmetric: bool) -> Any:
    """a b. Each of `sides` is "lower", "upper" or "full", and known zeros are skipped."""
    a, b = machine.readable(a), machine.readable(b)
    (*stack, height, depth), width = a.shape, b.shape[-1]
    steps = math.prod(a.shape) * width
    machine.plan(steps // (1 + symmetric + (sides != ("full", "full"))))
    result = machine.empty((*stack, height, width))

    def block(place: tuple[Any, ...], rows: list[Any], columns: list[Any]) -> None:
        start = rows[0] if sides[0] == "upper" else columns[0] if sides[1] == "lower" else 0
        last = (
            columns[-1] if sides[1] == "upper" else rows[-1] if sides[0] == "lower" else depth - 1
        )
        zeros = dict.fromkeys(_places(rows, columns), machine.number(0))
        terms = lambda r, k: a[*place, rows[r], k], lambda k, c: b[*place, k, columns[c]]
        add = partial(_add_products, machine, zeros, (start, last + 1), *terms)
        for (r, c), total in machine.inner(depth * len(zeros), add).items():
            result[*place, rows[r], columns[c]] = total
            if symmetric:
                result[*place, columns[c], rows[r]] = total

    def matrix(*place: Any) -> None:
        if symmetric:
            _lower_blocks(machine, height, partial(block, place))
        else:
            machine.blocks(
                0, height, lambda own: machine.blocks(0, width, partial(block, place, own))
            )

    machine.each(0, stack[0], matrix) if stack else matrix()
    return result


def cholesky(machine: Machine, a: Any) -> Any:
    """It reads each entry of the lower triangle once."""
    size = a.shape[0]
    machine.plan(size**3 // 6 + size**2)
    lower, scales = machine.empty(a.shape), machine.empty((size,))

    def block(rows: list[Any], columns: list[Any]) -> None:
        given = {(r, c): a[rows[r], columns[c]] for r, c in _places(rows, columns)}
        terms = lambda r, k: -lower[rows[r], k], lambda k, c: lower[columns[c], k]
        sums = _add_products(machine, given, (0, columns[0]), *terms)
        for (r, c), total in sums.items():
            i, j = rows[r], columns[c]
            for k in range(c):
                total = machine.multiply_add(-sums[r, k], lower[j, columns[k]], total)
            if rows is columns and r == c:
                sums[r, c] = machine.apply(rules.pivot, total, given[r, c])
                scales[j,] = 1 / sums[r, c]
            else:
                sums[r, c], lower[j, i] = total * scales[j,], machine.number(0)
            lower[i, j] = sums[r, c]

    _lower_blocks(machine, size, block)
    return lower


def solve(machine: Machine, lower: Any, right: Any, triangular: bool) -> Any:
    """lower⁻¹ right. If `right` is `triangular`, so is the result, and its zeros are skipped."""
    lower, (size, width) = machine.readable(lower), right.shape
    machine.plan(size * (size + 1) * width // (6 if triangular else 2))
    result, scales = machine.empty(right.shape), machine.empty((size,))
    machine.each(0, size, lambda i: scales.__setitem__((i,), 1 / lower[i, i]))

    def block(rows: list[Any], columns: list[Any]) -> None:
        given = {(r, c): right[rows[r], columns[c]] for r, c in _places(rows, columns)}
        terms = lambda r, k: -lower[rows[r], k], lambda k, c: result[k, columns[c]]
        span = (0, 0) if rows is columns else (columns[0] if triangular else 0, rows[0])
        sums = _add_products(machine, given, span, *terms)
        for (r, c), total in sums.items():
            for k in range(c if rows is columns else 0, r):
                total = machine.multiply_add(-lower[rows[r], rows[k]], sums[k, c], total)
            if triangular:
                result[columns[c], rows[r]] = machine.number(0)
            result[rows[r], columns[c]] = sums[r, c] = total * scales[rows[r],]

    def downwards(columns: list[Any]) -> None:
        every = partial(machine.blocks, 0, size, lambda rows: block(rows, columns))
        machine.inner(size * size * len(columns) // 2, every)

    _lower_blocks(machine, size, block) if triangular else machine.blocks(0, width, downwards)
    return result


def triangularise(machine: Machine, matrix: Any, floor: Any, share: Any) -> Any:
    """By Givens rotations. See `linalg.triangularise`."""
    (size, width), (lead,) = matrix.shape, floor.shape
    machine.plan(lead * (width - lead) * (size + 4))
    a, lower = machine.empty(matrix.shape), machine.empty((size, min(size, width)))

    def copy(source: Any, target: Any, i: Any, stop: Any) -> None:
        machine.each(0, stop, lambda j: target.__setitem__((i, j), source[i, j]))

    def clear_row(j: Any) -> None:
        def larger(k: Any, peak: list[Any]) -> list[Any]:
            return [machine.apply(rules.larger_magnitude, peak[0], a[j, k])]

        dependent = machine.fold(lead, width, [abs(a[j, j])], larger)[0] <= floor[j,]

        def rotate(step: Any, peak: list[Any]) -> list[Any]:
            # Going from the last column to the first keeps the lower right block triangular.
            k = width - 1 - step
            # The largest entry so far does not wait for the last rotation, as the pivot does.
            peak = larger(k, peak)
            turn = machine.apply(rules.rotation, a[j, j], a[j, k], dependent, *peak)

            def mix(i: Any) -> None:
                a[i, j], a[i, k] = machine.apply(rules.rotated, *turn, a[i, j], a[i, k], share[0,])

            machine.each(j, lead, mix)
            if size > lead:
                machine.each(k, size, mix)
            return peak

        machine.fold(0, width - lead, [abs(a[j, j])], rotate)

    def finish(i: Any) -> None:
        copy(a, lower, i, i + 1)
        machine.each(i + 1, lower.shape[1], lambda j: lower.__setitem__((i, j), machine.number(0)))

    machine.each(0, size, lambda i: copy(matrix, a, i, width))
    machine.each(0, lead, clear_row)
    machine.each(0, lower.shape[1], finish)
    machine.each(lower.shape[1], size, lambda i: copy(a, lower, i, width))
    return lower
