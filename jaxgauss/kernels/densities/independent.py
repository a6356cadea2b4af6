"""Distances and log-densities of independent coordinates, in one pass."""

import jax.numpy as jnp
from jax import Array

from jaxgauss.engine.fusion import short_sum
from jaxgauss.engine.primitive import run


def _kernel(deviations: Array, x: Array, mean: Array, *, normalised: bool) -> list[Array]:
    safe = jnp.where(deviations > 0, deviations, 1)
    constant = jnp.where(
        deviations > 0, 2 * jnp.log(safe) if normalised else 0 * safe, jnp.nan
    ).sum()
    return [short_sum(((x - mean) / safe) ** 2, 1)[:, None] + constant]


def misfit(deviations: Array, x: Array, mean: Array, *, normalised: bool) -> Array:
    """The squared distance, plus ln det Σ if it is `normalised`. NaN where Σ is singular."""
    matrices = [deviations[..., None, :]]
    return run(_kernel, matrices, [x, mean], [(1,)], normalised=normalised)[0][..., 0]
