"""Recomputing, by a slower method, only the problems on which a fast one failed."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.layout import row_major
from jaxgauss.kernels.routes import Route

Values = TypeVar("Values")

_ROUNDS = 8


def where_needed(
    route: Route, needed: Array, compute: Callable[[], Array], usual: Array, *, heavy: bool = False
) -> Array:
    """`compute()` where it is `needed`, which is rare. A GPU waits to know only if `heavy`."""

    def selected() -> Array:
        return jnp.where(needed, compute(), usual)

    return lax.cond(needed.any(), selected, lambda: usual) if route.tiled or heavy else selected()


def repaired(
    values: Values, failed: Array, method: Callable[..., Values], operands: Any, axis: int
) -> Values:
    """`values` with `method(*operands)` in the lanes that `failed`, on the first or last `axis`.

    The failed lanes are gathered an eighth of the tile at a time, so a few cost little. The others
    keep their bits: no result depends on its neighbours.
    """
    lanes = len(failed)
    width = -(-lanes // (_ROUNDS * routes.VECTOR_LANES)) * routes.VECTOR_LANES

    def select(new: Array, old: Array) -> Array:
        return jnp.where(lax.broadcast_in_dim(failed, old.shape, [axis % old.ndim]), new, old)

    def whole(values: Values, operands: Any) -> Values:
        return jax.tree.map(select, method(*operands), values)

    def gathered(values: Values, operands: Any) -> Values:
        (queue,) = jnp.nonzero(failed, size=_ROUNDS * width, fill_value=jnp.argmax(failed))

        def step(index: Array, values: Values) -> Values:
            chosen = queue.reshape(_ROUNDS, width)[index]
            where = (chosen,) if axis == 0 else (..., chosen)
            better = method(*jax.tree.map(lambda a: a[where], operands))
            return jax.tree.map(lambda old, new: old.at[where].set(new), values, better)

        return lax.fori_loop(0, -(-failed.sum() // width), step, values)

    def mend(values: Values) -> Values:
        # Or XLA would copy the operands into the layout that suits `method`, on the fast path too.
        return (whole if lanes <= width else gathered)(values, jax.tree.map(row_major, operands))

    return lax.cond(failed.any(), mend, lambda values: values, values)
