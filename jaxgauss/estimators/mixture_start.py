"""Where EM starts: from k-means on standardised columns, or from a given mixture."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.covariances.base import embed_diagonal
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.estimators.mixture_step import Form, Parameters, Rows, expect, floor, maximise
from jaxgauss.kernels import factor

_LLOYD_STEPS = 4
_SHARPNESS = 1e4


def _seeds(count: int, key: Array, rows: Rows) -> Array:
    """Greedy k-means++ for one dataset: of a few rows drawn by squared distance, keep the best."""
    x, weights = rows.x, jnp.ones_like(rows.x[:, 0]) if rows.weights is None else rows.weights

    def standard(x: Array) -> Array:
        return jnp.nan_to_num((x - rows.frame[:1]) * rows.frame[1:], posinf=0, neginf=0)

    def add_seed(nearest: Array, key: Array) -> tuple[Array, Array]:
        odds = jnp.where(weights == 0, 0, weights * jnp.where(jnp.isinf(nearest), 1, nearest))
        odds = jnp.where(odds.sum() > 0, odds, weights)
        trials = standard(x[jax.random.choice(key, len(x), (2 + int(math.log(count)),), p=odds)])
        closer = lax.map(
            lambda t: jnp.minimum(nearest, ((standard(x) - t[None]) ** 2).sum(1)), trials
        )
        best = jnp.where(weights[None] == 0, 0, weights[None] * closer).sum(1).argmin()
        return closer[best], trials[best]

    return lax.scan(add_seed, jnp.full_like(weights, jnp.inf), jax.random.split(key, count))[1]


def by_k_means(form: Form, key: Array, rows: Rows, count: int, restarts: int) -> Parameters:
    # Every dataset uses the same keys, so its fit does not depend on its place in the batch.
    seeds = jax.vmap(jax.vmap(partial(_seeds, count), (0, None)), (None, 0))
    means = seeds(jax.random.split(key, restarts), rows).reshape(-1, count, rows.x.shape[-1])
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
