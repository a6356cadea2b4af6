"""The derivatives of a kernel, as kernels. They nest, which gives every order in both modes."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.engine.call import Kernel, Per, Result, point_count


@dataclass(frozen=True)
class Pushforward:
    """Takes the operands, then the tangents of those in `moving`; gives the results' tangents."""

    kernel: Kernel
    moving: tuple[int, ...]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        operands, tangents = arrays[: -len(self.moving)], arrays[-len(self.moving) :]

        def evaluate(*moved: Array) -> Sequence[Array]:
            changed = dict(zip(self.moving, moved, strict=True))
            return self.kernel(*(changed.get(i, a) for i, a in enumerate(operands)))

        # Under vmap a tangent can vary by point where its operand does not, or the reverse.
        pairs = map(jnp.broadcast_arrays, (operands[i] for i in self.moving), tangents)
        values, directions = zip(*pairs, strict=True)
        return jax.jvp(evaluate, values, directions)[1]


@dataclass(frozen=True)
class FromResults:
    """Like `Pushforward`, but takes the kernel's `count` results after the operands.

    `rule(results, operands, tangents)` is spared computing them again.
    """

    rule: Kernel
    moving: tuple[int, ...]
    count: int

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        known, tangents = arrays[: -len(self.moving)], arrays[-len(self.moving) :]
        operands, moved = known[: -self.count], dict(zip(self.moving, tangents, strict=True))
        tangents = tuple(moved.get(i, jnp.zeros_like(a)) for i, a in enumerate(operands))
        pairs = map(jnp.broadcast_arrays, operands, tangents)
        return self.rule(known[-self.count :], *zip(*pairs, strict=True))


@dataclass(frozen=True)
class Pullback:
    """The transpose of a kernel that is linear in the operands at the places in `inputs`.

    Takes the other operands, then a cotangent for each result in `outputs`; gives one for each of
    `inputs`.
    """

    kernel: Kernel
    inputs: tuple[tuple[int, Result], ...]
    outputs: tuple[tuple[int, Result], ...]
    ranks: tuple[int, ...]
    """Of its own operands."""

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        known, cotangents = arrays[: -len(self.outputs)], arrays[-len(self.outputs) :]
        count, leading, dtype = (
            point_count(arrays, self.ranks),
            arrays[0].shape[:-2],
            arrays[0].dtype,
        )
        if count > 1 and all(own.per is Per.POINT for _, own in self.outputs):
            # A bad point that the caller masked out must not spoil the matrices that it shares.
            unused = _all_zero(cotangents, (-1,))
            known = [
                jnp.where(unused & ~jnp.isfinite(a), 0, a) if rank == 1 and a.shape[-2] > 1 else a
                for a, rank in zip(known, self.ranks, strict=False)
            ]

        kernel, places = self.kernel, [i for i, _ in self.inputs]
        start = [jnp.zeros(leading + own.in_kernel(count), dtype) for _, own in self.inputs]
        if isinstance(kernel, Pushforward) and count == 1:
            primals = len(known) + len(places) - len(kernel.moving)
            if places[0] >= primals:
                # Differentiating the kernel itself spares its loops from pushing zeros forward.
                kernel, places = kernel.kernel, [kernel.moving[i - primals] for i in places]
                start = [known[i] for i in places]
                known = [known[i] for i in range(primals) if i not in places]

        def evaluate(*moving: Array) -> list[Array]:
            operands = list(known)
            for i, a in zip(places, moving, strict=True):
                operands.insert(i, a)
            values = kernel(*operands)
            return [
                jnp.broadcast_to(values[i], leading + own.in_kernel(count))
                for i, own in self.outputs
            ]

        pulled = jax.vjp(evaluate, *start)[1](list(cotangents))
        # A failed problem that the caller masked out must not put 0 * NaN into shared parameters.
        masked = _all_zero(cotangents, (-2, -1))
        return [jnp.where(masked & jnp.isnan(a), 0, a) for a in pulled]


def _all_zero(arrays: Sequence[Array], axes: tuple[int, ...]) -> Array:
    first, *rest = (abs(a).sum(axes, keepdims=True) for a in arrays)
    return sum(rest, first) == 0
