"""Why a dataset could not be fitted, or not well."""

import enum


class Status(enum.IntEnum):
    """The outcome of a fit. `Fit.status` holds one for each dataset, as an integer."""

    OK = 0
    """Fitted."""
    SINGULAR = 1
    """The model is right, but has no density."""
    EMPTY = 2
    """There is too little weight, or a column is never observed."""
    NON_FINITE = 3
    """The data hold NaN or infinity."""
    LOW_PRECISION = 4
    """The floating-point type cannot hold the model: rounding changes log-densities by 0.05."""
    NOT_CONVERGED = 5
    """An iteration stopped at `max_iter`."""
    COLLAPSED = 6
    """A mixture's component shrank onto its floor or has no rows, or a series' noise vanished."""


EXPLANATIONS = {
    Status.SINGULAR: (
        "the covariance has no inverse and so no density: there are too few rows, or a column is"
        " constant or a combination of others, as far as the floating-point type can tell"
    ),
    Status.EMPTY: "there is no weight, or no more than ddof, or a column is never observed",
    Status.NON_FINITE: (
        'the data hold NaN or infinity; missing="drop" leaves out the rows with NaN, and'
        ' missing="em" uses what is observed of them'
    ),
    Status.LOW_PRECISION: (
        "the floating-point type cannot hold the model: a spread is too small against the rounding"
        " of its mean, or out of range; subtract an offset or rescale first, or pass float64 after"
        ' jax.config.update("jax_enable_x64", True)'
    ),
    Status.NOT_CONVERGED: "the iteration stopped at max_iter",
    Status.COLLAPSED: "a component shrank onto the floor of its covariance",
}


class FitWarning(UserWarning):
    """Some datasets of a direct call have a status other than `OK`."""


class FitError(ValueError):
    """Raised by `Fit.raise_if_failed`."""
