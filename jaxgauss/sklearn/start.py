"""Where the estimator starts: `init_params`, and the parameters that the user gives."""

from typing import Any

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus

from jaxgauss import checks
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.sklearn import layout
from jaxgauss.sklearn.run import Table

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


def _moments(kind: str, x: np.ndarray, members: np.ndarray, added: np.ndarray) -> list[Any]:
    """The weights, means and covariances of those components, in float64."""
    # k-means leaves a cluster empty when there are fewer distinct rows than clusters.
    mass = np.maximum(members.sum(1), 1e-30 * members.sum())
    means, spreads = members @ x / mass[:, None], []
    for shares, mean in zip(members / mass[:, None], means, strict=True):
        gaps = (x[shares > 0] - mean) * np.sqrt(shares[shares > 0, None])
        own = (gaps**2).sum(0)
        # The relative term keeps a start on collinear columns definite, however small `added` is.
        extra = added + 1e-12 * own
        spreads.append(gaps.T @ gaps + np.diag(extra) if kind in layout.DENSE else own + extra)
    if kind == "tied":
        spreads = np.average(spreads, axis=0, weights=mass)
    return [mass, means, np.mean(spreads, axis=1) if kind == "spherical" else np.asarray(spreads)]


def drawn(
    kind: str,
    table: Table,
    count: int,
    method: str,
    rng: np.random.RandomState,
    reg_covar: float | None,
    fixed: list[Any],
) -> Mixture:
    """One start for the centred rows. What `fixed` holds of it, from `given`, is not drawn."""
    weights, means, covariances = fixed
    parts = [weights, None if means is None else means - table.centre, covariances]
    if any(part is None for part in parts):
        # A component that starts on one row needs some width.
        if reg_covar is None:
            x, added = table.x / np.sqrt(table.variance, dtype=table.x.dtype), 1e-6 * table.variance
        else:
            x, added = (
                table.x,
                np.maximum(reg_covar, np.finfo(table.x.dtype).eps ** 1.5 * table.variance),
            )
        found = _moments(kind, table.x, _memberships(method, x, table.weights, count, rng), added)
        parts = [new if part is None else part for part, new in zip(parts, found, strict=True)]
    return Mixture.from_weights(parts[0], layout.components(kind, *parts[1:]))


def _given(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if value is None:
        return None
    array = np.asarray(checks.as_array(name, value), np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}")
    checks.refuse(name, {"holds NaN or infinity": ~np.isfinite(array).all()})
    return array


def given(kind: str, count: int, size: int, weights: Any, means: Any, precisions: Any) -> list[Any]:
    """The checked weights, means and covariances, with None for those that are not given."""
    weights = _given("weights_init", weights, (count,))
    if weights is not None and (weights.min() < 0 or abs(weights.sum() - 1) > 1e-6):
        raise ValueError(f"weights_init must be at least 0 and add up to 1, but is {weights}")
    means = _given("means_init", means, (count, size))
    precisions = _given("precisions_init", precisions, layout.shape(kind, count, size))
    if precisions is None:
        return [weights, means, None]
    if kind not in layout.DENSE:
        checks.refuse("precisions_init", {"is not positive": precisions <= 0})
        return [weights, means, 1 / precisions]
    try:
        return [weights, means, np.asarray(Gaussian.from_precision(0, precisions).cov)]
    except ValueError as error:
        raise ValueError(f"precisions_init is invalid: {error}") from None
