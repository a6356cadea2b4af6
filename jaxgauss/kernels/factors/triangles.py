"""Reading a stored factor, of which only the lower triangle is a parameter.

An optimiser that steps on a `Gaussian` gets no gradient above the diagonal, and whatever it puts
there is ignored. It may also turn a pivot negative, which leaves the covariance as it is.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine.primitive import run
from jaxgauss.linalg import diagonal


def _below(a: Array) -> Array:
    return jnp.tri(a.shape[-1], dtype=bool)[(None,) * (a.ndim - 2)]


@jax.custom_jvp
def lower_part(stored: Array) -> Array:
    return jnp.where(_below(stored), stored, 0)


@lower_part.defjvp
def _lower_part_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A singular factor moves above the diagonal too, in the rows of its zero pivots.
    moving = _below(*primals) | (diagonal(*primals) == 0)[..., None]
    return lower_part(*primals), jnp.where(moving, tangents[0], 0)


def signs(stored: Array) -> Array:
    """(..., p): -1 for each column with a negative pivot, and 1 for the others."""
    pivots = diagonal(lax.stop_gradient(stored))
    return jnp.where(pivots < 0, -1, jnp.ones_like(pivots))


def canonical_part(stored: Array) -> Array:
    return lower_part(stored) * signs(stored)[None]


def _canonical_kernel(stored: Array) -> list[Array]:
    return [canonical_part(stored)]


def canonical(stored: Array) -> Array:
    return run(_canonical_kernel, [stored], [], [stored.shape[-2:]])[0]
