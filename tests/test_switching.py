"""The rows of docs/switching.md, against the libraries that they name."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions as dist
from scipy import stats
from sklearn import covariance, decomposition
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB

import jaxgauss as jg

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def x(rng):
    return rng.normal(size=(80, 4)) @ (np.eye(4) + 1) + rng.normal(size=4)


def test_the_classifiers_predict_as_scikit_learn():
    page = (Path(__file__).parents[1] / "docs/switching.md").read_text(encoding="utf-8")
    found = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), found)
    theirs = {
        "shrunk": QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.1),
        "quadratic": QuadraticDiscriminantAnalysis(reg_param=0.1),
        "naive": GaussianNB(),
    }
    for name, model in theirs.items():
        expected = model.fit(found["x"], found["y"]).predict(found["new_x"])
        assert_array_equal(found["predict"](found[name]), expected, name)


@pytest.mark.filterwarnings("ignore::jaxgauss.FitWarning")
@pytest.mark.parametrize("last", [[0, 0, 0], [1, 2, 0], [0, 100, 0]], ids=str)
def test_mahalanobis_with_a_constant_or_collinear_column(rng, x, dtype, last):
    x[:, 3] = x[:, :3] @ last + 0.1
    points = np.vstack([x, rng.normal(size=(9, 4))])
    expected = covariance.EmpiricalCovariance().fit(x).mahalanobis(points)
    assert_allclose(
        jg.fit(x).model.mahalanobis_squared(points, allow_singular=True), expected, 1e-3
    )


def test_scipy(x64, x):
    mean, cov = stats.multivariate_normal.fit(x)
    theirs, g = stats.multivariate_normal(mean, cov), jg.fit(x).model
    assert_allclose(jg.logpdf(x, mean, cov), theirs.logpdf(x))
    assert_allclose(g.entropy(), theirs.entropy())
    assert_allclose(g.marginal([2, 0]).cov, theirs.marginal([2, 0]).cov)
    known = stats.multivariate_normal.fit(x, fix_mean=x[0])[1]
    assert_allclose(jg.fit(x, mean=x[0]).model.cov, known)
    line = jg.fit(x[:, 0]).model
    assert_allclose([line.mean[0], line.variance[0] ** 0.5], stats.norm.fit(x[:, 0]))
    counts = np.arange(80) % 3
    assert_allclose(jg.fit(x, ddof=1, weights=counts).model.cov, np.cov(x.T, fweights=counts))

    g, theirs = g.marginal([0, 1]), theirs.marginal([0, 1])
    assert_allclose(g.cdf([1, 1], lower=[-1, 0]), theirs.cdf([1, 1], lower_limit=[-1, 0]), 1e-4)
    assert_allclose(g.logcdf([1, 1]), theirs.logcdf([1, 1]), 1e-4)
    assert g.cdf([-1, 1], lower=[1, 0]) == 0
    assert_allclose(theirs.cdf([-1, 1], lower_limit=[1, 0]), -g.cdf([1, 1], lower=[-1, 0]), 1e-4)


def test_scikit_learn(x64, x):
    for theirs, options in [
        (covariance.EmpiricalCovariance(), {}),
        (covariance.EmpiricalCovariance(assume_centered=True), {"mean": 0}),
        (covariance.LedoitWolf(), {"shrinkage": "ledoit_wolf"}),
        (covariance.OAS(), {"shrinkage": "oas"}),
        (covariance.ShrunkCovariance(shrinkage=0.3), {"shrinkage": 0.3}),
    ]:
        g = jg.fit(x, **options).model
        assert_allclose(g.precision, theirs.fit(x).precision_)
        assert_allclose(g.score_samples(x).mean(-1), theirs.score(x))
    factors = decomposition.FactorAnalysis(1, tol=1e-10, svd_method="lapack").fit(x)
    assert_allclose(
        jg.fit(x, covariance="low_rank", rank=1).model.cov, factors.get_covariance(), 1e-4
    )
    (variances, axes), pca = jg.fit(x, ddof=1).model.principal_axes(), decomposition.PCA().fit(x)
    assert_allclose(variances, pca.explained_variance_)
    assert_allclose(abs(pca.components_ @ np.asarray(axes)), np.eye(4), atol=1e-9)

    x[::2] += 20
    fit = jg.fit_mixture(jax.random.key(0), x, 2, added_variance=0.1)
    assert_allclose(fit.bic, GaussianMixture(2, reg_covar=0.1, random_state=0).fit(x).bic(x))


def test_numpyro(x64, x):
    cov, logits = np.cov(x.T), np.array([0.0, 1])
    g, other = jg.Gaussian.from_cov(x[:2], cov), jg.Gaussian.from_precision(x[2], cov)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        theirs = dist.MultivariateNormal(x[:2], cov)
        divergence = dist.kl_divergence(theirs, dist.MultivariateNormal(x[2], precision_matrix=cov))
        blend = dist.MixtureSameFamily(dist.Categorical(logits=logits), theirs).log_prob(x)
        low_rank = dist.LowRankMultivariateNormal(x[0], cov[:, :2], cov.diagonal()).log_prob(x)
    assert_allclose(jg.kl_divergence(g, other), divergence)
    assert_allclose(jg.Mixture.from_logits(logits, g).log_prob(x), blend)
    assert_allclose(jg.Gaussian.low_rank(x[0], cov.diagonal(), cov[:, :2]).log_prob(x), low_rank)
