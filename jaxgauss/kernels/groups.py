"""Sums and scatters over the groups of a long table, with no sorting and no padding."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, factor, gram, routes
from jaxgauss.kernels.layout import from_lanes, to_lanes
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.rows import fold
from jaxgauss.kernels.scatter import Scatter


class Groups(NamedTuple):
    """Which rows belong together. A row that is left out has the label len(sizes)."""

    labels: Array
    weights: Array | None
    sizes: Array

    @classmethod
    def of(cls, labels: Array, weights: Array | None, count: int) -> "Groups":
        live = (labels >= 0) & (labels < count)
        live = live if weights is None else live & (weights != 0)
        labels = jnp.where(live, labels, count).astype(jnp.int32)
        return cls(labels, weights, jnp.zeros(count, jnp.int32).at[labels].add(1, mode="drop"))

    def sum(self, terms: Callable[..., Array], shared: Any, x: Array) -> Array:
        """The weighted sum of `terms(shared[label], row)` (rows, k) over the rows of each group.

        One running sum of a million terms would lose half its digits, so a large group is dealt
        into about the root of its size in slots, which are added afterwards.
        """
        count, rows = len(self.sizes), len(x)
        sizes = self.sizes.astype(x.dtype)
        slots = jnp.minimum(sizes // routes.GROUP_RUN, jnp.sqrt(sizes)).astype(jnp.int32)
        spare = rows // routes.GROUP_RUN
        deal = jnp.stack([count + jnp.cumsum(slots) - slots, slots], axis=1)
        width = jax.eval_shape(terms, _pick(shared, self.labels[:1]), x[:1]).shape[1]
        span = max(routes.TILE_BYTES // (8 * width), 1)
        if jax.default_backend() != "cpu":
            span *= routes.ACCELERATOR_SPANS
        table = self.labels, self.weights, x
        start = jnp.zeros((count + spare, width), x.dtype), jnp.zeros((), jnp.uint32)
        sums, _ = fold(partial(_add_rows, terms), span, start, (shared, deal), table)
        owners = jnp.searchsorted(jnp.cumsum(slots), jnp.arange(spare, dtype=jnp.int32), "right")
        return sums[:count].at[owners].add(sums[count:], mode="drop")


def _pick(shared: Any, labels: Array) -> Any:
    return jax.tree.map(
        lambda a: a.at[labels].get(mode="clip", wrap_negative_indices=False), shared
    )


def _add_rows(
    terms: Callable[..., Array], state: Any, shared: Any, table: Any, fresh: Array
) -> Any:
    (sums, seen), (labels, weights, x), count = state, table, len(shared[1])
    own, deal = _pick(shared, labels)
    live = fresh & (labels < count)
    # A multiplicative hash of the row's number spreads a group evenly, whatever its pattern.
    scrambled = (seen + jnp.arange(len(x), dtype=jnp.uint32)) * jnp.uint32(2654435761)
    turn = ((scrambled >> 16) * deal[:, 1].astype(jnp.uint32) >> 16).astype(jnp.int32)
    slot = jnp.where(live, jnp.where(deal[:, 1] > 0, deal[:, 0] + turn, labels), len(sums))
    # Rows left out are dropped from the sum, but would still put NaN into gradients.
    own, x = jax.tree.map(
        lambda a: jnp.where(jnp.expand_dims(live, range(1, a.ndim)), a, 0), (own, x)
    )
    values = terms(own, x)
    values = values if weights is None else values * jnp.where(live, weights, 0)[:, None]
    return sums.at[slot].add(values, mode="drop", wrap_negative_indices=False), seen + len(x)


def _products(full: bool, d: Array) -> Array:
    return (d[:, :, None] * d[:, None]).reshape(len(d), -1) if full else d * d


def _first_terms(shift: Array, x: Array) -> Array:
    return jnp.concatenate([x - shift, jnp.ones_like(x[:, :1])], axis=1)


def _second_terms(full: bool, centre: tuple[Array, Array], x: Array) -> Array:
    return _products(full, (x - centre[0]) - centre[1])


def _whitened_terms(shared: tuple[Array, Array, Array], x: Array) -> Array:
    shift, offset, whitener = shared
    return _products(True, (whitener * ((x - shift) - offset)[:, None]).sum(-1))


def _factorise_kernel(route: Route, raw: Array) -> list[Array]:
    zero = jnp.zeros_like(raw[:, :1])
    root, _, sound = gram.factorise(route, raw, zero, zero)
    return [root, sound.astype(raw.dtype)[:, None, None]]


def _precondition_kernel(route: Route, raw: Array) -> list[Array]:
    first = gram.preconditioner(route, to_lanes(route, raw))
    return [from_lanes(route, first), from_lanes(route, blocks.inverse(route, first))]


def _refine_kernel(route: Route, first: Array, white: Array, rank: Array) -> list[Array]:
    second, _ = factor.pivoted_columns(to_lanes(route, white))
    rows = blocks.product(route, to_lanes(route, first), second)
    return [from_lanes(route, gram.ranked(route, rows, rank[:, 0, 0]))]


def _factor(groups: Groups, x: Array, centre: tuple[Array, Array], raw: Array) -> Array:
    size = x.shape[1]
    square = (size, size)
    root, sound = run(_factorise_kernel, [raw], [], [square, (1, 1)], size=size)
    finite = jnp.isfinite(raw).all((1, 2), keepdims=True)
    rank = (groups.sizes - 1).astype(x.dtype)[:, None, None]
    failed = finite & (rank > 0) & ((sound == 0) | (rank < size))

    def rewhitened() -> Array:
        first, whitener = run(_precondition_kernel, [raw], [], [square, square], size=size)
        white = groups.sum(_whitened_terms, (*centre, whitener), x).reshape(raw.shape)
        return jnp.where(
            failed, run(_refine_kernel, [first, white, rank], [], [square], size=size)[0], root
        )

    root = lax.cond(failed.any(), rewhitened, lambda: root)
    return jnp.where(finite, jnp.where(rank > 0, root, 0), jnp.nan)


def scatter(groups: Groups, x: Array, *, full: bool) -> tuple[Array, Scatter]:
    """The total weight of each group, and what `scatter.scatter` would give for its rows."""
    count, (rows, size) = len(groups.sizes), x.shape
    member = (
        jnp.zeros(count, jnp.int32)
        .at[groups.labels]
        .set(jnp.arange(rows, dtype=jnp.int32), mode="drop")
    )
    shift = jnp.where(groups.sizes[:, None] > 0, lax.stop_gradient(x)[member], 0)
    first = groups.sum(_first_terms, shift, x)
    weight = first[:, -1]
    centre = shift, first[:, :-1] / jnp.where(weight == 0, 1, weight)[:, None]
    raw = groups.sum(partial(_second_terms, full), centre, x)
    if not full:
        return weight, Scatter(
            *centre, jnp.where(raw == 0, 0, jnp.sqrt(jnp.where(raw == 0, 1, raw)))
        )
    raw = raw.reshape(count, size, size)
    root = _factor(*lax.stop_gradient((groups, x, centre, raw)))
    return weight, Scatter(*centre, factor.known(root, raw))
