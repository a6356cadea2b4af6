"""Fit, score, condition and update Gaussians for millions of datasets at once, on JAX."""

from jaxgauss.distributions.gaussian import Gaussian, PrincipalAxes
from jaxgauss.distributions.linear import LinearGaussian, Posterior
from jaxgauss.distributions.logpdf import logpdf
from jaxgauss.estimators.fit import fit
from jaxgauss.estimators.gradient_check import GradientCheck, gradient_check
from jaxgauss.estimators.result import Fit
from jaxgauss.status import FitError, FitWarning, Status

__version__ = "0.1.0"

__all__ = [
    "Fit",
    "FitError",
    "FitWarning",
    "Gaussian",
    "GradientCheck",
    "LinearGaussian",
    "Posterior",
    "PrincipalAxes",
    "Status",
    "fit",
    "gradient_check",
    "logpdf",
]
