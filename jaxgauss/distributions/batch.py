"""The batch axes of a pytree whose leaves keep size-1 axes where they are shared."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.engine import shards

Tree = TypeVar("Tree")


def deepen(tree: Tree, count: int) -> Tree:
    """`tree` with `count` more leading axes of size 1."""
    return jax.tree.map(lambda leaf: leaf[(None,) * count], tree) if count else tree


def align(*pairs: tuple[Any, int]) -> list[Any]:
    """Give (tree, number of batch axes) pairs the same number of batch axes."""
    depth = max(own for _, own in pairs)
    return [deepen(tree, depth - own) for tree, own in pairs]


def program(*cores: int | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`shards.program`, for a function of distributions and arrays.

    `cores` counts the axes of each argument that are not batch axes, or is None for an object with
    a `batch_shape`. The function gets them all at one depth and in one type.
    """

    def depths(*trees: Any) -> list[int]:
        return [
            0 if tree is None else len(tree.batch_shape) if core is None else tree.ndim - core
            for tree, core in zip(trees, cores, strict=True)
        ]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def on_aligned(*trees: Any, **static: Any) -> Any:
            dtype = np.result_type(*(leaf.dtype for leaf in jax.tree.leaves(trees)))
            deep = align(*zip(trees, depths(*trees), strict=True))
            return function(*jax.tree.map(lambda a: a.astype(dtype), deep), **static)

        return shards.program(depths)(on_aligned)

    return decorate


def with_row_axis(model: Any) -> Any:
    """A distribution with one more batch axis, of size 1, to meet the rows of datasets."""
    depth = len(model.batch_shape)
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, depth), model)


def broadcast(leaf: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(leaf, shape + leaf.shape[len(shape) :])


def flatten(tree: Tree, shape: tuple[int, ...], core: int) -> Tree:
    """`tree` broadcast to the batch `shape` as one axis. Each leaf keeps its last `core` axes."""

    def one(leaf: Array) -> Array:
        own = leaf.shape[leaf.ndim - core :]
        return jnp.broadcast_to(leaf, shape + own).reshape(math.prod(shape), *own)

    return jax.tree.map(one, tree)


def where(mask: Array, chosen: Tree, other: Tree) -> Tree:
    """`chosen` at the batch positions where `mask` is true, and `other` at the rest."""

    def one(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    return jax.tree.map(one, chosen, other)


def select(tree: Tree, shape: tuple[int, ...], index: Any) -> Tree:
    """tree[index] on the batch axes. A leaf that the whole batch shares stays shared."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(
        part
        if part is None or part is ... or isinstance(part, slice | int | Array)
        else np.array(part)
        for part in parts
    )
    parts = tuple(p.astype(int) if isinstance(p, np.ndarray) and not p.size else p for p in parts)
    if not checks.is_traced(parts):
        # JAX would clamp an index that is out of range.
        try:
            np.broadcast_to(False, shape)[parts]
        except IndexError as error:
            raise IndexError(
                f"indexing works on the batch axes, of shape {shape}: {error}"
            ) from None

    whole = all(p is None or p is ... or (isinstance(p, slice) and p == slice(None)) for p in parts)

    def get(a: Array, index: Any) -> Array:
        mesh = jax.typeof(a).sharding.mesh
        if whole or not mesh.explicit_axes:
            return a[index]
        # Over explicit axes, JAX asks where a selection should lie.
        return a.at[index].get(out_sharding=jax.NamedSharding(mesh, jax.P()))

    def pick(leaf: Array) -> Array:
        own, core = leaf.shape[: len(shape)], leaf.shape[len(shape) :]
        if own == shape:
            return get(leaf, (*parts, *(slice(None),) * len(core)))
        count = math.prod(own)
        rows = jnp.broadcast_to(jnp.arange(count).reshape(own), shape)[parts]
        return (
            leaf.reshape((1,) * rows.ndim + core)
            if count == 1
            else get(leaf.reshape(count, *core), rows)
        )

    return jax.tree.map(pick, tree)
