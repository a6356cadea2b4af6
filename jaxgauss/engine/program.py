"""A jaxpr as one flat list of steps, with its calls inlined and its dead steps removed."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxgauss import unstable

_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}


class Step(NamedTuple):
    name: str
    parameters: dict[str, Any]
    inputs: list[int]
    outputs: list[int]
    types: list[Any]
    """Of the outputs."""
    primitive: Any = None


class Program:
    """Its variables are numbers, of which the first are the arguments."""

    def __init__(self, closed: Any) -> None:
        self.steps: list[Step] = []
        self.arguments = len(closed.in_avals)
        self._numbers = itertools.count(self.arguments)
        self.results = self._inline(closed, range(self.arguments))
        self.uses, live = Counter(self.results), set(self.results)
        for step in reversed(self.steps):
            if not live.isdisjoint(step.outputs):
                live.update(step.inputs)
                self.uses.update(set(step.inputs))
        self.steps = [step for step in self.steps if not live.isdisjoint(step.outputs)]

    def _add(
        self, name: str, parameters: Any, inputs: list[int], types: list[Any], primitive: Any = None
    ) -> list[int]:
        outputs = [next(self._numbers) for _ in types]
        self.steps.append(Step(name, parameters, inputs, outputs, types, primitive))
        return outputs

    def _constant(self, numbers: Any, own: Any) -> int:
        return self._add("constant", {"numbers": numbers}, [], [own])[0]

    def _inline(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, numbers in zip(jaxpr.constvars, closed.consts, strict=True):
            known[variable] = self._constant(numbers, variable.aval)

        def read(a: Any) -> int:
            return self._constant(a.val, a.aval) if isinstance(a, unstable.Literal) else known[a]

        for equation in jaxpr.eqns:
            name, inputs = equation.primitive.name, list(map(read, equation.invars))
            if name in _CALLS:
                outputs = self._inline(equation.params[_CALLS[name]], inputs)
            else:
                types = [v.aval for v in equation.outvars]
                outputs = self._add(name, equation.params, inputs, types, equation.primitive)
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def varying(self, arguments: Sequence[bool]) -> list[bool]:
        """Which results may differ between the lanes, given which arguments do."""
        found = {i for i, varies in enumerate(arguments) if varies}
        for step in self.steps:
            if step.name != "jaxgauss_anywhere" and not found.isdisjoint(step.inputs):
                found.update(step.outputs)
        return [result in found for result in self.results]


def operations(closed: Any) -> Iterator[str]:
    """The names of the primitives in a jaxpr, at any depth."""
    for equation in getattr(closed, "jaxpr", closed).eqns:
        yield equation.primitive.name
        for inner in unstable.jaxprs_in_params(equation.params):
            yield from operations(inner)


def pruned(closed: Any) -> Program:
    """Also without the results of branches and loops that nothing reads."""
    return Program(unstable.without_dead_code(closed))
