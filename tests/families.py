"""Seeded families of covariances that are singular, or close to it, in float64."""

import numpy as np


def smooth(t, width):
    return np.exp(-((t[..., None] - t[..., None, :]) ** 2) / (2 * width))


def _inputs(rng, count, size):
    return np.sort(rng.uniform(size=(count, size)), axis=1)


def _levels(rng, count, low, high):
    return 10 ** rng.uniform(low, high, (count, 1, 1))


def smooth_kernel(rng, count, size, eps):
    return smooth(_inputs(rng, count, size), _levels(rng, count, -2.5, 0))


def noisy_kernel(rng, count, size, eps):
    noise = _levels(rng, count, np.log10(8 * eps), -2)
    return smooth_kernel(rng, count, size, eps) + noise * np.eye(size)


def rough_kernel(rng, count, size, eps):
    t = _inputs(rng, count, size)
    gaps = abs(t[..., None] - t[:, None]) / _levels(rng, count, -1, 1)
    return np.exp(-gaps) * (1 + gaps * rng.integers(2, size=(count, 1, 1)))


def autoregressive(rng, count, size, eps):
    lags = abs(np.subtract.outer(np.arange(size), np.arange(size)))
    return (1 - _levels(rng, count, np.log10(20 * eps), -1)) ** lags


def diffuse_prior(rng, count, size, eps):
    design = rng.standard_normal((count, size, 2))
    design /= np.linalg.norm(design, axis=2, keepdims=True)
    return _levels(rng, count, 2, -np.log10(20 * eps)) * design @ design.mT + np.eye(size)


def graded_spectrum(rng, count, size, eps):
    axes = np.linalg.qr(rng.standard_normal((count, size, size))).Q
    variances = _levels(rng, count, np.log10(20 * eps), -2) ** np.linspace(0, 1, size)
    return axes * variances @ axes.mT


def sum_to_zero(rng, count, size, eps):
    return _levels(rng, count, -1, 1) * (size * np.eye(size) - 1) / (size - 1)


def low_rank(rng, count, size, eps):
    root = rng.standard_normal((count, size, size))
    root *= np.arange(size) < rng.choice([1, size // 3, size - 2, size - 1], (count, 1, 1))
    return root @ root.mT


def polynomial_kernel(rng, count, size, eps):
    t = 2 * _inputs(rng, count, size) - 1
    return (1 + t[..., None] * t[:, None]) ** 3


DEFINITE = [
    smooth_kernel,
    noisy_kernel,
    rough_kernel,
    autoregressive,
    diffuse_prior,
    graded_spectrum,
]
SINGULAR = [sum_to_zero, low_rank, polynomial_kernel]


def disguised(rng, cov):
    """With the coordinates of every second matrix permuted, and those of all of them rescaled."""
    count, size, _ = cov.shape
    order = np.tile(np.arange(size), (count, 1))
    order[::2] = rng.permuted(order[::2], axis=1)
    cov = cov[np.arange(count)[:, None, None], order[..., None], order[:, None]]
    units = 10 ** rng.uniform(-4, 4, (count, size, 1))
    return cov * units * units.mT


def condition_by_elimination(cov, count, values):
    """The textbook's mean and covariance given the first `count` coordinates, in the given type.

    NumPy's own solver would compute in float64.
    """
    rest = np.concatenate([cov, np.pad(-values, ((0, 0), (0, cov.shape[1] - count)))[..., None]], 2)
    with np.errstate(all="ignore"):
        for _ in range(count):
            rest = rest[:, 1:, 1:] - rest[:, 1:, :1] / rest[:, :1, :1] * rest[:, :1, 1:]
    return rest[..., -1], rest[..., :-1]
