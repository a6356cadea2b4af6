"""The factor of square roots side by side: by squaring where that is sound, or else by rotating."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.factors.dependence import Source
from jaxgauss.linalg import Triangle, diagonal, outer, rules


class Stack(NamedTuple):
    """The square root [N, M] of N Nᵀ + M Mᵀ."""

    head: Array | None
    """N: a canonical factor (q, q), only its diagonal (q,), or nothing."""
    rows: Array
    floor: Array
    """As for `linalg.triangularise`."""
    source: Source | None = None
    """If M is the image of a factor."""


def _rotated(stack: Stack) -> Array:
    head, rows, floor, source = stack
    head = jnp.zeros_like(floor) if head is None else head
    head = linalg.on_diagonal(head) if head.ndim == 1 else head
    matrix = jnp.concatenate([head, rows], axis=1)
    lower = linalg.triangularise(matrix, floor)
    if source is None:
        return lower
    doubtful = dependence.may_lack_rank(lower, floor, diagonal(head), source)
    return repair(doubtful, partial(dependence.with_rank_kept, lower, matrix, source), lower)


@jax.custom_jvp
def factor(stack: Stack) -> Array:
    """The canonical factor."""
    head, rows, floor, _ = stack
    # Up to three rows, rotating is no slower than squaring.
    if len(rows) <= 3 and linalg.rotates_well(len(rows), sum(rows.shape), len(rows)):
        return _rotated(stack)
    square = outer(rows)
    if head is not None:
        square += linalg.on_diagonal(head**2) if head.ndim == 1 else outer(Triangle(head))
    lower = linalg.cholesky(square)
    # Rotating a few rows costs little more, so they are allowed to lose less.
    sound = linalg.kept_digits(lower, diagonal(square), min(16 * len(rows), rules.LOST_UNITS))
    sound &= (diagonal(lower) > 16 * floor).all()
    return repair(~sound, partial(_rotated, stack), lower)


@factor.defjvp
def _factor_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = factor(*primals)
    parts, moved = (jax.tree.leaves(stack[:2]) for stack in (*primals, *tangents))
    return lower, linalg.root_tangent(lower, parts, moved)
