"""What a fit needs to know of some rows, in a form that merges."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.covariances import Full, check_dense
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import shards
from jaxgauss.estimators import inputs, summary
from jaxgauss.estimators.estimate import estimate
from jaxgauss.estimators.narrowing import Source, rounded
from jaxgauss.estimators.options import Options, checked
from jaxgauss.estimators.result import Fit, in_units, power_of_two, reported, with_weights_restored
from jaxgauss.estimators.summary import Summary


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["summary", "_exponent"],
    meta_fields=[],
    drop_fields=["columns", "_out_of_range"],
)
@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The count, mean and scatter of each dataset in a batch, in O(p²) numbers."""

    summary: Summary
    """The sums themselves, in a form that may change."""
    _exponent: Array
    """They are those of the weights divided by two to this power, for each dataset."""
    columns: tuple[Hashable, ...] | None = None
    """The names of a data frame's columns. A JAX transformation drops them."""
    _out_of_range: Any = None

    @classmethod
    def from_data(
        cls,
        x: Any,
        weights: Any = None,
        *,
        covariance: str = "full",
        missing: str = "flag",
        axis_name: Any = None,
    ) -> "Moments":
        """Of `x` (..., n, p). For a diagonal or isotropic `covariance` it keeps O(p) numbers."""
        checks.option("covariance", covariance, ["full", "diagonal", "isotropic", "low_rank"])
        check_one_pass(missing, None)
        return of_table(inputs.table(x, weights), covariance, missing, checks.axis_names(axis_name))

    @property
    def count(self) -> Array:
        """The number of rows, or their total weight."""
        return _count(self.summary.count, self._exponent)

    @property
    def mean(self) -> Array:
        """Of shape (..., p)."""
        return self.summary.mean

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together. Batches broadcast. O(p³)."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be Moments, not {type(other).__name__}; use from_data")
        if order := frames.order("other", other.columns, self.columns):
            other = replace(other, summary=_in_order(other.summary, order=tuple(order)))
        sizes = self.mean.shape[-1], other.mean.shape[-1]
        if sizes[0] != sizes[1] or self.summary.full != other.summary.full:
            raise ValueError(f"merging needs the same columns and covariance: {self} and {other}")
        checks.batch_shape(self=self.mean.shape[:-1], other=other.mean.shape[:-1])
        flags = [a for a in (self._out_of_range, other._out_of_range) if a is not None]
        return replace(
            _merge(self, other),
            columns=self.columns or other.columns,
            _out_of_range=flags[0] | flags[-1] if flags else None,
        )

    def decay(self, factor: Any) -> "Moments":
        """The moments with every weight times `factor`, from 0 to 1, which broadcasts. O(p²).

        To forget old rows exponentially, call this before each `merge` of new ones.
        """
        factor = checks.as_array("factor", factor)
        checks.batch_shape(self=self.mean.shape[:-1], factor=factor.shape)
        valid = (factor >= 0) & (factor <= 1)
        if not checks.is_traced(valid):
            checks.refuse("factor", {"is not between 0 and 1": ~valid})
        # Rounding the factor itself would lose the digits of its difference from 1.
        parts = (
            checks.cast(checks.as_array("factor", a), self.mean.dtype) for a in (factor, 1 - factor)
        )
        return replace(_decay(self, *parts), columns=self.columns, _out_of_range=self._out_of_range)

    def fit(
        self,
        *,
        covariance: str | None = None,
        ddof: Any = 0,
        mean: Any = None,
        shrinkage: Any = None,
        rank: int | None = None,
        max_iter: int = 10_000,
        tol: float | None = None,
    ) -> Fit[Gaussian]:
        """The fit of the rows, with the options of `fit` that need no second look at them.

        `covariance` defaults to "full", or to "diagonal" if the moments hold no correlations.
        """
        if covariance is None:
            covariance = "full" if self.summary.full else "diagonal"
        check_one_pass("flag", shrinkage)
        settings = checked(
            self.mean.shape,
            self.mean.dtype,
            self.columns,
            covariance=covariance,
            ddof=ddof,
            mean=mean,
            shrinkage=shrinkage,
            rank=rank,
            missing="flag",
            max_iter=max_iter,
            tol=tol,
        )
        if settings.correlated and not self.summary.full:
            raise ValueError('these moments hold no correlations; make them with covariance="full"')
        return reported(*fit_moments(self, settings))

    def __repr__(self) -> str:
        shape = getattr(self.mean, "shape", None) or (None,)
        full = hasattr(self.mean, "ndim") and self.summary.full
        return (
            f"Moments({'full' if full else 'diagonal'}, batch_shape={shape[:-1]}, dim={shape[-1]})"
        )


def of_table(table: inputs.Table, covariance: str, missing: str, axes: shards.Axes = ()) -> Moments:
    full = covariance in ("full", "low_rank")
    if full:
        check_dense(table.x.shape[-1])
    data, (columns, exponent, out_of_range) = rounded(table, missing, axes)
    sums, zero = _from_data(data, missing=missing, full=full, axis_name=axes)
    exponent = zero if exponent is None else zero + np.broadcast_to(exponent, zero.shape)
    return Moments(sums, exponent, columns, out_of_range)


def fit_moments(moments: Moments, options: Options) -> tuple[Fit, Source]:
    return _fit(moments, options), Source(moments.columns, None, moments._out_of_range)


def check_one_pass(missing: str, shrinkage: Any) -> None:
    if missing == "em":
        raise ValueError('missing="em" reads the rows many times; use fit, or missing="drop"')
    checks.option("missing", missing, ["flag", "drop"])
    if isinstance(shrinkage, str) and shrinkage == "ledoit_wolf":
        raise ValueError(
            'shrinkage="ledoit_wolf" reads the rows twice; use fit, or shrinkage="oas"'
        )


_count = jax.jit(in_units)


@shards.program(lambda data: [data.leading()])
def _from_data(
    data: inputs.Data, *, missing: str, full: bool, axes: shards.Axes
) -> tuple[Summary, Array]:
    weights = inputs.row_weights(data, missing)
    sums = summary.of_rows(data.x, weights, data.origin, full=full, axes=axes)
    return sums, jnp.zeros_like(sums.count)


@shards.program(lambda sums: [sums.count.ndim])
def _in_order(sums: Summary, *, order: tuple[int, ...]) -> Summary:
    places = np.array(order)
    root = Full(sums.root).take(order).lower if sums.full else sums.root[..., places]
    mean, error = sums.mean[..., places], sums.mean_error[..., places]
    return sums._replace(mean=mean, mean_error=error, root=root, root_error=jnp.zeros_like(root))


@shards.program(lambda *parts: [part.summary.count.ndim for part in parts])
def _merge(*parts: Moments) -> Moments:
    dtype = np.result_type(*(part.mean.dtype for part in parts))
    parts = jax.tree.map(lambda leaf: leaf.astype(dtype), parts)
    # The heavier part sets the scale, and one without rows has no say.
    own = [jnp.where(part.summary.count == 0, -jnp.inf, part._exponent) for part in parts]
    own = jnp.broadcast_arrays(*jax.lax.stop_gradient(own))
    exponent = jnp.nan_to_num(jnp.maximum(*own), neginf=0)
    scaled = (
        summary.reweighted(
            part.summary.broadcast(exponent.shape),
            power_of_two(jnp.nan_to_num(power - exponent, neginf=0) / 2),
        )
        for part, power in zip(parts, own, strict=True)
    )
    return Moments(summary.merged(*scaled), exponent)


@shards.program(lambda moments, *factors: [moments.summary.count.ndim, *(a.ndim for a in factors)])
def _decay(moments: Moments, factor: Array, lost: Array) -> Moments:
    sums = moments.summary.broadcast(factor.shape)
    exponent, factor, lost = jnp.broadcast_arrays(moments._exponent, factor, lost)
    sums = summary.decayed(sums, jnp.where((factor >= 0) & (lost >= 0), factor, jnp.nan), lost)
    # Weights that have grown tiny move into the exponent, so that they never underflow.
    power = jnp.where((sums.count > 0) & (sums.count < 2.0**-32), -16, 0).astype(exponent.dtype)
    return Moments(summary.reweighted(sums, power_of_two(-power / 2)), exponent + power)


@shards.program(lambda moments, options: (moments.summary.count.ndim, options.leading()))
def _fit(moments: Moments, options: Options) -> Fit:
    sums = moments.summary
    fit = estimate(sums if options.mean is None else summary.about(sums, *options.mean), options)
    return with_weights_restored(fit, moments._exponent)
