"""Linear algebra on matrices of shape (rows, columns, lanes), with closed-form derivatives.

Every factor is *canonical*: lower triangular, with no negative pivot, and with a zero column below
each zero pivot. That is the Cholesky factor of a definite matrix, and unique for a singular one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxgauss.kernels import lanes, library, routes, rules, scalar
from jaxgauss.kernels.layout import fenced
from jaxgauss.kernels.routes import Arithmetic, Route

_PROBES = 8
_METHODS = {Arithmetic.SCALAR: scalar, Arithmetic.LANES: lanes, Arithmetic.LIBRARY: library}


def transpose(a: Array) -> Array:
    return a.swapaxes(0, 1)


def identity(like: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(len(like), dtype=like.dtype)[..., None], like.shape)


def pivots(route: Route, lower: Array) -> Array:
    if route.arithmetic is Arithmetic.SCALAR:
        return lax.concatenate([lower[i : i + 1, i : i + 1] for i in range(len(lower))], 0)[:, 0]
    return lanes.diagonal(lower)


def _multiply(a: Array, b: Array, *, route: Route) -> Array:
    if route.arithmetic is Arithmetic.LIBRARY or not 0 < len(b) <= routes.UNROLLED_SUM:
        return library.product(a, b)
    if route.arithmetic is Arithmetic.SCALAR:
        return lanes.product(a, b)
    # Each operand is read many times, so XLA must not recompute it on the way in.
    return fenced(lanes.product(fenced(a), fenced(b)))


def _transpose_product(cotangent: Any, a: Any, b: Any, *, route: Route) -> list[Array | None]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        return [product(route, cotangent, transpose(b)), None]
    return [None, product(route, transpose(a), cotangent)]


# A primitive, because the transpose of the written-out sum would be a pile of padded reductions.
_product = Primitive("jaxgauss_product")
_product.def_abstract_eval(lambda a, b, route: a.update(shape=(a.shape[0], *b.shape[1:])))
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.defjvp(
    _product,
    lambda tangent, a, b, route: product(route, tangent, b),
    lambda tangent, a, b, route: product(route, a, tangent),
)
ad.primitive_transposes[_product] = _transpose_product


def product(route: Route, a: Array, b: Array) -> Array:
    return _product.bind(a, b, route=route)


def solve(route: Route, lower: Array, right: Array) -> Array:
    """lower⁻¹ right, for a triangle with no zero pivot."""
    forward = _METHODS[route.arithmetic].solve
    return lax.custom_linear_solve(
        partial(product, route, lower),
        right,
        lambda _, b: forward(lower, b),
        lambda _, b: _backward(forward, lower, b),
    )


def _backward(forward: Callable[[Array, Array], Array], lower: Array, right: Array) -> Array:
    return forward(transpose(lower)[::-1, ::-1], right[::-1])[::-1]


def solve_transposed(route: Route, lower: Array, right: Array) -> Array:
    """lower⁻ᵀ right."""
    return _backward(partial(solve, route), lower, right)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def inverse(route: Route, lower: Array) -> Array:
    return _METHODS[route.arithmetic].solve(lower, identity(lower))


@inverse.defjvp
def _inverse_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # From W L = I: dW = -W dL W.
    value = inverse(route, *primals)
    return value, -product(route, product(route, value, *tangents), value)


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
    sure = rules.row_sum(jnp.log(variances / square)) < math.log(limit) - 1

    def probed() -> Array:
        probes = np.random.default_rng(0).standard_normal((size, _PROBES)) / _PROBES**0.5
        probes = jnp.asarray(probes if size > _PROBES else np.eye(size), lower.dtype)[..., None]
        image = _METHODS[route.arithmetic].solve(lower, probes * lax.sqrt(variances)[:, None])
        return sure | rules.every_row(rules.row_sum(transpose(image) ** 2) < limit)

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
    return product(route, with_unit_pivots(lower), weights * whitened)


def covariance_tangent(route: Route, lower: Array, tangent: Array) -> Array:
    """dL, given the symmetric part of `tangent` as dΣ."""
    whitener = inverse(route, with_unit_pivots(lower))
    whitened = product(route, product(route, whitener, tangent), transpose(whitener))
    return factor_tangent(route, lower, 0.5 * (whitened + transpose(whitened)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def cholesky(route: Route, matrix: Array) -> Array:
    """The factor of a symmetric, definite matrix. For any other, the last pivot is NaN."""
    return _METHODS[route.arithmetic].cholesky(matrix)


@cholesky.defjvp
def _cholesky_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = cholesky(route, *primals)
    return lower, covariance_tangent(route, lower, *tangents)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def triangularise(route: Route, matrix: Array, floor: Array) -> Array:
    """The canonical factor of `matrix` `matrix`ᵀ, found by rotating columns and never squaring.

    With q = len(floor), `matrix` is [[N, B], [C, L]]: N is q × q and canonical, and L is canonical
    or has no rows. Column j of C is zero wherever that of N is, and below it the triangle of L
    allows. Row j counts as dependent on those above it if no more than `floor[j]` is left of it.
    """
    return _METHODS[route.arithmetic].triangularise(matrix, floor)


@triangularise.defjvp
def _triangularise_jvp(route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = triangularise(route, *primals)
    return lower, root_tangent(route, lower, primals[0], tangents[0])


def root_tangent(route: Route, lower: Array, rows: Array, moved: Array) -> Array:
    """dL for the factor of M Mᵀ, where M is `rows` and dM is `moved`."""
    # dΣ = dM Mᵀ + M dMᵀ. Whitening each factor first keeps the digits that forming dΣ would lose.
    whitener = inverse(route, with_unit_pivots(lower))
    moved, rows = (product(route, whitener, a) for a in (moved, rows))
    half = product(route, moved, transpose(rows))
    return factor_tangent(route, lower, half + transpose(half))


def dependence_floor(rows: Array) -> Array:
    """What rounding can leave of each row that depends on the others."""
    noise = rules.rounding(rows) * (1 + len(rows) ** 0.5)
    return noise * rules.row_peak(transpose(lax.stop_gradient(rows)))


def square_root(route: Route, rows: Array, floor: Array) -> Array:
    """The canonical factor of `rows` `rows`ᵀ, for any shape."""
    return triangularise(route, jnp.pad(rows, ((0, 0), (len(rows), 0), (0, 0))), floor)
