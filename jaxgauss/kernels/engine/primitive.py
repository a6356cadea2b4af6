"""The JAX primitive behind every kernel.

A kernel is a function ``(route, *tiles) -> tiles`` on a few problems at a time. Binding it to one
primitive gives it three things: the caller's ``vmap`` folds into the batch, the route is chosen at
lowering (when the platform and the final batch size are known), and its derivatives are kernels
too. They are taken inside a tile, so no intermediate of the whole batch is ever stored.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import unstable
from jaxgauss.kernels.engine import lapack, partition, tiling
from jaxgauss.kernels.engine.derivatives import FromResults, Pullback, Pushforward
from jaxgauss.kernels.engine.fused import Fused
from jaxgauss.kernels.engine.tiling import Call, Result


@dataclass(frozen=True)
class _Configured:
    """A kernel with its static options. Unlike `partial`, equal ones hash alike."""

    function: Callable[..., Sequence[Array]]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arguments: Any) -> Sequence[Array]:
        return self.function(*arguments, **dict(self.options))


def run(
    kernel: Callable[..., Sequence[Array]],
    matrices: Sequence[Array],
    points: Sequence[Array],
    results: Sequence[tuple[int, ...]],
    *,
    size: int,
    streams: float = math.inf,
    fused: Fused | None = None,
    tangent: Callable[..., Sequence[Array]] | None = None,
    **options: Any,
) -> Sequence[Array]:
    """Map `kernel` over the broadcast batch of `matrices` (..., r, c) and `points` (..., k).

    The kernel sees matrices as (lanes, r, c) and points as (lanes, n or 1, k). Its n points are the
    batch positions that share all their matrices, so work on a shared matrix is done once.
    `results` holds each output's core shape: (r, c) for a matrix, which keeps size-1 axes where it
    is shared, and (k,) for a point. `size` is the order of the matrices, which picks the route.
    From `streams` points on, XLA fuses the kernel into one pass, so tiles would only copy.
    `fused` is the same kernel entry by entry, if it has one number for a result. `tangent` is a
    rule for `FromResults`, if the results make the derivative cheaper.
    """
    operands = [*matrices, *points]
    ranks = (2,) * len(matrices) + (1,) * len(points)
    depth = max(a.ndim - rank for a, rank in zip(operands, ranks, strict=True))
    dtype = np.result_type(*(a.dtype for a in operands))
    operands = [
        a.astype(dtype)[(None,) * (depth + rank - a.ndim)]
        for a, rank in zip(operands, ranks, strict=True)
    ]
    call = Call(
        kernel=_Configured(kernel, tuple(options.items())),
        ranks=ranks,
        results=tuple(Result(shape, per_point=len(shape) == 1) for shape in results),
        point_axes=tuple(
            all(a.shape[axis] == 1 for a in operands[: len(matrices)]) for axis in range(depth)
        ),
        size=size,
        streams=streams,
        fused=fused,
        tangent=tangent and _Configured(tangent, tuple(options.items())),
    )
    return _bind(*partition.varying_alike(operands), call=call)


def _bind(*operands: Array, call: Call) -> Sequence[Array]:
    return _kernel.bind(*operands, call=call, needs=partition.needs_devices())


_compiled = jax.jit(_bind, static_argnames="call")


def _evaluate(*operands: Array, call: Call, needs: Any) -> Sequence[Array]:
    return evaluated(partial(_compiled, call=call), operands)


def evaluated(compiled: Callable[..., Sequence[Array]], operands: Sequence[Array]) -> Any:
    """A primitive's results outside `jit`, from a `compiled` function that only binds it.

    To find the source of a NaN, JAX would run that function without `jit`, and so come back here.
    """
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = compiled(*operands)
    for name, debug, test in [
        ("nan", jax.debug_nans, jnp.isnan),
        ("inf", jax.debug_infs, jnp.isinf),
    ]:
        if debug.value and any(test(a).any() for a in results):
            raise FloatingPointError(f"invalid value ({name}) encountered in a jaxgauss kernel")
    return results


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call, needs: Any) -> Any:
    leading = [
        a[None] if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(operands, axes, strict=True)
    ]
    shared = not call.sums_points and all(
        axis is None for axis, rank in zip(axes, call.ranks, strict=True) if rank == 2
    )
    outputs = _bind(*leading, call=replace(call, point_axes=(shared, *call.point_axes)))
    mapped = [result.per_point or not shared for result in call.results]
    return (
        [a if is_mapped else a[0] for a, is_mapped in zip(outputs, mapped, strict=True)],
        [0 if is_mapped else None for is_mapped in mapped],
    )


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call, needs: Any) -> Any:
    moving = tuple(
        i for i, tangent in enumerate(tangents) if not isinstance(tangent, unstable.Zero)
    )
    results = _bind(*primals, call=call)
    if call.tangent:
        kernel, reused = FromResults(call.tangent, moving, len(results)), call.results
    else:
        kernel, reused = Pushforward(call.kernel, moving), ()
    derived = replace(
        call,
        kernel=kernel,
        ranks=(*call.ranks, *(len(r.shape) for r in reused), *(call.ranks[i] for i in moving)),
        streams=math.inf if call.streams else 0,
        fused=None,
        tangent=None,
    )
    known = (*primals, *results[: len(reused)])
    return results, _bind(*known, *(tangents[i] for i in moving), call=derived)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, call: Call, needs: Any
) -> list[Array | None]:
    linear = {i: a.aval for i, a in enumerate(operands) if unstable.is_undefined_primal(a)}
    known = [i for i in range(len(operands)) if i not in linear]
    ranks = tuple(call.ranks[i] for i in known)
    results = tuple(
        Result(aval.shape[-call.ranks[i] :], per_point=call.varies_by_point(aval.shape))
        for i, aval in linear.items()
    )
    derived = replace(
        call,
        kernel=Pullback(call.kernel, tuple(linear), results, call.results, ranks),
        ranks=(*ranks, *(len(result.shape) for result in call.results)),
        results=results,
        sums_points=True,
    )
    outputs = _bind(
        *(operands[i] for i in known), *map(unstable.instantiate_zeros, cotangents), call=derived
    )
    pulled = {}
    for (i, aval), output in zip(linear.items(), outputs, strict=True):
        stretched = [axis for axis, length in enumerate(aval.shape) if length != output.shape[axis]]
        pulled[i] = output.sum(stretched, keepdims=True)
    return [pulled.get(i) for i in range(len(operands))]


def _labels(call: Call, shapes: Sequence[tuple[int, ...]]) -> list[partition.Labels]:
    # A pullback adds up its points, so they stay together.
    axes = [None if point and call.sums_points else i for i, point in enumerate(call.point_axes)]
    return [partition.labelled(axes, shape) for shape in shapes]


def _types(*types: Any, call: Call, needs: Any) -> list[Any]:
    shapes = call.result_shapes(types)
    results = [jax.ShapeDtypeStruct(shape, types[0].dtype) for shape in shapes]
    return partition.result_types(
        types, _labels(call, [t.shape for t in types]), results, _labels(call, shapes)
    )


def _lower(platform: str, ctx: Any, *operands: Any, call: Call, needs: Any) -> Any:
    """A kernel meets sharded operands only if their types hid that from `shards.on_each`."""
    labels = (_labels(call, [t.shape for t in types]) for types in (ctx.avals_in, ctx.avals_out))
    with jax.enable_x64(jax.enable_x64.value or ctx.avals_in[0].dtype == np.float64):
        feed = partial(tiling.feed, call, platform)
        ctx = lapack.unbatched(ctx) if platform == "cpu" else ctx
        return partition.lower(ctx, lambda _, *shards: feed(*shards), *labels, *operands)


_kernel = unstable.primitive(
    "kernel",
    types=_types,
    lower=partial(_lower, "accelerator"),
    lower_on_cpu=partial(_lower, "cpu"),
    evaluate=_evaluate,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
    multiple_results=True,
)
