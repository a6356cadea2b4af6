"""Data with holes."""

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from operations import parts

import jaxgauss as jg
from jaxgauss import Status


def holey(rng, batch, rows, size):
    x = rng.standard_normal((*batch, rows, size)) @ (np.eye(size) + 0.5)
    return np.where(rng.random(x.shape) < 0.2, np.nan, x)


def textbook_em(x, steps=150):
    mean, cov = np.nanmean(x, 0), np.diag(np.nanvar(x, 0))
    for _ in range(steps):
        filled, extra, likelihood = x.copy(), np.zeros_like(cov), 0
        for seen in np.unique(~np.isnan(x), axis=0):
            rows, given = (np.isnan(x) != seen).all(1), np.flatnonzero(seen)
            values = x[rows][:, seen]
            filled[np.ix_(rows, ~seen)], spread = oracle.condition(mean, cov, given, values)
            extra[np.ix_(~seen, ~seen)] += rows.sum() * spread
            likelihood += oracle.logpdf(values, mean[seen], oracle.block(cov, given, given)).sum()
        mean, cov = oracle.moments(filled)
        cov += extra / len(x)
    return mean, cov, likelihood


def test_a_small_case_by_each_option():
    x = [[0, 0], [1, 2], [2, 1], [5, np.nan]]
    with pytest.warns(jg.FitWarning, match='missing="drop".*missing="em"'):
        assert jg.fit(x).status == Status.NON_FINITE
    dropped = jg.fit(x, missing="drop")
    assert dropped.count == 3
    oracle.assert_close(parts(dropped.model), oracle.moments(x[:3]))
    model = jg.fit(x, missing="em").model
    assert_allclose(np.vstack(parts(model)), [[2, 1.5], [3.5, 1.75], [1.75, 1.375]], rtol=1e-4)


def test_each_dataset_converges_to_the_textbook_estimate_in_any_units(rng, dtype):
    x, scale = holey(rng, (3,), 60, 3), np.array([1e-5, 1, 1e5])
    fit = jg.fit((x * scale + 100 * scale).astype(dtype), missing="em")
    assert len(set(fit.iterations.tolist())) > 1
    tolerance = 2e-4 if dtype is np.float32 else 1e-9
    for i, (mean, cov) in enumerate(zip(*map(np.asarray, parts(fit.model)), strict=True)):
        expected = textbook_em(x[i])
        assert_allclose(mean / scale - 100, expected[0], atol=tolerance)
        assert_allclose(cov / np.outer(scale, scale), expected[1], atol=tolerance)
        jacobian = (~np.isnan(x[i]) * np.log(scale)).sum()
        assert_allclose(float(fit.log_likelihood[i]) + jacobian, expected[2], rtol=tolerance)


@pytest.mark.parametrize("covariance", ["full", "diagonal", "isotropic"])
def test_the_likelihood_is_that_of_the_observed_entries(rng, covariance):
    x = holey(rng, (), 60, 3)
    fit = jg.fit(x, covariance=covariance, missing="em", ddof=1)
    assert_allclose(fit.log_likelihood, fit.model.log_prob(x, observed=~np.isnan(x)).sum(), 1e-5)
    if covariance != "full":
        squares, seen = np.nansum((x - np.nanmean(x, 0)) ** 2, 0), (~np.isnan(x)).sum(0)
        variance = squares / seen if covariance == "diagonal" else squares.sum() / seen.sum()
        assert_allclose(fit.model.variance, variance * fit.count / (fit.count - 1), rtol=1e-5)


def test_what_cannot_be_estimated_is_reported(rng):
    x = np.stack([holey(rng, (), 60, 3)] * 6).astype(np.float32)
    x[1, :, 1], x[2, :, 1], x[3, 0, 0], x[4], x[5, :, 2] = np.nan, 7, np.inf, np.nan, 2 * x[5, :, 0]
    with pytest.warns(jg.FitWarning, match="never observed"):
        fit = jg.fit(x, missing="em")
    expected = [0, Status.EMPTY, Status.SINGULAR, Status.NON_FINITE, Status.EMPTY, Status.SINGULAR]
    assert_array_equal(fit.status, expected)
    mean, cov = map(np.asarray, parts(fit.model))
    assert np.isnan([mean[1, 1], cov[1, 1, 1]]).all()
    assert_array_equal([mean[2, 1], cov[2, 1, 1]], [7, 0])
    assert_allclose(cov[1:3, ::2, ::2], [textbook_em(np.float64(x[0, :, ::2]))[1]] * 2, atol=1e-4)
    assert_allclose(cov[0], textbook_em(np.float64(x[0]))[1], atol=1e-4)


def test_stopping_early_is_reported(rng):
    with pytest.warns(jg.FitWarning, match="NOT_CONVERGED"):
        assert jg.fit(holey(rng, (), 20, 2), missing="em", max_iter=2).iterations == 2


@pytest.mark.exhaustive
def test_gradient_through_the_converged_estimate(x64, rng):
    x, line, mix = holey(rng, (), 20, 2), rng.standard_normal((20, 2)), rng.standard_normal((3, 2))

    def ours(step):
        model = jg.fit(x + step * line, missing="em").model
        return (jax.numpy.vstack(parts(model)) * mix).sum()

    def dense(step):
        return (np.vstack(textbook_em(x + step * line)[:2]) * mix).sum()

    assert_allclose(jax.jit(jax.grad(ours))(0.0), (dense(1e-5) - dense(-1e-5)) / 2e-5, rtol=1e-6)


def test_masks_known_only_at_run_time(rng):
    cov, x = oracle.covariances(rng, (2,), 3), holey(rng, (40,), 2, 3)
    x[0] = np.nan
    g = jg.Gaussian.from_cov(np.zeros(3), cov)
    scores, filled = jax.jit(lambda x: (g.log_prob(x, observed=x == x), g.impute(x).mean))(x)
    scores, filled = np.asarray(scores), np.asarray(filled)
    for index in np.ndindex(40, 2):
        seen, own = np.flatnonzero(~np.isnan(x[index])), cov[index[1]]
        expected = oracle.logpdf(x[index][seen], 0, oracle.block(own, seen, seen))
        assert_allclose(scores[index], expected, rtol=1e-5, atol=1e-6)
        assert_array_equal(filled[index][seen], np.float32(x[index][seen]))
        rest = oracle.condition(np.zeros(3), own, seen, x[index][seen])[0]
        assert_allclose(np.delete(filled[index], seen), rest, atol=1e-5)
