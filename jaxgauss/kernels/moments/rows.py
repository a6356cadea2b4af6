"""Centring the rows of a dataset, block by block."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.engine.rows import Block, Dataset
from jaxgauss.linalg import rules


class Centre(NamedTuple):
    """Rows are read as (x - shift) - offset, both of which are (1, p).

    The shift is near the mean and the offset is the small remainder. Their sum would be rounded at
    the size of the mean, which can be far above the standard deviation.
    """

    shift: Array
    offset: Array | None = None

    def of(self, block: Block) -> Array:
        """The centred rows, each times the root of its weight."""
        centred = block.x - self.shift
        centred = jnp.where(
            block.live, centred if self.offset is None else centred - self.offset, 0
        )
        return centred if block.weights is None else weighted(centred, lax.sqrt(block.weights))


def weighted(rows: Array, weights: Array) -> Array:
    """rows · weights, in which a weight of zero also removes NaN."""
    return jnp.where(weights == 0, 0, rows) * weights


def rough_mean(dataset: Dataset) -> Array:
    """A point (1, p) among the data, which is exact for a constant column."""
    if dataset.weights is not None:
        # A row of slight weight may lie anywhere.
        return dataset.row(dataset.heaviest())[None]
    first, *rest = (dataset.row(dataset.length * eighths >> 3) for eighths in (1, 3, 5, 7))
    return (first + rules.total(row - first for row in rest) / 4)[None]


def packed_index(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its lower triangle, taken row by row."""
    row, column = np.sort(np.indices((size, size)), axis=0)[::-1]
    return row * (row + 1) // 2 + column
