"""The Kullback-Leibler divergence between covariances diag(s²) + W Wᵀ, in O(p r²).

Woodbury's formula subtracts terms of size p to leave one of size ε² between Gaussians that differ
by ε. Here every term is of size ε². Arrays have the lanes first, and write
f(M) = |M|² - order - 2 ln |det M|.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.distances.divergence import excess, infinite, off_support
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.routes import Route


def _squares(a: Array) -> Array:
    return (a**2).sum((1, 2))


def _eye(like: Array) -> Array:
    """An identity for each lane, with as many columns as `like`."""
    return jnp.tile(jnp.eye(like.shape[2], dtype=like.dtype)[None], (len(like), 1, 1))


def _each(route: Route, factorise: Callable[..., Any], *matrices: Array) -> Any:
    # The products in the derivative of QR take the default precision.
    with jax.default_matmul_precision("highest"):
        if not route.tiled:
            return factorise(*matrices)
        # Batched LAPACK calls that run side by side can each wait for the other's thread for ever.
        return lax.map(lambda one: factorise(*one), matrices)


def _basis(route: Route, scaled: Array) -> Array:
    """Orthonormal columns that span [V; I], which has full rank whatever V is."""
    return _each(route, jnp.linalg.qr, jnp.concatenate([scaled, _eye(scaled)], 1))[0]


def _triangle(route: Route, square: Array) -> Array:
    """The lower factor of `square` `square`ᵀ."""
    upper = _each(route, jnp.linalg.qr, square.mT)[1]
    return jnp.where(upper.diagonal(0, 1, 2)[..., None] < 0, -upper, upper).mT


def _f(lower: Array) -> Array:
    pivots = lower.diagonal(0, 1, 2)
    return excess(pivots, jnp.ones_like(pivots)).sum(1) + _squares(jnp.tril(lower, -1))


def _leverage(route: Route, scale: Array, loadings: Array) -> Array:
    """Near 1 where a coordinate's own noise is a small part of what the others leave unknown."""
    least = rules.rounding(scale) * abs(loadings).max(2, keepdims=True)
    basis = _basis(route, loadings / rules.nonzero(jnp.maximum(scale, least)))
    return (basis[:, : scale.shape[1]] ** 2).sum(2)


def _given(
    route: Route, scale: Array, loadings: Array, chosen: Array
) -> tuple[Array, Array, Array, Array]:
    """The factor of the `chosen` coordinates, and whether it is singular; how the others follow
    their white noise; and the loadings that are left."""
    count = chosen.shape[1]
    own, rows = (jnp.take_along_axis(a, chosen[..., None], 1) for a in (scale, loadings))
    noise = jnp.pad(own * _eye(own.mT), ((0, 0), (0, rows.shape[2]), (0, 0)))
    joint = _triangle(route, jnp.concatenate([jnp.concatenate([rows, _eye(rows)], 1), noise], 2))
    lower, moved = joint[:, :count, :count], matmul(loadings, joint[:, count:])
    floor = jnp.where(own[..., 0] == 0, 4 * rules.rounding(rows) * abs(rows).max(2), 0)
    singular = (lower.diagonal(0, 1, 2) <= floor).any(1)
    lower = jnp.where(singular[:, None, None], _eye(lower), lower)
    return lower, singular, moved[..., :count], moved[..., count:]


def _noisy(
    route: Route, a: Array, b: Array, loadings_a: Array, loadings_b: Array, gaps: Array
) -> list[Array]:
    """Twice the divergence at equal means, and the squared distance of each column of `gaps`.

    In units of b's noise, with R = a / b and loadings Va and Vb, take for any invertible A
    T = [[R, Vb A - Va], [0, A]]. It maps the span of [Va / R; I] into that of [Vb; I], and on the
    complements of those spans it is b's whitening of a's square root, M. So in bases Qa and Qb of
    the spans, f(M) = f(T) - f(Qbᵀ T Qa) - |Qbᵀ T (I - Qa Qaᵀ)|². A is held constant, at a value
    that makes T nearly orthogonal for nearly equal covariances, however their loadings are turned.
    """
    size, scaled_a, scaled_b = a.shape[1], loadings_a / b, loadings_b / b
    basis_a, basis_b = _basis(route, loadings_a / a), _basis(route, scaled_b)
    top, bottom = basis_b[:, :size], basis_b[:, size:]
    overlap = lax.stop_gradient(matmul(scaled_b.mT, scaled_a))
    left, _, right = _each(route, jnp.linalg.svd, jnp.where(jnp.isfinite(overlap), overlap, 0))
    link = matmul(top.mT, scaled_a) + matmul(bottom.mT, matmul(left, right))
    link = lax.stop_gradient(matmul(bottom, link))
    misfit = matmul(scaled_b, link) - scaled_a
    image = jnp.concatenate([top * (a / b), matmul(misfit.mT, top) + matmul(link.mT, bottom)], 1)
    inside = matmul(basis_a.mT, image)
    whole = excess(a, b).sum((1, 2)) + _squares(misfit) + _f(_triangle(route, link))
    latent = _f(_triangle(route, inside)) + _squares(image - matmul(basis_a, inside))
    common = matmul(top.mT, gaps / b)
    distances = ((gaps / b - matmul(top, common)) ** 2).sum(1) + (matmul(bottom, common) ** 2).sum(
        1
    )
    # Rounding can take a zero below zero. Its derivatives stay.
    value = whole - latent
    return [value - lax.stop_gradient(jnp.minimum(value, 0)), distances]


def _fixed(
    route: Route, a: Array, b: Array, wide_a: Array, wide_b: Array, gap: Array, size: Array
) -> tuple[Array, Array]:
    """The coordinates without noise that others like them fix under b, and whether a disagrees."""
    exact, rank = (a == 0) & (b == 0), wide_b.shape[2]
    rows = jnp.moveaxis(jnp.where(exact, wide_b, 0), 0, -1)
    found = dependence.basis(rows, blocks.dependence_floor(rows))
    # The chosen rows of the root are a triangle, with ones put in for the steps not taken.
    pick = (found.when.T[:, None] == jnp.arange(rank, dtype=jnp.int32)[None, :, None]).astype(
        a.dtype
    )
    root = jnp.moveaxis(found.root, -1, 0)
    lower = matmul(pick, root) + _eye(root) * (1 - pick.sum(2, keepdims=True))
    weights = _each(route, partial(lax.linalg.triangular_solve, lower=True), lower, root)
    fixed = exact & ~found.chosen.T[..., None]

    def departure(values: Array) -> Array:
        return values - matmul(weights, matmul(pick, values))

    peak_a, peak_b = (abs(wide).max(2, keepdims=True) for wide in (wide_a, wide_b))
    turned = off_support(abs(departure(wide_a)).max(2, keepdims=True), 0 * peak_a, peak_a)
    reach = abs(matmul(pick, gap / rules.nonzero(peak_b))).max(1, keepdims=True)
    size = size + matmul(abs(weights), matmul(pick, size))
    return fixed, (fixed & (turned | off_support(departure(gap), size, peak_b * reach))).any(1)


def _kernel(
    route: Route, a: Array, b: Array, wide_a: Array, wide_b: Array, mean_a: Array, mean_b: Array
) -> list[Array]:
    size, count = a.shape[1], 2 * wide_a.shape[2]
    gap = (mean_a - mean_b).mT
    spoilt = 0 * (a + b).sum(1) + 0 * gap.sum(1)
    # A coordinate that others fix under both, or a constant, counts only if they fix it unalike.
    operands = lax.stop_gradient((a, b, wide_a, wide_b, gap, (abs(mean_a) + abs(mean_b)).mT))
    fixed, apart = lax.cond(
        ((a == 0) & (b == 0)).any(),
        lambda: _fixed(route, *operands),
        lambda: (jnp.zeros(a.shape, bool), jnp.zeros(spoilt.shape, bool)),
    )
    a, b = (jnp.where(fixed, 1, scale) for scale in (a, b))
    wide_a, wide_b, gap = (jnp.where(fixed, 0, part) for part in (wide_a, wide_b, gap))

    # Leverages add up to at most r. So once the 2r largest have been dealt with densely, by the
    # chain rule, no coordinate is left whose noise is too small to divide by.
    weight = _leverage(route, *lax.stop_gradient((a, wide_a))) + _leverage(
        route, *lax.stop_gradient((b, wide_b))
    )
    chosen = lax.top_k(weight, count)[1]
    lower_a, singular_a, gain_a, wide_a = _given(route, a, wide_a, chosen)
    lower_b, singular_b, gain_b, wide_b = _given(route, b, wide_b, chosen)
    own_gap = jnp.take_along_axis(gap, chosen[..., None], 1)
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    solved = _each(route, solve, lower_b, jnp.concatenate([lower_a - lower_b, own_gap], 2))
    first = excess(lower_a.diagonal(0, 1, 2), lower_b.diagonal(0, 1, 2)).sum(1)
    first += _squares(jnp.tril(solved[..., :count], -1))
    gaps = jnp.concatenate([gain_a - gain_b, gap], 2) - matmul(gain_b, solved)

    rest = (jnp.arange(size, dtype=chosen.dtype)[None, :, None] != chosen[:, None]).all(2)[
        ..., None
    ]
    singular_a, singular_b = (
        known | (rest & (s == 0)).any((1, 2)) for known, s in ((singular_a, a), (singular_b, b))
    )
    second, distances = _noisy(
        route,
        *(jnp.where(rest, rules.nonzero(s), 1) for s in (a, b)),
        *(jnp.where(rest, columns, 0) for columns in (wide_a, wide_b, gaps)),
    )
    shared = first + second + distances[:, :count].sum(1)
    value = 0.5 * (shared[:, None] + (solved[..., count:] ** 2).sum(1) + distances[:, count:])
    # What still makes one of them singular involves a coordinate that has noise under the other.
    value = infinite(value, apart | (singular_a | singular_b)[:, None])
    return [(value + spoilt)[..., None]]


def divergence(
    a: Array, b: Array, loadings_a: Array, loadings_b: Array, mean_a: Array, mean_b: Array
) -> Array:
    """For the noise's standard deviations `a` and `b` (..., p), and loadings with 2r below p."""
    rank = max(loadings_a.shape[-1], loadings_b.shape[-1])
    padded = (
        jnp.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, rank - w.shape[-1])])
        for w in (loadings_a, loadings_b)
    )
    matrices = [abs(a)[..., None], abs(b)[..., None], *padded]
    return run(_kernel, matrices, [mean_a, mean_b], [(1,)], size=rank)[0][..., 0]
