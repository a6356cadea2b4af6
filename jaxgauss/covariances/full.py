"""Any covariance."""

from dataclasses import dataclass

import jax
from jax import Array

from jaxgauss.covariances.base import Covariance
from jaxgauss.kernels.densities import density, maps
from jaxgauss.kernels.factors import factor, triangles
from jaxgauss.kernels.updates import masked, update


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Full(Covariance):
    """Σ = L Lᵀ, with L (..., p, p) as `factors.triangles` reads it."""

    name = "full"
    lower: Array

    def parameters(self) -> dict[str, Array]:
        return {"lower": self.factor()}

    def whiten(self, x: Array, mean: Array) -> Array:
        return density.whiten(self.lower, x, mean) * triangles.signs(self.lower)

    def unwhiten(self, white: Array, mean: Array) -> Array:
        return maps.unwhiten(self.lower, white, mean)

    def log_determinant(self) -> Array:
        return factor.log_determinant(self.lower)

    def variance(self) -> Array:
        return factor.variance(triangles.lower_part(self.lower))

    def factor(self) -> Array:
        return triangles.canonical(self.lower)

    def root(self) -> Array:
        return self.lower

    def take(self, kept: tuple[int, ...]) -> "Full":
        return Full(update.marginal(self.lower, kept))

    def image(self, matrix: Array) -> Array:
        return update.predict(matrix, self.lower)

    def condition(self, mean: Array, values: Array, given: tuple[int, ...]) -> tuple[Array, "Full"]:
        lower, mean = update.condition(self.lower, mean, values, given)
        return mean, Full(lower)

    def masked(self, seen: Array) -> "Full":
        return Full(masked.marginal(self.lower, seen))

    def impute(self, residual: Array, seen: Array) -> tuple[Array, "Full"]:
        lower, shift = masked.impute(self.lower, seen, residual)
        return shift, Full(lower)

    def masked_log_prob(self, x: Array, mean: Array, seen: Array) -> Array:
        return masked.log_prob(self.lower, seen, x, mean)

    def distance(self, x: Array, mean: Array) -> Array:
        return density.distance(self.lower, x, mean)

    def log_prob(self, x: Array, mean: Array) -> Array:
        return density.log_prob(self.lower, x, mean)
