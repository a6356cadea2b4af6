"""Finding how labelled axes are split over a mesh, and lowering a function for its shards."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgauss import unstable

Labels = tuple[Hashable | None, ...]
"""A label for each axis of an array. Axes with one label are split alike, and None is not split."""
Split = dict[Hashable, tuple[Hashable, ...]]
"""The mesh axes over which each label is split."""


def labelled(leading: Sequence[Hashable], shape: tuple[int, ...]) -> Labels:
    """The labels of an array, given those of its first axes. An axis of length 1 is shared."""
    padded = (*leading, *(None,) * len(shape))
    return tuple(None if length == 1 else name for name, length in zip(padded, shape, strict=False))


def _leading(types: Sequence[Any]) -> Any:
    return max(types, key=lambda t: (len(t.manual_axis_type.varying), t.sharding.mesh.size))


def are_plain(arrays: Sequence[Any]) -> bool:
    """Whether the arrays' types say nothing of several devices."""
    like = _leading([jax.typeof(a) for a in arrays])
    mesh = like.sharding.mesh
    return not (mesh.auto_axes or mesh.explicit_axes or like.manual_axis_type.varying)


def no_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def plain(a: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(a.shape, a.dtype)


def varying_alike(operands: Sequence[Array], also: Sequence[Hashable] = ()) -> list[Array]:
    """Inside `shard_map`, the operands typed as varying over the same mesh axes."""
    own = [jax.typeof(a).manual_axis_type.varying for a in operands]
    lacking = (tuple(frozenset(also).union(*own) - axes) for axes in own)
    pairs = zip(operands, lacking, strict=True)
    return [lax.pcast(a, axes, to="varying") if axes else a for a, axes in pairs]


_unvarying = unstable.primitive(
    "unvarying", types=lambda a: unstable.ShapedArray(a.shape, a.dtype), lower=lambda _, a: [a]
)


def device_index(axes: tuple[Hashable, ...], like: Array) -> Array:
    """This device's place along `axes`, typed to meet `like`, whose type `lower` may have cleared.

    A cast of `like` in its place would be transposed into a sum over the devices.
    """
    index = lax.axis_index(axes)
    own, other = (jax.typeof(a).manual_axis_type.varying for a in (index, like))
    return _unvarying.bind(index) if own and not other else index


def placed(a: Array, like: Any) -> Array:
    """`a`, split over explicit axes as the type `like` is."""
    mesh, spec = jax.typeof(a).sharding.mesh, like.sharding.spec
    return jax.reshard(a, NamedSharding(mesh, spec)) if mesh.explicit_axes else a


def _split(mesh: Any, types: Sequence[Any], labels: Sequence[Labels]) -> Split:
    """Where operands disagree, the largest stays where it is."""
    split: Split = {}
    for t, own in sorted(zip(types, labels, strict=True), key=lambda p: -math.prod(p[0].shape)):
        for label, length, entry in zip(own, t.shape, t.sharding.spec, strict=False):
            axes = tuple(jax.tree.leaves(entry))
            free = not any(axis in taken for taken in split.values() for axis in axes)
            even = length % math.prod(mesh.shape[axis] for axis in axes) == 0
            if label is not None and axes and free and even:
                split.setdefault(label, axes)
    return split


def _shardings(mesh: Any, split: Split, labels: Sequence[Labels]) -> tuple[NamedSharding, ...]:
    return tuple(NamedSharding(mesh, PartitionSpec(*map(split.get, own))) for own in labels)


def result_types(
    types: Sequence[Any], labels: Sequence[Labels], shapes: Sequence[Any], results: Sequence[Labels]
) -> list[Any]:
    like = _leading(types)
    mesh = like.sharding.mesh
    shardings = _shardings(mesh, _split(mesh, types, labels), results)
    return [
        like.update(t.shape, t.dtype, weak_type=False, sharding=sharding)
        for t, sharding in zip(shapes, shardings, strict=True)
    ]


@functools.cache
def needs_devices() -> Any:
    """A parameter for a primitive whose lowering calls `custom_partitioning`.

    JAX tells a lowering its devices only if it finds that function in the traced program.
    """
    marker = unstable.custom_partitioning(lambda a: a)
    marker.def_partition(None, sharding_rule="i -> i")
    with no_mesh():
        return jax.make_jaxpr(marker)(jax.ShapeDtypeStruct((1,), bool))


def lower(
    ctx: Any,
    function: Callable[..., Sequence[Array]],
    labels: Sequence[Labels],
    results: Sequence[Labels],
    *operands: Any,
) -> Any:
    """Lower `function(split, *shards)`."""
    mesh = _leading(ctx.avals_in).sharding.mesh
    if mesh.explicit_axes:
        function = partial(_explicit, mesh, function, labels, results)
        return unstable.lower_fun(function)(ctx, *operands)
    # An exported program cannot call back into Python, so XLA partitions it unaided.
    if unstable.knows_several_devices(ctx) and not unstable.is_exporting(ctx):
        function = partial(_automatic, function, labels, results, ctx.avals_out)
    else:
        function = partial(function, {})
    # Types that forget how they vary within `shard_map` keep every loop's carry consistent.
    with jax.sharding.use_abstract_mesh(mesh) if mesh.manual_axes else no_mesh():
        local = ctx.replace(avals_in=[unstable.ShapedArray(t.shape, t.dtype) for t in ctx.avals_in])
        return unstable.lower_fun(function)(local, *operands)


def _explicit(
    mesh: Any, function: Callable[..., Any], labels: Any, results: Any, *operands: Array
) -> Any:
    split = _split(mesh, [jax.typeof(a) for a in operands], labels)
    before, after = (_shardings(mesh, split, own) for own in (labels, results))
    return jax.shard_map(
        lambda *shards: tuple(function(split, *shards)),
        mesh=mesh,
        in_specs=tuple(sharding.spec for sharding in before),
        out_specs=tuple(sharding.spec for sharding in after),
        check_vma=False,
    )(*jax.reshard(operands, before))


def _strip_locations(ctx: Any, *results: Any) -> Any:
    """XLA copies a shard's program without renumbering its stack frames, and can then hang."""
    unstable.strip_locations(ctx)
    return results


_last = unstable.primitive(
    "end_of_shard", types=lambda *types: types, lower=_strip_locations, multiple_results=True
)


def _automatic(
    function: Callable[..., Any], labels: Any, results: Any, types: Any, *operands: Array
) -> Any:
    # The compiler may call back from another thread, which has none of this one's settings.
    wide = jax.enable_x64.value

    def partition(mesh: Any, types: Any, _: Any) -> Any:
        def on_shards(*shards: Array) -> Any:
            with no_mesh(), jax.enable_x64(wide):
                return tuple(_last.bind(*function(split, *shards)))

        split = _split(mesh, types, labels)
        return mesh, on_shards, _shardings(mesh, split, results), _shardings(mesh, split, labels)

    factors: dict[Hashable, str] = {}
    terms = [
        " ".join(
            factors.setdefault(object() if label is None else label, f"f{len(factors)}")
            for label in own
        )
        for own in (*labels, *results)
    ]
    rule = ", ".join(terms[: len(labels)]) + " -> " + ", ".join(terms[len(labels) :])
    # With several devices, only the types of this function's results are ever used.
    whole = unstable.custom_partitioning(
        lambda *_: tuple(lax.empty(t.shape, t.dtype) for t in types)
    )
    whole.def_partition(partition, sharding_rule=rule)
    return whole(*operands)
