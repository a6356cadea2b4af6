"""What every fit returns."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.status import EXPLANATIONS, FitError, FitWarning, Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted batch. Each array has one entry for each dataset."""

    model: Any
    """A `Gaussian`, or from `fit_mixture` a `Mixture`."""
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

    def raise_if_failed(self) -> "Fit":
        """Raise `FitError` unless every status is `OK`, and otherwise return this fit."""
        if checks.is_traced(self.status):
            raise TypeError("a status is not known under a transformation; return the fit first")
        if message := _failures(self.status):
            raise FitError(message)
        return self


def _failures(status: Any) -> str:
    status = checks.fetched(status)
    if not status.any():
        return ""
    lines = [
        f"{np.count_nonzero(found):,} {cause.name}{checks.positions(found)}: {words}."
        for cause, words in EXPLANATIONS.items()
        if (found := status == cause).any()
    ]
    head = f"{np.count_nonzero(status):,} of {status.size:,} datasets are not {Status.OK.name}."
    return "\n".join([head, *lines])


def reported(fit: Fit) -> Fit:
    """`fit`, after one warning for all its failures if it comes from a direct call."""
    if not checks.is_traced(fit) and (message := _failures(fit.status)):
        warnings.warn(message, FitWarning, stacklevel=3)
    return fit
