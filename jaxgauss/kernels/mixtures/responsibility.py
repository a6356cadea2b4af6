"""One pass of EM over the rows: responsibilities, and the moments that they weight.

Each component's moments are taken in its own whitened coordinates, y = W (x - mean). There they are
near (0, I), so that squaring costs no digits however tight or far away the component is.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import blocks, rules
from jaxgauss.kernels.algebra.layout import from_lanes, to_lanes, transposed
from jaxgauss.kernels.algebra.products import cross_products, matmul, outer, product
from jaxgauss.kernels.algebra.repair import repaired
from jaxgauss.kernels.algebra.rules import along
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.mixtures.em_blocks import Model, Sums, add_up, share
from jaxgauss.kernels.mixtures.em_expanded import expanded_sums, reach
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.updates import masked


def _full(route: Route, model: Model, x: Array, weights: Array) -> Sums:
    (lanes, count, size), columns = model.means.shape, transposed(route, x)
    whitener = model.whitener.reshape(lanes, count, size, size)
    if size <= routes.SCALAR_POINT_SIZE:
        gaps = (columns[:, None, None, j] - model.means[..., j, None, None] for j in range(size))
        white = rules.total(whitener[..., j, None] * gap for j, gap in enumerate(gaps))
    else:
        white = matmul(model.whitener, columns).reshape(lanes, count, size, -1)
        white = white - (whitener * model.means[:, :, None]).sum(-1, keepdims=True)
    white = lax.optimization_barrier(white)
    shares, likelihood = share(model, along(white**2, 2), weights)
    pulled = lax.optimization_barrier(white * shares[:, :, None])
    second = cross_products(pulled, white, transposed(route, white)).reshape(model.whitener.shape)
    return Sums(shares.sum(2, keepdims=True), pulled.sum(3), second, likelihood)


def _full_with_holes(route: Route, model: Model, x: Array, weights: Array) -> Sums:
    (lanes, count, size), seen = model.means.shape, ~jnp.isnan(x)[:, None]
    residual = jnp.where(seen, x[:, None] - model.means[:, :, None], 0)
    whitener = model.whitener.reshape(lanes, count, 1, size, size)
    terms = masked.expectations(whitener, residual, seen.astype(x.dtype))
    shares, likelihood = share(model, terms[..., -1], weights)
    sums = matmul(shares[:, :, None], terms)[:, :, 0]
    second = sums[..., : size * size].reshape(model.whitener.shape)
    return Sums(shares.sum(2, keepdims=True), sums[..., size * size : -1], second, likelihood)


def _independent(route: Route, model: Model, x: Array, weights: Array, holes: bool) -> Sums:
    columns, inverse = transposed(route, x)[:, None], model.whitener[..., None]
    missing = jnp.isnan(columns) if holes else False
    white = jnp.where(missing, 0, columns - model.means[..., None]) * inverse
    misfit = jnp.where(missing, 2 * jnp.log(inverse), white**2)
    shares, likelihood = share(model, along(misfit, 2), weights)
    first, second = (
        (a * shares[:, :, None]).sum(3) for a in (white, jnp.where(missing, 1, white**2))
    )
    return Sums(shares.sum(2, keepdims=True), first, second, likelihood)


def _nothing(model: Model) -> Sums:
    return Sums(
        *(jnp.zeros_like(a) for a in (model.bias, model.means, model.whitener, model.sharpness))
    )


def _whitened(route: Route, full: bool, holes: bool, model: Model, rows: Any) -> Sums:
    _, count, size = model.means.shape
    method = partial(_independent, holes=holes)
    method = (_full_with_holes if holes else _full) if full else method
    width = count * (size * size if holes and full else size)
    return add_up(route, method, width, _nothing(model), (model,), rows)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _sums(route: Route, full: bool, holes: bool, model: Model, rows: Any, active: Array) -> Sums:
    """Each active problem takes the faster form if it loses few digits. The others are skipped."""
    total, slow = _nothing(model), active != 0
    _, count, size = model.means.shape
    if routes.expands(count, size, full) and not holes:
        fast = slow & (reach(full, model) < routes.LOST_UNITS).all((1, 2))
        total = repaired(total, fast, partial(expanded_sums, route, full), (model, rows), axis=0)
        slow = slow & ~fast
    return repaired(total, slow, partial(_whitened, route, full, holes), (model, rows), axis=0)


@_sums.defjvp
def _sums_jvp(route: Route, full: bool, holes: bool, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_whitened, route, full, holes), primals[:2], tangents[:2])


def _kernel(route: Route, *tiles: Array, full: bool, holes: bool) -> Sums:
    rows = (tiles[6], *(weights.mT for weights in tiles[7:]))
    return _sums(route, full, holes, Model(*tiles[:5]), rows, tiles[5][:, 0, 0])


def sums(
    model: Model, x: Array, weights: Array | None, active: Array | None, *, full: bool, holes: bool
) -> Sums:
    """For rows x (..., n, p). Problems that are not `active` are skipped, and give zeros."""
    flag = (
        jnp.ones_like(model.sharpness)
        if active is None
        else active.astype(x.dtype)[..., None, None]
    )
    matrices = [*model, flag, x, *(() if weights is None else [weights[..., None, :]])]
    results = [a.shape[-2:] for a in (model.bias, model.means, model.whitener, model.sharpness)]
    return Sums(*run(_kernel, matrices, [], results, size=1, full=full, holes=holes))


def _update_kernel(route: Route, *tiles: Array) -> list[Array]:
    lower, whitener, spread, floor = (to_lanes(route, a) for a in tiles)
    extra = outer(route, whitener * floor)
    change = blocks.cholesky(route, spread + extra)
    return [from_lanes(route, a) for a in (product(route, lower, change), change)]


def updated_factor(lower: Array, whitener: Array, spread: Array, floor: Array) -> list[Array]:
    """The factor L C of L spread Lᵀ + floor² I, and C."""
    shape, matrices = lower.shape[-2:], [lower, whitener, spread, floor[..., None, None]]
    return list(run(_update_kernel, matrices, [], [shape, shape], size=shape[0]))
