"""A kernel that is the step of a loop over rows, such as the times of a series.

Generated code runs the whole loop in one call, with the state in the cache. On XLA, and for
derivatives, it is a `lax.scan` whose step is a kernel over the batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.engine import partition
from jaxgauss.engine.call import Shape, Steps, configured
from jaxgauss.engine.primitive import run


@dataclass(frozen=True)
class _Step:
    """A step that takes flat lists: the entries of a row, the state, and what is fixed."""

    function: Callable[..., Any]
    structure: Any
    cores: tuple[Shape, ...]
    """Of each operand: (r, c) for a matrix, and (k,) for a point."""
    results: tuple[Shape, ...]
    """The same for the new state, and then for the outputs."""
    rows: int
    carried: int
    reverse: bool

    def __call__(self, *operands: Array) -> list[Array]:
        row, state, fixed = self.structure.unflatten(operands)
        return jax.tree.leaves(self.function(state, fixed, row))


def _in_order(*operands: Array, step: _Step) -> list[Array]:
    """With the matrices first, as `run` passes them."""
    order = np.argsort([len(core) == 1 for core in step.cores], stable=True)
    return step(*(operands[i] for i in np.argsort(order)))


def _on_row(*operands: Array, step: _Step) -> list[Array]:
    """With each entry of a row as one row of a table."""
    return step(*(a.reshape(_matrix(c)) for a, c in zip(operands, step.cores, strict=True)))


def _on_tables(*operands: Array, step: _Step) -> list[Array]:
    """The whole loop of one problem."""
    tables = [
        a.reshape((len(a),) * (i < step.rows) + core)
        for i, (a, core) in enumerate(zip(operands, step.cores, strict=True))
    ]
    return [
        a.reshape(_matrix(core) if i < step.carried else (len(a), math.prod(core)))
        for i, (a, core) in enumerate(zip(_loop(step, 0, tables), step.results, strict=True))
    ]


def _matrix(core: Shape) -> Shape:
    return (1, *core)[-2:]


def _loop(step: _Step, depth: int, operands: Sequence[Array], in_place: bool = False) -> Any:
    """Rows are read `in_place`, or from a copy that has them first, which suits a gradient."""
    rows, rest = operands[: step.rows], operands[step.rows :]
    state, fixed = list(rest[: step.carried]), rest[step.carried :]

    def advance(state: list[Array], row: Any) -> Any:
        row = [lax.dynamic_index_in_dim(a, row, depth, False) for a in rows] if in_place else row
        own = [*row, *state, *fixed]
        matrices, points = ([a for a in own if a.ndim == depth + rank] for rank in (2, 1))
        found = run(_in_order, matrices, points, step.results, step=step)
        return list(found[: step.carried]), found[step.carried :]

    times = (
        jnp.arange(rows[0].shape[depth]) if in_place else [jnp.moveaxis(a, depth, 0) for a in rows]
    )
    state, outputs = lax.scan(advance, state, times, reverse=step.reverse)
    return [*state, *(jnp.moveaxis(a, 0, depth) for a in outputs)]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_place(step: _Step, depth: int, operands: Sequence[Array]) -> list[Array]:
    return _loop(step, depth, operands, in_place=operands[0].shape[depth] > 0)


@_in_place.defjvp
def _in_place_jvp(step: _Step, depth: int, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_loop, step, depth), primals, tangents)


def scan(
    function: Callable[..., Any],
    state: Any,
    fixed: Any,
    rows: Any,
    depth: int,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`state, output = function(state, fixed, row)` for each row. Gives the last state and outputs.

    Every leaf has `depth` batch axes, which broadcast; then in `rows` and in the outputs, the axis
    of the rows; and then is a matrix (r, c) or a point (k,). The step sees points as `run` shows
    them, (n, k), so work on matrices that points share is done once. `function` is hashable.
    """
    operands, structure = jax.tree.flatten((rows, state, fixed))
    operands, (count, carried) = (
        partition.varying_alike(operands),
        (len(jax.tree.leaves(tree)) for tree in (rows, state)),
    )
    cores = tuple(a.shape[depth + (i < count) :] for i, a in enumerate(operands))
    # Matrices have no axis of this length, so it shows which results are points.
    mark = 1 + 2 * max(map(max, cores))
    types = [jax.ShapeDtypeStruct((mark, *own)[-2:], operands[0].dtype) for own in cores]
    with partition.no_mesh():
        row, *others = structure.unflatten(types)
        found, returned = jax.tree.flatten(jax.eval_shape(function, *others, row))
    results = tuple(a.shape[1:] if len(a) == mark else a.shape for a in found)
    step = _Step(function, structure, cores, results, count, carried, reverse)

    batch = np.broadcast_shapes(*(a.shape[:depth] for a in operands))
    pairs = zip(operands, cores, strict=True)
    shared = np.broadcast_shapes((1,) * depth, *(a.shape[:depth] for a, c in pairs if len(c) == 2))
    if shared != batch:
        for i in range(count, count + carried):
            operands[i] = jnp.broadcast_to(
                operands[i], (batch, shared)[len(cores[i]) - 1] + cores[i]
            )
        return returned.unflatten(_in_place(step, depth, operands))
    length = operands[0].shape[depth]
    tables = [
        a.reshape(*a.shape[:depth], *((length, math.prod(core)) if i < count else _matrix(core)))
        for i, (a, core) in enumerate(zip(operands, cores, strict=True))
    ]
    shapes = [_matrix(c) if i < carried else (length, math.prod(c)) for i, c in enumerate(results)]
    steps = Steps(configured(_on_row, step=step), tuple(map(_matrix, results)), carried, reverse)
    found = run(_on_tables, tables, [], shapes, datasets=count, steps=steps, step=step)
    return returned.unflatten(
        a.reshape(batch + (length,) * (i >= carried) + core)
        for i, (a, core) in enumerate(zip(found, results, strict=True))
    )
