"""SciPy's frozen normal distributions."""

from typing import Any

import jax
import numpy as np
from scipy import stats

from jaxgauss import checks
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions.gaussian import Gaussian

# SciPy gives these classes no public names.
_Multivariate: Any = type(stats.multivariate_normal())
_Cholesky: Any = type(stats.Covariance.from_cholesky([[1]]))
_Precision: Any = type(stats.Covariance.from_precision([[1]]))
_Spectrum: Any = type(stats.Covariance.from_eigendecomposition(([1.0], [[1.0]])))

_POINT = 1e-170
"""Stands for a standard deviation of zero, which `norm` answers with NaN. Its square is zero."""


class _Singular(_Spectrum):
    """A singular Gaussian's covariance, with our test for the support.

    SciPy's own compares a distance with a variance, so its answer depends on the units.
    """

    def __init__(self, gaussian: Gaussian, lower: np.ndarray) -> None:
        self.gaussian = gaussian
        if isinstance(gaussian.structure, Independent) or not lower.any():
            axes, deviations = np.eye(len(lower)), lower.diagonal()
        else:
            # The zero columns give the rank, which SciPy would guess from the eigenvalues' sizes.
            axes, deviations, _ = np.linalg.svd(lower[:, lower.diagonal() > 0])
        super().__init__((np.pad(deviations**2, (0, len(lower) - len(deviations))), axes))

    def _support_mask(self, x: np.ndarray) -> np.ndarray:
        points = (x + np.asarray(self.gaussian.mean)).astype(self.gaussian.dtype)
        with jax.enable_x64():
            return np.asarray(self.gaussian.log_prob(points, allow_singular=True)) != -np.inf


def frozen(gaussian: Gaussian) -> Any:
    if not isinstance(gaussian, Gaussian):
        raise TypeError(
            f"gaussian must be a Gaussian, such as fit.model or mixture.components[0], not"
            f" {type(gaussian).__name__}"
        )
    mean = np.array(gaussian.mean, np.float64)
    if gaussian.dim == 1:
        scale = np.array(gaussian.cholesky, np.float64)[..., 0, 0]
        return stats.norm(mean[..., 0], np.where(scale == 0, _POINT, scale))
    if gaussian.batch_shape:
        raise ValueError(
            f"SciPy's multivariate_normal holds one Gaussian, but the batch shape is"
            f" {gaussian.batch_shape}; index the batch first"
        )
    lower = np.array(gaussian.cholesky, np.float64)
    checks.refuse("gaussian", {"holds NaN or infinity": ~np.isfinite(np.append(mean, lower)).all()})
    if not lower.diagonal().all():
        cov = _Singular(gaussian, lower)
    elif isinstance(gaussian.structure, Independent):
        cov = stats.Covariance.from_diagonal(lower.diagonal() ** 2)
    else:
        cov = stats.Covariance.from_cholesky(lower)
    return stats.multivariate_normal(mean, cov)  # pyright: ignore[reportArgumentType]


def read(given: Any) -> Gaussian:
    """The factories get float64, so that they can tell whether JAX's default type holds it."""
    if isinstance(getattr(given, "dist", None), type(stats.norm)):
        mean, variance = (np.asarray(a, np.float64)[..., None] for a in given.stats("mv"))
        return Gaussian.diagonal(mean, variance)
    if not isinstance(given, _Multivariate):
        raise TypeError(
            "distribution must be frozen, as scipy.stats.multivariate_normal(mean, cov) or"
            f" scipy.stats.norm(loc, scale) are, but is {given!r}"
        )
    mean, cov = np.asarray(given.mean, np.float64), np.asarray(given.cov, np.float64)
    if np.count_nonzero(cov) == np.count_nonzero(cov.diagonal()):
        return Gaussian.diagonal(mean, cov.diagonal())
    with jax.enable_x64():
        lower = _factor(given.cov_object)
    return Gaussian.from_cholesky(mean, lower)


def _factor(cov: Any) -> np.ndarray:
    """From the square root that SciPy holds, if any, which keeps digits that its square loses."""
    if not isinstance(cov, _Cholesky | _Precision | _Spectrum):
        return np.asarray(Gaussian.from_cov(0, np.asarray(cov.covariance, np.float64)).cholesky)
    root = cov.colorize(np.eye(cov.shape[0])).T
    if isinstance(cov, _Cholesky):
        # SciPy's density ignores what lies above the diagonal.
        return np.tril(root)
    root = root[:, root.any(0)]
    return np.asarray(Gaussian.isotropic(np.zeros(root.shape[1]), 1).affine(root).cholesky)
