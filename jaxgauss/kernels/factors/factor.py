"""Canonical factors from covariances, precisions and triangles, and what follows from them.

An invalid matrix gives a factor that is NaN throughout.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, lanes, rules
from jaxgauss.kernels.algebra.layout import from_lanes, to_lanes
from jaxgauss.kernels.algebra.products import flipped, outer, product, triangle
from jaxgauss.kernels.algebra.scalar import Entries
from jaxgauss.kernels.engine.fused import Fused
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import semidefinite, triangles
from jaxgauss.kernels.routes import Route


def _of_covariance(route: Route, cov: Array) -> Array:
    return from_lanes(route, semidefinite.factor(route, to_lanes(route, cov)))


def _of_precision(route: Route, precision: Array) -> Array:
    # Factorising in reverse order gives Λ = U Uᵀ with U upper triangular, so U⁻ᵀ is the factor.
    precision = to_lanes(route, precision)[::-1, ::-1]
    inverse = blocks.inverse(route, blocks.cholesky(route, precision, check=True))
    # The largest variance comes from the smallest eigenvalue, which must be more than rounding.
    lost = rules.row_sum(inverse**2 * lanes.diagonal(precision)[None], axis=1)
    definite = rules.every_row(lost < 0.5 / rules.rounding(lost))
    return from_lanes(route, jnp.where(definite[None, None], blocks.mirrored(inverse), jnp.nan))


def _of_definite(route: Route, cov: Array) -> Array:
    return from_lanes(route, semidefinite.clear_factor(route, to_lanes(route, cov)))


def _clear_kernel(route: Route, lower: Array) -> list[Array]:
    lower = to_lanes(route, lower)
    clear = semidefinite.is_clear(route, lower, rules.row_sum(lower**2, axis=1))
    return [clear.astype(lower.dtype)[:, None, None]]


def bears_rounding(lower: Array) -> Array:
    """Whether rounding the matrix from which `lower` came hardly changes a log-density."""
    return run(_clear_kernel, [lower], [], [(1, 1)], size=lower.shape[-1])[0][..., 0, 0] != 0


def _of_triangle(route: Route, given: Array) -> Array:
    below = jnp.tri(given.shape[-1], dtype=bool)[None]
    valid = jnp.where(below, jnp.isfinite(given), given == 0).all((1, 2), keepdims=True)
    lower = jnp.where(below, given, 0) * triangles.signs(given)[:, None]
    stray = ((given.diagonal(0, 1, 2)[:, None] == 0) & (lower != 0)).any((1, 2), keepdims=True)

    def rotate(lower: Array) -> Array:
        rows = to_lanes(route, lower)
        canonical = blocks.square_root(route.for_repairs(), rows, blocks.dependence_floor(rows))
        return jnp.where(stray, from_lanes(route, canonical), lower)

    return jnp.where(valid, lax.cond(stray.any(), rotate, lambda a: a, lower), jnp.nan)


def _covariance(route: Route, lower: Array) -> Array:
    route = route.batch_first()
    return from_lanes(route, outer(route, to_lanes(route, lower)))


def _covariance_rule(route: Route, _: Any, lower: Any, moved: Any, **__: Any) -> list[Array]:
    route = route.batch_first()
    half = product(route, to_lanes(route, *moved), flipped(to_lanes(route, *lower)))
    half = from_lanes(route, half)
    return [half + half.mT]


def _precision(route: Route, lower: Array) -> Array:
    whitener = blocks.inverse(route, to_lanes(route, lower))
    # A singular factor gives NaN throughout.
    return from_lanes(route, outer(route, flipped(triangle(whitener))) + 0 * whitener[-1:, :1])


def _inverse(route: Route, lower: Array) -> Array:
    return from_lanes(route, blocks.inverse(route, to_lanes(route, lower)))


def _square_kernel(route: Route, matrix: Array, *, function: Any) -> list[Array]:
    return [function(route, matrix)]


def _square(function: Any, matrix: Array, run: Any = run, **options: Any) -> Array:
    shape = matrix.shape[-2:]
    options |= {"size": shape[0], "function": function}
    return run(_square_kernel, [matrix], [], [shape], **options)[0]


def _of_covariance_rule(route: Route, results: Any, _: Any, moved: Any, **__: Any) -> list[Array]:
    return _tangent_kernel(route, *results, *moved)


def _of_precision_rule(route: Route, results: Any, _: Any, moved: Any, **__: Any) -> list[Array]:
    # dΣ = -Σ dΛ Σ, so L⁻¹ dΣ L⁻ᵀ = -Lᵀ dΛ L.
    lower, tangent = to_lanes(route, *results), to_lanes(route, *moved)
    whitened = blocks.sandwich(route, flipped(triangle(lower)), -tangent)
    return [from_lanes(route, blocks.factor_tangent(route, lower, whitened))]


of_covariance = partial(_square, _of_covariance, tangent=_of_covariance_rule)
of_precision = partial(_square, _of_precision, tangent=_of_precision_rule)
of_definite = partial(_square, _of_definite)
"""`of_covariance` for a matrix that is clearly definite. Any other ends in NaN."""
of_triangle = partial(_square, _of_triangle)
covariance = partial(_square, _covariance, run=triangles.run, tangent=_covariance_rule, streams=0)
precision = partial(_square, _precision, run=triangles.run)
inverse = partial(_square, _inverse)


def variance(root: Array) -> Array:
    """The diagonal of root rootᵀ. XLA is slow to reduce a short last axis."""
    if root.shape[-1] > routes.SCALAR_POINT_SIZE:
        return (root**2).sum(-1)
    return rules.total(column**2 for column in rules.rows(root, root.ndim - 1))


def volume_entries(lower: Entries) -> Array:
    return 2 * rules.total(jnp.log(abs(row[i])) for i, row in enumerate(lower))


def _volume_kernel(route: Route, lower: Array) -> list[Array]:
    return [2 * jnp.log(abs(lower.diagonal(0, 1, 2))).sum(1)[:, None, None]]


def _volume_rule(route: Route, _: Any, lower: Any, moved: Any) -> list[Array]:
    live = jnp.eye(lower[0].shape[1], dtype=bool)[None] & (lower[0] != 0)
    return [(moved[0] * jnp.where(live, 2 / rules.nonzero(lower[0]), 0)).sum((1, 2), keepdims=True)]


def volume(lower: Array) -> Array:
    """ln det Σ, from its factor. A pivot of zero has a slope of zero."""
    fused = Fused(volume_entries, 4 * lower.shape[-1] ** 2)
    options = {"size": 1, "streams": 0, "fused": fused, "tangent": _volume_rule}
    return run(_volume_kernel, [lower], [], [(1, 1)], **options)[0][..., 0, 0]


def _tangent_kernel(route: Route, lower: Array, tangent: Array) -> list[Array]:
    moved = blocks.covariance_tangent(route, to_lanes(route, lower), to_lanes(route, tangent))
    return [from_lanes(route, moved)]


@jax.custom_jvp
def known(lower: Array, cov: Array) -> Array:
    """`lower`, a factor of `cov` found by other means, with the derivative that `cov` gives it."""
    return lower


@known.defjvp
def _known_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower, shape = known(*primals), primals[0].shape[-2:]
    return lower, run(_tangent_kernel, [lower, tangents[1]], [], [shape], size=shape[0])[0]
