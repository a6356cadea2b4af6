"""Coordinates that are missing in a pattern known only at run time. `seen` is 1 or 0 for each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.operations import repair
from jaxgauss.engine.primitive import run
from jaxgauss.kernels.densities import density
from jaxgauss.kernels.factors import roots
from jaxgauss.kernels.factors.roots import Stack
from jaxgauss.kernels.factors.triangles import lower_part
from jaxgauss.kernels.updates import update
from jaxgauss.kernels.updates.observe import Joint, Rank, rotate, tangent
from jaxgauss.linalg import diagonal, outer, product


def seen_part(lower: Array, seen: Array) -> Array:
    """`marginal` of one factor, for `seen` (1, p)."""
    rows = lower * seen.T
    return roots.factor(Stack(1 - seen[0], rows, update.subset_floor(rows, diagonal(lower))))


def _marginal_kernel(stored: Array, seen: Array) -> list[Array]:
    return [seen_part(lower_part(stored), seen)]


def marginal(lower: Array, seen: Array) -> Array:
    """The factor in which the missing coordinates are independent, with variance 1."""
    return run(_marginal_kernel, [lower, seen[..., None, :]], [], [lower.shape[-2:]])[0]


def _log_prob_kernel(stored: Array, seen: Array, x: Array, mean: Array) -> list[Array]:
    return [density.log_densities(_marginal_kernel(stored, seen)[0], x, mean)]


def log_prob(lower: Array, seen: Array, x: Array, mean: Array) -> Array:
    """The log-density under `marginal`, which is never stored."""
    return run(_log_prob_kernel, [lower, seen[..., None, :]], [x, mean], [(1,)])[0][..., 0]


def _observations(lower: Array, seen: Array) -> tuple[Joint, Rank]:
    """Exact observations of what is seen, and in place of the rest, noise that says nothing."""
    rows = lower * seen
    floor = update.subset_floor(rows, diagonal(lower))
    return Joint(linalg.identity(lower) * (1 - seen), rows, None, lower), Rank(floor)


def _rotated(lower: Array, seen: Array, residual: Array) -> tuple[Array, Array]:
    found = rotate(*_observations(lower, seen), residual)
    return found.lower * (1 - seen), found.shift


def _missing_precision(whitener: Array, seen: Array) -> tuple[Array, Array]:
    """The whitener's columns for what is missing, and their products, with 1 for the rest."""
    free = whitener * (1 - seen)
    return free, outer(free.T) + linalg.on_diagonal(seen[0])


@jax.custom_jvp
def imputed(lower: Array, seen: Array, residual: Array) -> tuple[Array, Array]:
    """For `seen` (p, 1). At larger orders from the precision, unless that loses digits."""
    if len(lower) < thresholds.INFORMATION_COUNT:
        return _rotated(lower, seen, residual)
    whitener = linalg.inverse(lower)
    # Reversing the coordinates makes the inverse of a Cholesky factor lower triangular.
    free, precision = _missing_precision(whitener[:, ::-1], seen[::-1].T)
    root = linalg.cholesky(precision)
    factor, pull = linalg.inverse(root), product(free.T, product(whitener, residual))
    found = linalg.mirrored(factor) * (1 - seen), -product(factor.T, product(factor, pull))[::-1]
    sound = linalg.kept_digits(root, diagonal(precision))
    return repair(~sound, partial(_rotated, lower, seen, residual), found)


@imputed.defjvp
def _imputed_jvp(primals: Any, tangents: Any) -> Any:
    found, seen = imputed(*primals), primals[1]

    def problem(lower: Array, residual: Array) -> Any:
        return *_observations(lower, seen), residual

    change = tangent(found[0], *jax.jvp(problem, primals[::2], tangents[::2]))
    return found, (change.lower * (1 - seen), change.shift)


def _impute_kernel(stored: Array, seen: Array, residual: Array) -> list[Array]:
    lower, shift = imputed(lower_part(stored), seen.T, residual.T)
    return [lower, shift.T]


def impute(lower: Array, seen: Array, residual: Array) -> Sequence[Array]:
    """The factor and the mean's shift, given `residual` where it is seen."""
    results = [lower.shape[-2:], lower.shape[-1:]]
    return run(_impute_kernel, [lower, seen[..., None, :]], [residual], results)


def _expect_kernel(whitener: Array, residual: Array, seen: Array) -> list[Array]:
    white = product(whitener, residual.T)
    free, precision = _missing_precision(whitener, seen)
    root = linalg.cholesky(precision)
    projector = outer(linalg.solve(root, free.T).T)
    white = white - product(projector, white)
    misfit = (white**2).sum(0) + linalg.log_determinant(root)
    return [jnp.concatenate([(projector + white * white.T).ravel(), white[:, 0], misfit])]


def expectations(whitener: Array, residual: Array, seen: Array) -> Array:
    """For y = W (x - mean): E[y yᵀ], E[y] and a misfit, given what is seen, side by side.

    `residual` is x - mean, with zero where it is missing. The missing entries can move y within the
    span of their columns of W. In that span y is standard normal, and across it y is known. The
    misfit plus ln det Σ is the distance plus the log-determinant of what is seen.
    """
    size = whitener.shape[-1]
    matrices = [whitener, residual[..., None, :], seen[..., None, :]]
    return run(_expect_kernel, matrices, [], [(1, size * size + size + 1)])[0][..., 0, :]
