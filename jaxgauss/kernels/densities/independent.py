"""Distances and log-densities of independent coordinates, in one pass."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.scalar import Entries
from jaxgauss.kernels.engine.fused import Fused
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.routes import Route


def _terms(volume: bool, spread: Array, x: Array, mean: Array) -> Array:
    safe = jnp.where(spread > 0, spread, 1)
    square = ((x - mean) / safe) ** 2
    return jnp.where(spread > 0, square + 2 * jnp.log(safe) if volume else square, jnp.nan)


def _entries(volume: bool, *rows: Entries) -> Array:
    return rules.total(map(partial(_terms, volume), *(row[0] for row in rows)))


def _kernel(route: Route, *rows: Array, volume: bool) -> list[Array]:
    return [_terms(volume, *rows).sum(-1, keepdims=True)]


_ENTRIES = {volume: partial(_entries, volume) for volume in (False, True)}


def misfit(spread: Array, x: Array, mean: Array, *, volume: bool) -> Array:
    """The squared distance, plus ln det Σ if `volume`. NaN where Σ is singular."""
    rows, size = [a[..., None, :] for a in (spread, x, mean)], x.shape[-1]
    fused = Fused(_ENTRIES[volume], 40 * size)
    return run(_kernel, rows, [], [(1, 1)], size=1, fused=fused, volume=volume)[0][..., 0, 0]
