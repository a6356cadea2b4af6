"""Triangularising [N, M] = [S, 0] Θᵀ, with a derivative that stays right under a diffuse prior.

S is one square root among many, and the next step does not care which. The tangent of the triangular
one can be as large as a variance, and would later cancel. So S and Θ move in the way that turns them
least: with Θ = [Θ₁, Θ₂] and X = [N, M], dS = dX Θ₁, which is not triangular.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.kernels.updates.observe import Joint
from jaxgauss.linalg import diagonal, product


def _stacked(head: Array, rows: Array) -> list[Array]:
    return Joint(head, rows, None, linalg.identity(rows.T)).rows()


def triangular(head: Array, rows: Array, floor: Array) -> tuple[Array, Array]:
    """S, and the rows of Θ that belong to M, with the tangents of the canonical factor."""
    whole, count = linalg.triangularise(jnp.concatenate(_stacked(head, rows)), floor), len(head)
    return whole[:count, :count], whole[count:]


@jax.custom_jvp
def _with_all_rows(head: Array, rows: Array, floor: Array) -> tuple[Array, Array]:
    count, size = rows.shape
    carried = jnp.eye(count, count + size, dtype=rows.dtype)
    whole = linalg.triangularise(jnp.concatenate([*_stacked(head, rows), carried]), floor)
    return whole[:count, :count], jnp.concatenate([whole[-count:], whole[count:-count]])


@_with_all_rows.defjvp
def _with_all_rows_jvp(primals: Any, tangents: Any) -> Any:
    # X Θ₂ = 0 gives dΘ₂ = -Θ₁ W with W = S⁻¹ dX Θ₂, and Θ stays orthogonal if dΘ₁ = Θ₂ Wᵀ.
    lower, turn = _with_all_rows(*primals)
    (first, second), moved = jnp.split(turn, [len(lower)], 1), jnp.concatenate(tangents[:2], 1)
    tilt = linalg.solve(linalg.with_unit_pivots(lower), product(moved, second))
    tilt = jnp.where((diagonal(lower) == 0)[:, None], 0, tilt)
    d_turn = jnp.concatenate([product(second, tilt.T), -product(first, tilt)], 1)
    return (lower, turn), (product(moved, first), d_turn)


free = jax.custom_jvp(triangular)
"""`triangular`, with the tangents that turn least."""


@free.defjvp
def _free_jvp(primals: Any, tangents: Any) -> Any:
    pairs = jax.jvp(_with_all_rows, primals, tangents)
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
