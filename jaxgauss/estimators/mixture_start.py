"""Where EM starts: from k-means on standardised columns, or from a given mixture."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.covariances.base import embed_diagonal
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.engine import buffers, shards
from jaxgauss.engine.shards import Axes
from jaxgauss.estimators.mixture_step import Form, Parameters, Rows, expect, floor, maximise
from jaxgauss.kernels.factors import factor

_LLOYD_STEPS = 4
_SHARPNESS = 1e4


@partial(buffers.jit, static_argnums=(1, 2, 3))
def chances(key: Array, count: int, restarts: int, dtype: Any) -> Array:
    """The random numbers in (0, 1] of k-means++: (restarts, count, trials).

    Every dataset uses the same, so its fit does not depend on its place in the batch.
    """
    draw = partial(jax.random.uniform, shape=(2 + int(math.log(count)),), dtype=dtype)
    keys = jax.vmap(partial(jax.random.split, num=count))(jax.random.split(key, restarts))
    return 1 - jax.vmap(jax.vmap(draw))(keys)


def _drawn(axes: Axes, x: Array, odds: Array, chances: Array) -> Array:
    """The rows at the shares `chances` of the running sum of `odds`, over all the devices."""
    running = jnp.cumsum(odds)
    ends = jnp.cumsum(shards.stacked(running[-1], axes))
    owners = jnp.searchsorted(ends, chances * ends[-1], method="compare_all")
    rest = chances * ends[-1] - jnp.pad(ends, (1, 0))[owners]
    own = x[jnp.searchsorted(running, jnp.minimum(rest, running[-1]))]
    return shards.held_by(owners[:, None], own, axes)


def _seeds(axes: Axes, chances: Array, rows: Rows) -> Array:
    """Greedy k-means++ for one dataset: of a few rows drawn by squared distance, keep the best."""
    x, weights = rows.x, jnp.ones_like(rows.x[:, 0]) if rows.weights is None else rows.weights

    def standard(x: Array) -> Array:
        return jnp.nan_to_num((x - rows.frame[:1]) * rows.frame[1:], posinf=0, neginf=0)

    def add_seed(nearest: Array, chances: Array) -> tuple[Array, Array]:
        odds = jnp.where(weights == 0, 0, weights * jnp.where(jnp.isinf(nearest), 1, nearest))
        odds = jnp.where(shards.total(odds.sum(), axes) > 0, odds, weights)
        trials = standard(_drawn(axes, x, odds, chances))
        closer = lax.map(
            lambda t: jnp.minimum(nearest, ((standard(x) - t[None]) ** 2).sum(1)), trials
        )
        cost = jnp.where(weights[None] == 0, 0, weights[None] * closer).sum(1)
        best = shards.total(cost, axes).argmin()
        return closer[best], trials[best]

    return lax.scan(add_seed, jnp.full_like(weights, jnp.inf), chances)[1]


def by_k_means(form: Form, chances: Array, rows: Rows) -> Parameters:
    seeds = jax.vmap(jax.vmap(partial(_seeds, form.axes), (0, None)), (None, 0))
    count = chances.shape[1]
    means = seeds(chances, rows).reshape(-1, count, rows.x.shape[-1])
    root = jnp.ones_like(means[:, : 1 if form.covariance == "tied" else count])
    root = embed_diagonal(root) if form.covariance in ("full", "tied") else root
    equal = Parameters(jnp.full_like(means[..., 0], 1 / count), means, root)

    def lloyd(_: int, last: Parameters) -> Parameters:
        now = equal._replace(means=last.means)
        return maximise(form, now, expect(form, now, rows, None, _SHARPNESS))[0]

    return lax.fori_loop(0, _LLOYD_STEPS, lloyd, equal)


def from_mixture(form: Form, init: Mixture, rows: Rows) -> Parameters:
    """`init` has one batch axis, like the rows."""
    centre, inverse = rows.frame[:, :1], rows.frame[:, 1:]
    components, weights = init.components, init.weights
    if form.covariance in ("full", "tied"):
        root = components.cholesky * inverse[..., None]
        if form.covariance == "tied":
            pooled = (weights[..., None, None] * factor.covariance(root)).sum(1, keepdims=True)
            root = factor.of_covariance(pooled)
        root = root + embed_diagonal(
            jnp.where(root.diagonal(0, 2, 3) == 0, floor(root), 0 * inverse)
        )
    else:
        variance = components.variance * inverse**2
        if form.covariance == "isotropic":
            variance = jnp.broadcast_to(variance.mean(-1, keepdims=True), variance.shape)
        root = jnp.maximum(jnp.sqrt(variance), floor(variance))
    return Parameters(weights, (components.mean - centre) * inverse, root)
