"""EM's pass as two matrix products, for components that are neither tight nor far out."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import from_lanes, to_lanes, transposed
from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.mixtures.em_blocks import Model, Sums, add_up, share
from jaxgauss.kernels.moments.rows import packed_index
from jaxgauss.kernels.routes import Route


def _expanded_block(
    pairs: Any, route: Route, model: Model, form: Array, x: Array, weights: Array
) -> Any:
    padded = jnp.pad(transposed(route, x), ((0, 0), (0, 1), (0, 0)), constant_values=1)
    padded = lax.optimization_barrier(padded)
    # Rows are gathered from one long list, because XLA puts a gathered axis first.
    lanes, size, count = padded.shape
    left, right = (padded.reshape(-1, count)[np.arange(lanes)[:, None] * size + i] for i in pairs)
    powers = lax.optimization_barrier(left * right)
    shares, likelihood = share(model, matmul(form, powers), weights)
    # XLA would otherwise swap the operands, which is many times slower for few components.
    return lax.optimization_barrier(matmul(powers, shares.mT)).mT, likelihood


def expanded_sums(route: Route, full: bool, model: Model, rows: Any) -> Sums:
    """The whitened sums, from the products of pairs of [x, 1], which all the components share."""
    lanes, count, size = model.means.shape
    own, one = np.arange(size), np.full(size + 1, size)
    if full:
        left, right = np.tril_indices(size + 1)
        whitener = model.whitener.reshape(lanes, count, size, size)
        moved = -(whitener * model.means[:, :, None]).sum(-1, keepdims=True)
        affine = jnp.concatenate([whitener, moved], axis=-1)
        twice = np.where(left == right, 1, 2).astype(affine.dtype)[None, None]
        form = matmul(affine.mT, affine)[..., left, right] * twice
    else:
        left, right = np.r_[own, one], np.r_[own, own, size]
        affine = model.whitener * model.means
        constant = (affine**2).sum(-1, keepdims=True)
        form = jnp.concatenate([model.whitener**2, -2 * affine * model.whitener, constant], axis=-1)
    method, zero = partial(_expanded_block, (left, right)), (0 * form, 0 * model.sharpness)
    raw, likelihood = add_up(route, method, len(left) + count, zero, (model, form), rows)
    mass = raw[..., -1:]
    # A component may shrink only as far as the expansion can see. From there it goes on whitened.
    visible = 16 * rules.rounding(raw) * mass * reach(full, model)
    if not full:
        total = raw[..., size:-1]
        first = total - mass * model.means
        second = (raw[..., :size] - model.means * (total + first)) * model.whitener**2
        first = first * model.whitener
        return Sums(
            mass, first, jnp.maximum(second, first**2 / rules.nonzero(mass) + visible), likelihood
        )
    half = matmul(affine, raw[..., packed_index(size + 1)])
    first, second = half[..., -1], matmul(half, affine.mT)
    eye = jnp.eye(size, dtype=raw.dtype)[None, None]
    spread = second - first[..., None] * (first / rules.nonzero(mass))[:, :, None]
    pivots = jnp.linalg.diagonal(_factor_of(spread - visible[..., None] * eye))
    unseen = jnp.isnan(pivots).any(-1)[..., None, None]
    second = second + jnp.where(unseen, visible[..., None] * eye, 0)
    return Sums(mass, first, second.reshape(model.whitener.shape), likelihood)


def _factor_of(matrix: Array) -> Array:
    shape = matrix.shape[-2:]
    return run(_factor_kernel, [(matrix + matrix.mT) / 2], [], [shape], size=shape[0])[0]


def _factor_kernel(route: Route, matrix: Array) -> list[Array]:
    return [from_lanes(route, blocks.cholesky(route, to_lanes(route, matrix)))]


def reach(full: bool, model: Model) -> Array:
    """The factor (lanes, k, p) by which expanding the squares magnifies rounding error."""
    if not full:
        return 1 + (model.whitener * model.means) ** 2
    whitener = model.whitener.reshape(*model.means.shape, -1)
    return (whitener**2 * (1 + model.means[:, :, None] ** 2)).sum(-1)
