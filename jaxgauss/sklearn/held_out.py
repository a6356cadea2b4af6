"""How a fitted mixture would score rows that it has not seen."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, softmax

from jaxgauss.sklearn import layout
from jaxgauss.sklearn.layout import Model
from jaxgauss.sklearn.table import Table

_LEAST = 1e-12
"""The least share of a weight or a variance that is taken to remain without a row."""


def leave_one_out(table: Table, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Each sampled row's log-density, up to a constant, under the model without that row.

    The other rows keep their responsibilities, so a row leaves each component by a rank-one
    downdate. The second result says which rows are most of some component.
    """
    dense, x = table.kind in layout.DENSE, table.x[table.sample]
    roots = np.broadcast_to(model.roots, (len(model.means), *model.roots.shape[1:]))
    pivots = roots.diagonal(0, 1, 2) if dense else roots
    bias = np.log(np.maximum(model.weights, 1e-300)) - np.log(pivots).sum(1)

    def squares(index: int) -> np.ndarray:
        gaps, root = x - model.means[index], roots[index]
        return (solve_triangular(root, gaps.T, lower=True).T if dense else gaps / root) ** 2

    distances = np.array([squares(index).sum(1) for index in range(len(roots))])
    own = softmax(bias[:, None] - distances / 2, axis=0) * table.weights[table.sample]
    own /= table.weights.sum()
    in_mean = np.minimum(own / np.maximum(model.weights, 1e-300)[:, None], 1 - _LEAST)
    in_covariance = np.minimum(own, 1 - _LEAST) if table.kind == "tied" else in_mean
    size, scores = x.shape[1], []
    # The number of coordinates over which one row's pull on a variance is averaged.
    pooled = size if table.kind == "spherical" else 1
    for index, (rest, pull) in enumerate(zip(1 - in_mean, in_covariance, strict=True)):
        parts = squares(index).T if table.kind == "diag" else distances[index][None]
        left = np.maximum(1 - pull * parts / (rest * pooled), _LEAST)
        misfit = (parts * (1 - pull) / (rest**2 * left) + pooled * np.log(left)).sum(0)
        scores.append(bias[index] + np.log(rest) - (misfit - size * np.log1p(-pull)) / 2)
    return np.asarray(logsumexp(scores, axis=0)), in_mean.max(0) > 0.75
