"""Arithmetic that is written once for the two ways in which a tile can hold its matrices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, to_lanes, transposed
from jaxgauss.kernels.algebra.products import flipped, matmul, product
from jaxgauss.kernels.routes import Arithmetic, Route


class Held(NamedTuple):
    """Matrices (rows, columns, lanes), or with the lanes `first`, where the library wants them.

    There XLA also fuses a chain of products into one pass, which suits long vectors.
    """

    route: Route
    first: bool

    @classmethod
    def for_vectors(cls, route: Route, length: int, count: int) -> "Held":
        """For `count` vectors of this `length` in each problem."""
        long = length > routes.TALL_SIZE or length * count > routes.TALL_NUMBERS
        return cls(route, long or route.arithmetic is Arithmetic.LIBRARY)

    @property
    def lane_axis(self) -> int:
        return 0 if self.first else -1

    def enter(self, tile: Array) -> Array:
        return tile if self.first else to_lanes(self.route, tile)

    def columns(self, tile: Array) -> Array:
        """`enter` for the transpose."""
        return transposed(self.route, tile) if self.first else blocks.transpose(self.enter(tile))

    def leave(self, a: Array) -> Array:
        return a if self.first else from_lanes(self.route, a)

    def to_lanes(self, a: Array) -> Array:
        return to_lanes(self.route, a) if self.first else a

    def from_lanes(self, a: Array) -> Array:
        return from_lanes(self.route, a) if self.first else a

    def each(self, a: Array) -> Array:
        """One number for each lane, as a 1 × 1 matrix."""
        return self.from_lanes(a[None, None])

    def eye(self, like: Array) -> Array:
        return self.from_lanes(jnp.eye(like.shape[1], dtype=like.dtype)[..., None])

    def flip(self, a: Array) -> Array:
        return a.mT if self.first else blocks.transpose(a)

    def pivots(self, a: Array) -> Array:
        """(p, lanes), however it is held."""
        return a.diagonal(0, 1, 2).T if self.first else blocks.pivots(self.route, a)

    def squares(self, a: Array) -> Array:
        return blocks.squares(self.route, self.to_lanes(a))

    def times(self, a: Array, b: Array) -> Array:
        return matmul(a, b) if self.first else product(self.route, a, b)

    def dots(self, a: Array, b: Array) -> Array:
        """a bᵀ."""
        return matmul(a, b.mT) if self.first else product(self.route, a, flipped(b))

    def through(self, y: Array, a: Array, b: Array) -> Array:
        """y aᵀ b, for `a` and `b` with few rows."""
        if self.first and y.shape[1] >= routes.FUSED_PRODUCT:
            rows = (0, 0), (0, max(routes.FUSED_PRODUCT - a.shape[1], 0)), (0, 0)
            a, b = (fenced(jnp.pad(part, rows)) for part in (a, b))
        return self.times(self.dots(y, a), b)

    def sum(self, a: Array, axis: int) -> Array:
        """Over the rows (0) or the columns (1), which leaves one."""
        if self.first:
            return a.sum(axis + 1, keepdims=True)
        return rules.row_sum(a, axis)[(slice(None),) * axis + (None,)]
