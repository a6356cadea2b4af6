"""Products and triangular solves, which are linear in their operands."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.operations import Machine, Operation
from jaxgauss.linalg import library, loops, rules

_FLIPPED = {"lower": "upper", "upper": "lower", "full": "full"}


class Triangle(NamedTuple):
    """An operand of `product` whose zeros need not be multiplied."""

    array: Array
    side: str = "lower"

    @property
    def T(self) -> "Triangle":
        return Triangle(self.array.mT, _FLIPPED[self.side])


def _marked(a: Array | Triangle) -> Triangle:
    return a if isinstance(a, Triangle) else Triangle(a, "full")


@dataclass(frozen=True)
class _Product(Operation):
    sides: tuple[str, str]
    symmetric: bool = False

    def shape(self, *shapes: Any) -> tuple[int, ...]:
        return *shapes[0][:-1], shapes[1][-1]

    def loops(self, machine: Machine, *matrices: Any) -> Any:
        a, b = matrices
        return loops.product(machine, a, b, self.sides, self.symmetric)

    def library(self, *matrices: Any) -> Array:
        method = partial(library.product, symmetric=self.symmetric)
        return (method if matrices[0].ndim == 2 else jax.vmap(method))(*matrices)

    def tangent(self, result: Array, operands: Any, tangents: Any) -> Array:
        # The tangent of a singular factor is not triangular.
        (a, b), (d_a, d_b) = map(Triangle, operands, self.sides), tangents
        if self.symmetric:
            return (half := product(d_a, b)) + half.T
        pairs = [(d_a, b), (a, d_b)]
        return rules.total(product(x, y) for x, y in pairs if x is not None and y is not None)

    def transposed(self, cotangent: Array, *operands: Any) -> list[Array | None]:
        a, b = map(Triangle, operands, self.sides)
        return (
            [product(cotangent, b.T), None] if a.array is None else [None, product(a.T, cotangent)]
        )


def product(a: Array | Triangle, b: Array | Triangle) -> Array:
    """a b, for two matrices or for two stacks of them of one length."""
    (left, left_side), (right, right_side) = _marked(a), _marked(b)
    return _Product((left_side, right_side))(left, right)


def cancelled(whole: Array, a: Array | Triangle, b: Array | Triangle, share: Any) -> Array:
    """The product a b, which is `whole`, with zero where under a `share` of its terms is left."""
    terms = product(
        *(Triangle(abs(lax.stop_gradient(x)), side) for x, side in map(_marked, (a, b)))
    )
    # The tangent of such an entry is more than rounding, and stays.
    residue = jnp.where(abs(whole) < share * terms, whole, 0)
    return whole - lax.stop_gradient(residue)


def outer(a: Array | Triangle) -> Array:
    """a aᵀ, at half the cost."""
    array, side = _marked(a)
    return _Product((side, _FLIPPED[side]), symmetric=True)(array, array.T)


@dataclass(frozen=True)
class _Solve(Operation):
    triangular: bool

    def shape(self, *shapes: Any) -> tuple[int, ...]:
        return shapes[1]

    def steps(self, *shapes: Any) -> float:
        size = shapes[1][0]
        return size * (size + 1) * (size / 6 if self.triangular else 1 / 2)

    def by_entries(self, *matrices: Any) -> Array:
        (lower, right), method = matrices, super().by_entries
        if self.triangular:
            return method(lower, right)
        return jax.vmap(lambda column: method(lower, column[:, None])[:, 0], 1, 1)(right)

    def loops(self, machine: Machine, *matrices: Any) -> Any:
        lower, right = matrices
        return loops.solve(machine, lower, right, self.triangular)

    def library(self, *matrices: Any) -> Array:
        return library.solve(*matrices)

    def tangent(self, result: Array, operands: Any, tangents: Any) -> Array:
        # From L X = B: dX = L⁻¹ (dB - dL X).
        d_lower, change = tangents
        if d_lower is not None:
            moved = product(d_lower, Triangle(result) if self.triangular else result)
            change = -moved if change is None else change - moved
        return solve(operands[0], change)

    def transposed(self, cotangent: Array, *operands: Any) -> list[Array | None]:
        return [None, solve_transposed(operands[0], cotangent)]


def mirrored(a: Array) -> Array:
    """The transpose with its coordinates reversed, which keeps a triangle lower."""
    return a.T[::-1, ::-1]


def solve(lower: Array, right: Array) -> Array:
    """lower⁻¹ right, for a triangle with no zero pivot."""
    return _Solve(triangular=False)(lower, right)


def solve_transposed(lower: Array, right: Array) -> Array:
    """lower⁻ᵀ right."""
    return solve(mirrored(lower), right[::-1])[::-1]


def divide(lower: Array, right: Array) -> Array:
    """`solve` if `right` is lower triangular too, at a third of the cost."""
    return _Solve(triangular=True)(lower, right)


def inverse(lower: Array) -> Array:
    return divide(lower, jnp.eye(len(lower), dtype=lower.dtype))
