"""One step of EM for mixtures of standardised rows, on a batch of (datasets, restarts)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.covariances.base import embed_diagonal
from jaxgauss.engine import shards
from jaxgauss.kernels.densities import maps
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.mixtures import responsibility
from jaxgauss.kernels.mixtures.em_blocks import Model, Sums
from jaxgauss.linalg import matmul, rules


class Parameters(NamedTuple):
    weights: Array
    """(problems, k)."""
    means: Array
    root: Array
    """Triangles (problems, k or 1, p, p), or standard deviations (problems, k, p)."""

    def pivots(self) -> Array:
        return self.root.diagonal(0, 2, 3) if self.root.ndim == 4 else self.root

    def inverse(self) -> Array:
        return factor.inverse(self.root) if self.root.ndim == 4 else 1 / self.root

    def at_floor(self) -> Array:
        return self.pivots() < 2 * floor(self.means)


class Rows(NamedTuple):
    """Datasets (datasets, n, p), their weights, and the `frame` that standardises them."""

    x: Array
    weights: Array | None
    frame: Array
    added: Array | None = None
    """Standardised variances (datasets, p) that every component gets on top of its rows' own."""


class Form(NamedTuple):
    covariance: str
    holes: bool
    axes: shards.Axes = ()
    """The mesh axes along which other devices hold more rows."""


def floor(like: Array) -> float:
    """The least standard deviation of a component, as a share of the data's own."""
    return float(jnp.finfo(like.dtype).eps) ** 0.75


def expect(
    form: Form, now: Parameters, rows: Rows, active: Array | None, sharpness: float = 1
) -> Sums:
    (problems, count, size), full = now.means.shape, now.root.ndim == 4
    whitener = jnp.broadcast_to(now.inverse(), (problems, count, *now.root.shape[2:]))
    bias = rules.logarithm(now.weights) - jnp.log(now.pivots()).sum(-1)
    own = now.means, whitener.reshape(problems, -1, size), bias[..., None]
    own = *own, jnp.full((problems, 1, 1), sharpness, bias.dtype)
    own, active = jax.tree.map(lambda a: a.reshape(len(rows.x), -1, *a.shape[1:]), (own, active))
    x, weights, frame = jax.tree.map(lambda a: a[:, None], rows[:3])
    sums = responsibility.sums(Model(frame, *own), x, weights, active, full=full, holes=form.holes)
    sums = shards.total(sums, form.axes)
    mass, first, second, likelihood = (a.reshape(problems, *a.shape[2:]) for a in sums)
    second = second.reshape(whitener.shape)
    if rows.added is not None:
        # The moments that the rows would have under independent noise of that variance.
        noise = mass * jnp.repeat(rows.added, problems // len(rows.x), axis=0)[:, None]
        second += matmul(whitener * noise[:, :, None], whitener.mT) if full else noise * whitener**2
        # JAX 0.10 transposes the fixed point's solve only if every parameter has a tangent.
        mass, first = mass + 0 * noise[..., :1], first + 0 * noise
    return Sums(mass[..., 0], first, second, likelihood[:, 0, 0])


def maximise(form: Form, now: Parameters, sums: Sums) -> tuple[Parameters, Array]:
    """The next parameters, and the root of the gain in mean log-likelihood that they promise."""
    weights = sums.mass / sums.mass.sum(1, keepdims=True)
    # A component that no row claims stays where it is.
    empty = weights < float(jnp.finfo(weights.dtype).tiny) ** 0.5
    mass, inverse = jnp.where(empty, 1, sums.mass)[..., None], now.inverse()
    first = jnp.where(empty[..., None], 0, sums.first / mass)
    # A component is always a little wider than its rows, so that no step overshoots the floor.
    least = jnp.where(now.at_floor(), 1, 1 / 16).astype(mass.dtype) * floor(mass)
    ridge = 1 + rules.rounding(mass) * first.shape[-1] ** 0.5
    if now.root.ndim == 4:
        eye = embed_diagonal(jnp.ones_like(first))
        second = jnp.where(empty[..., None, None], eye, sums.second / mass[..., None])
        scatter = second * (1 + (ridge - 1) * eye) - first[..., None] * first[..., None, :]
        scatter = 0.5 * (scatter + scatter.mT)
        if form.covariance == "tied":
            scatter = (weights[..., None, None] * scatter).sum(1, keepdims=True)
        root, change = responsibility.updated_factor(now.root, inverse, scatter, least.max(-1))
        means = now.means + maps.times(now.root, first)
        step, change = maps.times(inverse, means - now.means), change - eye[:, :1]
        free = ~(now.at_floor() & (root.diagonal(0, 2, 3) < 2 * floor(mass)))
        change = jnp.where(free[..., None] & free[..., None, :], change**2, 0).sum(-1)
    else:
        scatter = jnp.where(empty[..., None], 1, sums.second / mass) * ridge - first**2
        scatter = jnp.maximum(scatter, 0) + (least * inverse) ** 2
        if form.covariance == "isotropic":
            scatter = jnp.broadcast_to(scatter.mean(-1, keepdims=True), scatter.shape)
        root, means = now.root * jnp.sqrt(scatter), now.means + now.root * first
        step, free = (means - now.means) * inverse, ~(now.at_floor() & (root < 2 * floor(mass)))
        change = jnp.where(free, (jnp.sqrt(scatter) - 1) ** 2, 0)
    # At the floor only rounding error moves, so those coordinates do not count.
    gain = weights * (change + jnp.where(free, 0.5 * step**2, 0)).sum(-1)
    gain = gain + 2 * (rules.safe_root(weights) - rules.safe_root(now.weights)) ** 2
    gain = gain.sum(1) + 0 * root.reshape(len(root), -1).sum(1)
    return Parameters(weights, means, root), jax.lax.stop_gradient(jnp.sqrt(gain))


def step(form: Form, now: Parameters, rows: Rows, active: Array | None) -> tuple[Parameters, Array]:
    return maximise(form, now, expect(form, now, rows, active))
