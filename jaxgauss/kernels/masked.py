"""Coordinates that are missing in a pattern known only at run time. `seen` is 1 or 0 for each."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxgauss.kernels import blocks, density, gram, routes, rules, update
from jaxgauss.kernels.layout import from_lanes, points_from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.library import lanes_last
from jaxgauss.kernels.observe import Joint, rotate
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Route


def _marginal(route: Route, lower: Array, seen: Array) -> Array:
    if lower.shape[1] >= routes.SQUARED_SIZE:
        rows, unit = lower * seen.mT, jnp.eye(lower.shape[1], dtype=lower.dtype)[None] * (1 - seen)
        floor = update.subset_floor(route, lanes_last(rows), lanes_last(lower))
        return to_lanes(route, gram.root(route, unit, rows, floor.T))
    lower, seen = to_lanes(route, lower), blocks.transpose(to_lanes(route, seen))
    rows = jnp.concatenate([blocks.identity(lower) * (1 - seen), lower * seen], axis=1)
    return blocks.triangularise(route, rows, update.subset_floor(route, rows, lower))


def _marginal_kernel(route: Route, lower: Array, seen: Array) -> list[Array]:
    return [from_lanes(route, _marginal(route, lower, seen))]


def _log_prob_kernel(route: Route, lower: Array, seen: Array, x: Array, mean: Array) -> list[Array]:
    return [density.tile_log_prob(route, _marginal(route, lower, seen), x, mean)[..., None]]


def marginal(lower: Array, seen: Array) -> Array:
    """The factor in which the missing coordinates are independent, with variance 1."""
    size = lower.shape[-1]
    return run(_marginal_kernel, [lower, seen[..., None, :]], [], [(size, size)], size=size)[0]


def log_prob(lower: Array, seen: Array, x: Array, mean: Array) -> Array:
    """The log-density under `marginal`, which is never stored."""
    matrices = [lower, seen[..., None, :]]
    return run(_log_prob_kernel, matrices, [x, mean], [(1,)], size=lower.shape[-1])[0][..., 0]


def _rotated(route: Route, lower: Array, seen: Array, residual: Array) -> tuple[Array, Array]:
    # Exact observations of what is seen, and in place of the rest, noise that says nothing.
    joint = Joint(blocks.identity(lower) * (1 - seen), lower * seen, None, lower)
    floor = blocks.dependence_floor(lower) * seen[:, 0]
    found = rotate(route, joint, Partial(lambda a: a, floor), residual)
    return found.lower * (1 - seen), found.shift


def _missing_precision(route: Route, whitener: Array, seen: Array) -> tuple[Array, Array]:
    """The whitener's columns for what is missing, and their products, with 1 for the rest."""
    free = whitener * (1 - seen)
    return free, blocks.product(route, blocks.transpose(free), free) + blocks.identity(free) * seen


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _informed(route: Route, lower: Array, seen: Array, residual: Array) -> tuple[Array, Array]:
    """The same from the precision, which is cheaper. Lanes that lose digits are rotated."""
    times, whitener = partial(blocks.product, route), blocks.inverse(route, lower)
    # Reversing the coordinates makes the inverse of a Cholesky factor lower triangular.
    free, precision = _missing_precision(route, whitener[:, ::-1], blocks.transpose(seen[::-1]))
    root = blocks.cholesky(route, precision)
    factor = blocks.transpose(blocks.inverse(route, root))
    pull = times(blocks.transpose(free), times(whitener, residual))
    shift = -times(factor, times(blocks.transpose(factor), pull))[::-1]
    sound = blocks.kept_digits(route, root, blocks.pivots(route, precision))
    found = factor[::-1, ::-1] * (1 - seen), shift
    return repaired(found, ~sound, partial(_rotated, route), (lower, seen, residual), axis=-1)


@_informed.defjvp
def _informed_jvp(route: Route, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_rotated, route), primals, tangents)


def _impute_kernel(route: Route, lower: Array, seen: Array, residual: Array) -> list[Array]:
    method = _informed if lower.shape[1] >= routes.INFORMATION_COUNT else _rotated
    seen, residual = blocks.transpose(to_lanes(route, seen)), points_to_lanes(route, residual)
    lower, shift = method(route, to_lanes(route, lower), seen, residual)
    return [from_lanes(route, lower), points_from_lanes(route, shift)]


def impute(lower: Array, seen: Array, residual: Array) -> list[Array]:
    """The factor and the mean's shift, given `residual` where it is seen."""
    size, matrices = lower.shape[-1], [lower, seen[..., None, :]]
    return list(run(_impute_kernel, matrices, [residual], [(size, size), (size,)], size=size))


def _expect_kernel(route: Route, whitener: Array, residual: Array, seen: Array) -> list[Array]:
    whitener, residual, seen = (to_lanes(route, a) for a in (whitener, residual, seen))
    white = blocks.product(route, whitener, blocks.transpose(residual))
    free, precision = _missing_precision(route, whitener, seen)
    root = blocks.cholesky(route, precision)
    basis = blocks.solve(route, root, blocks.transpose(free))
    projector = blocks.product(route, blocks.transpose(basis), basis)
    white = white - blocks.product(route, projector, white)
    misfit = rules.row_sum(white**2) + density.log_determinant(route, root)[None]
    second = projector + white * blocks.transpose(white)
    terms = jnp.concatenate([second.reshape(-1, *white.shape[1:]), white, misfit[None]])
    return [from_lanes(route, blocks.transpose(terms))]


def expectations(whitener: Array, residual: Array, seen: Array) -> Array:
    """For y = W (x - mean): E[y yᵀ], E[y] and a misfit, given what is seen, side by side.

    `residual` is x - mean, with zero where it is missing. The missing entries can move y within the
    span of their columns of W. In that span y is standard normal, and across it y is known. The
    misfit plus ln det Σ is the distance plus the log-determinant of what is seen.
    """
    size = whitener.shape[-1]
    matrices = [whitener, residual[..., None, :], seen[..., None, :]]
    return run(_expect_kernel, matrices, [], [(1, size * size + size + 1)], size=size)[0][..., 0, :]
