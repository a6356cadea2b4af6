"""Every name that JAX may change in its next release. No other file imports one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jax.core import ShapedArray, Tracer
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.multihost_utils import process_allgather
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Literal,
    Primitive,
    jaxprs_in_params,
)
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters import batching, mlir, partial_eval
from jax.interpreters.ad import (
    Zero,
    instantiate_zeros,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
)
from jax.interpreters.mlir import lower_fun
from jax.lax import linalg

__all__ = [
    "Literal",
    "ShapedArray",
    "Tracer",
    "Zero",
    "custom_partitioning",
    "instantiate_zeros",
    "is_undefined_primal",
    "jaxprs_in_params",
    "lower_fun",
    "process_allgather",
]

Rule = Callable[..., Any]


def primitive(
    name: str,
    *,
    types: Rule,
    lower: Rule | None = None,
    lower_on: dict[str, Rule] | None = None,
    evaluate: Rule | None = None,
    batch: Rule | None = None,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    narrow: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A JAX primitive with these rules.

    `batch` is called only if some operand is mapped. `narrow` takes which results are used, and
    gives the parameters with which the primitive has only those.
    """
    defined = Primitive(f"jaxgauss_{name}")
    defined.multiple_results = multiple_results
    defined.def_abstract_eval(types)
    if lower:
        mlir.register_lowering(defined, lower)
    for platform, rule in (lower_on or {}).items():
        mlir.register_lowering(defined, rule, platform=platform)
    if narrow:

        def pruned(used: list[bool], *arguments: Any) -> Any:
            # Newer versions of JAX pass one more argument, ahead of the equation.
            equation = arguments[-1]
            kept = [own for own, is_used in zip(equation.outvars, used, strict=True) if is_used]
            narrowed = equation.replace(outvars=kept, params=narrow(used, **equation.params))
            return [bool(kept)] * len(equation.invars), narrowed if kept else None

        partial_eval.dce_rules[defined] = pruned
    if evaluate:
        defined.def_impl(evaluate)
    if jvp:
        primitive_jvps[defined] = jvp
    if transpose:
        primitive_transposes[defined] = transpose
    if batch:

        def mapped(_: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
            if any(axis is not None for axis in axes):
                return batch(operands, axes, **parameters)
            results = defined.bind(*operands, **parameters)
            return results, [None] * len(results) if multiple_results else None

        batching.fancy_primitive_batchers[defined] = mapped
    return defined


def is_exporting(ctx: Any) -> bool:
    """Whether a lowering is for `jax.export`, which refuses calls that XLA may one day change."""
    return ctx.module_context.lowering_parameters.for_export


def knows_several_devices(ctx: Any) -> bool:
    """Whether a lowering has what `custom_partitioning` needs, and a reason to call it."""
    context = ctx.module_context.axis_context
    known = getattr(context, "device_assignment", None) and context.abstract_mesh
    return bool(known) and context.num_devices > 1


def strip_locations(ctx: Any) -> None:
    """Remove the stack frames from the program that is being lowered."""
    passes = PassManager.parse("builtin.module(strip-debuginfo)")
    passes.enable_verifier(False)
    passes.run(ctx.module_context.module.operation)


def with_linear_algebra_as(ctx: Any, method: Rule) -> Any:
    """A lowering context in which each factorisation or solve `f(*a)` is `method(name, f, *a)`."""
    usual = ctx.module_context

    def lower(own: Primitive, inner: Any, *operands: Any, **parameters: Any) -> Any:
        rule = lower_fun(
            partial(method, own.name, partial(own.bind, **parameters)), own.multiple_results
        )
        return rule(inner.replace(module_context=usual), *operands)

    calls = linalg.cholesky_p, linalg.eigh_p, linalg.qr_p, linalg.svd_p, linalg.triangular_solve_p
    rules = tuple((own, partial(lower, own)) for own in calls)
    parameters = replace(usual.lowering_parameters, override_lowering_rules=rules)
    return ctx.replace(module_context=usual.replace(lowering_parameters=parameters))


def without_dead_code(closed: Any) -> Any:
    """A jaxpr with the same arguments and results."""
    jaxpr = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)[
        0
    ]
    return ClosedJaxpr(jaxpr, closed.consts)
