"""Factorisations entry by entry, each entry a vector over the batch.

Straight-line code that XLA fuses: one SIMD lane or one GPU thread per problem. The contracts are
those of `blocks`.
"""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import rules

Entries = Sequence[Sequence[Array]]


def _entries(a: Array) -> list[list[Array]]:
    # Slices keep their rank, so that XLA can cancel them against the `concatenate` that built `a`.
    return [[a[i : i + 1, j : j + 1] for j in range(a.shape[1])] for i in range(len(a))]


def _matrix(entries: Entries) -> Array:
    return lax.concatenate([lax.concatenate(row, 1) for row in entries], 0)


def factorise(a: Entries, check: bool) -> list[list[Array]]:
    size = len(a)
    spread = [a[i][i] * lax.rsqrt(a[i][i]) for i in range(size)]
    lower = [[jnp.zeros_like(a[0][0])] * size for _ in range(size)]
    for j in range(size):
        column = []
        for i in range(j, size):
            entry = a[j][i]
            if check and i > j:
                entry = rules.symmetrised(a[i][j], entry, spread[i] * spread[j])
            for k in range(j):
                entry = entry - lower[i][k] * lower[j][k]
            column.append(entry)
        scale = rules.pivot_scale(column[0], a[j][j])
        for i, entry in enumerate(column, j):
            lower[i][j] = entry * scale
    return lower


def substitute(lower: Entries, right: Sequence[Array]) -> list[Array]:
    solved: list[Array] = []
    for i, (weights, row) in enumerate(zip(lower, right, strict=True)):
        for weight, done in zip(weights, solved, strict=False):
            row = row - weight * done
        solved.append(row / weights[i])
    return solved


def cholesky(matrix: Array, check: bool) -> Array:
    return _matrix(factorise(_entries(matrix), check))


def solve(lower: Array, right: Array) -> Array:
    rows = [right[i : i + 1] for i in range(len(right))]
    return lax.concatenate(substitute(_entries(lower), rows), 0)


divide = solve


def triangularise(matrix: Array, floor: Array) -> Array:
    a, lead = _entries(matrix), len(floor)
    size, width = matrix.shape[:2]
    for j in range(lead):
        peak = reduce(lax.max, map(abs, [a[j][j], *a[j][lead:]]))
        dependent = peak <= floor[None, j : j + 1]
        for k in reversed(range(lead, width)):
            cosine, sine = rules.rotation(a[j][j], a[j][k], dependent)
            for i in [*range(j, lead), *range(k, size)]:
                a[i][j], a[i][k] = rules.rotated(cosine, sine, a[i][j], a[i][k])
    zero = jnp.zeros_like(a[0][0])
    return _matrix([[a[i][j] if j <= i else zero for j in range(size)] for i in range(size)])
