"""NumPyro's distributions: ours behind its interface, and its own classes in both directions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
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
    pytree_aux_fields = ("expansion",)

    def __init__(self, model: Gaussian | Mixture, expansion: tuple[int, ...] = ()) -> None:
        """`expansion` is a batch shape against which the model's own broadcasts."""
        self.model, self.expansion = model, expansion
        # NumPyro's stored shapes go stale under `vmap` and `scan`, so they are read off the model.
        super().__init__()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.model.batch_shape, self.expansion)

    def expand(self, batch_shape: Sequence[int]) -> "Adapter":
        # NumPyro's own wrapper finds the time axis of a `scan` from how stale its base's shape is,
        # so it cannot hold an adapter. Axes of size 1 keep the places of the new ones instead.
        own, shape = self.batch_shape, tuple(batch_shape)
        if len(shape) < len(own) or not all(
            old in (1, new) for old, new in zip(own[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(f"the batch shape {own} cannot be expanded to {shape}")
        if shape == own:
            return self
        return Adapter(batch.deepen(self.model, len(shape) - len(self.model.batch_shape)), shape)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> dist.Distribution:
        count = reinterpreted_batch_ndims
        count = len(self.batch_shape) if count is None else count
        return _Event(self, count) if count else self

    def _over_batch(self, values: Array, core: int) -> Array:
        """`values`, whose last `core` axes are not batch axes, over the whole batch."""
        shape = np.broadcast_shapes(values.shape, self.batch_shape + (1,) * core)
        return jnp.broadcast_to(values, shape)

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
        return self._over_batch(self.model.mean, 1)

    @property
    def variance(self) -> Array:
        if isinstance(self.model, Gaussian):
            return self._over_batch(self.model.variance, 1)
        parts = self.model.components
        second_moment = parts.variance + (parts.mean - self.model.mean[..., None, :]) ** 2
        return self._over_batch((self.model.weights[..., None] * second_moment).sum(-2), 1)

    @property
    def covariance_matrix(self) -> Array:
        return self._over_batch(self.model.cov, 2)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return _expanded(self.model, self.batch_shape).sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self._over_batch(self.model.log_prob(value), 0)

    def entropy(self) -> Array:
        if isinstance(self.model, Mixture):
            raise NotImplementedError("a mixture's entropy has no closed form")
        return self._over_batch(self.model.entropy(), 0)


class _Event(dist.Independent):
    """Reads its batch shape off the adapter. After a `scan`, NumPyro's own drops an axis of it."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.base_dist.batch_shape[: -self.reinterpreted_batch_ndims]


def native(model: Gaussian | Mixture) -> dist.Distribution:
    if isinstance(model, Mixture):
        # NumPyro refuses a logit of -inf.
        logits = jnp.maximum(model.log_weights, jnp.finfo(model.dtype).min)
        return dist.MixtureSameFamily(dist.CategoricalLogits(logits), native(model.components))
    structure = model.structure
    if isinstance(structure, LowRank):
        _refuse_degenerate(structure.scale)
        return dist.LowRankMultivariateNormal(model.mean, structure.loadings, structure.scale**2)
    if isinstance(structure, Independent):
        _refuse_degenerate(structure.deviation())
        return dist.Normal(model.mean, structure.deviation()).to_event(1)
    _refuse_degenerate(structure.factor().diagonal(0, -2, -1))
    return dist.MultivariateNormal(model.mean, scale_tril=structure.factor())


def _refuse_degenerate(scales: Array) -> None:
    if not checks.is_traced(scales):
        cause = "has a variance that is zero or NaN, which NumPyro's own classes do not take,"
        checks.refuse("model", {cause: ~(np.asarray(scales) > 0).all(-1)})


def _expanded(model: Any, shape: tuple[int, ...]) -> Any:
    """`model` over the batch `shape`, with its covariances still shared."""
    if model.batch_shape == shape:
        return model
    model = batch.deepen(model, len(shape) - len(model.batch_shape))
    if isinstance(model, Mixture):
        return Mixture.from_logits(batch.broadcast(model.log_weights, shape), model.components)
    return Gaussian(batch.broadcast(model.mean, shape), model.structure)


def read(given: Any) -> Any:
    if isinstance(given, Adapter):
        return _expanded(given.model, given.batch_shape)
    if isinstance(given, dist.ExpandedDistribution):
        return _expanded(read(given.base_dist), given.batch_shape)
    if isinstance(given, dist.MixtureSameFamily):
        mixing, components = given.mixing_distribution, read(given.component_distribution)
        if isinstance(mixing, dist.CategoricalLogits):
            return Mixture.from_logits(mixing.logits, components)
        return Mixture.from_weights(mixing.probs, components)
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
