"""Images, conditionals and posteriors: each stacks square roots and triangularises them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.algebra.products import product, triangle
from jaxgauss.kernels.algebra.repair import where_needed
from jaxgauss.kernels.factors import roots, triangles
from jaxgauss.kernels.factors.dependence import Source
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.routes import Arithmetic, Route
from jaxgauss.kernels.updates import observe
from jaxgauss.kernels.updates.observe import Joint, Rank


def _take(a: Array, indices: Sequence[int], axis: int = 0) -> Array:
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 0 and tuple(indices) == tuple(range(indices[0], indices[-1] + 1, step)):
        return lax.slice_in_dim(a, indices[0], indices[-1] + 1, step, axis)
    return jnp.take(a, np.array(indices), axis, mode="clip")


def subset_floor(route: Route, rows: Array, pivots: Array) -> Array:
    """Rows of a definite factor are independent, however little is left of them."""
    singular, rows = ~rules.every_row(pivots != 0), lax.stop_gradient(rows)
    floor = partial(blocks.dependence_floor, rows)
    return where_needed(route, singular[None], floor, jnp.zeros_like(rows[:, 0]))


def _joint_floor(route: Route, joint: Joint) -> Array:
    rows = joint.rows()[0]
    pivots = [blocks.pivots(route, a) for a in (joint.seen, joint.hidden)]
    return subset_floor(route, rows, jnp.concatenate(pivots))


def _pose_condition(
    route: Route, lower: Array, mean: Array, values: Array, *, given: tuple[int, ...]
) -> Any:
    lower, mean = to_lanes(route, lower), points_to_lanes(route, mean)
    values = _take(points_to_lanes(route, values), tuple(np.argsort(given).tolist()))
    given, rest = tuple(sorted(given)), tuple(sorted(set(range(len(lower))) - set(given)))
    seen, hidden = _take(lower, given), _take(lower, rest)
    joint = Joint(
        _take(seen, given, axis=1),
        _take(seen, rest, axis=1) if rest[0] < given[-1] else None,
        _take(hidden, given, axis=1) if given[0] < rest[-1] else None,
        _take(hidden, rest, axis=1),
    )
    return (joint, values - _take(mean, given), _take(mean, rest)), Rank(_joint_floor(route, joint))


def condition(lower: Array, mean: Array, values: Array, given: tuple[int, ...]) -> list[Array]:
    """The factor and mean of the other coordinates, when those in `given` equal `values`."""
    rest, points = lower.shape[-1] - len(given), [mean, values]
    return list(
        observe.of_batch(_pose_condition, [lower], points, rest, evidence=False, given=given)
    )


def _marginal_stack(route: Route, lower: Array, *, kept: tuple[int, ...]) -> Stack:
    rows = to_lanes(route, _take(lower, kept, axis=1)[..., : max(kept) + 1])
    pivots = lower.diagonal(0, 1, 2).T
    return Stack(None, rows, subset_floor(route, rows, pivots), Source(pivots))


def marginal(lower: Array, kept: tuple[int, ...]) -> Array:
    """The factor of the coordinates in `kept`, in that order."""
    count = len(kept)
    if kept == tuple(range(count)):
        return triangles.lower_part(lower[..., :count, :count])
    return roots.of_batch(_marginal_stack, [lower], count, (0,), kept=kept)


def _row_peaks(route: Route, a: Array) -> Array:
    if route.arithmetic is Arithmetic.LIBRARY:
        return abs(from_lanes(route, a)).max(2).T
    peaks = rules.row_peak(a, axis=1)
    return fenced(peaks) if route.arithmetic is Arithmetic.LANES else peaks


def _image_floor(route: Route, matrix: Array, lower: Array, noise: Array | None = None) -> Array:
    """For the rows of [N, A L] that have no noise, the size at which only rounding is left."""
    matrix, lower, noise = lax.stop_gradient((matrix, lower, noise))

    def floor() -> Array:
        # Cancellation within A L leaves an error of the size of its terms, not of the result.
        peaks = _row_peaks(route, matrix * _row_peaks(route, lower)[None])
        peaks = peaks if noise is None else jnp.maximum(peaks, _row_peaks(route, noise))
        return blocks.dependence_floor(peaks[:, None])

    if noise is None:
        return floor()
    pivots = blocks.pivots(route, noise)
    return where_needed(route, pivots == 0, floor, jnp.zeros_like(pivots))


def _source(route: Route, matrix: Array, lower: Array) -> Source:
    return Source(blocks.pivots(route, lower), matrix, lower)


def _image_stack(route: Route, *tiles: Array) -> Stack:
    matrix, lower, *noise = (to_lanes(route, a) for a in tiles)
    floor = _image_floor(route, matrix, lower, *noise)
    rows, source = product(route, matrix, triangle(lower)), _source(route, matrix, lower)
    return Stack(noise[0] if noise else None, rows, floor, source)


def predict(matrix: Array, lower: Array, *noise: Array) -> Array:
    """The factor of A y + e, from those of y and, if there is one, of e."""
    return roots.of_batch(_image_stack, [matrix, lower, *noise], matrix.shape[-2], (1, 2))


def _pose_posterior(
    route: Route, matrix: Array, lower: Array, noise: Array, mean: Array, z: Array, offset: Array
) -> Any:
    matrix, lower, noise = (to_lanes(route, a) for a in (matrix, lower, noise))
    mean = points_to_lanes(route, mean)
    image = product(route, matrix, triangle(lower))
    rank = Rank(_image_floor(route, matrix, lower, noise), _source(route, matrix, lower))
    residual = points_to_lanes(route, z - offset) - product(route, matrix, mean)
    return (Joint(noise, image, None, lower), residual, mean), rank


def posterior(
    matrix: Array, lower: Array, noise: Array, mean: Array, z: Array, offset: Array
) -> tuple[Array, Array, Array, Array]:
    """The factor and mean of y given z = A y + offset + e, and z's distance and log-determinant."""
    root, mean, distance, volume = observe.of_batch(
        _pose_posterior,
        [matrix, lower, noise],
        [mean, z, offset],
        lower.shape[-1],
        evidence=True,
        factors=(1, 2),
    )
    return root, mean, distance[..., 0], volume[..., 0, 0]
