"""The least of |y - V u|² + |u|², for a tall V whose rows may differ in size by any factor.

That is the distance of y under I + V Vᵀ, and the posterior of a standard normal u given y = V u +
unit noise. V is q × r. Vectors are rows here, and matrices lie as a `Held` says.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.held import Held
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, to_lanes
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.moments.rows import Rows, block_sum, by_blocks, rows_gram


class Span(NamedTuple):
    """Orthonormal rows [B, W] = W [Π Vᵀ, I], where W is the inverse factor of I + Π VᵀV Πᵀ."""

    basis: Array
    """B, r × q."""
    whitener: Array
    order: Array
    """Π, a permutation."""
    strength: Array
    """1 × q: for a row of V on which a reflection pivoted, the size of that pivot."""
    loss: Array
    """1 × 1: the units of rounding that a single projection leaves in a typical y."""


def _reflected(held: Held, columns: Array) -> Span:
    """Householder's QR of [V; I]. Pivoting on rows and columns keeps the digits of every row."""
    columns, route = held.leave(columns), held.route.for_repairs()
    _, size, count = columns.shape
    eye = jnp.tile(jnp.eye(size, dtype=columns.dtype), (len(columns), 1, 1))
    rest = jnp.concatenate([columns, eye], 2)

    def largest(a: Array) -> Array:
        return jax.nn.one_hot(a.argmax(1), a.shape[1], dtype=a.dtype)

    def reflect(rows: Array, normal: Array) -> Array:
        return rows - (rows * normal[:, None]).sum(2, keepdims=True) * normal[:, None]

    def clear(rest: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        chosen = largest(abs(rest).max(2))
        column = (rest * chosen[..., None]).sum(1)
        place, peak = largest(abs(column)), abs(column).max(1, keepdims=True)
        length = jnp.linalg.norm(column / peak, axis=1, keepdims=True)
        target = -place * jnp.sign(column)
        normal = (column / peak - target * length) / jnp.sqrt(length * (length + 1))
        rest = reflect(rest, normal)
        finished = (rest * target[:, None]).sum(2)
        rest = rest * (1 - place[:, None]) * (1 - chosen[..., None])
        return rest, (normal, target, finished, chosen, place * peak)

    _, (normals, *found) = lax.scan(clear, rest, length=size)
    targets, upper, order, strength = (a.swapaxes(0, 1) for a in found)
    basis = lax.scan(lambda *a: (reflect(*a), None), targets, normals, reverse=True)[0]
    lower = to_lanes(route, (order[:, :, None] * upper[:, None]).sum(3))
    whitener, strength = from_lanes(route, blocks.inverse(route, lower)), strength.sum(1)[:, None]
    loss = jnp.full_like(order[:, :1, :1], jnp.inf)
    found = basis[..., :count], whitener, order, strength[..., :count], loss
    return Span._make(map(held.enter, found))


def _gram(held: Held, columns: Array) -> Array:
    if not held.first or columns.shape[2] <= routes.BLOCK_ROWS:
        return held.dots(columns, columns)
    zero = jnp.zeros_like(columns.mT[:, :1])
    rows = Rows(columns.mT, zero, zero, None)
    return block_sum(by_blocks(held.route, rows, lambda b: rows_gram(b.rows, b.columns)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def span(held: Held, columns: Array) -> Span:
    """For `columns` = Vᵀ. By squaring, unless that loses digits or V is too large to project on."""
    route, gram = held.route, held.to_lanes(_gram(held, columns))
    eye = blocks.identity(gram)
    whitener = blocks.inverse(route, blocks.cholesky(route, gram + eye))
    sizes = blocks.pivots(route, gram) + 1
    lost, length = sizes * rules.row_sum(whitener**2), rules.row_peak(sizes) ** 0.5
    loss = held.each(rules.row_peak(lost) * length)
    whitener, eye = held.from_lanes(whitener), held.from_lanes(eye)
    basis = held.times(whitener, columns)
    found = Span(basis, whitener, eye, jnp.zeros_like(held.sum(basis, 0)), loss)
    sound = rules.every_row(lost < routes.LOST_UNITS) & (length * rules.rounding(length) < 1)
    hard = ~sound & ~jnp.isnan(rules.row_sum(sizes))
    return repaired(found, hard, partial(_reflected, held), (columns,), held.lane_axis)


@span.defjvp
def _span_jvp(held: Held, primals: Any, tangents: Any) -> tuple[Span, Span]:
    # With D = W Π dVᵀ and X = D Bᵀ: dB = D - T B and dW = -T W, where T is the lower triangle
    # that has T + Tᵀ = X + Xᵀ. That keeps the rows orthonormal, and W triangular.
    found = span(held, *primals)
    change = held.times(held.times(found.whitener, found.order), *tangents)
    cross = held.dots(change, found.basis)
    below = jnp.tri(cross.shape[1], dtype=cross.dtype)[..., None]
    turn = (held.eye(cross) / 2 - held.from_lanes(below)) * (cross + held.flip(cross))
    return found, jax.tree.map(jnp.zeros_like, found)._replace(
        basis=change + held.times(turn, found.basis), whitener=held.times(turn, found.whitener)
    )


def volume(held: Held, found: Span) -> Array:
    """ln det (I + V Vᵀ), as a tile (lanes, 1, 1)."""
    return -2 * rules.row_sum(jnp.log(held.pivots(found.whitener)))[:, None, None]


def solve(held: Held, found: Span, y: Array) -> tuple[Array, Array]:
    """y - V u and Π u, by two projections. The second removes the error of the first."""
    basis, whitener = found[:2]
    along = held.dots(y, basis)
    # A row that u fits freely keeps only the rounding error of its own y, which may be huge.
    free = held.sum(basis**2, 0) > 1 - 4 * rules.rounding(y)
    misfit, fitted = jnp.where(free, 0, y - held.times(along, basis)), held.times(along, whitener)
    # Computed again for each reader, they would round differently, and the error would stay.
    misfit, fitted = fenced(misfit), fenced(fitted)
    along = held.dots(misfit, basis) - held.dots(fitted, whitener)
    return misfit - held.times(along, basis), fitted + held.times(along, whitener)
