"""One pass of EM over the rows: responsibilities, and the moments that they weight.

Each component's moments are taken in its own whitened coordinates, y = W (x - mean). There they are
near (0, I), so that squaring costs no digits however tight or far away the component is.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss.kernels import blocks, masked, routes, rules
from jaxgauss.kernels.layout import from_lanes, to_lanes, transposed
from jaxgauss.kernels.library import matmul
from jaxgauss.kernels.primitive import run
from jaxgauss.kernels.repair import repaired
from jaxgauss.kernels.routes import Route
from jaxgauss.kernels.rows import cross_products, fold, weighted


class Model(NamedTuple):
    """A mixture of the standardised rows, (x - centre) · inverse_scale."""

    frame: Array
    """(..., 2, p): the centre and the inverse scale."""
    means: Array
    whitener: Array
    """(..., k p, p) for triangles, or (..., k, p) for inverse standard deviations."""
    bias: Array
    """(..., k, 1): ln weight + ln det W."""
    sharpness: Array
    """(..., 1, 1): multiplies the logits. A large one gives each row to its nearest component."""


class Sums(NamedTuple):
    """Σ r, Σ r y and Σ r y yᵀ (or its diagonal), and Σ ln f without its constant."""

    mass: Array
    first: Array
    second: Array
    log_likelihood: Array


def _along(a: Array, axis: int, add: bool = True) -> Array:
    a = jnp.moveaxis(a, axis, 0)
    if len(a) > 2 * routes.PANEL:
        return a.sum(0) if add else a.max(0)
    return reduce(jnp.add if add else jnp.maximum, rules.rows(a))


def _share(model: Model, distance: Array, weights: Array) -> tuple[Array, Array]:
    """Weighted responsibilities (lanes, k, m) and the rows' summed log-density."""
    logits = (model.bias - 0.5 * lax.optimization_barrier(distance)) * model.sharpness
    peak = lax.stop_gradient(_along(logits, 1, add=False))[:, None]
    terms = lax.optimization_barrier(jnp.exp(logits - peak))
    total = _along(terms, 1)[:, None]
    likelihood = weighted(jnp.log(total) + peak, weights).sum(2, keepdims=True)
    return lax.optimization_barrier(terms * lax.optimization_barrier(weights / total)), likelihood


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
    shares, likelihood = _share(model, _along(white**2, 2), weights)
    pulled = lax.optimization_barrier(white * shares[:, :, None])
    second = cross_products(pulled, white, transposed(route, white)).reshape(model.whitener.shape)
    return Sums(shares.sum(2, keepdims=True), pulled.sum(3), second, likelihood)


def _full_with_holes(route: Route, model: Model, x: Array, weights: Array) -> Sums:
    (lanes, count, size), seen = model.means.shape, ~jnp.isnan(x)[:, None]
    residual = jnp.where(seen, x[:, None] - model.means[:, :, None], 0)
    whitener = model.whitener.reshape(lanes, count, 1, size, size)
    terms = masked.expectations(whitener, residual, seen.astype(x.dtype))
    shares, likelihood = _share(model, terms[..., -1], weights)
    sums = matmul(shares[:, :, None], terms)[:, :, 0]
    second = sums[..., : size * size].reshape(model.whitener.shape)
    return Sums(shares.sum(2, keepdims=True), sums[..., size * size : -1], second, likelihood)


def _independent(route: Route, model: Model, x: Array, weights: Array, holes: bool) -> Sums:
    def directly() -> Sums:
        columns, inverse = transposed(route, x)[:, None], model.whitener[..., None]
        gap = columns - model.means[..., None]
        missing = jnp.isnan(columns) if holes else False
        white = jnp.where(missing, 0, gap) * inverse
        misfit = jnp.where(missing, 2 * jnp.log(inverse), white**2)
        shares, likelihood = _share(model, _along(misfit, 2), weights)
        moments = (
            (a * shares[:, :, None]).sum(3) for a in (white, jnp.where(missing, 1, white**2))
        )
        return Sums(shares.sum(2, keepdims=True), *moments, likelihood)

    def by_products() -> Sums:
        precision, powers = model.whitener**2, jnp.concatenate([x, x * x], axis=2)
        form = jnp.concatenate([-2 * precision * model.means, precision], axis=2)
        distance = matmul(form, powers.mT) + (precision * model.means**2).sum(2, keepdims=True)
        shares, likelihood = _share(model, distance, weights)
        mass, (first, second) = (
            shares.sum(2, keepdims=True),
            jnp.split(matmul(shares, powers), 2, 2),
        )
        moved = first - mass * model.means
        second = (second - model.means * (first + moved)) * precision
        # A component may shrink only as far as the expansion can see, and goes on directly.
        visible = 16 * rules.rounding(x) * mass * precision * model.means**2
        return Sums(mass, moved * model.whitener, jnp.maximum(second, visible), likelihood)

    if holes or x.shape[2] <= routes.SCALAR_POINT_SIZE:
        return directly()
    # Expanding the square is far faster, but cancels for a component that is tight or far out.
    near = ((model.means * model.whitener) ** 2 < routes.LOST_UNITS).all()
    return lax.cond(near, by_products, directly)


def _add_block(
    route: Route,
    full: bool,
    holes: bool,
    sums: Sums,
    model: Model,
    rows: tuple[Array, ...],
    fresh: Array,
) -> Sums:
    x, *rest = rows
    weights = jnp.where(fresh[None, None], rest[0].mT if rest else jnp.ones_like(x[..., :1]).mT, 0)
    x = (x - model.frame[:, :1]) * model.frame[:, 1:]
    x = jnp.where(weights.mT == 0, 0, x) if rest else x
    method = partial(_independent, holes=holes)
    method = (_full_with_holes if holes else _full) if full else method
    return jax.tree.map(jnp.add, sums, method(route, model, x, weights))


def _kernel(route: Route, *tiles: Array, full: bool, holes: bool, skips: bool) -> Sums:
    model, active, rows = Model(*tiles[:5]), tiles[5], tiles[6:]
    rows = (rows[0], *(weights.mT for weights in rows[1:]))

    def nothing(model: Model) -> Sums:
        return Sums(
            *map(jnp.zeros_like, (model.bias, model.means, model.whitener, model.sharpness))
        )

    def add_up(model: Model, rows: tuple[Array, ...]) -> Sums:
        lanes, count, size = model.means.shape
        width = lanes * count * (size * size if holes and full else size)
        span = min(
            max(routes.span(width) * routes.EM_SPANS, routes.EM_ROWS), routes.BLOCK_ROWS * 16
        )
        return fold(partial(_add_block, route, full, holes), span, 1, nothing(model), model, rows)

    if not skips:
        return add_up(model, rows)
    return repaired(nothing(model), active[:, 0, 0] != 0, add_up, (model, rows), axis=0)


def sums(
    model: Model, x: Array, weights: Array | None, active: Array | None, *, full: bool, holes: bool
) -> Sums:
    """For rows x (..., n, p). Problems that are not `active` are skipped, and give zeros."""
    flag = model.sharpness if active is None else active.astype(x.dtype)[..., None, None]
    matrices = [*model, flag, x, *(() if weights is None else [weights[..., None, :]])]
    results = [a.shape[-2:] for a in (model.bias, model.means, model.whitener, model.sharpness)]
    options = {"full": full, "holes": holes, "skips": active is not None}
    return Sums(*run(_kernel, matrices, [], results, size=1, **options))


def _update_kernel(route: Route, *tiles: Array) -> list[Array]:
    lower, whitener, spread, floor = (to_lanes(route, a) for a in tiles)
    extra = blocks.product(route, whitener * floor, blocks.transpose(whitener * floor))
    change = blocks.cholesky(route, spread + extra)
    return [from_lanes(route, a) for a in (blocks.product(route, lower, change), change)]


def updated_factor(lower: Array, whitener: Array, spread: Array, floor: Array) -> list[Array]:
    """The factor L C of L spread Lᵀ + floor² I, and C."""
    shape, matrices = lower.shape[-2:], [lower, whitener, spread, floor[..., None, None]]
    return list(run(_update_kernel, matrices, [], [shape, shape], size=shape[0]))
