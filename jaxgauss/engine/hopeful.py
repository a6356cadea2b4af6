"""Running a kernel first as if no problem needed a repair.

On a GPU each branch makes the host wait for its test, and its operands are written to memory. So
the tests are only noted, the usual path fuses, and one branch at the end redoes what failed.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.engine import operations
from jaxgauss.engine.program import Program


def _evaluate(program: Program, arguments: Sequence[Array], tests: list[Array]) -> list[Array]:
    """Takes the usual way at each repair, and adds whether it should have to `tests`."""
    known, own = dict(enumerate(arguments)), {}
    for step in program.steps:
        inputs = [known[i] for i in step.inputs]
        if step.name == "constant":
            found = jnp.asarray(step.parameters["numbers"], step.types[0].dtype)
        elif step.name == "cond" and step.inputs[0] in own:
            tests.append(own[step.inputs[0]])
            found = _evaluate(Program(step.parameters["branches"][0]), inputs[1:], tests)
        else:
            found = step.primitive.bind(*inputs, **step.parameters)
        if step.name == "jaxgauss_anywhere" and step.parameters["rarely"]:
            own[step.outputs[0]] = inputs[0]
        elif step.name == "convert_element_type" and step.inputs[0] in own:
            own[step.outputs[0]] = own[step.inputs[0]]
        known.update(zip(step.outputs, jax.tree.leaves(found), strict=True))
    return [known[i] for i in program.results]


def run(kernel: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    tests: list[Array] = []
    usual = _evaluate(Program(jax.make_jaxpr(kernel)(*operands)), operands, tests)
    if not tests:
        return usual
    return operations.repair(reduce(jnp.logical_or, tests), lambda: kernel(*operands), usual)
