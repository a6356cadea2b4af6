"""The product of tiles, in every form and by every method, against `einsum`."""

import itertools

import jax
import numpy as np
import pytest

from jaxgauss.kernels import routes
from jaxgauss.kernels.algebra.products import Form, Marked, product

FORMS = [Form(*flags) for flags in itertools.product([False, True], repeat=2)]
pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("size", [1, 11, 27])
@pytest.mark.parametrize("name", ["lanes", "library"])
def test_every_form_and_its_transpose(rng, x64, name, size):
    route, lower = routes.named(name, "cpu"), np.tri(size)[..., None]
    pairs = list(itertools.product(FORMS, repeat=2))

    def draw(form, inner_axis):
        shape = [size if form.triangular else 3, size][:: -1 if inner_axis == form.flipped else 1]
        return rng.standard_normal((*shape, 5)) * (lower if form.triangular else 1)

    def ours(operands):
        return [product(route, *map(Marked, *own)) for own in zip(operands, pairs, strict=True)]

    def dense(operands):
        return [
            jax.numpy.einsum(
                f"{'ki' if a.flipped else 'ik'}l,{'jk' if b.flipped else 'kj'}l->ijl", *own
            )
            for own, (a, b) in zip(operands, pairs, strict=True)
        ]

    def with_pullback(function, operands):
        values, pull = jax.vjp(function, operands)
        return jax.tree.leaves((values, pull(values)))

    operands = [(draw(a, 1), draw(b, 0)) for a, b in pairs]
    both = (jax.jit(with_pullback, static_argnums=0)(f, operands) for f in (ours, dense))
    for found, wanted in zip(*both, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)
