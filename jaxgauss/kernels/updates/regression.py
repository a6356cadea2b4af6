"""The posterior of a small state under many independent observations, in O(q p²)."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.held import Held
from jaxgauss.kernels.algebra.layout import from_lanes
from jaxgauss.kernels.algebra.products import flipped, matmul, product
from jaxgauss.kernels.algebra.repair import where_needed
from jaxgauss.kernels.densities import least_squares
from jaxgauss.kernels.densities.maps import affine, times
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.moments.scatter import row_factor
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.updates import update


def _noisy_kernel(route: Route, effect: Array, residual: Array) -> list[Array]:
    """The posterior of a standard normal u, given `residual` = `effect` u + unit noise."""
    held = Held.for_vectors(route, effect.shape[1], residual.shape[1] + effect.shape[2])
    # Reversing the coordinates makes the transposed whitener lower triangular, unless they moved.
    found = least_squares.span(held, held.columns(effect[..., ::-1]))
    misfit, fitted = least_squares.solve(held, found, held.enter(residual))
    order, whitener = held.to_lanes(found.order), held.to_lanes(found.whitener)
    root = product(route, flipped(order), flipped(whitener))[::-1, ::-1]
    moved = ~rules.every_row(blocks.pivots(route, order) == 1)[None, None]
    rotated = partial(blocks.square_root, route.for_repairs(), root, jnp.zeros_like(root[0]))
    return [
        from_lanes(route, where_needed(route, moved, rotated, root, heavy=True)),
        held.leave(held.times(fitted, found.order))[..., ::-1],
        held.leave(held.sum(misfit**2, 1) + held.sum(fitted**2, 1)),
        least_squares.volume(held, found),
    ]


def _noisy(design: Array, lower: Array, residual: Array) -> tuple[Array, ...]:
    """The new factor, the mean's shift and the evidence's two terms, under unit noise."""
    size = lower.shape[-1]
    results = [(size, size), (size,), (1,), (1, 1)]
    root, source, distance, volume = run(
        _noisy_kernel, [matmul(design, lower)], [residual], results, size=size
    )
    return matmul(lower, root), times(lower, source), distance[..., 0], volume[..., 0, 0]


def _exact(matrix: Array, exact: Array, lower: Array, mean: Array, z: Array) -> tuple[Array, ...]:
    """The update by the rows marked `exact`, rotated into at most p that say the same."""
    size = lower.shape[-1]
    rows = jnp.where(exact[..., None], matrix, 0)
    triangle = row_factor(rows, rare=True)
    unused = (triangle.diagonal(0, -2, -1) == 0).astype(lower.dtype)
    # The places left over hold 0 = 0 y + unit noise, which changes nothing.
    noise = unused[..., None] * jnp.eye(size, dtype=lower.dtype)[(None,) * (unused.ndim - 1)]
    basis = matmul(factor.inverse(triangle + noise), rows.mT)
    rotated = times(basis, jnp.where(exact, z, 0)) * (1 - unused)
    *result, volume = update.posterior(
        triangle.mT, lower, noise, mean, rotated, jnp.zeros(size, lower.dtype)
    )
    independent = size - unused.sum(-1) == exact.sum(-1).astype(lower.dtype)
    return *result, jnp.where(independent, volume, -jnp.inf)


def posterior(
    matrix: Array, lower: Array, spread: Array, mean: Array, z: Array
) -> tuple[Array, Array, Array, Array]:
    """As `update.posterior`, for noise with standard deviations `spread` and a mean of zero.

    All operands have the same number of batch axes.
    """
    exact = spread == 0
    spread = jnp.where(exact, 1, spread)
    weight = jnp.where(exact, 0, 1 / spread)
    residual = affine(-matrix, mean, z) * weight
    lower, shift, distance, volume = _noisy(matrix * weight[..., None], lower, residual)
    volume = volume + 2 * jnp.log(spread).sum(-1)
    lower, mean, more_distance, more_volume = lax.cond(
        exact.any(),
        lambda lower, mean: _exact(matrix, exact, lower, mean, z),
        lambda lower, mean: (lower, mean, jnp.zeros_like(distance), jnp.zeros_like(volume)),
        lower,
        mean + shift,
    )
    return lower, mean, distance + more_distance, volume + more_volume
