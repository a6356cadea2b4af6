"""What a fit needs to know of some rows, in a form that merges."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances import check_dense
from jaxgauss.estimators import inputs, summary
from jaxgauss.estimators.estimate import estimate
from jaxgauss.estimators.options import Options, checked
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.estimators.summary import Summary
from jaxgauss.kernels.engine import shards


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The count, mean and scatter of each dataset in a batch, in O(p²) numbers."""

    summary: Summary
    """The sums themselves, in a form that may change."""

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
        x, weights, dtype = inputs.table(x, weights)
        full = covariance in ("full", "low_rank")
        if full:
            check_dense(x.shape[-1])
        data = inputs.rounded(x, weights, dtype)
        return cls(
            _from_data(data, missing=missing, full=full, axis_name=checks.axis_names(axis_name))
        )

    @property
    def count(self) -> Array:
        """The number of rows, or their total weight."""
        return self.summary.count

    @property
    def mean(self) -> Array:
        """Of shape (..., p)."""
        return self.summary.mean

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together. Batches broadcast. O(p³)."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be Moments, not {type(other).__name__}; use from_data")
        sizes = self.mean.shape[-1], other.mean.shape[-1]
        if sizes[0] != sizes[1] or self.summary.full != other.summary.full:
            raise ValueError(f"merging needs the same columns and covariance: {self} and {other}")
        checks.batch_shape(self=self.count.shape, other=other.count.shape)
        return Moments(_merge(self.summary, other.summary))

    def fit(self, **options: Any) -> Fit:
        """The fit of the rows, with the options of `fit` that need no second look at them."""
        options = {"covariance": "full" if self.summary.full else "diagonal"} | options
        check_one_pass("flag", options.get("shrinkage"))
        if "missing" in options:
            raise TypeError("missing is an option of Moments.from_data, where the rows are")
        settings = checked(self.mean.shape, self.mean.dtype, **options)
        if settings.correlated and not self.summary.full:
            raise ValueError('these moments hold no correlations; make them with covariance="full"')
        return reported(fit_summary(self.summary, settings))

    def __repr__(self) -> str:
        shape = getattr(self.mean, "shape", None) or (None,)
        full = hasattr(self.mean, "ndim") and self.summary.full
        return (
            f"Moments({'full' if full else 'diagonal'}, batch_shape={shape[:-1]}, dim={shape[-1]})"
        )


def check_one_pass(missing: str, shrinkage: Any) -> None:
    if missing == "em":
        raise ValueError('missing="em" reads the rows many times; use fit, or missing="drop"')
    checks.option("missing", missing, ["flag", "drop"])
    if isinstance(shrinkage, str) and shrinkage == "ledoit_wolf":
        raise ValueError(
            'shrinkage="ledoit_wolf" reads the rows twice; use fit, or shrinkage="oas"'
        )


@shards.program(lambda data: [data.leading()])
def _from_data(data: inputs.Data, *, missing: str, full: bool, axes: shards.Axes) -> Summary:
    weights = inputs.row_weights(data, missing)
    return summary.of_rows(data.x, weights, data.origin, full=full, axes=axes)


@shards.program(lambda *parts: [part.count.ndim for part in parts])
def _merge(*parts: Summary) -> Summary:
    dtype = np.result_type(*(part.mean.dtype for part in parts))
    return summary.merged(*jax.tree.map(lambda leaf: leaf.astype(dtype), parts))


@shards.program(lambda moments, options: (moments.count.ndim, options.leading()))
def fit_summary(moments: Summary, options: Options) -> Fit:
    return estimate(
        moments if options.mean is None else summary.about(moments, *options.mean), options
    )
