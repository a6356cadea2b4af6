"""Fit, score, condition and update Gaussians for millions of datasets at once, on JAX."""

import importlib
from typing import Any

from jaxgauss.distributions.distances import kl_divergence, wasserstein
from jaxgauss.distributions.gaussian import Gaussian, PrincipalAxes
from jaxgauss.distributions.linear import LinearGaussian, Posterior
from jaxgauss.distributions.logpdf import logpdf
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.distributions.state_space import Paths, States, StateSpace
from jaxgauss.engine.primitive import backend
from jaxgauss.estimators import export
from jaxgauss.estimators.fit import fit
from jaxgauss.estimators.gradient_check import GradientCheck, gradient_check
from jaxgauss.estimators.groups import fit_groups
from jaxgauss.estimators.mixture import fit_mixture
from jaxgauss.estimators.moments import Moments
from jaxgauss.estimators.result import Fit
from jaxgauss.estimators.state_space import fit_state_space
from jaxgauss.estimators.stream import fit_stream
from jaxgauss.estimators.windows import fit_decaying, fit_rolling
from jaxgauss.status import FitError, FitWarning, Status

__version__ = "0.5.0"

export.register()

__all__ = [
    "Fit",
    "FitError",
    "FitWarning",
    "Gaussian",
    "GradientCheck",
    "LinearGaussian",
    "Mixture",
    "Moments",
    "Paths",
    "Posterior",
    "PrincipalAxes",
    "StateSpace",
    "States",
    "Status",
    "backend",
    "fit",
    "fit_decaying",
    "fit_groups",
    "fit_mixture",
    "fit_rolling",
    "fit_state_space",
    "fit_stream",
    "gradient_check",
    "kl_divergence",
    "logpdf",
    "wasserstein",
]


def __getattr__(name: str) -> Any:
    """The modules with optional dependencies load when they are first used."""
    if name in ("interop", "plot", "sklearn"):
        return importlib.import_module(f"jaxgauss.{name}")
    raise AttributeError(f"module 'jaxgauss' has no attribute {name!r}")
