"""Checking a Gaussian's parameters and turning them into a mean and a covariance structure."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import narrowing
from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic, LowRank, check_dense
from jaxgauss.covariances.diagonal import standard_deviation
from jaxgauss.distributions.batch import align, deepen
from jaxgauss.engine import buffers, shards
from jaxgauss.kernels.factors import factor
from jaxgauss.linalg import rules

_NOT_FINITE = "holds NaN or infinity"


def _full(matrix: Array, make: Callable[[Array], Array]) -> tuple[Array, Array]:
    lower = shards.on_each(make, [matrix], [matrix.ndim - 2])
    return lower, jnp.isnan(lower[..., 0, 0].sum())


_broadcast = buffers.jit(jnp.broadcast_to, static_argnums=1)
_factorised = buffers.jit(_full, static_argnames="make")


def _diagonal(variance: Array, size: int) -> tuple[Covariance, Array]:
    scale = standard_deviation(jnp.broadcast_to(variance, (*variance.shape[:-1], size)))
    return Diagonal(scale), jnp.isnan(scale[..., 0])


def _isotropic(variance: Array, size: int) -> tuple[Covariance, Array]:
    scale = standard_deviation(variance[..., None])[..., 0]
    return Isotropic(scale, size), jnp.isnan(scale)


_MATRICES = {
    "cov": factor.of_covariance,
    "precision": factor.of_precision,
    "lower": factor.of_triangle,
}


@partial(buffers.jit, static_argnums=(0, 1))
def _structured(make: Any, shape: tuple[int, ...], parameter: Any) -> tuple[Any, ...]:
    covariance, invalid = make(parameter, shape[-1])
    return deepen(covariance, len(shape) - 1 - invalid.ndim), invalid, invalid.any()


def _build(make: Any, shape: tuple[int, ...], mean: Array, parameter: Any) -> tuple[Any, ...]:
    return _over_batch(mean, shape), *_structured(make, shape, parameter)


def _matrix_faults(name: str, matrix: Array, invalid: Array) -> dict[str, Any]:
    finite = np.isfinite(checks.fetched(matrix)).all((-2, -1))
    if name == "lower":
        hint = "is not lower triangular (transpose an upper factor; pass a covariance to from_cov)"
        return {_NOT_FINITE: ~finite, hint: invalid}
    matrix = jnp.asarray(matrix)
    deviation = jnp.sqrt(abs(matrix.diagonal(0, -2, -1)))
    scale = deviation[..., None] * deviation[..., None, :]
    skew = jnp.isnan(rules.symmetrised(matrix, matrix.mT, scale)).any((-2, -1))
    kind = "definite" if name == "precision" else "semi-definite"
    return {_NOT_FINITE: ~finite, "is not symmetric": skew, f"is not positive {kind}": invalid}


_bears_rounding = jax.jit(factor.bears_rounding)


def _before_rounding(name: str, given: np.ndarray, rounded: np.ndarray) -> tuple[Array, Any]:
    """`_factorised`, redone in float64 for the matrices that rounding would spoil.

    A factor needs only half the digits of its matrix, so the working type can still hold that.
    """
    lower, failed = _factorised(rounded, make=_MATRICES[name])
    spoilt = ~np.asarray(_bears_rounding(lower))
    if not spoilt.any() or not (spoilt := spoilt & (given != rounded).any((-2, -1))).any():
        return lower, failed
    make = factor.of_definite if name == "cov" else factor.of_precision
    with jax.enable_x64(), np.errstate(over="ignore"):
        better = np.asarray(_factorised(given.astype(float), make=make)[0], rounded.dtype)
    spoilt &= np.isfinite(better).all((-2, -1))
    lower = np.where(spoilt[..., None, None], better, lower)
    return jnp.asarray(lower), np.isnan(lower[..., 0, 0]).any()


def from_matrix(name: str, mean: Any, matrix: Any) -> tuple[Array, Covariance]:
    """`name` is "cov", "precision" or "lower"."""
    # Before any conversion, which would copy a matrix that is too large.
    check_dense(min(getattr(matrix, "shape", ())[-2:], default=0))
    given, (mean, matrix) = matrix, checks.as_floats(mean=mean, **{name: matrix})
    size = checks.square_size(name, matrix)
    if mean.ndim:
        checks.as_vector("mean", mean, size, f", and {name} has shape {matrix.shape}")
    batch = checks.batch_shape("", mean=mean.shape[:-1], **{name: matrix.shape[:-2]})
    given = matrix if name == "lower" else checks.as_array(name, given)
    if isinstance(given, np.ndarray) and narrowing.is_wider(given, matrix.dtype):
        with jax.ensure_compile_time_eval():
            lower, failed = _before_rounding(name, given, np.asarray(matrix))
    else:
        lower, failed = _factorised(matrix, make=_MATRICES[name])
    if not checks.is_traced(mean, lower) and failed:
        checks.refuse(name, _matrix_faults(name, matrix, jnp.isnan(lower[..., 0, 0])))
    return _over_batch(mean, (*batch, size)), Full(deepen(lower, len(batch) + 2 - lower.ndim))


def _over_batch(mean: Any, shape: tuple[int, ...]) -> Array:
    """A mean that needs no change is not copied."""
    ready = isinstance(mean, Array) and mean.shape == shape and not checks.is_traced(mean)
    return mean if ready else _broadcast(mean, shape)


def from_variance(mean: Any, variance: Any, *, isotropic: bool) -> tuple[Array, Covariance]:
    mean, variance = checks.as_floats(mean=mean, variance=variance)
    own = variance.shape if isotropic else variance.shape[:-1]
    size = (*mean.shape[-1:], *variance.shape[len(own) :], 1)[0]
    if size == 0:
        raise ValueError(
            f"a Gaussian needs at least one coordinate, but mean has shape {mean.shape}"
        )
    if variance.shape[len(own) :] not in [(), (1,)]:
        checks.as_vector("variance", variance, size, f", and mean has shape {mean.shape}")
    advice = "; for a variance per coordinate use Gaussian.diagonal" if isotropic else ""
    batch = checks.batch_shape(advice, mean=mean.shape[:-1], variance=own)
    make = _isotropic if isotropic else _diagonal
    mean, covariance, invalid, failed = _build(make, (*batch, size), mean, variance)
    if not checks.is_traced(mean, covariance) and failed:
        finite = np.isfinite(checks.fetched(variance)).reshape(*own, -1).all(-1)
        checks.refuse("variance", {_NOT_FINITE: ~finite, "is negative": invalid})
    return mean, covariance


def _low_rank(parameters: tuple[Array, Array], size: int) -> tuple[Covariance, Array]:
    variance, loadings = parameters
    diagonal, invalid = _diagonal(variance, size)
    diagonal, loadings = align((diagonal, invalid.ndim), (loadings, loadings.ndim - 2))
    # A sum is one pass, where `all` would store a flag for each entry.
    finite = ((0 * loadings).sum((-2, -1)) == 0)[..., None]
    scale = jnp.where(finite, diagonal.scale, jnp.nan)
    return LowRank(scale, loadings), jnp.isnan(scale[..., 0])


def from_loadings(mean: Any, variance: Any, loadings: Any) -> tuple[Array, Covariance]:
    mean, variance, loadings = checks.as_floats(mean=mean, variance=variance, loadings=loadings)
    if loadings.ndim < 2 or 0 in loadings.shape[-2:]:
        raise ValueError(
            f"loadings must have shape (..., p, r) with p and r at least 1, but has shape"
            f" {loadings.shape}; without factors use Gaussian.diagonal"
        )
    size, advice = loadings.shape[-2], f", and loadings has shape {loadings.shape}"
    for name, vector in {"mean": mean, "variance": variance}.items():
        if vector.ndim:
            checks.as_vector(name, vector, size, advice)
    batch = checks.batch_shape(
        mean=mean.shape[:-1], variance=variance.shape[:-1], loadings=loadings.shape[:-2]
    )
    mean, covariance, _, failed = _build(_low_rank, (*batch, size), mean, (variance, loadings))
    if not checks.is_traced(mean, covariance) and failed:
        checks.refuse(
            "loadings", {_NOT_FINITE: ~np.isfinite(checks.fetched(loadings)).all((-2, -1))}
        )
        from_variance(np.zeros(size), variance, isotropic=False)
    return mean, covariance
