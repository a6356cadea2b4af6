"""Passing over the rows of datasets in blocks, without a centred copy of the whole."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.layout import transposed
from jaxgauss.kernels.library import matmul
from jaxgauss.kernels.routes import Route

Summary = TypeVar("Summary")

_SAMPLE = 8


class Rows(NamedTuple):
    """Datasets (lanes, n, p), to be read as (x - shift) - offset.

    The shift is near the mean and the offset is the small remainder. Their sum would be rounded at
    the size of the mean, which can be far above the spread.
    """

    x: Array
    shift: Array
    offset: Array

    def centred(self) -> Array:
        return (self.x - self.shift) - self.offset


def rough_mean(x: Array) -> Array:
    """The mean (lanes, 1, p) of a few spread-out rows. It is exact for a constant column."""
    count = x.shape[1]
    sample = [x[:, i : i + 1] for i in range(0, count, -(-count // _SAMPLE))]
    return sample[0] + sum(row - sample[0] for row in sample) / len(sample)


def by_blocks(route: Route, rows: Rows, summarise: Callable[[Array, Array], Summary]) -> Summary:
    """`summarise` of centred blocks (lanes, blocks, length, p), joined along the block axis.

    It also gets their transposes, along which sums are fast. Blocks are filled up with zeros.
    """
    x = rows.x
    lanes, count, size = x.shape
    blocks = -(-count // routes.BLOCK_ROWS)
    length = -(-count // blocks)
    steps = min(-(-x.size * x.dtype.itemsize // routes.TILE_BYTES), blocks) if route.tiled else 1
    group = -(-blocks // steps)
    span = group * length

    def summarise_span(x: Array, fresh: Array | None) -> Summary:
        block = (x.reshape(lanes, group, length, size) - rows.shift[:, None]) - rows.offset[:, None]
        if fresh is not None:
            block = jnp.where(fresh.reshape(1, group, length, 1), block, 0)
        block = lax.optimization_barrier(block) if route.tiled else block
        return summarise(block, transposed(route, block))

    if span == count:
        return summarise_span(x, None)
    if span > count:
        padded = jnp.pad(x, ((0, 0), (0, span - count), (0, 0)))
        return summarise_span(padded, jnp.arange(span) < count)

    def step(start: Array) -> Summary:
        # The last span steps back to end with the data, and drops the rows already counted.
        back = jnp.maximum(start - (count - span), 0)
        piece = lax.dynamic_slice_in_dim(x, start - back, span, 1, allow_negative_indices=False)
        return summarise_span(piece, jnp.arange(span) >= back)

    stacked = lax.map(step, jnp.arange(0, count, span))
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(lanes, -1, *a.shape[3:]), stacked)


def rows_gram(block: Array, columns: Array) -> Array:
    """blockᵀ block, where `columns` is blockᵀ."""
    if block.shape[-1] > routes.SUMMED_GRAM_SIZE:
        return matmul(columns, block)
    return (columns[..., None, :] * columns[..., None, :, :]).sum(-1)


def block_sum(a: Array) -> Array:
    """The sum over the block axis, pairwise, so that its error grows with the log of the count."""
    while a.shape[1] > _SAMPLE:
        a = jnp.pad(a, [(0, -a.shape[1] % _SAMPLE * (axis == 1)) for axis in range(a.ndim)])
        a = lax.optimization_barrier(a.reshape(len(a), -1, _SAMPLE, *a.shape[2:]).sum(2))
    return a.sum(1)
