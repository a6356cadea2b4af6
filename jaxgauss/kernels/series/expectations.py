"""The sums that EM needs of a smoothed series.

They are those of the noises themselves, and not of the states, so that nothing large is subtracted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.moments.merge import accumulated
from jaxgauss.kernels.series import smoothing
from jaxgauss.kernels.series.smoothing import Link, White
from jaxgauss.kernels.series.terms import Terms
from jaxgauss.kernels.updates import masked
from jaxgauss.linalg import Triangle, outer, product


class Sums(NamedTuple):
    """Over time, for the noise e = (what a matrix predicts less its prediction) and the state x."""

    noise: Any
    """Σ E[e eᵀ]."""
    cross: Any
    """Σ E[e xᵀ], if the matrix is to be learnt."""
    state: Any
    """Σ E[x xᵀ], likewise."""


class Later(NamedTuple):
    """What the backward pass carries. Its points are matrices, since they are summed with those."""

    white: White
    state: Array
    """(p, 1 + p): the smoothed mean, and then a square root."""
    exists: Array
    sums: tuple[dict[str, Sums], dict[str, Sums]]
    """For each part that is learnt, with what rounding took from them."""


def _sums(noise: Array, state: Array, like: Sums) -> Sums:
    """From columns whose outer products add up to the second moments."""
    if like.cross is None:
        return Sums(outer(noise), None, None)
    return Sums(outer(noise), product(noise[:, : state.shape[1]], state.T), outer(state))


def _observation_noise(terms: Terms, state: Array, independent: bool) -> Array:
    """Columns like those of the `state`, and more for the entries of z that are missing."""
    lower, seen = terms.observation_noise, terms.seen.T
    spread = jnp.where(seen == 0, 0, -product(terms.observation, state[:, 1:]))
    known = jnp.concatenate([terms.residual(state[:, :1].T), spread], 1)
    if independent:
        return jnp.concatenate([known, lower * (1 - seen)], 1)

    def imputed() -> Array:
        rest, shift = masked.imputed(lower, seen, known)
        return jnp.concatenate([jnp.where(seen == 0, shift, known), rest], 1)

    return repair((seen == 0).any(), imputed, jnp.pad(known, ((0, 0), (0, len(lower)))))


def step(later: Later, fixed: Terms, row: tuple[Terms, Link], *, independent: bool) -> Any:
    terms, link = row[0].completed(fixed), row[1]
    white, common = smoothing.earlier(later.white, link)
    mean, lower = smoothing.coloured(white.mean, link).T, Triangle(link.lower)
    state, (totals, errors), new = (
        jnp.concatenate([mean, product(lower, Triangle(white.lower))], 1),
        later.sums,
        {},
    )
    if "observation" in totals:
        noise = _observation_noise(terms, state, independent)
        new["observation"] = _sums(noise, state, totals["observation"])
    if "transition" in totals:
        # These columns of x share their sources with those of the next state.
        own = jnp.concatenate([mean, product(lower, common), product(lower, link.noise)], 1)
        size = len(mean)
        ahead = later.state - jnp.pad(terms.transition_offset.T, ((0, 0), (0, size)))
        noise = jnp.pad(ahead, ((0, 0), (0, size))) - product(terms.transition, own)
        noise, own = (jnp.where(later.exists == 0, 0, a) for a in (noise, own))
        new["transition"] = _sums(noise, own, totals["transition"])
    pairs = jax.tree.map(lambda a, b, term: accumulated((a, b), term), totals, errors, new)
    sums = jax.tree.transpose(jax.tree.structure(new), None, pairs) if new else later.sums
    return Later(white, state, jnp.ones_like(later.exists), sums), None


def regressed(sums: Sums) -> tuple[Array, Array]:
    """The change of the matrix that leaves the least noise, and the `noise` that is then left."""
    # A direction in which the state never moves says nothing, and the matrix stays as it is there.
    ridge = 1 + 4 * linalg.dependence_share(sums.state) * linalg.identity(sums.state)
    lower = linalg.cholesky(linalg.with_unit_pivots(sums.state * ridge))
    white = linalg.solve(lower, sums.cross.T)
    return linalg.solve_transposed(lower, white).T, sums.noise - outer(white.T)
