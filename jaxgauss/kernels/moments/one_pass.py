"""The sums of the rows and of their products, in one read: for small p only."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, to_lanes
from jaxgauss.kernels.algebra.products import flipped, outer, product
from jaxgauss.kernels.moments.rows import (
    Block,
    Rows,
    block_sum,
    by_blocks,
    packed_index,
    rough_mean,
    weighted,
)
from jaxgauss.kernels.routes import Route


def _terms(row: list[Array], scale: Array | None = None) -> list[Array]:
    """The lower triangle of row rowᵀ, and then the row."""
    products = [a * b for i, a in enumerate(row) for b in row[: i + 1]]
    return products + (row if scale is None else [a * scale for a in row])


def _reduced(block: Block) -> Array:
    # One reduction with many results is one kernel, in which each thread keeps all its sums.
    row = [block.rows[..., j] for j in range(block.rows.shape[-1])]
    terms = _terms(row, None if block.scale is None else block.scale[..., 0])
    zeros = [jnp.zeros((), block.rows.dtype)] * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [2]), -1)


def _by_threads(rows: Rows) -> Array:
    from jaxgauss.kernels.engine import pallas

    lanes, count, size = rows.x.shape
    longest = min(count, routes.THREAD_ROWS)
    length = min(range(longest, longest // 4, -1), key=lambda length: -count % length)
    # Only a length that divides the count avoids this copy. A row equal to the shift adds nothing.
    filler = jnp.broadcast_to(rows.shift, (lanes, -count % length, size))
    x = jnp.concatenate([rows.x, filler], 1).reshape(-1, length, size)
    sums = pallas.row_sums(_terms, x, jnp.repeat(rows.shift[:, 0], len(x) // lanes, 0))
    return sums.reshape(lanes, -1, sums.shape[1])


def in_lanes(route: Route, x: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """The shift, Σ w d and Σ w d dᵀ, with the datasets in the lanes."""
    d = to_lanes(route, x)
    if weights is None:
        shift = fenced(rough_mean(d.reshape(1, len(d), -1), None)).reshape(d[:1].shape)
        d, scale = d - shift, jnp.ones_like(d[:, :1])
    else:
        shift, scale = to_lanes(route, rough_mean(x, weights)), to_lanes(route, weights)
        scale = fenced(lax.sqrt(scale))
        d = weighted(d - shift, scale)
    sums = shift, product(route, flipped(scale), d), outer(route, flipped(d))
    shift, total, raw = (from_lanes(route, fenced(a)) for a in sums)
    return shift, total[:, 0], raw


def in_threads(route: Route, rows: Rows) -> tuple[Array, Array]:
    """Σ w d (lanes, p) and Σ w d dᵀ (lanes, p, p), for rows d whose offset is zero."""
    by_threads = route.pallas and rows.scale is None
    packed = block_sum(_by_threads(rows) if by_threads else by_blocks(route, rows, _reduced))
    size = rows.x.shape[-1]
    return packed[:, -size:], packed[:, packed_index(size)]
