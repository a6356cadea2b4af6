"""The steps from sums of products to a factor of the scatter, however the sums were gathered."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, lanes, rules
from jaxgauss.kernels.algebra.layout import from_lanes, to_lanes
from jaxgauss.kernels.routes import Arithmetic, Route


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


def triangle(route: Route, columns: Array) -> Array:
    """R of the QR factorisation of columnsᵀ, for `columns` (..., p, n)."""
    if route.arithmetic is Arithmetic.LIBRARY:
        return jnp.linalg.qr(columns.mT, mode="r")
    # Modified Gram-Schmidt. Its R is as accurate as Householder's, and needs no library call.
    peak, size = abs(columns).max(-1, keepdims=True), columns.shape[-2]

    def project(rest: Array, j: Array) -> tuple[Array, Array]:
        column = lanes.take(rest, j, -2 % rest.ndim)
        square = (column**2).sum(-1, keepdims=True)
        unit = jnp.where(square < rules.rounding(square) ** 4, 0, column * lax.rsqrt(square))
        row = (rest * unit[..., None, :]).sum(-1)
        return rest - row[..., None] * unit[..., None, :], row

    rows = lax.scan(project, columns / rules.nonzero(peak), jnp.arange(size))[1]
    return jnp.triu(jnp.moveaxis(rows, 0, -2)) * peak.mT
