"""The JAX primitive behind every kernel.

A kernel is a JAX function of one problem. Binding it to one primitive gives it three things: the
caller's ``vmap`` folds into the batch, the back end is chosen at lowering (when the platform and
the final batch are known), and its derivatives are kernels too, so that no intermediate of the
whole batch is stored.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import unstable
from jaxgauss.engine import generated, libraries, operations, partition, xla
from jaxgauss.engine.call import Call, Kernel, Per, Result, Shape, Steps, configured
from jaxgauss.engine.derivatives import FromResults, Pullback, Pushforward


def backend(name: Literal["auto", "llvm", "xla"]) -> AbstractContextManager[None]:
    """A context manager that chooses how the kernels traced inside it run.

    "llvm" is code generated for a CPU or an NVIDIA GPU, and "xla" leaves everything to XLA and its
    libraries. "auto", the default, takes the faster on a CPU, and XLA elsewhere. Large orders, and
    programs for `jax.export`, use XLA whatever is chosen.
    """
    if name not in ("auto", "llvm", "xla"):
        raise ValueError(f'the backend must be "auto", "llvm" or "xla", but is {name!r}')
    return operations.backend(name)


def run(
    kernel: Kernel,
    matrices: Sequence[Array],
    points: Sequence[Array],
    results: Sequence[Shape],
    *,
    tangent: Kernel | None = None,
    datasets: int = 0,
    merge: Callable[[Array], Array] | None = None,
    steps: Steps | None = None,
    generated: bool = True,
    stacked: bool = False,
    summed: bool = False,
    **options: Any,
) -> Sequence[Array]:
    """Map `kernel` over the broadcast batch of `matrices` (..., r, c) and `points` (..., k).

    The kernel sees matrices as (r, c), points as (n or 1, k), and `options` by name. Its n points
    are batch positions that share all their matrices, so work on a shared matrix is done once. It
    must treat each point alone. `results` holds each output's shape: (r, c) for a matrix, which
    depends on no point and keeps size-1 axes where it is shared, and (k,) for a point. `tangent`
    is a rule for `FromResults`, if the results make the derivative cheaper. If they are `summed`,
    the matrices among the results are sums over the points, to which points of zeros add nothing.
    For the other options see `Call`.
    """
    operands = [*matrices, *points]
    if operations.target.value == "llvm":
        # Generated code calls another kernel as the plain function that it is.
        return kernel(*operands, **options)
    ranks = (2,) * len(matrices) + (1,) * len(points)
    depth = max(a.ndim - rank for a, rank in zip(operands, ranks, strict=True))
    dtype = np.result_type(*(a.dtype for a in operands))
    operands = [
        a.astype(dtype)[(None,) * (depth + rank - a.ndim)]
        for a, rank in zip(operands, ranks, strict=True)
    ]
    of_matrix = Per.SUM if summed else Per.PROBLEM
    call = Call(
        kernel=configured(kernel, **options),
        ranks=ranks,
        results=tuple(Result(own, Per.POINT if len(own) == 1 else of_matrix) for own in results),
        kept=tuple(range(len(results))),
        point_axes=tuple(
            all(a.shape[axis] == 1 for a in operands[: len(matrices)]) for axis in range(depth)
        ),
        backend=operations.backend.value,
        generated=generated and not stacked,
        tangent=tangent and configured(tangent, **options),
        datasets=datasets,
        merge=merge,
        steps=steps,
        stacked=stacked,
        sums_points=summed,
    )
    return _bind(*operands, call=call)


def _bind(*operands: Array, call: Call) -> Sequence[Array]:
    return _kernel.bind(
        *partition.varying_alike(operands), call=call, needs=partition.needs_devices()
    )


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
    mapped = [result.per is Per.POINT or not shared for result in call.outputs]
    return (
        [a if is_mapped else a[0] for a, is_mapped in zip(outputs, mapped, strict=True)],
        [0 if is_mapped else None for is_mapped in mapped],
    )


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call, needs: Any) -> Any:
    moving = tuple(
        i for i, tangent in enumerate(tangents) if not isinstance(tangent, unstable.Zero)
    )
    results = _bind(*primals, call=replace(call, kept=tuple(range(len(call.results)))))
    if call.tangent:
        kernel, reused = FromResults(call.tangent, moving, len(results)), call.results
    else:
        kernel, reused = Pushforward(call.kernel, moving), ()
    # The cotangent of a dataset is as long as the dataset, which only XLA can hold.
    derived = replace(
        call,
        kernel=kernel,
        ranks=(*call.ranks, *(len(r.shape) for r in reused), *(call.ranks[i] for i in moving)),
        generated=call.generated and not call.datasets,
        tangent=None,
    )
    known = (*primals, *results[: len(reused)])
    moved = _bind(*known, *(tangents[i] for i in moving), call=derived)
    return [results[i] for i in call.kept], moved


def _pulled(call: Call, operands: Sequence[Any], cotangents: dict[int, Array]) -> dict[int, Array]:
    """The cotangents of the operands that come as types, from those of some of the results."""
    linear = {i: a for i, a in enumerate(operands) if isinstance(a, unstable.ShapedArray)}
    known = [i for i in range(len(operands)) if i not in linear]
    inputs = {
        i: Result(
            t.shape[-call.ranks[i] :], Per.POINT if call.varies_by_point(t.shape) else Per.SUM
        )
        for i, t in linear.items()
    }
    outputs = tuple((i, call.results[i]) for i in cotangents)
    ranks = (*(call.ranks[i] for i in known), *(len(own.shape) for _, own in outputs))
    derived = replace(
        call,
        kernel=Pullback(call.kernel, tuple(inputs.items()), outputs, ranks),
        ranks=ranks,
        results=tuple(inputs.values()),
        kept=tuple(range(len(inputs))),
        sums_points=True,
    )
    found = _bind(*(operands[i] for i in known), *cotangents.values(), call=derived)
    return {
        i: a.sum([axis for axis, n in enumerate(t.shape) if n != a.shape[axis]], keepdims=True)
        for (i, t), a in zip(linear.items(), found, strict=True)
    }


def _transpose(cotangents: Sequence[Any], *given: Any, call: Call, needs: Any) -> list[Any]:
    operands = [a.aval if unstable.is_undefined_primal(a) else a for a in given]
    pairs = zip(call.kept, cotangents, strict=True)
    live = {i: a for i, a in pairs if not isinstance(a, unstable.Zero)}
    # A pullback is a sum over points. What a result of the whole problem adds must count only once.
    many = any(call.varies_by_point(a.shape) for a in operands)
    shared = {i: live.pop(i) for i in list(live) if many and call.results[i].per is Per.PROBLEM}
    pulled = _pulled(call, operands, live) if live else {}
    if shared:

        def without_points(a: Any) -> Any:
            shape = (1,) * len(call.point_axes) + a.shape[-1:]
            make = unstable.ShapedArray if isinstance(a, unstable.ShapedArray) else jnp.zeros
            return make(shape, a.dtype)

        alone = [
            a if r == 2 else without_points(a) for a, r in zip(operands, call.ranks, strict=True)
        ]
        for i, a in _pulled(call, alone, shared).items():
            if call.ranks[i] == 2:
                pulled[i] = pulled[i] + a if i in pulled else a
    return [pulled.get(i) for i in range(len(operands))]


def _narrowed(used: Sequence[bool], *, call: Call, needs: Any) -> dict[str, Any]:
    kept = tuple(i for i, is_used in zip(call.kept, used, strict=True) if is_used)
    return {"call": replace(call, kept=kept), "needs": needs}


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
    generates = not unstable.is_exporting(ctx)

    def on_backend(problems: Shape, operands: Sequence[Array]) -> Sequence[Array]:
        with operations.backend(call.backend):
            found = generated.run(call, platform, problems, operands) if generates else None
            return found or xla.run(call, platform, problems, operands)

    labels = (_labels(call, [t.shape for t in types]) for types in (ctx.avals_in, ctx.avals_out))
    with jax.enable_x64(jax.enable_x64.value or ctx.avals_in[0].dtype == np.float64):
        ctx = libraries.within_limits(ctx, platform)
        return partition.lower(ctx, lambda _, *own: call.feed(on_backend, *own), *labels, *operands)


_kernel = unstable.primitive(
    "kernel",
    types=_types,
    lower=partial(_lower, "accelerator"),
    lower_on={platform: partial(_lower, platform) for platform in ("cpu", "cuda")},
    evaluate=_evaluate,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
    narrow=_narrowed,
    multiple_results=True,
)
