"""The compiled programs of `StateSpace`, on checked arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.covariances import Full
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import batch
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import primitive, shards
from jaxgauss.engine.call import configured
from jaxgauss.engine.operations import anywhere
from jaxgauss.engine.scans import scan
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.kernels.series import filtering, simulation, smoothing
from jaxgauss.kernels.series.terms import State, Terms
from jaxgauss.linalg import matmul


class Parts(NamedTuple):
    """A model whose matrices and noises have time for their last batch axis, of length 1 or T."""

    initial: Gaussian
    transition: Array
    transition_noise: Gaussian
    observation: Array
    observation_noise: Gaussian

    def batch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Without time."""
        return {
            "initial": self.initial.batch_shape,
            "transition.matrix": self.transition.shape[:-3],
            "transition.noise": self.transition_noise.batch_shape[:-1],
            "observation.matrix": self.observation.shape[:-3],
            "observation.noise": self.observation_noise.batch_shape[:-1],
        }

    def depths(self) -> Any:
        """For `shards.program`."""
        return Parts._make(map(len, self.batch_shapes().values()))

    def deepened(self, depth: int, dtype: Any) -> "Parts":
        deep = Parts._make(map(batch.deepen, self, (depth - own for own in self.depths())))
        return jax.tree.map(lambda a: a.astype(dtype), deep)

    def covariance_shape(self) -> tuple[int, ...]:
        """The batch shape of everything that the states' covariances depend on, besides gaps."""
        parts = self.transition, self.transition_noise, self.observation, self.observation_noise
        own = [getattr(part, "structure", part) for part in (self.initial, *parts)]
        pairs = zip(own, self.depths(), strict=True)
        return np.broadcast_shapes(
            *(a.shape[:n] for tree, n in pairs for a in jax.tree.leaves(tree))
        )


def terms(parts: Parts, count: int, z: Any = None, seen: Any = None) -> tuple[Terms, Terms]:
    """What is fixed, and what has a row for each of `count` times."""
    depth = len(parts.initial.batch_shape)

    def arrays(matrix: Array, noise: Gaussian) -> tuple[Array, ...]:
        return matrix, noise.structure.root(), noise.mean

    def rows(a: Array) -> Array | None:
        # The last transition leads to no state, so it may be left out.
        extra = [(0, (count - a.shape[axis]) * (axis == depth)) for axis in range(a.ndim)]
        return None if a.shape[depth] == 1 else jnp.pad(a, extra, "edge" if a.size else "constant")

    every = Terms._make([*arrays(*parts[1:3]), *arrays(*parts[3:]), None, seen])
    fixed = jax.tree.map(lambda a: a.squeeze(depth) if a.shape[depth] == 1 else None, every)
    return fixed, jax.tree.map(rows, every)._replace(z=z)


class Pass(NamedTuple):
    """A model and its series, ready to be scanned."""

    parts: Parts
    fixed: Terms
    rows: Terms

    @classmethod
    def of(cls, parts: Parts, z: Array, seen: Array | None = None) -> "Pass":
        """Series that share a mask `seen` (..., T or 1, 1, q) also share their covariances."""
        own = z[..., None, :] if seen is None else z
        return cls(parts, *terms(parts, z.shape[-2], own, seen))

    @property
    def depth(self) -> int:
        return len(self.parts.initial.batch_shape)

    @property
    def independent(self) -> bool:
        """Whether the observation's noise is diagonal."""
        noise = self.parts.observation_noise
        return noise.dim == 1 or isinstance(noise.structure, Independent)

    def forward(self, step: Callable[..., Any]) -> tuple[Any, State]:
        """The outputs of `step`, and its last state."""
        initial = self.parts.initial
        zero = jnp.zeros_like(initial.mean[..., :1])
        start = State(initial.mean, lower_part(initial.structure.root()), (zero, zero))
        step = configured(step, independent=self.independent)
        last, outputs = scan(step, start, self.fixed, self.rows, self.depth)
        return outputs, last

    def white(self) -> smoothing.White:
        """What is known of the state after the last."""
        mean, deep = self.parts.initial.mean, (None,) * self.depth
        size, dtype = mean.shape[-1], mean.dtype
        return smoothing.White(jnp.zeros(size, dtype)[deep], jnp.eye(size, dtype=dtype)[deep])


def _filtered(step: Any, own: Pass) -> tuple[Gaussian, Array]:
    (mean, lower), last = own.forward(step)
    return Gaussian(mean, Full(lower)), last.total


@jax.custom_jvp
def filtered(own: Pass) -> tuple[Gaussian, Array]:
    return _filtered(filtering.step, own)


@filtered.defjvp
def _filtered_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_filtered, filtering.careful_step), primals, tangents)


def log_likelihood(own: Pass) -> Array:
    return filtered(own)[1]


def smoothed(own: Pass) -> tuple[Gaussian, Array]:
    (links, _), last = own.forward(smoothing.forward)
    mean, lower = scan(smoothing.backward, own.white(), None, links, own.depth, reverse=True)[1]
    return Gaussian(mean, Full(lower)), last.total


def drawn(own: Pass, normal: Array) -> Array:
    """Paths from the posterior, from standard normal numbers (..., T + 1, p)."""
    (links, _), last = own.forward(smoothing.forward)
    size = normal.shape[-1:]
    (first,) = primitive.run(smoothing.first_draw, [last.lower], [normal[..., 0, :]], [size])
    return scan(smoothing.draw, first, None, (links, normal[..., 1:, :]), own.depth, reverse=True)[
        1
    ]


def _leading(parts: Parts, *arrays: Array | None) -> list[Any]:
    return [parts.depths(), *(0 if a is None else a.ndim - 2 for a in arrays)]


def aligned(parts: Parts, *arrays: Any) -> tuple[Parts, list[Any]]:
    """At one depth and in one type, with arrays (..., T, k)."""
    depths = _leading(parts, *arrays)
    depth = max(jax.tree.leaves(depths))
    dtype = np.result_type(*(a.dtype for a in jax.tree.leaves((parts, arrays))))
    deep = (batch.deepen(a, depth - own) for a, own in zip(arrays, depths[1:], strict=True))
    return parts.deepened(depth, dtype), jax.tree.map(lambda a: a.astype(dtype), list(deep))


@shards.program(_leading)
def run(
    parts: Parts, z: Array, seen: Array | None, normal: Array | None, *, method: Any, guess: bool
) -> Any:
    """`method` of the `Pass`. `seen` (T or 1, q) is the mask of every series, if they have one.

    With `guess`, the series share their covariances if they turn out to have no gap.
    """
    parts, (z, seen, normal) = aligned(parts, z, seen, normal)
    method = method if normal is None else partial(method, normal=normal)
    if not guess:
        return method(Pass.of(parts, z, None if seen is None else seen[..., None, :]))
    apart = jax.jit(lambda parts, z: method(Pass.of(parts, z)))

    def together(parts: Parts, z: Array) -> Any:
        found = method(Pass.of(parts, z, jnp.ones((1,) * z.ndim + z.shape[-1:], z.dtype)))
        types = jax.eval_shape(apart, parts, z)
        return jax.tree.map(lambda a, t: jnp.broadcast_to(a, t.shape), found, types)

    return lax.cond(anywhere(jnp.isnan(z.sum())), apart, together, parts, z)


@shards.program(_leading)
def simulated(parts: Parts, normal: Array) -> tuple[Array, Array]:
    """States and observations, from standard normal numbers (..., T + 1, p + q)."""
    parts, (normal,) = aligned(parts, normal)
    initial, depth = parts.initial, len(parts.initial.batch_shape)
    first = Full(initial.structure.root()).unwhiten(normal[..., 0, : initial.dim], initial.mean)
    fixed, rows = terms(parts, normal.shape[-2] - 1, normal[..., 1:, :])
    return scan(simulation.draw, first, fixed, rows, depth)[1]


@shards.program(_leading)
def forecast(parts: Parts, *, count: int) -> Gaussian:
    """The `count` states after the initial one."""
    parts, depth = aligned(parts)[0], max(parts.depths())
    start = parts.initial.mean, lower_part(parts.initial.structure.root())
    # A scan takes its length from its rows.
    fixed, rows = terms(parts, count, jnp.zeros((1,) * depth + (count, 1), start[0].dtype))
    mean, lower = scan(simulation.predict, start, fixed, rows, depth)[1]
    return Gaussian(mean, Full(lower))


@jax.jit
def least_spread(parts: Parts) -> Array:
    """(..., q). After the first time, the model predicts no entry of z more sharply."""
    parts = lax.stop_gradient(aligned(parts)[0])
    # The two may vary over different numbers of times, so each comes at its middle one.
    sensor, root, own = (
        a[..., a.shape[-3] // 2, :, :]
        for a in (
            parts.observation,
            *(g.structure.factor() for g in (parts.transition_noise, parts.observation_noise)),
        )
    )
    return jnp.sqrt((matmul(sensor, root) ** 2).sum(-1) + (own**2).sum(-1))
