"""How far one Gaussian is from another."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.covariances import Covariance, Full, Isotropic, LowRank
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import batch
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.kernels.distances import divergence, divergence_low_rank, transport


def kl_divergence(a: Gaussian, b: Gaussian) -> Array:
    """KL(a ‖ b) = ½ (tr Σb⁻¹Σa - p - ln det Σb⁻¹Σa + δᵀ Σb⁻¹ δ) in nats, δ = a.mean - b.mean.

    The batches broadcast, and give the result's shape. It costs O(p) between diagonal or isotropic
    covariances, O(p r²) if one or both have low rank instead, and O(p³) if either is full.

    It is infinite if the supports differ, as when only one Gaussian is singular.
    """
    return _kl_divergence(a, _matched(a, b))


def wasserstein(a: Gaussian, b: Gaussian) -> Array:
    """The 2-Wasserstein distance, the root of |δ|² + tr(Σa + Σb - 2 (Σb^½ Σa Σb^½)^½).

    δ = a.mean - b.mean. The batches broadcast, and give the result's shape. It costs O(p) between
    diagonal or isotropic covariances, and O(p³) otherwise. Either Gaussian may be singular.

    Like |x|, it has no derivative where it is zero; there its derivatives are taken as zero.
    """
    return _wasserstein(a, _matched(a, b))


def _matched(a: Any, b: Any) -> Gaussian:
    """`b`, checked against `a` and with its columns in the same order."""
    for name, value in {"a": a, "b": b}.items():
        if not isinstance(value, Gaussian):
            raise TypeError(
                f"{name} must be a Gaussian, but is a {type(value).__name__};"
                " build one with Gaussian.from_cov, or take the model of a fit"
            )
    order = frames.order("b", b.columns, a.columns)
    if a.dim != b.dim:
        raise ValueError(
            f"a and b must have the same dimension, but have {a.dim} and {b.dim};"
            " marginal keeps the coordinates that they share"
        )
    checks.batch_shape(
        "; to compare every pair, pass a[:, None] and b", a=a.batch_shape, b=b.batch_shape
    )
    return b if order is None else b.marginal(order)


def _deviation(structure: Independent) -> Array:
    """The standard deviations (..., p), or (..., 1) if they are all alike."""
    return structure.scale[..., None] if isinstance(structure, Isotropic) else structure.deviation()


def _as_low_rank(structure: Covariance) -> LowRank:
    if isinstance(structure, LowRank):
        return structure
    assert isinstance(structure, Independent)
    return LowRank(structure.deviation(), jnp.zeros_like(structure.deviation())[..., None])


@batch.program(None, None)
def _kl_divergence(a: Gaussian, b: Gaussian) -> Array:
    first, second, means = a.structure, b.structure, (a.mean, b.mean)
    if isinstance(first, Independent) and isinstance(second, Independent):
        return divergence.independent(_deviation(first), _deviation(second), *means)
    if not isinstance(first, Full) and not isinstance(second, Full):
        one, other = _as_low_rank(first), _as_low_rank(second)
        # The low-rank method treats twice the rank in coordinates densely, so it needs more.
        if a.dim > 4 * max(one.loadings.shape[-1], other.loadings.shape[-1]):
            return divergence_low_rank.divergence(
                one.scale, other.scale, one.loadings, other.loadings, *means
            )
    return divergence.full(first.root(), second.root(), *means)


@batch.program(None, None)
def _wasserstein(a: Gaussian, b: Gaussian) -> Array:
    first, second = a.structure, b.structure
    if isinstance(first, Independent) and isinstance(second, Independent):
        alike = isinstance(first, Isotropic) and isinstance(second, Isotropic)
        shape = transport.squared_gap(_deviation(first), _deviation(second))
        return transport.length(a.mean - b.mean, shape * (a.dim if alike else 1))
    return transport.full(first.root(), second.root(), a.mean, b.mean)
