"""Linear algebra on matrices of shape (rows, columns, lanes), with closed-form derivatives.

Every factor is *canonical*: lower triangular, with no negative pivot, and with a zero column below
each zero pivot. That is the Cholesky factor of a definite matrix, and unique for a singular one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import lanes, library, rules, scalar
from jaxgauss.kernels.algebra.layout import fenced, from_lanes
from jaxgauss.kernels.algebra.products import Marked, flipped, product, triangle
from jaxgauss.kernels.routes import Arithmetic, Route

_PROBES = 8
_METHODS = {Arithmetic.SCALAR: scalar, Arithmetic.LANES: lanes, Arithmetic.LIBRARY: library}


def transpose(a: Array) -> Array:
    return a.swapaxes(0, 1)


def mirrored(a: Array) -> Array:
    """The transpose with its coordinates reversed, which keeps a triangle lower."""
    return transpose(a)[::-1, ::-1]


def identity(like: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(len(like), dtype=like.dtype)[..., None], like.shape)


def on_diagonal(entries: Array) -> Array:
    """The matrix with `entries` (p, lanes) on its diagonal."""
    return jnp.where(jnp.eye(len(entries), dtype=bool)[..., None], entries[None], 0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def pivots(route: Route, lower: Array) -> Array:
    if route.arithmetic is Arithmetic.SCALAR:
        return lax.concatenate([lower[i : i + 1, i : i + 1] for i in range(len(lower))], 0)[:, 0]
    return lanes.diagonal(lower)


@pivots.defjvp
def _pivots_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of a strided slice is a pad that XLA does not vectorise.
    eye = jnp.eye(len(*tangents), dtype=bool)[..., None]
    return pivots(route, *primals), jnp.where(eye, tangents[0], 0).sum(1)


def squares(route: Route, a: Array) -> Array:
    """The sum of the squares in each lane."""
    if route.arithmetic is Arithmetic.LIBRARY:
        # XLA sums over one axis of a stored array several times faster.
        return (fenced(from_lanes(route, a)).reshape(a.shape[2], -1) ** 2).sum(1)
    # Written out whole, the sum is too long to vectorise.
    columns = rules.row_sum(a * a)
    return rules.row_sum(fenced(columns) if route.arithmetic is Arithmetic.LANES else columns)


def _substitution(route: Route, *, triangular: bool) -> Callable[[Array, Array], Array]:
    if route.rare and route.arithmetic is Arithmetic.LANES:
        return lanes.solve_unblocked
    return _METHODS[route.arithmetic].divide if triangular else _METHODS[route.arithmetic].solve


def solve(route: Route, lower: Array, right: Array) -> Array:
    """lower⁻¹ right, for a triangle with no zero pivot."""
    forward = _substitution(route, triangular=False)
    return lax.custom_linear_solve(
        partial(product, route, lower),
        right,
        lambda _, b: forward(lower, b),
        lambda _, b: _backward(forward, lower, b),
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def divide(route: Route, lower: Array, right: Array) -> Array:
    """The same if `right` is lower triangular too, at a third of the cost."""
    return _substitution(route, triangular=True)(lower, right)


@divide.defjvp
def _divide_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # From L X = B: dX = L⁻¹ (dB - dL X).
    value, whitener = divide(route, *primals), triangle(inverse(route, primals[0]))
    moved = tangents[1] - product(route, tangents[0], triangle(value))
    return value, product(route, whitener, moved)


def _backward(forward: Callable[[Array, Array], Array], lower: Array, right: Array) -> Array:
    return forward(mirrored(lower), right[::-1])[::-1]


def solve_transposed(route: Route, lower: Array, right: Array) -> Array:
    """lower⁻ᵀ right."""
    return _backward(partial(solve, route), lower, right)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def inverse(route: Route, lower: Array) -> Array:
    return _substitution(route, triangular=True)(lower, identity(lower))


@inverse.defjvp
def _inverse_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # From W L = I: dW = -W dL W.
    value = inverse(route, *primals)
    return value, -product(route, product(route, triangle(value), tangents[0]), triangle(value))


def kept_digits(
    route: Route, lower: Array, variances: Array, limit: float = routes.LOST_UNITS
) -> Array:
    """For each lane, whether squaring cost `lower` less than `limit` units of rounding.

    `lower` is the factor of a matrix whose entries carry errors at the size of `variances`. The
    error of pivot j is eps times the squared length of row j of lower⁻¹ diag(sqrt(variances)),
    where rotations would leave the root of that. The pivots show one entry of each row; a few fixed
    probes estimate the rest, which matters when several mild dependences multiply.
    """
    size, square = len(lower), pivots(route, lower) ** 2
    underflow = float(jnp.finfo(lower.dtype).tiny) / rules.rounding(lower)
    sound = square > jnp.maximum(variances / limit, underflow)
    sound = rules.every_row(sound)
    if size <= 2:
        return sound
    # No eigenvalue of a correlation matrix is below its determinant over e.
    sure = rules.row_product(variances / square) < limit / math.e

    def probed() -> Array:
        probes = np.random.default_rng(0).standard_normal((size, _PROBES)) / _PROBES**0.5
        probes = jnp.asarray(probes if size > _PROBES else np.eye(size), lower.dtype)[..., None]
        image = _METHODS[route.arithmetic].solve(lower, probes * lax.sqrt(variances)[:, None])
        return sure | rules.every_row(rules.row_sum(image**2, axis=1) < limit)

    if route.arithmetic is not Arithmetic.LANES:
        return sound & probed()
    return sound & lax.cond((sure | ~sound).all(), lambda: sure, probed)


def with_unit_pivots(lower: Array) -> Array:
    """A canonical factor with 1 for each zero pivot, which solves as its pseudo-inverse would."""
    # A zero below the diagonal keeps its tangent, which second derivatives need.
    return jnp.where((lower == 0) & (identity(lower) == 1), 1, lower)


def factor_tangent(route: Route, lower: Array, whitened: Array) -> Array:
    """dL, given `whitened` = U⁻¹ dΣ U⁻ᵀ, where U is L with unit pivots.

    Σ = U D Uᵀ, with D one at the pivots that are not zero. Put dL = U Φ D; then dΣ = dL Lᵀ + L dLᵀ
    asks for Φ D + D Φᵀ = `whitened`. Its lower triangle with the diagonal halved does that. In the
    row of a zero pivot the upper entries must take over, and then dL is right for any change that
    keeps the rank, though L itself has no derivative there.
    """
    live = (pivots(route, lower) != 0).astype(lower.dtype)
    size = len(lower)
    half = jnp.asarray(np.tri(size) - np.eye(size) / 2, lower.dtype)[..., None]
    weights = (half + (1 - half) * (1 - live[:, None])) * live[None]
    return product(route, triangle(with_unit_pivots(lower)), weights * whitened)


def sandwich(route: Route, outer: Marked, inner: Array) -> Array:
    """The symmetric part of `outer` `inner` `outer`ᵀ."""
    whole = product(route, product(route, outer, inner), flipped(outer))
    return 0.5 * (whole + transpose(whole))


def covariance_tangent(route: Route, lower: Array, tangent: Array) -> Array:
    """dL, given the symmetric part of `tangent` as dΣ."""
    whitener = inverse(route, with_unit_pivots(lower))
    return factor_tangent(route, lower, sandwich(route, triangle(whitener), tangent))


def cholesky(route: Route, matrix: Array, *, check: bool = False) -> Array:
    """The factor of a symmetric, definite matrix.

    The last pivot is NaN if it is not definite, or with `check`, if it is not symmetric.
    """
    return _cholesky(route, check, matrix)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _cholesky(route: Route, check: bool, matrix: Array) -> Array:
    return _METHODS[route.arithmetic].cholesky(matrix, check)


@_cholesky.defjvp
def _cholesky_jvp(route: Route, check: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = _cholesky(route, check, *primals)
    return lower, covariance_tangent(route, lower, *tangents)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def triangularise(route: Route, matrix: Array, floor: Array) -> Array:
    """The canonical factor of `matrix` `matrix`ᵀ, found by rotating columns and never squaring.

    With q = len(floor), `matrix` is [[N, B], [C, L]]: N is q × q and canonical, and L is canonical
    or has no rows. Column j of C is zero wherever that of N is, and below it the triangle of L
    allows. Row j counts as dependent on those above it if no more than `floor[j]` is left of it.
    """
    if route.rare and route.arithmetic is Arithmetic.LANES:
        return lanes.triangularise(matrix, floor, stages=1)
    return _METHODS[route.arithmetic].triangularise(matrix, floor)


@triangularise.defjvp
def _triangularise_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = triangularise(route, *primals)
    return lower, root_tangent(route, lower, primals[:1], tangents[:1])


def root_tangent(
    route: Route, lower: Array, parts: Sequence[Array], moved: Sequence[Array]
) -> Array:
    """dL for the factor of the sum of M Mᵀ over `parts`, of which a diagonal one is (p, lanes)."""
    whitener = inverse(route, with_unit_pivots(lower))

    def white(part: Array) -> Array:
        return whitener * part[None] if part.ndim == 2 else product(route, triangle(whitener), part)

    # dΣ = dM Mᵀ + M dMᵀ. Whitening each factor first keeps the digits that forming dΣ would lose.
    pairs = zip(moved, parts, strict=True)
    half = rules.total(product(route, white(a), flipped(white(b))) for a, b in pairs)
    return factor_tangent(route, lower, half + transpose(half))


def dependence_share(rows: Array) -> float:
    """What rounding can leave of a row that depends on the others, over its largest term."""
    return rules.rounding(rows) * (1 + len(rows) ** 0.5)


def dependence_floor(rows: Array) -> Array:
    return dependence_share(rows) * rules.row_peak(lax.stop_gradient(rows), axis=1)


def square_root(route: Route, rows: Array, floor: Array) -> Array:
    """The canonical factor of `rows` `rows`ᵀ, for any shape."""
    return triangularise(route, jnp.pad(rows, ((0, 0), (len(rows), 0), (0, 0))), floor)
