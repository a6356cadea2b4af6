"""The factor of square roots side by side: by squaring where that is sound, or else by rotating."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import from_lanes, to_lanes
from jaxgauss.kernels.algebra.products import outer, triangle
from jaxgauss.kernels.algebra.repair import repaired, where_needed
from jaxgauss.kernels.factors import dependence, triangles
from jaxgauss.kernels.factors.dependence import Source
from jaxgauss.kernels.routes import Arithmetic, Route


class Stack(NamedTuple):
    """The square root [N, M] of N Nᵀ + M Mᵀ, with the lanes last."""

    head: Array | None
    """N: a canonical factor (q, q, lanes), only its diagonal (q, lanes), or nothing."""
    rows: Array
    floor: Array
    """As for `blocks.triangularise`."""
    source: Source | None = None
    """If M is the image of a factor."""


Stacker = Callable[..., Stack]
"""Takes a route and tiles, and gives their stack."""


def _rotated(route: Route, stack: Stack) -> Array:
    head, rows, floor, source = stack
    head = jnp.zeros_like(floor) if head is None else head
    head = blocks.on_diagonal(head) if head.ndim == 2 else head
    matrix = jnp.concatenate([head, rows], axis=1)
    lower = blocks.triangularise(route, matrix, floor)
    if source is None:
        return lower
    doubtful = dependence.may_lack_rank(route, lower, floor, blocks.pivots(route, head), source)
    again = partial(dependence.with_rank_kept, route.for_repairs(), lower, matrix, source)
    return where_needed(route, doubtful[None, None], again, lower, heavy=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def factor(route: Route, stack: Stack) -> Array:
    """The canonical factor."""
    head, rows, floor, _ = stack
    if len(rows) < routes.SQUARED_SIZE or route.arithmetic is Arithmetic.SCALAR:
        return _rotated(route, stack)
    square = outer(route, rows)
    if head is not None:
        square += blocks.on_diagonal(head**2) if head.ndim == 2 else outer(route, triangle(head))
    lower = blocks.cholesky(route, square)
    # Rotating a few rows costs little more, so they are allowed to lose less.
    limit = min(16 * len(rows), routes.LOST_UNITS)
    sound = blocks.kept_digits(route, lower, blocks.pivots(route, square), limit)
    sound &= rules.every_row(blocks.pivots(route, lower) > 16 * floor)
    return repaired(lower, ~sound, partial(_rotated, route.for_repairs()), (stack,), axis=-1)


def _tangent(route: Route, lower: Array, *stacks: Stack) -> Array:
    return blocks.root_tangent(route, lower, *(jax.tree.leaves(stack[:2]) for stack in stacks))


@factor.defjvp
def _factor_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = factor(route, *primals)
    return lower, _tangent(route, lower, *primals, *tangents)


def _kernel(route: Route, *tiles: Array, stacker: Stacker, **options: Any) -> list[Array]:
    return [from_lanes(route, factor(route, stacker(route, *tiles, **options)))]


def _rule(
    route: Route, results: Any, tiles: Any, moved: Any, *, stacker: Stacker, **options: Any
) -> list[Array]:
    stacks = jax.jvp(partial(stacker, route, **options), tiles, moved)
    return [from_lanes(route, _tangent(route, to_lanes(route, *results), *stacks))]


def of_batch(
    stacker: Stacker,
    matrices: Sequence[Array],
    count: int,
    factors: tuple[int, ...] = (),
    **options: Any,
) -> Array:
    """`factor` for a whole batch. The stack has `count` rows, and `stacker` takes the `options`.

    `factors` is as for `triangles.run`.
    """
    size = max(max(a.shape[-2:]) for a in matrices)
    options |= {"size": size, "tangent": _rule, "stacker": stacker}
    return triangles.run(_kernel, matrices, [], [(count, count)], factors=factors, **options)[0]
