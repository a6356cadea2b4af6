"""Looping over a long axis in spans of one length, with no padded copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine import operations, thresholds

MOST_ROWS = 2_000_000_000
"""Rows are counted in 32 bits, and a loop may step a little past the last."""


def span(width: int) -> int:
    """Rows of a long table to take at once, if each gives rise to `width` numbers."""
    on_cpu = jax.default_backend() == operations.target.value == "cpu"
    return max(thresholds.SPAN_NUMBERS * (1 if on_cpu else 1024) // width, thresholds.BLOCK_ROWS)


def pairwise_sum(stack: Array) -> Array:
    """The sum over the first axis, with an error that grows with the log of its length."""
    while len(stack) > 8:
        stack = jnp.pad(stack, [(0, -len(stack) % 8)] + [(0, 0)] * (stack.ndim - 1))
        # Or XLA would merge the sums into one.
        stack = lax.optimization_barrier(stack.reshape(-1, 8, *stack.shape[1:]).sum(1))
    return stack.sum(0)


def _window(start: Array, span: int, count: int, axis: int) -> tuple[Callable[..., Array], Array]:
    """How to cut `span` rows from `start`, and which are new: the last window steps back."""
    back = jnp.maximum(start - (count - span), 0)
    cut = partial(lax.dynamic_slice_in_dim, start_index=start - back, slice_size=span, axis=axis)
    return partial(cut, allow_negative_indices=False), jnp.arange(span) >= back


def by_points(function: Callable[..., Array], *points: Array) -> Array:
    """`function(*points)`, which treats each row of (n or 1, k) alone, without storing all n."""
    count, length = max(map(len, points)), span(points[0].shape[1])
    if not length < count <= MOST_ROWS or operations.target.value == "llvm":
        return function(*points)

    def advance(index: Array, whole: Array) -> Array:
        cut, _ = _window(start := jnp.minimum(index * length, count - length), length, count, 0)
        part = function(*(cut(a) if len(a) > 1 else a for a in points))
        return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

    empty = jnp.zeros_like(jax.eval_shape(function, *points))
    return lax.fori_loop(0, -(-count // length), advance, empty)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def fold(
    step: Callable[..., Any], span: int, axis: int, state: Any, shared: Any, table: Any
) -> Any:
    """`state = step(state, shared, rows, fresh)` for each `span` rows along `axis` of `table`.

    `step` must ignore the rows that are not `fresh`.
    """
    count = jax.tree.leaves(table)[0].shape[axis]
    if count <= span:
        return step(state, shared, table, jnp.ones(count, bool))
    span = -(-count // -(-count // span))

    def advance(index: Array, state: Any) -> Any:
        cut, fresh = _window(index * span, span, count, axis)
        return step(state, shared, jax.tree.map(cut, table), fresh)

    return lax.fori_loop(0, -(-count // span), advance, state)


@fold.defjvp
def _fold_jvp(step: Callable[..., Any], span: int, axis: int, primals: Any, tangents: Any) -> Any:
    # The transpose of each slice above would be an array of the whole table's size. A scan over a
    # padded copy has none, and recomputing each step keeps its intermediates from piling up.
    count = jax.tree.leaves(primals[2])[0].shape[axis]
    span = min(span, count)

    def split(a: Array) -> Array:
        a = jnp.pad(a, [(0, -count % span * (i == axis)) for i in range(a.ndim)], "edge")
        return jnp.moveaxis(a.reshape(*a.shape[:axis], -1, span, *a.shape[axis + 1 :]), axis, 0)

    def scanned(state: Any, shared: Any, table: Any) -> Any:
        fresh = jnp.arange(count + -count % span).reshape(-1, span) < count
        pieces = jax.tree.map(split, table), fresh
        advance = jax.checkpoint(lambda state, piece: (step(state, shared, *piece), None))
        return lax.scan(advance, state, pieces)[0]

    return jax.jvp(scanned, primals, tangents)
