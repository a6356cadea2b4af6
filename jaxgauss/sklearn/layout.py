"""Between a mixture and the arrays that scikit-learn keeps for each `covariance_type`."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture

STRUCTURES = {"full": "full", "tied": "tied", "diag": "diagonal", "spherical": "isotropic"}
DENSE = ("full", "tied")


class Model(NamedTuple):
    """A mixture in float64 NumPy arrays."""

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    """Lower triangles (k or 1, p, p), or standard deviations (k, p)."""

    def variances(self) -> np.ndarray:
        squares = self.roots**2
        return np.broadcast_to(squares.sum(2) if squares.ndim == 3 else squares, self.means.shape)


def shape(kind: str, count: int, size: int) -> tuple[int, ...]:
    """Of the covariances, the precisions and their factors."""
    dense = {"full": (count, size, size), "tied": (size, size)}
    return {**dense, "diag": (count, size), "spherical": (count,)}[kind]


def _inverse(lower: np.ndarray) -> np.ndarray:
    eye = np.eye(lower.shape[-1], dtype=lower.dtype)
    flat = [solve_triangular(one, eye, lower=True) for one in lower.reshape(-1, *eye.shape)]
    return np.reshape(flat, lower.shape)


def attributes(kind: str, model: Model, dtype: np.dtype) -> list[np.ndarray]:
    """The weights, means, covariances, precisions, and upper triangles U with precision = U Uᵀ.

    They have the type `dtype`, unless rounding to it would move a component off its rows.
    """
    lower, variances = model.roots, model.variances()
    upper = _inverse(lower).mT if kind in DENSE else 1 / lower
    error = abs(model.means.astype(dtype) - model.means) + np.finfo(dtype).eps * np.sqrt(variances)
    if kind in DENSE:
        moved, covariances = (
            error[:, None] @ abs(upper),
            [lower @ lower.mT, upper @ upper.mT, upper],
        )
    else:
        moved, covariances = error * upper, [variances, upper**2, upper]
    held = moved.max() < 0.03 and max(abs(a).max() for a in covariances) < np.finfo(dtype).max
    index = {"tied": np.s_[0], "spherical": np.s_[:, 0]}.get(kind, ...)
    arrays = [model.weights, model.means, *(a[index] for a in covariances)]
    return [a.astype(dtype if held else np.float64) for a in arrays]


def roots(kind: str, upper: np.ndarray) -> np.ndarray:
    """The covariances' lower triangles or standard deviations, from the precisions' factors."""
    return _inverse(upper.mT) if kind in DENSE else 1 / upper


def stacked(kind: str, roots: np.ndarray, size: int) -> np.ndarray:
    """Roots of the shape that `Model` has, from those of scikit-learn's shape."""
    if kind == "spherical":
        return roots[:, None].repeat(size, 1)
    return roots[None] if kind == "tied" else roots


def mixture(kind: str, weights: np.ndarray, means: np.ndarray, upper: np.ndarray) -> Mixture:
    """Built from the factors, which keep digits that the covariances have lost."""
    root = roots(kind, upper)
    if kind in DENSE:
        return Mixture.from_weights(weights, Gaussian.from_cholesky(means, root))
    make = Gaussian.diagonal if kind == "diag" else Gaussian.isotropic
    return Mixture.from_weights(weights, make(means, root**2))


def padded(rows: np.ndarray, dtype: Any = None) -> np.ndarray:
    """`rows` and then zeros, up to one of a few lengths, so that few programs are compiled."""
    unit = max(256, 2 ** (len(rows).bit_length() - 4))
    result = np.zeros((len(rows) + -len(rows) % unit, *rows.shape[1:]), dtype or rows.dtype)
    result[: len(rows)] = rows
    return result
