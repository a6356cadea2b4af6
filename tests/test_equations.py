"""One test for each numbered equation of docs/mathematics.md."""

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxgauss as jg

pytestmark = pytest.mark.usefixtures("x64")

N, MU, SIGMA, DATASETS = 5, 3.0, 2.0, 200_000
A, B = [0, 3], [1, 2]


@pytest.fixture
def x(rng):
    return rng.normal(MU, SIGMA, (DATASETS, N))


@pytest.fixture
def cov(rng):
    return oracle.covariances(rng, (), 4)


@pytest.fixture
def mean(rng):
    return rng.standard_normal(4)


@pytest.fixture
def y(rng):
    return rng.standard_normal(4)


@pytest.fixture
def g(mean, cov):
    return jg.Gaussian.from_cov(mean, cov)


def assert_expectation(estimates, value):
    estimates = np.asarray(estimates)
    assert abs(estimates.mean() - value) < 4 * estimates.std() / len(estimates) ** 0.5


def test_1_2_and_1_5_log_likelihood(x):
    row = x[0]
    terms = -0.5 * np.log(2 * np.pi) - np.log(SIGMA) - (row - MU) ** 2 / (2 * SIGMA**2)
    assert_allclose(jg.Gaussian.isotropic(MU, SIGMA**2).score_samples(row).sum(), terms.sum())
    best = stats.norm.logpdf(row, row.mean(), row.std()).sum()
    assert_allclose(jg.fit(row).log_likelihood, best)


def test_1_7_derivative_in_the_mean(x):
    x = x[:6]
    check = jg.gradient_check(x, 1.0, 1.5)
    assert_allclose(check[:2], [-2 * (x - 1).sum(1)] * 2)
    assert_allclose(jg.gradient_check(x, x.mean(1), 1.5)[:2], 0, atol=1e-12)


def test_1_8_1_9_and_1_13_the_mean_is_unbiased_with_variance_over_n(x):
    estimates = np.asarray(jg.fit(x[..., None]).model.mean[:, 0])
    assert_allclose(estimates, x.mean(1), atol=1e-12)
    assert_expectation(estimates, MU)
    assert_expectation((estimates - MU) ** 2, SIGMA**2 / N)


def test_1_11_derivative_in_the_standard_deviation(x):
    x = x[:6]
    check = jg.gradient_check(x, 1.0, 1.5)
    assert_allclose(check[2:], [(-1 / 1.5 + (x - 1) ** 2 / 1.5**3).sum(1)] * 2)
    root = np.sqrt(((x - 1) ** 2).mean(1))
    assert_allclose(jg.gradient_check(x, 1.0, root)[2:], 0, atol=1e-12)


def test_1_12_variance_estimate_is_unbiased_with_a_known_mean(x):
    assert_allclose(jg.fit(x[..., None]).model.variance[:, 0], x.var(1))
    assert_expectation(jg.fit(x[..., None], mean=MU).model.variance, SIGMA**2)


def test_1_14_holds_without_its_cancellation(x):
    assert_allclose(jg.fit(x[0]).model.variance, (x[0] ** 2).mean() - x[0].mean() ** 2)
    assert_allclose(jg.fit(np.array([0, 1, 2]) + 1e12).model.variance, 2 / 3)


def test_1_15_and_1_16_dividing_by_n_minus_one_removes_the_bias(x):
    assert_expectation(jg.fit(x[..., None]).model.variance, SIGMA**2 * (N - 1) / N)
    assert_expectation(jg.fit(x[..., None], ddof=1).model.variance, SIGMA**2)


def test_1_17_density(g, y, mean, cov):
    expected = stats.multivariate_normal.logpdf(y, mean, cov)
    assert_allclose([g.log_prob(y), jg.logpdf(y, mean, cov)], expected)


def test_1_18_and_1_19_moments(g, mean, cov):
    draws = np.asarray(g.sample(jax.random.key(0), DATASETS))
    model = jg.fit(draws).model
    oracle.assert_close((model.mean, model.cov), oracle.moments(draws))
    assert_allclose(model.mean, mean, atol=0.015)
    assert_allclose(model.cov, cov, atol=0.02)


def test_1_20_and_1_21_a_diagonal_density_is_a_product(y, mean, cov):
    expected = stats.norm.logpdf(y, mean, np.diag(cov) ** 0.5).sum()
    assert_allclose(jg.Gaussian.diagonal(mean, np.diag(cov)).log_prob(y), expected)


def test_1_22_mahalanobis_distance(g, y, mean, cov):
    assert_allclose(g.mahalanobis_squared(y), oracle.distance(y, mean, cov))
    euclidean = jg.Gaussian.from_cov(mean, np.eye(4)).mahalanobis_squared(y)
    assert_allclose(euclidean, ((y - mean) ** 2).sum())


def test_1_23_and_1_24_eigendecomposition(g, cov):
    variances, axes = map(np.asarray, g.principal_axes())
    assert_allclose(axes * variances @ axes.T, cov)
    assert_allclose(axes / variances @ axes.T, np.linalg.inv(cov))


def test_1_25_level_sets_are_ellipsoids_along_the_axes(g, y, mean):
    variances, axes = map(np.asarray, g.principal_axes())
    assert_allclose(g.mahalanobis_squared(y), (((y - mean) @ axes) ** 2 / variances).sum())
    assert_allclose(g.mahalanobis_squared(mean + (axes * variances**0.5).T), 1)


@pytest.mark.parametrize(("rows", "rank"), [(2, 2), (6, 4), (6, 1)])
def test_1_27_and_1_28_affine_map(rng, g, mean, cov, rows, rank):
    matrix = rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, 4))
    image = g.affine(matrix, np.arange(rows))
    oracle.assert_close((image.mean, image.cov), oracle.predict(mean, cov, matrix, range(rows), 0))
    assert np.count_nonzero(np.diag(image.cholesky)) == rank


@pytest.mark.parametrize("part", [A, B])
def test_1_30_1_31_and_1_37_marginals(g, mean, cov, part):
    marginal = g.marginal(part)
    oracle.assert_close((marginal.mean, marginal.cov), (mean[part], oracle.block(cov, part, part)))


def test_1_32_to_1_34_the_residual_is_independent_with_the_schur_complement(g, cov):
    gain = oracle.block(cov, B, A) @ np.linalg.inv(oracle.block(cov, A, A))
    eye = np.eye(4)
    joint = np.asarray(g.affine(np.vstack([eye[A], eye[B] - gain @ eye[A]])).cov)
    schur = oracle.block(cov, B, B) - gain @ oracle.block(cov, A, B)
    assert_allclose(joint[2:, :2], 0, atol=1e-14)
    assert_allclose([joint[2:, 2:], g.condition(A, [0, 0]).cov], [schur] * 2)


@pytest.mark.parametrize("part", [A, B, [0, 1], [2, 3]])
def test_1_36_and_1_38_conditionals(g, y, mean, cov, part):
    rest = g.condition(part, y[part])
    oracle.assert_close((rest.mean, rest.cov), oracle.condition(mean, cov, part, y[part]))


@pytest.fixture
def linear(rng, mean, cov):
    """The sensor, the prior, and the model's dense terms."""
    matrix, offset = rng.standard_normal((2, 4)), rng.standard_normal(2)
    noise = oracle.covariances(rng, (), 2)
    sensor = jg.LinearGaussian(matrix, jg.Gaussian.from_precision(offset, np.linalg.inv(noise)))
    prior = jg.Gaussian.from_precision(mean, np.linalg.inv(cov))
    return sensor, prior, (mean, cov, matrix, offset, noise)


def test_1_42_prediction(linear):
    sensor, prior, terms = linear
    z = sensor.predict(prior)
    oracle.assert_close((z.mean, z.cov), oracle.predict(*terms))


def test_1_46_to_1_48_joint(linear, mean, cov):
    sensor, prior, terms = linear
    joint, (centre, spread), cross = sensor.joint(prior), oracle.predict(*terms), terms[2] @ cov
    expected = np.concatenate([mean, centre]), np.block([[cov, cross.T], [cross, spread]])
    oracle.assert_close((joint.mean, joint.cov), expected)


def test_1_49_and_1_50_posterior(linear, y):
    sensor, prior, terms = linear
    result = sensor.posterior(prior, y[:2])
    actual = result.gaussian.mean, result.gaussian.cov, result.log_evidence
    oracle.assert_close(actual, oracle.posterior(*terms, y[:2]))
