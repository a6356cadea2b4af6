"""The two derivatives behind the one-dimensional estimates, by autodiff and by formula."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import narrowing
from jaxgauss.distributions import batch
from jaxgauss.distributions.gaussian import Gaussian


class GradientCheck(NamedTuple):
    """Each pair agrees to rounding error, and is zero at the maximum-likelihood estimate."""

    mean_autodiff: Array
    """The next, by `jax.grad`."""
    mean_formula: Array
    """∂/∂μ Σ (x - μ)² = -2 Σ (x - μ) (1-7)."""
    std_autodiff: Array
    """The next, by `jax.grad`."""
    std_formula: Array
    """∂ ln L / ∂σ = Σ [-1/σ + (x - μ)² / σ³] (1-11)."""


def gradient_check(x: Any, mean: Any, std: Any) -> GradientCheck:
    """Equations 1-7 and 1-11 for datasets `x` (..., n), at a `mean` and `std` of shape (...).

    The autodiff side differentiates `Gaussian.mahalanobis_squared` and `Gaussian.score_samples`.
    """
    given = x, mean, std
    x, mean, std = map(checks.as_array, ("x", "mean", "std"), given)
    dtype = checks.float_type(given, [x, mean, std])
    if x.ndim == 0:
        raise ValueError("x must have shape (..., n), but is a single number")
    checks.batch_shape(x=x.shape[:-1], mean=mean.shape, std=std.shape)
    narrowing.refuse_underflow("std", std[..., None], dtype)
    if narrowing.is_wider(x, dtype) or narrowing.is_wider(mean, dtype):
        # Both derivatives depend on x - mean alone.
        x, mean = narrowing.less(x, mean[..., None], dtype), np.zeros(mean.shape)
    x, mean, std = checks.cast(x, dtype), checks.cast(mean, dtype), checks.cast(std, dtype, "std")
    if not checks.is_traced(x, mean, std):
        checks.refuse("std", {"is not positive": ~(checks.fetched(std) > 0)})
    return _gradient_check(x, mean, std)


@batch.program(1, 0, 0)
def _gradient_check(x: Array, mean: Array, std: Array) -> GradientCheck:
    shape = np.broadcast_shapes(x.shape[:-1], mean.shape, std.shape)
    x = jnp.broadcast_to(x, (*shape, x.shape[-1]))
    mean, std = jnp.broadcast_to(mean, shape)[..., None], jnp.broadcast_to(std, shape)[..., None]
    valid = std[..., 0] > 0

    def squares(mean: Array) -> Array:
        return Gaussian.isotropic(mean[..., None], 1).mahalanobis_squared(x[..., None]).sum()

    def log_likelihood(std: Array) -> Array:
        return Gaussian.from_cholesky(mean, std[..., None]).score_samples(x[..., None]).sum()

    return GradientCheck(
        mean_autodiff=jax.grad(squares)(mean)[..., 0],
        mean_formula=-2 * (x - mean).sum(-1),
        std_autodiff=jnp.where(valid, jax.grad(log_likelihood)(std)[..., 0], jnp.nan),
        std_formula=jnp.where(valid, ((((x - mean) / std) ** 2 - 1) / std).sum(-1), jnp.nan),
    )
