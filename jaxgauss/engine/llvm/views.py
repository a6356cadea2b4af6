"""Moves of indices, which give another view of an array at no cost."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxgauss.engine.llvm.arrays import Array
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.values import Index, Value


def broadcast(a: Array, shape: tuple[int, ...], axes: Sequence[int]) -> Array:
    if a.shape == shape and list(axes) == sorted(axes):
        return a
    a = a.computed() if a.size < math.prod(shape) else a
    pairs = list(zip(axes, a.shape, strict=True))
    return a.view(shape, lambda *i: [i[axis] if length > 1 else 0 for axis, length in pairs])


def clamped(code: Code, start: Value, last: int) -> Any:
    """XLA moves an index that is out of range to the nearest end, so no access leaves an array."""
    return Index.of(code.least(code.most(start, 0), last)) if last else 0


def padded_axis(length: int, padded: int, padding: Any) -> tuple[int, ...]:
    """How many entries stay, the first of them, their new spacing and the first one's place."""
    low, spacing = int(padding[0]), int(padding[2]) + 1
    stay = [i for i in range(length) if 0 <= low + i * spacing < padded]
    first = min(stay, default=0)
    return len(stay), first, spacing, low + first * spacing


def affine(maps: Any) -> Callable[..., list[Any]]:
    """The move of an index that multiplies and adds, with one such pair for each axis."""
    pairs = [(int(factor), int(start)) for factor, start in maps]
    return lambda *index: [i * factor + at for i, (factor, at) in zip(index, pairs, strict=True)]


def shifted(rank: int, axis: int, start: int) -> Callable[..., list[Any]]:
    return affine((1, start * (own == axis)) for own in range(rank))


def window(code: Code, starts: list[Array], whole: Any, part: Any) -> Callable[..., list[Any]]:
    if any(start.varying for start in starts):
        raise NotImplementedError("a slice must start at the same place in every lane")
    corner = [clamped(code, a[()], n - m) for a, n, m in zip(starts, whole, part, strict=True)]
    return lambda *index: [i + start for i, start in zip(index, corner, strict=True)]
