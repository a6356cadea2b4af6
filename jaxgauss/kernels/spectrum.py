"""The eigenvalues and eigenvectors of a covariance, from its factor."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels import blocks, routes, rules
from jaxgauss.kernels.layout import from_lanes, to_lanes
from jaxgauss.kernels.library import lanes_last, matmul
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Arithmetic, Route

_SWEEPS = 30


def round_robin(half: int) -> np.ndarray:
    """The next seating. Seat i meets seat half + i, and then all but the first move one along."""
    ring = [*range(1, half), *range(2 * half - 1, half - 1, -1)]
    seats = np.arange(2 * half)
    seats[ring] = np.roll(ring, 1)
    return seats


def _jacobi(lower: Array) -> tuple[Array, Array]:
    """Rotate pairs of rows of [L, I] until those of L are orthogonal. Nothing is squared."""
    size = len(lower)
    half = -(-size // 2)
    rows = jnp.concatenate([lower, blocks.identity(lower)], axis=1)
    rows = jnp.pad(rows, ((0, 2 * half - size), (0, 0), (0, 0)))
    seats = round_robin(half)

    def dot(a: Array, b: Array) -> Array:
        return rules.row_sum(blocks.transpose(a[:, :size] * b[:, :size]))[:, None]

    def turn(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, moved = state
        a, b = rows[:half], rows[half:]
        aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
        skew = abs(ab) > rules.rounding(ab) * lax.sqrt(aa) * lax.sqrt(bb)
        skew &= jnp.minimum(aa, bb) > 0
        ratio = (bb - aa) / (2 * ab)
        slope = jnp.where(ratio < 0, -1, 1) / (abs(ratio) + jnp.hypot(ratio, 1))
        slope = jnp.where(skew, slope, 0)
        cosine = jnp.where(skew, lax.rsqrt(1 + slope**2), 1)
        cosine, sine = lax.optimization_barrier((cosine, cosine * slope))
        rows = jnp.concatenate([cosine * a - sine * b, sine * a + cosine * b])
        return rows[seats], moved | (sine != 0).any()

    def sweep(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        return *lax.fori_loop(0, 2 * half - 1, turn, (state[0], False)), state[2] + 1

    start = rows, jnp.array(True), 0
    rows = lax.while_loop(lambda s: s[1] & (s[2] < _SWEEPS), sweep, start)[0][:size]
    variances, axes = dot(rows, rows)[:, 0], blocks.transpose(rows[:, size:])
    order = jnp.argsort(variances, axis=0, descending=True)
    return jnp.take_along_axis(variances, order, 0), jnp.take_along_axis(axes, order[None], 1)


def _by_library(lower: Array) -> tuple[Array, Array]:
    """From the covariance, unless squaring costs its smallest variance too many digits."""

    def singular_values(lower: Array) -> tuple[Array, Array]:
        axes, spreads, _ = jnp.linalg.svd(lower)
        return spreads**2, axes

    variances, axes = jnp.linalg.eigh(matmul(lower, lower.mT), symmetrize_input=False)
    sound = variances[:, 0] * routes.LOST_UNITS > variances[:, -1]
    return repaired((variances[:, ::-1], axes[..., ::-1]), ~sound, singular_values, (lower,), 0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _decompose(route: Route, lower: Array) -> tuple[Array, Array]:
    failed = jnp.isnan(lower[-1:, -1])
    lower = jnp.where(failed[None], 0, lower)
    if route.arithmetic is Arithmetic.LIBRARY:
        variances, axes = map(lanes_last, _by_library(jnp.moveaxis(lower, -1, 0)))
    else:
        variances, axes = _jacobi(lower)
    largest = jnp.take_along_axis(axes, abs(axes).argmax(0)[None], axis=0)
    axes = jnp.where(largest < 0, -axes, axes)
    return jnp.where(failed, jnp.nan, variances), jnp.where(failed[None], jnp.nan, axes)


@_decompose.defjvp
def _decompose_jvp(route: Route, primals: Any, tangents: Any) -> Any:
    # With X = Uᵀ dΣ U: dλ_i = X_ii and du_j = Σ_i u_i X_ij / (λ_j - λ_i). Axes of equal variance
    # are not determined, and are taken not to turn into each other.
    variances, axes = _decompose(route, *primals)
    moved, rows = (blocks.product(route, blocks.transpose(axes), *a) for a in (tangents, primals))
    half = blocks.product(route, moved, blocks.transpose(rows))
    change = half + blocks.transpose(half)
    gap = variances[None] - variances[:, None]
    tied = abs(gap) <= rules.rounding(gap) * (variances[None] + variances[:, None])
    turn = change * jnp.where(tied, 0, 1 / jnp.where(tied, 1, gap))
    return (variances, axes), (blocks.pivots(route, change), blocks.product(route, axes, turn))


def _kernel(route: Route, lower: Array) -> list[Array]:
    if lower.shape[1] > routes.JACOBI_SIZE:
        route = Route(Arithmetic.LIBRARY, route.tiled)
    variances, axes = _decompose(route, to_lanes(route, lower))
    return [from_lanes(route, variances[None]), from_lanes(route, axes)]


def principal_axes(lower: Array) -> tuple[Array, Array]:
    """Variances, largest first, and axes in columns, each with its largest entry positive."""
    size = lower.shape[-1]
    variances, axes = run(_kernel, [lower], [], [(1, size), (size, size)], size=size)
    return variances[..., 0, :], axes
