"""The Kullback-Leibler divergence, as a sum of terms that are never negative.

With M = Lb⁻¹ La, twice the divergence is the `excess` of each pivot of M, plus the squares of its
other entries, plus the squared Mahalanobis distance between the means.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.fusion import short_sum
from jaxgauss.engine.operations import repair, take
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.densities.support import off_support
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.linalg import diagonal, product, rules


def excess(a: Array, b: Array) -> Array:
    """r² - 1 - 2 ln r for r = a / b > 0, to full relative accuracy near r = 1.

    With e = r - 1 and t = e / (2 + e), ln r = 2 artanh t, whose series leaves
    e² + 2 e t - 4 (t³/3 + t⁵/5 + ...).
    """
    change = (a - b) / b
    near = abs(change) < 0.25
    t = jnp.where(near, change, 0) / (2 + jnp.where(near, change, 0))
    series = jnp.zeros_like(t)
    for power in range(9 if t.dtype == jnp.float32 else 19, 1, -2):
        series = series * t**2 + 1 / power
    far = change - jnp.log(a / b)
    return change**2 + 2 * jnp.where(near, change * t - 2 * t**3 * series, far)


def infinite(value: Array, apart: Array) -> Array:
    """Infinity where the supports are `apart`, unless an operand was NaN."""
    return jnp.where(apart & ~jnp.isnan(value), jnp.inf, value)


def _independent_kernel(a: Array, b: Array, mean_a: Array, mean_b: Array) -> list[Array]:
    gap, fixed = mean_a - mean_b, b == 0
    own = excess(rules.nonzero(a), rules.nonzero(b))
    own = jnp.where((a == 0) | fixed, infinite(0 * (a + b), (a == 0) != fixed), own)
    moved = (gap * jnp.where(fixed, 0, 1 / rules.nonzero(b))) ** 2
    moved = infinite(moved, fixed & off_support(gap, abs(mean_a) + abs(mean_b), 0))
    repeats = gap.shape[-1] // own.shape[-1]
    return [0.5 * (repeats * own.sum(-1, keepdims=True) + moved.sum(-1, keepdims=True))]


def independent(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For standard deviations `a` and `b`, (..., p) or (..., 1) if all p are alike."""
    deviations = [abs(a)[..., None, :], abs(b)[..., None, :]]
    return run(_independent_kernel, deviations, [mean_a, mean_b], [(1,)])[0][..., 0]


def _of_factors(a: Array, b: Array, gap: Array) -> tuple[Array, Array, Array]:
    """The divergence (n,) if the supports agree, with M - I and the whitened `gap` (p, n)."""
    # A zero pivot of b counts as 1, and its row is left out of the squares.
    unit, fixed = linalg.with_unit_pivots(b), (diagonal(b) == 0)[:, None]
    # Solving for M - I keeps the digits of a small difference.
    change, gap = linalg.divide(unit, a - b), linalg.solve(unit, gap)
    squares = (jnp.where(jnp.tri(len(a), k=-1, dtype=bool) & ~fixed, change, 0) ** 2).sum(0).sum()
    own = excess(rules.nonzero(diagonal(a)), rules.nonzero(diagonal(b))).sum()
    return 0.5 * (own + squares + short_sum(jnp.where(fixed, 0, gap) ** 2)), change, gap


def _on_support(a: Array, b: Array, gap: Array, size: Array) -> Array:
    """For Gaussians that may be singular, and whose means have this `size`."""
    order, zeros = dependence.free_first(b), jnp.zeros_like(a[0])
    a, b = (linalg.square_root(take(lower, order), zeros) for lower in (a, b))
    value, *departures = _of_factors(a, b, take(gap, order))
    # Equal supports have their zero pivots in the same rows, and nothing is left in those rows.
    a, b, size, (change, gap) = lax.stop_gradient((a, b, take(size, order), departures))
    fixed, whitener = diagonal(b) == 0, linalg.inverse(linalg.with_unit_pivots(b))
    size = product(abs(whitener), jnp.concatenate([abs(b).max(1, keepdims=True), size], 1))
    turned = off_support(abs(change).max(1), size[:, 0], abs(a).max(1))
    unlike = ((diagonal(a) == 0) != fixed) | (fixed & turned)
    reach = abs(jnp.where(fixed[:, None], 0, gap)).max(0, keepdims=True)
    moved = off_support(gap, size[:, 1:], abs(b).max(1, keepdims=True) * reach)
    return infinite(value, (unlike[:, None] | (fixed[:, None] & moved)).any(0))


def _kernel(a: Array, b: Array, mean_a: Array, mean_b: Array) -> list[Array]:
    a, b, gap = lower_part(a), lower_part(b), (mean_a - mean_b).T
    # Reordering also turns a negative pivot, which an optimiser may have left, positive.
    odd = ((diagonal(a) <= 0) | (diagonal(b) <= 0)).any()
    usual = _of_factors(a, b, gap)[0]
    return [
        repair(odd, lambda: _on_support(a, b, gap, (abs(mean_a) + abs(mean_b)).T), usual)[:, None]
    ]


def full(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
    """For stored factors `a` and `b`, (..., p, p)."""
    return run(_kernel, [a, b], [mean_a, mean_b], [(1,)])[0][..., 0]
