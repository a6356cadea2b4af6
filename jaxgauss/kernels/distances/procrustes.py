"""The orthogonal Q that brings B Q closest to A, for square matrices.

Q is the polar factor of BᵀA. Every method takes B and the difference D = A - B, and gives Q with
the residual A - B Q, so that a small difference keeps its digits.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.operations import anywhere, loop, repair, take
from jaxgauss.linalg import Triangle, diagonal, outer, product, rules

_STEPS, _SWEEPS = 16, 30


def _squares(a: Array) -> Array:
    return (a**2).sum(0).sum()


def _polished(base: Array, change: Array, turn: Array) -> tuple[Array, Array]:
    """A last Newton-Schulz step, on F = Q - I, which leaves Q orthogonal to the precision of F."""
    step = turn - linalg.identity(turn)
    step = step - 0.5 * product(step + step.T + outer(step), turn)
    return step + linalg.identity(turn), change - product(base, step)


def _iterated(base: Array, change: Array, unturned: Array) -> tuple[Array, ...]:
    """By X ← α (3 - α² X Xᵀ) X / 2, which takes every singular value to 1. Also, whether it failed.

    While the values lie in [low, 1], α² = 3 / (1 + low + low²) lifts the smallest the most. `low`
    starts as a guess from the pivots; a wrong one only costs steps.
    """
    eye, eps = linalg.identity(base), float(jnp.finfo(base.dtype).eps)
    x = product(Triangle(base).T, base + change)
    gram = outer(x)
    norm = lax.sqrt(lax.sqrt(_squares(gram)))
    low = 0.5 * (diagonal(base) * (diagonal(base) + diagonal(change))).min() / norm
    # The last step squares the defect, and what is left must be small beside the residual.
    enough = 8 * eps * jnp.clip(lax.sqrt(unturned / _squares(base)), 1e-4, 1)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, gram, low, growth, going, count = state
        # A larger α would send the largest value near zero, where it loses its digits.
        floor = jnp.maximum(low, 0.05)
        square = 3 / (1 + floor + floor**2)
        linear = jnp.where(going, 1.5 * lax.sqrt(square), 1)
        cubic = jnp.where(going, 0.5 * square * lax.sqrt(square), 0)
        x = product(linear * eye - cubic * gram, x)
        gram = outer(x)
        going &= _squares(gram - eye) > enough
        return x, gram, low * (linear - cubic * low**2), growth * linear, going, count + 1

    shrink, hopeful = 1 / norm, low > eps**0.75
    start = x * shrink, gram * shrink**2, low, jnp.ones_like(low), hopeful, jnp.int32(0)
    x, *_, growth, going, _ = lax.while_loop(
        lambda s: anywhere(s[4]) & (s[5] < _STEPS), step, start
    )
    turn, residual = _polished(base, change, x)
    # Rounding turns Q by eps times the condition number, which adds its square to the minimum.
    sound = hopeful & ~going & (_squares(residual) > eps * norm * growth / 64)
    return turn, residual, ~sound


def _angle(opposite: Array, adjacent: Array) -> tuple[Array, Array]:
    """The sine and the versine, 1 - cos, each to its last digit."""
    cosine, sine = rules.rotation(adjacent, opposite, jnp.bool(False))
    return sine, jnp.where(cosine > 0, sine**2 / (1 + cosine), 1 - cosine)


def _rotated(base: Array, change: Array) -> tuple[Array, Array]:
    """By rotating pairs of columns of Y = B U and X = A V until YᵀX is diagonal; then Q = U Vᵀ.

    The product is never formed, so small coordinates are not lost beside large ones. The columns
    that are carried are those of [Y; U] and of [X - Y; V - U].
    """
    size, eye = len(base), linalg.identity(base)
    half = -(-size // 2)
    y, d = (
        jnp.pad(jnp.concatenate(pair).T, ((0, 2 * half - size), (0, 0)))
        for pair in ((base, eye), (change, 0 * eye))
    )
    seats = rules.round_robin(half)

    def dot(a: Array, b: Array) -> Array:
        return (a[:, :size] * b[:, :size]).sum(1, keepdims=True)

    def meet(going: Array, _: Array, state: Any) -> Any:
        y, d, gain = state
        y1, y2, d1, d2 = y[:half], y[half:], d[:half], d[half:]
        x1, x2 = y1 + d1, y2 + d2
        m11, m22, mixed = dot(y1, x1), dot(y2, x2), dot(y1, x2) + dot(y2, x1)
        skew = dot(y1, d2) - dot(y2, d1)
        # Turning X alone by φ makes the 2 × 2 block symmetric, and both by θ makes it diagonal.
        sine, versine = _angle(jnp.where(going, skew, 0), jnp.where(going, m11 + m22, 1))
        off = (1 - versine) * mixed - sine * (m11 - m22)
        apart = (1 - versine) * (m11 - m22) + sine * mixed
        twice = _angle(jnp.where(going, jnp.where(apart < 0, -off, off), 0), abs(apart))
        c = lax.sqrt(1 - twice[1] / 2)
        s = twice[0] / (2 * c)
        d1, d2 = d1 + sine * x2 - versine * x1, d2 - sine * x1 - versine * x2
        y, d = (
            take(jnp.concatenate([c * a + s * b, c * b - s * a]), seats)
            for a, b in ((y1, y2), (d1, d2))
        )
        # A block that is far from diagonal can hide a gain that only a later sweep shows.
        lengths = dot(y1, y1) * dot(x2, x2) + dot(y2, y2) * dot(x1, x1)
        hidden = jnp.where(off**2 > 1e-3 * lengths, abs(s * off), 0)
        return y, d, gain + (abs(skew) * lax.sqrt(sine**2 + versine**2) + hidden).sum()

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        y, d, going, count = state
        y, d, gain = loop(2 * half - 1, partial(meet, going), (y, d, jnp.zeros((), y.dtype)))
        d = jnp.where(dot(y, y + d) < 0, -d - 2 * y, d)
        return y, d, going & (gain > rules.rounding(y) * dot(d, d).sum()), count + 1

    start = y, d, jnp.bool(True), jnp.int32(0)
    y, d, *_ = lax.while_loop(lambda s: anywhere(s[2]) & (s[3] < _SWEEPS), sweep, start)
    right = (y + d)[:, size:]
    return product(y[:, size:].T, right), product(d[:, :size].T, right)


def _careful(base: Array, change: Array) -> tuple[Array, Array]:
    if len(base) <= 4 * thresholds.LIBRARY_ORDER:
        return _rotated(base, change)
    left, _, right = jnp.linalg.svd(product(base.T, base + change))
    return _polished(base, change, product(left, right))


def align(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Q, A - B Q and its sum of squares, for triangles `a` and `b`. Not differentiable."""
    # The iteration takes eighth powers, which must stay in range.
    unit = rules.nonzero(lax.sqrt(jnp.minimum(_squares(a) + _squares(b), jnp.finfo(a.dtype).max)))
    base, change = b * (1 / unit), (a - b) * (1 / unit)
    unturned = _squares(change)
    turn, residual, failed = _iterated(base, change, unturned)
    turn, residual = repair(
        failed & (unturned > 0), partial(_careful, base, change), (turn, residual)
    )
    # Any Q gives an upper bound, and Q = I gives an exact zero for equal factors.
    least = _squares(residual)
    better = least < unturned
    return (
        jnp.where(better, turn, linalg.identity(a)),
        jnp.where(better, residual * unit, a - b),
        jnp.where(better, least, unturned) * unit * unit,
    )
