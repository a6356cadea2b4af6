"""The least of |y - V u|² + |u|², for a tall V whose rows may differ in size by any factor.

That is the distance of y under I + V Vᵀ, and the posterior of a standard normal u given y = V u +
unit noise. V is q × r. Vectors are rows here.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import spans, thresholds
from jaxgauss.engine.operations import argmax, loop, put, repair, take
from jaxgauss.linalg import Triangle, diagonal, outer, product, rules


class Span(NamedTuple):
    """Orthonormal rows [B, W] = W [Π Vᵀ, I], where W is the inverse factor of I + Π VᵀV Πᵀ."""

    basis: Array
    """B, r × q."""
    whitener: Array
    order: Array
    """Π, a permutation."""
    strength: Array
    """For a row of V on which a reflection pivoted, the size of that pivot."""
    loss: Array
    """The units of rounding that a single projection leaves in a typical y."""


def _reflected(columns: Array) -> Span:
    """Householder's QR of [V; I]. Pivoting on rows and columns keeps the digits of every row."""
    size, count = columns.shape
    rest = jnp.concatenate([columns, linalg.identity(columns)], 1)

    def largest(a: Array) -> Array:
        return (jnp.arange(len(a), dtype=jnp.int32) == argmax(a)).astype(a.dtype)

    def reflect(rows: Array, normal: Array) -> Array:
        return rows - (rows * normal[None]).sum(1, keepdims=True) * normal[None]

    def clear(j: Array, state: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        rest, found, strength = state
        chosen = largest(rules.peak(rest, 1))
        column = (rest * chosen[:, None]).sum(0)
        place, peak = largest(abs(column)), rules.peak(column)
        length = lax.sqrt(((column / peak) ** 2).sum())
        target = -place * jnp.sign(column)
        normal = (column / peak - target * length) / jnp.sqrt(length * (length + 1))
        rest = reflect(rest, normal)
        rows = normal, target, (rest * target[None]).sum(1), chosen
        rest = rest * (1 - place[None]) * (1 - chosen[:, None])
        return (
            rest,
            [put(a, row, j) for a, row in zip(found, rows, strict=True)],
            strength + place * peak,
        )

    empty = [jnp.zeros_like(a) for a in (rest, rest, rest[:, :size], rest[:, :size])]
    _, (normals, targets, upper, order), strength = loop(size, clear, (rest, empty, empty[0][0]))
    basis = loop(size, lambda j, rows: reflect(rows, take(normals, size - 1 - j)), targets)
    whitener = linalg.inverse(product(order, upper.T))
    return Span(
        basis[:, :count], whitener, order, strength[:count], jnp.full((), jnp.inf, rest.dtype)
    )


def _gram(columns: Array) -> Array:
    blocks = -(-columns.shape[1] // thresholds.SEGMENT_ROWS)
    if blocks == 1:
        return outer(columns)
    padded = jnp.pad(columns, ((0, 0), (0, -columns.shape[1] % blocks)))
    return spans.pairwise_sum(jax.vmap(outer, 1)(padded.reshape(len(columns), blocks, -1)))


@jax.custom_jvp
def span(columns: Array) -> Span:
    """For `columns` = Vᵀ. By squaring, unless that loses digits or V is too large to project on."""
    gram, eye = _gram(columns), linalg.identity(columns)
    whitener, sizes = linalg.inverse(linalg.cholesky(gram + eye)), diagonal(gram) + 1
    lost, length = sizes * (whitener**2).sum(0), lax.sqrt(rules.peak(sizes))
    basis = product(Triangle(whitener), columns)
    found = Span(basis, whitener, eye, jnp.zeros_like(basis[0]), rules.peak(lost) * length)
    sound = (lost < rules.LOST_UNITS).all() & (length * rules.rounding(length) < 1)
    return repair(~sound & ~jnp.isnan(sizes.sum()), partial(_reflected, columns), found)


@span.defjvp
def _span_jvp(primals: Any, tangents: Any) -> tuple[Span, Span]:
    # With D = W Π dVᵀ and X = D Bᵀ: dB = D - T B and dW = -T W, where T is the lower triangle
    # that has T + Tᵀ = X + Xᵀ. That keeps the rows orthonormal, and W triangular.
    found = span(*primals)
    change = product(product(found.whitener, found.order), *tangents)
    cross = product(change, found.basis.T)
    turn = (linalg.identity(cross) / 2 - jnp.tri(len(cross), dtype=cross.dtype)) * (cross + cross.T)
    return found, jax.tree.map(jnp.zeros_like, found)._replace(
        basis=change + product(turn, found.basis), whitener=product(turn, found.whitener)
    )


def log_determinant(found: Span) -> Array:
    """Of I + V Vᵀ."""
    return -linalg.log_determinant(found.whitener)


def solve(found: Span, y: Array) -> tuple[Array, Array]:
    """y - V u and Π u, by two projections. The second removes the error of the first."""
    basis, whitener = found[:2]
    along = product(y, basis.T)
    # A row that u fits freely keeps only the rounding error of its own y, which may be huge.
    free = (basis**2).sum(0, keepdims=True) > 1 - 4 * rules.rounding(y)
    misfit, fitted = jnp.where(free, 0, y - product(along, basis)), product(along, whitener)
    # Computed again for each reader, they would round differently, and the error would stay.
    misfit, fitted = lax.optimization_barrier((misfit, fitted))
    along = product(misfit, basis.T) - product(fitted, whitener.T)
    return misfit - product(along, basis), fitted + product(along, whitener)
