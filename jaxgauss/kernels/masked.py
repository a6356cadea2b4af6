"""Coordinates that are missing in a pattern known only at run time. `seen` is 1 or 0 for each."""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxgauss.kernels import blocks, density, gram, routes, rules, update
from jaxgauss.kernels.layout import from_lanes, points_from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.library import lanes_last
from jaxgauss.kernels.observe import Joint, rotate
from jaxgauss.kernels.primitive import run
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


def _impute_kernel(route: Route, lower: Array, seen: Array, residual: Array) -> list[Array]:
    # Exact observations of what is seen, and in place of the rest, noise that says nothing.
    lower, seen = to_lanes(route, lower), blocks.transpose(to_lanes(route, seen))
    joint = Joint(blocks.identity(lower) * (1 - seen), lower * seen, None, lower)
    floor = blocks.dependence_floor(lower) * seen[:, 0]
    found = rotate(route, joint, Partial(lambda a: a, floor), points_to_lanes(route, residual))
    return [from_lanes(route, found.lower * (1 - seen)), points_from_lanes(route, found.shift)]


def impute(lower: Array, seen: Array, residual: Array) -> list[Array]:
    """The factor and the mean's shift, given `residual` where it is seen."""
    size, matrices = lower.shape[-1], [lower, seen[..., None, :]]
    return list(run(_impute_kernel, matrices, [residual], [(size, size), (size,)], size=size))


def _expect_kernel(route: Route, whitener: Array, residual: Array, seen: Array) -> list[Array]:
    whitener, residual, seen = (to_lanes(route, a) for a in (whitener, residual, seen))
    white = blocks.product(route, whitener, blocks.transpose(residual))
    free = whitener * (1 - seen)
    precision = blocks.product(route, blocks.transpose(free), free) + blocks.identity(free) * seen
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
