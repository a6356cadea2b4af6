"""Which rows belong to which dataset: those along an axis, or those with one label.

Both kinds reduce values (..., n, k) of the rows to (..., k) for each dataset, in NumPy, or in JAX
if something is traced.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgauss import checks


class Batched(NamedTuple):
    """Datasets (..., n, p)."""

    def to_rows(self, values: Any) -> Any:
        return values[..., None, :]

    def total(self, weights: Any, values: Any) -> Any:
        if checks.is_traced(weights, values):
            return jnp.multiply(*jnp.broadcast_arrays(weights, values)).sum(-2)
        if weights.shape[-1] == 1:
            return (weights.mT @ values)[..., 0, :]
        return np.einsum("...np,...np->...p", weights, values)

    def peak(self, values: np.ndarray) -> np.ndarray:
        return values.max(-2, initial=0)


class Labelled(NamedTuple):
    """The groups of a table (n, p). A row with a negative label is in none."""

    labels: Any
    groups: int

    def to_rows(self, values: Any) -> Any:
        if checks.is_traced(values, self.labels):
            return jnp.take(values, self.labels, axis=0, mode="clip")
        return np.take(values, checks.fetched(self.labels), axis=0, mode="clip")

    def total(self, weights: Any, values: Any) -> Any:
        if checks.is_traced(weights, values, self.labels):
            return jax.ops.segment_sum(weights * values, self.labels, self.groups)
        pairs = zip(*(a.T for a in np.broadcast_arrays(weights, values)), strict=True)
        places = self._places()
        sums = [np.bincount(places, w * column, self.groups + 1) for w, column in pairs]
        return np.stack(sums, axis=-1)[1:]

    def peak(self, values: np.ndarray) -> np.ndarray:
        peaks = np.zeros((values.shape[1], self.groups + 1))
        for own, column in zip(peaks, values.T, strict=True):
            np.maximum.at(own, self._places(), column)
        return peaks.T[1:]

    def _places(self) -> np.ndarray:
        """The rows that are left out go to a first group of their own."""
        return np.maximum(checks.fetched(self.labels), -1).astype(np.intp) + 1


Membership = Batched | Labelled
BATCHED = Batched()
