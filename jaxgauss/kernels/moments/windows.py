"""The moments of moving windows, and under decaying weights, as scans over chunks of the rows.

Chunks are independent problems, so one long series fills the lanes too, and no running sum is long.
Items are rows, or the moments of groups of rows. Their leaves are (..., n, r, c).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.engine import thresholds
from jaxgauss.engine.primitive import run
from jaxgauss.engine.scans import scan
from jaxgauss.kernels.moments import running
from jaxgauss.kernels.moments.running import Row, Running

_CHUNK = thresholds.SEGMENT_ROWS // 2
"""The most items in one running sum."""


def _part(items: Any, index: Any) -> Any:
    return jax.tree.map(lambda a: a[..., index, :, :], items)


def _length(items: Any) -> int:
    return jax.tree.leaves(items)[0].shape[-3]


def _chunks(items: Any, start: int, count: int, length: int) -> Any:
    """(..., count, length, r, c) from `start` on, with zeros after the last item."""

    def cut(a: Array) -> Array:
        a = a[..., start : start + count * length, :, :]
        a = jnp.pad(
            a, [(0, 0)] * (a.ndim - 3) + [(0, count * length - a.shape[-3]), (0, 0), (0, 0)]
        )
        return a.reshape(*a.shape[:-3], count, length, *a.shape[-2:])

    return jax.tree.map(cut, items)


def _unchunked(items: Any) -> Any:
    return jax.tree.map(
        lambda a: a.reshape(*a.shape[:-4], math.prod(a.shape[-4:-2]), *a.shape[-2:]), items
    )


def _empty(rows: Row, full: bool) -> Running:
    """For a scan over chunks of these rows."""
    size = rows.x.shape[-1]
    shapes = (1, 3), (2, size), (size if full else 1, size)
    return Running(*(jnp.zeros((1,) * (rows.x.ndim - 2) + own, rows.x.dtype) for own in shapes))


def _scan(step: Any, state: Running, items: Any, fixed: Any = None, **options: Any) -> Any:
    return scan(step, state, fixed, items, state.root.ndim - 2, **options)


def _take_in(state: Running, _: None, item: Any) -> tuple[Running, Running]:
    return (new := running.absorbed(state, item)), new


def _before(state: Running, _: None, item: Any) -> tuple[Running, Running]:
    return running.absorbed(state, item), state


def _joined_before(state: Running, _: None, pair: Any) -> tuple[Running, Running]:
    return running.absorbed(state, pair[0]), running.finished(running.joined(pair[1], state))


def _join_kernel(*parts: Array) -> Running:
    return running.finished(running.joined(Running(*parts[:3]), Running(*parts[3:])))


def rolling(rows: Row, window: int, step: int, *, full: bool) -> Running:
    """Of every `step`-th complete window. There must be one."""
    empty, count = _empty(rows, full), (_length(rows) - window) // step + 1
    # Windows that start and end only at multiples of a number need no finer grain than that.
    common = math.gcd(window, step if count > 1 else 0)
    group = next(n for n in range(min(common, _CHUNK), 0, -1) if not common % n)
    if 2 * group <= rows.x.shape[-1] + 2:
        return _windows(empty, rows, window, step, count)
    items = _scan(_take_in, empty, _chunks(rows, 0, _length(rows) // group, group))[0]
    return _windows(empty, items, window // group, max(step // group, 1), count)


def _windows(empty: Running, items: Any, window: int, step: int, count: int) -> Running:
    """A window is the end of the chunk in which it starts, then whole chunks, and then a start.

    One scan backwards finds all the ends, and one forwards all the rest.
    """
    wanted, parts = slice(0, (count - 1) * step + 1, step), -(-window // _CHUNK)
    if window == 1 and isinstance(items, Running):
        return _joined(_part(items, wanted), empty)
    length, rest = divmod(window, parts)
    starts = -(-wanted.stop // length)
    wholes, ends = _scan(
        _take_in, empty, _chunks(items, 0, starts + parts - 1, length), reverse=True
    )
    state, ends = empty, jax.tree.map(lambda a: a[..., :starts, :, :, :], ends)
    if parts > 1:
        state = _windows(empty, _part(wholes, slice(1, None)), parts - 1, 1, starts)
    if rest:
        left = _part(_chunks(items, parts * length, starts, length), slice(rest))
        state = _scan(_take_in, state, left)[0]
    later = _chunks(items, window, starts, length)
    if step == 1:
        return _part(_unchunked(_scan(_joined_before, state, (later, ends))[1]), wanted)
    return _joined(*_part(_unchunked((ends, _scan(_before, state, later)[1])), wanted))


def _joined(a: Running, b: Running) -> Running:
    return Running(*run(_join_kernel, [*a, *b], [], [own.shape[-2:] for own in a]))


def _decay_and_add(state: Running, terms: Array, row: Row) -> tuple[Running, Running]:
    return (
        new := running.added(running.decayed(state, terms), row, ranked=True)
    ), running.finished(new)


def _decay_and_join(state: Running, terms: Array, chunk: Running) -> tuple[Running, Running]:
    return running.joined(running.decayed(state, terms), chunk), state


def decaying(rows: Row, log_factor: Array, *, full: bool) -> Running:
    """After each row, when each step multiplies the earlier weights by exp(`log_factor`)."""
    state, count = _empty(rows, full), _length(rows)
    parts = max(-(-count // _CHUNK), 1)
    length = -(-count // parts)
    chunks, deep = _chunks(rows, 0, parts, length), log_factor.reshape((1,) * (rows.x.ndim - 2))
    terms = running.decay_terms(deep)
    if parts > 1:
        alone = _scan(_decay_and_add, state, chunks, terms)[0]
        first, whole = _part((state, running.decay_terms(deep * length)), 0)
        state = _scan(_decay_and_join, first, alone, whole)[1]
    return _part(_unchunked(_scan(_decay_and_add, state, chunks, terms)[1]), slice(count))
