"""The options that all the fitting functions share."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.covariances import check_dense
from jaxgauss.estimators import inputs

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Options:
    ddof: Array | None
    """None for zero, which needs no look at the size of the weights."""
    mean: tuple[Array, Array] | None
    """A known mean, and what rounding took from it."""
    shrinkage: Array | None
    rule: str | None = field(metadata=_STATIC)
    """How to estimate the shrinkage."""
    covariance: str = field(metadata=_STATIC)
    rank: int = field(metadata=_STATIC)
    missing: str = field(metadata=_STATIC)
    max_iter: int = field(metadata=_STATIC)
    tol: float | None = field(metadata=_STATIC)

    @property
    def correlated(self) -> bool:
        return self.covariance in ("full", "low_rank")

    def leading(self) -> Any:
        """For `shards.program`. Only a known mean has batch axes."""
        shared = jax.tree.map(lambda _: 0, self)
        return replace(shared, mean=self.mean and inputs.depth(self.mean[0]))

    def parameters(self, size: int) -> int:
        return covariance_parameters(self.covariance, size, self.rank) + (
            size if self.mean is None else 0
        )


def covariance_parameters(covariance: str, size: int, rank: int = 0) -> int:
    """The free parameters of one covariance."""
    full, factors = size * (size + 1) // 2, size * rank - rank * (rank - 1) // 2
    return {"diagonal": size, "isotropic": 1, "low_rank": min(size + factors, full)}.get(
        covariance, full
    )


def mixture_parameters(covariance: str, count: int, size: int) -> int:
    """The free parameters of a mixture of `count` components."""
    covariances = covariance_parameters(covariance, size) * (1 if covariance == "tied" else count)
    return covariances + count * (size + 1) - 1


def number(name: str, value: Any, dtype: np.dtype, most: float = np.inf) -> Array:
    array = checks.as_array(name, value)
    if array.ndim or not (checks.is_traced(array) or 0 <= float(array) <= most):
        raise ValueError(f"{name} must be one number from 0 to {most}, but is {value}")
    return checks.cast(array, dtype)


def tolerance(tol: Any) -> float | None:
    if checks.is_traced(tol):
        raise TypeError("tol must be a Python number; mark the argument static")
    return None if tol is None else float(number("tol", tol, np.dtype(float)))


def _known_mean(mean: Any, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, Any]:
    if mean.ndim:
        checks.as_vector("mean", mean, shape[-1])
    checks.batch_shape(x=shape[:-1], mean=mean.shape[:-1])
    near: Any = checks.cast(mean, dtype, "mean")
    return near, narrowing.lost(mean, dtype) if narrowing.is_wider(mean, dtype) else 0 * near


def checked(
    shape: tuple[int, ...],
    dtype: np.dtype,
    columns: frames.Columns,
    *,
    covariance: str,
    ddof: Any,
    mean: Any,
    shrinkage: Any,
    rank: int | None,
    missing: str,
    max_iter: int,
    tol: float | None,
) -> Options:
    """The options for models whose means have `shape` and `columns`."""
    checks.option("covariance", covariance, ["full", "diagonal", "isotropic", "low_rank"])
    checks.option("missing", missing, ["flag", "drop", "em"])
    size, rule = shape[-1], shrinkage if isinstance(shrinkage, str) else None
    if covariance == "full":
        check_dense(size)
    if (covariance == "low_rank") != (rank is not None):
        raise ValueError('covariance="low_rank" and rank go together; give both or neither')
    if rank is not None and checks.whole_number("rank", rank, 1) >= size:
        raise ValueError(f"rank must be below the {size} columns, but is {rank}")
    if rule is not None:
        checks.option("shrinkage", rule, ["ledoit_wolf", "oas"])
    if shrinkage is not None and (covariance == "low_rank" or (rule and covariance != "full")):
        raise ValueError(f'shrinkage={shrinkage!r} needs covariance="full", not {covariance!r}')
    if missing == "em" and (covariance == "low_rank" or shrinkage is not None):
        raise ValueError(
            'missing="em" is for the plain maximum-likelihood estimate, without shrinkage or'
            ' low_rank; use missing="drop" with those'
        )
    mean = None if mean is None else checks.in_order("mean", mean, columns)
    return Options(
        ddof=None if isinstance(ddof, int) and not ddof else number("ddof", ddof, dtype),
        mean=None if mean is None else _known_mean(mean, shape, dtype),
        shrinkage=None if rule or shrinkage is None else number("shrinkage", shrinkage, dtype, 1),
        rule=rule,
        covariance=covariance,
        rank=int(rank or 0),
        missing=missing,
        max_iter=checks.whole_number("max_iter", max_iter, 0),
        tol=tolerance(tol),
    )
