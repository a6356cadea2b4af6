"""Identities that hold for any data, in any units."""

import numpy as np
import oracle
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgauss as jg

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)
generators = st.integers(0, 2**32).map(np.random.default_rng)
units = st.lists(st.integers(-30, 30), min_size=4, max_size=4).map(lambda e: np.float32(np.exp2(e)))


def dataset(rng):
    return np.float32(rng.standard_normal((40, 4)) @ (np.eye(4) + rng.uniform(0, 1, (4, 4))))


@quick
@given(generators, units)
def test_rescaling_columns_rescales_the_answer_and_nothing_else(rng, scale):
    x = dataset(rng)
    plain, scaled = jg.fit(x).model, jg.fit(x * scale).model
    oracle.assert_close(np.asarray(scaled.cholesky) / scale[:, None], plain.cholesky, units=20)
    rest, scaled_rest = plain.condition([1], [1]), scaled.condition([1], scale[1:2])
    oracle.assert_close(np.asarray(scaled_rest.mean) / scale[[0, 2, 3]], rest.mean)


@quick
@given(generators)
def test_row_order_changes_nothing(rng):
    x = dataset(rng)
    oracle.assert_close(jg.fit(rng.permutation(x)).model.cov, jg.fit(x).model.cov, units=20)


@quick
@given(generators)
def test_a_density_is_its_marginal_times_its_conditional(rng):
    g, y = jg.fit(dataset(rng)).model, rng.standard_normal(4)
    parts = g.marginal([3, 1]).log_prob(y[[3, 1]]) + g.condition([3, 1], y[[3, 1]]).log_prob(y[::2])
    assert_allclose(parts, g.log_prob(y), rtol=1e-4)


@quick
@given(generators)
def test_independent_observations_may_come_one_by_one(rng):
    g, matrix, z = jg.fit(dataset(rng)).model, rng.standard_normal((2, 4)), rng.standard_normal(2)
    both, evidence = jg.LinearGaussian(matrix, jg.Gaussian.isotropic([0, 0], 1)).posterior(g, z)
    for row, value in zip(matrix, z, strict=True):
        g, part = jg.LinearGaussian([row], jg.Gaussian.isotropic([0], 1)).posterior(g, value)
        evidence -= part
    oracle.assert_close((g.mean, g.cov), (both.mean, both.cov))
    assert_allclose(evidence, 0, atol=1e-4)
