"""The smoother, in the coordinates that whiten each predicted state.

Put x = mean + L v, with the mean and the factor that the earlier z give. Given all z, v is a Markov
chain that runs backwards: v = shift + link v' + noise w, where v' belongs to the next time and w is
standard normal. `link` and `noise` are products of blocks of rotations, so no error grows. The gain
of the Rauch-Tung-Striebel smoother inverts L, and magnifies rounding wherever noise is singular.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.operations import repair
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.factors.dependence import may_lack_rank
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.series.terms import State, Terms
from jaxgauss.kernels.updates import observe, rotations, update
from jaxgauss.linalg import Triangle, diagonal, product, rules


class Link(NamedTuple):
    """What the forward pass leaves for the backward pass, at one time."""

    mean: Array
    lower: Array
    shift: Array
    link: Array
    noise: Array


class White(NamedTuple):
    """The Gaussian of v given all z."""

    mean: Array
    lower: Array


def _times(a: Array | Triangle, lower: Array, share: Any) -> Array:
    return linalg.cancelled(product(a, Triangle(lower)), a, Triangle(lower), share)


def _image(matrix: Array, lower: Array, noise: Array, diffuse: Array, share: Array) -> Stack:
    stack = update.image(matrix, lower, noise)

    def cleaned() -> Array:
        # Times a diffuse direction, even the 6e-17 that float64 gives for cos(π/2) is not small.
        slight = abs(matrix) < 2e-15 * rules.peak(matrix, 1)[:, None]
        return _times(matrix - lax.stop_gradient(jnp.where(slight, matrix, 0)), lower, share)

    return stack._replace(rows=repair(diffuse, cleaned, stack.rows, light=True))


def _predicted(stack: Stack, share: Array) -> tuple[Array, Array]:
    """The next factor, and u in terms of the next v and of w, for a state of its factor times u."""
    noise, rows, floor, source = stack
    assert noise is not None and source is not None
    found = rotations.partly(noise, rows, floor, share)

    def rank_kept() -> Any:
        pivots = diagonal(roots.factor(lax.stop_gradient(stack)))
        return rotations.partly(noise, rows, jnp.where(pivots == 0, jnp.inf, 0 * pivots), share)

    return repair(may_lack_rank(found[0], floor, diagonal(noise), source), rank_kept, found)


def forward(
    state: State, fixed: Terms, row: Terms, *, independent: bool
) -> tuple[State, tuple[Link, Any]]:
    """Also gives the filtered mean and factor."""
    terms = row.completed(fixed)
    # The rounding of a diffuse direction builds up over steps, so it takes a wider margin.
    diffuse, eps = state.is_diffuse(terms), float(jnp.finfo(state.lower.dtype).eps)
    share = jnp.where(
        diffuse, eps**0.65, jnp.asarray(rules.rounding(state.lower), state.lower.dtype)
    )
    matrix, noise = terms.sensor(independent)
    _, rows, floor, source = _image(matrix, state.lower, noise, diffuse, share)
    seen, turn = observe.split(rotations.partly, noise, rows, observe.Rank(floor, source), share)
    gain, left = jnp.split(turn, [len(seen)], 1)
    white = linalg.solve(linalg.with_unit_pivots(seen), terms.residual(state.mean))
    shift, lower = product(gain, white), _times(Triangle(state.lower), left, share)
    mean = state.mean + product(Triangle(state.lower), shift).T
    stack = _image(terms.transition, lower, terms.transition_noise, diffuse, share)
    ahead, turn = _predicted(stack, share)
    link, noise = jnp.split(product(Triangle(left), turn), 2, 1)
    total = state.with_evidence((white**2).sum(0), rotations.log_determinant(seen), terms)
    outputs = Link(state.mean, state.lower, shift.T, link, noise), (mean, rotations.settled(lower))
    return State(terms.moved(mean), ahead, total), outputs


def earlier(later: White, link: Link) -> tuple[White, Array]:
    """Also the part of its square root that it shares with the `later` one."""
    common = product(link.link, Triangle(later.lower))
    lower = roots.factor(Stack(link.noise, common, jnp.zeros_like(common[0])))
    return White(link.shift + product(later.mean, link.link.T), lower), common


def coloured(white: Array, link: Link) -> Array:
    return link.mean + product(Triangle(link.lower), white.T).T


def backward(later: White, _: None, link: Link) -> tuple[White, Any]:
    """Gives the smoothed mean and factor."""
    white = earlier(later, link)[0]
    return white, (
        coloured(white.mean, link),
        rotations.settled(_times(Triangle(link.lower), white.lower, rules.rounding(white.lower))),
    )


def draw(later: Array, _: None, row: tuple[Link, Array]) -> tuple[Array, Array]:
    """One step of a path from the posterior, given standard normal numbers."""
    link, normal = row
    normal = rotations.aligned(product(Triangle(link.lower), Triangle(link.noise)), normal)
    white = link.shift + product(later, link.link.T) + product(normal, link.noise.T)
    return white, coloured(white, link)


def first_draw(lower: Array, normal: Array) -> list[Array]:
    """Of v after the last time, whose predicted factor is `lower`."""
    return [rotations.aligned(lower, normal)]
