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
from jaxgauss.kernels.series import rotations
from jaxgauss.kernels.series.filtering import State, Terms
from jaxgauss.kernels.updates import update
from jaxgauss.linalg import Triangle, diagonal, product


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


def _times(lower: Array, other: Array) -> Array:
    return linalg.cancelled(
        product(Triangle(lower), Triangle(other)), Triangle(lower), Triangle(other)
    )


def _updated(
    split: Any, lower: Array, terms: Terms, independent: bool
) -> tuple[Array, Array, Array]:
    """The factor of z, and v in terms of the whitened z and of the u that whitens what is left."""
    matrix, noise = terms.sensor(independent)
    (_, rows, *_), rank = update.joint(matrix, lower, noise)
    seen, turn = split(noise, rows, rank.floor)

    def without_repeats() -> Any:
        kept = rank.independent(jnp.concatenate([noise, rows], 1))
        return split(*jnp.split(kept, [len(noise)], 1), jnp.zeros_like(rank.floor))

    seen, turn = repair(rank.doubtful(seen), without_repeats, (seen, turn))
    return seen, turn[:, : len(seen)], turn[:, len(seen) :]


def _predicted(split: Any, lower: Array, terms: Terms) -> tuple[Array, Array]:
    """The next factor, and u in terms of the next v and of w, for a state of `lower` u."""
    stack = update.image(terms.transition, lower, noise := terms.transition_noise)
    found = split(noise, stack.rows, stack.floor)

    def rank_kept() -> Any:
        pivots = diagonal(roots.factor(lax.stop_gradient(stack)))
        return split(noise, stack.rows, jnp.where(pivots == 0, jnp.inf, 0 * pivots))

    assert stack.source is not None
    doubtful = may_lack_rank(found[0], stack.floor, diagonal(noise), stack.source)
    return repair(doubtful, rank_kept, found)


def forward(
    state: State, fixed: Terms, row: Terms, *, independent: bool, split: Any = rotations.free
) -> tuple[State, tuple[Link, Any]]:
    """Also gives what `filtering.step` does. `split` is a function of `rotations`."""
    terms = row.completed(fixed)
    seen, gain, left = _updated(split, state.lower, terms, independent)
    white = linalg.solve(linalg.with_unit_pivots(seen), terms.residual(state.mean))
    shift, lower = product(gain, white), _times(state.lower, left)
    mean = state.mean + product(Triangle(state.lower), shift).T
    ahead, turn = _predicted(split, lower, terms)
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
    return white, (coloured(white.mean, link), rotations.settled(_times(link.lower, white.lower)))


def draw(later: Array, _: None, row: tuple[Link, Array]) -> tuple[Array, Array]:
    """One step of a path from the posterior, given standard normal numbers."""
    link, normal = row
    white = link.shift + product(later, link.link.T) + product(normal, link.noise.T)
    return white, coloured(white, link)
