"""Products of matrices (rows, columns, lanes), on every route."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import unstable
from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra import rules
from jaxgauss.kernels.algebra.layout import fenced, from_lanes, row_major, to_lanes
from jaxgauss.kernels.routes import Arithmetic, Route


def matmul(a: Array, b: Array) -> Array:
    """a @ b in the operands' own precision. The default on recent GPUs keeps 10 bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


class Form(NamedTuple):
    flipped: bool = False
    triangular: bool = False
    """Lower, as it is stored."""


class Marked(NamedTuple):
    """An operand of `product`, with what may save a copy or some arithmetic."""

    array: Array
    form: Form


def _marked(a: Array | Marked) -> Marked:
    return a if isinstance(a, Marked) else Marked(a, Form())


def flipped(a: Array | Marked) -> Marked:
    """The transpose, read where it lies."""
    array, form = _marked(a)
    return Marked(array, form._replace(flipped=not form.flipped))


def triangle(lower: Array) -> Marked:
    return Marked(lower, Form(triangular=True))


def product(route: Route, a: Array | Marked, b: Array | Marked) -> Array:
    arrays, forms = zip(_marked(a), _marked(b), strict=True)
    return _product.bind(*arrays, route=route, forms=forms)


def outer(route: Route, a: Array | Marked) -> Array:
    """a aᵀ."""
    return product(route, a, flipped(a))


def terms(a: Array, b: Array) -> list[Array]:
    """The outer products that add up to a b."""
    return [
        lax.slice_in_dim(a, k, k + 1, axis=1) * lax.slice_in_dim(b, k, k + 1) for k in range(len(b))
    ]


def _in_lanes(forms: tuple[Form, Form], a: Array, b: Array) -> Array:
    """Panel by panel, since a longer sum would run out of registers.

    A triangle's panel reaches only some rows or columns. The order makes that part grow.
    """
    rising = forms[0].flipped, not forms[1].flipped
    forward = rising[0] if forms[0].triangular else rising[1]
    cuts = [form.triangular and own == forward for form, own in zip(forms, rising, strict=True)]
    total = None
    for start in range(0, len(b), routes.PANEL)[:: 1 if forward else -1]:
        panel = slice(start, start + routes.PANEL)
        reached = slice(panel.stop) if forward else slice(start, None)
        rows, columns = (reached if cut else slice(None) for cut in cuts)
        parts = terms(a[rows, panel], b[panel, columns])
        if total is not None:
            growth = (new - old for new, old in zip(parts[0].shape, total.shape, strict=True))
            parts.insert(0, jnp.pad(total, [(0, n) if forward else (n, 0) for n in growth]))
        total = fenced(rules.total(parts))
    assert total is not None
    return total


def _rolled(a: Array, b: Array, forms: tuple[Form, Form]) -> Array:
    """For operands as they are stored. A loop over the panels of a long sum compiles faster."""
    axes = int(not forms[0].flipped), int(forms[1].flipped)

    def panel(start: Array | int, width: int) -> list[Array]:
        cut = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        parts = (cut(x, start, width, axis) for x, axis in zip((a, b), axes, strict=True))
        return terms(*map(_oriented, parts, forms))

    def step(index: Array, total: Array) -> Array:
        return rules.total([total, *panel(first + 1 + index * routes.PANEL, routes.PANEL)])

    count, first = divmod(b.shape[axes[1]] - 1, routes.PANEL)
    return lax.fori_loop(0, count, step, rules.total(panel(0, first + 1)))


def _oriented(a: Array, form: Form) -> Array:
    return a.swapaxes(0, 1) if form.flipped else a


def _batch_first(route: Route, a: Array, b: Array, forms: tuple[Form, Form]) -> Array:
    (rows, inner), columns = a.shape[1:], b.shape[2]
    kind = "vector" if columns == 1 else "flipped" if forms[1].flipped else "matrix"
    cheap = rows * inner * columns <= routes.UNROLLED_STEPS or inner < routes.FUSED_PRODUCT
    if cheap and 0 < inner <= routes.UNROLLED_PRODUCT[kind]:
        # Written out, the product is one loop on all cores, vectorised along the rows of b.
        whole = rules.total(a[:, :, k : k + 1] * b[:, k : k + 1] for k in range(inner))
        return row_major(whole) if route.tiled else whole
    if kind == "flipped" and not forms[0].flipped and rows * columns < inner:
        return cross_products(a, b.mT, b)
    return matmul(a, b)


def cross_products(left: Array, right: Array, rows: Array) -> Array:
    """left rightᵀ with the batch first, where `rows` is rightᵀ."""
    if left.shape[-2] > routes.SUMMED_GRAM_SIZE:
        return matmul(left, rows)
    return (left[..., None, :] * right[..., None, :, :]).sum(-1)


def _multiply(*arrays: Array, route: Route, forms: tuple[Form, Form]) -> Array:
    (rows, inner, _), (_, columns, _) = (a.shape for a in map(_oriented, arrays, forms))
    small = route.tiled and route.arithmetic is Arithmetic.LANES
    small &= rows * columns <= routes.SMALL_PRODUCT
    longest = routes.LONG_SUM if small else routes.UNROLLED_SUM
    if route.arithmetic is Arithmetic.LIBRARY or not 0 < inner <= longest:
        route = route.batch_first()
        stored = (from_lanes(route, a) for a in arrays)
        stored = map(fenced, stored) if route.tiled else stored
        a, b = (a.mT if form.flipped else a for a, form in zip(stored, forms, strict=True))
        return to_lanes(route, _batch_first(route, a, b, forms))
    if route.arithmetic is Arithmetic.SCALAR:
        return rules.total(terms(*map(_oriented, arrays, forms)))
    # Each operand is read many times, so XLA must not recompute it on the way in.
    a, b = map(fenced, arrays)
    if small and inner >= routes.ROLLED_SUM:
        return _rolled(a, b, forms)
    return _in_lanes(forms, *map(_oriented, (a, b), forms))


def _type(a: Any, b: Any, *, route: Route, forms: tuple[Form, Form]) -> Any:
    rows, columns = a.shape[int(forms[0].flipped)], b.shape[int(not forms[1].flipped)]
    return a.update(shape=(rows, columns, b.shape[2]))


def _moved(side: int, tangent: Array, *arrays: Array, route: Route, forms: Any) -> Array:
    # The tangent of a singular factor is not triangular.
    operands = list(map(Marked, arrays, forms))
    operands[side] = Marked(tangent, Form(forms[side].flipped))
    return product(route, *operands)


def _transpose(cotangent: Any, *arrays: Any, route: Route, forms: Any) -> list[Array | None]:
    cotangent, (a, b) = unstable.instantiate_zeros(cotangent), map(Marked, arrays, forms)
    if unstable.is_undefined_primal(a.array):
        pair = (b, flipped(cotangent)) if a.form.flipped else (cotangent, flipped(b))
        return [product(route, *pair), None]
    pair = (flipped(cotangent), a) if b.form.flipped else (flipped(a), cotangent)
    return [None, product(route, *pair)]


# A primitive, because the transpose of the written-out sum would be a pile of padded reductions.
_product = unstable.primitive(
    "product",
    types=_type,
    lower=unstable.lower_fun(_multiply, multiple_results=False),
    evaluate=_multiply,
    transpose=_transpose,
)
unstable.defjvp(_product, partial(_moved, 0), partial(_moved, 1))
