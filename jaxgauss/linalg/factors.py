"""Factorisations of one matrix, with closed-form derivatives.

Every factor is *canonical*: lower triangular, with no negative pivot, and with a zero column below
each zero pivot. That is the Cholesky factor of a definite matrix, and unique for a singular one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.engine import thresholds
from jaxgauss.engine.operations import Machine, Operation, repair, target
from jaxgauss.linalg import library, loops, rules
from jaxgauss.linalg.products import Triangle, divide, inverse, product, solve

_PROBES = 8


def identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)


def on_diagonal(entries: Array) -> Array:
    return jnp.where(jnp.eye(len(entries), dtype=bool), entries[None], 0)


@jax.custom_jvp
def diagonal(a: Array) -> Array:
    return (
        lax.slice_in_dim(a.ravel(), 0, None, len(a) + 1) if a.ndim == 2 else a.diagonal(0, -2, -1)
    )


@diagonal.defjvp
def _diagonal_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of this is a formula, where that of the slice would be stored.
    (a,), (moved,) = primals, tangents
    eye = jnp.eye(a.shape[-1], dtype=bool)[(None,) * (a.ndim - 2)]
    return diagonal(a), jnp.where(eye, moved, 0).sum(-1)


def log_determinant(lower: Array) -> Array:
    """Of lower lowerᵀ."""
    return 2 * jnp.log(abs(diagonal(lower))).sum()


def symmetrised(matrix: Array) -> Array:
    """The symmetric part, with NaN where `matrix` is not symmetric to half its digits."""
    deviations = lax.sqrt(diagonal(matrix))
    return rules.symmetrised(matrix, matrix.T, deviations[:, None] * deviations[None])


def kept_digits(lower: Array, variances: Array, limit: float = rules.LOST_UNITS) -> Array:
    """Whether squaring cost `lower` less than `limit` units of rounding.

    `lower` is the factor of a matrix whose entries carry errors at the size of `variances`. The
    error of pivot j is eps times the squared length of row j of lower⁻¹ diag(sqrt(variances)),
    where rotations would leave the root of that. The pivots show one entry of each row; a few fixed
    probes estimate the rest, which matters when several mild dependences multiply.
    """
    lower, variances = lax.stop_gradient((lower, variances))
    size, square = len(lower), diagonal(lower) ** 2
    underflow = float(jnp.finfo(lower.dtype).tiny) / rules.rounding(lower)
    sound = (square > jnp.maximum(variances * (1 / limit), underflow)).all()
    if size <= 2:
        return sound
    # No eigenvalue of a correlation matrix is below its determinant over e.
    sure = (variances / square).prod() < limit / math.e

    def probed() -> Array:
        deviations = lax.sqrt(variances)
        if size <= _PROBES:
            rows = divide(lower, on_diagonal(deviations))
        else:
            probes = np.random.default_rng(0).standard_normal((size, _PROBES)) / _PROBES**0.5
            rows = solve(lower, jnp.asarray(probes, lower.dtype) * deviations[:, None])
        return ((rows**2).sum(1) < limit).all()

    return repair(sound & ~sure, probed, sound, light=True)


def with_unit_pivots(lower: Array) -> Array:
    """A canonical factor with 1 for each zero pivot, which solves as its pseudo-inverse would."""
    # A zero below the diagonal keeps its tangent, which second derivatives need.
    return jnp.where((lower == 0) & jnp.eye(len(lower), dtype=bool), 1, lower)


def factor_tangent(lower: Array, whitened: Array) -> Array:
    """dL, given `whitened` = U⁻¹ dΣ U⁻ᵀ, where U is L with unit pivots.

    Σ = U D Uᵀ, with D one at the pivots that are not zero. Put dL = U Φ D; then dΣ = dL Lᵀ + L dLᵀ
    asks for Φ D + D Φᵀ = `whitened`. Its lower triangle with the diagonal halved does that. In the
    row of a zero pivot the upper entries must take over, and then dL is right for any change that
    keeps the rank, though L itself has no derivative there.
    """
    live = (diagonal(lower) != 0).astype(lower.dtype)
    half = jnp.tri(len(lower), dtype=lower.dtype) - identity(lower) / 2
    weights = (half + (1 - half) * (1 - live[:, None])) * live[None]
    return product(Triangle(with_unit_pivots(lower)), weights * whitened)


def sandwich(outer: Triangle, inner: Array) -> Array:
    """The symmetric part of `outer` `inner` `outer`ᵀ."""
    whole = product(product(outer, inner), outer.T)
    return 0.5 * (whole + whole.T)


def covariance_tangent(lower: Array, tangent: Array) -> Array:
    """dL, given the symmetric part of `tangent` as dΣ."""
    return factor_tangent(lower, sandwich(Triangle(inverse(with_unit_pivots(lower))), tangent))


def root_tangent(lower: Array, parts: Sequence[Array], moved: Sequence[Array]) -> Array:
    """dL for the factor of the sum of M Mᵀ over `parts`, of which a diagonal one is a vector."""
    whitener = inverse(with_unit_pivots(lower))

    def white(part: Array) -> Array:
        return whitener * part[None] if part.ndim == 1 else product(Triangle(whitener), part)

    # dΣ = dM Mᵀ + M dMᵀ. Whitening each factor first keeps the digits that forming dΣ would lose.
    half = rules.total(product(white(a), white(b).T) for a, b in zip(moved, parts, strict=True))
    return factor_tangent(lower, half + half.T)


@dataclass(frozen=True)
class _Cholesky(Operation):
    def shape(self, *shapes: Any) -> tuple[int, ...]:
        return shapes[0]

    def steps(self, *shapes: Any) -> float:
        return shapes[0][0] ** 3 / 6 + shapes[0][0] ** 2

    def loops(self, machine: Machine, *matrices: Any) -> Any:
        return loops.cholesky(machine, *matrices)

    def library(self, *matrices: Any) -> Array:
        return library.cholesky(*matrices)

    def tangent(self, result: Array, operands: Any, tangents: Any) -> Array:
        return covariance_tangent(result, *tangents)


def cholesky(matrix: Array) -> Array:
    """The factor of a symmetric matrix. Its last pivot is NaN if that is not definite."""
    return _Cholesky()(matrix)


@dataclass(frozen=True)
class _Triangularise(Operation):
    def shape(self, *shapes: Any) -> tuple[int, ...]:
        return shapes[0][0], min(shapes[0])

    def steps(self, *shapes: Any) -> float:
        (size, width), (lead,), *_ = shapes
        return 2 * lead * (width - lead) * (size + 4)

    def loops(self, machine: Machine, *matrices: Any) -> Any:
        return loops.triangularise(machine, *matrices[:3])

    def library(self, *matrices: Any) -> Array:
        return library.triangularise(*matrices)

    def tangent(self, result: Array, operands: Any, tangents: Any) -> Array:
        return root_tangent(result, operands[:1], tangents[:1])


def _share(like: Array, share: Array | None = None) -> Array:
    return jnp.full(1, rules.rounding(like) if share is None else share, like.dtype)


def triangularise(matrix: Array, floor: Array, share: Array | None = None) -> Array:
    """The canonical factor of `matrix` `matrix`ᵀ, found by rotating columns and never squaring.

    With q = len(floor), `matrix` is [[N, B], [C, L]]: N is q × q and canonical, and L is canonical
    or has no rows. Column j of C is zero wherever that of N is, and below it the triangle of L
    allows. Row j counts as dependent on those above it if no more than `floor[j]` is left of it.
    An entry that cancels to a `share` of its terms, by default their rounding, becomes zero.
    Any rows after those of a square matrix are only rotated along, and then there is no derivative.
    """
    return _Triangularise()(matrix, *lax.stop_gradient((floor, _share(matrix, share))))


def rotates_well(size: int, width: int, lead: int) -> bool:
    """Whether `triangularise` is fast for a matrix of this shape, with `lead` rows to clear."""
    if target.value == "accelerator":
        # Unless it is written out, each rotation is several launches.
        return _Triangularise().is_written_out((size, width), (lead,))
    # LAPACK cannot skip the known zeros.
    return size - lead <= 4 * thresholds.LIBRARY_ORDER


def dependence_share(rows: Array) -> float:
    """What rounding can leave of a row that depends on the others, over its largest term."""
    return rules.rounding(rows) * (1 + len(rows) ** 0.5)


def dependence_floor(rows: Array) -> Array:
    return dependence_share(rows) * rules.peak(lax.stop_gradient(rows), 1)


def square_root(rows: Array, floor: Array, rank: Array | None = None) -> Array:
    """The canonical factor of `rows` `rows`ᵀ, for any shape.

    The `rank` of a square matrix, which has zeros after that many columns, lets LAPACK be used.
    """
    known = () if rank is None else (rank,)
    return _Triangularise()(
        jnp.pad(rows, ((0, 0), (len(rows), 0))), lax.stop_gradient(floor), _share(rows), *known
    )
