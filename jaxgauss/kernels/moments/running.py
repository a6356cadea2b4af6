"""Moments that take in one row at a time, in O(p²). Nothing is ever taken out of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.moments.merge import two_sum
from jaxgauss.linalg import Triangle, diagonal, outer, rules


class Running(NamedTuple):
    """Every field is a matrix."""

    weights: Array
    """(1, 3): Σ w, Σ w², and how many rows were not finite. Those were read as zeros."""
    mean: Array
    """(2, p): the mean, and what rounding took from it."""
    root: Array
    """A factor (p, p) of the scatter, or the root of its diagonal (1, p)."""


class Row(NamedTuple):
    x: Array
    error: Any
    """What rounding took from x, if anything."""
    weight: Any


def _pooled(a: Running, weights: Array, mean: Array) -> tuple[Array, Array, Array]:
    """The weights and the mean of both, and the row that their gap adds to the scatter."""
    total, count, other = a.weights + weights, a.weights[:, :1], weights[:, :1]
    # The mean moves from that of the heavier part, so a far row of slight weight costs no digits.
    swap = other > count
    heavy, light = jnp.where(swap, mean, a.mean), jnp.where(swap, a.mean, mean)
    share = jnp.where(swap, count, other) / rules.nonzero(total[:, :1])
    gap = (light[:1] - heavy[:1]) + (light[1:] - heavy[1:])
    gap = jnp.where(share == 0, 0, gap)
    moved = jnp.concatenate(two_sum(heavy[:1], share * gap + heavy[1:]))
    return total, moved, rules.safe_root(jnp.where(swap, other, count) * share) * gap


def _lengths(*parts: Array) -> Array:
    stack = jnp.concatenate(parts)
    peak = rules.nonzero(rules.peak(lax.stop_gradient(stack), 0))[None]
    return peak * rules.safe_root(((stack / peak) ** 2).sum(0, keepdims=True))


def added(state: Running, row: Row, *, ranked: bool = False) -> Running:
    """A row of weight zero changes nothing, whatever it holds.

    A root that will not be `joined` must be `ranked` here, to show which columns are dependent.
    """
    weight = jnp.ones_like(row.x[:, :1]) if row.weight is None else row.weight
    mean = jnp.concatenate([row.x, jnp.zeros_like(row.x) if row.error is None else row.error])
    fault = (weight != 0) & ~(jnp.isfinite(row.x).all() & jnp.isfinite(weight))
    mean, weight = jnp.where(fault | (weight == 0), 0, mean), jnp.where(weight < jnp.inf, weight, 1)
    own = jnp.concatenate([weight, weight**2, fault.astype(weight.dtype)], 1)
    weights, mean, gap = _pooled(state, own, mean)
    if len(state.root) == 1:
        return Running(weights, mean, _lengths(state.root, gap))
    columns = jnp.concatenate([state.root, gap.T], 1)
    return Running(weights, mean, (dependence.widened if ranked else dependence.rotated)(columns))


@jax.custom_jvp
def _joined_root(a: Array, b: Array, gap: Array) -> Array:
    square = outer(Triangle(a)) + outer(Triangle(b)) + gap * gap.T
    lower = linalg.cholesky(square)
    failed = ~linalg.kept_digits(lower, diagonal(square))
    return repair(failed, lambda: dependence.widened(jnp.concatenate([a, b, gap], 1)), lower)


@_joined_root.defjvp
def _joined_root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = _joined_root(*primals)
    return lower, linalg.root_tangent(lower, primals, tangents)


def joined(a: Running, b: Running) -> Running:
    """O(p³)."""
    weights, mean, gap = _pooled(a, b.weights, b.mean)
    root = (
        _lengths(a.root, b.root, gap) if len(a.root) == 1 else _joined_root(a.root, b.root, gap.T)
    )
    return Running(weights, mean, root)


def finished(state: Running) -> Running:
    """With NaN if a row was not finite. Until now, none could reach a neighbour's derivative."""
    mean, root = (jnp.where(state.weights[:, 2:] == 0, a, jnp.nan) for a in state[1:])
    return Running(state.weights, mean, root)


def absorbed(state: Running, item: Row | Running) -> Running:
    return added(state, item) if isinstance(item, Row) else joined(state, item)


def decay_terms(log_factor: Array) -> Array:
    """(..., 2, 4), for `decayed`. A factor near 1 is kept as its difference from 1."""
    logs = (
        log_factor[..., None]
        * jnp.array([1, 2, 0, 0.5], log_factor.dtype)[(None,) * log_factor.ndim]
    )
    near = logs > -1
    return jnp.stack([near.astype(logs.dtype), jnp.where(near, jnp.expm1(logs), jnp.exp(logs))], -2)


def decayed(state: Running, terms: Array) -> Running:
    """With every weight times a factor."""
    weights = state.weights * terms[:1, :3] + state.weights * terms[1:, :3]
    return Running(weights, state.mean, state.root * terms[0, 3] + state.root * terms[1, 3])
