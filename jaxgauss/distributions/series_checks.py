"""What is checked of a state-space model and of its series."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.distributions import batch, rounding, series
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.linear import LinearGaussian
from jaxgauss.distributions.series import Parts
from jaxgauss.engine.spans import MOST_ROWS

VARYING = "; name a part in varying if its last batch axis is time"


def check_types(initial: Any, transition: Any, observation: Any, is_initial: bool) -> None:
    given = {"initial" if is_initial else "state": initial, "transition": transition}
    for name, value in (given | {"observation": observation}).items():
        kind = LinearGaussian if name in ("transition", "observation") else Gaussian
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, but is a {type(value).__name__}")


def link(name: str, given: LinearGaussian, state: Gaussian, varies: bool) -> tuple[Array, Gaussian]:
    """Its matrix and its noise, each with an axis for time, in the order of the state's columns."""
    try:
        matrix, noise = given._matrix_for(state), given.noise
        checks.batch_shape(matrix=matrix.shape[:-2], noise=noise.batch_shape)
    except ValueError as error:
        raise ValueError(f"in the {name}, {error}") from None
    if name == "transition":
        if noise.dim != state.dim:
            raise ValueError(
                f"the transition's matrix must have shape (..., {state.dim}, {state.dim}) to suit"
                f" the state, but has shape {matrix.shape}"
            )
        if order := frames.order("the transition", noise.columns or given._rows, state.columns):
            matrix, noise = matrix[..., order, :], noise.marginal(order)
    if not varies:
        return matrix[..., None, :, :], batch.with_row_axis(noise)
    if matrix.ndim == 2 and not noise.batch_shape:
        raise ValueError(f"the {name} is named in varying, but has no batch axis to stand for time")
    return batch.deepen(matrix, matrix.ndim == 2), batch.deepen(noise, not noise.batch_shape)


def check_times(parts: Parts, count: int, source: str, *, spare: bool = True) -> None:
    """With a `spare` transition, the last one may be left out."""
    if count > MOST_ROWS:
        raise ValueError(f"{source}, above the limit of {MOST_ROWS:,}")
    for name, (matrix, noise) in {"transition": parts[1:3], "observation": parts[3:]}.items():
        (own,) = np.broadcast_shapes(matrix.shape[-3:-2], noise.batch_shape[-1:])
        if own not in (1, count, count - (spare and name == "transition")):
            raise ValueError(
                f"the {name} varies over {own} times, on its last batch axis, but {source}"
            )


def shaped(z: Array, parts: Parts) -> Array:
    size = parts.observation_noise.dim
    z = z[:, None] if z.ndim == 1 and size == 1 else z
    layout = f"z must have shape (..., T, {size}): the series, then time, then the observed entries"
    if z.ndim < 2 or z.shape[-1] != size:
        advice = "; for many series of one number, pass z[..., None]" * (size == 1)
        raise ValueError(f"{layout}; but it has shape {z.shape}{advice}")
    source = f"z has {z.shape[-2]:,} times; {layout}, and has shape {z.shape}"
    check_times(parts, z.shape[-2], source)
    checks.batch_shape(f"; {layout}{VARYING}", **parts.batch_shapes(), z=z.shape[:-2])
    return z


def after_rounding(parts: Parts, exact: Any, z: Array) -> Parts:
    """`parts`, if rounding `exact` to `z` was small against the noise. See `rounding`."""
    if exact is z or not narrowing.is_wider(exact, z.dtype) or not z.size:
        return parts
    spread, traced = series.least_spread(parts)[..., None, :], checks.is_traced(parts)
    peak = max(np.fmax.reduce(z, None), -np.fmin.reduce(z, None)) * z.shape[-1] ** 0.5
    if not traced and rounding.unit(np.float32(peak)) <= rounding.LIMIT * float(spread.min()):
        return parts
    # A few outliers may be rounded by any amount, so the median error counts.
    holes = np.isnan(np.asarray(z))
    error = np.ma.masked_array(abs(narrowing.lost(exact, z.dtype)).reshape(z.shape), holes)
    error = np.ma.median(error, -2, keepdims=True).filled(0).astype(spread.dtype)
    error, spread = jnp.broadcast_arrays(error, spread)
    faults = (jnp.where(spread > 0, error / spread, 0) ** 2).sum((-2, -1)) > rounding.LIMIT**2
    if not checks.is_traced(faults):
        rounding.refuse("z", faults)
        return parts
    initial = batch.deepen(parts.initial, faults.ndim - len(parts.initial.batch_shape))
    mean = jnp.where(faults[..., None], jnp.nan, initial.mean)
    return parts._replace(initial=Gaussian(mean, initial.structure))
