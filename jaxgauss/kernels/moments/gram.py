"""The steps from sums of products to a factor of the scatter, however the sums were gathered."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.operations import loop, put, take
from jaxgauss.linalg import diagonal, rules


def factorise(raw: Array, total: Array, offset: Array) -> tuple[Array, Array, Array]:
    """The factor of raw - totalᵀ offset, its lower triangle, and whether the factor is sound."""
    # What is never read is never summed, which frees half the registers of a pass over the rows.
    gram = jnp.tril(raw - total.T * offset)
    lower = linalg.cholesky(gram)
    return lower, gram, linalg.kept_digits(lower, diagonal(raw))


def preconditioner(gram: Array) -> Array:
    """A definite factor near that of `gram`. A second pass over data whitened by it corrects it."""
    ridge = 4 * rules.rounding(gram) * len(gram) ** 0.5
    return linalg.cholesky(linalg.with_unit_pivots(gram * (1 + ridge * linalg.identity(gram))))


def triangle(rows: Array) -> Array:
    """R (p, p) of the QR factorisation of `rows` (..., p), taken as one table."""
    size = rows.shape[-1]
    rows = rows.reshape(-1, size)
    if size**2 > thresholds.GENERATED_ENTRIES:
        return jnp.linalg.qr(jnp.pad(rows, ((0, max(size - len(rows), 0)), (0, 0))), mode="r")
    # Modified Gram-Schmidt. Its R is as accurate as Householder's, and needs no library call.
    peak = rules.peak(rows, 0)

    def project(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, upper = state
        column = take(rest, j)
        square = (column**2).sum()
        unit = jnp.where(square < rules.rounding(square) ** 4, 0, column / lax.sqrt(square))[None]
        row = (rest * unit).sum(1)
        return rest - row[:, None] * unit, put(upper, row, j)

    start = rows.T / rules.nonzero(peak)[:, None], jnp.zeros((size, size), rows.dtype)
    return jnp.triu(loop(size, project, start)[1]) * peak[None]
