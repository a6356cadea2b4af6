"""The maximum-likelihood Gaussian of each dataset in a batch."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic, check_dense
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.kernels import density, rules
from jaxgauss.kernels.scatter import scatter
from jaxgauss.status import Status


def fit(x: Any, *, covariance: str = "full", ddof: Any = 0, mean: Any = None) -> Fit:
    """Fit a Gaussian to each dataset in `x` (..., n, p) (1-18, 1-19). O(n p²), or O(n p).

    `x` of shape (n,) is one dataset with p = 1. `covariance` is "full", "diagonal" or "isotropic".
    The scatter is divided by n - `ddof`. `mean` (..., p) is a known mean, which is not estimated.

    A dataset that cannot be fitted well has a `status` that says why, and harms no other. A direct
    call also gives one warning for all of them.
    """
    checks.option("covariance", covariance, ["full", "diagonal", "isotropic"])
    values = {"x": x} if mean is None else {"x": x, "mean": mean}
    arrays = [checks.as_array(name, value) for name, value in values.items()]
    dtype = checks.float_type(list(values.values()), arrays)
    x = arrays[0][:, None] if arrays[0].ndim == 1 else arrays[0]
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(
            f"x must have shape (..., n, p) with p at least 1, but has shape {x.shape}"
        )
    if covariance == "full":
        check_dense(x.shape[-1])
    if mean is not None:
        mean = (
            arrays[1] if arrays[1].ndim == 0 else checks.as_vector("mean", arrays[1], x.shape[-1])
        )
        checks.batch_shape(x=x.shape[:-2], mean=mean.shape[:-1])
    ddof = checks.as_array("ddof", ddof)
    if ddof.ndim or not (checks.is_traced(ddof) or ddof >= 0):
        raise ValueError(f"ddof must be one number, zero or more, but is {ddof}")
    return reported(_fit(*_rounded(x, mean, dtype), checks.cast(ddof, dtype), covariance))


def _rounded(x: Any, mean: Any, dtype: np.dtype) -> tuple[Array, Array | None, Any]:
    """x and mean in `dtype`, less an origin (the third result) if they came in a wider type."""
    origin = None
    if isinstance(x, np.ndarray) and x.size and not np.can_cast(x.dtype, dtype):
        origin = x[..., 0, :].astype(dtype)
        origin = np.where(np.isfinite(origin), origin, 0)
        exact = origin.astype(np.float64)
        with np.errstate(over="ignore"):
            x = np.subtract(x, exact[..., None, :], out=np.empty(x.shape, dtype), casting="unsafe")
        if isinstance(mean, np.ndarray):
            mean = mean - exact
        elif mean is not None:
            mean = jnp.broadcast_to(mean, np.broadcast_shapes(mean.shape, origin.shape)) - origin
    return checks.cast(x, dtype), None if mean is None else checks.cast(mean, dtype), origin


def _structure(covariance: str, root: Array, divisor: Array) -> Covariance:
    if covariance == "full":
        return Full(root / jnp.sqrt(divisor))
    if covariance == "diagonal":
        return Diagonal(root / jnp.sqrt(divisor))
    peak = jax.lax.stop_gradient(root).max(-1)
    shares = jnp.where(peak[..., None] == 0, 1, root / jnp.where(peak == 0, 1, peak)[..., None])
    return Isotropic(peak * jnp.sqrt((shares**2).mean(-1) / divisor), root.shape[-1])


@partial(jax.jit, static_argnums=4)
def _fit(x: Array, mean: Array | None, origin: Array | None, ddof: Array, covariance: str) -> Fit:
    count, size = x.shape[-2:]
    known, full = mean is not None, covariance == "full"
    if mean is not None:
        mean = jnp.broadcast_to(mean, (*mean.shape[:-1], size))
    if count == 0:
        x = jnp.full((*x.shape[:-2], 1, size), jnp.nan, x.dtype)
    mean, root = scatter(x, mean, full=full)
    # Selecting stops the NaN cotangents of a failed dataset before they reach shared parameters.
    mean, root = (jnp.where(jnp.isnan(a), jnp.nan, a) for a in (mean, root))
    if origin is not None:
        mean = mean + jnp.broadcast_to(origin, mean.shape)
    empty = count <= ddof
    structure = _structure(covariance, root, jnp.where(empty, jnp.nan, count - ddof))
    volume, spread = structure.log_determinant(), jnp.sqrt(structure.variance())
    status = jnp.select(
        [
            jnp.broadcast_to(empty, volume.shape),
            jnp.isnan(volume) | (volume == jnp.inf),
            volume == -jnp.inf,
            ((spread > 0) & (spread <= rules.rounding(x) * abs(mean))).any(-1),
        ],
        [Status.EMPTY, Status.NON_FINITE, Status.SINGULAR, Status.LOW_PRECISION],
    )
    # At the estimate, the rows' squared distances add up to p (n - ddof).
    distance = size * (count - ddof) / count
    spreads = {"full": size * (size + 1) // 2, "diagonal": size, "isotropic": 1}[covariance]
    return Fit(
        model=Gaussian(mean, structure),
        status=status.astype(jnp.int32),
        count=jnp.full(volume.shape, count, x.dtype),
        log_likelihood=count * density.normal_log_density(distance, volume, size),
        iterations=jnp.zeros(volume.shape, jnp.int32),
        parameters=spreads + (0 if known else size),
    )
