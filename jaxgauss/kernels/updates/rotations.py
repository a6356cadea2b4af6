"""Triangularising [N, M] = [S, 0] Θᵀ, with a derivative that stays right under a diffuse prior.

S is one square root among many, and the next step does not care which. The tangent of the
triangular one can be as large as a variance, and would later cancel. So S and Θ move in the way
that turns them least: with Θ = [Θ₁, Θ₂] and X = [N, M], dS = dX Θ₁, which is not triangular.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.operations import repair
from jaxgauss.linalg import Triangle, diagonal, outer, product, rules


def _rotated(head: Array, rows: Array, floor: Array, share: Array, every: bool) -> Any:
    count, size = rows.shape
    eye = jnp.eye(count + size, dtype=rows.dtype)
    stack = [jnp.concatenate([head, rows], 1), eye[count:], *[eye[:count]] * every]
    found = linalg.triangularise(jnp.concatenate(stack), floor, share)
    parts = [found[count + size :]] * every + [found[count : count + size]]
    return found[:count, :count], jnp.concatenate(parts)


def _by_squaring(head: Array, rows: Array) -> tuple[Array, list[list[Array]], Array]:
    """S, the blocks of Θ, and whether they kept their digits.

    Θ₁ = Xᵀ S⁻ᵀ. With B = N⁻¹ M, Θ₂ = [-B V, V] for the lower triangle with V Vᵀ = (I + BᵀB)⁻¹.
    """
    square = outer(Triangle(head)) + outer(rows)
    lower, effect = linalg.cholesky(square), linalg.solve(head, rows)
    # Reversing the coordinates makes the inverse of a Cholesky factor lower triangular.
    root = linalg.cholesky(outer(effect[:, ::-1].T) + linalg.identity(rows.T))
    left = linalg.mirrored(linalg.inverse(root))
    blocks = [
        [linalg.divide(lower, head).T, -product(effect, Triangle(left))],
        [linalg.solve(lower, rows).T, left],
    ]
    sound = ((effect**2).sum(0) < rules.LOST_UNITS).all() & linalg.kept_digits(
        lower, diagonal(square)
    )
    return lower, blocks, sound


def _split(
    head: Array, rows: Array, floor: Array, share: Array, *, every: bool
) -> tuple[Array, Array]:
    """S, and `every` row of Θ or only those that belong to M."""
    (count, size), rotated = (
        rows.shape,
        partial(_rotated, head, rows, floor, share, every),
    )
    squares = 2 * count >= max(size, thresholds.INFORMATION_COUNT)
    if not squares and linalg.rotates_well(count + size, count + size, count):
        return rotated()
    lower, blocks, sound = _by_squaring(head, rows)
    turn = jnp.concatenate([jnp.concatenate(row, 1) for row in blocks[not every :]])
    return repair(~sound, rotated, (lower, turn))


@jax.custom_jvp
def whole(head: Array, rows: Array, floor: Array, share: Array) -> tuple[Array, Array]:
    """S and Θ. `floor` and `share` are as for `linalg.triangularise`."""
    return _split(head, rows, floor, share, every=True)


@whole.defjvp
def _whole_jvp(primals: Any, tangents: Any) -> Any:
    # X Θ₂ = 0 gives dΘ₂ = -Θ₁ W with W = S⁻¹ dX Θ₂, and Θ stays orthogonal if dΘ₁ = Θ₂ Wᵀ.
    lower, turn = whole(*primals)
    (first, second), moved = jnp.split(turn, [len(lower)], 1), jnp.concatenate(tangents[:2], 1)
    tilt = linalg.solve(linalg.with_unit_pivots(lower), product(moved, second))
    tilt = jnp.where((diagonal(lower) == 0)[:, None], 0, tilt)
    d_turn = jnp.concatenate([product(second, tilt.T), -product(first, tilt)], 1)
    return (lower, turn), (product(moved, first), d_turn)


@jax.custom_jvp
def partly(head: Array, rows: Array, floor: Array, share: Array) -> tuple[Array, Array]:
    """S, and only the rows of Θ that belong to M."""
    return _split(head, rows, floor, share, every=False)


@partly.defjvp
def _partly_jvp(primals: Any, tangents: Any) -> Any:
    pairs = jax.jvp(whole, primals, tangents)
    return tuple((lower, turn[len(lower) :]) for lower, turn in pairs)


@jax.custom_jvp
def log_determinant(lower: Array) -> Array:
    """For a triangle whose tangent may be any matrix."""
    return linalg.log_determinant(lower)


@log_determinant.defjvp
def _log_determinant_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return log_determinant(*primals), 2 * diagonal(linalg.solve(*primals, *tangents)).sum()


@jax.custom_jvp
def settled(lower: Array) -> Array:
    """The same triangle, with the triangular tangent that moves its covariance alike."""
    return lower


@settled.defjvp
def _settled_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = settled(*primals)
    return lower, linalg.root_tangent(lower, primals, tangents)


@jax.custom_jvp
def aligned(lower: Array, normal: Array) -> Array:
    """`normal` (n, p), turning so that `lower` times it moves as with the `settled` triangle."""
    return normal


@aligned.defjvp
def _aligned_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower, normal = settled(primals[0]), aligned(*primals)
    upper = jnp.triu(linalg.solve(linalg.with_unit_pivots(lower), tangents[0]), 1)
    upper = jnp.where((diagonal(lower) == 0)[:, None], 0, upper)
    return normal, tangents[1] + product(normal, upper - upper.T)
