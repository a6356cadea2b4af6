"""The eigenvalues and eigenvectors of a covariance, from its factor."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import operations, thresholds
from jaxgauss.engine.operations import anywhere, loop, repair, take
from jaxgauss.engine.primitive import run
from jaxgauss.linalg import Triangle, diagonal, outer, product, rules

_SWEEPS = 30


def _orthogonalised(rows: Array) -> Array:
    """Rotate pairs of p rows until their first p entries are orthogonal. Nothing is squared."""
    size = len(rows)
    half = -(-size // 2)
    seats, enough = rules.round_robin(half), rules.rounding(rows)
    pair, other = seats % half, (seats + half) % (2 * half)
    sign = np.where(seats < half, -1, 1).astype(rows.dtype)

    def turn(going: Array, _: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, largest_tilt, largest_slope = state
        own = rows[:, :size]
        (aa, bb), ab = jnp.split((own**2).sum(1), 2), (own[:half] * own[half:]).sum(1)
        tilt = jnp.where(jnp.minimum(aa, bb) > 0, abs(ab) / (lax.sqrt(aa) * lax.sqrt(bb)), 0)
        ratio = abs(bb - aa) / (2 * abs(ab))
        slope = 1 / (ratio + jnp.where(ratio < 1e9, lax.sqrt(1 + ratio**2), ratio))
        slope = jnp.where((bb < aa) == (ab < 0), slope, -slope)
        slope = jnp.where(going & (tilt > enough), slope, 0)
        cosine = 1 / lax.sqrt(1 + slope**2)
        kept, given = take(cosine, pair), take(cosine * slope, pair) * sign
        rows = kept[:, None] * take(rows, seats) + given[:, None] * take(rows, other)
        return rows, jnp.maximum(largest_tilt, tilt), jnp.maximum(largest_slope, abs(slope))

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, going, count = state
        zero = jnp.zeros(half, rows.dtype)
        rows, *seen = loop(2 * half - 1, partial(turn, going), (rows, zero, zero))
        # A rotation passes on only the product of its angle and the tilts that are still there.
        tilt, slope = map(rules.peak, seen)
        return rows, going & (tilt * jnp.maximum(tilt, slope) > enough), count + 1

    start = jnp.pad(rows, ((0, 2 * half - size), (0, 0))), jnp.bool(True), jnp.int32(0)
    return lax.while_loop(lambda s: anywhere(s[1]) & (s[2] < _SWEEPS), sweep, start)[0][:size]


def _by_rotations(lower: Array) -> tuple[Array, Array]:
    """L V = U S has the axes for columns. If one of those is zero, Uᵀ L = S Vᵀ finds them all."""
    size, rows = len(lower), _orthogonalised(lower.T)
    variances = (rows**2).sum(1)

    def carried() -> tuple[Array, Array]:
        peak = rules.nonzero(rules.peak(lower))
        rows = _orthogonalised(jnp.concatenate([lower / peak, linalg.identity(lower)], 1))
        return (rows[:, :size] ** 2).sum(1) * peak * peak, rows[:, size:]

    faint = variances.min() <= float(jnp.finfo(lower.dtype).tiny) / rules.rounding(lower)
    usual = variances, rows * (1 / lax.sqrt(variances))[:, None]
    variances, rows = repair(faint, carried, usual)
    place, index = operations.ranks(-variances), jnp.arange(size, dtype=jnp.int32)
    order = (index[:, None] == place[None]).astype(lower.dtype)
    return product(order, variances[:, None])[:, 0], product(order, rows).T


def _by_library(lower: Array) -> tuple[Array, Array]:
    failed = jnp.isnan(lower[-1, -1])
    lower = jnp.where(failed, 0, lower)
    variances, axes = jnp.linalg.eigh(outer(lower), symmetrize_input=False)

    def unsquared() -> tuple[Array, Array]:
        axes, deviations, _ = jnp.linalg.svd(lower)
        return deviations**2, axes

    lost = ~failed & (variances[0] <= variances[-1] / rules.LOST_UNITS)
    variances, axes = repair(lost, unsquared, (variances[::-1], axes[:, ::-1]))
    return jnp.where(failed, jnp.nan, variances), jnp.where(failed, jnp.nan, axes)


def _kernel(lower: Array) -> list[Array]:
    variances, axes = (_by_library if len(lower) > thresholds.JACOBI_ORDER else _by_rotations)(
        lower
    )
    return [variances[None], jnp.where((axes.max(0) < -axes.min(0))[None], -axes, axes)]


def _rule(results: Any, operands: Any, tangents: Any) -> list[Array]:
    # With X = Uᵀ dΣ U: dλ_i = X_ii and du_j = Σ_i u_i X_ij / (λ_j - λ_i). Axes of equal variance
    # are not determined, and are taken not to turn into each other.
    variances, axes = results
    half = product(product(axes.T, *tangents), product(axes.T, Triangle(*operands)).T)
    change, gap = half + half.T, variances - variances.T
    tied = abs(gap) <= rules.rounding(gap) * (variances + variances.T)
    turn = change * jnp.where(tied, 0, 1 / jnp.where(tied, 1, gap))
    return [diagonal(change)[None], product(axes, turn)]


def principal_axes(lower: Array) -> tuple[Array, Array]:
    """Variances, largest first, and axes in columns, each with its largest entry positive."""
    size = lower.shape[-1]
    variances, axes = run(_kernel, [lower], [], [(1, size), (size, size)], tangent=_rule)
    return variances[..., 0, :], axes
