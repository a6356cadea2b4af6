"""Linear-Gaussian models of series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.checks.points import read
from jaxgauss.covariances import check_dense
from jaxgauss.distributions import arguments, batch, rounding, series, series_checks
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.linear import LinearGaussian
from jaxgauss.distributions.series import Parts
from jaxgauss.kernels.densities import noise

LINKS = "transition", "observation"


class States(NamedTuple):
    """The state at each time, and ln p(z)."""

    states: Gaussian
    """Of batch shape (..., T), with a full covariance."""
    log_likelihood: Array
    """One for each series, of its observed entries."""


class Paths(NamedTuple):
    """Series drawn from a model."""

    states: Array
    """(..., T, p)."""
    observations: Array
    """(..., T, q)."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class StateSpace:
    """A batch of models in which `transition` takes each state to the next, and `observation` to z.

    The parts broadcast against each other and against the series. Every noise, and `initial`, may
    be singular. A step costs O((p + q)³), once for all the series that share covariances and gaps.
    """

    initial: Gaussian
    """The first state, before its observation. Variances up to 1e30 say that nothing is known."""
    transition: LinearGaussian
    """With a matrix (..., p, p)."""
    observation: LinearGaussian
    """With a matrix (..., q, p). The `columns` of its noise name the entries of z."""
    varying: tuple[str, ...] = field(default=(), kw_only=True, metadata={"static": True})
    """Which of "transition" and "observation" have time for their last batch axis.

    Transition t leads from state t to the next, so there may be T of them or T - 1.
    """

    def __post_init__(self) -> None:
        names = (self.varying,) if isinstance(self.varying, str) else tuple(self.varying)
        for name in names:
            checks.option("each name in varying", name, LINKS)
        object.__setattr__(self, "varying", tuple(name for name in LINKS if name in names))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch, without time. Indexing works on these axes."""
        return checks.batch_shape("", **self._parts().batch_shapes())

    def filter(self, z: Any) -> States:
        """Each state given the z up to its own. `z` is (..., T, q), and NaN is a missing entry."""
        return self._states(z, series.filtered)

    def smooth(self, z: Any) -> States:
        """Each state given all of `z` (..., T, q)."""
        return self._states(z, series.smoothed)

    def log_likelihood(self, z: Any) -> Array:
        """ln p(z) for each series in `z` (..., T, q). It stores no states.

        It is NaN where z has no density, as when an exact observation is already determined.
        """
        return _run(*self._read(z), series.log_likelihood)

    def forecast(self, state: Gaussian, steps: int) -> Gaussian:
        """The `steps` states after `state`, of batch shape (..., steps).

        `observation.predict` of them forecasts z. A transition that varies must have `steps` times.
        """
        steps, parts = checks.whole_number("steps", steps, 0), self._parts(state)
        size = state.dim
        # The observation has no say, whatever its times and its batch.
        unused = jnp.zeros((1, 1, size), state.dtype), _unit(state.dtype)
        parts = parts._replace(observation=unused[0], observation_noise=unused[1])
        series_checks.check_times(parts, steps, f"steps is {steps}", spare=False)
        found = series.forecast(parts, count=steps)
        return self._named(found, parts.initial)

    def sample(self, key: Array, steps: int, shape: int | Sequence[int] = ()) -> Paths:
        """States and observations, of shape (*shape, *batch_shape, steps, p or q)."""
        steps, parts = checks.whole_number("steps", steps, 0), self._parts()
        series_checks.check_times(parts, steps, f"steps is {steps}")
        sizes = *self.batch_shape, steps + 1, sum(parts.observation.shape[-2:])
        parts = parts._replace(initial=rounding.checked_result("a sample", *[parts.initial] * 2))
        normal = noise.normal(key, (*checks.sample_shape(shape), *sizes), parts.transition)
        return Paths(*series.simulated(parts, normal))

    def sample_posterior(self, key: Array, z: Any, shape: int | Sequence[int] = ()) -> Array:
        """Whole paths of the state given `z` (..., T, q), of shape (*shape, ..., T, p)."""
        parts, z = self._read(z)
        sizes = *np.broadcast_shapes(self.batch_shape, z.shape[:-2]), z.shape[-2] + 1
        shape = (*checks.sample_shape(shape), *sizes, parts.initial.dim)
        return _run(parts, z, series.drawn, noise.normal(key, shape, jnp.zeros((), z.dtype)))

    def __getitem__(self, index: Any) -> "StateSpace":
        parts, shape = self._parts(), self.batch_shape
        return self._of(
            batch.select(parts.deepened(len(shape), parts.transition.dtype), shape, index)
        )

    def _parts(self, state: Gaussian | None = None) -> Parts:
        """Checked, and with `state` for the initial one if that is given."""
        initial, found = self.initial if state is None else state, []
        series_checks.check_types(initial, self.transition, self.observation, state is None)
        if state is not None and (
            order := frames.order("state", state.columns, self.initial.columns)
        ):
            initial = state.marginal(order)
        for name in LINKS:
            link: LinearGaussian = getattr(self, name)
            matrix, own = series_checks.link(name, link, initial, name in self.varying)
            found += [matrix, own]
        check_dense(max(found[2].shape[-2:]))
        parts = Parts(initial, *found)
        checks.batch_shape(series_checks.VARYING, **parts.batch_shapes())
        return parts

    def _of(self, parts: Parts) -> "StateSpace":
        """The reverse of `_parts`, with this model's names."""

        def link(name: str, matrix: Array, own: Gaussian) -> LinearGaussian:
            depth, old = len(own.batch_shape) - 1, getattr(self, name)
            if name not in self.varying:
                matrix, own = matrix[..., 0, :, :], jax.tree.map(lambda a: a.squeeze(depth), own)
            names = self.initial.columns if name == "transition" else old.noise.columns or old._rows
            return LinearGaussian(matrix, replace(own, columns=names))

        initial = replace(parts.initial, columns=self.initial.columns)
        links = link("transition", *parts[1:3]), link("observation", *parts[3:])
        return StateSpace(initial, *links, varying=self.varying)

    def _read(self, given: Any) -> tuple[Parts, Array]:
        parts, names = self._parts(), self.observation.noise.columns or self.observation._rows
        types = (a.dtype for a in jax.tree.leaves(parts))
        exact, z = read("z", given, names, *types, point=False)
        z = series_checks.shaped(arguments.refusing_overflow("z", exact, z), parts)
        return series_checks.after_rounding(parts, exact, z), z

    def _states(self, z: Any, method: Any) -> States:
        parts, z = self._read(z)
        states, likelihood = _run(parts, z, method)
        return States(self._named(states, parts.initial), likelihood)

    def _named(self, states: Gaussian, first: Gaussian) -> Gaussian:
        states = rounding.checked_result("the mean", states, first, self.transition.noise)
        return replace(states, columns=self.initial.columns or first.columns)


def _unit(dtype: np.dtype) -> Gaussian:
    return Gaussian.isotropic(np.zeros((1, 1), dtype), np.ones(1, dtype))


@jax.jit
def _gaps(z: Array) -> tuple[Array, Array, Array]:
    """The entries that every series has, whether no series has others, and whether that is all."""
    holes, axes = jnp.isnan(z), tuple(range(z.ndim - 2))
    some = holes.any(axes)
    return ~some, (some == holes.all(axes)).all(), ~some.any()


def _run(parts: Parts, z: Array, method: Any, normal: Array | None = None) -> Any:
    own = parts.covariance_shape()
    shares = math.prod(np.broadcast_shapes(own, z.shape[:-2])) > math.prod(own)
    seen, guess = None, shares and checks.is_traced(z)
    if shares and not guess:
        with jax.ensure_compile_time_eval():
            mask, alike, whole = _gaps(z)
            seen = None if not alike else mask[:1] if whole else mask
    return series.run(parts, z, seen, normal, method=method, guess=guess)
