"""Kernels on sharded batches: the results' types, and running each shard on its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgauss.kernels import tiling
from jaxgauss.kernels.tiling import Call


def varying_alike(operands: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, the operands typed as varying over the same mesh axes."""
    own = [jax.typeof(a).manual_axis_type.varying for a in operands]
    lacking = (tuple(frozenset().union(*own) - axes) for axes in own)
    pairs = zip(operands, lacking, strict=True)
    return [lax.pcast(a, axes, to="varying") if axes else a for a, axes in pairs]


def _batch_axes(call: Call, types: Sequence[Any]) -> list[Any]:
    """The explicit mesh axes over which each batch axis is split."""
    specs = zip(*(t.sharding.spec[: len(call.point_axes)] for t in types), strict=True)
    return [next((name for name in names if name is not None), None) for names in specs]


def _spec(axes: Sequence[Any], shape: tuple[int, ...]) -> PartitionSpec:
    split = (None if length == 1 else name for name, length in zip(axes, shape, strict=False))
    return PartitionSpec(*split, *(None,) * (len(shape) - len(axes)))


def _leading(types: Sequence[Any]) -> Any:
    return max(types, key=lambda t: (len(t.manual_axis_type.varying), not t.sharding.mesh.empty))


def result_types(*types: Any, call: Call) -> list[Any]:
    like, axes = _leading(types), _batch_axes(call, types)
    return [
        like.update(
            shape, weak_type=False, sharding=NamedSharding(like.sharding.mesh, _spec(axes, shape))
        )
        for shape in call.result_shapes(types)
    ]


def lower(bind: Callable[..., Any], ctx: Any, *operands: Any, call: Call, platform: str) -> Any:
    """With explicit mesh axes, each device runs the kernel on its shard.

    With automatic ones the partitioner gets a program without tiles, whose loop would gather.
    """
    mesh = _leading(ctx.avals_in).sharding.mesh
    if mesh.explicit_axes:
        return mlir.lower_fun(partial(_by_shard, bind, call, mesh))(ctx, *operands)
    devices = 1 if mesh.manual_axes else getattr(ctx.module_context.axis_context, "num_devices", 1)
    local = ctx.replace(avals_in=[ShapedArray(t.shape, t.dtype) for t in ctx.avals_in])
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return mlir.lower_fun(partial(tiling.feed, call, platform, devices))(local, *operands)


def _by_shard(bind: Callable[..., Any], call: Call, mesh: Any, *operands: Array) -> Any:
    axes = _batch_axes(call, [jax.typeof(a) for a in operands])
    points = [name for name, point in zip(axes, call.point_axes, strict=True) if point]
    summed = tuple(jax.tree.leaves(points)) if call.sums_points else ()

    def shard(*operands: Array) -> list[Array]:
        pairs = zip(bind(*operands, call=call), call.results, strict=True)
        return [a if result.per_point else lax.psum(a, summed) for a, result in pairs]

    specs = tuple(_spec(axes, a.shape) for a in operands)
    placed = (jax.reshard(a, NamedSharding(mesh, s)) for a, s in zip(operands, specs, strict=True))
    results = [_spec(axes, shape) for shape in call.result_shapes(operands)]
    return jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)(
        *placed
    )
