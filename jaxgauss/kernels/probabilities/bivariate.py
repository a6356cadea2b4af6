"""The probability of a rectangle under two standard normals with correlation cos θ.

For cos θ ≥ 0 they are a U ± b V, with U and V independent, a = cos θ/2 and b = sin θ/2. Given V,
the rectangle is an interval of U whose ends move with slope b / a ≤ 1. So between its two kinks the
integrand over V is smooth and positive at any correlation, and Gauss-Legendre quadrature keeps the
relative accuracy of the tails.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.probabilities import normal

_RULES = {4: (32, 6.0), 8: (64, 9.0)}
"""By item size: the nodes for each piece, and how far from its peak the integrand counts."""


def _integral(low: Array, high: Array, cosine: Array, sine: Array) -> Array:
    (l1, l2), (h1, h2), (count, window) = low, high, _RULES[low.dtype.itemsize]
    a = lax.sqrt(0.5 + 0.5 * cosine)
    b = jnp.maximum(sine / (2 * a), rules.rounding(a) ** 2)
    kinks = l1 - l2, h1 - h2
    edges = jnp.stack([l1 - h2, jnp.minimum(*kinks), jnp.maximum(*kinks), h1 - l2]) / (2 * b[None])
    start, end = edges[:-1], edges[1:]
    # Each end of the interval is (limit - slope · v) / a, and belongs to the first coordinate on
    # one side of its kink and to the second on the other.
    always = jnp.ones_like(a, bool)
    first_high = jnp.stack([~always, kinks[1] < kinks[0], always])
    first_low = jnp.stack([always, kinks[1] < kinks[0], ~always])
    a, b = a[None], b[None]
    top, top_slope = jnp.where(first_high, h1[None], h2[None]), jnp.where(first_high, b, -b)
    foot, foot_slope = jnp.where(first_low, l1[None], l2[None]), jnp.where(first_low, b, -b)
    # The integrand peaks near the piece's closest point to the origin.
    peak = jnp.where(
        -top > foot, top_slope * jnp.minimum(top, 0), foot_slope * jnp.maximum(foot, 0)
    )
    peak = jnp.clip(peak, start, end)
    start, end = jnp.maximum(start, peak - window), jnp.minimum(end, peak + window)
    centre, radius = (start + end) / 2, (end - start) / 2

    def add(total: Array, node: Array) -> tuple[Array, None]:
        v = centre + radius * node[0]
        mass = normal.between((foot - foot_slope * v) / a, (top - top_slope * v) / a)
        return total + node[1] * normal.density(v) * mass, None

    nodes = jnp.asarray(np.stack(np.polynomial.legendre.leggauss(count), 1), a.dtype)
    return rules.row_sum(radius * lax.scan(add, jnp.zeros_like(centre), nodes)[0])


def _given(value: Array, limit: Array, cosine: Array, sine: Array) -> Array:
    """The `limit` of one coordinate in its own spread, given the other's `value`."""
    # 1 - cos θ comes from the sine, which holds its digits near a correlation of 1.
    return normal.standardised(limit - value, -value * sine**2 / (1 + cosine), sine)


@jax.custom_jvp
def _aligned(low: Array, high: Array, cosine: Array, sine: Array) -> Array:
    return jnp.clip(_integral(low, high, cosine, sine), 0, 1)


@_aligned.defjvp
def _aligned_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # An edge that moves adds its density times the other interval's probability given that edge.
    # By Plackett's identity the slope in cos θ is the signed sum of the densities at the corners,
    # so that in θ is -sin θ times as much, and stays finite at a correlation of 1.
    (low, high, cosine, sine), (d_low, d_high, d_cosine, d_sine) = primals, tangents
    turn = cosine * d_sine - sine * d_cosine
    edges, moves = jnp.concatenate([low, high]), jnp.concatenate([-d_low, d_high])
    others = (jnp.concatenate([limit[::-1]] * 2) for limit in (low, high))
    foot, top = (_given(edges, other, cosine[None], sine[None]) for other in others)
    # At a correlation of 1, two edges that coincide share their density.
    tied = (sine[None] == 0) & (edges == jnp.concatenate([low[::-1], high[::-1]]))
    mass = jnp.where(tied, 0.5, normal.between(foot, top))
    corners = normal.density(edges) * (normal.density(top) - normal.density(foot))
    slope = rules.row_sum(normal.density(edges) * mass * moves) - (corners[2] - corners[0]) * turn
    return _aligned(*primals), slope


def rectangle(low: Array, high: Array, cosine: Array, sine: Array) -> Array:
    """For limits (2, n) within `normal.reach` with low < high, and cos θ and sin θ ≥ 0, (n,)."""
    mirrored = jnp.stack([jnp.zeros_like(cosine, bool), cosine < 0])
    low, high = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    return _aligned(low, high, jnp.where(cosine < 0, -cosine, cosine), sine)
