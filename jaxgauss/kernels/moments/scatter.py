"""The mean of a dataset and a square root of its scatter, Σ w (x - mean)(x - mean)ᵀ.

Three methods, each for the datasets on which the one before lost digits: the Gram matrix; the Gram
matrix of the data whitened by a first estimate; and rotations that find the rank.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.call import configured
from jaxgauss.engine.fusion import stored
from jaxgauss.engine.operations import repair
from jaxgauss.engine.primitive import run
from jaxgauss.engine.rows import Block, Dataset
from jaxgauss.kernels.factors import dependence, factor
from jaxgauss.kernels.moments import gram
from jaxgauss.kernels.moments.merge import two_sum
from jaxgauss.kernels.moments.rows import Centre, rough_mean, weighted
from jaxgauss.linalg import Triangle, diagonal, outer, product, rules


class Kind(NamedTuple):
    centred: bool = True
    """Otherwise the mean is taken for zero."""
    definite: bool = False
    """A promise of full rank, so that no pivot is taken for zero."""
    rare: bool = False
    """Go straight to the last method, where compile time counts more than speed."""


_FIT = Kind()


class Scatter(NamedTuple):
    mean: Array
    error: Array
    """What rounding took from the mean."""
    root: Array

    @classmethod
    def about(cls, shift: Array, offset: Array, root: Array) -> "Scatter":
        return cls(*two_sum(shift, offset), root)


class _Sums(NamedTuple):
    """Over the centred rows d."""

    weight: Array
    rows: Array
    """The number that have any weight."""
    total: Array
    """Σ w d."""
    raw: Any
    """Σ w d dᵀ, or its diagonal, or nothing."""


def _sums(block: Block, centre: Centre, *, second: str) -> _Sums:
    # Generated code stores what two steps read, so by columns.
    columns = stored(centre.of(block)).T
    ones = block.live.astype(block.x.dtype)
    weights = ones if block.weights is None else block.weights
    total = (columns.T if block.weights is None else columns.T * lax.sqrt(weights)).sum(0)[None]
    raw = outer(columns) if second == "full" else (columns**2).sum(1)[None] if second else None
    return _Sums(
        weights.sum(),
        (ones if block.weights is None else jnp.where(weights != 0, ones, 0)).sum(),
        total,
        raw,
    )


def _block_rows(size: int) -> int:
    """Enough that adding a block's Gram matrix to the sum costs less than forming it."""
    return thresholds.BLOCK_ROWS * -(-size // thresholds.BLOCK_ROWS)


def _first_pass(dataset: Dataset, centred: bool, second: str) -> tuple[Centre, _Sums]:
    size = dataset.x.shape[1]
    shift = rough_mean(dataset) if centred else jnp.zeros((1, size), dataset.x.dtype)
    rows = _block_rows(size if second == "full" else 1)
    sums = dataset.reduce(configured(_sums, second=second), Centre(shift), rows=rows)
    return Centre(shift, sums.total / rules.nonzero(sums.weight) if centred else shift), sums


def _block_triangle(block: Block, centre: Centre) -> Array:
    return gram.triangle(centre.of(block))


def _ranked_kernel(rows: Array, rank: Array, *, definite: bool) -> list[Array]:
    if definite:
        return [linalg.square_root(rows.T, jnp.zeros_like(rows[0]))]
    return [dependence.ranked(rows.T, rank[0, 0])]


def _orthogonal(kind: Kind, dataset: Dataset, centre: Centre, rank: Array, few: int = 0) -> Array:
    if few:
        rows = centre.of(dataset.block(0, few))
    else:
        # Each merge of two triangles rounds, so the blocks are long.
        rows = dataset.reduce(
            _block_triangle, centre, merge=gram.triangle, rows=4 * thresholds.BLOCK_ROWS
        )
    shape = (rows.shape[1],) * 2
    return run(_ranked_kernel, [rows, rank[None, None]], [], [shape], definite=kind.definite)[0]


def _whitened_gram(block: Block, centre: Centre, whitener: Array) -> Array:
    return outer(product(Triangle(whitener), centre.of(block).T))


def _again(kind: Kind, dataset: Dataset, centre: Centre, rank: Array, rough: Array) -> Array:
    first = gram.preconditioner(rough)
    white = dataset.reduce(
        _whitened_gram, centre, linalg.inverse(first), rows=_block_rows(len(rough))
    )
    second = linalg.cholesky(white)
    lower = product(Triangle(first), Triangle(second))
    sound = linalg.kept_digits(second, diagonal(white)) & (rank >= len(lower))
    # A pivot near the rounding error may stand for a zero, which only the last method can tell.
    sound &= dependence.is_clear(lower)
    return repair(~sound, partial(_orthogonal, kind, dataset, centre, rank), lower)


def _full(kind: Kind, dataset: Dataset, few: int) -> Scatter:
    centre, sums = _first_pass(dataset, kind.centred, "" if few or kind.rare else "full")
    finite, rank = jnp.isfinite(sums.total).all(), sums.rows - int(kind.centred)
    assert centre.offset is not None
    if sums.raw is None:
        root = _orthogonal(kind, dataset, centre, rank, few)
    else:
        root, rough, sound = gram.factorise(sums.raw, sums.total, centre.offset)
        root = repair(finite & ~sound, partial(_again, kind, dataset, centre, rank, rough), root)
    return Scatter.about(centre.shift, centre.offset, jnp.where(finite, root, jnp.nan))


def _peaks(block: Block, centre: Centre) -> Array:
    return rules.peak(centre.of(block), 0)


def _largest(stack: Array) -> Array:
    return stack.max(0)


def _scaled_squares(block: Block, centre: Centre, scale: Array) -> Array:
    return ((centre.of(block) * scale[None]) ** 2).sum(0)


def _column_roots(dataset: Dataset, centre: Centre) -> Array:
    # Scaling first keeps the squares inside the floating-point range.
    peak = dataset.reduce(_peaks, centre, merge=_largest)
    squares = dataset.reduce(_scaled_squares, centre, jnp.where(peak == 0, 0, 1 / peak))
    return (peak * jnp.sqrt(squares))[None]


def _diagonal(dataset: Dataset) -> Scatter:
    centre, sums = _first_pass(dataset, True, "diagonal")
    assert centre.offset is not None
    squares = sums.raw - sums.total * centre.offset
    underflow = float(jnp.finfo(squares.dtype).tiny) / rules.rounding(squares) * sums.rows
    sound = (squares > jnp.maximum(sums.raw / 16, underflow)).all()
    root = repair(~sound, partial(_column_roots, dataset, centre), jnp.sqrt(squares))
    return Scatter.about(centre.shift, centre.offset, root)


def _kernel(*operands: Array, kind: Kind, full: bool, few: int) -> Scatter:
    """A dataset that has no more rows than columns has at most `few`. For any other that is 0."""
    return _full(kind, Dataset(*operands), few) if full else _diagonal(Dataset(*operands))


def _change_kernel(mean: Array, error: Array, scale: Array, *rows: Array, full: bool) -> Any:
    # With centred rows d: d mean = Σ (w dx + dw d) / Σ w, and the scatter's tangent is the
    # symmetric part of Σ (2 w dx + dw d) dᵀ. The mean's own change drops out, because Σ w d = 0.
    x, moved, *weighting = rows
    centred, pull, doubled = (x - mean) - error, moved, 2 * moved
    if weighting:
        weights, d_weights = weighting
        centred = jnp.where(weights == 0, 0, centred)
        pull = weighted(moved, weights) + d_weights * centred
        doubled = pull + weighted(moved, weights)
    second = product(doubled.T, centred) if full else (centred / scale * doubled).sum(0)[None]
    return pull.sum(0)[None], second


def _rule(results: Any, operands: Any, changes: Any, *, kind: Kind, full: bool, few: int) -> Any:
    (mean, error, root), (x, weights) = results, Dataset(*operands)
    rows = [a for pair in zip(operands, changes, strict=True) for a in pair]
    matrices, shapes = (
        [mean, error, jnp.where(root[:1] == 0, 1, 2 * root[:1])],
        [mean.shape, root.shape],
    )
    (pull,), (second,) = run(_change_kernel, matrices, rows, shapes, summed=True, full=full)
    zero, count = jnp.zeros_like(mean), len(x) if weights is None else rules.nonzero(weights.sum())
    d_root = factor.tangent(root, second) if full else second
    return Scatter(pull / count if kind.centred else zero, zero, d_root)


def scatter(x: Array, weights: Array | None, *, full: bool, kind: Kind = _FIT) -> Scatter:
    """For x (..., n, p) and weights (..., n), with n at least 1.

    The root is a canonical factor (..., p, p) if `full`, or else that of each column (..., p).
    """
    count, size = x.shape[-2:]
    operands = [x] if weights is None else [x, weights[..., None]]
    results = [(1, size), (1, size), (size if full else 1, size)]
    few = min(_block_rows(count), size) if full and count <= size else 0
    options: dict[str, Any] = {"kind": kind, "full": full, "few": few}
    mean, error, root = run(
        _kernel, operands, [], results, tangent=_rule, datasets=len(operands), **options
    )
    return Scatter(mean[..., 0, :], error[..., 0, :], root if full else root[..., 0, :])


def row_factor(rows: Array, *, definite: bool = False, rare: bool = False) -> Array:
    """The canonical factor of rowsᵀ rows. See `Kind`."""
    return scatter(rows, None, full=True, kind=Kind(False, definite, rare)).root
