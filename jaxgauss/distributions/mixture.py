"""A batch of Gaussian mixtures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.distributions import batch, limits
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.algebra.rules import along


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """Σ weights[j] · components[j], over the last batch axis of `components`, of length k.

    Methods take the arguments of their namesakes on `Gaussian`, and cost k times as much.
    """

    weights: Array
    """(*batch_shape, k), adding up to 1."""
    components: Gaussian
    """With the batch shape (*batch_shape, k)."""

    @classmethod
    def from_weights(cls, weights: Any, components: Gaussian) -> "Mixture":
        """`weights` (..., k) are scaled to add up to 1."""
        if not isinstance(components, Gaussian) or not components.batch_shape:
            raise TypeError(
                f"components must be one Gaussian whose last batch axis is k, not {components!r}"
            )
        (weights,) = checks.as_floats(components.dtype, weights=weights)
        weights = checks.as_vector("weights", weights, components.batch_shape[-1])
        checks.batch_shape(weights=weights.shape[:-1], components=components.batch_shape[:-1])
        mixture, invalid = _normalised(weights, components)
        if not checks.is_traced(mixture):
            checks.refuse("weights", {"are negative, not finite or all zero": invalid})
        return mixture

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch. Indexing works on these axes."""
        return self.weights.shape[:-1]

    @property
    def dim(self) -> int:
        """The number of coordinates, p."""
        return self.components.dim

    @property
    def dtype(self) -> np.dtype:
        """Float32 or float64."""
        return self.components.dtype

    @property
    def mean(self) -> Array:
        """The weighted mean of the components' means."""
        return _moments(self, second=False)

    @property
    def cov(self) -> Array:
        """The mean of the components' covariances, plus the covariance of their means."""
        return _moments(self, second=True)

    def log_prob(self, x: Any, *, observed: Any = None) -> Array:
        """ln f(x). With `observed`, that of the observed entries alone."""
        x = checks.as_points(x, self)
        return _log_prob(self, x, checks.as_mask(observed, x, self))

    def score_samples(self, x: Any) -> Array:
        """ln f of each row of `x` (..., n, p): each mixture scores its own dataset."""
        return _score_samples(self, checks.as_datasets(x, self))

    def responsibilities(self, x: Any, *, observed: Any = None) -> Array:
        """The probability (..., k) that each component gave `x`. Broadcasts like `log_prob`."""
        x = checks.as_points(x, self)
        return _responsibilities(self, x, checks.as_mask(observed, x, self))

    def cdf(self, x: Any, *, lower: Any = None, **accuracy: Any) -> Array:
        """P(lower < y ≤ x), the weighted sum of the components' probabilities."""
        low, high = (limit[..., None, :] for limit in limits.box(x, lower, self))
        return _average(self.weights, self.components.cdf(high, lower=low, **accuracy))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draws (*shape, *batch_shape, p), differentiable in the components but not the weights."""
        return _sample(self, key, checks.sample_shape(shape))

    def affine(self, A: Any, b: Any = 0) -> "Mixture":
        """The mixture of A y + b."""
        matrix, offset = checks.as_floats(self.dtype, A=A, b=b)
        checks.map_rows("A", matrix, self.dim)
        offset = offset[..., None, :] if offset.ndim else offset
        return _normalised(self.weights, self.components.affine(matrix[..., None, :, :], offset))[0]

    def marginal(self, indices: Any) -> "Mixture":
        """The mixture of the coordinates in `indices`, in that order."""
        return Mixture(self.weights, self.components.marginal(indices))

    def condition(self, indices: Any, values: Any) -> "Mixture":
        """Each component is conditioned, and reweighted by how well it explains `values`."""
        given = checks.coordinates(indices, self.dim)
        (values,) = checks.as_floats(self.dtype, values=values)
        values = checks.as_vector("values", values, len(given), "; give one for each index")
        components = self.components.condition(given, values[..., None, :])
        weights = self.marginal(given).responsibilities(values) if given else self.weights
        return _normalised(weights, components)[0]

    def impute(self, x: Any) -> "Mixture":
        """The mixture of all coordinates, given the entries of `x` that are not NaN."""
        x = checks.as_points(x, self)
        weights = self.responsibilities(x, observed=~jnp.isnan(x))
        return Mixture(weights, self.components.impute(x[..., None, :]))

    def broadcast(self) -> "Mixture":
        """The same batch with each shared covariance repeated, for `vmap`."""
        return Mixture(self.weights, self.components.broadcast())

    def __getitem__(self, index: Any) -> "Mixture":
        return batch.select(self, self.batch_shape, index)

    def __repr__(self) -> str:
        if not getattr(self.weights, "shape", ()):
            return f"Mixture(weights={self.weights!r}, components={self.components!r})"
        return (
            f"Mixture({self.weights.shape[-1]} {self.components.structure.name},"
            f" batch_shape={self.batch_shape}, dim={self.dim}, dtype={self.dtype})"
        )


@jax.jit
def _normalised(weights: Array, components: Gaussian) -> tuple[Mixture, Array]:
    total = weights.sum(-1, keepdims=True)
    valid = (weights >= 0).all(-1, keepdims=True) & (total > 0) & (total < jnp.inf)
    shape = np.broadcast_shapes(weights.shape, components.batch_shape)
    components = batch.deepen(components, len(shape) - len(components.batch_shape))
    components = Gaussian(batch.spread(components.mean, shape), components.structure)
    weights = jnp.broadcast_to(jnp.where(valid, weights / total, jnp.nan), shape)
    components = jax.tree.map(lambda leaf: leaf.astype(weights.dtype), components)
    return Mixture(weights, components), ~valid[..., 0]


@batch.program(None)
def _moments(mixture: Mixture, *, second: bool) -> Array:
    weights, means = mixture.weights[..., None], mixture.components.mean
    means = jnp.where(weights == 0, jnp.nan_to_num(means), means)
    first = lax.stop_gradient(jnp.take_along_axis(means, weights.argmax(-2)[..., None], -2))
    # Measuring from one of the means keeps a coordinate on which they agree exact.
    offset = (weights * (means - first)).sum(-2, keepdims=True)
    if not second:
        return (first + offset)[..., 0, :]
    gaps = (means - first) - offset
    return (weights[..., None] * mixture.components.cov).sum(-3) + matmul((weights * gaps).mT, gaps)


@jax.jit
def _average(weights: Array, values: Array) -> Array:
    weights = jnp.broadcast_to(weights.astype(values.dtype), values.shape)
    return (weights * jnp.where((weights == 0) & jnp.isnan(values), 0, values)).sum(-1)


@batch.over_datasets
def _score_samples(mixture: Mixture, x: Array) -> Array:
    return _log_prob(batch.with_row_axis(mixture), x, None)


def _over_components(step: Callable[..., Any], state: Any, mixture: Mixture) -> Any:
    """A scan of `step(state, index, component)`, so that only one is at work at a time."""
    axis, count = len(mixture.batch_shape), mixture.weights.shape[-1]

    def advance(state: Any, index: Array) -> Any:
        pick = partial(lax.dynamic_index_in_dim, index=index, axis=axis, keepdims=False)
        return step(state, index, jax.tree.map(pick, mixture.components))

    return lax.scan(advance, state, jnp.arange(count))


def _scores(mixture: Mixture, x: Array, seen: Array | None) -> Array:
    """With the components on the first axis, along which sums are fast."""
    observed = None if seen is None else seen != 0
    numbers = math.prod(np.broadcast_shapes(x.shape[:-1], mixture.batch_shape)) * mixture.dim
    shared = numbers // max(math.prod(mixture.batch_shape), 1)
    total = numbers * mixture.weights.shape[-1]
    if total > routes.MIXTURE_NUMBERS or shared > routes.COMPONENT_NUMBERS:
        return _over_components(
            lambda *a: (None, a[2].log_prob(x, observed=observed)), None, mixture
        )[1]
    observed = None if observed is None else observed[..., None, :]
    return jnp.moveaxis(mixture.components.log_prob(x[..., None, :], observed=observed), -1, 0)


def _terms(weights: Array, scores: Array) -> tuple[Array, Array]:
    """weights · exp(scores - peak), and the peak. A weight of zero keeps its gradient."""
    weights = jnp.moveaxis(weights.astype(scores.dtype), -1, 0)
    peak = along(lax.stop_gradient(jnp.where(weights == 0, -jnp.inf, scores)), 0, add=False)
    peak = lax.optimization_barrier(jnp.where(peak == -jnp.inf, 0, peak))
    gap = scores - peak[None]
    unused = jnp.minimum(jnp.where(jnp.isnan(gap), -jnp.inf, gap), 80)
    return weights * jnp.exp(jnp.where(weights == 0, unused, gap)), peak


@batch.program(None, 1, 1)
def _log_prob(mixture: Mixture, x: Array, observed: Array | None) -> Array:
    terms, peak = _terms(mixture.weights, _scores(mixture, x, observed))
    return jnp.log(along(terms, 0)) + peak


@batch.program(None, 1, 1)
def _responsibilities(mixture: Mixture, x: Array, observed: Array | None) -> Array:
    terms = lax.optimization_barrier(_terms(mixture.weights, _scores(mixture, x, observed))[0])
    return jnp.moveaxis(terms / lax.optimization_barrier(along(terms, 0))[None], 0, -1)


@partial(jax.jit, static_argnums=2)
def _sample(mixture: Mixture, key: Array, shape: tuple[int, ...]) -> Array:
    choice_key, noise_key = jax.random.split(key)
    full = shape + mixture.batch_shape
    edges = batch.deepen(jnp.cumsum(mixture.weights, -1), len(shape))
    position = jax.random.uniform(choice_key, (*full, 1), mixture.dtype) * edges[..., -1:]
    chosen = jnp.where(
        jnp.isnan(position), -1, (edges[..., :-1] <= position).sum(-1, keepdims=True)
    )

    def step(draws: Array, index: Array, component: Gaussian) -> tuple[Array, None]:
        return jnp.where(chosen == index, component.sample(noise_key, shape), draws), None

    return _over_components(step, jnp.full((*full, mixture.dim), jnp.nan, mixture.dtype), mixture)[
        0
    ]
