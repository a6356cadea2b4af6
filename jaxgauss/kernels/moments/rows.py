"""Passing over the rows of datasets in blocks, without a centred copy of the whole."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.layout import transposed
from jaxgauss.kernels.algebra.products import cross_products
from jaxgauss.kernels.engine.spans import window
from jaxgauss.kernels.routes import Route

Summary = TypeVar("Summary")

_SAMPLE = 8


class Rows(NamedTuple):
    """Datasets (lanes, n, p), to be read as scale · ((x - shift) - offset).

    The shift is near the mean and the offset is the small remainder. Their sum would be rounded at
    the size of the mean, which can be far above the spread. `scale` (lanes, n, 1) is the root of
    the weights, if there are any.
    """

    x: Array
    shift: Array
    offset: Array
    scale: Array | None

    def centred(self) -> Array:
        centred = (self.x - self.shift) - self.offset
        return centred if self.scale is None else weighted(centred, self.scale)


def weighted(rows: Array, weights: Array) -> Array:
    """rows · weights, in which a weight of zero also removes NaN."""
    return jnp.where(weights == 0, 0, rows) * weights


def rough_mean(x: Array, weights: Array | None) -> Array:
    """A point (lanes, 1, p) among the data, which is exact for a constant column."""
    if weights is not None:
        # Two plain reductions are several times faster than `argmax`.
        own, count = weights[..., 0], x.shape[1]
        if count > 2**24:
            return jnp.take_along_axis(x, weights.argmax(1, keepdims=True), axis=1)
        places = jnp.arange(count, dtype=own.dtype)[None]
        first = jnp.where(own == own.max(1, keepdims=True), places, count - 1).min(1)
        return jnp.take_along_axis(x, first.astype(jnp.int32)[:, None, None], 1, mode="clip")
    count = x.shape[1]
    sample = [x[:, i : i + 1] for i in range(0, count, -(-count // _SAMPLE))]
    return sample[0] + sum(row - sample[0] for row in sample) / len(sample)


class Block(NamedTuple):
    """Centred rows (lanes, blocks, length, p), filled up with zeros."""

    rows: Array
    columns: Array
    """The transpose, along which sums are fast."""
    scale: Array | None

    def total(self) -> Array:
        return (self.columns if self.scale is None else self.columns * self.scale.mT).sum(-1)


def by_blocks(route: Route, rows: Rows, summarise: Callable[[Block], Summary]) -> Summary:
    """`summarise` of each block, joined along the block axis."""
    lanes, count, _ = rows.x.shape
    blocks = routes.block_count(count)
    length = -(-count // blocks)
    steps = min(-(-rows.x.nbytes // routes.TILE_BYTES), blocks) if route.tiled else 1
    group = -(-blocks // steps)
    span = group * length

    def summarise_span(cut: Callable[[Array], Array], fresh: Array | None) -> Summary:
        x, scale = jax.tree.map(cut, (rows.x, rows.scale))
        block = rows._replace(x=x, scale=scale).centred()
        block = block if fresh is None else jnp.where(fresh[None, :, None], block, 0)
        block, scale = jax.tree.map(lambda a: a.reshape(lanes, group, length, -1), (block, scale))
        block = lax.optimization_barrier(block) if route.tiled else block
        return summarise(Block(block, transposed(route, block), scale))

    if span == count:
        return summarise_span(lambda a: a, None)
    if span > count:
        pad = partial(jnp.pad, pad_width=((0, 0), (0, span - count), (0, 0)))
        return summarise_span(pad, jnp.arange(span) < count)
    stacked = lax.map(
        lambda start: summarise_span(*window(start, span, count, 1)), jnp.arange(0, count, span)
    )
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(lanes, -1, *a.shape[3:]), stacked)


def rows_gram(block: Array, columns: Array) -> Array:
    """blockᵀ block, where `columns` is blockᵀ."""
    return cross_products(columns, columns, block)


def packed_index(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its lower triangle, taken row by row."""
    row, column = np.sort(np.indices((size, size)), axis=0)[::-1]
    return row * (row + 1) // 2 + column


def block_sum(a: Array) -> Array:
    """The sum over the block axis, pairwise, so that its error grows with the log of the count."""
    # Or XLA would merge it with the sum within blocks, into one that is several times slower.
    a = lax.optimization_barrier(a) if a.shape[1] > 1 else a
    while a.shape[1] > _SAMPLE:
        a = jnp.pad(a, [(0, -a.shape[1] % _SAMPLE * (axis == 1)) for axis in range(a.ndim)])
        a = lax.optimization_barrier(a.reshape(len(a), -1, _SAMPLE, *a.shape[2:]).sum(2))
    return a.sum(1)
