"""Running a function on each shard of its operands, whatever kind of mesh axis splits them.

The function sees plain arrays, so everything below this file is written for one device. It is told
which mesh axes split the rows of its datasets, and adds up over those itself.

Over an automatic axis only the compiler knows the split, and JAX cannot differentiate or map a
function that waits for it. So this is a primitive, whose rules transform the function instead.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import unstable
from jaxgauss.engine import buffers, operations, partition, primitive
from jaxgauss.engine.partition import Labels, Split

ROWS = "rows"
Axes = tuple[Hashable, ...]
"""Names of mesh axes."""


@dataclass(frozen=True, eq=False)
class _Job:
    function: Callable[..., Sequence[Array]]
    """Takes the split, and then this device's part of each operand."""
    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]
    """Of the results."""


@dataclass(frozen=True)
class WithRows:
    """The leading axes of datasets: `depth` batch axes, and then the rows."""

    depth: int


def program(leading: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function of batches, to run on every shard. Keyword arguments are static.

    `leading(*trees)` describes the arguments as `on_each` asks. A function over rows is called with
    `axis_name`, and gets `axes` in its place.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*trees: Any, axis_name: Axes | None = None, **static: Any) -> Any:
            return on_each(partial(function, **static), trees, leading(*trees), axis_name)

        run.__name__, signature = function.__name__, inspect.signature(function).parameters
        names = [name for name, own in signature.items() if own.kind is own.KEYWORD_ONLY]
        return buffers.jit(run, static_argnames=[*names, "axis_name"])

    return decorate


def _by_leaf(trees: Sequence[Any], leading: Sequence[Any]) -> list[Any]:
    return jax.tree.leaves(jax.tree.broadcast(tuple(leading), tuple(trees)))


def on_each(
    function: Callable[..., Any],
    trees: Sequence[Any],
    leading: Sequence[Any],
    axis_name: Axes | None = None,
) -> Any:
    """`function(*trees)`, for batches that broadcast from the right.

    `leading` is a prefix of `trees` that gives each part's number of batch axes, or `WithRows`.
    Every array in the result has all the batch axes. If `axis_name` is not None, the function also
    gets the mesh axes that split the rows, as `axes`, starting with those.
    """
    leaves, structure = jax.tree.flatten(tuple(trees))

    def on_leaves(axes: Axes, *leaves: Array) -> Any:
        return function(*structure.unflatten(leaves), **{} if axis_name is None else {"axes": axes})

    given = axis_name or ()
    if given:
        leaves = partition.varying_alike(
            leaves, jax.typeof(lax.axis_index(given)).manual_axis_type.varying
        )
    if partition.are_plain(leaves):
        return on_leaves(given, *leaves)
    names = [_names(own) for own in _by_leaf(trees, leading)]
    depth = max(sum(name != ROWS for name in own) for own in names)
    with partition.no_mesh():
        types, returned = jax.tree.flatten(
            jax.eval_shape(partial(on_leaves, ()), *map(partition.plain, leaves))
        )

    def on_shard(split: Split, *leaves: Array, chosen: str = operations.backend.value) -> Any:
        # This is traced at lowering, when the caller's choice of back end may have ended.
        with operations.backend(chosen):
            return jax.tree.leaves(on_leaves(given + split.get(ROWS, ()), *leaves))

    job = _Job(
        on_shard,
        tuple(partition.labelled(own, a.shape) for own, a in zip(names, leaves, strict=True)),
        tuple(partition.labelled(_names(depth), t.shape) for t in types),
        tuple(types),
    )
    results = _bind(job, leaves)
    # The devices already agree, but `shard_map` needs types that say so.
    return returned.unflatten([held_by(0, a, given) for a in results])


def _names(leading: int | WithRows) -> tuple[Hashable, ...]:
    if isinstance(leading, WithRows):
        return (*_names(leading.depth), ROWS)
    return tuple(range(-leading, 0))


def held_by(device: Array | int, a: Array, axes: Axes) -> Array:
    """On every device along `axes`, the entries of `a` that `device` holds. The two broadcast."""
    if not axes:
        return a
    own = partition.device_index(axes, a) == jnp.asarray(device, jnp.int32)
    return lax.psum(jnp.where(own, a, jnp.zeros_like(a)), axes)


def stacked(a: Array, axes: Axes) -> Array:
    """What each device along `axes` holds, on a new first axis."""
    devices = jnp.expand_dims(jnp.arange(total(1, axes)), range(1, a.ndim + 1))
    return held_by(devices, a[None], axes)


def total(a: Any, axes: Axes) -> Any:
    """The sum over the devices that share the rows."""
    return lax.psum(a, axes) if axes else a


def peak(a: Array, axes: Axes) -> Array:
    return lax.pmax(a, axes) if axes else a


def _bind(job: _Job, operands: Sequence[Array]) -> Sequence[Array]:
    operands = partition.varying_alike(operands)
    return _on_each.bind(*operands, job=job, needs=partition.needs_devices())


def _evaluate(*operands: Array, job: _Job, needs: Any) -> Sequence[Array]:
    return primitive.evaluated(jax.jit(partial(_on_each.bind, job=job, needs=needs)), operands)


def _map(operands: Sequence[Array], axes: Sequence[int | None], *, job: _Job, needs: Any) -> Any:
    operands = [
        a if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(operands, axes, strict=True)
    ]
    leading, name = tuple(None if axis is None else 0 for axis in axes), object()
    length = len(operands[leading.index(0)])
    mapped = _Job(
        lambda split, *a: jax.vmap(partial(job.function, split), leading)(*a),
        tuple(
            own if i is None else (name, *own) for own, i in zip(job.operands, leading, strict=True)
        ),
        tuple((name, *own) for own in job.results),
        tuple(jax.ShapeDtypeStruct((length, *t.shape), t.dtype) for t in job.types),
    )
    return _bind(mapped, operands), [0] * len(job.results)


def _of(function: Callable[..., Any], operands: Sequence[Any], chosen: Sequence[int]) -> Any:
    """`function` of the `chosen` operands alone."""

    def evaluate(*values: Array) -> Any:
        changed = dict(zip(chosen, values, strict=True))
        return function(*(changed.get(i, a) for i, a in enumerate(operands)))

    return evaluate


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, job: _Job, needs: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, unstable.Zero)]
    real = [i for i, t in enumerate(job.types) if jnp.issubdtype(t.dtype, jnp.floating)]
    count = len(primals)

    def pushed(split: Split, *operands: Array) -> Sequence[Array]:
        function = _of(partial(job.function, split), operands[:count], moving)
        moved = jax.jvp(function, tuple(operands[i] for i in moving), operands[count:])[1]
        return [moved[i] for i in real]

    derived = _Job(
        pushed,
        job.operands + tuple(job.operands[i] for i in moving),
        tuple(job.results[i] for i in real),
        tuple(job.types[i] for i in real),
    )
    values = _bind(job, primals)
    moved = dict(zip(real, _bind(derived, [*primals, *(tangents[i] for i in moving)]), strict=True))
    zeros = (unstable.Zero(jax.typeof(a).to_tangent_aval()) for a in values)
    return values, [moved.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, job: _Job, needs: Any) -> Any:
    linear = [i for i, a in enumerate(operands) if unstable.is_undefined_primal(a)]
    known = [i for i in range(len(operands)) if i not in linear]
    live = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, unstable.Zero)]
    types = tuple(partition.plain(operands[i].aval) for i in linear)

    def pulled(split: Split, *arrays: Array) -> Sequence[Array]:
        # Each copy of a result takes its share of the cotangent, and an operand's copies add up.
        def copies(labels: Labels) -> Axes:
            return tuple(
                axis for name, axes in split.items() if name not in labels for axis in axes
            )

        def function(*arguments: Array) -> list[Array]:
            results = job.function(split, *arguments)
            return [results[i] / total(1, copies(job.results[i])) for i in live]

        given = dict(zip(known, arrays, strict=False))
        zeros = [
            jnp.zeros(
                [
                    n // total(1, split.get(name, ()))
                    for n, name in zip(t.shape, job.operands[i], strict=True)
                ],
                t.dtype,
            )
            for t, i in zip(types, linear, strict=True)
        ]
        function = _of(function, [given.get(i) for i in range(len(job.operands))], linear)
        results = jax.vjp(function, *zeros)[1](list(arrays[len(known) :]))
        return [total(a, copies(job.operands[i])) for a, i in zip(results, linear, strict=True)]

    derived = replace(
        job,
        function=pulled,
        operands=(*(job.operands[i] for i in known), *(job.results[i] for i in live)),
        results=tuple(job.operands[i] for i in linear),
        types=types,
    )
    results = _bind(derived, [*(operands[i] for i in known), *(cotangents[i] for i in live)])
    found = {i: partition.placed(a, operands[i].aval) for i, a in zip(linear, results, strict=True)}
    return [found.get(i) for i in range(len(operands))]


def _types(*types: Any, job: _Job, needs: Any) -> list[Any]:
    return partition.result_types(types, job.operands, job.types, job.results)


def _lower(ctx: Any, *operands: Any, job: _Job, needs: Any) -> Any:
    return partition.lower(ctx, job.function, job.operands, job.results, *operands)


_on_each = unstable.primitive(
    "on_each_shard",
    types=_types,
    lower=_lower,
    evaluate=_evaluate,
    batch=_map,
    jvp=_jvp,
    transpose=_transpose,
    multiple_results=True,
)
