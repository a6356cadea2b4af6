"""Coordinates that are missing in a pattern known only at run time. `seen` is 1 or 0 for each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import from_lanes, points_from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.algebra.products import flipped, outer, product
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.densities import density
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import roots, triangles
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.updates import update
from jaxgauss.kernels.updates.observe import Joint, Rank, rotate, seen_factor, tangent


def _marginal_stack(route: Route, lower: Array, seen: Array) -> Stack:
    lower, seen = to_lanes(route, lower), to_lanes(route, seen)[0]
    rows = lower * seen[:, None]
    return Stack(1 - seen, rows, update.subset_floor(route, rows, blocks.pivots(route, lower)))


def _log_prob_kernel(route: Route, lower: Array, seen: Array, x: Array, mean: Array) -> list[Array]:
    lower = roots.factor(route, _marginal_stack(route, lower, seen))
    return [density.tile_log_prob(route, lower, x, mean)[..., None]]


def marginal(lower: Array, seen: Array) -> Array:
    """The factor in which the missing coordinates are independent, with variance 1."""
    return roots.of_batch(_marginal_stack, [lower, seen[..., None, :]], lower.shape[-1], (0,))


def log_prob(lower: Array, seen: Array, x: Array, mean: Array) -> Array:
    """The log-density under `marginal`, which is never stored."""
    matrices = [lower, seen[..., None, :]]
    return triangles.run(_log_prob_kernel, matrices, [x, mean], [(1,)], size=lower.shape[-1])[0][
        ..., 0
    ]


def _posed(route: Route, lower: Array, seen: Array) -> tuple[Joint, Rank]:
    """Exact observations of what is seen, and in place of the rest, noise that says nothing."""
    rows = lower * seen
    floor = update.subset_floor(route, rows, blocks.pivots(route, lower))
    return Joint(blocks.identity(lower) * (1 - seen), rows, None, lower), Rank(floor)


def _rotated(route: Route, lower: Array, seen: Array, residual: Array) -> tuple[Array, Array]:
    found = rotate(route, *_posed(route, lower, seen), residual)
    return found.lower * (1 - seen), found.shift


def _missing_precision(route: Route, whitener: Array, seen: Array) -> tuple[Array, Array]:
    """The whitener's columns for what is missing, and their products, with 1 for the rest."""
    free = whitener * (1 - seen)
    return free, outer(route, flipped(free)) + blocks.on_diagonal(seen[0])


def _informed(route: Route, lower: Array, seen: Array, residual: Array) -> tuple[Array, Array]:
    """The same from the precision, which is cheaper. Lanes that lose digits are rotated."""
    times, whitener = partial(product, route), blocks.inverse(route, lower)
    # Reversing the coordinates makes the inverse of a Cholesky factor lower triangular.
    free, precision = _missing_precision(route, whitener[:, ::-1], blocks.transpose(seen[::-1]))
    root = blocks.cholesky(route, precision)
    factor = blocks.inverse(route, root)
    pull = times(flipped(free), times(whitener, residual))
    shift = -times(flipped(factor), times(factor, pull))[::-1]
    sound = blocks.kept_digits(route, root, blocks.pivots(route, precision))
    found = blocks.mirrored(factor) * (1 - seen), shift
    return repaired(
        found, ~sound, partial(_rotated, route.for_repairs()), (lower, seen, residual), axis=-1
    )


def _in_lanes(route: Route, lower: Array, seen: Array, residual: Array) -> tuple[Array, ...]:
    seen = blocks.transpose(to_lanes(route, seen))
    return to_lanes(route, lower), seen, points_to_lanes(route, residual)


def _impute_kernel(route: Route, *tiles: Array) -> list[Array]:
    method = _informed if tiles[0].shape[1] >= routes.INFORMATION_COUNT else _rotated
    lower, shift = method(route, *_in_lanes(route, *tiles))
    return [from_lanes(route, lower), points_from_lanes(route, shift)]


def _impute_rule(route: Route, results: Any, tiles: Any, moved: Any) -> list[Array]:
    (lower, seen, residual), (d_lower, _, d_residual) = (
        _in_lanes(route, *a) for a in (tiles, moved)
    )
    marginal = seen_factor(route, *_posed(route, lower, seen))
    rows = (lower * seen, lower, residual), (d_lower * seen, d_lower, d_residual)
    change = tangent(route, to_lanes(route, results[0]), marginal, *rows)
    return [from_lanes(route, change.lower * (1 - seen)), points_from_lanes(route, change.shift)]


def impute(lower: Array, seen: Array, residual: Array) -> Sequence[Array]:
    """The factor and the mean's shift, given `residual` where it is seen."""
    size, matrices = lower.shape[-1], [lower, seen[..., None, :]]
    results = [(size, size), (size,)]
    return triangles.run(
        _impute_kernel, matrices, [residual], results, size=size, tangent=_impute_rule
    )


def _expect_kernel(route: Route, whitener: Array, residual: Array, seen: Array) -> list[Array]:
    whitener, residual, seen = (to_lanes(route, a) for a in (whitener, residual, seen))
    white = product(route, whitener, flipped(residual))
    free, precision = _missing_precision(route, whitener, seen)
    root = blocks.cholesky(route, precision)
    basis = blocks.solve(route, root, blocks.transpose(free))
    projector = outer(route, flipped(basis))
    white = white - product(route, projector, white)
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
