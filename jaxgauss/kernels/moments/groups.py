"""Sums and scatters over the groups of a long table, with no sorting and no padding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import shards, spans
from jaxgauss.engine.operations import take
from jaxgauss.engine.primitive import run
from jaxgauss.engine.spans import fold
from jaxgauss.kernels.factors import dependence, factor, semidefinite
from jaxgauss.kernels.moments import gram
from jaxgauss.kernels.moments.rows import packed_index
from jaxgauss.kernels.moments.scatter import Scatter
from jaxgauss.linalg import product, rules

_RUN = 256
"""Rows in one running sum of a group, until the group has the square of that many."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Groups:
    """Which rows belong together. A row that is left out has the label len(sizes)."""

    labels: Array
    weights: Array | None
    sizes: Array
    """On this device."""
    axes: shards.Axes = field(metadata={"static": True})
    """The mesh axes along which other devices hold more rows."""

    @classmethod
    def of(cls, labels: Array, weights: Array | None, count: int, axes: shards.Axes) -> "Groups":
        live = (labels >= 0) & (labels < count)
        live = live if weights is None else live & (weights != 0)
        labels = jnp.where(live, labels, count).astype(jnp.int32)
        sizes = fold(_count, spans.span(1), 0, jnp.zeros(count, jnp.int32), None, labels)
        return cls(labels, weights, sizes, axes)

    def shift(self, own: Array) -> Array:
        """One shift for all devices, from entries of `own`, which are -inf where none is known."""
        agreed = shards.peak(lax.stop_gradient(own), self.axes)
        return jnp.where(agreed == -jnp.inf, 0, agreed)

    def sum(self, terms: Callable[..., Array], shared: Any, x: Array) -> Array:
        """The weighted sum of `terms(shared[label], row)` (rows, k) over the rows of each group.

        One running sum of a million terms would lose half its digits, so a large group is dealt
        into about the root of its size in slots, which are added afterwards.
        """
        count, rows = len(self.sizes), len(x)
        sizes = self.sizes.astype(x.dtype)
        slots = jnp.minimum(sizes // _RUN, jnp.sqrt(sizes)).astype(jnp.int32)
        spare = rows // _RUN
        deal = jnp.stack([count + jnp.cumsum(slots) - slots, slots], axis=1)
        width = jax.eval_shape(terms, _pick(shared, self.labels[:1]), x[:1]).shape[1]
        span = spans.span(width)
        table = self.labels, self.weights, x
        start = jnp.zeros((count + spare, width), x.dtype), jnp.zeros((), jnp.uint32)
        sums, _ = fold(partial(_add_rows, terms), span, 0, start, (shared, deal), table)
        owners = jnp.searchsorted(jnp.cumsum(slots), jnp.arange(spare, dtype=jnp.int32), "right")
        return shards.total(sums[:count].at[owners].add(sums[count:], mode="drop"), self.axes)


def _count(sizes: Array, _: None, labels: Array, fresh: Array) -> Array:
    return sizes.at[labels].add(fresh.astype(jnp.int32), mode="drop", wrap_negative_indices=False)


def _pick(shared: Any, labels: Array) -> Any:
    return jax.tree.map(
        lambda a: a.at[labels].get(mode="clip", wrap_negative_indices=False), shared
    )


def _add_rows(
    terms: Callable[..., Array], state: Any, shared: Any, table: Any, fresh: Array
) -> Any:
    (sums, seen), (labels, weights, x), count = state, table, len(shared[1])
    own, deal = jax.tree.map(lax.optimization_barrier, _pick(shared, labels))
    live = fresh & (labels < count)
    # A multiplicative hash of the row's number spreads a group evenly, whatever its pattern.
    scrambled = (seen + jnp.arange(len(x), dtype=jnp.uint32)) * jnp.uint32(2654435761)
    turn = ((scrambled >> 16) * deal[:, 1].astype(jnp.uint32) >> 16).astype(jnp.int32)
    slot = jnp.where(live, jnp.where(deal[:, 1] > 0, deal[:, 0] + turn, labels), len(sums))
    # Rows left out are dropped from the sum, but would still put NaN into gradients.
    values = terms(own, jnp.where(live[:, None], x, 0))
    values = values if weights is None else values * jnp.where(live, weights, 0)[:, None]
    return sums.at[slot].add(values, mode="drop", wrap_negative_indices=False), seen + len(x)


def _products_kernel(d: Array, whitener: Array | None = None) -> list[Array]:
    padded = jnp.pad(
        (d if whitener is None else product(d, whitener.T))[0], (0, 1), constant_values=1
    )
    left, right = np.tril_indices(len(padded))
    return [take(padded, left) * take(padded, right)]


def _products(shared: tuple[Array, ...], x: Array) -> Array:
    """The lower triangle of [d, 1] [d, 1]ᵀ, for d = x - shift, or d = W (x - shift - offset)."""
    d, size = x - shared[0], x.shape[1] + 1
    matrices = [d[:, None]] if len(shared) == 1 else [(d - shared[1])[:, None], *shared[2:]]
    return run(_products_kernel, matrices, [], [(1, size * (size + 1) // 2)])[0][:, 0]


def _unpacked(sums: Array, size: int) -> tuple[Array, Array, Array]:
    """Σ w, Σ w d and Σ w d dᵀ."""
    return sums[:, -1], sums[:, -1 - size : -1], sums[:, packed_index(size)]


def _first_terms(shift: Array, x: Array) -> Array:
    return jnp.pad(x - shift, ((0, 0), (0, 1)), constant_values=1)


def _squares(centre: tuple[Array, Array], x: Array) -> Array:
    return ((x - centre[0]) - centre[1]) ** 2


def _factorise_kernel(*sums: Array) -> list[Array]:
    root, _, sound = gram.factorise(*sums)
    return [root, sound.astype(root.dtype)]


def _precondition_kernel(raw: Array) -> list[Array]:
    first = gram.preconditioner(raw)
    return [first, linalg.inverse(first)]


def _refine_kernel(first: Array, white: Array, rank: Array) -> list[Array]:
    return [dependence.ranked(product(first, semidefinite.pivoted_root(white)[0]), rank[0, 0])]


def _factor(
    groups: Groups, x: Array, shift: Array, offset: Array, total: Array, raw: Array
) -> Array:
    size = x.shape[1]
    square, sums = (size, size), [raw, total[:, None], offset[:, None]]
    root, sound = run(_factorise_kernel, sums, [], [square, (1, 1)])
    finite = jnp.isfinite(raw.trace(0, 1, 2))[:, None, None]
    rank = (shards.total(groups.sizes, groups.axes) - 1).astype(x.dtype)[:, None, None]
    failed = finite & (rank > 0) & ((sound == 0) | (rank < size))

    def scatter_about(*shared: Array) -> Array:
        return _unpacked(groups.sum(_products, (shift, offset, *shared), x), size)[2]

    def rewhitened() -> Array:
        first, whitener = run(_precondition_kernel, [scatter_about()], [], [square] * 2)
        better = run(_refine_kernel, [first, scatter_about(whitener), rank], [], [square])
        return jnp.where(failed, better[0], root)

    root = lax.cond(failed.any(), rewhitened, lambda: root)
    return jnp.where(finite, jnp.where(rank > 0, root, 0), jnp.nan)


def _note_members(state: Any, _: None, labels: Array, fresh: Array) -> Any:
    member, end = state
    end = end + fresh.sum(dtype=jnp.int32)
    numbers = end - len(labels) + jnp.arange(len(labels), dtype=jnp.int32)
    # Of several writes to one place, a GPU keeps any. The largest is the same in every run.
    return member.at[labels].max(numbers, mode="drop", wrap_negative_indices=False), end


def scatter(groups: Groups, x: Array, *, full: bool) -> tuple[Array, Scatter]:
    """The total weight of each group, and what `scatter.scatter` would give for its rows."""
    start = jnp.zeros_like(groups.sizes), jnp.zeros((), jnp.int32)
    labels, present = groups.labels, groups.sizes > 0
    if groups.weights is not None:
        # A row of slight weight may lie anywhere, so the shift comes from the heaviest.
        weights = lax.stop_gradient(groups.weights)
        own = jnp.zeros(len(present), weights.dtype).at[labels].max(weights, mode="drop")
        top = shards.peak(own, groups.axes)
        labels = jnp.where(weights < _pick(top, labels), len(present), labels)
        present &= ~(own < top)
    member, _ = fold(_note_members, spans.span(1), 0, start, None, labels)
    shift = groups.shift(jnp.where(present[:, None], x[member], -jnp.inf))
    if full:
        weight, total, raw = _unpacked(groups.sum(_products, (shift,), x), x.shape[1])
    else:
        sums, raw = groups.sum(_first_terms, shift, x), None
        weight, total = sums[:, -1], sums[:, :-1]
    offset = total / rules.nonzero(weight)[:, None]
    if raw is None:
        return weight, Scatter.about(
            shift, offset, rules.safe_root(groups.sum(_squares, (shift, offset), x))
        )
    root = _factor(*lax.stop_gradient((groups, x, shift, offset, total, raw)))
    return weight, Scatter.about(
        shift, offset, factor.known(root, raw - total[..., None] * offset[:, None])
    )
