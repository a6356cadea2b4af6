"""The log-density straight from a covariance."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.checks.arrays import is_single
from jaxgauss.covariances import check_dense
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import buffers, shards
from jaxgauss.kernels.densities import density


def logpdf(x: Any, mean: Any, cov: Any, allow_singular: bool | None = False) -> Array:
    """ln N(x; mean, cov) (1-17), as `jax.scipy.stats.multivariate_normal.logpdf`, in one pass.

    `x` (..., p), `mean` (..., p) and `cov` (..., p, p) broadcast. A number for `cov` stands for
    that multiple of the identity. With a number for `mean` and a `cov` that is not square, each
    entry of `x` is scored alone. Each covariance is factorised once, in O(p³), however many points
    share it. A singular one gives NaN, unless `allow_singular` asks for the density on its support.
    """
    check_dense(min(getattr(cov, "shape", ())[-2:], default=0))
    exact = cov
    if not (is_single(x) and is_single(mean) and is_single(cov)):
        x, mean, cov = _prepared(x, mean, cov, centre=not allow_singular)
        exact = cov if jax.enable_x64.value else checks.as_array("cov", exact)
    if cov.ndim == 0 or (mean.ndim == 0 and not _is_square(cov)):
        model = Gaussian.isotropic(mean, cov)
        x = x if mean.ndim else x[..., None]
        return model.log_prob(x, allow_singular=bool(allow_singular))
    if allow_singular or not x.dtype == mean.dtype == cov.dtype:
        return Gaussian.from_cov(mean, exact).log_prob(x, allow_singular=bool(allow_singular))
    size = checks.square_size("cov", cov)
    advice, mean = f", and cov has shape {cov.shape}", mean if mean.ndim else mean.repeat(size)
    x, mean = checks.as_vector("x", x, size, advice), checks.as_vector("mean", mean, size, advice)
    checks.batch_shape(x=x.shape[:-1], mean=mean.shape[:-1], cov=cov.shape[:-2])
    if not (checks.is_traced(x, mean, cov) or jax.debug_nans.value):
        # A direct call compiles the search for the rank only once it has met a doubtful matrix.
        value, failed = _logpdf(x, mean, cov, complete=False)
        if not checks.is_traced(value):
            return _completed(value, x, mean, exact) if failed else value
    if narrowing.is_wider(exact, cov.dtype):
        return Gaussian.from_cov(mean, exact).log_prob(x)
    return _logpdf(x, mean, cov, complete=True)[0]


def _completed(value: Array, x: Array, mean: Array, cov: Array) -> Array:
    """`value` with its NaN scored again. That raises for an invalid matrix."""
    return jnp.where(jnp.isnan(value), Gaussian.from_cov(mean, cov).log_prob(x), value)


def _is_square(cov: Array) -> bool:
    return cov.ndim > 1 and cov.shape[-1] == cov.shape[-2]


def _prepared(x: Any, mean: Any, cov: Any, *, centre: bool) -> tuple[Array, Array, Array]:
    """With the columns in one order, and in the working type if that loses nothing that matters.

    Otherwise `x` and `mean` keep their wider type, for a `Gaussian` to judge.
    """
    columns = frames.columns(cov) or frames.columns(mean, point=True)
    given = x, mean, cov
    x, mean = checks.in_order("x", x, columns), checks.in_order("mean", mean, columns)
    cov = checks.as_array("cov", cov)
    dtype, square = checks.float_type(given, [x, mean, cov]), _is_square(cov)
    if isinstance(cov, np.ndarray):
        narrowing.refuse_underflow("cov", cov.diagonal(0, -2, -1) if square else cov, dtype)
    cov = checks.cast(cov, dtype, "cov")
    if not (narrowing.is_wider(x, dtype) or narrowing.is_wider(mean, dtype)):
        return checks.cast(x, dtype), checks.cast(mean, dtype), cov
    # Subtracting before rounding keeps every digit that counts. Where many points share each
    # covariance, it would cost more than the rest.
    if centre and square and mean.shape[-1:] in [(), x.shape[-1:]]:
        shape = checks.batch_shape(x=x.shape[:-1], mean=mean.shape[:-1])
        if math.prod(shape) * cov.shape[-1] <= max(cov.size, x.size * (x.shape == mean.shape)):
            return narrowing.less(x, mean, dtype), checks.cast(np.zeros(cov.shape[-1]), dtype), cov
    # Under jax_enable_x64 the wider array came as a list, and must not widen the result.
    if jax.enable_x64.value:
        return checks.cast(x, dtype), checks.cast(mean, dtype), cov
    return x, mean, cov


def _depths(x: Array, mean: Array, cov: Array) -> tuple[int, ...]:
    return x.ndim - 1, mean.ndim - 1, cov.ndim - 2


@partial(buffers.jit, static_argnames="complete")
def _logpdf(x: Array, mean: Array, cov: Array, *, complete: bool) -> tuple[Array, Array]:
    value = shards.on_each(
        partial(density.logpdf, complete=complete), (x, mean, cov), _depths(x, mean, cov)
    )
    return value, jnp.isnan(value.sum())
