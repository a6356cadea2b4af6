"""Images, conditionals and posteriors: each stacks square roots and triangularises them."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxgauss.kernels import blocks, gram, routes, rules
from jaxgauss.kernels.layout import from_lanes, points_from_lanes, points_to_lanes, to_lanes
from jaxgauss.kernels.library import lanes_last, matmul
from jaxgauss.kernels.observe import Joint, observe
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.routes import Route


def _take(a: Array, indices: Sequence[int], axis: int = 0) -> Array:
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 0 and tuple(indices) == tuple(range(indices[0], indices[-1] + 1, step)):
        return lax.slice_in_dim(a, indices[0], indices[-1] + 1, step, axis)
    return jnp.take(a, np.array(indices), axis, mode="clip")


def subset_floor(route: Route, rows: Array, lower: Array) -> Array:
    """Rows of a definite factor are independent, however little is left of them."""
    singular = rules.row_sum((blocks.pivots(route, lower) == 0).astype(lower.dtype)) > 0
    return jnp.where(singular[None], blocks.dependence_floor(rows), 0)


def _joint_floor(route: Route, joint: Joint) -> Array:
    assert joint.seen_by_hidden is not None
    rows = jnp.concatenate([joint.seen, joint.seen_by_hidden], axis=1)
    return jnp.maximum(
        subset_floor(route, rows, joint.seen), subset_floor(route, rows, joint.hidden)
    )


def _condition_kernel(
    route: Route, lower: Array, mean: Array, values: Array, *, given: tuple[int, ...]
) -> list[Array]:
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
    update = observe(
        route, joint, Partial(partial(_joint_floor, route), joint), values - _take(mean, given)
    )
    return [
        from_lanes(route, update.lower),
        points_from_lanes(route, _take(mean, rest) + update.shift),
    ]


def condition(lower: Array, mean: Array, values: Array, given: tuple[int, ...]) -> list[Array]:
    """The factor and mean of the other coordinates, when those in `given` equal `values`."""
    size = lower.shape[-1]
    rest = size - len(given)
    results = [(rest, rest), (rest,)]
    return list(run(_condition_kernel, [lower], [mean, values], results, size=size, given=given))


def _marginal_kernel(route: Route, lower: Array, *, kept: tuple[int, ...]) -> list[Array]:
    if len(kept) >= routes.SQUARED_SIZE:
        rows = _take(lower, kept, axis=1)[..., : max(kept) + 1]
        return [
            gram.root(route, None, rows, subset_floor(route, lanes_last(rows), lanes_last(lower)).T)
        ]
    lower = to_lanes(route, lower)
    rows = _take(lower, kept)[:, : max(kept) + 1]
    floor = subset_floor(route, rows, lower)
    return [from_lanes(route, blocks.square_root(route, rows, floor))]


def marginal(lower: Array, kept: tuple[int, ...]) -> Array:
    """The factor of the coordinates in `kept`, in that order."""
    count = len(kept)
    if kept == tuple(range(count)):
        return lower[..., :count, :count]
    size = max(count, lower.shape[-1])
    return run(_marginal_kernel, [lower], [], [(count, count)], size=size, kept=kept)[0]


def _image_floor(route: Route, matrix: Array, lower: Array, noise: Array) -> Array:
    """For the rows of [N, A L] that have no noise, the size at which only rounding is left."""
    # Cancellation within A L leaves an error of the size of its terms, not of the result.
    terms = abs(matrix) * rules.row_peak(blocks.transpose(lower))[None]
    floor = jnp.maximum(blocks.dependence_floor(terms), blocks.dependence_floor(noise))
    return jnp.where(blocks.pivots(route, noise) == 0, floor, 0)


def _predict_kernel(route: Route, *matrices: Array) -> list[Array]:
    count, size = matrices[0].shape[1:]
    if max(count, size) <= routes.LANES_PRODUCT_SIZE:
        matrix, lower, noise = (to_lanes(route, a) for a in matrices)
        image, floor = (
            blocks.product(route, matrix, lower),
            _image_floor(route, matrix, lower, noise),
        )
    else:
        # The prior's factor is large, and is read where it lies.
        image, noise = matmul(*matrices[:2]), matrices[2]
        exact = (noise.diagonal(0, 1, 2) == 0).any()
        operands = [lanes_last(a) for a in lax.stop_gradient(matrices)]
        floor = lax.cond(exact, lambda: _image_floor(route, *operands), lambda: 0 * operands[2][0])
        if count >= routes.SQUARED_SIZE:
            return [gram.root(route, noise, image, floor.T)]
        image, noise = to_lanes(route, image), to_lanes(route, noise)
    rows = jnp.concatenate([noise, image], axis=1)
    return [from_lanes(route, blocks.triangularise(route, rows, floor))]


def predict(matrix: Array, lower: Array, noise: Array) -> Array:
    """The factor of A y + e, from those of y and e."""
    size = max(matrix.shape[-2:])
    return run(_predict_kernel, [matrix, lower, noise], [], [noise.shape[-2:]], size=size)[0]


def _posterior_kernel(
    route: Route, matrix: Array, lower: Array, noise: Array, mean: Array, z: Array, offset: Array
) -> list[Array]:
    matrix, lower, noise = (to_lanes(route, a) for a in (matrix, lower, noise))
    mean = points_to_lanes(route, mean)
    image = blocks.product(route, matrix, lower)
    floor = Partial(partial(_image_floor, route), matrix, lower, noise)
    residual = points_to_lanes(route, z - offset) - blocks.product(route, matrix, mean)
    update = observe(route, Joint(noise, image, None, lower), floor, residual)
    return [
        from_lanes(route, update.lower),
        points_from_lanes(route, mean + update.shift),
        update.distance.T[..., None],
        update.log_determinant[:, None, None],
    ]


def posterior(
    matrix: Array, lower: Array, noise: Array, mean: Array, z: Array, offset: Array
) -> tuple[Array, Array, Array, Array]:
    """The factor and mean of y given z = A y + offset + e, and z's distance and log-determinant."""
    count, size = matrix.shape[-2:]
    results = [(size, size), (size,), (1,), (1, 1)]
    root, mean, distance, volume = run(
        _posterior_kernel, [matrix, lower, noise], [mean, z, offset], results, size=count + size
    )
    return root, mean, distance[..., 0], volume[..., 0, 0]
