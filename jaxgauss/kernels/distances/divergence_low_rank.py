"""The Kullback-Leibler divergence between covariances diag(s²) + W Wᵀ, in O(p r²).

Woodbury's formula subtracts terms of size p to leave one of size ε² between Gaussians that differ
by ε. Here every term is of size ε². Write f(M) = |M|² - order - 2 ln |det M|.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.operations import repair, take
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.distances.divergence import excess, infinite, off_support
from jaxgauss.kernels.factors import dependence
from jaxgauss.linalg import diagonal, rules
from jaxgauss.linalg.library import reflected


def _squares(a: Array) -> Array:
    return (a**2).sum()


def _basis(scaled: Array) -> Array:
    """Orthonormal columns that span [V; I], which has full rank whatever V is."""
    return jnp.linalg.qr(jnp.concatenate([scaled, linalg.identity(scaled.T)]))[0]


def _f(lower: Array) -> Array:
    return excess(diagonal(lower), jnp.ones_like(lower[0])).sum() + _squares(jnp.tril(lower, -1))


def _leverage(scale: Array, loadings: Array) -> Array:
    """Near 1 where a coordinate's own noise is a small part of what the others leave unknown."""
    scale, loadings = lax.stop_gradient((scale, loadings))
    least = rules.rounding(scale) * abs(loadings).max(1, keepdims=True)
    return (_basis(loadings / rules.nonzero(jnp.maximum(scale, least)))[: len(scale)] ** 2).sum(1)


def _given(scale: Array, loadings: Array, chosen: Array) -> tuple[Array, Array, Array, Array]:
    """The factor of the `chosen` coordinates, and whether it is singular; how the others follow
    their white noise; and the loadings that are left."""
    count, own, rows = len(chosen), take(scale, chosen)[:, 0], take(loadings, chosen)
    noise = jnp.pad(linalg.on_diagonal(own), ((0, rows.shape[1]), (0, 0)))
    joint = reflected(jnp.concatenate([jnp.concatenate([rows, linalg.identity(rows.T)]), noise], 1))
    lower, moved = joint[:count, :count], loadings @ joint[count:]
    floor = jnp.where(own == 0, 4 * rules.rounding(rows) * abs(rows).max(1), 0)
    singular = (diagonal(lower) <= floor).any()
    lower = jnp.where(singular, linalg.identity(lower), lower)
    return lower, singular, moved[:, :count], moved[:, count:]


def _noisy(a: Array, b: Array, loadings_a: Array, loadings_b: Array, gaps: Array) -> list[Array]:
    """Twice the divergence at equal means, and the squared distance of each column of `gaps`.

    In units of b's noise, with R = a / b and loadings Va and Vb, take for any invertible A
    T = [[R, Vb A - Va], [0, A]]. It maps the span of [Va / R; I] into that of [Vb; I], and on the
    complements of those spans it is b's whitening of a's square root, M. So in bases Qa and Qb of
    the spans, f(M) = f(T) - f(Qbᵀ T Qa) - |Qbᵀ T (I - Qa Qaᵀ)|². A is held constant, at a value
    that makes T nearly orthogonal for nearly equal covariances, however their loadings are turned.
    """
    size, scaled_a, scaled_b = len(a), loadings_a / b, loadings_b / b
    basis_a, basis_b = _basis(loadings_a / a), _basis(scaled_b)
    top, bottom = basis_b[:size], basis_b[size:]
    overlap = lax.stop_gradient(scaled_b.T @ scaled_a)
    left, _, right = jnp.linalg.svd(jnp.where(jnp.isfinite(overlap), overlap, 0))
    link = lax.stop_gradient(bottom @ (top.T @ scaled_a + bottom.T @ (left @ right)))
    misfit = scaled_b @ link - scaled_a
    image = jnp.concatenate([top * (a / b), misfit.T @ top + link.T @ bottom])
    inside = basis_a.T @ image
    whole = excess(a, b).sum() + _squares(misfit) + _f(reflected(link))
    latent = _f(reflected(inside)) + _squares(image - basis_a @ inside)
    common = top.T @ (gaps / b)
    distances = ((gaps / b - top @ common) ** 2).sum(0) + ((bottom @ common) ** 2).sum(0)
    # Rounding can take a zero below zero. Its derivatives stay.
    value = whole - latent
    return [value - lax.stop_gradient(jnp.minimum(value, 0)), distances]


def _fixed(
    exact: Array, wide_a: Array, wide_b: Array, gap: Array, size: Array
) -> tuple[Array, Array]:
    """The `exact` coordinates that others like them fix under b, and whether a disagrees."""
    rows = jnp.where(exact, wide_b, 0)
    found = dependence.basis(rows, linalg.dependence_floor(rows))
    # The chosen rows of the root are a triangle, with ones put in for the steps not taken.
    pick = (found.when[None] == jnp.arange(rows.shape[1], dtype=jnp.int32)[:, None]).astype(
        rows.dtype
    )
    lower = pick @ found.root + linalg.on_diagonal(1 - pick.sum(1))
    weights, fixed = linalg.solve_transposed(lower, found.root.T).T, exact & ~found.chosen[:, None]

    def departure(values: Array) -> Array:
        return values - weights @ (pick @ values)

    peak_a, peak_b = (abs(wide).max(1, keepdims=True) for wide in (wide_a, wide_b))
    turned = off_support(abs(departure(wide_a)).max(1, keepdims=True), 0 * peak_a, peak_a)
    reach = abs(pick @ (gap / rules.nonzero(peak_b))).max(0, keepdims=True)
    size = size + abs(weights) @ (pick @ size)
    return fixed, (fixed & (turned | off_support(departure(gap), size, peak_b * reach))).any(0)


def _kernel(
    a: Array, b: Array, wide_a: Array, wide_b: Array, mean_a: Array, mean_b: Array
) -> list[Array]:
    count, gap, exact = 2 * wide_a.shape[1], (mean_a - mean_b).T, (a == 0) & (b == 0)
    spoilt = 0 * (a + b).sum() + 0 * gap.sum(0)
    # A coordinate that others fix under both, or a constant, counts only if they fix it unalike.
    operands = lax.stop_gradient((wide_a, wide_b, gap, (abs(mean_a) + abs(mean_b)).T))
    none = jnp.zeros_like(exact), jnp.zeros(spoilt.shape, bool)
    fixed, apart = repair(exact.any(), partial(_fixed, exact, *operands), none)
    a, b = (jnp.where(fixed, 1, scale) for scale in (a, b))
    wide_a, wide_b, gap = (jnp.where(fixed, 0, part) for part in (wide_a, wide_b, gap))

    # Leverages add up to at most r. So once the 2r largest have been dealt with densely, by the
    # chain rule, no coordinate is left whose noise is too small to divide by.
    chosen = lax.top_k(_leverage(a, wide_a) + _leverage(b, wide_b), count)[1]
    lower_a, singular_a, gain_a, wide_a = _given(a, wide_a, chosen)
    lower_b, singular_b, gain_b, wide_b = _given(b, wide_b, chosen)
    solved = linalg.solve(lower_b, jnp.concatenate([lower_a - lower_b, take(gap, chosen)], 1))
    first = excess(diagonal(lower_a), diagonal(lower_b)).sum() + _squares(
        jnp.tril(solved[:, :count], -1)
    )
    gaps = jnp.concatenate([gain_a - gain_b, gap], 1) - gain_b @ solved

    rest = (jnp.arange(len(a), dtype=chosen.dtype)[:, None] != chosen[None]).all(1, keepdims=True)
    second, distances = _noisy(
        *(jnp.where(rest, rules.nonzero(s), 1) for s in (a, b)),
        *(jnp.where(rest, columns, 0) for columns in (wide_a, wide_b, gaps)),
    )
    shared = first + second + distances[:count].sum()
    value = 0.5 * (shared + (solved[:, count:] ** 2).sum(0) + distances[count:])
    # What still makes one of them singular involves a coordinate that has noise under the other.
    singular = singular_a | singular_b | (rest & ((a == 0) | (b == 0))).any()
    return [(infinite(value, apart | singular) + spoilt)[:, None]]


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
    return run(_kernel, matrices, [mean_a, mean_b], [(1,)], generated=False)[0][..., 0]
