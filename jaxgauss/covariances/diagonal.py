"""Independent coordinates, in O(p)."""

from abc import abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss.covariances.base import Covariance, embed_diagonal
from jaxgauss.kernels.densities import density, independent, support
from jaxgauss.kernels.moments.scatter import row_factor
from jaxgauss.linalg import rules


def standard_deviation(variance: Array) -> Array:
    """The root of variances (..., k), all NaN if one is invalid. Its slope at 0 is taken as 0."""
    valid = ((variance >= 0) & (variance < jnp.inf)).all(-1, keepdims=True)
    return jnp.where(valid, rules.safe_root(jnp.where(valid, variance, 1)), jnp.nan)


class Independent(Covariance):
    """Every operation of a covariance whose square root is diagonal."""

    @abstractmethod
    def deviation(self) -> Array:
        """The standard deviations, (..., p)."""

    def whiten(self, x: Array, mean: Array) -> Array:
        deviation = self.deviation()
        definite = (deviation > 0).all(-1, keepdims=True)
        return jnp.where(definite, (x - mean) / jnp.where(definite, deviation, 1), jnp.nan)

    def distance(self, x: Array, mean: Array) -> Array:
        return independent.misfit(self.deviation(), x, mean, normalised=False)

    def log_prob(self, x: Array, mean: Array) -> Array:
        if self.deviation().shape != np.broadcast_shapes(x.shape, mean.shape):
            # The logarithms of a shared covariance are taken once.
            return super().log_prob(x, mean)
        misfit = independent.misfit(self.deviation(), x, mean, normalised=True)
        return density.normal_log_density(misfit, jnp.zeros((), x.dtype), x.shape[-1])

    def unwhiten(self, white: Array, mean: Array) -> Array:
        return mean + self.deviation() * white

    def log_determinant(self) -> Array:
        return 2 * rules.logarithm(self.deviation()).sum(-1)

    def variance(self) -> Array:
        return self.deviation() ** 2

    def factor(self) -> Array:
        return embed_diagonal(self.deviation())

    def image(self, matrix: Array) -> Array:
        return row_factor(matrix.mT * self.deviation()[..., None])

    def condition(
        self, mean: Array, values: Array, given: tuple[int, ...]
    ) -> tuple[Array, Covariance]:
        rest = np.delete(np.arange(mean.shape[-1]), given)
        # The values change nothing, but a NaN among them stays visible, as under a full covariance.
        return mean[..., rest] + (0 * values).sum(-1, keepdims=True), self.take(
            tuple(rest.tolist())
        )

    def masked(self, seen: Array) -> "Diagonal":
        return Diagonal(jnp.where(seen == 0, 1, self.deviation()))

    def impute(self, residual: Array, seen: Array) -> tuple[Array, "Diagonal"]:
        return jnp.zeros_like(residual), Diagonal(self.deviation() * (1 - seen))

    def log_prob_on_support(self, x: Array, mean: Array) -> Array:
        fixed = self.deviation() == 0
        regular = Diagonal(jnp.where(fixed, 1, self.deviation()))
        value = regular.log_prob(jnp.where(fixed & ~jnp.isnan(x), mean, x), mean)
        departed = support.off_support(x - mean, abs(x) + abs(mean), 0)
        return support.restricted(value, fixed, x, departed)

    def distance_on_support(self, x: Array, mean: Array) -> Array:
        fixed = self.deviation() == 0
        regular = Diagonal(jnp.where(fixed, 1, self.deviation()))
        return regular.distance(jnp.where(fixed & ~jnp.isnan(x), mean, x), mean)

    def dense(self) -> Array:
        return embed_diagonal(self.variance())

    def precision(self) -> Array:
        ones = jnp.ones_like(self.deviation())
        return embed_diagonal(self.whiten(ones, 0 * ones) ** 2)

    def principal_axes(self) -> tuple[Array, Array]:
        variance = self.variance()
        order = jnp.argsort(variance, axis=-1, descending=True)
        axes = embed_diagonal(1 + 0 * variance)
        return jnp.take_along_axis(variance, order, -1), jnp.take_along_axis(
            axes, order[..., None, :], -1
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Diagonal(Independent):
    """Σ = diag(scale²), with `scale` of shape (..., p)."""

    name = "diagonal"
    scale: Array

    def parameters(self) -> dict[str, Array]:
        return {"variance": self.scale**2}

    def deviation(self) -> Array:
        # An optimiser may have stepped past zero.
        return abs(self.scale)

    def take(self, kept: tuple[int, ...]) -> "Diagonal":
        return Diagonal(self.scale[..., np.array(kept)])
