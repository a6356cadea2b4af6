"""From the steps of a program to loops.

Elementwise steps and views only compose formulas. An array is computed when a second step reads it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import jax
import numpy as np

from jaxgauss.engine.llvm import arrays, elementary
from jaxgauss.engine.llvm.arrays import Array, Passed, Registers, Stored
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.machine import REDUCTIONS, Machine, plus, reduced
from jaxgauss.engine.llvm.values import DTYPES, KINDS, REAL, Value
from jaxgauss.engine.llvm.views import affine, broadcast, clamped, padded_axis, shifted, window
from jaxgauss.engine.program import Program, Step


class Translation:
    """Writes each step of a program as soon as its inputs are there.

    So what depends only on the arguments that come first stays outside the loops over the others.
    """

    def __init__(self, code: Code, program: Program) -> None:
        self.code, self.program, self.waiting = code, program, program.steps
        self.known: dict[int, Array] = {}

    def _shared(self, variable: int, a: Array) -> Array:
        return a.computed() if self.program.uses[variable] > 1 else a

    def provide(self, arguments: dict[int, Array]) -> None:
        known, steps, self.waiting = self.known, self.waiting, []
        known.update((i, self._shared(i, a)) for i, a in arguments.items())
        for step in steps:
            if not all(i in known for i in step.inputs):
                self.waiting.append(step)
                continue
            results = _write(self.code, step, [known[i] for i in step.inputs])
            for i, result in zip(step.outputs, results, strict=True):
                known[i] = self._shared(i, result)
        for i in (i for step in self.waiting for i in step.inputs if i in known):
            known[i] = known[i].computed()


def translate(code: Code, program: Program, arguments: Sequence[Array]) -> list[Array]:
    translation = Translation(code, program)
    translation.provide(dict(enumerate(arguments)))
    return [translation.known[i] for i in program.results]


@cache
def _traced(function: Callable[..., Any], kinds: tuple[str, ...]) -> Program:
    with jax.enable_x64("double" in kinds):
        types = (jax.ShapeDtypeStruct((), DTYPES[kind]) for kind in kinds)
        return Program(jax.make_jaxpr(function)(*types))


def apply(function: Callable[..., Any], *values: Value) -> Any:
    """A JAX function of numbers, on values."""
    code, program = values[0].code, _traced(function, tuple(a.kind for a in values))
    scalars = [Registers(code, (), a.kind, a.varying, [a]) for a in values]
    results = [a[()] for a in translate(code, program, scalars)]
    return results if len(results) > 1 else results[0]


def _quotient(a: Value, b: Value) -> Value:
    # A processor stops at an integer division by zero, where XLA does not.
    return a / (b if a.kind in REAL else a.code.where(b.equals(0), 1, b))


def _power(a: Value, y: int) -> Value:
    if y <= 0:
        return 1 / _power(a, -y) if y else a.code.constant(1, a.kind)
    return reduce(operator.mul, [a] * y)


_ELEMENTWISE: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "add_any": operator.add,
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "eq": Value.equals,
    "ne": Value.differs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
    "max": lambda a, b: a.code.most(a, b),
    "min": lambda a, b: a.code.least(a, b),
    "square": lambda a: a * a,
    "sqrt": lambda a: a.code.intrinsic("sqrt", a),
    "rsqrt": lambda a: 1 / a.code.intrinsic("sqrt", a),
    "sign": lambda a: a.code.where(a > 0, 1, a.code.where(a < 0, -1, a)),
    "is_finite": lambda a: abs(a) < math.inf,
    "select_n": lambda test, a, b: a.code.where(test.to("i1"), b, a),
    "log": partial(apply, elementary.log),
    "exp": partial(apply, elementary.exp),
}


def _write(code: Code, step: Step, inputs: list[Array]) -> Sequence[Array]:
    name, options, shape = step.name, step.parameters, step.types[0].shape
    varying, kind = any(a.varying for a in inputs), KINDS.get(step.types[0].dtype.name, "")
    formula = partial(Array, code, shape, kind, varying)
    if name in _ELEMENTWISE:
        inputs = [broadcast(a, shape, range(len(a.shape))) for a in inputs]
        result = formula(lambda *i: _ELEMENTWISE[name](*(a[i] for a in inputs)), False)
        if name in ("mul", "square") and kind in REAL:
            result.factors = (inputs * 2)[:2]
        elif name in ("add", "add_any") and any(a.factors for a in inputs):
            other, term = sorted(inputs, key=lambda a: bool(a.factors))
            result.at = lambda *i: plus(other[i], term, i)
        return [result]
    if name in REDUCTIONS:
        return [reduced(name, inputs[0], options["axes"], shape)]
    a, *rest = inputs or [formula()]
    table: Any = a
    match name:
        case "constant":
            return [arrays.constant(code, options["numbers"], step.types[0].dtype)]
        case "empty" | "empty2":
            return [formula(lambda *_: code.constant(0, kind))]
        case "iota":
            return [formula(lambda *i: code.value(i[options["dimension"]]).to(kind))]
        case "stop_gradient" | "copy" | "optimization_barrier" | "reshard":
            return inputs
        case "convert_element_type":
            return [a if a.kind == kind else formula(lambda *i: a[i].to(kind), a.cheap)]
        case "bitcast_convert_type":

            def cast(value: Value) -> Value:
                return value.like(f"bitcast {value} to {code.type(kind, value.varying)}", kind)

            return [formula(lambda *i: cast(a[i]), a.cheap)]
        case "integer_pow":
            result = formula(lambda *i: _power(a[i], options["y"]), False)
            result.factors = (a, a) if options["y"] == 2 and kind in REAL else ()
            return [result]
        case "broadcast_in_dim":
            return [broadcast(a, shape, options["broadcast_dimensions"])]
        case "transpose":
            return [broadcast(a, shape, np.argsort(options["permutation"]).tolist())]
        case "reshape" | "squeeze" if not options.get("dimensions") or name == "squeeze":
            if isinstance(a, Stored):
                return [Stored(code, shape, kind, a.varying, a.base)]
            old, new = ([i for i, n in enumerate(own) if n != 1] for own in (a.shape, shape))
            if [a.shape[i] for i in old] == [shape[i] for i in new]:
                places = dict(zip(old, new, strict=True))
                return [broadcast(a, shape, [places.get(i, 0) for i in range(len(a.shape))])]
            return [formula(lambda *i: a.flat(formula().offset(i)), a.cheap)]
        case "rev":
            flips = [
                (-1, n - 1) if i in options["dimensions"] else (1, 0) for i, n in enumerate(shape)
            ]
            return [a.view(shape, affine(flips))]
        case "slice":
            strides = options["strides"] or [1] * len(shape)
            return [a.view(shape, affine(zip(strides, options["start_indices"], strict=True)))]
        case "dynamic_slice":
            return [a.view(shape, window(code, rest, a.shape, shape))]
        case "split":
            starts = np.cumsum([0, *options["sizes"]]).tolist()
            moves = (shifted(len(shape), options["axis"], start) for start in starts)
            return [a.view(own.shape, move) for own, move in zip(step.types, moves, strict=False)]
        case "unstack":
            axis = options["axis"]
            moves = (lambda *i, k=k: (*i[:axis], k, *i[axis:]) for k in range(a.shape[axis]))
            return [a.view(shape, move) for move in moves]
        case "jaxgauss_take":
            a, order, depth = a.computed(), rest[0], len(rest[0].shape)

            def taken(*i: Any) -> Value:
                return a[clamped(code, order[i[:depth]], a.shape[0] - 1), *i[depth:]]

            return [formula(taken, False)]
        case "jaxgauss_anywhere":
            return [Registers(code, (), kind, False, [code.anywhere(a[()])])]
        case "jaxgauss_loops":
            return [options["operation"].loops(Machine(code, kind, varying, apply), *inputs)]
        case "jaxgauss_row_count":
            return [Registers(code, (), kind, varying, [table.count.to(kind)])]
        case "jaxgauss_read_rows":
            return [table.read(rest[0][()], shape[0])]
        case "cond":
            return _cond(code, step, a[()], rest)
        case "while":
            return _while(code, options, inputs)
    result = arrays.empty(code, shape, kind, varying)
    match name:
        case "concatenate":
            axis, start = options["dimension"], 0
            for part in inputs:
                result.fill(part, shifted(len(shape), axis, start))
                start += part.shape[axis]
        case "stack":
            for place, part in enumerate(inputs):
                axis = options["axis"]
                result.fill(part, lambda *i, k=place, axis=axis: (*i[:axis], k, *i[axis:]))
        case "pad":
            result.fill(broadcast(rest[0], shape, ()))
            # Negative padding cuts entries off.
            axes = [
                padded_axis(*own)
                for own in zip(a.shape, shape, options["padding_config"], strict=True)
            ]
            kept = a.view(tuple(own[0] for own in axes), affine((1, own[1]) for own in axes))
            result.fill(kept, affine(own[2:] for own in axes))
        case _:
            raise NotImplementedError(f"generated code has no operation {name} with {options}")
    return [result]


def _cond(code: Code, step: Step, test: Value, inputs: list[Array]) -> list[Array]:
    if test.varying:
        raise NotImplementedError("a branch must be the same in every lane; see `anywhere`")
    usual, rare = map(Program, step.parameters["branches"])
    flags = [a.varying for a in inputs]
    passed = Passed.of(code, step.types, list(map(max, usual.varying(flags), rare.varying(flags))))
    ways = (lambda own=own: passed.pack(translate(code, own, inputs)) for own in (usual, rare))
    return passed.unpack(code.branch(test.to("i1"), *ways))


def _while(code: Code, options: Any, inputs: list[Array]) -> list[Array]:
    test, body = Program(options["cond_jaxpr"]), Program(options["body_jaxpr"])
    first, second = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
    fixed, state = [a.computed() for a in inputs[:second]], inputs[second:]
    flags, before = [a.varying for a in state], None
    while flags != before:
        after = body.varying([a.varying for a in fixed[first:]] + flags)
        before, flags = flags, list(map(max, flags, after))
    passed = Passed.of(code, options["body_jaxpr"].out_avals, flags)

    def going(now: list[Array]) -> Value:
        value = translate(code, test, fixed[:first] + now)[0][()]
        if value.varying:
            raise NotImplementedError("a loop must end in every lane at once; see `anywhere`")
        return value

    return passed.loop(state, going, lambda now: translate(code, body, fixed[first:] + now))
