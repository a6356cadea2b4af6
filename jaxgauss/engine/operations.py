"""What a kernel may use beyond `jax.numpy`, in a form that every back end understands."""

import abc
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import unstable
from jaxgauss.engine import thresholds

Values = TypeVar("Values")

_RUN = 128
"""The most terms in one running sum of a product or a reduction."""

backend: Any = jax.make_user_context(default_value="auto")
"""The user's choice."""
target: Any = jax.make_user_context(default_value="cpu")
"""What a kernel is being traced for: "llvm", or XLA on a "cpu" or an "accelerator"."""


class Reading(NamedTuple):
    """How generated code reads datasets."""

    on_card: bool = False
    long: bool = False
    """Whether they have more rows than one running sum takes."""


reading: Any = jax.make_user_context(default_value=Reading())
_rare: Any = jax.make_user_context(default_value=False)


def _any_mapped(operands: Sequence[Array], axes: Sequence[int], rarely: bool) -> tuple[Array, None]:
    return anywhere(operands[0], rarely=rarely), None


_anywhere = unstable.primitive(
    "anywhere",
    types=lambda a, **_: a,
    lower=lambda _, a, **__: [a],
    evaluate=lambda a, **_: a,
    batch=_any_mapped,
)


def anywhere(test: Array, *, rarely: bool = False) -> Array:
    """Whether `test` holds for this problem or for any that runs in step with it.

    A branch or a loop must go the same way for all of those, so it asks this, and then selects.
    If it holds only `rarely`, a back end may go on as if it did not, and start again if it did.
    """
    return _anywhere.bind(jnp.any(test), rarely=rarely)


def repair(
    failed: Array, method: Callable[[], Values], usual: Values, *, light: bool = False
) -> Values:
    """`usual`, or `method()` where it `failed`, which is rare. No result depends on its neighbours.

    A `light` method costs a GPU less than waiting to learn whether it is needed.
    """
    always = light and target.value == "accelerator"

    def selected() -> Values:
        with _rare(_rare.value or not always):
            better = method()
        return jax.tree.map(lambda new, old: jnp.where(failed, new, old), better, usual)

    if always:
        return selected()
    return lax.cond(anywhere(failed, rarely=True), selected, lambda: usual)


def loop(count: int, step: Callable[[Array, Values], Values], state: Values) -> Values:
    """`lax.fori_loop`, with no reverse-mode derivative."""

    def advance(now: tuple[Array, Values]) -> tuple[Array, Values]:
        return now[0] + 1, step(*now)

    return lax.while_loop(lambda now: now[0] < count, advance, (jnp.int32(0), state))[1]


def on_xla(platform: str) -> AbstractContextManager[None]:
    """A context in which kernels are traced for XLA on this platform."""
    return target("cpu" if platform == "cpu" else "accelerator")


class Machine:
    """What the index loops of `linalg` run on. This one writes them out, entry by entry, in JAX."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    @property
    def width(self) -> int:
        """The side of a square of running sums that fits in the registers."""
        return 1

    def plan(self, steps: int) -> None:
        """Say how many multiplications are to come."""

    def inner(self, steps: int, method: Callable[[], Any]) -> Any:
        """`method()`, whose loops are written out if they hold few multiplications."""
        return method()

    def number(self, number: float) -> Any:
        return jnp.asarray(number, self.dtype)

    def apply(self, function: Callable[..., Any], *values: Any) -> Any:
        """A JAX function of numbers."""
        return function(*values)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        return a * b + total

    def readable(self, a: Any) -> Any:
        """`a`, in a form that can be read many times at no cost."""
        return a

    def empty(self, shape: tuple[int, ...]) -> Any:
        return _Entries(shape)

    def fold(self, start: Any, stop: Any, state: Any, step: Callable[..., Any]) -> Any:
        for i in range(start, stop):
            state = step(i, state)
        return state

    def add_up(self, start: Any, stop: Any, totals: list[Any], step: Callable[..., Any]) -> Any:
        """`fold` for a `step` that adds to running sums. It goes in runs, to stay accurate."""
        if not (isinstance(start, int) and isinstance(stop, int)) or stop - start <= _RUN:
            return self.fold(start, stop, totals, step)
        run, zeros = math.isqrt(stop - start), [self.number(0)] * len(totals)

        def add_run(first: Any, length: int, totals: list[Any]) -> list[Any]:
            own = self.fold(0, length, zeros, lambda k, sums: step(first + k, sums))
            return [a + b for a, b in zip(totals, own, strict=True)]

        runs, rest = divmod(stop - start, run)
        totals = self.fold(0, runs, totals, lambda i, now: add_run(start + i * run, run, now))
        return add_run(stop - rest, rest, totals)

    def each(self, start: Any, stop: Any, step: Callable[[Any], object]) -> None:
        self.fold(start, stop, [], lambda i, state: (step(i), state)[1])

    def blocks(self, first: Any, length: int, step: Callable[[list[Any]], object]) -> None:
        """`step(indices)` for runs of `width` indices, from run `first` on, and for the rest."""
        width = self.width
        self.each(first, length // width, lambda i: step([i * width + k for k in range(width)]))
        if length % width:
            step(list(range(length - length % width, length)))


class _Entries(dict):
    def __init__(self, shape: tuple[int, ...], source: Any = None) -> None:
        self.shape, self.source = shape, source

    def __missing__(self, index: tuple[int, ...]) -> Array:
        return self.setdefault(index, self.source[index])


class Operation(abc.ABC):
    """An operation of linear algebra, on the matrices of one problem."""

    @abc.abstractmethod
    def shape(self, *shapes: Any) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def loops(self, machine: Machine, *matrices: Any) -> Any: ...

    @abc.abstractmethod
    def library(self, *matrices: Any) -> Array:
        """The same on XLA, where the loops are too long to write out."""

    def by_entries(self, *matrices: Any) -> Array:
        """The same on XLA, written out."""
        shape, given = (
            self.shape(*(a.shape for a in matrices)),
            (_Entries(a.shape, a) for a in matrices),
        )
        entries = self.loops(Machine(matrices[0].dtype), *given)
        return jnp.stack([entries[index] for index in np.ndindex(shape)]).reshape(shape)

    def steps(self, *shapes: Any) -> float:
        """The multiplications that `by_entries` writes, or infinity if it is never to be used."""
        return np.inf

    def tangent(self, result: Array, operands: Any, tangents: Any) -> Array:
        """A tangent that is known to be zero comes as None."""
        raise NotImplementedError

    def transposed(self, cotangent: Array, *operands: Any) -> Sequence[Array | None]:
        """The operand in which it is linear comes as None."""
        raise NotImplementedError

    def is_written_out(self, *shapes: Any) -> bool:
        """On XLA. A GPU fuses such code into one launch. A CPU would only be slow to compile it."""
        small = 2 * self.steps(*shapes) <= thresholds.WRITTEN_OUT_STEPS
        return small and target.value == "accelerator" and not _rare.value

    def __call__(self, *matrices: Array) -> Array:
        written_out = self.is_written_out(*(a.shape for a in matrices))
        return _loops.bind(*matrices, operation=self, written_out=written_out)


def _on_xla(*matrices: Array, operation: Operation, written_out: bool) -> Array:
    if not written_out or 0 in operation.shape(*(a.shape for a in matrices)):
        return operation.library(*matrices)
    return operation.by_entries(*matrices)


def _loops_jvp(primals: Any, tangents: Any, *, operation: Operation, **_: Any) -> Any:
    tangents = [None if isinstance(a, unstable.Zero) else a for a in tangents]
    return (result := operation(*primals)), operation.tangent(result, primals, tangents)


def _loops_transposed(cotangent: Any, *operands: Any, operation: Operation, **_: Any) -> Any:
    known = (None if unstable.is_undefined_primal(a) else a for a in operands)
    return operation.transposed(unstable.instantiate_zeros(cotangent), *known)


_loops = unstable.primitive(
    "loops",
    types=lambda *types, operation, **_: unstable.ShapedArray(
        operation.shape(*(t.shape for t in types)), types[0].dtype
    ),
    lower=unstable.lower_fun(_on_xla, multiple_results=False),
    evaluate=_on_xla,
    batch=lambda operands, axes, **own: (
        jax.vmap(partial(_on_xla, **own), tuple(axes))(*operands),
        0,
    ),
    jvp=_loops_jvp,
    transpose=_loops_transposed,
)

_take = unstable.primitive(
    "take", types=lambda a, order: unstable.ShapedArray(order.shape + a.shape[1:], a.dtype)
)


@jax.custom_jvp
def _taken(a: Array, order: Array) -> Array:
    return _take.bind(a, order)


@_taken.defjvp
def _taken_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # As a sum, the tangent has a transpose that generated code can run, where a scatter is not.
    (a, order), tangent = primals, tangents[0]
    picks = order[..., None] == jnp.arange(len(a), dtype=order.dtype)[(None,) * order.ndim]
    picks = jnp.expand_dims(picks, range(picks.ndim, order.ndim + a.ndim))
    return _taken(a, order), jnp.where(picks, tangent[(None,) * order.ndim], 0).sum(order.ndim)


def take(a: Array, order: Any) -> Array:
    """`a[order]`, for indices that are in range and may differ between problems."""
    order = jnp.asarray(order, jnp.int32)
    return _taken(a, order) if target.value == "llvm" else jnp.take(a, order, 0, mode="clip")


def put(a: Array, row: Array, index: Array) -> Array:
    """`a.at[index].set(row)`."""
    if target.value != "llvm":
        return lax.dynamic_update_index_in_dim(a, row, index, 0, allow_negative_indices=False)
    return jnp.where(lax.broadcasted_iota(index.dtype, a.shape, 0) == index, row[None], a)


def argmax(a: Array) -> Array:
    """The first place of the largest entry of a vector, or the last place if it holds NaN."""
    return jnp.where(a == a.max(), jnp.arange(len(a), dtype=jnp.int32), len(a) - 1).min()


def ranks(keys: Array) -> Array:
    """The place of each key after a stable sort. Counting needs no branch, as sorting does."""
    index, own, other = jnp.arange(len(keys), dtype=jnp.int32), keys[:, None], keys[None]
    return jnp.where(index[None] < index[:, None], other <= own, other < own).sum(1, jnp.int32)


def inverse_order(order: Array) -> Array:
    index = jnp.arange(len(order), dtype=jnp.int32)
    return jnp.where(order[None] == index[:, None], index[None], 0).sum(1, jnp.int32)
