"""How a kernel reads a dataset. The number of rows is not part of its code, so one serves all."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import unstable
from jaxgauss.engine import operations, spans, thresholds
from jaxgauss.engine.primitive import run

Merge = Callable[[Array], Array]

_RUN = 32
"""Where there are many blocks, they are joined in runs of this many, which keeps sums accurate."""

_count = unstable.primitive("row_count", types=lambda _: unstable.ShapedArray((), jnp.int32))
_read = unstable.primitive(
    "read_rows", types=lambda a, _, count: unstable.ShapedArray((count, a.shape[1]), a.dtype)
)


class Block(NamedTuple):
    """Some rows (m, p) of a dataset. Those that are not `live` hold any numbers."""

    x: Array
    weights: Array | None
    """(m, 1), if the dataset has any. They are zero where a row is not live."""
    live: Array
    """(m, 1)."""
    start: Array
    """The number of the first row."""

    @classmethod
    def of(cls, rows: "Dataset", live: Array, start: Array) -> "Block":
        weights = None if rows.weights is None else jnp.where(live, rows.weights, 0)
        return cls(rows.x, weights, live, start)


class Dataset(NamedTuple):
    """Operands (n, p) and (n, 1) of a kernel, which `run` was told are `datasets`."""

    x: Array
    weights: Array | None = None

    @property
    def length(self) -> Any:
        return _count.bind(self.x) if operations.target.value == "llvm" else len(self.x)

    def row(self, index: Any) -> Array:
        if operations.target.value == "llvm":
            return _read.bind(self.x, jnp.asarray(index, jnp.int32), count=1)[0]
        return lax.dynamic_index_in_dim(self.x, index, keepdims=False)

    def block(self, start: Any, count: int) -> Block:
        """`count` rows from `start` on. On XLA, `start` must be a Python integer."""
        start, index = jnp.asarray(first := start, jnp.int32), jnp.arange(count, dtype=jnp.int32)

        def cut(a: Array) -> Array:
            if operations.target.value == "llvm":
                return _read.bind(a, start, count=count)
            return jnp.pad(a := a[first : first + count], ((0, count - len(a)), (0, 0)))

        return Block.of(jax.tree.map(cut, self), (index < self.length - start)[:, None], start)

    def heaviest(self) -> Array:
        """The number of the first row with the largest weight."""
        weights = self.weights
        assert weights is not None
        if operations.target.value != "llvm":
            return weights.argmax()

        def step(state: tuple[Array, Array], first: Array) -> tuple[Array, Array]:
            block = Dataset(weights).block(first, thresholds.BLOCK_ROWS)
            (peak, place), own = state, jnp.where(block.live, block.x, 0)[:, 0]
            better = own.max() > peak
            found = own.max(), block.start + operations.argmax(own)
            return jnp.where(better, found[0], peak), jnp.where(better, found[1], place)

        start = jnp.zeros((), self.x.dtype), jnp.int32(0)
        return _fold(step, start, 0, self.length, thresholds.BLOCK_ROWS)[1]

    def reduce(
        self,
        summarise: Callable[..., Any],
        *shared: Any,
        merge: Merge = spans.pairwise_sum,
        rows: int = thresholds.BLOCK_ROWS,
        width: int = 0,
        generated: bool = True,
    ) -> Any:
        """The sum of `summarise(block, *shared)` over blocks that hold every row once.

        `merge` may join a stack of summaries in another way, for which zeros stand for no rows.
        Generated code takes `rows` at a time. XLA takes what fits if a row needs `width` numbers.
        `summarise` must be hashable, and close over no array.
        """
        if operations.target.value == "llvm":
            return self._in_turn(summarise, shared, merge, rows, width)
        # A kernel of its own, so that segments of a long dataset can take the lanes.
        leaves, structure = jax.tree.flatten((self, shared))
        types, returned = jax.tree.flatten(self._zero(summarise, shared, 1))
        found = run(
            _segment_kernel,
            [a.reshape(_as_matrix(a.shape)) for a in leaves],
            [],
            [_as_matrix(a.shape) for a in types],
            datasets=len(jax.tree.leaves(self)),
            merge=merge,
            generated=generated,
            arguments=(structure, tuple(None if a.ndim == 2 else a.shape for a in leaves)),
            method=(summarise, merge, rows, width),
        )
        return returned.unflatten(a.reshape(t.shape) for a, t in zip(found, types, strict=True))

    def _zero(self, summarise: Callable[..., Any], shared: Any, rows: int) -> Any:
        types = jax.eval_shape(
            lambda own, shared: summarise(own.block(0, rows), *shared), self, shared
        )
        return jax.tree.map(jnp.zeros_like, types)

    def _in_turn(
        self, summarise: Callable[..., Any], shared: Any, merge: Merge, rows: int, width: int
    ) -> Any:
        def joined(old: Array, new: Array) -> Array:
            return old + new if merge is spans.pairwise_sum else merge(jnp.stack([old, new]))

        if operations.target.value == "llvm":
            return self._in_blocks(lambda block: summarise(block, *shared), joined, merge, rows)
        # Few steps keep the running sum accurate, and short ones keep their work in the cache.
        span = spans.span(max(width, self.x.shape[1]) // 16 + 1)
        span = max(span, len(self.x) // 64) if merge is spans.pairwise_sum and not width else span
        add = partial(_add_span, summarise, merge, joined)
        return spans.fold(add, span, 0, self._zero(summarise, shared, 1), shared, self)

    def _in_blocks(self, summarise: Any, joined: Any, merge: Merge, rows: int) -> Any:
        own = operations.reading.value
        # A longer block would not fit in the registers of a GPU thread.
        short = own.on_card and merge is spans.pairwise_sum
        rows = rows // 4 if short else rows
        zero = self._zero(summarise, (), rows)

        def add_block(state: Any, first: Array) -> Any:
            return jax.tree.map(joined, state, summarise(self.block(first, rows)))

        def add_run(state: Any, first: Array) -> Any:
            stop = jnp.minimum(first + _RUN * rows, self.length)
            return jax.tree.map(joined, state, _fold(add_block, zero, first, stop, rows))

        step, stride = (add_run, _RUN * rows) if short or own.long else (add_block, rows)
        return _fold(step, zero, 0, self.length, stride)


def _fold(step: Callable[..., Any], state: Any, start: Any, stop: Any, stride: int) -> Any:
    """`for first in range(start, stop, stride): state = step(state, first)`, in every lane."""

    def advance(now: tuple[Array, Any]) -> tuple[Array, Any]:
        return now[0] + stride, step(now[1], now[0])

    def going(now: tuple[Array, Any]) -> Array:
        return operations.anywhere(now[0] < stop)

    return lax.while_loop(going, advance, (jnp.int32(start), state))[1]


def _add_span(
    summarise: Any, merge: Merge, joined: Any, state: Any, shared: Any, span: Dataset, fresh: Array
) -> Any:
    blocks = -(-len(fresh) // thresholds.SEGMENT_ROWS)

    def split(a: Array) -> Array:
        return jnp.pad(a, ((0, -len(a) % blocks), (0, 0))).reshape(blocks, -1, a.shape[1])

    def one(own: Dataset, live: Array) -> Any:
        return summarise(Block.of(own, live, jnp.int32(0)), *shared)

    stacks = jax.vmap(one)(*jax.tree.map(split, (span, fresh[:, None])))
    return jax.tree.map(
        lambda old, new: joined(old, merge(new) if blocks > 1 else new[0]), state, stacks
    )


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return math.prod(shape[:-1]), *(shape[-1:] or [1])


def _segment_kernel(*matrices: Array, arguments: Any, method: Any) -> list[Array]:
    (structure, shapes), (summarise, *options) = arguments, method
    leaves = [a if own is None else a.reshape(own) for a, own in zip(matrices, shapes, strict=True)]
    dataset, shared = structure.unflatten(leaves)
    found = jax.tree.leaves(dataset._in_turn(summarise, shared, *options))
    return [a.reshape(_as_matrix(a.shape)) for a in found]
