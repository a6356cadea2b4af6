"""One pass of EM over the rows: responsibilities, and the moments that they weight.

Each component's moments are taken in its own whitened coordinates, y = W (x - mean). There they are
near (0, I), so that squaring costs no digits however tight or far away the component is.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.engine import thresholds
from jaxgauss.engine.call import configured
from jaxgauss.engine.fusion import short_sum
from jaxgauss.engine.operations import anywhere, repair
from jaxgauss.engine.primitive import run
from jaxgauss.engine.rows import Block, Dataset
from jaxgauss.kernels.mixtures.em_blocks import Model, Sums, share, standardised
from jaxgauss.kernels.mixtures.em_expanded import expanded_sums, reach
from jaxgauss.kernels.updates import masked
from jaxgauss.linalg import matmul, outer, product, rules


def _full(block: Block, model: Model) -> Sums:
    (count, size), (columns, weights) = model.means.shape, standardised(block, model)
    whitener = model.whitener.reshape(count, size, size)
    if 2 * size <= thresholds.LIBRARY_ORDER:
        gaps = columns[None] - model.means[..., None]
        white = short_sum(whitener[..., None] * gaps[:, None], 2)
    else:
        white = product(model.whitener, columns).reshape(count, size, -1)
        white = white - (whitener * model.means[:, None]).sum(-1, keepdims=True)
    white = lax.optimization_barrier(white)
    shares, likelihood = share(model, short_sum(white**2, 1), weights)
    pulled = lax.optimization_barrier(white * shares[:, None])
    second = product(pulled, white.mT)
    return Sums(shares.sum(1, keepdims=True), pulled.sum(2), second.reshape(-1, size), likelihood)


def _full_with_holes(block: Block, model: Model) -> Sums:
    (count, size), (columns, weights) = model.means.shape, standardised(block, model)
    seen = ~jnp.isnan(columns.T)[None]
    residual = jnp.where(seen, columns.T[None] - model.means[:, None], 0)
    whitener = model.whitener.reshape(count, 1, size, size)
    terms = masked.expectations(whitener, residual, seen.astype(columns.dtype))
    shares, likelihood = share(model, terms[..., -1], weights)
    sums = matmul(shares[:, None], terms)[:, 0]
    second = sums[:, : size * size].reshape(model.whitener.shape)
    return Sums(shares.sum(1, keepdims=True), sums[:, size * size : -1], second, likelihood)


def _independent(block: Block, model: Model, *, holes: bool) -> Sums:
    (columns, weights), inverse = standardised(block, model), model.whitener[..., None]
    missing = jnp.isnan(columns[None]) if holes else False
    white = jnp.where(missing, 0, columns[None] - model.means[..., None]) * inverse
    misfit = jnp.where(missing, 2 * jnp.log(inverse), white**2) if holes else white**2
    shares, likelihood = share(model, short_sum(misfit, 1), weights)
    first, second = ((a * shares[:, None]).sum(2) for a in (white, jnp.where(missing, 1, white**2)))
    return Sums(shares.sum(1, keepdims=True), first, second, likelihood)


class _Form(NamedTuple):
    """Of a mixture of `count` components in `size` dimensions, and of its data."""

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    size: int
    full: bool
    holes: bool
    long: bool
    """Whether a dataset has more rows than one running sum takes."""

    @property
    def expands(self) -> bool:
        """Whether to try the products of a row's entries, which the components share."""
        shared = not self.full or self.size <= min(3 * thresholds.LIBRARY_ORDER, 5 * self.count)
        least = thresholds.EXPANDED_NUMBERS * (1 if self.long else 4)
        return shared and not self.holes and self.count * self.size >= least

    @property
    def generated(self) -> bool:
        return not (self.full and self.holes)


def _whitened(form: _Form, model: Model, dataset: Dataset) -> Sums:
    count, size, full, holes, _ = form
    method = (
        (_full_with_holes if holes else _full) if full else configured(_independent, holes=holes)
    )
    width = count * (size * size if holes and full else size)
    return dataset.reduce(method, model, width=width, generated=form.generated)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sums(form: _Form, model: Model, dataset: Dataset, active: Array) -> Sums:
    """An active problem takes the faster form if it loses few digits. Any other gives zeros."""
    total = Sums(*map(jnp.zeros_like, (model.bias, model.means, model.whitener, model.sharpness)))
    slow = active != 0
    if form.expands:
        fast = slow & (reach(form.full, model) < rules.LOST_UNITS).all()
        total, slow = (
            repair(fast, partial(expanded_sums, form.full, model, dataset), total),
            slow & ~fast,
        )

    def selected() -> Sums:
        return jax.tree.map(partial(jnp.where, slow), _whitened(form, model, dataset), total)

    return lax.cond(~anywhere(slow), lambda: total, selected)


@_sums.defjvp
def _sums_jvp(form: _Form, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_whitened, form), primals[:2], tangents[:2])


def _kernel(*operands: Array, form: _Form) -> Sums:
    *rows, frame, means, whitener, bias, sharpness, active = operands
    return _sums(form, Model(frame, means, whitener, bias, sharpness), Dataset(*rows), active[0, 0])


def sums(
    model: Model, x: Array, weights: Array | None, active: Array | None, *, full: bool, holes: bool
) -> Sums:
    """For rows x (..., n, p). Problems that are not `active` are skipped, and give zeros."""
    flag = (
        jnp.ones_like(model.sharpness)
        if active is None
        else active.astype(x.dtype)[..., None, None]
    )
    rows = [x] if weights is None else [x, weights[..., None]]
    results = [a.shape[-2:] for a in (model.bias, model.means, model.whitener, model.sharpness)]
    form, matrices = (
        _Form(
            model.means.shape[-2], x.shape[-1], full, holes, x.shape[-2] > thresholds.SEGMENT_ROWS
        ),
        [*rows, *model, flag],
    )
    return Sums(
        *run(
            _kernel,
            matrices,
            [],
            results,
            datasets=len(rows),
            generated=form.generated and not form.expands,
            form=form,
        )
    )


def _update_kernel(lower: Array, whitener: Array, scatter: Array, floor: Array) -> list[Array]:
    change = linalg.cholesky(scatter + outer(whitener * floor))
    return [product(lower, change), change]


def updated_factor(lower: Array, whitener: Array, scatter: Array, floor: Array) -> list[Array]:
    """The factor L C of L scatter Lᵀ + floor² I, and C."""
    shape, matrices = lower.shape[-2:], [lower, whitener, scatter, floor[..., None, None]]
    return list(run(_update_kernel, matrices, [], [shape, shape]))
