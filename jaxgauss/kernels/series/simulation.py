"""Steps of a state-space model that sees no data."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.series.terms import Terms
from jaxgauss.kernels.updates import update
from jaxgauss.linalg import product


def draw(state: Array, fixed: Terms, row: Terms) -> tuple[Array, tuple[Array, Array]]:
    """Gives the state and its observation. In place of z come p + q standard normal numbers."""
    terms, (moving, seeing) = row.completed(fixed), jnp.split(row.z, [state.shape[1]], 1)
    z = product(state, terms.observation.T) + terms.observation_offset
    z += product(seeing, terms.observation_noise.T)
    return terms.moved(state) + product(moving, terms.transition_noise.T), (state, z)


def predict(state: tuple[Array, Array], fixed: Terms, row: Terms) -> Any:
    terms, (mean, lower) = row.completed(fixed), state
    lower = roots.factor(update.image(terms.transition, lower, terms.transition_noise))
    return (new := (terms.moved(mean), lower)), new
