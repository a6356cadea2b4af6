"""What a covariance structure supplies, and what follows from that."""

from abc import ABC, abstractmethod
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels.densities import density, support
from jaxgauss.kernels.factors import factor, spectrum

DENSE_SIZE = 32_768
"""The largest dense covariance. One more row and it has over 2**30 entries."""


def check_dense(size: int) -> None:
    if size > DENSE_SIZE:
        raise ValueError(
            f"a dense covariance of dimension {size:,} is above the limit of {DENSE_SIZE:,};"
            " use a structured form (Gaussian.diagonal, Gaussian.isotropic, Gaussian.low_rank, or"
            " those values of covariance in fit), or take a marginal first"
        )


class Covariance(ABC):
    """A batch of covariances, held as square roots S with Σ = S Sᵀ.

    Array arguments have as many batch axes as the covariance, and broadcast against it.
    """

    name: ClassVar[str]

    @abstractmethod
    def parameters(self) -> dict[str, Array]:
        """The arguments, other than the mean, from which its factory builds it."""

    @abstractmethod
    def whiten(self, x: Array, mean: Array) -> Array:
        """S⁻¹ (x - mean), or NaN if Σ is singular."""

    @abstractmethod
    def unwhiten(self, white: Array, mean: Array) -> Array:
        """mean + S white."""

    @abstractmethod
    def log_determinant(self) -> Array:
        """ln det Σ."""

    @abstractmethod
    def variance(self) -> Array:
        """The diagonal of Σ."""

    @abstractmethod
    def factor(self) -> Array:
        """S as a dense, canonical lower triangle."""

    @abstractmethod
    def take(self, kept: tuple[int, ...]) -> "Covariance":
        """The covariance of the coordinates in `kept`, in that order."""

    @abstractmethod
    def image(self, matrix: Array) -> Array:
        """The dense factor of matrix Σ matrixᵀ."""

    @abstractmethod
    def condition(
        self, mean: Array, values: Array, given: tuple[int, ...]
    ) -> tuple[Array, "Covariance"]:
        """The mean and covariance of the other coordinates, when those in `given` are `values`."""

    @abstractmethod
    def masked(self, seen: Array) -> "Covariance":
        """Σ with the coordinates where `seen` is 0 made independent, with variance 1."""

    @abstractmethod
    def impute(self, residual: Array, seen: Array) -> tuple[Array, "Covariance"]:
        """The mean's shift and the covariance, given `residual` where `seen` is 1."""

    def root(self) -> Array:
        """`factor` as a kernel may take it, which can save a copy. See `factors.triangles`."""
        return self.factor()

    def sources(self, size: int) -> int:
        """How many standard normal numbers `unwhiten` takes."""
        return size

    def masked_log_prob(self, x: Array, mean: Array, seen: Array) -> Array:
        return self.masked(seen).log_prob(x, mean)

    def log_prob_on_support(self, x: Array, mean: Array) -> Array:
        return support.log_prob(self.factor(), x, mean)

    def distance_on_support(self, x: Array, mean: Array) -> Array:
        """The squared Mahalanobis distance under the pseudo-inverse."""
        return support.distance(self.factor(), x, mean)

    def distance(self, x: Array, mean: Array) -> Array:
        """The squared Mahalanobis distance."""
        return (self.whiten(x, mean) ** 2).sum(-1)

    def log_prob(self, x: Array, mean: Array) -> Array:
        log_det = self.log_determinant()
        return density.normal_log_density(self.distance(x, mean), log_det, mean.shape[-1])

    def dense(self) -> Array:
        return factor.covariance(self.root())

    def precision(self) -> Array:
        return factor.precision(self.root())

    def principal_axes(self) -> tuple[Array, Array]:
        return spectrum.principal_axes(self.factor())


def embed_diagonal(entries: Array) -> Array:
    check_dense(entries.shape[-1])
    eye = jnp.eye(entries.shape[-1], dtype=entries.dtype)
    return entries[..., None] * eye[(None,) * (entries.ndim - 1)]
