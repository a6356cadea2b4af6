"""Sizes at which 32-bit counters, ours or a vendor's, would overflow."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from lowering import for_cuda

import jaxgauss as jg
from jaxgauss.engine import libraries, spans


def typed(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    "fit",
    [
        jg.fit,
        jg.Moments.from_data,
        lambda x: jg.fit_groups(x, jnp.zeros_like(x[:, 0], int), 2),
        lambda x: jg.fit_mixture(jax.random.key(0), x, 2),
        lambda x: jg.fit(x.reshape(2**11, -1, 2), missing="em"),
    ],
)
def test_too_many_rows_are_refused(fit):
    with pytest.raises(ValueError, match="2,147,483,648 rows, above the limit of 2,000,000,000"):
        jax.eval_shape(fit, typed(2**31, 2))


def test_the_most_rows_and_any_number_of_points_lower():
    assert "2000000000x2" in jax.jit(jg.fit).lower(typed(spans.MOST_ROWS, 2)).as_text()
    wide = jg.Gaussian.low_rank(np.zeros(2), 1, np.ones((2, 1)))
    assert "8589934592x2" in for_cuda(wide.score_samples, typed(2**33, 2))


def test_the_vendors_eigensolver_gets_few_matrices_at_a_time():
    def axes(lower):
        return jg.Gaussian.from_cholesky(0, lower).principal_axes()

    text = for_cuda(axes, typed(3_000_000, 25, 25))
    batches = re.findall(r"cusolver_(?:syev|gesvd).* : \(tensor<(\d+)x25x25", text)
    assert batches and max(map(int, batches)) <= libraries._MATRICES


def test_the_vendors_solve_gets_few_columns_at_a_time():
    def divergences(lower, many):
        return jg.kl_divergence(*(jg.Gaussian.from_cholesky(0, a) for a in (many, lower)))

    with jg.backend("xla"):
        text = for_cuda(divergences, typed(30, 30), typed(100_000, 30, 30))
    shapes = re.findall(r"triangular_solve.*-> tensor<(?:\d+x)*(\d+)x(\d+)xf32", text)
    assert max(int(n) for shape in shapes for n in shape) == libraries._COLUMNS


@pytest.mark.exhaustive
def test_calls_that_were_cut_up_give_the_same_answers(monkeypatch, rng):
    cut = libraries.within_limits
    monkeypatch.setattr(libraries, "within_limits", lambda ctx, _: cut(ctx, "cuda"))
    monkeypatch.setattr(libraries, "_MATRICES", 3)
    monkeypatch.setattr(libraries, "_COLUMNS", 7)
    jax.clear_caches()
    cov = oracle.covariances(rng, (8,), 25)
    with jg.backend("xla"):
        g = jg.Gaussian.from_cov(0, cov)
        oracle.assert_close(g.principal_axes().variances, np.linalg.eigvalsh(cov)[:, ::-1], 200)
        oracle.assert_close(g.precision, np.linalg.inv(cov), 200)
    jax.clear_caches()
