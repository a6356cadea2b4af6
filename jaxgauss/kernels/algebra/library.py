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


def _reflected(tall: Array) -> Array:
    """The lower factor of `tall`ᵀ `tall` by Householder's QR, with the batch first."""
    upper = jnp.linalg.qr(tall, mode="r")
    return jnp.where(upper.diagonal(0, 1, 2)[..., None] < 0, -upper, upper).mT


def triangularise(matrix: Array, floor: Array) -> Array:
    tall, peaks = _first(matrix).mT, rules.row_peak(matrix, axis=1)
    # Reflections keep a small row's digits only if the large rows come first.
    weight = abs(tall / rules.nonzero(peaks).T[:, None]).sum(2)
    order = jnp.argsort(weight, axis=1, descending=True)
    lower = _reflected(jnp.take_along_axis(tall, order[..., None], axis=1))
    lower, pivots = lanes_last(lower), lower.diagonal(0, 1, 2)
    # Rotations do better where most of a row cancelled, and they alone leave exact zeros.
    failed = (rules.rounding(peaks) ** 0.5 * peaks >= pivots.T).any(0)
    return repaired(lower, failed, partial(lanes.triangularise, stages=1), (matrix, floor), axis=-1)


def of_known_rank(root: Array, floor: Array, rank: Array) -> Array:
    """The canonical factor, for a square `root` with `rank` independent columns and then zeros.

    Reflections find it if the dependent rows come last, so those are guessed and then moved there.
    """
    rows, least, index = _first(root), 16 * floor.T, jnp.arange(len(root), dtype=rank.dtype)[None]
    late = index >= rank[:, None]

    def is_canonical(lower: Array, dependent: Array) -> Array:
        return (dependent | (lower.diagonal(0, 1, 2) >= least)).all(1)

    def moved_last() -> tuple[Array, Array]:
        # Next to a little noise of its own, a dependent row has the smallest pivot in any place.
        unit = rows / rules.nonzero(abs(rows).max(2, keepdims=True))
        noise = jnp.eye(len(root), dtype=rows.dtype)[None] * rules.rounding(rows) ** 0.75
        pivots = _reflected(jnp.concatenate([unit, noise + 0 * unit], 2).mT).diagonal(0, 1, 2)
        dependent = jnp.take_along_axis(late, jnp.argsort(jnp.argsort(-pivots)), 1)
        order = jnp.argsort(dependent, stable=True)
        lower = _reflected(jnp.take_along_axis(rows, order[..., None], 1).mT)
        back = jnp.argsort(order)
        lower = jnp.take_along_axis(
            jnp.take_along_axis(lower, back[..., None], 1), back[:, None], 2
        )
        stray = abs(jnp.triu(lower, 1)).max(2) > floor.T
        return jnp.tril(lower), is_canonical(lower, dependent) & ~stray.any(1)

    lower = _reflected(rows.mT)
    found = lower, (sound := is_canonical(lower, late))
    moved, mended = lax.cond(sound.all(), lambda: found, moved_last)
    lower = lanes_last(jnp.where(sound[:, None, None], lower, moved))

    def rotated(root: Array, floor: Array) -> Array:
        return lanes.triangularise(jnp.pad(root, ((0, 0), (len(root), 0), (0, 0))), floor, stages=1)

    return repaired(lower, ~(sound | mended), rotated, (root, floor), axis=-1)
