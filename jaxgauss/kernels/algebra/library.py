"""Factorisations by LAPACK or the GPU vendor's library. The contracts are those of `blocks`."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import lanes, rules
from jaxgauss.kernels.algebra.layout import fenced, row_major
from jaxgauss.kernels.algebra.repair import repaired


def _first(a: Array) -> Array:
    return jnp.moveaxis(a, -1, 0)


def lanes_last(a: Array) -> Array:
    return jnp.moveaxis(a, 0, -1)


def cholesky(matrix: Array, check: bool) -> Array:
    a = _first(matrix)
    variances = a.diagonal(0, 1, 2)
    if check:
        spread = lax.sqrt(variances)
        a = rules.symmetrised(
            a, fenced(row_major(fenced(a).mT)), spread[:, None] * spread[:, :, None]
        )
    # The library reads by columns, so the transpose costs no copy.
    lower = lax.linalg.cholesky(a.mT, symmetrize_input=False)
    sound = jnp.isfinite(rules.pivot_scale(lower.diagonal(0, 1, 2) ** 2, variances)).all(1)
    return lanes_last(jnp.where(sound[:, None, None], lower, jnp.nan))


def solve(lower: Array, right: Array) -> Array:
    solved = lax.linalg.triangular_solve(_first(lower), _first(right), left_side=True, lower=True)
    return lanes_last(solved)


divide = solve


def triangularise(matrix: Array, floor: Array) -> Array:
    tall, peaks = _first(matrix).mT, rules.row_peak(matrix, axis=1)
    # Reflections keep a small row's digits only if the large rows come first.
    weight = abs(tall / rules.nonzero(peaks).T[:, None]).sum(2)
    order = jnp.argsort(weight, axis=1, descending=True)
    upper = jnp.linalg.qr(jnp.take_along_axis(tall, order[..., None], axis=1), mode="r")
    pivots = upper.diagonal(0, 1, 2)
    lower = lanes_last(jnp.where(pivots[..., None] < 0, -upper, upper).mT)
    # Rotations do better where most of a row cancelled, and they alone leave exact zeros.
    failed = (rules.rounding(peaks) ** 0.5 * peaks >= abs(pivots).T).any(0)
    return repaired(lower, failed, partial(lanes.triangularise, stages=1), (matrix, floor), axis=-1)
