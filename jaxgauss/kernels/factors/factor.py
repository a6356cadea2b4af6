"""Canonical factors from covariances, precisions and triangles, and what follows from them.

An invalid matrix gives a factor that is NaN throughout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine.fusion import short_sum
from jaxgauss.engine.operations import repair
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.factors import semidefinite, triangles
from jaxgauss.linalg import Triangle, diagonal, outer, rules


def _of_precision(precision: Array) -> Array:
    # Factorising in reverse order gives Λ = U Uᵀ with U upper triangular, so U⁻ᵀ is the factor.
    precision = precision[::-1, ::-1]
    inverse = linalg.inverse(linalg.cholesky(linalg.symmetrised(precision)))
    # The largest variance comes from the smallest eigenvalue, which must be more than rounding.
    lost = (inverse**2 * diagonal(precision)[None]).sum(1)
    definite = (lost < 0.5 / rules.rounding(lost)).all()
    return jnp.where(definite, linalg.mirrored(inverse), jnp.nan)


def _clear_kernel(lower: Array) -> list[Array]:
    return [semidefinite.is_clear(lower, (lower**2).sum(1)).astype(lower.dtype)]


def bears_rounding(lower: Array) -> Array:
    """Whether rounding the matrix from which `lower` came hardly changes a log-density."""
    return run(_clear_kernel, [lower], [], [(1, 1)])[0][..., 0, 0] != 0


def _of_triangle(given: Array) -> Array:
    below = jnp.tri(len(given), dtype=bool)
    valid = jnp.where(below, jnp.isfinite(given), given == 0).all()
    lower = jnp.where(below, given, 0) * triangles.signs(given)[None]
    zero = diagonal(given) == 0

    def rotated() -> Array:
        stray = (zero[None] & (lower != 0)).any()
        return repair(
            stray, lambda: linalg.square_root(lower, linalg.dependence_floor(lower)), lower
        )

    return jnp.where(valid, repair(zero.any(), rotated, lower), jnp.nan)


def _covariance(stored: Array) -> Array:
    return outer(Triangle(triangles.lower_part(stored)))


def _precision(stored: Array) -> Array:
    whitener = linalg.inverse(triangles.lower_part(stored))
    # A singular factor gives NaN throughout.
    return outer(Triangle(whitener).T) + 0 * whitener[-1:, :1]


def _square_kernel(matrix: Array, *, function: Callable[[Array], Array]) -> list[Array]:
    return [function(matrix)]


def _square(function: Callable[[Array], Array], matrix: Array, tangent: Any = None) -> Array:
    return run(
        _square_kernel, [matrix], [], [matrix.shape[-2:]], tangent=tangent, function=function
    )[0]


def _of_covariance_rule(results: Any, _: Any, moved: Any, **__: Any) -> list[Array]:
    return _tangent_kernel(*results, *moved)


def _of_precision_rule(results: Any, _: Any, moved: Any, **__: Any) -> list[Array]:
    # dΣ = -Σ dΛ Σ, so L⁻¹ dΣ L⁻ᵀ = -Lᵀ dΛ L.
    (lower,), (tangent,) = results, moved
    return [linalg.factor_tangent(lower, linalg.sandwich(Triangle(lower).T, -tangent))]


of_covariance = partial(_square, semidefinite.factor, tangent=_of_covariance_rule)
of_precision = partial(_square, _of_precision, tangent=_of_precision_rule)
of_definite = partial(_square, semidefinite.clear_factor)
"""`of_covariance` for a matrix that is clearly definite. Any other gives NaN."""
of_triangle = partial(_square, _of_triangle)
covariance = partial(_square, _covariance)
precision = partial(_square, _precision)
inverse = partial(_square, linalg.inverse)
cholesky = partial(_square, linalg.cholesky)


def variance(root: Array) -> Array:
    """The diagonal of root rootᵀ."""
    return short_sum(root**2, -1)


def _log_determinant_kernel(lower: Array) -> list[Array]:
    return [linalg.log_determinant(lower)]


def _log_determinant_rule(_: Any, operands: Any, moved: Any) -> list[Array]:
    pivots = diagonal(*operands)
    return [(diagonal(*moved) * jnp.where(pivots != 0, 2 / rules.nonzero(pivots), 0)).sum()]


def log_determinant(lower: Array) -> Array:
    """ln det Σ, from its factor. A pivot of zero has a slope of zero."""
    (value,) = run(_log_determinant_kernel, [lower], [], [(1, 1)], tangent=_log_determinant_rule)
    return value[..., 0, 0]


def _tangent_kernel(lower: Array, tangent: Array) -> list[Array]:
    return [linalg.covariance_tangent(lower, tangent)]


def tangent(lower: Array, moved: Array) -> Array:
    """The change of a factor, given the symmetric part of `moved` as that of its covariance."""
    return run(_tangent_kernel, [lower, moved], [], [lower.shape[-2:]])[0]


@jax.custom_jvp
def known(lower: Array, cov: Array) -> Array:
    """`lower`, a factor of `cov` found by other means, with the derivative that `cov` gives it."""
    return lower


@known.defjvp
def _known_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = known(*primals)
    return lower, tangent(lower, tangents[1])
