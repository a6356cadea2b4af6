"""The orthogonal Q that brings B Q closest to A, for square matrices (p, p, lanes).

Q is the polar factor of BᵀA. Every method takes B and the difference D = A - B, and gives Q with
the residual A - B Q, so that a small difference keeps its digits.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.held import Held
from jaxgauss.kernels.algebra.layout import fenced
from jaxgauss.kernels.algebra.products import flipped, product
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.routes import Arithmetic, Route

_STEPS, _SWEEPS = 16, 30


def _polished(held: Held, base: Array, change: Array, turn: Array) -> tuple[Array, Array]:
    """A last Newton-Schulz step, on F = Q - I, which leaves Q orthogonal to the precision of F."""
    step = turn - held.eye(turn)
    defect = step + held.flip(step) + held.dots(step, step)
    step = step - 0.5 * held.times(defect, turn)
    return step + held.eye(turn), change - held.times(base, step)


def _iterated(held: Held, base: Array, change: Array, unturned: Array) -> tuple[Array, ...]:
    """By X ← α (3 - α² X Xᵀ) X / 2, which takes every singular value to 1. Also, where it failed.

    While the values lie in [low, 1], α² = 3 / (1 + low + low²) lifts the smallest the most. `low`
    starts as a guess from the pivots; a wrong one only costs steps.
    """
    each, eye, eps = held.each, held.eye(base), float(jnp.finfo(base.dtype).eps)
    x = held.times(held.flip(base), base + change)
    gram = held.dots(x, x)
    norm = lax.sqrt(lax.sqrt(held.squares(gram)))
    low = 0.5 * (held.pivots(base) * (held.pivots(base) + held.pivots(change))).min(0) / norm
    # The last step squares the defect, and what is left must be small beside the residual.
    enough = 8 * eps * jnp.clip(lax.sqrt(unturned / held.squares(base)), 1e-4, 1)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, gram, low, growth, going, count = state
        # A larger α would send the largest value near zero, where it loses its digits.
        floor = jnp.maximum(low, 0.05)
        square = 3 / (1 + floor + floor**2)
        linear = jnp.where(going, 1.5 * lax.sqrt(square), 1)
        cubic = jnp.where(going, 0.5 * square * lax.sqrt(square), 0)
        linear, cubic = lax.optimization_barrier((linear, cubic))
        x = held.times(each(linear) * eye - each(cubic) * gram, x)
        gram = held.dots(x, x)
        going &= held.squares(gram - eye) > enough
        return x, gram, low * (linear - cubic * low**2), growth * linear, going, count + 1

    shrink, hopeful = each(fenced(1 / norm)), low > eps**0.75
    start = x * shrink, gram * shrink**2, low, jnp.ones_like(low), hopeful, 0
    x, *_, growth, going, _ = lax.while_loop(lambda s: s[4].any() & (s[5] < _STEPS), step, start)
    turn, residual = _polished(held, base, change, x)
    # Rounding turns Q by eps times the condition number, which adds its square to the minimum.
    sound = hopeful & ~going & (held.squares(residual) > eps * norm * growth / 64)
    return turn, residual, ~sound


def _rotated(route: Route, base: Array, change: Array) -> tuple[Array, Array]:
    """By rotating pairs of columns of Y = B U and X = A V until YᵀX is diagonal; then Q = U Vᵀ.

    The product is never formed, so small coordinates are not lost beside large ones. The columns
    that are carried are those of [Y; U] and of [X - Y; V - U].
    """
    size, eye = len(base), blocks.identity(base)
    half = -(-size // 2)
    y, d = (
        jnp.pad(blocks.transpose(jnp.concatenate(pair)), ((0, 2 * half - size), (0, 0), (0, 0)))
        for pair in ((base, eye), (change, 0 * eye))
    )
    seats = rules.round_robin(half)

    def dot(a: Array, b: Array) -> Array:
        return (a[:, :size] * b[:, :size]).sum(1, keepdims=True)

    def meet(going: Array, _: Array, state: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        y, d, gain = state
        y1, y2, d1, d2 = y[:half], y[half:], d[:half], d[half:]
        x1, x2 = y1 + d1, y2 + d2
        m11, m22, mixed = dot(y1, x1), dot(y2, x2), dot(y1, x2) + dot(y2, x1)
        skew = dot(y1, d2) - dot(y2, d1)
        # Turning X alone by φ makes the 2 × 2 block symmetric, and both by θ makes it diagonal.
        phi = jnp.where(going, jnp.arctan2(skew, m11 + m22), 0)
        sine, versine = jnp.sin(phi), 2 * jnp.sin(phi / 2) ** 2
        off = (1 - versine) * mixed - sine * (m11 - m22)
        apart = (1 - versine) * (m11 - m22) + sine * mixed
        theta = jnp.where(going & (off != 0), 0.5 * jnp.arctan(off / apart), 0)
        c, s, sine, versine = lax.optimization_barrier(
            (jnp.cos(theta), jnp.sin(theta), sine, versine)
        )
        d1, d2 = d1 + sine * x2 - versine * x1, d2 - sine * x1 - versine * x2
        y, d = (
            jnp.concatenate([c * a + s * b, c * b - s * a])[seats] for a, b in ((y1, y2), (d1, d2))
        )
        # A block that is far from diagonal can hide a gain that only a later sweep shows.
        lengths = dot(y1, y1) * dot(x2, x2) + dot(y2, y2) * dot(x1, x1)
        hidden = jnp.where(off**2 > 1e-3 * lengths, abs(s * off), 0)
        return y, d, gain + (abs(skew * phi) + hidden).sum(0, keepdims=True)

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        y, d, going, count = state
        start = y, d, jnp.zeros_like(y[:1, :1])
        y, d, gain = lax.fori_loop(0, 2 * half - 1, partial(meet, going), start)
        flip = dot(y, y + d) < 0
        d = jnp.where(flip, -d - 2 * y, d)
        left = dot(d, d).sum(0, keepdims=True)
        return y, d, going & (gain > rules.rounding(y) * left), count + 1

    start = y, d, jnp.ones((1, 1, y.shape[2]), bool), 0
    y, d, *_ = lax.while_loop(lambda s: s[2].any() & (s[3] < _SWEEPS), sweep, start)
    right = (y + d)[:, size:]
    return (
        product(route, flipped(y[:, size:]), right),
        product(route, flipped(d[:, :size]), right),
    )


def _careful(held: Held, base: Array, change: Array) -> tuple[Array, Array]:
    size = base.shape[1]
    if size > routes.ROTATED_SIZE:
        left, _, right = jnp.linalg.svd(held.times(held.flip(base), base + change))
        return _polished(held, base, change, held.times(left, right))
    turn, residual = _rotated(
        held.route.for_repairs(size), held.to_lanes(base), held.to_lanes(change)
    )
    return held.from_lanes(turn), held.from_lanes(residual)


def align(route: Route, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Q, A - B Q and its sum of squares, for triangles `a` and `b`. Not differentiable."""
    held = Held(route, route.arithmetic is Arithmetic.LIBRARY)
    a, b, each = held.from_lanes(a), held.from_lanes(b), held.each
    # The iteration takes eighth powers, which must stay in range.
    unit = lax.sqrt(jnp.minimum(held.squares(a) + held.squares(b), jnp.finfo(a.dtype).max))
    unit = fenced(rules.nonzero(unit))
    shrink = each(fenced(1 / unit))
    base, change = fenced(b * shrink), fenced((a - b) * shrink)
    unturned = held.squares(change)
    turn, residual, failed = _iterated(held, base, change, unturned)
    again = partial(_careful, held)
    turn, residual = repaired(
        (turn, residual), failed & (unturned > 0), again, (base, change), held.lane_axis
    )
    # Any Q gives an upper bound, and Q = I gives an exact zero for equal factors.
    least = held.squares(residual)
    better = fenced(least) < unturned
    return (
        held.to_lanes(fenced(jnp.where(each(better), turn, held.eye(a)))),
        held.to_lanes(fenced(jnp.where(each(better), residual * each(unit), a - b))),
        jnp.where(better, least, unturned) * unit * unit,
    )
