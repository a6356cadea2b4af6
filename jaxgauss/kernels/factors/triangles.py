"""Reading a stored factor, of which only the lower triangle is a parameter.

An optimiser that steps on a `Gaussian` gets no gradient above the diagonal, and whatever it puts
there is ignored. It may also turn a pivot negative, which leaves the covariance as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels.engine import primitive
from jaxgauss.kernels.routes import Route


def _below(a: Array) -> np.ndarray:
    return np.tri(a.shape[-1], dtype=bool)[(None,) * (a.ndim - 2)]


@jax.custom_jvp
def lower_part(stored: Array) -> Array:
    return jnp.where(_below(stored), stored, 0)


@lower_part.defjvp
def _lower_part_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A singular factor moves above the diagonal too, in the rows of its zero pivots.
    moving = _below(*primals) | (primals[0].diagonal(0, -2, -1) == 0)[..., None]
    return lower_part(*primals), jnp.where(moving, tangents[0], 0)


def signs(stored: Array) -> Array:
    """(..., p): -1 for each column with a negative pivot, and 1 for the others."""
    pivots = lax.stop_gradient(stored).diagonal(0, -2, -1)
    return jnp.where(pivots < 0, -1, jnp.ones_like(pivots))


def canonical(stored: Array) -> Array:
    return lower_part(stored) * signs(stored)[..., None, :]


def _read(factors: tuple[int, ...], tiles: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(lower_part(a) if i in factors else a for i, a in enumerate(tiles))


@dataclass(frozen=True)
class _Kernel:
    kernel: Callable[..., Sequence[Array]]
    factors: tuple[int, ...]

    def __call__(self, route: Route, *tiles: Array, **options: Any) -> Sequence[Array]:
        return self.kernel(route, *_read(self.factors, tiles), **options)


@dataclass(frozen=True)
class _Rule:
    rule: Callable[..., Sequence[Array]]
    factors: tuple[int, ...]

    def __call__(self, route: Route, results: Any, tiles: Any, moved: Any, **options: Any) -> Any:
        read = jax.jvp(lambda *a: _read(self.factors, a), tiles, moved)
        return self.rule(route, results, *read, **options)


def run(
    kernel: Any,
    *operands: Any,
    factors: tuple[int, ...] = (0,),
    tangent: Any = None,
    **options: Any,
) -> Sequence[Array]:
    """`primitive.run`, with the `lower_part` of the matrices at `factors` taken tile by tile."""
    rule = tangent and _Rule(tangent, factors)
    return primitive.run(_Kernel(kernel, factors), *operands, tangent=rule, **options)
