"""A batch of multivariate Gaussians."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.covariances import Covariance, Full, check_dense
from jaxgauss.distributions import (
    arguments,
    batch,
    construction,
    parameters,
    probability,
    rounding,
    saving,
)
from jaxgauss.engine import buffers
from jaxgauss.kernels.densities import density, maps, noise


class PrincipalAxes(NamedTuple):
    """Σ = axes · diag(variances) · axesᵀ."""

    variances: Array
    """(..., p), largest first."""
    axes: Array
    """(..., p, p), one unit vector in each column."""


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["mean", "structure"],
    meta_fields=[],
    # As static fields they would change the tree's structure, or, if they compared as equal, let
    # the cache of `jit` hand one model another's names.
    drop_fields=["columns", "_coarse", "_collapsed"],
)
@dataclass(frozen=True, eq=False, repr=False)
class Gaussian:
    """A batch of Gaussians N(mean, Σ) in p dimensions. Build one with a factory, or with `fit`.

    It holds the means, (*batch_shape, p), and square roots of the covariances. A covariance that
    several means share is held once. Costs below are for one Gaussian with a full covariance.
    """

    mean: Array
    """Of shape (*batch_shape, p)."""
    structure: Covariance
    """The square roots, in a form that may change. `parameters` has the stable one."""
    columns: tuple[Hashable, ...] | None = None
    """The coordinates' names, by which data frames are matched. A JAX transformation drops them."""
    _coarse: bool = False
    """The mean came in a wider type and is exact, but its neighbours in float32 are far away."""
    _collapsed: bool = False
    """A fit has reported components that are as narrow as rounding, so scoring does not raise."""

    def __new__(cls, *fields: Any, **named: Any) -> "Gaussian":
        # JAX rebuilds trees by keyword, and users may write `Gaussian(0, None)` as axes for `vmap`.
        if (fields or named) and "structure" not in named:
            second = fields[1] if len(fields) > 1 else 1.0
            if not isinstance(second, Covariance) and any(
                map(construction.is_data, (second, *fields))
            ):
                raise TypeError(
                    "build a Gaussian with a factory, such as Gaussian.from_cov(mean, cov) or"
                    " Gaussian.diagonal(mean, variance), and not with Gaussian(...)"
                )
        return object.__new__(cls)

    @classmethod
    def from_cov(cls, mean: Any, cov: Any) -> "Gaussian":
        """From `mean` (..., p) and a symmetric, positive semi-definite `cov` (..., p, p). O(p³)."""
        return construction.built(cls, partial(parameters.from_matrix, "cov"), mean, cov=cov)

    @classmethod
    def from_cholesky(cls, mean: Any, lower: Any) -> "Gaussian":
        """From a lower triangle (..., p, p) with Σ = lower · lowerᵀ. O(p²)."""
        return construction.built(cls, partial(parameters.from_matrix, "lower"), mean, lower=lower)

    @classmethod
    def from_precision(cls, mean: Any, precision: Any) -> "Gaussian":
        """From a symmetric, positive definite Σ⁻¹ (..., p, p). O(p³)."""
        factory = partial(parameters.from_matrix, "precision")
        return construction.built(cls, factory, mean, precision=precision)

    @classmethod
    def diagonal(cls, mean: Any, variance: Any) -> "Gaussian":
        """Independent coordinates, with `variance` of shape (..., p). O(p)."""
        factory = partial(parameters.from_variance, isotropic=False)
        return construction.built(cls, factory, mean, variance=variance)

    @classmethod
    def isotropic(cls, mean: Any, variance: Any) -> "Gaussian":
        """Σ = variance · I, with one `variance` for each batch position. O(p)."""
        factory = partial(parameters.from_variance, isotropic=True)
        return construction.built(cls, factory, mean, isotropic=variance)

    @classmethod
    def low_rank(cls, mean: Any, variance: Any, loadings: Any) -> "Gaussian":
        """Σ = diag(variance) + loadings · loadingsᵀ, with `loadings` (..., p, r). O(p r²)."""
        factory = parameters.from_loadings
        return construction.built(cls, factory, mean, variance=variance, loadings=loadings)

    @classmethod
    def from_parameters(cls, kind: Any, *, columns: Any = None, **arrays: Any) -> "Gaussian":
        """The Gaussian with this `kind` and these `parameters`, as `numpy.load` gives them back.

        It checks them as the other factories do, but keeps a member that is NaN, like a failed fit.
        """
        return saving.restore(cls, kind, arrays).with_columns(columns)

    def with_columns(self, columns: Any) -> "Gaussian":
        """The same Gaussian with these p names for its coordinates, or with none for None."""
        return replace(self, columns=frames.checked(columns, self.dim))

    @cached_property
    def _least_pivot(self) -> float:
        return rounding.least_pivot(self.structure)

    @cached_property
    def _suspect(self) -> bool:
        return rounding.is_suspect(self.structure, self.mean)

    @property
    def kind(self) -> str:
        """The covariance's structure: "full", "diagonal", "isotropic" or "low_rank"."""
        return self.structure.name

    @property
    def parameters(self) -> dict[str, Array]:
        """The arguments of `from_cholesky`, `diagonal`, `isotropic` or `low_rank`, by `kind`.

        A shared covariance comes once, with batch axes of size 1.
        """
        return {"mean": self.mean, **self.structure.parameters()}

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch. Indexing works on these axes."""
        return self.mean.shape[:-1]

    @property
    def dim(self) -> int:
        """The number of coordinates, p."""
        return self.mean.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """Float32 or float64."""
        return self.mean.dtype

    @property
    def cov(self) -> Array:
        """Σ, of shape (*batch_shape, p, p)."""
        return _derived(self, method=type(self.structure).dense)

    @property
    def cholesky(self) -> Array:
        """The lower triangle L with Σ = L Lᵀ. Under a zero pivot its column is zero."""
        return _derived(self, method=type(self.structure).factor)

    @property
    def precision(self) -> Array:
        """Σ⁻¹, or NaN where Σ is singular."""
        return _derived(self, method=type(self.structure).precision)

    @property
    def variance(self) -> Array:
        """The diagonal of Σ, of shape (*batch_shape, p)."""
        return _derived(self, method=type(self.structure).variance)

    def log_prob(self, x: Any, *, observed: Any = None, allow_singular: bool = False) -> Array:
        """ln f(x) (1-17) for `x` (..., p), which broadcasts against the batch. O(p²) a point.

        `observed` is a boolean mask like `x`. With it, the result is the density of the observed
        entries alone, in O(p³) for each row of the mask.

        A singular Gaussian has no density and gives NaN. `allow_singular` asks for the density on
        its support, which is zero elsewhere.
        """
        model, x, observed = arguments.points(self, x, observed)
        if observed is None and not allow_singular:
            return _at_points(model, x, method=type(self.structure).log_prob)
        return _log_prob(model, x, observed, singular=bool(allow_singular))

    def score_samples(self, x: Any) -> Array:
        """ln f of each row of `x` (..., n, p): each Gaussian scores its own dataset."""
        return _score_samples(*arguments.datasets(self, x))

    def mahalanobis_squared(self, x: Any, *, allow_singular: bool = False) -> Array:
        """(x - mean)ᵀ Σ⁻¹ (x - mean) (1-22). Broadcasts like `log_prob`.

        A singular Gaussian gives NaN. `allow_singular` takes the pseudo-inverse of Σ, as
        scikit-learn does, so the part of x - mean that lies off the support is ignored.
        """
        kind = type(self.structure)
        method = kind.distance_on_support if allow_singular else kind.distance
        return _at_points(*arguments.points(self, x)[:2], method=method)

    def whiten(self, x: Any) -> Array:
        """S⁻¹ (x - mean), standard normal if x follows this Gaussian. S Sᵀ = Σ.

        S is `cholesky`, except under a low-rank covariance.
        """
        return _at_points(*arguments.points(self, x)[:2], method=type(self.structure).whiten)

    def cdf(
        self,
        x: Any,
        *,
        lower: Any = None,
        tolerance: float | None = None,
        max_points: int = probability.MAX_POINTS,
    ) -> Array:
        """P(lower < y ≤ x) in every coordinate. Both limits broadcast like `x` in `log_prob`.

        It is right to rounding error for p ≤ 2, and in O(p) for independent coordinates. Otherwise
        it is a deterministic quasi-Monte Carlo estimate, at O(p²) a point, whose points double
        until its error is within `tolerance` (by default 1e-4) and 1% of the probability. If that
        takes more than `max_points`, a direct call raises and a traced one gives NaN.
        """
        limits = arguments.limits(self, x, lower)
        return probability.of_gaussian(*limits, tolerance, max_points, log=False)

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
        return probability.of_gaussian(*limits, tolerance, max_points, log=True)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draws of shape (*shape, *batch_shape, p), differentiable in the parameters."""
        model = rounding.checked_result("a sample", self, self)
        return _sample(model, key, checks.sample_shape(shape))

    def entropy(self) -> Array:
        """½ ln det(2πe Σ), in nats. It is -inf where Σ is singular."""
        return _entropy(self)

    def principal_axes(self) -> PrincipalAxes:
        """The eigenvalues of Σ, largest first, and its eigenvectors in columns (1-23). O(p³)."""
        return PrincipalAxes(*_derived(self, method=type(self.structure).principal_axes))

    def affine(self, A: Any, b: Any = 0) -> "Gaussian":
        """The Gaussian of A y + b (1-27, 1-28), for `A` (..., q, p) of any rank. O(q p (q + p))."""
        b = checks.in_order("b", b, outputs) if (outputs := frames.rows(A)) else b
        A = checks.in_order("A", A, self.columns) if frames.columns(A, self.columns) else A
        matrix, offset = checks.as_floats(self.dtype, A=A, b=b)
        count = checks.map_rows("A", matrix, self.dim)
        check_dense(count)
        if offset.ndim:
            checks.as_vector("b", offset, count, f", and A has shape {matrix.shape}")
        checks.batch_shape(Gaussian=self.batch_shape, A=matrix.shape[:-2], b=offset.shape[:-1])
        image = _affine(self, matrix, offset if offset.ndim else offset[None])
        if offset is not b and narrowing.is_wider(b := checks.as_array("b", b), image.dtype):
            image = rounding.checked_image(self, checks.as_array("A", A), b, image)
        return image if image._coarse else rounding.checked_result("the image", image, self)

    def marginal(self, indices: Any) -> "Gaussian":
        """The Gaussian of the coordinates in `indices`, in that order (1-30). O(p³) at most."""
        kept = checks.coordinates(indices, self.dim, self.columns)
        if not kept:
            raise checks.CoordinateError("indices must name at least one coordinate to keep")
        return self._passed_on(_marginal(self, kept=kept), kept)

    def condition(self, indices: Any, values: Any) -> "Gaussian":
        """The other coordinates, in their order, when those in `indices` equal `values` (1-36).

        `values` (..., len(indices)) follows the order of `indices` and broadcasts against the
        batch. O(p³) at most, once for all the values that share a covariance.
        """
        model, given, values = arguments.values(self, indices, values)
        rest = rounding.checked_result("the mean", _condition(model, values, given=given), self)
        return self._passed_on(rest, self.columns and np.delete(np.arange(self.dim), given))

    def impute(self, x: Any) -> "Gaussian":
        """The Gaussian of all p coordinates, given the entries of `x` (..., p) that are not NaN.

        Its mean is `x` filled in. `x` broadcasts like that of `log_prob`. O(p³) a point.
        """
        filled = _impute(*arguments.incomplete(self, x))
        return self._passed_on(rounding.checked_result("the mean", filled, self))

    def broadcast(self) -> "Gaussian":
        """The same batch with each shared covariance repeated, so that `vmap` can map over it."""
        return self._passed_on(jax.tree.map(lambda a: batch.broadcast(a, self.batch_shape), self))

    def _passed_on(self, result: "Gaussian", kept: Any = None) -> "Gaussian":
        """`result` with what this one knows outside its pytree, for the coordinates in `kept`."""
        if not (self.columns or self._coarse or self._collapsed):
            return result
        columns = self.columns if kept is None else arguments.taken(self.columns, kept)
        return replace(self, mean=result.mean, structure=result.structure, columns=columns)

    def __getitem__(self, index: Any) -> "Gaussian":
        return self._passed_on(batch.select(self, self.batch_shape, index))

    def __iter__(self) -> Iterator["Gaussian"]:
        if not self.batch_shape:
            raise TypeError("a Gaussian without batch axes cannot be iterated over")
        return (self[i] for i in range(self.batch_shape[0]))

    def __repr__(self) -> str:
        # JAX also builds trees that hold placeholders, such as the axes given to `vmap`.
        if not getattr(self.mean, "shape", ()):
            return f"Gaussian(mean={self.mean!r}, structure={self.structure!r})"
        names = f", columns={frames.listed(self.columns)}" if self.columns else ""
        return (
            f"Gaussian({self.structure.name}, batch_shape={self.batch_shape}, dim={self.dim},"
            f" dtype={self.dtype}{names})"
        )


def assemble(mean: Array, structure: Covariance, shared: tuple[int, ...]) -> Gaussian:
    """A Gaussian whose mean is broadcast to the batch shape `shared` of its covariance."""
    return Gaussian(batch.broadcast(mean, np.broadcast_shapes(mean.shape[:-1], shared)), structure)


@batch.program(None)
def _derived(gaussian: Gaussian, *, method: Callable[..., Any]) -> Any:
    values = method(gaussian.structure)
    return jax.tree.map(lambda a: batch.broadcast(a, gaussian.batch_shape), values)


@batch.program(None, 1)
def _at_points(gaussian: Gaussian, x: Array, *, method: Callable[..., Any]) -> Array:
    return method(gaussian.structure, x, gaussian.mean)


@buffers.jit
def _score_samples(gaussian: Gaussian, x: Array) -> Array:
    return _at_points(batch.with_row_axis(gaussian), x, method=type(gaussian.structure).log_prob)


@partial(buffers.jit, static_argnums=2)
def _sample(gaussian: Gaussian, key: Array, shape: tuple[int, ...]) -> Array:
    sources = gaussian.structure.sources(gaussian.dim)
    white = noise.normal(key, (*shape, *gaussian.batch_shape, sources), gaussian.mean)
    return _at_points(gaussian, white, method=type(gaussian.structure).unwhiten)


@batch.program(None)
def _entropy(gaussian: Gaussian) -> Array:
    log_det = batch.broadcast(gaussian.structure.log_determinant(), gaussian.batch_shape)
    return 0.5 * (log_det + gaussian.dim * math.log(2 * math.pi * math.e))


@batch.program(None, 2, 1)
def _affine(gaussian: Gaussian, matrix: Array, offset: Array) -> Gaussian:
    offset = jnp.broadcast_to(offset, (*offset.shape[:-1], matrix.shape[-2]))
    mean = maps.affine(matrix, gaussian.mean, offset)
    return Gaussian(mean, Full(gaussian.structure.image(matrix)))


@batch.program(None)
def _marginal(gaussian: Gaussian, *, kept: tuple[int, ...]) -> Gaussian:
    return Gaussian(gaussian.mean[..., np.array(kept)], gaussian.structure.take(kept))


@batch.program(None, 1)
def _condition(gaussian: Gaussian, values: Array, *, given: tuple[int, ...]) -> Gaussian:
    if not given:
        return assemble(gaussian.mean, gaussian.structure, values.shape[:-1])
    return Gaussian(*gaussian.structure.condition(gaussian.mean, values, given))


@batch.program(None, 1, 1)
def _log_prob(gaussian: Gaussian, x: Array, seen: Array | None, *, singular: bool) -> Array:
    structure = gaussian.structure
    if seen is None:
        return structure.log_prob_on_support(x, gaussian.mean)
    x, mean = jnp.where(seen == 0, 0, x), jnp.where(seen == 0, 0, gaussian.mean)
    if singular:
        value = structure.masked(seen).log_prob_on_support(x, mean)
    else:
        value = structure.masked_log_prob(x, mean, seen)
    # Each missing entry was scored as a standard normal at zero.
    return value + density.HALF_LOG_TWO_PI * (1 - seen).sum(-1)


@batch.program(None, 1)
def _impute(gaussian: Gaussian, x: Array) -> Gaussian:
    missing = jnp.isnan(x)
    residual = jnp.where(missing, 0, x - gaussian.mean)
    shift, structure = gaussian.structure.impute(residual, (~missing).astype(x.dtype))
    return Gaussian(jnp.where(missing, gaussian.mean + shift, x), structure)
