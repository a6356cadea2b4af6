"""Where the estimator starts: `init_params`, and the parameters that the user gives."""

from typing import Any

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus

from jaxgauss import checks
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.sklearn import layout
from jaxgauss.sklearn.layout import Model
from jaxgauss.sklearn.table import Table

METHODS = ["kmeans", "k-means++", "random", "random_from_data"]


def _memberships(
    method: str, x: np.ndarray, weights: np.ndarray, count: int, rng: np.random.RandomState
) -> np.ndarray:
    """The weight (k, n) that each component takes from each row.

    `rng` is drawn from as scikit-learn draws from it, so that a seed means the same start.
    """
    if method == "random":
        shares = rng.uniform(size=(len(x), count)).T
        return weights * shares / shares.sum(0)
    if method == "kmeans":
        clusters = KMeans(count, random_state=rng).fit(x, sample_weight=weights)
        return weights * (clusters.labels_ == np.arange(count)[:, None])
    if method == "k-means++":
        _, seeds = kmeans_plusplus(x, count, sample_weight=weights, random_state=rng)
    else:
        odds = weights / weights.sum() if np.ptp(weights) else None
        seeds = rng.choice(len(x), count, replace=False, p=odds)
    return 1.0 * (np.arange(len(x)) == seeds[:, None])


def _moments(table: Table, members: np.ndarray, reg_covar: float | None) -> Model:
    """The components that take those weights from the rows."""
    dense, x = table.kind in layout.DENSE, table.x - table.median
    # A component that starts on one row needs some width.
    added = 1e-6 * table.spread**2 if reg_covar is None else reg_covar
    # k-means leaves a cluster empty when there are fewer distinct rows than clusters.
    mass = np.maximum(members.sum(1), 1e-30 * members.sum())
    means, covariances = [], []
    for shares in members / mass[:, None]:
        gaps, shares = x[shares > 0], shares[shares > 0]
        # Measuring from a row makes the mean of a repeated value exact.
        means.append(gaps[:1].sum(0) + shares @ (gaps - gaps[:1]))
        gaps -= means[-1]
        gaps *= np.sqrt(shares[:, None])
        covariances.append(gaps.T @ gaps if dense else np.einsum("np,np->p", gaps, gaps))
    covariances = np.array(covariances)
    if table.kind == "tied":
        covariances = np.average(covariances, axis=0, weights=mass, keepdims=True)
        if reg_covar is not None:
            # scikit-learn counts the rows that no component takes as scattered about zero.
            free = ~members.any(0)
            covariances += (table.x[free].T * table.weights[free]) @ table.x[free] / mass.sum()
    if table.kind == "spherical":
        covariances[:] = covariances.mean(1, keepdims=True)
    # The relative terms keep collinear and constant columns definite, however small `added` is.
    variances = np.einsum("kii->ki", covariances) if dense else covariances
    variances += added + 1e-12 * variances + 1e-100 * table.spread**2
    roots = np.linalg.cholesky(covariances) if dense else np.sqrt(covariances)
    return Model(mass / mass.sum(), table.median + means, roots)


def drawn(
    table: Table,
    points: np.ndarray,
    count: int,
    method: str,
    rng: np.random.RandomState,
    reg_covar: float | None,
    fixed: list[Any],
) -> Model:
    """One start, from the clusters of `points`, which are the rows in any units.

    What `fixed` holds of it, from `given`, is not drawn.
    """
    if all(part is not None for part in fixed):
        return Model(*fixed)
    found = _moments(table, _memberships(method, points, table.weights, count, rng), reg_covar)
    return Model(*(new if part is None else part for part, new in zip(fixed, found, strict=True)))


def _given(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if value is None:
        return None
    array = np.asarray(checks.as_array(name, value), np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}")
    checks.refuse(name, {"holds NaN or infinity": ~np.isfinite(array).all()})
    return array


def given(kind: str, count: int, size: int, weights: Any, means: Any, precisions: Any) -> list[Any]:
    """The checked weights, means and roots, with None for those that are not given."""
    weights = _given("weights_init", weights, (count,))
    if weights is not None and (weights.min() < 0 or abs(weights.sum() - 1) > 1e-6):
        raise ValueError(f"weights_init must be at least 0 and add up to 1, but is {weights}")
    means = _given("means_init", means, (count, size))
    precisions = _given("precisions_init", precisions, layout.shape(kind, count, size))
    if precisions is None:
        return [weights, means, None]
    if kind not in layout.DENSE:
        checks.refuse("precisions_init", {"is not positive": precisions <= 0})
        return [weights, means, layout.stacked(kind, precisions**-0.5, size)]
    try:
        lower = np.asarray(Gaussian.from_precision(0, precisions).cholesky)
    except ValueError as error:
        raise ValueError(f"precisions_init is invalid: {error}") from None
    return [weights, means, layout.stacked(kind, lower, size)]
