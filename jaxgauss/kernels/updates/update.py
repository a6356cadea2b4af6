"""Images, conditionals and posteriors: each stacks square roots and triangularises them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine.operations import repair, take
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.densities.density import normal_log_density
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.factors.dependence import Source
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.kernels.updates import observe
from jaxgauss.kernels.updates.observe import Joint, Rank
from jaxgauss.linalg import Triangle, diagonal, product, rules


def _rows(a: Array, indices: Sequence[int]) -> Array:
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 0 and tuple(indices) == tuple(range(indices[0], indices[-1] + 1, step)):
        return lax.slice_in_dim(a, indices[0], indices[-1] + 1, step)
    return take(a, np.array(indices))


def subset_floor(rows: Array, pivots: Array) -> Array:
    """Rows of a definite factor are independent, however little is left of them."""
    floor = partial(linalg.dependence_floor, lax.stop_gradient(rows))
    return repair((pivots == 0).any(), floor, jnp.zeros(len(rows), rows.dtype), light=True)


def _condition_kernel(stored: Array, mean: Array, values: Array, *, given: tuple[int, ...]) -> Any:
    lower, values = lower_part(stored), _rows(values.T, tuple(np.argsort(given).tolist()))
    given, rest = tuple(sorted(given)), tuple(sorted(set(range(len(lower))) - set(given)))
    seen, hidden = _rows(lower, given), _rows(lower, rest)
    joint = Joint(
        _rows(seen.T, given).T,
        _rows(seen.T, rest).T if rest[0] < given[-1] else None,
        _rows(hidden.T, given).T if given[0] < rest[-1] else None,
        _rows(hidden.T, rest).T,
    )
    rank = Rank(subset_floor(seen, diagonal(lower)))
    found = observe.update(joint, rank, values - _rows(mean.T, given))
    return found.lower, (_rows(mean.T, rest) + found.shift).T


def condition(lower: Array, mean: Array, values: Array, given: tuple[int, ...]) -> Sequence[Array]:
    """The factor and mean of the other coordinates, when those in `given` equal `values`."""
    rest = lower.shape[-1] - len(given)
    return run(_condition_kernel, [lower], [mean, values], [(rest, rest), (rest,)], given=given)


def _marginal_kernel(stored: Array, *, kept: tuple[int, ...]) -> list[Array]:
    rows, pivots = _rows(lower_part(stored), kept)[:, : max(kept) + 1], diagonal(stored)
    return [roots.factor(Stack(None, rows, subset_floor(rows, pivots), Source(pivots)))]


def marginal(lower: Array, kept: tuple[int, ...]) -> Array:
    """The factor of the coordinates in `kept`, in that order."""
    count = len(kept)
    if kept == tuple(range(count)):
        return lower_part(lower[..., :count, :count])
    return run(_marginal_kernel, [lower], [], [(count, count)], kept=kept)[0]


def _image_floor(matrix: Array, lower: Array, noise: Array | None) -> Array:
    """For the rows of [N, A L] that have no noise, the size at which only rounding is left."""
    matrix, lower, noise = lax.stop_gradient((matrix, lower, noise))

    def floor() -> Array:
        # Cancellation within A L leaves an error of the size of its terms, not of the result.
        peaks = rules.peak(matrix * rules.peak(lower, 1)[None], 1)
        peaks = peaks if noise is None else jnp.maximum(peaks, rules.peak(noise, 1))
        return linalg.dependence_floor(peaks[:, None])

    if noise is None:
        return floor()
    return repair(diagonal(noise) == 0, floor, jnp.zeros_like(noise[0]), light=True)


def image(matrix: Array, lower: Array, noise: Array | None = None) -> Stack:
    source = Source(diagonal(lower), matrix, lower)
    return Stack(
        noise, product(matrix, Triangle(lower)), _image_floor(matrix, lower, noise), source
    )


def joint(matrix: Array, lower: Array, noise: Array) -> tuple[Joint, Rank]:
    """Of (A y + e, y), from the factors of y and e."""
    _, rows, floor, source = image(matrix, lower, noise)
    # What rounding leaves of a diffuse direction that A does not see would pass for information.
    error = rules.rounding(rows) ** 2 * (matrix**2).sum() * (lower**2).sum()
    diffuse = error > rules.rounding(rows) * (diagonal(noise) ** 2).min()
    rows = repair(
        diffuse,
        partial(linalg.cancelled, rows, matrix, Triangle(lower), rules.rounding(rows)),
        rows,
        light=True,
    )
    return Joint(noise, rows, None, lower), Rank(floor, source)


def _predict_kernel(matrix: Array, *stored: Array) -> list[Array]:
    return [roots.factor(image(matrix, *map(lower_part, stored)))]


def predict(matrix: Array, lower: Array, *noise: Array) -> Array:
    """The factor of A y + e, from those of y and, if there is one, of e."""
    return run(_predict_kernel, [matrix, lower, *noise], [], [(matrix.shape[-2],) * 2])[0]


def _posterior_kernel(
    matrix: Array, lower: Array, noise: Array, mean: Array, z: Array, offset: Array
) -> list[Array]:
    lower, noise = lower_part(lower), lower_part(noise)
    residual = (z - offset).T - product(matrix, mean.T)
    found = observe.update(*joint(matrix, lower, noise), residual)
    evidence = normal_log_density(found.distance, found.log_determinant, len(noise))
    return [found.lower, mean + found.shift.T, evidence[:, None]]


def posterior(
    matrix: Array, lower: Array, noise: Array, mean: Array, z: Array, offset: Array
) -> tuple[Array, Array, Array]:
    """The factor and mean of y given z = A y + offset + e, and the log-density of z."""
    results = [lower.shape[-2:], lower.shape[-1:], (1,)]
    found = run(_posterior_kernel, [matrix, lower, noise], [mean, z, offset], results)
    return found[0], found[1], found[2][..., 0]


def _reverse_kernel(matrix: Array, lower: Array, noise: Array, mean: Array, offset: Array) -> Any:
    found = observe.update(*joint(matrix, *map(lower_part, (lower, noise))), linalg.identity(noise))
    expected = product(mean, matrix.T) + offset
    return found.shift, found.lower, mean - product(expected, found.shift.T)


def reverse(
    matrix: Array, lower: Array, noise: Array, mean: Array, offset: Array
) -> Sequence[Array]:
    """The matrix, the noise's factor and the offset with which y follows from z."""
    results = [matrix.shape[-2:][::-1], lower.shape[-2:], lower.shape[-1:]]
    return run(_reverse_kernel, [matrix, lower, noise], [mean, offset], results)
