"""`fit_mixture(added_variance=...)`, against scikit-learn's `reg_covar`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.mixture import GaussianMixture

import jaxgauss as jg

KEY = jax.random.key(0)


@pytest.mark.exhaustive
def test_each_dataset_and_column_has_its_own(rng):
    x = rng.normal(size=(200, 2)) + 6 * rng.integers(0, 2, (200, 1))
    added = np.array([[0.1, 0.1], [2, 0.01]])
    fit = jg.fit_mixture(KEY, x, 2, added_variance=added, restarts=3).raise_if_failed()
    for model, unit in zip([fit.model[0], fit.model[1]], np.sqrt(added), strict=True):
        theirs = GaussianMixture(2, reg_covar=1, tol=1e-10, random_state=0).fit(x / unit)
        expected = theirs.score_samples(x / unit) - np.log(unit).sum()
        assert_allclose(model.score_samples(x), expected, atol=2e-3)


@pytest.mark.exhaustive
def test_it_prevents_collapse_and_has_a_gradient():
    x = np.array([[0, 0]] * 5 + [[9, 9], [9, 11], [11, 9], [11, 11]])

    def total_variance(added):
        fit = jg.fit_mixture(KEY, x, 2, added_variance=added)
        return fit.model.components.variance.sum(), fit.status

    measure = jax.jit(jax.value_and_grad(total_variance, has_aux=True))
    (value, status), slope = measure(0.25)
    assert_allclose([value, slope, status], [3, 4, jg.Status.OK], 1e-4)
    (value, status), _ = measure(-0.25)
    assert np.isnan(value) and status == jg.Status.NON_FINITE


@pytest.mark.parametrize(("added", "words"), [(-1, "is negative"), ([1, 2, 3], "must have shape")])
def test_bad_values(added, words):
    with pytest.raises(ValueError, match=f"added_variance {words}"):
        jg.fit_mixture(KEY, np.ones((5, 2)), 2, added_variance=added)
