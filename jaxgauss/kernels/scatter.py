"""The mean of a dataset and a square root of its scatter, Σ (x - mean)(x - mean)ᵀ.

Three methods, each for the datasets on which the one before lost digits: the Gram matrix; the Gram
matrix of the data whitened by a first estimate; and orthogonal transformations.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, lanes, routes, rules
from jaxgauss.kernels.layout import from_lanes, to_lanes, transposed
from jaxgauss.kernels.library import matmul
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.rows import Rows, block_sum, by_blocks, rough_mean, rows_gram


def _orthogonal(route: Route, definite: bool, estimated: bool, rows: Rows) -> Array:
    _, count, size = rows.x.shape
    if count > max(size, routes.SHORT_DATASET):
        triangles = by_blocks(route, rows, lambda block, _: jnp.linalg.qr(block, mode="r"))
        short = triangles.reshape(len(triangles), -1, size)
        short = jnp.linalg.qr(short, mode="r") if triangles.shape[1] > 1 else short
    else:
        short = rows.centred()
        if estimated and count > 1:
            # One reflection leaves n - 1 rows with the same scatter, so the rank comes out exact.
            short = short[:, 1:] - short[:, :1] / (count**0.5 + 1)
    columns = blocks.transpose(to_lanes(route, short))
    floor = (0 if definite else 4) * blocks.dependence_floor(columns)
    return from_lanes(route, blocks.square_root(route, columns, floor))


def _rewhitened(route: Route, definite: bool, estimated: bool, rows: Rows, gram: Array) -> Array:
    gram = to_lanes(route, gram)
    # Enough on the diagonal to factorise for certain. The second pass takes it out again.
    ridge = 4 * rules.rounding(gram) * len(gram) ** 0.5
    first = blocks.cholesky(route, gram * (1 + ridge * blocks.identity(gram)))
    whitener = from_lanes(route, blocks.inverse(route, first))[:, None]

    def whitened_gram(block: Array, _: Array) -> Array:
        block = matmul(block, whitener.mT)
        return rows_gram(block, transposed(route, block))

    white = to_lanes(route, block_sum(by_blocks(route, rows, whitened_gram)))
    second = blocks.cholesky(route, white)
    lower = blocks.product(route, first, second)
    sound = blocks.kept_digits(route, second, lanes.diagonal(white))
    # A pivot near the rounding error may stand for a zero, which only the last method can tell.
    sound &= rules.every_row(blocks.pivots(route, lower) > 16 * blocks.dependence_floor(lower))
    last = partial(_orthogonal, route, definite, estimated)
    return repaired(from_lanes(route, lower), ~sound, last, (rows,), axis=0)


def _start(route: Route, x: Array, mean: Array | None) -> tuple[Array, Rows]:
    """A shift near the mean, and the rows less that shift."""
    shift = rough_mean(x) if mean is None else mean
    zero = jnp.zeros_like(shift)
    if route.tiled and x.size * x.dtype.itemsize <= routes.TILE_BYTES:
        # The tile is copied out of the batch in any case, so the shift comes free.
        return shift, Rows(lax.optimization_barrier(x - shift), zero, zero)
    return shift, Rows(x, shift, zero)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _full(route: Route, definite: bool, x: Array, mean: Array | None) -> tuple[Array, Array]:
    (_, count, size), estimated = x.shape, mean is None
    shift, rows = _start(route, x, mean)
    if count <= size:
        total = rows.centred().sum(1, keepdims=True)
        rows = rows._replace(offset=total / count) if estimated else rows
        finite = jnp.isfinite(total).all(2, keepdims=True)
        root = _orthogonal(route, definite, estimated, rows)
        return shift + rows.offset, jnp.where(finite, root, jnp.nan)
    total, raw = map(block_sum, by_blocks(route, rows, lambda b, t: (t.sum(-1), rows_gram(b, t))))
    rows = rows._replace(offset=total[:, None] / count) if estimated else rows
    total, raw_lanes = to_lanes(route, total[:, None]), to_lanes(route, raw)
    gram = raw_lanes - blocks.transpose(total) * (total / count) if estimated else raw_lanes
    lower = blocks.cholesky(route, gram)
    finite = rules.every_row(jnp.isfinite(total[0]))
    failed = finite & ~blocks.kept_digits(route, lower, lanes.diagonal(raw_lanes))
    root = from_lanes(route, jnp.where(finite[None, None], lower, jnp.nan))
    again = partial(_rewhitened, route.compact(size), definite, estimated)
    root = repaired(root, failed, again, (rows, jnp.moveaxis(gram, -1, 0)), axis=0)
    return shift + rows.offset, root


def _centred_pair(primals: Any, tangents: Any, centre: Array) -> tuple[Array, Array, Array]:
    """The centred data, their tangent, and the mean's tangent."""
    (x, mean), (d_x, d_mean) = primals, tangents
    centred = x - centre
    if mean is None:
        centred, d_mean = centred - centred.mean(1, keepdims=True), d_x.mean(1, keepdims=True)
    return centred, d_x if mean is None else d_x - d_mean, d_mean


@_full.defjvp
def _full_jvp(route: Route, definite: bool, primals: Any, tangents: Any) -> Any:
    # With centred rows D, the scatter's tangent is the symmetric part of 2 dDᵀ D.
    centre, root = _full(route, definite, *primals)
    centred, d_centred, d_centre = _centred_pair(primals, tangents, centre)
    d_scatter = to_lanes(route, 2 * matmul(d_centred.mT, centred))
    d_root = blocks.covariance_tangent(route, to_lanes(route, root), d_scatter)
    return (centre, root), (d_centre, from_lanes(route, d_root))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _diagonal(route: Route, x: Array, mean: Array | None) -> tuple[Array, Array]:
    shift, rows = _start(route, x, mean)
    total, peak = by_blocks(route, rows, lambda _, t: (t.sum(-1), abs(t).max(-1)))
    total, peak = block_sum(total)[:, None], peak.max(1, keepdims=True)
    rows = rows._replace(offset=total / x.shape[1]) if mean is None else rows
    # Scaling first keeps the squares inside the floating-point range.
    scale = jnp.where(peak == 0, 0, 1 / peak)[..., None]
    squares = block_sum(by_blocks(route, rows, lambda _, t: ((t * scale) ** 2).sum(-1)))
    return shift + rows.offset, peak * jnp.sqrt(squares[:, None])


@_diagonal.defjvp
def _diagonal_jvp(route: Route, primals: Any, tangents: Any) -> Any:
    centre, root = _diagonal(route, *primals)
    centred, d_centred, d_centre = _centred_pair(primals, tangents, centre)
    unit = centred / jnp.where(root == 0, 1, root)
    return (centre, root), (d_centre, (unit * d_centred).sum(1, keepdims=True))


def _kernel(
    route: Route, x: Array, mean: Array | None = None, *, full: bool, definite: bool
) -> tuple[Array, Array]:
    return _full(route, definite, x, mean) if full else _diagonal(route, x, mean)


def scatter(
    x: Array, mean: Array | None, *, full: bool, definite: bool = False
) -> tuple[Array, Array]:
    """The mean (..., p) of x (..., n, p), unless it is given, and a root of the scatter about it.

    The root is a canonical factor (..., p, p) if `full`, or else that of each column (..., p).
    `definite` promises full rank, so that no pivot is taken for zero.
    """
    size = x.shape[-1]
    operands = [x] if mean is None else [x, mean[..., None, :]]
    results = [(1, size), (size if full else 1, size)]
    order = size if full else 1
    centre, root = run(_kernel, operands, [], results, size=order, full=full, definite=definite)
    return centre[..., 0, :], root if full else root[..., 0, :]


def row_factor(rows: Array, *, definite: bool = False) -> Array:
    """The canonical factor of rowsᵀ rows."""
    return scatter(rows, jnp.zeros(rows.shape[-1], rows.dtype), full=True, definite=definite)[1]
