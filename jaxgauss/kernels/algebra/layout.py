"""Moving the batch between the first axis, where users have it, and the vector lanes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import unstable
from jaxgauss.kernels.routes import Arithmetic, Route


def fenced(a: Array) -> Array:
    """`a`, computed once and stored, where XLA would recompute it inside each of its readers."""
    old = jax.__version_info__ < (0, 11) and a.size > 0
    return _through_idle_loop(a) if old else lax.optimization_barrier(a)


@jax.custom_jvp
def _through_idle_loop(a: Array) -> Array:
    # Older compilers drop barriers before they fuse, but not a loop that only the data keep idle.
    return lax.while_loop(lambda a: abs(a[(0,) * a.ndim]) < 0, jnp.negative, a)


_through_idle_loop.defjvp(lambda primals, tangents: (*primals, *tangents))


def row_major(a: Array) -> Array:
    """`a`, stored with its last axis fastest. An exported program leaves the order to XLA."""
    return _row_major.bind(a)


def _lower_row_major(ctx: Any, a: Any) -> Any:
    if unstable.is_exporting(ctx):
        return [a]
    return unstable.lower_fun(unstable.with_row_major_layout, multiple_results=False)(ctx, a)


# A primitive, because only a lowering knows whether its program is being exported.
_row_major = unstable.primitive(
    "row_major",
    types=lambda a: a,
    lower=_lower_row_major,
    evaluate=lambda a: a,
    batch=lambda operands, axes: (row_major(jnp.moveaxis(operands[0], axes[0], 0)), 0),
)
unstable.deflinear2(_row_major, lambda cotangent, _: [row_major(cotangent)])


def _copy_transposed(a: Array) -> Array:
    # Without the constraint XLA keeps the bytes where they are and only relabels the axes.
    return fenced(row_major(fenced(a).mT))


# A primitive, so that the constraint also follows the move when a gradient runs it backwards.
_transposed = unstable.primitive(
    "transposed",
    types=lambda a: a.update(shape=(*a.shape[:-2], a.shape[-1], a.shape[-2])),
    lower=unstable.lower_fun(_copy_transposed, multiple_results=False),
    evaluate=jnp.matrix_transpose,
)
unstable.deflinear2(_transposed, lambda cotangent, _: [_transposed.bind(cotangent)])


def transposed(route: Route, a: Array) -> Array:
    """`a.mT`. On a CPU it is a copy of its own, several times faster than a fused one."""
    return _transposed.bind(a) if route.tiled and 1 not in a.shape[-2:] else a.mT


def to_lanes(route: Route, a: Array) -> Array:
    """(lanes, r, c) to (r, c, lanes)."""
    if route.arithmetic is not Arithmetic.LANES or a.size == 0:
        return jnp.moveaxis(a, 0, -1)
    return transposed(route, a.reshape(len(a), -1)).reshape(*a.shape[1:], len(a))


def from_lanes(route: Route, a: Array) -> Array:
    """(r, c, lanes) to (lanes, r, c)."""
    if route.arithmetic is not Arithmetic.LANES or a.size == 0:
        return jnp.moveaxis(a, -1, 0)
    return transposed(route, a.reshape(-1, a.shape[-1])).reshape(a.shape[-1], *a.shape[:-1])


def points_to_lanes(route: Route, a: Array) -> Array:
    """(lanes, n, k) to (k, n, lanes): one column per point."""
    return to_lanes(route, a).swapaxes(0, 1)


def points_from_lanes(route: Route, a: Array) -> Array:
    return from_lanes(route, a.swapaxes(0, 1))
