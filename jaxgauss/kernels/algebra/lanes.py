"""Factorisations on whole rows, with the batch in the vector lanes.

The loops stay rolled, so compile time barely grows with the order of the matrix, and each loop
boundary stops XLA from recomputing a row inside its consumers. The contracts are those of `blocks`.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import products, rules
from jaxgauss.kernels.algebra.layout import fenced, row_major

take = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
gather = partial(jnp.take_along_axis, mode="promise_in_bounds", wrap_negative_indices=False)


def diagonal(a: Array) -> Array:
    return lax.slice_in_dim(a.reshape(-1, a.shape[-1]), 0, None, len(a) + 1)


def _less_product(total: Array, a: Array, b: Array) -> Array:
    return reduce(jnp.subtract, products.terms(a, b), total)


def _substitute(
    panel: Array, weights: Callable[[Array, Array], Array], finish: Callable[[Array, Array], Array]
) -> Array:
    """Rows with done[j] = finish(j, panel[j] - sum over k < j of weights(j, done)[k] done[k])."""

    def step(j: Array, done: Array) -> Array:
        row = _less_product(take(panel, j)[None], weights(j, done)[None, :-1], done[:-1])[0]
        return put(done, finish(j, lax.optimization_barrier(row)), j)

    return lax.fori_loop(0, len(panel), step, jnp.zeros_like(panel))


def _panels(size: int) -> list[tuple[int, int]]:
    width = routes.PANEL if size > routes.PANEL else routes.PANEL // 2
    return [(start, min(start + width, size)) for start in range(0, size, width)]


def _stacked(blocks: list[Array], shape: tuple[int, ...]) -> Array:
    """Blocks of rows, one under the other and against the left edge. Faster than `concatenate`."""
    whole, row = jnp.zeros(shape, blocks[0].dtype), 0
    for block in blocks:
        whole, row = lax.dynamic_update_slice(whole, block, (row, 0, 0)), row + len(block)
    return whole


def _triangle(columns: list[Array]) -> Array:
    """From blocks of columns (count, rows, lanes), each of which starts on the diagonal."""
    size, lanes = columns[0].shape[1:]
    whole = jnp.zeros((size, size, lanes), columns[0].dtype)
    for block in columns:
        start = size - block.shape[1]
        whole = lax.dynamic_update_slice(whole, block.swapaxes(0, 1), (start, start, 0))
    # Or XLA would build the transpose, and then copy it twice.
    return row_major(whole)


def cholesky(matrix: Array, check: bool) -> Array:
    variances = diagonal(matrix)
    spread = lax.sqrt(variances)

    def finish(start: int, j: Array, row: Array) -> Array:
        scale = rules.pivot_scale(take(row, j), take(variances, start + j))
        return jnp.where(jnp.arange(len(row), dtype=j.dtype)[:, None] < j, 0, row * scale[None])

    blocks: list[Array] = []
    for start, end in _panels(len(matrix)):
        panel = matrix[start:end, start:]
        if check:
            scale = spread[start:end, None] * spread[None, start:]
            panel = rules.symmetrised(panel, matrix[start:, start:end].swapaxes(0, 1), scale)
        for earlier in blocks:
            rows = earlier[:, -panel.shape[1] :]
            panel = _less_product(panel, rows[:, : len(panel)].swapaxes(0, 1), rows)
            panel = fenced(panel)
        blocks.append(_substitute(panel, lambda j, done: take(done, j, 1), partial(finish, start)))
    return _triangle(blocks)


def solve_unblocked(lower: Array, right: Array) -> Array:
    """Twice the arithmetic of the blocked solve, in one loop that compiles far faster."""
    inverse = 1 / diagonal(lower)

    def step(j: Array, right: Array) -> Array:
        solved = lax.optimization_barrier(take(right, j) * take(inverse, j)[None])[None]
        index = jnp.arange(len(right), dtype=j.dtype)[:, None, None]
        rest = right - take(lower, j, 1)[:, None] * solved
        return jnp.where(index > j, rest, jnp.where(index == j, solved, right))

    return lax.fori_loop(0, len(right), step, right)


def _solve_blocked(lower: Array, right: Array, triangular: bool) -> Array:
    """If `right` is `triangular`, so is the result, and the zeros are not computed."""
    blocks: list[Array] = []
    for start, end in _panels(len(lower)):
        panel, block = right[start:end, : end if triangular else None], lower[start:end, start:end]
        for (first, last), solved in zip(_panels(len(lower)), blocks, strict=False):
            width = solved.shape[1]
            rest = _less_product(panel[:, :width], lower[start:end, first:last], solved)
            panel = lax.dynamic_update_slice(panel, rest, (0, 0, 0))
            if right.shape[1] > 1:
                panel = fenced(panel)
        inverse = 1 / diagonal(block)
        done = _substitute(
            panel,
            lambda j, _, block=block: take(block, j),
            lambda j, row, inverse=inverse: row * take(inverse, j)[None],
        )
        blocks.append(done)
    return _stacked(blocks, right.shape)


def solve(lower: Array, right: Array) -> Array:
    if right.shape[1] <= routes.NARROW_SOLVE and len(lower) > routes.PANEL:
        return solve_unblocked(lower, right)
    return _solve_blocked(lower, right, triangular=False)


def divide(lower: Array, triangle: Array) -> Array:
    return _solve_blocked(lower, triangle, triangular=True)


def _from_diagonal(columns: Array) -> Array:
    """With exact zeros above the diagonal, where rotations leave rounding error."""
    return jnp.where(jnp.tri(*columns.shape[:2], k=-1, dtype=bool)[..., None], 0, columns)


def triangularise(matrix: Array, floor: Array, stages: int = 4) -> Array:
    size, lead = len(matrix), len(floor)
    columns = matrix.swapaxes(0, 1)

    def clear_row(floor: Array, j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = state
        kept = take(left, j)
        peak = lax.max(abs(take(kept, j)), rules.row_peak(take(right, j, 1)))
        dependent = peak <= take(floor, j)

        def rotate(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # Going from the last column to the first keeps the lower right block triangular.
            (kept, right), k = state, len(state[1]) - 1 - step
            cleared = take(right, k)
            turn = rules.rotation(take(kept, j), take(cleared, j), dependent)
            cosine, sine, cleared = lax.optimization_barrier((*turn, cleared))
            kept, cleared = rules.rotated(cosine[None], sine[None], kept, cleared)
            return kept, put(right, cleared, k)

        # A repair often meets a low rank, and then most rows have nothing to rotate.
        count = jnp.where(dependent.all(), 0, len(right)) if stages == 1 else len(right)
        kept, right = lax.fori_loop(0, count, rotate, (kept, right))
        return put(left, kept, j), right

    blocks, right = [], columns[lead:]
    width = max(-(-lead // stages), routes.PANEL // 2)
    for start in range(0, lead, width):
        # Each stage leaves behind the rows that it has finished.
        left = columns[start : min(start + width, lead), start:]
        step = partial(clear_row, floor[start:])
        left, right = lax.fori_loop(0, len(left), step, (left, right))
        blocks.append(_from_diagonal(left))
        right = right[:, len(left) :]
    return _triangle([*blocks, _from_diagonal(right)] if size > lead else blocks)
