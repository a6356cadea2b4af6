"""What every fit returns."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.estimators.narrowing import Source
from jaxgauss.status import EXPLANATIONS, FitError, FitWarning, Status

Model = TypeVar("Model")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Fit(Generic[Model]):
    """A fitted batch. Each array has one entry for each dataset."""

    model: Model
    """A `Gaussian`, a `Mixture` or a `StateSpace`."""
    status: Array
    """A `Status`, as an integer."""
    count: Array
    """The number of rows used, or their total weight."""
    log_likelihood: Array
    """Of the data under `model`, summed over rows. NaN if the model is singular."""
    iterations: Array
    """Zero for a closed form."""
    shrinkage: Array
    """The share of the covariance that was replaced by a multiple of the identity."""
    parameters: int = field(metadata={"static": True})
    """The number of free parameters in one model."""

    @property
    def bic(self) -> Array:
        """The Bayesian information criterion. Lower is better."""
        return self.parameters * jnp.log(self.count) - 2 * self.log_likelihood

    @property
    def aic(self) -> Array:
        """Akaike's information criterion. Lower is better."""
        return 2.0 * self.parameters - 2 * self.log_likelihood

    def raise_if_failed(self) -> Self:
        """Raise `FitError` unless every status is `OK`, and otherwise return this fit."""
        if checks.is_traced(self.status):
            raise TypeError("a status is not known under a transformation; return the fit first")
        if message := _failures(self.status):
            raise FitError(message)
        return self


def _failures(status: Any, own: dict[Status, str] | None = None) -> str:
    status = checks.fetched(status)
    if not status.any():
        return ""
    lines = [
        f"{np.count_nonzero(found):,} {cause.name}{checks.positions(found)}: {words}."
        for cause, words in (EXPLANATIONS | (own or {})).items()
        if (found := status == cause).any()
    ]
    head = f"{np.count_nonzero(status):,} of {status.size:,} datasets are not {Status.OK.name}."
    return "\n".join([head, *lines])


def power_of_two(exponent: Any) -> Array:
    """Exact for a whole `exponent`, which `exp2` is not."""
    exponent = jax.lax.stop_gradient(jnp.asarray(exponent))
    return jnp.ldexp(jnp.ones_like(exponent), exponent.astype(jnp.int32))


def in_units(values: Array, exponent: Any) -> Array:
    """values · 2^exponent, in two steps, since the power alone may be out of range."""
    half = jnp.broadcast_to(power_of_two(exponent / 2), values.shape).astype(values.dtype)
    return jnp.where(values == 0, values, jax.lax.optimization_barrier(values * half) * half)


def with_weights_restored(fit: Fit, exponent: Any) -> Fit:
    """`fit` was made with the weights divided by two to the power `exponent`."""
    count, likelihood = (in_units(a, exponent) for a in (fit.count, fit.log_likelihood))
    return replace(fit, count=count, log_likelihood=likelihood)


def reported(
    fit: Fit, source: Source, explanations: dict[Status, str] | None = None, expected: Any = None
) -> Fit:
    """`fit` in the terms of its input, after one warning for all its failures in a direct call.

    `expected` holds the statuses as the warning is to count them, if some failures are no news.
    """
    if source.exponent is not None:
        fit = with_weights_restored(fit, source.exponent)
    if source.out_of_range is not None:
        blamed = jnp.broadcast_to(source.out_of_range, fit.status.shape)
        blamed &= (fit.status != int(Status.OK)) & (fit.status != int(Status.EMPTY))
        fit = replace(fit, status=jnp.where(blamed, int(Status.LOW_PRECISION), fit.status))
    if source.columns:
        fit = replace(fit, model=fit.model.with_columns(source.columns))
    status = fit.status if expected is None else expected
    if not checks.is_traced(fit) and (message := _failures(status, explanations)):
        warnings.warn(message, FitWarning, stacklevel=3)
        if hasattr(fit.model, "components") and (checks.fetched(status) == Status.COLLAPSED).any():
            components = replace(fit.model.components, _collapsed=True)
            fit = replace(fit, model=replace(fit.model, components=components))
    return fit
