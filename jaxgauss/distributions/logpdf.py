"""The log-density straight from a covariance."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances import check_dense
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.kernels.densities import density
from jaxgauss.kernels.engine import shards


def logpdf(x: Any, mean: Any, cov: Any, allow_singular: bool | None = False) -> Array:
    """ln N(x; mean, cov) (1-17), as `jax.scipy.stats.multivariate_normal.logpdf`, in one pass.

    `x` (..., p), `mean` (..., p) and `cov` (..., p, p) broadcast. A number for `cov` stands for
    that multiple of the identity, and with a number for `mean` too, each entry of `x` is scored
    alone. Each covariance is factorised once, in O(p³), however many points share it. A singular
    one gives NaN, unless `allow_singular` asks for the density on its support.
    """
    check_dense(min(getattr(cov, "shape", ())[-2:], default=0))
    x, mean, cov = checks.as_floats(x=x, mean=mean, cov=cov)
    if mean.ndim == 0:
        return Gaussian.isotropic(mean, cov).log_prob(
            x[..., None], allow_singular=bool(allow_singular)
        )
    if cov.ndim == 0:
        return Gaussian.isotropic(mean, cov).log_prob(x, allow_singular=bool(allow_singular))
    if allow_singular:
        return Gaussian.from_cov(mean, cov).log_prob(x, allow_singular=True)
    size = checks.square_size("cov", cov)
    advice = f", and cov has shape {cov.shape}"
    x, mean = checks.as_vector("x", x, size, advice), checks.as_vector("mean", mean, size, advice)
    checks.batch_shape(x=x.shape[:-1], mean=mean.shape[:-1], cov=cov.shape[:-2])
    value, failed = _logpdf(x, mean, cov)
    if not checks.is_traced(value) and failed:
        # Raises if the NaN comes from an invalid matrix, and not from a singular one or from x.
        Gaussian.from_cov(0, cov)
    return value


def _depths(x: Array, mean: Array, cov: Array) -> tuple[int, ...]:
    return x.ndim - 1, mean.ndim - 1, cov.ndim - 2


@partial(shards.spread, leading=_depths)
@jax.jit
def _logpdf(x: Array, mean: Array, cov: Array) -> tuple[Array, Array]:
    value = shards.on_each(density.logpdf, (x, mean, cov), _depths(x, mean, cov))
    return value, jnp.isnan(value.sum())
