"""The centred moments that every fit goes through, and their arithmetic."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss.distributions.batch import broadcast, deepen, where
from jaxgauss.engine import shards
from jaxgauss.estimators.inputs import padded
from jaxgauss.kernels.moments.groups import Groups
from jaxgauss.kernels.moments.merge import two_sum, widened
from jaxgauss.kernels.moments.scatter import Scatter, scatter
from jaxgauss.linalg import rules
from jaxgauss.linalg.rules import safe_root


class Summary(NamedTuple):
    """Each quantity is followed by what rounding took from it, so that merging loses nothing."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    count_error: Array
    mean: Array
    mean_error: Array
    root: Array
    """A factor (..., p, p) of the scatter, or the root of its diagonal (..., p)."""
    root_error: Array
    typical: Array
    """Σ w² / Σ w: the size of a typical weight, which is 1 without weights."""

    @property
    def full(self) -> bool:
        return self.root.ndim > self.mean.ndim

    def broadcast(self, shape: tuple[int, ...]) -> "Summary":
        shape = np.broadcast_shapes(self.count.shape, shape)
        deep = deepen(self, len(shape) - self.count.ndim)
        return jax.tree.map(lambda leaf: broadcast(leaf, shape), deep)


@jax.custom_jvp
def _isolated(a: Array) -> Array:
    """`a`. A failed dataset's NaN cotangents stop here, before they reach shared parameters."""
    return a


@_isolated.defjvp
def _isolated_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _isolated(*primals), jnp.where(jnp.isnan(*primals), 0, *tangents)


def of_scatter(count: Array, typical: Any, sums: Scatter, origin: Array | None) -> Summary:
    mean, error, root = map(_isolated, sums)
    count = jnp.broadcast_to(count, mean.shape[:-1])
    mean, error = (jnp.where(count[..., None] == 0, 0, a) for a in (mean, error))
    if origin is not None:
        mean, lost = two_sum(jnp.broadcast_to(origin, mean.shape), mean)
        error = error + lost
    typical = jnp.broadcast_to(typical, count.shape).astype(count.dtype)
    return Summary(count, jnp.zeros_like(count), mean, error, root, jnp.zeros_like(root), typical)


def typical_weight(groups: Groups, count: Array) -> Any:
    """`Summary.typical` for the groups of a table, whose total weights are `count`."""
    if groups.weights is None:
        return jnp.ones_like(count)
    total = rules.nonzero(count)[:, None]
    return groups.sum(lambda total, w: w / total, total, groups.weights[:, None])[:, 0]


def row_weight(typical: Array) -> Array:
    """The weight that stands for one row, in `ddof` and in estimated shrinkage.

    Weights that count rows have 1. Smaller ones, such as those that add up to 1, have the typical
    weight, which makes the number of rows (Σ w)² / Σ w².
    """
    return jnp.where((typical > 0) & (typical < 1 - 16 * rules.rounding(typical)), typical, 1)


def of_rows(
    x: Array, weights: Array | None, origin: Array | None, *, full: bool, axes: shards.Axes = ()
) -> Summary:
    """Of these rows, and of those on the other devices along `axes`."""
    x, weights = padded(x, weights)
    count = jnp.asarray(x.shape[-2], x.dtype) if weights is None else weights.sum(-1)
    typical = (
        1 if weights is None else (weights * (weights / rules.nonzero(count)[..., None])).sum(-1)
    )
    own = of_scatter(count, typical, scatter(x, weights, full=full), origin)
    if not axes:
        return own
    parts = jax.tree.map(lambda a: shards.stacked(a, axes), own)
    first, rest = (jax.tree.map(itemgetter(index), parts) for index in (0, slice(1, None)))
    return jax.lax.scan(lambda total, part: (merged(total, part), None), first, rest)[0]


def _widened(summary: Summary, column: Array, root: Array | None = None) -> Summary:
    """With column columnᵀ added to the scatter, and also the scatter whose root is given."""
    if summary.full:
        columns = (
            column[..., None] if root is None else jnp.concatenate([root, column[..., None]], -1)
        )
        root, error = widened(summary.root, summary.root_error, columns)
        return summary._replace(root=root, root_error=error)
    columns = jnp.stack([column] if root is None else [root, column], axis=-1)[..., None, :]
    root, error = widened(
        summary.root[..., None, None], summary.root_error[..., None, None], columns
    )
    return summary._replace(root=root[..., 0, 0], root_error=error[..., 0, 0])


def merged(a: Summary, b: Summary) -> Summary:
    a = a.broadcast(b.count.shape)
    b = b.broadcast(a.count.shape)
    swap = b.count > a.count
    # The smaller part is added to the larger, as a correction that can be computed exactly.
    a, b = where(swap, b, a), where(swap, a, b)
    count, lost = two_sum(a.count, b.count)
    count, count_error = two_sum(count, lost + a.count_error + b.count_error)
    share = (b.count / rules.nonzero(count))[..., None]
    gap = jnp.where(share == 0, 0, (b.mean - a.mean) + (b.mean_error - a.mean_error))
    mean, mean_error = two_sum(a.mean, share * gap + a.mean_error)
    moved = a._replace(count=count, count_error=count_error, mean=mean, mean_error=mean_error)
    moved = moved._replace(typical=a.typical + share[..., 0] * (b.typical - a.typical))
    return _widened(moved, safe_root(a.count[..., None] * share) * gap, b.root)


def reweighted(summary: Summary, root: Array) -> Summary:
    """The same rows with their weights times `root`², which has the shape of the batch."""
    wide = jnp.expand_dims(root, range(root.ndim, summary.root.ndim))
    return summary._replace(
        count=summary.count * root * root,
        count_error=summary.count_error * root * root,
        typical=summary.typical * root * root,
        root=summary.root * wide,
        root_error=summary.root_error * wide,
    )


def decayed(summary: Summary, factor: Array, lost: Array) -> Summary:
    """The same rows with their weights times `factor`, which is 1 - `lost`.

    A factor near 1 subtracts a little, with the rounding carried along so that it cannot pile up.
    """
    near, root = factor > 0.5, safe_root(factor)
    far = reweighted(summary, root)
    share = jnp.expand_dims(lost / (1 + root), range(root.ndim, summary.root.ndim))
    count = two_sum(summary.count, summary.count_error * factor - lost * summary.count)
    roots = two_sum(summary.root, summary.root_error * (1 - share) - share * summary.root)
    return where(near, Summary(*count, summary.mean, summary.mean_error, *roots, far.typical), far)


def about(summary: Summary, mean: Array, error: Array) -> Summary:
    """The same data, with the scatter taken about a known mean."""
    summary = summary.broadcast(mean.shape[:-1])
    mean, error = (jnp.broadcast_to(a, summary.mean.shape) for a in (mean, error))
    gap = (summary.mean - mean) + (summary.mean_error - error)
    moved = summary._replace(mean=mean, mean_error=error)
    return _widened(moved, safe_root(summary.count)[..., None] * gap)
