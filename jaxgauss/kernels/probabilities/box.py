"""The log-probability that a Gaussian lies in a box, low < y ≤ high.

A method hands back *notes*: the few numbers that its loops found. Derivatives start from those, so
the loops are compiled and run once at any order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine import operations, thresholds
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.probabilities import bivariate, cubature, interval
from jaxgauss.kernels.probabilities.cubature import Tolerance
from jaxgauss.kernels.probabilities.interval import Interval
from jaxgauss.linalg import rules

Results = tuple[Array, Array, Array]
"""Log-probabilities (n,), their relative errors (n,), and notes (n, k)."""
Method = Callable[[Array, Interval, Array | None], Results]
"""Of unit rows (n, p, p), standardised boxes (n, p), and the notes if they are known."""


def _in_deviations(gap: Array, deviation: Array) -> Array:
    """gap / spread, within `interval.reach`. A constant is below a limit that it equals."""
    far = interval.reach(gap)
    inside = abs(gap) < far * deviation
    ratio = jnp.where(inside, gap, 0) / jnp.where(inside, deviation, 1)
    return jnp.where(inside, ratio, jnp.where(gap < 0, -far, jnp.full_like(ratio, far)))


def _standardised(box: Interval, mean: Array, deviation: Array) -> tuple[Interval, Array]:
    """The box in units of the spreads, and what each coordinate adds to its log-probability.

    That is NaN for bad input and -inf for an empty side. Such a side is replaced by a harmless one,
    which keeps NaN out of shared gradients.
    """
    *gaps, width, deviation = jnp.broadcast_arrays(*box.minus(mean), deviation)
    low, high = (_in_deviations(gap, deviation) for gap in gaps)
    far, bad = interval.reach(low), jnp.isnan(gaps[0]) | jnp.isnan(gaps[1]) | jnp.isnan(deviation)
    usable = (width > 0) & (low < far) & (high > -far) & ~bad
    # A width that would underflow is raised, and the probability is proportional to it.
    least = far**-1.5
    raised = usable & (width < least * deviation)
    added = jnp.log(jnp.where(raised, width, 1) / jnp.where(raised, least * deviation, 1))
    sides = Interval(low, high, jnp.where(raised, least, _in_deviations(width, deviation)))
    added = jnp.where(usable, added, jnp.where(bad, jnp.nan, -jnp.inf))
    return interval.where(usable, sides, interval.around_zero(low, far)), added


def _plus(log: Array, added: Array) -> Array:
    return jnp.where(added > -jnp.inf, log + added, lax.stop_gradient(added))


def independent(deviation: Array, box: Interval, mean: Array) -> Array:
    sides, added = _standardised(box, mean, deviation)
    logs = lax.optimization_barrier(
        interval.log_mass(Interval(*(lax.optimization_barrier(a.ravel()) for a in sides)))
    )
    total = (logs.reshape(added.shape) + added).sum(-1)
    return _plus(jnp.zeros_like(total), total)


def _pairs(near_one: bool, rows: Array, boxes: Interval, notes: Array | None) -> Results:
    method = bivariate.near_one if near_one else bivariate.rectangle
    sides, known = (
        Interval(*(lax.optimization_barrier(a.T) for a in boxes)),
        None if notes is None else notes.T,
    )
    log, notes = method(sides, rows[:, 1, 0], rows[:, 1, 1], known)
    return log, jnp.zeros_like(log), notes.T


def _on_cpu() -> bool:
    return operations.target.value == "cpu"


def _sampled(tolerance: Tolerance, max_points: int, *problems: Any) -> Results:
    def one(problem: Any) -> Results:
        return cubature.log_probability(*problem, tolerance=tolerance, max_points=max_points)

    # One after the other, each box takes only the points that it needs.
    return lax.map(one, problems) if _on_cpu() else jax.vmap(one)(problems)


def _in_chunks(
    method: Method, width: int, rows: Array, deviation: Array, points: Sequence[Array]
) -> list[Array]:
    """`method` on `width` boxes at a time, which are standardised there to save memory.

    `rows` is (problems, p, p) and `deviation` (problems, p). The `points` (problems, n or 1, p) are
    the fields of the boxes, the means, and the notes if they are known.
    """
    problems, count = jnp.broadcast_shapes(*(a.shape[:2] for a in points))
    total = problems * count
    chunks = -(-total // width)
    width = -(-total // chunks)

    def chunked(a: Array) -> Array:
        a = jnp.pad(a.reshape(total, -1), ((0, chunks * width - total), (0, 0)))
        return a.reshape(chunks, width, -1)

    @jax.checkpoint
    def chunk(inputs: tuple[Array, dict[int, Array]]) -> Results:
        first, own = inputs
        places = first + jnp.arange(width)
        take = partial(jnp.take, indices=places // count, axis=0, mode="clip")
        parts = [own[i] if i in own else take(a[:, 0]) for i, a in enumerate(points)]
        boxes, added = _standardised(Interval(*parts[:3]), parts[3], take(deviation))
        added = added.sum(1)
        # Boxes that hold everything cost the least. They fill the last chunk, and replace those
        # whose answer is known.
        live = (added > -jnp.inf) & (places < total)
        everything = interval.around_zero(boxes.low, interval.reach(rows))
        boxes = interval.where(live[:, None], boxes, everything)
        log, error, notes = method(take(rows), boxes, parts[4] if parts[4:] else None)
        return _plus(log, added), jnp.where(live, error, 0), notes

    own = {i: chunked(a) for i, a in enumerate(points) if a.shape[1] == count}
    results = lax.map(chunk, (width * jnp.arange(chunks), own))
    return [a.reshape(chunks * width, -1)[:total].reshape(problems, count, -1) for a in results]


def _cores(size: int, near_one: bool) -> list[tuple[int, ...]]:
    """The shapes of one box's `Results` in a kernel."""
    return [
        (1,),
        (1,),
        (bivariate.note_count(near_one) if size == 2 else cubature.note_count(size),),
    ]


def _kernel(
    lower: Array, *points: Array, accuracy: tuple[Tolerance, int], near_one: bool
) -> list[Array]:
    size, batch = lower.shape[-1], jnp.broadcast_shapes(*(a.shape[:2] for a in points))
    if 0 in batch:
        return [jnp.zeros(batch + core, lower.dtype) for core in _cores(size, near_one)]
    peak = rules.nonzero(abs(lax.stop_gradient(lower)).max(2, keepdims=True))
    length = rules.safe_root(((lower / peak) ** 2).sum(2, keepdims=True))
    # A constant is inside its limits or not, so any independent coordinate can stand in for it.
    eye = jnp.eye(size, dtype=lower.dtype)[None]
    rows = jnp.where(length > 0, lower / peak / jnp.where(length > 0, length, 1), eye)
    method, width = partial(_pairs, near_one), thresholds.BOX_NUMBERS // 4
    if size > 2:
        method, width = partial(_sampled, *accuracy), max(thresholds.BOX_NUMBERS // size**2, 1)
    width *= 1 if _on_cpu() else 32
    return _in_chunks(method, width, rows, (peak * length)[..., 0], points)


def _tangent(results: Any, operands: Any, tangents: Any, **options: Any) -> Any:
    notes = lax.stop_gradient(results[2])
    return jax.jvp(lambda *a: _kernel(*a, notes, **options), operands, tangents)[1]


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
    points, results = [*box, mean], _cores(size, near_one)
    log, error, _ = run(
        _kernel, [lower], points, results, stacked=True, tangent=_tangent, **options
    )
    return log[..., 0], lax.stop_gradient(error[..., 0])
