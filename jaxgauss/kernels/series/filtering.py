"""One step of a Kalman filter in square-root form: the update by z, and then the prediction."""

from functools import partial
from typing import Any

from jaxgauss.engine.operations import repair
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.series import smoothing
from jaxgauss.kernels.series.terms import State, Terms
from jaxgauss.kernels.updates import observe, update


def careful_step(state: State, fixed: Terms, row: Terms, *, independent: bool) -> tuple[State, Any]:
    """A slower `step`, which stays right under a diffuse prior, and so does its derivative."""
    new, (_, filtered) = smoothing.forward(state, fixed, row, independent=independent)
    return new, filtered


def step(state: State, fixed: Terms, row: Terms, *, independent: bool) -> tuple[State, Any]:
    """Gives the filtered mean and factor. An `independent` observation noise is diagonal."""
    terms = row.completed(fixed)
    matrix, noise = terms.sensor(independent)
    joint = update.joint(matrix, state.lower, noise)
    found = observe.update(*joint, terms.residual(state.mean))
    mean = state.mean + found.shift.T
    ahead = roots.factor(update.image(terms.transition, found.lower, terms.transition_noise))
    total = state.with_evidence(found.distance, found.log_determinant, terms)
    usual = State(terms.moved(mean), ahead, total), (mean, found.lower)
    again = partial(careful_step, state, fixed, row, independent=independent)
    return repair(state.is_diffuse(terms), again, usual)
