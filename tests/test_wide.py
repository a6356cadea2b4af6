"""More columns than rows: shrinkage, low rank and singular densities."""

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from operations import parts
from scipy import stats
from sklearn import covariance, decomposition

import jaxgauss as jg
from jaxgauss import Gaussian

ESTIMATORS = {
    0.3: covariance.ShrunkCovariance(shrinkage=0.3),
    "ledoit_wolf": covariance.LedoitWolf(),
    "oas": covariance.OAS(),
}


def factor_data(rng, rows, size, rank):
    common = rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, size))
    return common + rng.standard_normal((rows, size)) * rng.uniform(0.5, 1.5, size) + 10


@pytest.mark.parametrize("shrinkage", ESTIMATORS)
@pytest.mark.parametrize("rows", [5, 40])
@pytest.mark.exhaustive
def test_shrinkage_agrees_with_scikit_learn(rng, rows, shrinkage):
    x = factor_data(rng, rows, 7, 2)
    fit, theirs = jg.fit(x, shrinkage=shrinkage), ESTIMATORS[shrinkage].fit(x)
    oracle.assert_close(fit.model.cov, theirs.covariance_)
    assert_allclose(fit.shrinkage, getattr(theirs, "shrinkage_", 0.3), rtol=1e-5)
    assert_allclose(fit.log_likelihood, rows * theirs.score(x), rtol=1e-5)


@pytest.mark.parametrize(("rows", "size"), [(200, 8), (20, 60)])
@pytest.mark.exhaustive
def test_factor_analysis_reaches_the_likelihood_of_scikit_learn(rng, rows, size):
    x, scale = factor_data(rng, rows, size, 2), 10.0 ** rng.uniform(-3, 3, size)
    fit = jg.fit(x * scale, covariance="low_rank", rank=2)
    theirs = decomposition.FactorAnalysis(2, tol=1e-9, max_iter=10**4, svd_method="lapack").fit(x)
    likelihood = float(fit.log_likelihood) + rows * np.log(scale).sum()
    assert_allclose(likelihood, rows * theirs.score(x), rtol=1e-5)
    assert_allclose(
        np.asarray(fit.model.cov) / np.outer(scale, scale), theirs.get_covariance(), atol=2e-3
    )


@pytest.mark.exhaustive
def test_factor_analysis_converges_where_a_noise_variance_goes_to_zero(rng):
    # One factor cannot give these correlations, and fits best as the first column itself.
    cov = np.array([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]])
    white = np.linalg.qr(np.column_stack([np.ones(50), rng.standard_normal((50, 3))])).Q[:, 1:]
    fit = jg.fit(50**0.5 * white @ np.linalg.cholesky(cov).T, covariance="low_rank", rank=1)
    cov[1, 2] = cov[2, 1] = 0.56
    assert_allclose(fit.model.cov, cov, atol=1e-3)
    assert fit.iterations < 200


@pytest.mark.exhaustive
def test_gradient_through_factor_analysis(x64, rng):
    x, line = factor_data(rng, 100, 5, 1), rng.standard_normal((100, 5))

    @jax.jit
    def total(step):
        return jg.fit(x + step * line, covariance="low_rank", rank=1).model.cov.sum()

    assert_allclose(jax.grad(total)(0.0), (total(1e-4) - total(-1e-4)) / 2e-4, rtol=1e-5)


def test_low_rank_whitens_and_samples(rng):
    g = Gaussian.low_rank(np.ones(4), rng.uniform(1, 2, 4), rng.standard_normal((4, 2)))
    whitener = np.asarray(g.whiten(np.eye(4) + 1))
    oracle.assert_close(whitener @ whitener.T, np.linalg.inv(np.float64(g.cov)))
    mean, cov = oracle.moments(g.sample(jax.random.key(0), 10**5))
    assert_allclose(np.vstack([mean, cov]), np.vstack(parts(g)), atol=0.08)


@pytest.mark.exhaustive
def test_low_rank_without_noise_in_some_coordinates(rng):
    loadings, x = rng.standard_normal((4, 2)), rng.standard_normal(4)
    variance = np.array([[0, 1, 0, 2], [0, 0, 0, 1], [1, 1, 1, 1]])
    values = np.asarray(Gaussian.low_rank(0, variance, loadings).log_prob(x))
    cov = variance[::2, None] * np.eye(4) + loadings @ loadings.T
    assert_allclose(values[::2], oracle.logpdf(x, 0, cov), rtol=1e-4)
    assert np.isnan(values[1])


@pytest.mark.exhaustive
def test_a_hundred_thousand_dimensions(rng):
    size, rank = 10**5, 16
    loadings, variance = (
        np.float32(rng.standard_normal((size, rank))),
        np.float32(rng.uniform(1, 2, size)),
    )
    g = Gaussian.low_rank(0, variance, loadings)
    x = np.asarray(g.sample(jax.random.key(0), 2))

    def woodbury(columns):
        scale = np.float64(variance[columns]) ** 0.5
        v, y = loadings[columns] / scale[:, None], x[:, columns] / scale
        core = np.eye(rank) + v.T @ v
        distance = (y**2).sum(1) - oracle.distance(y @ v, 0, core)
        return -0.5 * (distance + np.linalg.slogdet(core)[1] + np.log(2 * np.pi * scale**2).sum())

    seen, rest = np.s_[::2], np.s_[1::2]
    assert_allclose(g.log_prob(x), woodbury(np.s_[:]), rtol=1e-5)
    conditional = g.condition(seen, x[:, seen]).log_prob(x[:, rest])
    assert_allclose(conditional, woodbury(np.s_[:]) - woodbury(seen), rtol=1e-5)
    assert_allclose(g.marginal([5, 1]).variance, np.asarray(g.variance)[[5, 1]], rtol=1e-6)


@pytest.mark.exhaustive
def test_factor_analysis_of_a_hundred_thousand_columns(rng):
    x = np.float32(factor_data(rng, 60, 10**5, 16))
    fit = jg.fit(x, covariance="low_rank", rank=16)
    assert_allclose(fit.model.variance, x.var(0), rtol=1e-3)
    assert_allclose(fit.log_likelihood, fit.model.score_samples(x).sum(), rtol=1e-5)


def test_the_density_on_a_line():
    x, cov = [[1, 1], [1, -1]], [[1, 1], [1, 1]]
    assert_allclose(jg.logpdf(x, [0, 0], cov, allow_singular=True), [-1.765512, -np.inf], rtol=1e-6)
    assert np.isnan(jg.logpdf(x, [0, 0], cov)).all()
    values = Gaussian.diagonal([0, 1], [1, 0]).log_prob(x, allow_singular=True)
    assert_allclose(values, [stats.norm.logpdf(1), -np.inf], rtol=1e-6)


@pytest.mark.exhaustive
def test_singular_densities_agree_with_scipy(rng, dtype):
    root, mean = rng.standard_normal((50, 5, 3)), rng.standard_normal((50, 5))
    on = mean + oracle.times(root, rng.standard_normal((50, 3)))
    x, cov = np.stack([on, on + 0.3 * rng.standard_normal((50, 5))]), root @ root.mT
    expected = [
        stats.multivariate_normal.logpdf(x[:, i], mean[i], cov[i], allow_singular=True)
        for i in range(50)
    ]
    values = jg.logpdf(*(a.astype(dtype) for a in (x, mean, cov)), allow_singular=True)
    assert_allclose(values.T, expected, rtol=2e-3 if dtype is np.float32 else 1e-9)
