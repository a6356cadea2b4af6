"""The steps from sums of products to a factor of the scatter, however the sums were gathered."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels import blocks, lanes, rules
from jaxgauss.kernels.layout import from_lanes, to_lanes
from jaxgauss.kernels.routes import Route


def factorise(route: Route, raw: Array, total: Array, offset: Array) -> tuple[Array, Array, Array]:
    """The factor of raw - totalᵀ offset, that matrix, and whether the factor kept its digits.

    Arguments and results have the lanes first.
    """
    raw, total, offset = (to_lanes(route, a) for a in (raw, total, offset))
    gram = raw - blocks.transpose(total) * offset
    lower = blocks.cholesky(route, gram)
    sound = blocks.kept_digits(route, lower, lanes.diagonal(raw))
    return from_lanes(route, lower), jnp.moveaxis(gram, -1, 0), sound


def preconditioner(route: Route, gram: Array) -> Array:
    """A definite factor near that of `gram`. A second pass over data whitened by it corrects it."""
    ridge = 4 * rules.rounding(gram) * len(gram) ** 0.5
    return blocks.cholesky(
        route, blocks.with_unit_pivots(gram * (1 + ridge * blocks.identity(gram)))
    )


def ranked(route: Route, rows: Array, rank: Array) -> Array:
    """The canonical factor of `rows` `rows`ᵀ, known to have at most `rank` in each lane."""
    lower = blocks.square_root(route, rows, 4 * blocks.dependence_floor(rows))
    found = jnp.cumsum(blocks.pivots(route, lower) != 0, axis=0, dtype=rank.dtype)
    return jnp.where((found > rank[None])[None], 0, lower)
