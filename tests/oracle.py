"""The textbook formulas on dense float64 matrices, in NumPy alone."""

import numpy as np


def covariances(rng, batch, size):
    root = rng.standard_normal((*batch, size, 2 * size + 4))
    return root @ root.mT / (2 * size + 4)


def times(matrix, x):
    return (matrix @ x[..., None])[..., 0]


def solve(matrix, x):
    return np.linalg.solve(matrix, x[..., None])[..., 0]


def distance(x, mean, cov):
    return ((x - mean) * solve(cov, x - mean)).sum(-1)


def logpdf(x, mean, cov):
    return -0.5 * (distance(x, mean, cov) + np.linalg.slogdet(2 * np.pi * cov)[1])


def block(cov, rows, columns):
    return cov[..., rows, :][..., columns]


def condition(mean, cov, given, values):
    given = np.arange(mean.shape[-1])[given]
    rest = np.delete(np.arange(mean.shape[-1]), given)
    gain = block(cov, rest, given) @ np.linalg.pinv(block(cov, given, given), rcond=1e-12)
    return (
        mean[..., rest] + times(gain, values - mean[..., given]),
        block(cov, rest, rest) - gain @ block(cov, given, rest),
    )


def predict(mean, cov, matrix, offset, noise):
    return times(matrix, mean) + offset, matrix @ cov @ matrix.mT + noise


def posterior(mean, cov, matrix, offset, noise, z):
    centre, spread = predict(mean, cov, matrix, offset, noise)
    gain = np.linalg.solve(spread, matrix @ cov).mT
    return mean + times(gain, z - centre), cov - gain @ matrix @ cov, logpdf(z, centre, spread)


def moments(x, ddof=0, mean=None):
    x = np.asarray(x, np.float64)
    mean = x.mean(-2) if mean is None else mean
    centred = x - mean[..., None, :]
    return mean, centred.mT @ centred / (x.shape[-2] - ddof)


def restrict(cov, structure):
    """The covariance of the given structure that has the same variances, or the same total."""
    variance = cov.diagonal(0, -2, -1)
    if structure == "low_rank":
        return restrict(cov, "diagonal") + cov[..., :2] @ cov[..., :2].mT
    if structure == "isotropic":
        variance = variance.mean(-1, keepdims=True)
    return cov if structure == "full" else variance[..., None] * np.eye(cov.shape[-1])


def assert_close(actual, expected, units=200):
    """Within `units` of rounding in the type of `actual`, at the size of the largest entry."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, units)
        return
    assert actual.shape == np.shape(expected)
    bound = units * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)
