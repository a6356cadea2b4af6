"""The rows to fit, and measures of their columns that outliers do not move."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgauss.sklearn import layout

_SAMPLE = 2048
"""This many rows are enough to measure a column, and to compare two fits."""


class Table(NamedTuple):
    """The rows that have weight. Spherical components share the widest column's measures."""

    kind: str
    x: np.ndarray
    weights: np.ndarray
    sample: np.ndarray
    """The positions of all the rows of a short table, or of some of a long one."""
    deviation: np.ndarray
    """Each column's standard deviation, (p,)."""
    median: np.ndarray
    spread: np.ndarray
    """The median distance from `median`, or 1 for a constant column."""
    spacing: np.ndarray
    """The least distance between two values, or 1 for a constant column."""
    on_device: tuple[Array, Array]

    @classmethod
    def from_rows(cls, kind: str, x: np.ndarray, weights: np.ndarray) -> "Table":
        x, weights = x if weights.all() else x[weights > 0], weights[weights > 0] / weights.max()
        wide = layout.padded(x, np.float64)
        # Measuring from a row makes a constant column exactly zero.
        gaps = wide[: len(x)] - wide[0]
        gaps -= weights @ gaps / weights.sum()
        with np.errstate(over="ignore"):
            variance = weights @ np.square(gaps, out=gaps) / weights.sum()
        limits = np.finfo(x.dtype)
        if ((variance > limits.max) | ((variance > 0) & (variance < limits.tiny))).any():
            raise ValueError(f"a column's variance is outside the range of {x.dtype}; rescale X")
        sample = np.random.default_rng(0).choice(len(x), min(len(x), _SAMPLE), replace=False)
        median, *sizes = np.transpose([_measures(column) for column in wide[sample].T])
        sizes = np.array([np.sqrt(variance), *sizes])
        if kind == "spherical":
            sizes[:] = sizes.max(1, keepdims=True)
        deviation, spread, spacing = sizes[0], *np.where(sizes[1:] > 0, sizes[1:], 1)
        on_device = jax.device_put((wide[None], layout.padded(weights)[None]))
        return cls(kind, x, weights, sample, deviation, median, spread, spacing, on_device)


def _measures(column: np.ndarray) -> tuple[float, float, float]:
    """The median, spread and spacing of the distinct values, in which a sentinel counts once."""
    values = np.unique(column)
    if len(values) == 1:
        return values[0], 0, 0
    median = _middle(values)
    return median, _middle(abs(values[values != median] - median)), np.diff(values).min()


def _middle(values: np.ndarray) -> float:
    """The median, or of two middle values the one nearer to zero."""
    return min(np.sort(values)[[(len(values) - 1) // 2, len(values) // 2]], key=abs)
