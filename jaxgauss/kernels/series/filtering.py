"""One step of a Kalman filter in square-root form: the update by z, and then the prediction."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.densities.density import normal_log_density
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.kernels.moments.merge import accumulated
from jaxgauss.kernels.updates import masked, observe, update
from jaxgauss.linalg import product


class Terms(NamedTuple):
    """The model and the data at one time. Each is among the rows of a scan, or else fixed."""

    transition: Any = None
    transition_noise: Any = None
    transition_offset: Any = None
    observation: Any = None
    observation_noise: Any = None
    observation_offset: Any = None
    z: Any = None
    seen: Any = None
    """1 or 0 for each entry of z. Without it z is a matrix (1, q), since its gaps change factors."""

    def completed(self, fixed: "Terms") -> "Terms":
        """With what is `fixed`, and with zeros in z where it is missing."""
        own = Terms(*(b if a is None else a for a, b in zip(self, fixed, strict=True)))
        seen = (~jnp.isnan(own.z)).astype(own.z.dtype) if own.seen is None else own.seen
        return own._replace(
            transition_noise=lower_part(own.transition_noise),
            observation_noise=lower_part(own.observation_noise),
            z=jnp.where(seen == 0, 0, own.z),
            seen=seen,
        )

    def residual(self, mean: Array) -> Array:
        """(q, n), and zero where z is missing."""
        residual = (self.z - self.observation_offset).T - product(self.observation, mean.T)
        return jnp.where(self.seen.T == 0, 0, residual)

    def sensor(self, independent: bool) -> tuple[Array, Array]:
        """The matrix and the noise, in which a missing entry is unit noise that says nothing."""
        noise, missing = self.observation_noise, self.seen.T == 0
        if independent:
            noise = jnp.where(missing, linalg.identity(noise), noise)
        else:
            noise = repair(missing.any(), lambda: masked.seen_part(noise, self.seen), noise)
        return jnp.where(missing, 0, self.observation), noise

    def moved(self, mean: Array) -> Array:
        return product(mean, self.transition.T) + self.transition_offset


class State(NamedTuple):
    """The Gaussian of the state given all earlier z, and their log-likelihood."""

    mean: Array
    lower: Array
    likelihood: tuple[Array, Array]
    """With what rounding took from it."""

    def with_evidence(self, distance: Array, log_det: Array, terms: Terms) -> tuple[Array, Array]:
        evidence = normal_log_density(distance, log_det, terms.seen.sum())
        return accumulated(self.likelihood, evidence[:, None])


def step(state: State, fixed: Terms, row: Terms, *, independent: bool) -> tuple[State, Any]:
    """Gives the filtered mean and factor. An `independent` observation noise is diagonal."""
    terms = row.completed(fixed)
    matrix, noise = terms.sensor(independent)
    joint = update.joint(matrix, state.lower, noise)
    found = observe.update(*joint, terms.residual(state.mean))
    mean = state.mean + found.shift.T
    ahead = roots.factor(update.image(terms.transition, found.lower, terms.transition_noise))
    total = state.with_evidence(found.distance, found.log_determinant, terms)
    return State(terms.moved(mean), ahead, total), (mean, found.lower)
