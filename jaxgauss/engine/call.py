"""One use of a kernel, and how its batch divides into problems and points."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Kernel = Callable[..., Sequence[Array]]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Configured:
    """A function with its static options. Unlike `partial`, equal ones hash alike."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, **dict(self.options))


def configured(function: Callable[..., Any], /, **options: Any) -> Configured:
    return Configured(function, tuple(options.items()))


class Per(enum.Enum):
    PROBLEM = "one for each problem, which does not depend on the points"
    POINT = "one for each point"
    SUM = "one for each problem, which is a sum over its points"


@dataclass(frozen=True)
class Result:
    shape: Shape
    """Without batch axes: (r, c) for a matrix, and (k,) for a vector."""
    per: Per

    def in_kernel(self, count: int) -> Shape:
        return (
            self.shape
            if len(self.shape) == 2
            else (count if self.per is Per.POINT else 1, *self.shape)
        )


def point_count(operands: Sequence[Any], ranks: Sequence[int]) -> int:
    """For operands as a kernel sees them."""
    counts = (a.shape[-2:-1] for a, rank in zip(operands, ranks, strict=True) if rank == 1)
    return np.broadcast_shapes((1,), *counts)[0]


class Steps(NamedTuple):
    """A kernel that is a loop over the rows of its datasets. See `engine.scans`."""

    kernel: Kernel
    """One step, which takes one row of each dataset."""
    results: tuple[Shape, ...]
    """Of one step."""
    carried: int
    """How many of the first results become the operands after the datasets, for the next step."""
    reverse: bool


@dataclass(frozen=True)
class Call:
    """All operands have the same number of batch axes."""

    kernel: Kernel
    ranks: tuple[int, ...]
    """Of each operand: 2 for a matrix and 1 for a point."""
    results: tuple[Result, ...]
    kept: tuple[int, ...]
    """The results that the caller uses."""
    point_axes: tuple[bool, ...]
    """For each batch axis, whether it counts points (no matrix varies along it) or problems."""
    backend: str
    generated: bool
    """Whether generated code may run it."""
    tangent: Kernel | None = None
    datasets: int = 0
    """How many of the first operands the kernel reads through `engine.rows`."""
    merge: Callable[[Array], Array] | None = None
    """If the datasets may be cut up: how to get each result from a stack of the parts' results."""
    steps: Steps | None = None
    stacked: bool = False
    """Whether the kernel takes all problems at once, along a first axis."""
    sums_points: bool = False
    """Set on kernels that add up their points, such as pullbacks. No later `vmap` adds points."""

    @property
    def outputs(self) -> list[Result]:
        return [self.results[i] for i in self.kept]

    def evaluate(self, *operands: Array) -> list[Array]:
        """The kept results of one problem, in their full shapes."""
        values, count = self.kernel(*operands), point_count(operands, self.ranks)
        leading = operands[0].shape[:-2]
        return [
            jnp.broadcast_to(values[i], leading + self.results[i].in_kernel(count))
            for i in self.kept
        ]

    def batch_shape(self, operands: Sequence[Any]) -> Shape:
        return np.broadcast_shapes(*(a.shape[: len(self.point_axes)] for a in operands))

    def varies_by_point(self, shape: Shape) -> bool:
        return any(point and n != 1 for point, n in zip(self.point_axes, shape, strict=False))

    def result_shapes(self, operands: Sequence[Any]) -> list[Shape]:
        batch = self.batch_shape(operands)
        shared = tuple(1 if point else n for n, point in zip(batch, self.point_axes, strict=True))
        return [(batch if own.per is Per.POINT else shared) + own.shape for own in self.outputs]

    def feed(self, method: Callable[..., Sequence[Array]], *operands: Array) -> list[Array]:
        """`method(problem_shape, operands)`, with the points of each problem as rows (n or 1, k).

        The operands keep size-1 axes where problems share them. The results have every axis.
        """
        batch, depth = self.batch_shape(operands), len(self.point_axes)
        points = [axis for axis in range(depth) if self.point_axes[axis] or batch[axis] == 1]
        problems = [axis for axis in range(depth) if axis not in points]
        order = problems + points

        def arranged(a: Array) -> Array:
            own = [batch[i] if self.varies_by_point(a.shape) else 1 for i in points]
            leading, core = tuple(a.shape[i] for i in problems), a.shape[depth:]
            a = jnp.broadcast_to(jnp.moveaxis(a, order, range(depth)), (*leading, *own, *core))
            return a.reshape(leading + (core if len(core) == 2 else (math.prod(own), *core)))

        results = method(tuple(batch[i] for i in problems), [arranged(a) for a in operands])
        return [
            jnp.moveaxis(a.reshape(*(shape[i] for i in order), *shape[depth:]), range(depth), order)
            for a, shape in zip(results, self.result_shapes(operands), strict=True)
        ]
