"""The mean of a dataset and a square root of its scatter, Σ w (x - mean)(x - mean)ᵀ.

Three methods, each for the datasets on which the one before lost digits: the Gram matrix; the Gram
matrix of the data whitened by a first estimate, or plain QR; and rotations that find the rank.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, lanes, rules
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, to_lanes, transposed
from jaxgauss.kernels.algebra.products import matmul, product
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.factors import dependence
from jaxgauss.kernels.moments import gram, one_pass
from jaxgauss.kernels.moments.rows import (
    Block,
    Rows,
    block_sum,
    by_blocks,
    rough_mean,
    rows_gram,
    weighted,
)
from jaxgauss.kernels.routes import Arithmetic, Route


class Kind(NamedTuple):
    centred: bool = True
    """Otherwise the mean is taken for zero."""
    definite: bool = False
    """A promise of full rank, so that no pivot is taken for zero."""
    rare: bool = False
    """Go straight to the last method, where compile time counts more than speed."""


_FIT = Kind()


class Scatter(NamedTuple):
    """The mean is shift + offset, to more digits than one number holds."""

    shift: Array
    offset: Array
    root: Array


def _rank(kind: Kind, rows: Rows) -> Array:
    """The most that the number of rows allows, for each lane."""
    live = (
        jnp.full(len(rows.x), rows.x.shape[1])
        if rows.scale is None
        else (rows.scale != 0).sum((1, 2))
    )
    return live - 1 if kind.centred else live


def _upper(route: Route, rows: Rows) -> Array:
    """R of the centred rows' QR factorisation."""
    triangles = by_blocks(route, rows, lambda block: gram.triangle(route, block.columns))
    stacked = triangles.reshape(len(triangles), -1, triangles.shape[-1])
    return gram.triangle(route, stacked.mT) if triangles.shape[1] > 1 else stacked


def _orthogonal(route: Route, kind: Kind, rows: Rows) -> Array:
    _, count, size = rows.x.shape
    short = _upper(route, rows) if count > max(size, routes.SHORT_DATASET) else rows.centred()
    columns = blocks.transpose(to_lanes(route, short))
    if kind.definite:
        return from_lanes(route, blocks.square_root(route, columns, 0 * columns[:, 0]))
    return from_lanes(route, dependence.ranked(route, columns, _rank(kind, rows)))


def _rewhitened(route: Route, rows: Rows, rough: Array) -> tuple[Array, Array]:
    """The factor, in the lanes, and whether it kept its digits."""
    first = gram.preconditioner(route, to_lanes(route, rough))
    whitener = from_lanes(route, blocks.inverse(route, first))[:, None]

    def whitened_gram(block: Block) -> Array:
        white = matmul(block.rows, whitener.mT)
        return rows_gram(white, transposed(route, white))

    white = to_lanes(route, block_sum(by_blocks(route, rows, whitened_gram)))
    second = blocks.cholesky(route, white)
    return product(route, first, second), blocks.kept_digits(route, second, lanes.diagonal(white))


def _again(route: Route, kind: Kind, rows: Rows, rough: Array) -> Array:
    library = route.tiled and route.arithmetic is Arithmetic.LIBRARY
    if library and rows.x[0].size <= routes.QR_NUMBERS:
        upper = _upper(route, rows)
        lower, sound = to_lanes(route, upper.mT * jnp.sign(upper.diagonal(0, 1, 2))[:, None]), True
    else:
        lower, sound = _rewhitened(route, rows, rough)
    sound &= _rank(kind, rows) >= len(lower)
    # A pivot near the rounding error may stand for a zero, which only the last method can tell.
    sound &= dependence.is_clear(route, lower)
    return repaired(from_lanes(route, lower), ~sound, partial(_orthogonal, route, kind), (rows,), 0)


def _start(route: Route, kind: Kind, x: Array, weights: Array | None) -> tuple[Array, Rows]:
    """A shift near the mean, and the rows less that shift."""
    zero, scale = jnp.zeros_like(x[:, :1]), None if weights is None else lax.sqrt(weights)
    if weights is not None and route.tiled:
        # A last axis of length 1 is not vectorised.
        scale = fenced(lax.sqrt(weights.ravel())).reshape(weights.shape)
    shift = fenced(rough_mean(x, weights)) if kind.centred else zero
    if route.tiled and x.nbytes <= routes.TILE_BYTES:
        # The tile is copied out of the batch in any case, so the shift comes free.
        return shift, Rows(lax.optimization_barrier(x - shift), zero, zero, scale)
    return shift, Rows(x, shift, zero, scale)


def _divisor(x: Array, weights: Array | None) -> Array:
    count = jnp.full_like(x[:, :1, :1], x.shape[1]) if weights is None else weights.sum(1)[:, None]
    return rules.nonzero(count)


def _full(route: Route, kind: Kind, x: Array, weights: Array | None) -> Scatter:
    (_, count, size), (shift, rows) = x.shape, _start(route, kind, x, weights)
    plain = kind.centred and route.arithmetic is Arithmetic.LANES
    if count <= size or kind.rare:
        total, raw = rows.centred() if rows.scale is None else rows.centred() * rows.scale, None
        total = total.sum(1)
    elif plain and routes.is_short(count, size):
        x = fenced(x.reshape(len(x), -1)).reshape(x.shape)
        shift, total, raw = one_pass.in_lanes(route, x, weights)
        rows = rows._replace(x=x, shift=shift)
    elif route.arithmetic is Arithmetic.SCALAR and not route.tiled:
        total, raw = one_pass.in_threads(route, rows)
    else:
        sums = by_blocks(route, rows, lambda b: (b.total(), rows_gram(b.rows, b.columns)))
        total, raw = map(block_sum, sums)
    finite = jnp.isfinite(total).all(1)
    if kind.centred:
        rows = rows._replace(offset=total[:, None] / _divisor(x, weights))
    if raw is None:
        root = _orthogonal(route.for_repairs(size) if kind.rare else route, kind, rows)
    else:
        root, rough, sound = gram.factorise(route, raw, total[:, None], rows.offset)
        again = partial(_again, route.for_repairs(size), kind)
        root = repaired(root, finite & ~sound, again, (rows, rough), axis=0)
    return Scatter(shift, rows.offset, jnp.where(finite[:, None, None], root, jnp.nan))


def _column_roots(route: Route, rows: Rows) -> Array:
    peak = by_blocks(route, rows, lambda b: abs(b.columns).max(-1)).max(1, keepdims=True)
    # Scaling first keeps the squares inside the floating-point range.
    scale = jnp.where(peak == 0, 0, 1 / peak)[..., None]
    squares = block_sum(by_blocks(route, rows, lambda b: ((b.columns * scale) ** 2).sum(-1)))
    return peak * jnp.sqrt(squares[:, None])


def _diagonal(route: Route, x: Array, weights: Array | None) -> Scatter:
    shift, rows = _start(route, Kind(), x, weights)
    sums = by_blocks(route, rows, lambda b: (b.total(), (b.columns**2).sum(-1)))
    total, raw = (block_sum(a)[:, None] for a in sums)
    rows = rows._replace(offset=total / _divisor(x, weights))
    squares = raw - total * rows.offset
    underflow = float(jnp.finfo(x.dtype).tiny) / rules.rounding(x) * x.shape[1]
    sound = (squares > jnp.maximum(raw / 16, underflow)).all((1, 2))
    root = repaired(jnp.sqrt(squares), ~sound, partial(_column_roots, route), (rows,), axis=0)
    return Scatter(shift, rows.offset, root)


def _with_weights(x: Array, weights: Array | None = None) -> tuple[Array, Array | None]:
    return x, None if weights is None else weights.mT


def _kernel(route: Route, *tiles: Array, kind: Kind, full: bool) -> Scatter:
    x, weights = _with_weights(*tiles)
    return _full(route, kind, x, weights) if full else _diagonal(route, x, weights)


def _rule(route: Route, results: Any, tiles: Any, changes: Any, *, kind: Kind, full: bool) -> Any:
    # With centred rows d: d mean = Σ (w dx + dw d) / Σ w, and the scatter's tangent is the
    # symmetric part of Σ (2 w dx + dw d) dᵀ. The mean's own change drops out, because Σ w d = 0.
    (x, weights), (moved, d_weights) = _with_weights(*tiles), _with_weights(*changes)
    value = Scatter(*results)
    centred = (x - value.shift) - value.offset
    pull, doubled = moved, 2 * moved
    if weights is not None and d_weights is not None:
        centred = jnp.where(weights == 0, 0, centred)
        pull = weighted(moved, weights) + d_weights * centred
        doubled = pull + weighted(moved, weights)
    zero = jnp.zeros_like(value.shift)
    d_mean = pull.sum(1, keepdims=True) / _divisor(x, weights) if kind.centred else zero
    if full:
        d_scatter = to_lanes(route, matmul(doubled.mT, centred))
        d_root = from_lanes(
            route, blocks.covariance_tangent(route, to_lanes(route, value.root), d_scatter)
        )
    else:
        unit = centred / jnp.where(value.root == 0, 1, 2 * value.root)
        d_root = (unit * doubled).sum(1, keepdims=True)
    return Scatter(zero, d_mean, d_root)


def scatter(x: Array, weights: Array | None, *, full: bool, kind: Kind = _FIT) -> Scatter:
    """For x (..., n, p) and weights (..., n), with n at least 1.

    The root is a canonical factor (..., p, p) if `full`, or else that of each column (..., p).
    """
    size = x.shape[-1]
    operands = [x] if weights is None else [x, weights[..., None, :]]
    results = [(1, size), (1, size), (size if full else 1, size)]
    options = {"size": size if full else 1, "tangent": _rule, "kind": kind, "full": full}
    shift, offset, root = run(_kernel, operands, [], results, **options)
    return Scatter(shift[..., 0, :], offset[..., 0, :], root if full else root[..., 0, :])


def row_factor(rows: Array, *, definite: bool = False, rare: bool = False) -> Array:
    """The canonical factor of rowsᵀ rows. See `Kind`."""
    return scatter(rows, None, full=True, kind=Kind(False, definite, rare)).root
