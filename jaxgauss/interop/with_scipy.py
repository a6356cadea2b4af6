"""SciPy's frozen normal distributions."""

from typing import Any

import jax
import numpy as np
from scipy import stats

from jaxgauss import checks
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions.gaussian import Gaussian

# SciPy gives this class no public name.
_Multivariate: Any = type(stats.multivariate_normal())


def frozen(gaussian: Gaussian) -> Any:
    if not isinstance(gaussian, Gaussian):
        raise TypeError(
            f"gaussian must be a Gaussian, such as fit.model or mixture.components[0], not"
            f" {type(gaussian).__name__}"
        )
    mean = np.array(gaussian.mean, np.float64)
    if gaussian.dim == 1:
        return stats.norm(mean[..., 0], np.array(gaussian.cholesky, np.float64)[..., 0, 0])
    if gaussian.batch_shape:
        raise ValueError(
            f"SciPy's multivariate_normal holds one Gaussian, but the batch shape is"
            f" {gaussian.batch_shape}; index the batch first"
        )
    lower = np.array(gaussian.cholesky, np.float64)
    checks.refuse("gaussian", {"holds NaN or infinity": ~np.isfinite(np.append(mean, lower)).all()})
    live = lower.diagonal() > 0
    if isinstance(gaussian.structure, Independent):
        cov = stats.Covariance.from_diagonal(lower.diagonal() ** 2)
    elif live.all():
        cov = stats.Covariance.from_cholesky(lower)
    else:
        # The zero columns give the rank, which SciPy would guess from the eigenvalues' sizes.
        axes, spreads, _ = np.linalg.svd(lower[:, live])
        variances = np.pad(spreads**2, (0, len(mean) - len(spreads)))
        cov = stats.Covariance.from_eigendecomposition((variances, axes))
    return stats.multivariate_normal(mean, cov)  # pyright: ignore[reportArgumentType]


def read(given: Any) -> Gaussian:
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if isinstance(getattr(given, "dist", None), type(stats.norm)):
        mean, variance = (np.asarray(a, dtype)[..., None] for a in given.stats("mv"))
        return Gaussian.diagonal(mean, variance)
    if not isinstance(given, _Multivariate):
        raise TypeError(
            "distribution must be frozen, as scipy.stats.multivariate_normal(mean, cov) or"
            f" scipy.stats.norm(loc, scale) are, but is {given!r}"
        )
    mean, cov = np.asarray(given.mean, np.float64), np.asarray(given.cov, np.float64)
    with jax.enable_x64():
        if np.count_nonzero(cov) == np.count_nonzero(cov.diagonal()):
            gaussian = Gaussian.diagonal(mean, cov.diagonal())
        else:
            gaussian = Gaussian.from_cov(mean, cov)
        return jax.tree.map(lambda leaf: leaf.astype(dtype), gaussian)
