"""Densities, conditionals and posteriors on input that textbook formulas get wrong in float32."""

import jax
import mpmath
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgauss as jg
from jaxgauss import Gaussian, LinearGaussian

C = np.log(2 * np.pi)
ZERO, EYE = np.zeros(2), np.eye(2)


def test_columns_of_very_different_scale(backend):
    cov, x = np.diag([1e-6, 1e6]), [1e-3, 1e3]
    forms = [Gaussian.from_cov(ZERO, cov), Gaussian.diagonal(ZERO, np.diag(cov))]
    assert_allclose([jg.logpdf(x, ZERO, cov), *(g.log_prob(x) for g in forms)], -C - 1, rtol=1e-6)


def test_asymmetry_is_an_error_but_one_unit_of_rounding_is_not(backend):
    for call in [Gaussian.from_cov, Gaussian.from_precision, lambda *a: jg.logpdf(ZERO, *a)]:
        with pytest.raises(ValueError, match="symmetric"):
            call(ZERO, [[2, 1], [0, 2]])
        call(ZERO, np.float32([[2, 1], [np.nextafter(np.float32(1), np.float32(2)), 2]]))


def test_an_indefinite_matrix_is_named_or_is_nan_alone(backend):
    cov = np.array([EYE, [[1, 2], [2, 1]], EYE])
    for call in [jg.logpdf, lambda x, mean, cov: Gaussian.from_cov(mean, cov).log_prob(x)]:
        with pytest.raises(ValueError, match=r"semi-definite at batch position 1$"):
            call(ZERO, ZERO, cov)
        assert_allclose(jax.jit(call)(ZERO, ZERO, cov), [-C, np.nan, -C], rtol=1e-6)


@pytest.mark.parametrize("cov", [[[0, 1e-9], [1e-9, 1]], [[1, 0], [0, -1e-20]], [[1, 1.001]] * 2])
def test_no_tolerance_is_absolute(cov):
    with pytest.raises(ValueError, match=r"semi-definite|symmetric"):
        Gaussian.from_cov(ZERO, cov)


def test_a_factor_that_its_covariance_cannot_hold(backend):
    g = Gaussian.from_cholesky(ZERO, [[1, 0], [1, 1e-4]])
    assert_allclose([g.log_prob([1, 1]), g.marginal([1, 0]).log_prob([1, 1])], 6.872463, rtol=1e-6)
    assert_allclose(g.condition([0], [1]).variance, [1e-8], rtol=1e-6)
    assert_allclose(g.condition([1], [1]).variance, [1e-8], rtol=1e-6)


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.exhaustive
def test_an_infinite_point_has_no_density_and_nan_stays_nan(rng, count, size):
    x = np.ones((count, size), np.float32)
    x[0, 0], x[1, 1] = np.inf, np.nan
    mean, cov = np.zeros(size), np.eye(size)
    expected = [-np.inf, np.nan, -size * (C + 1) / 2]
    for g in [Gaussian.from_cov(mean, cov), Gaussian.isotropic(mean, 1)]:
        assert_allclose(g.log_prob(x)[:3], expected, rtol=1e-6)
    assert_allclose(jg.logpdf(x, mean, cov)[:3], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("prior", "noise", "mean", "variance"),
    [
        (1e8, 1, 1, 1),
        (1e30, 1, 1, 1),
        (1e-10, 1e-10, 0.5, 5e-11),
        (1, 1e20, 1e-20, 1),
        (4, 0, 1, 0),
    ],
)
def test_posteriors_at_extreme_scales(backend, prior, noise, mean, variance):
    sensor = LinearGaussian([[1]], Gaussian.from_cov([0], [[noise]]))
    g, evidence = sensor.posterior(Gaussian.from_cov([0], [[prior]]), [1])
    assert_allclose([g.mean[0], g.variance[0]], [mean, variance], rtol=1e-6)
    assert_allclose(evidence, -0.5 * (C + np.log(prior + noise) + 1 / (prior + noise)), rtol=1e-6)


@pytest.mark.parametrize("seen", [2, 9, 40])
@pytest.mark.parametrize("vague", [1e2, 1e8])
@pytest.mark.exhaustive
def test_a_vague_prior_against_exact_arithmetic(rng, vague, seen):
    matrix, z = np.float32(rng.standard_normal((seen, 3))), np.float32(rng.standard_normal(seen))
    sensor = LinearGaussian(matrix, Gaussian.isotropic(np.zeros(seen), 1))
    g, _ = sensor.posterior(Gaussian.isotropic(np.zeros(3), vague), z)
    with mpmath.workdps(50):
        a = mpmath.matrix(matrix.tolist())
        cov = (a.T * a + mpmath.eye(3) / vague) ** -1
        mean, lower = cov * a.T * mpmath.matrix(z.tolist()), mpmath.cholesky(cov)
    oracle.assert_close(g.mean, np.array(mean.tolist(), float)[:, 0])
    assert_allclose(np.diag(g.cholesky), np.diag(np.array(lower.tolist(), float)), rtol=1e-5)


def test_gradient_of_the_distance_at_the_mean():
    assert_array_equal(jax.grad(Gaussian.from_cov(ZERO, EYE).mahalanobis_squared)(ZERO), 0)


def test_gradient_of_the_principal_axes_at_equal_variances():
    def total(cov):
        variances, axes = Gaussian.from_cov(np.zeros(3), cov).principal_axes()
        return variances.sum() + (axes**2).sum()

    assert_allclose(jax.grad(total)(np.eye(3)), np.eye(3), atol=1e-6)


def test_a_small_principal_variance_keeps_its_digits(backend):
    variances, _ = Gaussian.from_cholesky(ZERO, [[1, 0], [1, 1e-4]]).principal_axes()
    assert_allclose(variances, [2, 5e-9], rtol=1e-2)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.exhaustive
def test_a_shared_covariance_is_factorised_once(mapped):
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(10**6, 64), (64,), (64, 64)]]
    call = jax.vmap(jg.logpdf, (0, None, None)) if mapped else jg.logpdf
    compiled = jax.jit(call).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * 64 * 10**6


@pytest.mark.exhaustive
def test_singular_covariances_of_any_rank_and_scale_are_valid(rng, backend):
    root = rng.standard_normal((300, 4, 3)) * (np.arange(3) < rng.integers(0, 4, (300, 1, 1)))
    units = 10.0 ** rng.uniform(-6, 6, (300, 4, 1))
    g = Gaussian.from_cov(np.zeros(4), (units * root) @ (units * root).mT)
    oracle.assert_close(np.float32(g.cov / (units * units.mT)), root @ root.mT, units=30)
    assert np.isnan(g.log_prob(np.zeros(4))).all()
    assert_array_equal(g.entropy(), -np.inf)


@pytest.mark.exhaustive
def test_a_singular_gaussian_has_samples_and_conditionals(backend):
    # y1 repeats y0, and y2 is y0 plus independent noise.
    cov = np.array([[2.0, 2, 2], [2, 2, 2], [2, 2, 3]])
    stray = [[2**0.5, 0, 0], [2**0.5, 0, 0], [2**0.5, 1, 0]]
    for g in [Gaussian.from_cov(0, cov), Gaussian.from_cholesky(0, stray)]:
        draws = g.sample(jax.random.key(0), 5)
        assert_allclose(draws[:, 0], draws[:, 1], rtol=1e-6)
        for given in [[0, 1], [1], [2, 1]]:
            rest, values = g.condition(given, np.ones(len(given))), np.ones(len(given))
            mean, spread = oracle.condition(np.zeros(3), cov, given, values)
            assert_allclose(rest.mean, mean, atol=1e-6)
            assert_allclose(rest.cov, spread, atol=1e-6)


@pytest.mark.exhaustive
def test_an_exact_observation_repeated_changes_nothing(rng, backend):
    prior = Gaussian.from_cov(np.zeros(3), oracle.covariances(rng, (50,), 3))
    for row in [[0, 0, 1], [0, 1, 0], [1, -2, 0.5]]:
        sensor = LinearGaussian([row], Gaussian.isotropic([0], 0))
        once, evidence = sensor.posterior(prior, [1])
        twice, none = sensor.posterior(once, [1])
        oracle.assert_close((twice.mean, twice.cov), (once.mean, once.cov))
        assert np.isfinite(evidence).all()
        assert np.isnan(none).all()


@pytest.mark.parametrize("seen", [4, 9, 60])
@pytest.mark.exhaustive
def test_exact_and_noisy_observations_of_a_singular_prior(rng, seen):
    root, matrix = rng.standard_normal((4, 3)), rng.standard_normal((seen, 4))
    variance, z = np.ones((2, seen)), rng.standard_normal(seen)
    variance[1, [1, 3]] = 0
    sensor = LinearGaussian(matrix, Gaussian.diagonal(np.zeros(seen), variance))
    g, evidence = sensor.posterior(Gaussian.from_cov(np.ones(4), root @ root.T), z)
    noise = variance[..., None] * np.eye(seen)
    expected = oracle.posterior(np.ones(4), root @ root.T, matrix, 0, noise, z)
    oracle.assert_close((g.mean, g.cov, evidence), expected)


@pytest.mark.exhaustive
def test_a_million_observations_of_ten_unknowns(rng):
    matrix = rng.standard_normal((10**6, 10), np.float32) + 1
    z = matrix @ np.arange(10, dtype=np.float32) + rng.standard_normal(10**6, np.float32)
    sensor = LinearGaussian(matrix, Gaussian.isotropic(np.zeros(10**6), 1))
    g, evidence = sensor.posterior(Gaussian.isotropic(np.zeros(10), 100), z)
    matrix, z = np.float64(matrix), np.float64(z)
    cov = np.linalg.inv(matrix.T @ matrix + np.eye(10) / 100)
    mean = cov @ (matrix.T @ z)
    distance = ((z - matrix @ mean) ** 2).sum() + mean @ mean / 100
    expected = -0.5 * (10**6 * C + distance - np.linalg.slogdet(cov / 100)[1])
    oracle.assert_close((g.mean, g.cov, evidence), (mean, cov, expected), units=50)
