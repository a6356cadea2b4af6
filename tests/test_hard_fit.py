"""Fits on data that the Gram matrix gets wrong in float32."""

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from operations import STRUCTURES

import jaxgauss as jg
from jaxgauss import Status

quiet_fit = jax.jit(jg.fit, static_argnames="covariance")


def collinear(rng, count, rows, size, smallest):
    left = np.linalg.qr(rng.standard_normal((count, rows, size))).Q
    right = np.linalg.qr(rng.standard_normal((count, size, size))).Q
    return np.float32(left * np.geomspace(1, smallest, size) @ right)


def log_determinant(x):
    x = np.float64(x)
    spreads = np.linalg.svd(x - x.mean(-2, keepdims=True), compute_uv=False)
    return np.log(spreads**2 / x.shape[-2]).sum(-1)


def fitted_log_determinant(fit):
    return 2 * np.log(np.asarray(fit.model.cholesky).diagonal(0, -2, -1)).sum(-1)


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_a_large_offset(covariance):
    fit = jg.fit(np.float32([10000, 10001, 10002]), covariance=covariance)
    assert_allclose(fit.model.variance, [2 / 3], rtol=1e-6)


@pytest.mark.parametrize(
    "x", [1e7 + 0.2 + np.tile([-0.1, 0.1], 500), 10**15 + np.tile([0, 3], 500)]
)
def test_wide_input_is_shifted_before_it_is_rounded(x):
    with pytest.warns(jg.FitWarning, match="jax_enable_x64"):
        fit = jg.fit(x)
    assert fit.status == Status.LOW_PRECISION
    assert_allclose(fit.model.variance**0.5, (x - x[0]).std(), rtol=1e-5)
    assert_allclose(fit.model.mean, x.mean(), rtol=1e-7)


@pytest.mark.parametrize("smallest", [1e-1, 1e-2, 1e-4, 3e-5])
def test_collinear_data_have_the_accuracy_of_qr(rng, smallest):
    x = collinear(rng, 200, 256, 8, smallest)
    fit = jg.fit(x)
    assert_allclose(
        fitted_log_determinant(fit), log_determinant(x), rtol=0, atol=6e-5 + 1e-7 / smallest
    )
    oracle.assert_close(fit.model.cov, oracle.moments(x)[1])


def test_mild_dependences_that_multiply(rng):
    # No column is nearly a combination of those before it, yet the condition number is 1e4.
    mixing = np.eye(8) - 3 * np.eye(8, k=1)
    x = np.float32(rng.standard_normal((200, 256, 8)) @ mixing)
    assert_allclose(fitted_log_determinant(jg.fit(x)), log_determinant(x), rtol=0, atol=2e-3)


def test_collinear_data_on_each_backend(rng, backend):
    x = collinear(rng, 40, 50, 3, 1e-4)
    assert_allclose(fitted_log_determinant(jg.fit(x)), log_determinant(x), rtol=0, atol=0.01)


def test_repairs_and_failures_leave_the_neighbours_bits_alone(rng):
    x = rng.standard_normal((200, 256, 8), np.float32)
    mixed, odd = x.copy(), [0, 17, 150, 199]
    mixed[0], mixed[17, 3, 2] = collinear(rng, 1, 256, 8, 1e-4)[0], np.nan
    mixed[150, :, 1], mixed[199, 9, 7] = 5, np.inf
    with pytest.warns(
        jg.FitWarning, match=r"3 of 200(.|\n)*1 SINGULAR(.|\n)*2 NON_FINITE"
    ) as caught:
        fit = jg.fit(mixed)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert_array_equal(*(np.delete(f.model.cholesky, odd, 0) for f in (fit, jg.fit(x))))
    expected = [Status.OK, Status.NON_FINITE, Status.SINGULAR, Status.NON_FINITE]
    assert_array_equal(np.asarray(fit.status)[odd], expected)
    with pytest.raises(jg.FitError, match="positions 17, 199"):
        fit.raise_if_failed()


@pytest.mark.parametrize("rows", [1, 3, 4, 64, 64 + 1, 5000])
@pytest.mark.exhaustive
def test_singular_data_have_the_right_moments(rng, rows):
    x = rng.standard_normal((3, 30, rows, 4), np.float32) + 10
    if rows > 4:
        x[0, ..., 1] = 0.1
        x[1, ..., 2] = x[1, ..., 0]
        x[2] = np.round(8 * x[2])
        x[2, ..., 2] = x[2, ..., 0] - x[2, ..., 1]
    fit = quiet_fit(x)
    assert_array_equal(fit.status, Status.SINGULAR)
    oracle.assert_close((fit.model.mean, fit.model.cov), oracle.moments(x), units=30)
    assert np.isnan(fit.log_likelihood).all()


@pytest.mark.parametrize("covariance", STRUCTURES)
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_data_whose_squares_are_out_of_range(rng, covariance, scale):
    x = rng.standard_normal((50, 3), np.float32)
    plain, scaled = (jg.fit(x * np.float32(s), covariance=covariance) for s in (1, scale))
    oracle.assert_close(scaled.model.cholesky / scale, plain.model.cholesky)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.exhaustive
def test_long_sums_stay_accurate(rng, covariance):
    # Sorted data defeat a shift by the first rows, and repeated values make errors add up.
    x = np.stack([np.linspace(0, 1, 10**7), np.tile([0.3, 0.1], 5 * 10**6)], 1).astype(np.float32)
    x[0, 0] = 100
    model, exact = jg.fit(x, covariance=covariance).model, np.float64(x)
    assert_allclose(model.mean, exact.mean(0), rtol=1e-5)
    assert_allclose(model.variance, exact.var(0), rtol=1e-5)


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_too_few_rows(covariance):
    assert quiet_fit(np.zeros((0, 2)), covariance=covariance).status == Status.EMPTY
    assert quiet_fit(np.ones((1, 2)), covariance=covariance).status == Status.SINGULAR
    fit = quiet_fit(np.ones((1, 2)), covariance=covariance, ddof=1)
    assert fit.status == Status.EMPTY
    assert_array_equal(fit.model.mean, 1)


def test_information_criteria(rng):
    x = rng.standard_normal((50, 3), np.float32)
    for covariance, parameters in {"full": 9, "diagonal": 6, "isotropic": 4}.items():
        fit = jg.fit(x, covariance=covariance).raise_if_failed()
        deviance = -2 * fit.model.score_samples(x).sum()
        assert (fit.count, fit.iterations) == (50, 0)
        assert_allclose([fit.aic, fit.bic], deviance + parameters * np.array([2, np.log(50)]), 1e-5)
