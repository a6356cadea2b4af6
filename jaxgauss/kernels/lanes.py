"""Factorisations on whole rows, with the batch in the vector lanes.

The loops stay rolled, so compile time barely grows with the order of the matrix, and each loop
boundary stops XLA from recomputing a row inside its consumers. The contracts are those of `blocks`.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes, rules
from jaxgauss.kernels.layout import fenced

_STAGES = 4

take = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def diagonal(a: Array) -> Array:
    return lax.slice_in_dim(a.reshape(-1, a.shape[-1]), 0, None, len(a) + 1)


def _add_product(total: Array, a: Array, b: Array, add: Callable[..., Array] = jnp.add) -> Array:
    for k in range(len(b)):
        total = add(total, lax.slice_in_dim(a, k, k + 1, axis=1) * lax.slice_in_dim(b, k, k + 1))
    return total


def _less_product(total: Array, a: Array, b: Array) -> Array:
    return _add_product(total, a, b, jnp.subtract)


def product(a: Array, b: Array) -> Array:
    """(r, k, lanes) times (k, c, lanes). A longer sum than a panel's would run out of registers."""
    total = _add_product(a[:, :1] * b[:1], a[:, 1 : routes.PANEL], b[1 : routes.PANEL])
    for start in range(routes.PANEL, len(b), routes.PANEL):
        panel = slice(start, start + routes.PANEL)
        total = _add_product(fenced(total), a[:, panel], b[panel])
    return total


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


def _assemble(blocks: list[Array], shape: tuple[int, ...]) -> Array:
    """Blocks of rows, one under the other and against the right edge. Faster than `concatenate`."""
    whole, row = jnp.zeros(shape, blocks[0].dtype), 0
    for block in blocks:
        whole = lax.dynamic_update_slice(whole, block, (row, shape[1] - block.shape[1], 0))
        row += len(block)
    return whole


def cholesky(matrix: Array) -> Array:
    variances = diagonal(matrix)
    spread = lax.sqrt(variances)

    def finish(start: int, j: Array, row: Array) -> Array:
        scale = rules.pivot_scale(take(row, j), take(variances, start + j))
        return jnp.where(jnp.arange(len(row), dtype=j.dtype)[:, None] < j, 0, row * scale[None])

    blocks: list[Array] = []
    for start, end in _panels(len(matrix)):
        panel = rules.symmetrised(
            matrix[start:end, start:],
            matrix[start:, start:end].swapaxes(0, 1),
            spread[start:end, None] * spread[None, start:],
        )
        for earlier in blocks:
            rows = earlier[:, -panel.shape[1] :]
            panel = _less_product(panel, rows[:, : len(panel)].swapaxes(0, 1), rows)
            panel = fenced(panel)
        blocks.append(_substitute(panel, lambda j, done: take(done, j, 1), partial(finish, start)))
    return _assemble(blocks, matrix.shape).swapaxes(0, 1)


def _solve_narrow(lower: Array, right: Array) -> Array:
    """Twice the arithmetic of the blocked solve, in one loop that compiles far faster."""
    inverse = 1 / diagonal(lower)

    def step(j: Array, right: Array) -> Array:
        solved = lax.optimization_barrier(take(right, j) * take(inverse, j)[None])[None]
        index = jnp.arange(len(right), dtype=j.dtype)[:, None, None]
        rest = right - take(lower, j, 1)[:, None] * solved
        return jnp.where(index > j, rest, jnp.where(index == j, solved, right))

    return lax.fori_loop(0, len(right), step, right)


def solve(lower: Array, right: Array) -> Array:
    if right.shape[1] <= routes.NARROW_SOLVE and len(lower) > routes.PANEL:
        return _solve_narrow(lower, right)
    blocks: list[Array] = []
    for start, end in _panels(len(lower)):
        panel, block = right[start:end], lower[start:end, start:end]
        for (first, last), solved in zip(_panels(len(lower)), blocks, strict=False):
            panel = _less_product(panel, lower[start:end, first:last], solved)
            if right.shape[1] > 1:
                panel = fenced(panel)
        inverse = 1 / diagonal(block)
        done = _substitute(
            panel,
            lambda j, _, block=block: take(block, j),
            lambda j, row, inverse=inverse: row * take(inverse, j)[None],
        )
        blocks.append(done)
    return _assemble(blocks, right.shape)


def triangularise(matrix: Array, floor: Array) -> Array:
    size, lead = len(matrix), len(floor)
    columns = matrix.swapaxes(0, 1)

    def clear_row(floor: Array, j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = state
        kept = take(left, j)
        peak = lax.max(abs(take(kept, j)), rules.row_peak(take(right, j, 1)))
        scale = rules.rotation_scale(peak, take(floor, j))

        def rotate(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # Going from the last column to the first keeps the lower right block triangular.
            (kept, right), k = state, len(state[1]) - 1 - step
            cleared = take(right, k)
            turn = rules.rotation(take(kept, j), take(cleared, j), scale)
            cosine, sine, cleared = lax.optimization_barrier((*turn, cleared))
            kept, cleared = rules.rotated(cosine[None], sine[None], kept, cleared)
            return kept, put(right, cleared, k)

        kept, right = lax.fori_loop(0, len(right), rotate, (kept, right))
        return put(left, kept, j), right

    blocks, right = [], columns[lead:]
    width = max(-(-lead // _STAGES), routes.PANEL // 2)
    for start in range(0, lead, width):
        # Each stage leaves behind the rows that it has finished.
        left = columns[start : min(start + width, lead), start:]
        step = partial(clear_row, floor[start:])
        left, right = lax.fori_loop(0, len(left), step, (left, right))
        blocks.append(left)
        right = right[:, len(left) :]
    upper = _assemble([*blocks, right] if size > lead else blocks, (size, size, matrix.shape[2]))
    return jnp.where(jnp.tri(size, dtype=bool)[..., None], upper.swapaxes(0, 1), 0)
