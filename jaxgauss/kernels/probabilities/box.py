"""The log-probability that a Gaussian lies in a box, low < y ≤ high."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.layout import fenced
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.probabilities import bivariate, cubature, interval
from jaxgauss.kernels.probabilities.cubature import Tolerance
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.kernels.routes import Route

Method = Callable[[Array, Interval], tuple[Array, Array]]
"""From unit rows (n, p, p) and standardised boxes (n, p), log-probabilities and relative errors."""


def _in_spreads(gap: Array, spread: Array) -> Array:
    """gap / spread, within `interval.reach`. A constant is below a limit that it equals."""
    far = interval.reach(gap)
    inside = abs(gap) < far * spread
    ratio = jnp.where(inside, gap, 0) / jnp.where(inside, spread, 1)
    return jnp.where(inside, ratio, jnp.where(gap < 0, -far, jnp.full_like(ratio, far)))


def _standardised(box: Interval, mean: Array, spread: Array) -> tuple[Interval, Array]:
    """The box in units of the spreads, and what each coordinate adds to its log-probability.

    That is NaN for bad input and -inf for an empty side. Such a side is replaced by a harmless one,
    which keeps NaN out of shared gradients.
    """
    *gaps, width, spread = jnp.broadcast_arrays(*box.minus(mean), spread)
    low, high = (_in_spreads(gap, spread) for gap in gaps)
    far, bad = interval.reach(low), jnp.isnan(gaps[0]) | jnp.isnan(gaps[1]) | jnp.isnan(spread)
    usable = (width > 0) & (low < far) & (high > -far) & ~bad
    # A width that would underflow is raised, and the probability is proportional to it.
    least = far**-1.5
    raised = usable & (width < least * spread)
    added = jnp.log(jnp.where(raised, width, 1) / jnp.where(raised, least * spread, 1))
    sides = Interval(low, high, jnp.where(raised, least, _in_spreads(width, spread)))
    added = jnp.where(usable, added, jnp.where(bad, jnp.nan, -jnp.inf))
    return interval.where(usable, sides, interval.around_zero(low, far)), added


def _plus(log: Array, added: Array) -> Array:
    return jnp.where(added > -jnp.inf, log + added, lax.stop_gradient(added))


def independent(spread: Array, box: Interval, mean: Array) -> Array:
    sides, added = _standardised(box, mean, spread)
    logs = fenced(interval.log_mass(Interval(*(fenced(a.ravel()) for a in sides))))
    total = (logs.reshape(added.shape) + added).sum(-1)
    return _plus(jnp.zeros_like(total), total)


def _pairs(near_one: bool, rows: Array, boxes: Interval) -> tuple[Array, Array]:
    method = bivariate.near_one if near_one else bivariate.rectangle
    log = method(Interval(*(fenced(a.T) for a in boxes)), rows[:, 1, 0], rows[:, 1, 1])
    return log, jnp.zeros_like(log)


def _sampled(
    route: Route, tolerance: Tolerance, max_points: int, rows: Array, boxes: Interval
) -> tuple[Array, Array]:
    def one(problem: tuple[Array, Interval]) -> tuple[Array, Array]:
        return cubature.log_probability(*problem, tolerance, max_points)

    # One after the other, each box takes only the points that it needs.
    return lax.map(one, (rows, boxes)) if route.tiled else jax.vmap(one)((rows, boxes))


def _in_chunks(
    method: Method, width: int, rows: Array, boxes: Interval, live: Array
) -> list[Array]:
    """`method` on `width` boxes at a time, for `rows` (lanes, p, p) and `boxes` (lanes, n, p)."""
    lanes, count, size = boxes.low.shape
    total = lanes * count
    chunks = -(-total // width)
    width = -(-total // chunks)
    # Boxes that hold everything cost the least. They fill the last chunk, and replace those whose
    # answer is known.
    far = interval.reach(rows)

    def chunked(a: Array, fill: float) -> Array:
        a = jnp.where(live[..., None], a, fill).reshape(-1, size)
        a = jnp.pad(a, ((0, chunks * width - total), (0, 0)), constant_values=fill)
        return a.reshape(chunks, width, size)

    @jax.checkpoint
    def chunk(inputs: tuple[Array, Interval]) -> tuple[Array, Array]:
        first, boxes = inputs
        return method(jnp.take(rows, (first + jnp.arange(width)) // count, 0, mode="clip"), boxes)

    inputs = width * jnp.arange(chunks), Interval(*map(chunked, boxes, (-far, far, far)))
    return [a.ravel()[:total].reshape(lanes, count) for a in lax.map(chunk, inputs)]


def _kernel(
    route: Route, lower: Array, *points: Array, accuracy: tuple[Tolerance, int], near_one: bool
) -> list[Array]:
    size = lower.shape[-1]
    peak = rules.nonzero(abs(lax.stop_gradient(lower)).max(2, keepdims=True))
    length = rules.safe_root(((lower / peak) ** 2).sum(2, keepdims=True))
    # A constant is inside its limits or not, so any independent coordinate can stand in for it.
    eye = jnp.eye(size, dtype=lower.dtype)[None]
    rows = jnp.where(length > 0, lower / peak / jnp.where(length > 0, length, 1), eye)
    boxes, added = _standardised(Interval(*points[:3]), points[3], (peak * length).mT)
    added = added.sum(2)
    if not added.size:
        return [added[..., None]] * 2
    method, width = partial(_pairs, near_one), routes.BOX_PAIRS
    if size > 2:
        method, width = partial(_sampled, route, *accuracy), max(routes.BOX_NUMBERS // size**2, 1)
    width *= 1 if route.tiled else routes.ACCELERATOR_BOXES
    live = added > -jnp.inf
    log, error = _in_chunks(method, width, rows, boxes, live)
    return [_plus(log, added)[..., None], jnp.where(live, error, 0)[..., None]]


def full(
    lower: Array, box: Interval, mean: Array, accuracy: tuple[Tolerance, int], *, near_one: bool
) -> tuple[Array, Array]:
    """The log-probability under a canonical factor (..., p, p), and its estimated relative error.

    `accuracy` is the tolerance and the most points. `near_one` asks for the digits of a logarithm
    near 0, which the probability itself could not hold.
    """
    size = lower.shape[-1]
    if size == 1:
        log = independent(lower[..., 0], box, mean)
        return log, jnp.zeros_like(log)
    options = {"accuracy": accuracy, "near_one": near_one and size == 2}
    log, error = run(_kernel, [lower], [*box, mean], [(1,), (1,)], size=size, **options)
    return log[..., 0], lax.stop_gradient(error[..., 0])
