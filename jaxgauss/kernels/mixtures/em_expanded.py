"""EM's pass as two matrix products, for components that are neither tight nor far out."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgauss.engine import thresholds
from jaxgauss.engine.call import configured
from jaxgauss.engine.operations import take
from jaxgauss.engine.rows import Block, Dataset
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.mixtures.em_blocks import Model, Sums, share, standardised
from jaxgauss.kernels.moments.rows import packed_index
from jaxgauss.linalg import diagonal, matmul, product, rules


def _pairs(size: int, full: bool) -> tuple[np.ndarray, ...]:
    """The entries of [x, 1] whose products make up a quadratic form."""
    own = np.arange(size)
    return (
        np.tril_indices(size + 1)
        if full
        else (np.r_[own, np.full(size + 1, size)], np.r_[own, own, size])
    )


def _block(block: Block, model: Model, form: Array, *, full: bool) -> tuple[Array, Array]:
    columns, weights = standardised(block, model)
    padded = lax.optimization_barrier(jnp.pad(columns, ((0, 1), (0, 0)), constant_values=1))
    left, right = (take(padded, own) for own in _pairs(len(columns), full))
    powers = lax.optimization_barrier(left * right)
    shares, likelihood = share(model, product(form, powers), weights)
    # XLA would otherwise swap the operands, which is many times slower for few components.
    return lax.optimization_barrier(product(powers, shares.T)).T, likelihood


def expanded_sums(full: bool, model: Model, dataset: Dataset) -> Sums:
    """The whitened sums, from the products of pairs of [x, 1], which all the components share."""
    count, size = model.means.shape
    left, right = _pairs(size, full)
    if full:
        whitener = model.whitener.reshape(count, size, size)
        moved = -(whitener * model.means[:, None]).sum(-1, keepdims=True)
        affine = jnp.concatenate([whitener, moved], axis=-1)
        twice = np.where(left == right, 1, 2).astype(affine.dtype)[None]
        form = matmul(affine.mT, affine)[:, left, right] * twice
    else:
        affine = model.whitener * model.means
        constant = (affine**2).sum(-1, keepdims=True)
        form = jnp.concatenate([model.whitener**2, -2 * affine * model.whitener, constant], axis=-1)
    method, width = configured(_block, full=full), len(left) + count
    raw, likelihood = dataset.reduce(
        method, model, form, rows=2 * thresholds.BLOCK_ROWS, width=width
    )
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
    eye = jnp.eye(size, dtype=raw.dtype)[None]
    scatter = second - first[..., None] * (first / rules.nonzero(mass))[:, None]
    rest = scatter - visible[..., None] * eye
    pivots = diagonal(factor.cholesky((rest + rest.mT) / 2))
    unseen = jnp.isnan(pivots).any(-1)[..., None, None]
    second = second + jnp.where(unseen, visible[..., None] * eye, 0)
    return Sums(mass, first, second.reshape(model.whitener.shape), likelihood)


def reach(full: bool, model: Model) -> Array:
    """The factor (k, p) by which expanding the squares magnifies rounding error."""
    if not full:
        return 1 + (model.whitener * model.means) ** 2
    whitener = model.whitener.reshape(*model.means.shape, -1)
    return (whitener**2 * (1 + model.means[:, None] ** 2)).sum(-1)
