"""Between a `Mixture` and the arrays that scikit-learn keeps for each `covariance_type`."""

import numpy as np
from scipy.linalg import solve_triangular

from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture

STRUCTURES = {"full": "full", "tied": "tied", "diag": "diagonal", "spherical": "isotropic"}
DENSE = ("full", "tied")


def shape(kind: str, count: int, size: int) -> tuple[int, ...]:
    """Of the covariances, the precisions and their factors."""
    dense = {"full": (count, size, size), "tied": (size, size)}
    return {**dense, "diag": (count, size), "spherical": (count,)}[kind]


def _inverse(lower: np.ndarray) -> np.ndarray:
    eye = np.eye(lower.shape[-1], dtype=lower.dtype)
    flat = [solve_triangular(one, eye, lower=True) for one in lower.reshape(-1, *eye.shape)]
    return np.reshape(flat, lower.shape)


def spreads(kind: str, components: Gaussian) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The covariances, the precisions, and the upper triangles U with precision = U Uᵀ."""
    if kind in DENSE:
        lower = np.asarray(components.cholesky)[0 if kind == "tied" else ...]
        upper = _inverse(lower).mT
        return lower @ lower.mT, upper @ upper.mT, upper
    variance = np.array(components.variance)[:, 0 if kind == "spherical" else slice(None)]
    return variance, 1 / variance, variance**-0.5


def roots(kind: str, upper: np.ndarray) -> np.ndarray:
    """The covariances' lower triangles or standard deviations, from the precisions' factors."""
    return _inverse(upper.mT) if kind in DENSE else 1 / upper


def components(kind: str, means: np.ndarray, covariances: np.ndarray) -> Gaussian:
    make = {"diag": Gaussian.diagonal, "spherical": Gaussian.isotropic}.get(kind, Gaussian.from_cov)
    return make(means, covariances)


def mixture(kind: str, weights: np.ndarray, means: np.ndarray, upper: np.ndarray) -> Mixture:
    """Built from the factors, which keep digits that the covariances have lost."""
    root = roots(kind, upper)
    if kind in DENSE:
        return Mixture.from_weights(weights, Gaussian.from_cholesky(means, root))
    return Mixture.from_weights(weights, components(kind, means, root**2))


def padded(rows: np.ndarray) -> np.ndarray:
    """`rows` and then zeros, up to one of a few lengths, so that few programs are compiled."""
    unit = max(256, 2 ** (len(rows).bit_length() - 4))
    return np.pad(rows, [(0, -len(rows) % unit)] + [(0, 0)] * (rows.ndim - 1))
