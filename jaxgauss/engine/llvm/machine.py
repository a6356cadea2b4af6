"""Loops with running totals: the machine for the algorithms of `linalg`, and reductions."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgauss.engine import operations, thresholds
from jaxgauss.engine.llvm import arrays
from jaxgauss.engine.llvm.arrays import Array, Registers, Stored
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.values import DTYPES, REAL, Value

REDUCTIONS: dict[str, tuple[Callable[..., Value], float]] = {
    "reduce_sum": (operator.add, 0),
    "reduce_prod": (operator.mul, 1),
    "reduce_max": (lambda a, b: a.code.most(a, b), -math.inf),
    "reduce_min": (lambda a, b: a.code.least(a, b), math.inf),
    "reduce_and": (operator.and_, 1),
    "reduce_or": (operator.or_, 0),
}


class Machine(operations.Machine):
    """What the index loops of `linalg` run on, in generated code."""

    def __init__(self, code: Code, kind: str, varying: bool, apply: Any = None) -> None:
        self.code, self.kind, self.varying, self.written_out = code, kind, varying, False
        self._apply, self._inner = apply, False

    @property
    def width(self) -> int:
        return (
            1
            if self.written_out
            else 2
            if self.code.rare
            else 4
            if self.code.registers >= 32
            else 3
        )

    def plan(self, steps: int) -> None:
        most = 1 if self.code.rare else self.code.unrolling * thresholds.WRITTEN_OUT_STEPS
        self.written_out = steps <= most

    def inner(self, steps: int, method: Callable[[], Any]) -> Any:
        outer, self._inner = (
            self._inner,
            not self.code.rare and steps <= thresholds.WRITTEN_OUT_STEPS // 2,
        )
        result, self._inner = method(), outer
        return result

    def number(self, number: float) -> Value:
        return self.code.constant(number, self.kind)

    def apply(self, function: Callable[..., Any], *values: Any) -> Any:
        return self._apply(function, *values)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Value:
        return self.code.intrinsic("fmuladd", a, b, total)

    def readable(self, a: Array) -> Array:
        return a.computed()

    def empty(self, shape: tuple[int, ...]) -> Array:
        return (Registers if self.written_out else Stored)(
            self.code, shape, self.kind, self.varying
        )

    def fold(self, start: Any, stop: Any, state: Any, step: Any) -> Any:
        if self.written_out or (self._inner and isinstance(start, int) and isinstance(stop, int)):
            return super().fold(start, stop, state, step)
        return self.code.fold(start, stop, [self.code.splat(a, self.varying) for a in state], step)


def plus(total: Value, term: Array, index: Sequence[Any]) -> Value:
    if term.factors:
        return total.code.intrinsic("fmuladd", *(a[index] for a in term.factors), total)
    return total + term[index]


def reduced(name: str, a: Array, axes: Sequence[int], shape: tuple[int, ...]) -> Array:
    code, (combine, start) = a.code, REDUCTIONS[name]
    if a.kind not in REAL and math.isinf(start):
        start = getattr(np.iinfo(DTYPES[a.kind]), "max" if start > 0 else "min")
    machine, kept = (
        Machine(code, a.kind, a.varying),
        [i for i in range(len(a.shape)) if i not in axes],
    )
    machine.written_out = arrays.is_small(code, a.size)
    result, order = machine.empty(shape), np.argsort([*kept, *axes])

    adds, first = name == "reduce_sum", code.constant(start, a.kind)

    def along(places: list[Any], depth: int, totals: list[Value]) -> list[Value]:
        if depth == len(axes):
            pairs = zip(totals, ([own[i] for i in order] for own in places), strict=True)
            return [plus(t, a, i) if adds else combine(t, a[i]) for t, i in pairs]

        def step(k: Any, now: list[Value]) -> list[Value]:
            further = [(*own, k) for own in places]
            if depth + 1 == len(axes) or a.shape[axes[depth + 1]] == 1:
                return along(further, depth + 1, now)
            # Each row has a total of its own, which is more accurate and waits for no other.
            return list(map(combine, now, along(further, depth + 1, [first] * len(now))))

        return (machine.add_up if adds else machine.fold)(0, a.shape[axes[depth]], totals, step)

    def finish(places: list[Any]) -> None:
        totals, terms = [first] * len(places), a.size // max(result.size, 1)
        totals = machine.inner(4 * terms * len(places), lambda: along(places, 0, totals))
        for place, total in zip(places, totals, strict=True):
            result[place] = total

    def row(*i: Any) -> None:
        # Neighbouring totals do not wait for each other.
        machine.blocks(0, shape[-1], lambda js: finish([(*i, j) for j in js]))

    arrays.nest(code, shape[:-1], row, machine.written_out) if shape else finish([()])
    return result
