"""Noticing when rounding float64 input to float32 would change a log-density.

A rounding error e moves the log-density of a point by about |S⁻¹ e| times the point's distance from
the mean, where S is the root of the covariance. A cheap estimate clears ordinary Gaussians, and the
actual errors are whitened only for the rest. A direct call then raises. Under a transformation the
members at fault become NaN.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import narrowing
from jaxgauss.checks.faults import USE_FLOAT64
from jaxgauss.covariances import Covariance, Full, Isotropic, LowRank
from jaxgauss.covariances.diagonal import Diagonal

LIMIT = 0.025
"""Of a whitened error. It moves a log-density by 0.05 at two standard deviations from the mean."""
_OUTLIER = 1e-3
"""A far point's whitened error may be this share of its distance."""
_HARMLESS = 2e-5
"""Of a marginal standard deviation. So small an error can pass `LIMIT` only in directions whose
variance a covariance matrix in float32 does not resolve, as under a smooth kernel."""
_ON_HOST = 2**14
"""Up to this many numbers, NumPy is faster than calling a compiled program."""


def unit(values: Any) -> Any:
    """The most that rounding changes each of `values`."""
    return abs(values) * (float(np.finfo(values.dtype).eps) / 2)


def _root(structure: Covariance) -> tuple[Any, Any]:
    """A root's diagonal (..., p or 1), and the columns (..., p, m) that coordinates share."""
    if isinstance(structure, Full):
        return structure.lower.diagonal(0, -2, -1), structure.lower
    if isinstance(structure, LowRank):
        return structure.scale, structure.loadings
    assert isinstance(structure, Diagonal | Isotropic)
    return structure.scale[..., None] if isinstance(structure, Isotropic) else structure.scale, None


def _inverse(deviations: Any) -> Any:
    """1 / spreads, but 0 for a coordinate that is fixed, since it has no density to change."""
    return 1 / deviations.__array_namespace__().where(deviations > 0, deviations, np.inf)


def _estimate(structure: Covariance, size: Any) -> Any:
    """Whether rounding points of about `size` (..., p) may matter for any member of the batch."""
    own, columns = _root(structure)
    if isinstance(structure, LowRank):
        own = own.__array_namespace__().where(own == 0, abs(columns).max(-1), own)
    inverse, relative = _inverse(own), float(np.finfo(size.dtype).eps) ** 2
    squares = (unit(size) * inverse) ** 2
    if columns is not None:
        ratios = (columns * inverse[..., None]) ** 2
        if isinstance(structure, Full):
            # One step of forward substitution: each error also reaches the later coordinates.
            squares = (squares + relative) * ratios.sum(-2)
        else:
            squares = squares + relative * ratios.sum(-1)
    return (squares.sum(-1) > (LIMIT / 4) ** 2).any()


_compiled_estimate = jax.jit(_estimate)


def is_suspect(structure: Covariance, size: Any) -> bool:
    """Whether rounding points of about `size` (..., p) needs a closer look. O(p²) a covariance."""
    leaves, tree = jax.tree.flatten((structure, size))
    if sum(leaf.size for leaf in leaves) <= _ON_HOST:
        with np.errstate(all="ignore"):
            return bool(_estimate(*tree.unflatten(map(checks.fetched, leaves))))
    with jax.ensure_compile_time_eval(), jax.numpy_rank_promotion("allow"):
        return bool(_compiled_estimate(structure, size))


def least_pivot(structure: Covariance) -> float:
    """No coordinate in the batch has a smaller spread, even given those before it."""
    if sum(leaf.size for leaf in jax.tree.leaves(structure)) <= _ON_HOST:
        return float(_root(jax.tree.map(checks.fetched, structure))[0].min(initial=np.inf))
    with jax.ensure_compile_time_eval():
        return float(_root(structure)[0].min())


def is_harmless(values: Any, deviation: float) -> bool:
    """The quickest way to clear a mean or an observation: it is not large against `deviation`."""
    if not isinstance(values, np.ndarray) or values.size > _ON_HOST:
        return False
    return float(abs(values).max(initial=0)) * 2**-24 <= _HARMLESS * deviation


def pivots(structure: Covariance) -> Array:
    """Each coordinate's spread given those before it, or under low rank its marginal spread."""
    return jnp.sqrt(structure.variance()) if isinstance(structure, LowRank) else _root(structure)[0]


def too_coarse(structure: Covariance, error: Any) -> Array:
    """Whether errors (..., p) pass the limit, judged by each coordinate's own pivot."""
    structure, error = jax.lax.stop_gradient((structure, jnp.asarray(error)))
    deviations = jnp.sqrt(structure.variance()), pivots(structure)
    error, marginal, own = jnp.broadcast_arrays(abs(error), *deviations)
    squares = jnp.where(error > _HARMLESS * marginal, error * _inverse(own), 0) ** 2
    return squares.sum(-1) > LIMIT**2


def beyond_outlier(error: Any, residual: Array) -> Array:
    """`error`, but zero where it is slight against a far point's `residual`."""
    error, residual = jnp.broadcast_arrays(error, residual)
    return jnp.where(abs(error) > _OUTLIER * abs(residual), error, 0)


def _faults(gaussian: Any, error: np.ndarray, x: Any, strict: bool) -> np.ndarray:
    """Where the errors (..., p) in the points `x`, or in the mean if that is None, matter."""
    with jax.ensure_compile_time_eval():
        centred = replace(gaussian, mean=jnp.zeros_like(gaussian.mean))
        white = checks.fetched(centred.mahalanobis_squared(error))
        if (singular := np.isnan(white)).any():
            rough = checks.fetched(too_coarse(gaussian.structure, error))
            white = np.where(singular, np.where(rough, 2 * LIMIT**2, 0), white)
        if not (found := np.array(white > LIMIT**2)).any():
            return found
        deviation = checks.fetched(jnp.sqrt(gaussian.variance))

    def chosen(a: Any) -> np.ndarray:
        return np.broadcast_to(checks.fetched(a), (*found.shape, gaussian.dim))[found].astype(float)

    inverse, distance = _inverse(chosen(deviation)), 0
    if x is not None:
        with np.errstate(all="ignore"):
            distance = np.nansum(((chosen(x) - chosen(gaussian.mean)) * inverse) ** 2, -1)
    harmful = strict or (abs(chosen(error)) * inverse > _HARMLESS).any(-1)
    found[found.copy()] = harmful & (white[found] > LIMIT**2 + _OUTLIER**2 * distance)
    return found


def refuse(name: str, faults: Any) -> None:
    advice = (
        ": rounding is not small against the spread, and would change log-densities by 0.05 or"
        f" more; subtract an offset first, {USE_FLOAT64}"
    )
    checks.refuse(name, {"needs more digits than float32 has": faults}, advice)


def check_errors(name: str, gaussian: Any, error: np.ndarray) -> None:
    """Raise if errors (..., p) that rounding left in points matter under `gaussian`."""
    error = np.nan_to_num(error, posinf=0, neginf=0)
    if abs(error).max(initial=0) * gaussian.dim**0.5 > _HARMLESS * gaussian._least_pivot:
        refuse(name, _faults(gaussian, error, None, strict=False))


def failed_where(faults: Array, gaussian: Any) -> Any:
    """`gaussian` with a mean of NaN in the members at fault."""
    faults = jnp.broadcast_to(faults, gaussian.batch_shape)[..., None]
    return replace(gaussian, mean=jnp.where(faults, jnp.nan, gaussian.mean))


def checked_mean(name: str, gaussian: Any, exact: Any) -> Any:
    """`gaussian`, whose mean stands for the wider array `exact`."""
    if checks.is_traced(gaussian):
        error = np.atleast_1d(narrowing.lost(exact, gaussian.dtype))
        if error.any():
            gaussian = failed_where(too_coarse(gaussian.structure, error), gaussian)
        return replace(gaussian, _coarse=bool(exact.any()))
    return _verified(name, gaussian, exact) if exact.any() and gaussian._suspect else gaussian


def checked_image(source: Any, matrix: Any, offset: Any, image: Any) -> Any:
    """`image`, which is `source` under an affine map whose `offset` is of a wider type."""
    if not offset.any():
        return image
    if checks.is_traced(image):
        return checked_mean("b", image, offset)
    if not is_suspect(image.structure, np.atleast_1d(checks.cast(offset, image.dtype))):
        return image
    mean = checks.fetched(source.mean).astype(float)[..., None]
    return _verified("b", image, (checks.fetched(matrix) @ mean)[..., 0] + checks.fetched(offset))


def _verified(name: str, gaussian: Any, exact: Any) -> Any:
    error = narrowing.difference(
        checks.fetched(exact), checks.fetched(gaussian.mean), gaussian.dtype
    )
    refuse(name, _faults(gaussian, np.nan_to_num(error, posinf=0, neginf=0), None, strict=False))
    return replace(gaussian, _coarse=bool(coarse_members(gaussian).any()))


def coarse_members(gaussian: Any) -> np.ndarray:
    """Where the numbers near the mean lie too far apart, even if the mean itself is exact."""
    with jax.ensure_compile_time_eval():
        return checks.fetched(too_coarse(gaussian.structure, unit(gaussian.mean)))


def checked_result(name: str, result: Any, *sources: Any) -> Any:
    """`result`, whose mean was computed from those of `sources`, and so was rounded anew."""
    if not any(source._coarse for source in sources):
        return result
    if checks.is_traced(result):
        # Under a transformation the flag says only that the mean came in a wider type.
        own = [too_coarse(g.structure, unit(g.mean)).any() for g in sources if g._coarse]
        faults = too_coarse(result.structure, unit(result.mean)) & jnp.stack(own).any()
        return failed_where(faults, result)
    refuse(name, coarse_members(result))
    return result


def checked_points(name: str, gaussian: Any, exact: Any, *, strict: bool) -> Any:
    """`gaussian`, after a check of the points `exact` (..., p), which are wider than its type.

    A NaN among them is not checked. `strict` is for points whose own density is wanted.
    """
    error = narrowing.lost(exact, gaussian.dtype)
    if not checks.is_traced(gaussian):
        if error.any():
            refuse(name, _faults(gaussian, error, exact, strict))
        return gaussian
    # To judge each point would double the work, so the numbers near the mean stand in for them.
    inexact = error.any(tuple(range(error.ndim - 1)))
    if not inexact.any():
        return gaussian
    size = jnp.where(jnp.broadcast_to(inexact, gaussian.mean.shape), gaussian.mean, 0)
    return failed_where(too_coarse(gaussian.structure, unit(size)), gaussian)
