"""The factorisations on XLA: by LAPACK or the GPU vendor's library, or on whole columns."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.engine import thresholds
from jaxgauss.engine.operations import anywhere, loop, put, repair, take
from jaxgauss.linalg import rules


def matmul(a: Array, b: Array) -> Array:
    """a @ b in the operands' own precision. The default on recent GPUs keeps 10 bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def product(a: Array, b: Array, symmetric: bool = False) -> Array:
    if 0 < 2 * len(b) <= thresholds.LIBRARY_ORDER:
        # Written out, a short sum fuses with its neighbours.
        return rules.total(a[:, k : k + 1] * b[k : k + 1] for k in range(len(b)))
    if max(len(a), b.shape[1]) <= thresholds.LIBRARY_ORDER and len(a) * b.shape[1] < len(b):
        # The library is slow to find a few long sums.
        return (a[:, None] * b.T[None]).sum(2)
    if symmetric:
        # Reading one operand twice saves a transposed copy.
        return lax.dot_general(b, b, (((0,), (0,)), ((), ())), lax.Precision.HIGHEST)
    return matmul(a, b)


def cholesky(a: Array) -> Array:
    lower = lax.linalg.cholesky(a, symmetrize_input=False)
    sound = jnp.isfinite(rules.pivot(lower.diagonal() ** 2, a.diagonal())).all()
    return jnp.where(sound, lower, jnp.nan)


def solve(lower: Array, right: Array) -> Array:
    if right.shape[1] > 2 * max(len(lower), thresholds.LIBRARY_ORDER):
        # With many columns, inverting once and multiplying is several times faster.
        return product(right.T, solve(lower, jnp.eye(len(lower), dtype=lower.dtype)).T).T
    return lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)


def reflected(rows: Array) -> Array:
    """The lower factor of `rows` `rows`ᵀ by Householder's QR."""
    upper = jnp.linalg.qr(rows.T, mode="r")
    return jnp.where(upper.diagonal()[:, None] < 0, -upper, upper).T


def _rotated(matrix: Array, floor: Array, share: Array) -> Array:
    """The rotations of `loops.triangularise`, each on two whole columns."""
    size, lead = len(matrix), len(floor)

    def clear_row(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = state
        kept = take(left, j)
        dependent = jnp.maximum(abs(take(kept, j)), rules.peak(take(right.T, j))) <= take(floor, j)

        def rotate(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (kept, right), k = state, len(state[1]) - 1 - step
            cleared = take(right, k)
            turn = rules.rotation(take(kept, j), take(cleared, j), dependent)
            cosine, sine, cleared = lax.optimization_barrier((*turn, cleared))
            kept, cleared = rules.rotated(cosine, sine, kept, cleared, share[0])
            return kept, put(right, cleared, k)

        # A repair often meets a low rank, and then most rows have nothing to rotate.
        count = jnp.where(anywhere(~dependent), jnp.int32(len(right)), 0)
        kept, right = lax.fori_loop(jnp.int32(0), count, rotate, (kept, right))
        return put(left, kept, j), right

    columns = matrix.T[:lead], matrix.T[lead:]
    columns = loop(lead, clear_row, columns) if len(columns[1]) else columns
    return jnp.tril(jnp.concatenate(columns)[:size].T)


def triangularise(matrix: Array, floor: Array, share: Array, rank: Array | None = None) -> Array:
    if len(matrix) <= thresholds.LIBRARY_ORDER or len(matrix) > matrix.shape[1]:
        return _rotated(matrix, floor, share)
    if rank is not None:
        return _of_known_rank(matrix[:, len(matrix) :], floor, share, rank)
    peaks = rules.peak(matrix, 1)
    # Reflections keep a small column's digits only if the large columns come first.
    weight = abs(matrix / rules.nonzero(peaks)[:, None]).sum(0)
    lower = reflected(take(matrix.T, jnp.argsort(weight, descending=True)).T)
    # Rotations do better where most of a row cancelled, and they alone leave exact zeros.
    failed = (rules.rounding(peaks) ** 0.5 * peaks >= lower.diagonal()).any()
    return repair(failed, lambda: _rotated(matrix, floor, share), lower)


def _of_known_rank(root: Array, floor: Array, share: Array, rank: Array) -> Array:
    """The canonical factor, for a square `root` with `rank` independent columns and then zeros.

    Reflections find it if the dependent rows come last, so those are guessed and then moved there.
    """
    late = jnp.arange(len(root), dtype=rank.dtype) >= rank

    def is_canonical(lower: Array, dependent: Array) -> Array:
        return (dependent | (lower.diagonal() >= 16 * floor)).all()

    def moved_last() -> tuple[Array, Array]:
        # Next to a little noise of its own, a dependent row has the smallest pivot in any place.
        unit = root / rules.nonzero(rules.peak(root, 1))[:, None]
        noise = jnp.eye(len(root), dtype=root.dtype) * rules.rounding(root) ** 0.75
        pivots = reflected(jnp.concatenate([unit, noise], 1)).diagonal()
        dependent = take(late, jnp.argsort(jnp.argsort(-pivots)))
        order = jnp.argsort(dependent, stable=True)
        back = jnp.argsort(order)
        lower = take(take(reflected(take(root, order)), back).T, back).T
        stray = rules.peak(jnp.triu(lower, 1), 1) > floor
        return jnp.tril(lower), is_canonical(lower, dependent) & ~stray.any()

    lower = reflected(root)
    sound = is_canonical(lower, late)
    lower, sound = repair(~sound, moved_last, (lower, sound))
    return repair(
        ~sound, lambda: _rotated(jnp.pad(root, ((0, 0), (len(root), 0))), floor, share), lower
    )
