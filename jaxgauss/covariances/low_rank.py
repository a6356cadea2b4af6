"""A few shared factors on top of independent noise, in O(p r²)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss.covariances.base import Covariance, check_dense, embed_diagonal
from jaxgauss.covariances.diagonal import Diagonal
from jaxgauss.kernels.densities import density, low_rank, maps
from jaxgauss.kernels.densities.maps import times
from jaxgauss.kernels.factors import ridge
from jaxgauss.kernels.updates import regression, update
from jaxgauss.linalg import matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LowRank(Covariance):
    """Σ = diag(scale²) + loadings loadingsᵀ: y = loadings u + scale · e, with u of length r.

    To see some coordinates is to regress them on u, so that is how it conditions.
    """

    name = "low_rank"
    scale: Array
    loadings: Array

    def parameters(self) -> dict[str, Array]:
        return {"variance": self.scale**2, "loadings": self.loadings}

    def _identity(self) -> Array:
        return embed_diagonal(jnp.ones_like(self.loadings[..., 0, :]))

    def _terms(self, x: Array, mean: Array) -> tuple[Array, Array]:
        return low_rank.terms(self.loadings, abs(self.scale), x, mean)

    def whiten(self, x: Array, mean: Array) -> Array:
        return low_rank.whiten(self.loadings, abs(self.scale), x, mean)

    def sources(self, size: int) -> int:
        return size + self.loadings.shape[-1]

    def unwhiten(self, white: Array, mean: Array) -> Array:
        own, common = jnp.split(white, [mean.shape[-1]], axis=-1)
        return maps.affine(self.loadings, common, mean + self.scale * own)

    def log_determinant(self) -> Array:
        return self._terms(0 * self.scale, 0 * self.scale)[1]

    def distance(self, x: Array, mean: Array) -> Array:
        distance, log_det = self._terms(x, mean)
        return jnp.where(jnp.isfinite(log_det), distance, jnp.nan)

    def log_prob(self, x: Array, mean: Array) -> Array:
        distance, log_det = self._terms(x, mean)
        return density.normal_log_density(distance, log_det, mean.shape[-1])

    def variance(self) -> Array:
        return self.scale**2 + (self.loadings**2).sum(-1)

    def factor(self) -> Array:
        check_dense(self.scale.shape[-1])
        return ridge.factor(self.loadings, abs(self.scale), jnp.ones((), self.scale.dtype))

    def take(self, kept: tuple[int, ...]) -> "LowRank":
        return LowRank(self.scale[..., np.array(kept)], self.loadings[..., np.array(kept), :])

    def image(self, matrix: Array) -> Array:
        own = Diagonal(self.scale).image(matrix)
        return update.predict(matmul(matrix, self.loadings), self._identity(), own)

    def _given(self, seen: "LowRank", residual: Array) -> tuple[Array, "LowRank"]:
        prior = (
            seen.loadings,
            seen._identity(),
            abs(seen.scale),
            jnp.zeros_like(seen.loadings[..., 0, :]),
        )
        root, common, *_ = regression.posterior(*prior, residual)
        return times(self.loadings, common), LowRank(self.scale, matmul(self.loadings, root))

    def condition(
        self, mean: Array, values: Array, given: tuple[int, ...]
    ) -> tuple[Array, "LowRank"]:
        rest = np.delete(np.arange(mean.shape[-1]), given)
        residual = values - mean[..., np.array(given)]
        shift, covariance = self.take(tuple(rest.tolist()))._given(self.take(given), residual)
        return mean[..., rest] + shift, covariance

    def masked(self, seen: Array) -> "LowRank":
        return LowRank(jnp.where(seen == 0, 1, self.scale), self.loadings * seen[..., None])

    def impute(self, residual: Array, seen: Array) -> tuple[Array, "LowRank"]:
        hidden = LowRank(self.scale * (1 - seen), self.loadings * (1 - seen[..., None]))
        return hidden._given(self.masked(seen), residual)
