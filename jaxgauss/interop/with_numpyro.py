"""NumPyro's distributions: ours behind its interface, and its own classes in both directions."""

from typing import Any

import numpy as np
from jax import Array
from numpyro import distributions as dist

from jaxgauss import checks
from jaxgauss.covariances import LowRank
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import batch
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture


class Adapter(dist.Distribution):
    """A `Gaussian` or a `Mixture` as a NumPyro distribution."""

    pytree_data_fields = ("model",)

    def __init__(self, model: Gaussian | Mixture) -> None:
        self.model = model
        # NumPyro's stored shapes go stale under `vmap` and `scan`, so they are read off the model.
        super().__init__()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.model.batch_shape

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self.model.dim,)

    @property
    def support(self) -> Any:
        return dist.constraints.real_vector

    @property
    def has_rsample(self) -> bool:
        return isinstance(self.model, Gaussian)

    @property
    def mean(self) -> Array:
        return self.model.mean

    @property
    def variance(self) -> Array:
        if isinstance(self.model, Gaussian):
            return self.model.variance
        parts = self.model.components
        spread = parts.variance + (parts.mean - self.mean[..., None, :]) ** 2
        return (self.model.weights[..., None] * spread).sum(-2)

    @property
    def covariance_matrix(self) -> Array:
        return self.model.cov

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.model.sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.model.log_prob(value)

    def entropy(self) -> Array:
        if isinstance(self.model, Mixture):
            raise NotImplementedError("a mixture's entropy has no closed form")
        return self.model.entropy()


def native(model: Gaussian | Mixture) -> dist.Distribution:
    if isinstance(model, Mixture):
        return dist.MixtureSameFamily(dist.Categorical(model.weights), native(model.components))
    structure = model.structure
    if isinstance(structure, LowRank):
        _refuse_degenerate(structure.scale)
        return dist.LowRankMultivariateNormal(model.mean, structure.loadings, structure.scale**2)
    if isinstance(structure, Independent):
        _refuse_degenerate(structure.spread())
        return dist.Normal(model.mean, structure.spread()).to_event(1)
    _refuse_degenerate(structure.factor().diagonal(0, -2, -1))
    return dist.MultivariateNormal(model.mean, scale_tril=structure.factor())


def _refuse_degenerate(scales: Array) -> None:
    if not checks.is_traced(scales):
        cause = "has a variance that is zero or NaN, which NumPyro's own classes do not take,"
        checks.refuse("model", {cause: ~(np.asarray(scales) > 0).all(-1)})


def _expanded(model: Any, shape: tuple[int, ...]) -> Any:
    """`model` over the batch `shape`, with its covariances still shared."""
    model = batch.deepen(model, len(shape) - len(model.batch_shape))
    if isinstance(model, Mixture):
        return Mixture.from_logits(batch.spread(model.log_weights, shape), model.components)
    return Gaussian(batch.spread(model.mean, shape), model.structure)


def read(given: Any) -> Any:
    if isinstance(given, Adapter):
        return given.model
    if isinstance(given, dist.ExpandedDistribution):
        return _expanded(read(given.base_dist), given.batch_shape)
    if isinstance(given, dist.MixtureSameFamily):
        weights = given.mixing_distribution.probs
        return Mixture.from_weights(weights, read(given.component_distribution))
    if isinstance(given, dist.MultivariateNormal):
        return Gaussian.from_cholesky(given.mean, given.scale_tril)
    if isinstance(given, dist.LowRankMultivariateNormal):
        return Gaussian.low_rank(given.loc, given.cov_diag, given.cov_factor)
    if isinstance(given, dist.Normal):
        return Gaussian.diagonal(given.mean[..., None], given.variance[..., None])
    if isinstance(given, dist.Independent) and len(given.event_shape) == 1:
        base = given.base_dist
        base = base.base_dist if isinstance(base, dist.ExpandedDistribution) else base
        if isinstance(base, dist.Normal):
            return Gaussian.diagonal(given.mean, base.variance)
    raise TypeError(
        "distribution must be NumPyro's Normal (with at most one event axis), MultivariateNormal,"
        f" LowRankMultivariateNormal or a MixtureSameFamily of those, but is {given!r}"
    )
