"""A batch of Gaussian mixtures."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import checks
from jaxgauss.checks import narrowing
from jaxgauss.distributions import arguments, batch, construction, probability, rounding
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.log_weights import log_average, log_shares, logarithm, shares
from jaxgauss.engine import buffers, thresholds
from jaxgauss.linalg import matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """Σ weights[j] · components[j], over the last batch axis of `components`, of length k.

    Methods take the arguments of their namesakes on `Gaussian`, and cost k times as much.
    """

    log_weights: Array
    """(*batch_shape, k). Only their differences count, so an optimiser may step on them freely."""
    components: Gaussian
    """With the batch shape (*batch_shape, k)."""

    def __new__(cls, *fields: Any, **named: Any) -> "Mixture":
        # JAX rebuilds trees by keyword, so only a user's own call is looked at.
        if "weights" in named or (fields and _are_weights(fields[0])):
            raise TypeError(
                "build a Mixture with Mixture.from_weights(weights, components) or"
                " Mixture.from_logits(logits, components), and not with Mixture(...)"
            )
        return object.__new__(cls)

    @classmethod
    def from_weights(cls, weights: Any, components: Gaussian) -> "Mixture":
        """`weights` (..., k) are scaled to add up to 1."""
        if (exact := checks.as_array("weights", weights)).ndim and _span_too_much(exact):
            return cls.from_logits(_logits(weights, exact, components), components)
        mixture, invalid = _from_weights(_checked("weights", weights, components), components)
        if not checks.is_traced(mixture):
            checks.refuse("weights", {"are negative, not finite or all zero": invalid})
        return mixture._named_like(components)

    @classmethod
    def from_logits(cls, logits: Any, components: Gaussian) -> "Mixture":
        """The weights are proportional to exp(`logits`), (..., k). No weight underflows."""
        if isinstance(given := checks.as_array("logits", logits), np.ndarray) and given.size > 1:
            # Only their differences count, and rounding must not take those.
            peak = np.nan_to_num(given.max(-1, keepdims=True), posinf=0, neginf=0)
            logits = checks.cast(
                given - peak.astype(float),
                checks.float_type([logits], [given], getattr(components, "dtype", np.float32)),
            )
        mixture, invalid = _from_logits(_checked("logits", logits, components), components)
        if not checks.is_traced(mixture):
            checks.refuse("logits", {"hold NaN or +inf, or are all -inf": invalid})
        return mixture._named_like(components)

    def with_columns(self, columns: Any) -> "Mixture":
        """The same mixture with these p names for its coordinates, or with none for None."""
        return replace(self, components=self.components.with_columns(columns))

    def _named_like(self, components: Gaussian) -> "Mixture":
        return replace(self, components=components._passed_on(self.components))

    @property
    def columns(self) -> tuple[Hashable, ...] | None:
        """The coordinates' names, which are those of `components`."""
        return self.components.columns

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch. Indexing works on these axes."""
        return self.log_weights.shape[:-1]

    @property
    def weights(self) -> Array:
        """(*batch_shape, k), adding up to 1."""
        return _weights(self)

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
        return _log_prob(*arguments.points(self, x, observed))

    def score_samples(self, x: Any) -> Array:
        """ln f of each row of `x` (..., n, p): each mixture scores its own dataset."""
        return _score_samples(*arguments.datasets(self, x))

    def responsibilities(self, x: Any, *, observed: Any = None) -> Array:
        """The probability (..., k) that each component gave `x`. Broadcasts like `log_prob`."""
        return _responsibilities(*arguments.points(self, x, observed))

    def cdf(
        self,
        x: Any,
        *,
        lower: Any = None,
        tolerance: float | None = None,
        max_points: int = probability.MAX_POINTS,
    ) -> Array:
        """P(lower < y ≤ x), the weighted sum of the components' probabilities."""
        limits = arguments.limits(self, x, lower)
        return probability.of_mixture(*limits, tolerance, max_points, log=False)

    def logcdf(
        self,
        x: Any,
        *,
        lower: Any = None,
        tolerance: float | None = None,
        max_points: int = probability.MAX_POINTS,
    ) -> Array:
        """The logarithm of `cdf`, which stays finite where that underflows."""
        limits = arguments.limits(self, x, lower)
        return probability.of_mixture(*limits, tolerance, max_points, log=True)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draws (*shape, *batch_shape, p), differentiable in the components but not the weights."""
        components = rounding.checked_result("a sample", self.components, self.components)
        return _sample(replace(self, components=components), key, checks.sample_shape(shape))

    def affine(self, A: Any, b: Any = 0) -> "Mixture":
        """The mixture of A y + b."""
        matrix, offset = checks.in_order("A", A, self.columns), checks.as_array("b", b)
        dtype = checks.float_type([A, b], [matrix, offset], self.dtype)
        checks.map_rows("A", matrix, self.dim)
        if not narrowing.is_wider(offset, checks.float_type([], [])):
            offset = checks.cast(offset, dtype, "b")
        offset = offset[..., None, :] if offset.ndim else offset
        matrix = checks.cast(matrix, dtype, "A")[..., None, :, :]
        components = self.components.affine(matrix, offset)
        return _assembled(self.log_weights, components)._named_like(components)

    def marginal(self, indices: Any) -> "Mixture":
        """The mixture of the coordinates in `indices`, in that order."""
        return replace(self, components=self.components.marginal(indices))

    def condition(self, indices: Any, values: Any) -> "Mixture":
        """Each component is conditioned, and reweighted by how well it explains `values`."""
        model, given, values = arguments.values(self, indices, values)
        components = model.components.condition(given, values[..., None, :])
        log_weights = _updated(model.marginal(given), values, None) if given else self.log_weights
        return _assembled(log_weights, components)._named_like(components)

    def impute(self, x: Any) -> "Mixture":
        """The mixture of all coordinates, given the entries of `x` that are not NaN."""
        model, x = arguments.incomplete(self, x)
        return _impute(model, x)._named_like(model.components)

    def broadcast(self) -> "Mixture":
        """The same batch with each shared covariance repeated, for `vmap`."""
        return replace(self, components=self.components.broadcast())

    def __getitem__(self, index: Any) -> "Mixture":
        return batch.select(self, self.batch_shape, index)._named_like(self.components)

    def __repr__(self) -> str:
        if not getattr(self.log_weights, "shape", ()):
            return f"Mixture(log_weights={self.log_weights!r}, components={self.components!r})"
        return (
            f"Mixture({self.log_weights.shape[-1]} {self.components.structure.name},"
            f" batch_shape={self.batch_shape}, dim={self.dim}, dtype={self.dtype})"
        )


def _are_weights(values: Any) -> bool:
    """Whether `values` can be seen to be weights, where their logarithms belong."""
    if not construction.is_data(values) or checks.is_traced(values):
        return False
    values = checks.fetched(values)
    return bool((values >= 0).all() and values.any())


def _span_too_much(weights: Any) -> bool:
    """Whether valid NumPy `weights` may overflow or underflow float32, though their logs do not."""
    if not isinstance(weights, np.ndarray) or weights.dtype.kind != "f" or not weights.size:
        return False
    extreme = (
        weights.max() > np.float32(1e15) or ((weights > 0) & (weights < np.float32(1e-15))).any()
    )
    return bool(extreme and ((weights >= 0) & (weights < np.inf)).all() and weights.any(-1).all())


def _logits(given: Any, weights: np.ndarray, components: Any) -> Array:
    with np.errstate(divide="ignore"):
        logs = np.log(weights, dtype=float)
    dtype = checks.float_type([given], [weights], getattr(components, "dtype", np.float32))
    return checks.cast(logs - logs.max(-1, keepdims=True), dtype)


def _checked(name: str, values: Any, components: Gaussian) -> Array:
    """Weights or logits, with one for each component."""
    if not isinstance(components, Gaussian) or not components.batch_shape:
        raise TypeError(
            f"components must be one Gaussian whose last batch axis is k, not {components!r}"
        )
    (values,) = checks.as_floats(components.dtype, **{name: values})
    values = checks.as_vector(name, values, components.batch_shape[-1])
    checks.batch_shape("", **{name: values.shape[:-1]}, components=components.batch_shape[:-1])
    return values


@jax.jit
def _assembled(log_weights: Array, components: Gaussian) -> Mixture:
    """With both parts in one type, and over the batch shape to which they broadcast."""
    shape = np.broadcast_shapes(log_weights.shape, components.batch_shape)
    components = batch.deepen(components, len(shape) - len(components.batch_shape))
    components = Gaussian(batch.broadcast(components.mean, shape), components.structure)
    dtype = np.result_type(log_weights.dtype, components.dtype)
    mixture = Mixture(log_weights=jnp.broadcast_to(log_weights, shape), components=components)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), mixture)


@buffers.jit
def _from_weights(weights: Array, components: Gaussian) -> tuple[Mixture, Array]:
    total = weights.sum(-1, keepdims=True)
    valid = (weights >= 0).all(-1, keepdims=True) & (total > 0) & (total < jnp.inf)
    return _assembled(jnp.where(valid, logarithm(weights / total), jnp.nan), components), ~valid[
        ..., 0
    ]


@buffers.jit
def _from_logits(logits: Array, components: Gaussian) -> tuple[Mixture, Array]:
    valid = (logits < jnp.inf).all(-1, keepdims=True) & (logits > -jnp.inf).any(-1, keepdims=True)
    # A logit of -inf has no effect on its weight, so its tangent must not pass for the weight's.
    logs = log_shares(jnp.where(valid, jnp.where(logits == -jnp.inf, -jnp.inf, logits), 0))
    return _assembled(jnp.where(valid, logs, jnp.nan), components), ~valid[..., 0]


@batch.program(None)
def _weights(mixture: Mixture) -> Array:
    return shares(mixture.log_weights)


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


@buffers.jit
def _score_samples(mixture: Mixture, x: Array) -> Array:
    return _log_prob(batch.with_row_axis(mixture), x, None)


def _over_components(step: Callable[..., Any], state: Any, mixture: Mixture) -> Any:
    """A scan of `step(state, index, component)`, so that only one is at work at a time."""
    axis, count = len(mixture.batch_shape), mixture.log_weights.shape[-1]

    def advance(state: Any, index: Array) -> Any:
        pick = partial(lax.dynamic_index_in_dim, index=index, axis=axis, keepdims=False)
        return step(state, index, jax.tree.map(pick, mixture.components))

    return lax.scan(advance, state, jnp.arange(count))


def _scores(mixture: Mixture, x: Array, seen: Array | None) -> Array:
    """With the components on the first axis, along which sums are fast."""
    observed = None if seen is None else seen != 0
    numbers = math.prod(np.broadcast_shapes(x.shape[:-1], mixture.batch_shape)) * mixture.dim
    shared = numbers // max(math.prod(mixture.batch_shape), 1)
    total = numbers * mixture.log_weights.shape[-1]
    if total > thresholds.MIXTURE_NUMBERS or shared > thresholds.SPAN_NUMBERS:
        return _over_components(
            lambda *a: (None, a[2].log_prob(x, observed=observed)), None, mixture
        )[1]
    observed = None if observed is None else observed[..., None, :]
    return jnp.moveaxis(mixture.components.log_prob(x[..., None, :], observed=observed), -1, 0)


@batch.program(None, 1, 1)
def _log_prob(mixture: Mixture, x: Array, observed: Array | None) -> Array:
    return log_average(mixture.log_weights, _scores(mixture, x, observed))


@batch.program(None, 1, 1)
def _responsibilities(mixture: Mixture, x: Array, observed: Array | None) -> Array:
    return shares(mixture.log_weights, _scores(mixture, x, observed))


@batch.program(None, 1, 1)
def _updated(mixture: Mixture, x: Array, observed: Array | None) -> Array:
    """The log-weights, given `x`."""
    return log_shares(mixture.log_weights, _scores(mixture, x, observed))


@batch.program(None, 1)
def _impute(mixture: Mixture, x: Array) -> Mixture:
    components = mixture.components.impute(x[..., None, :])
    return Mixture(log_weights=_updated(mixture, x, ~jnp.isnan(x)), components=components)


@partial(buffers.jit, static_argnums=2)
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
