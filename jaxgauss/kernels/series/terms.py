"""What each step over a series reads and carries."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.densities.density import normal_log_density
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.kernels.moments.merge import accumulated
from jaxgauss.kernels.updates import masked
from jaxgauss.linalg import diagonal, product, rules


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
    """1 or 0 for each entry of z. Without it z is a matrix (1, q), as its gaps change factors."""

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

    @property
    def total(self) -> Array:
        """The log-likelihood of each series in a batch."""
        return self.likelihood[0][..., 0]

    def with_evidence(self, distance: Array, log_det: Array, terms: Terms) -> tuple[Array, Array]:
        evidence = normal_log_density(distance, log_det, terms.seen.sum())
        return accumulated(self.likelihood, evidence[:, None])

    def is_diffuse(self, terms: Terms) -> Array:
        """Whether rounding its largest directions could pass for information."""
        reach = rules.nonzero((terms.observation**2).sum())
        noise = (diagonal(terms.observation_noise) ** 2).min() / reach + (
            terms.transition_noise**2
        ).sum()
        return lax.stop_gradient((self.lower**2).sum() * rules.rounding(noise) > 40 * noise)
