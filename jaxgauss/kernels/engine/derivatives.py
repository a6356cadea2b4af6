"""The derivatives of a kernel, as kernels. They nest, which gives every order in both modes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.repair import where_needed
from jaxgauss.kernels.engine.spans import window
from jaxgauss.kernels.engine.tiling import Result
from jaxgauss.kernels.routes import Route


@dataclass(frozen=True)
class Pushforward:
    """Takes the operands, then the tangents of those in `moving`; gives the results' tangents."""

    kernel: Callable[..., Sequence[Array]]
    moving: tuple[int, ...]

    def __call__(self, route: Route, *tiles: Array) -> Sequence[Array]:
        operands, tangents = tiles[: -len(self.moving)], tiles[-len(self.moving) :]

        def evaluate(*moved: Array) -> Sequence[Array]:
            changed = dict(zip(self.moving, moved, strict=True))
            return self.kernel(route, *(changed.get(i, a) for i, a in enumerate(operands)))

        # Under vmap a tangent can vary by point where its operand does not, or the reverse.
        pairs = map(jnp.broadcast_arrays, (operands[i] for i in self.moving), tangents)
        values, directions = zip(*pairs, strict=True)
        return jax.jvp(evaluate, values, directions)[1]


@dataclass(frozen=True)
class FromResults:
    """Like `Pushforward`, but takes the kernel's `count` results after the operands.

    `rule(route, results, operands, tangents)` is spared computing them again.
    """

    rule: Callable[..., Sequence[Array]]
    moving: tuple[int, ...]
    count: int

    def __call__(self, route: Route, *tiles: Array) -> Sequence[Array]:
        known, tangents = tiles[: -len(self.moving)], tiles[-len(self.moving) :]
        operands, moved = known[: -self.count], dict(zip(self.moving, tangents, strict=True))
        tangents = tuple(moved.get(i, jnp.zeros_like(a)) for i, a in enumerate(operands))
        pairs = map(jnp.broadcast_arrays, operands, tangents)
        return self.rule(route, known[-self.count :], *zip(*pairs, strict=True))


@dataclass(frozen=True)
class Pullback:
    """The transpose of a kernel that is linear in the operands at `linear`.

    Takes the other operands, then a cotangent for each of `outputs`; gives one for each of
    `inputs`.
    """

    kernel: Callable[..., Sequence[Array]]
    linear: tuple[int, ...]
    inputs: tuple[Result, ...]
    outputs: tuple[Result, ...]
    ranks: tuple[int, ...]
    """Of the other operands."""

    def __call__(self, route: Route, *tiles: Array) -> Sequence[Array]:
        (lanes, count, _), width = tiles[-1].shape, max(a.shape[2] for a in tiles)
        span = routes.point_span(lanes * width * tiles[0].dtype.itemsize)
        if route.tiled and count > 2 * span and all(out.per_point for out in self.outputs):
            return self._in_spans(route, tiles, span)
        return self._whole(route, tiles)

    def _in_spans(self, route: Route, tiles: Sequence[Array], span: int) -> Sequence[Array]:
        """The points are independent, so what they share gets the sum over spans of them."""
        (lanes, count, _), first = tiles[-1].shape, len(self.ranks)
        starts = jnp.arange(0, count, span)[::-1]

        def step(totals: list[Array], start: Array) -> tuple[list[Array], None]:
            # The last span steps back. It goes first, so that its zeros are written over.
            cut, fresh = window(start, span, count, 1)
            pairs = zip(tiles, self.ranks, strict=False)
            known = [cut(a) if rank == 1 and a.shape[1] > 1 else a for a, rank in pairs]
            cotangents = [jnp.where(fresh[None, :, None], cut(c), 0) for c in tiles[first:]]
            put = partial(lax.dynamic_update_slice_in_dim, axis=1, allow_negative_indices=False)
            parts = zip(totals, self._whole(route, [*known, *cotangents]), self.inputs, strict=True)
            start = jnp.minimum(start, count - span)
            return [put(a, new, start) if own.per_point else a + new for a, new, own in parts], None

        zeros = [jnp.zeros(own.tile_shape(lanes, count), tiles[0].dtype) for own in self.inputs]
        return lax.scan(step, zeros, starts)[0]

    def _whole(self, route: Route, tiles: Sequence[Array]) -> Sequence[Array]:
        known, cotangents = tiles[: -len(self.outputs)], tiles[-len(self.outputs) :]
        lanes, dtype = len(tiles[0]), tiles[0].dtype
        by_point = [c for c, out in zip(cotangents, self.outputs, strict=True) if out.per_point]
        count = max((c.shape[1] for c in by_point), default=1)
        if count > 1:
            # A bad point that the caller masked out must not spoil the matrices that it shares.
            unused = jnp.stack([(c == 0).all(2, keepdims=True) for c in by_point]).all(0)
            known = [
                jnp.where(unused & ~jnp.isfinite(a), 0, a) if rank == 1 and a.shape[1] > 1 else a
                for a, rank in zip(known, self.ranks, strict=True)
            ]

        def evaluate(*linear: Array) -> list[Array]:
            operands = list(known)
            for i, a in zip(self.linear, linear, strict=True):
                operands.insert(i, a)
            values = zip(self.kernel(route, *operands), self.outputs, strict=True)
            return [jnp.broadcast_to(a, out.tile_shape(lanes, count)) for a, out in values]

        zeros = [jnp.zeros(result.tile_shape(lanes, count), dtype) for result in self.inputs]
        pulled = jax.vjp(evaluate, *zeros)[1](list(cotangents))
        # A failed problem that the caller masked out must not put 0 * NaN into shared parameters.
        masked = _all_zero(route, [c.reshape(lanes, -1) for c in cotangents])[:, None, None]
        return [jnp.where(masked & jnp.isnan(a), 0, a) for a in pulled]


def _all_zero(route: Route, arrays: Sequence[Array]) -> Array:
    """For each lane. The first entries nearly always show that the rest need not be read."""

    def within(part: slice) -> Array:
        return rules.total(abs(a[:, part]).sum(1) for a in arrays) == 0

    likely = within(slice(1))
    return where_needed(route, likely, partial(within, slice(None)), jnp.zeros_like(likely))
