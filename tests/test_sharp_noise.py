"""Low rank and many observations, where some noise is far smaller than the rest or is zero."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from jaxgauss import Gaussian, LinearGaussian

SHARPNESS = np.array([1, 1e-4, 1e-6, 1e-8, 1e-12, 1e-20, 1e-30, 0])
# In the lanes; dense; with the lanes first; in spans of points.
SHAPES = [(20, 3, 2)] + [
    pytest.param(*shape, marks=pytest.mark.exhaustive)
    for shape in [(6, 2, 40), (300, 5, 1), (40, 2, 3000)]
]


def model(rng, size, rank, count, sharp=1):
    """One problem for each sharpness, whose dense covariance is well conditioned all the same."""
    variance = rng.uniform(0.5, 2, (len(SHARPNESS), size))
    variance[:, 3 : 3 + sharp] *= SHARPNESS[:, None]
    loadings = rng.standard_normal((len(SHARPNESS), size, rank))
    loadings[:, 3 : 3 + rank] += 3 * np.eye(rank)
    x = rng.standard_normal((len(SHARPNESS), count, rank)) @ loadings.mT
    x += rng.standard_normal(x.shape) * variance[:, None] ** 0.5
    return [np.float32(a) for a in (variance, loadings, x)]


def dense(variance, loadings):
    loadings = np.float64(loadings)
    return variance[..., None] * np.eye(variance.shape[-1]) + loadings @ loadings.mT


@pytest.mark.parametrize(("size", "rank", "count"), SHAPES)
def test_density_and_whitening(rng, size, rank, count):
    for sharp in (1, rank):
        variance, loadings, x = model(rng, size, rank, count, sharp)
        g, cov = Gaussian.low_rank(0, variance, loadings), dense(variance, loadings)
        distance = (x * np.linalg.solve(cov, x.mT).mT).sum(-1)
        volume = np.linalg.slogdet(2 * np.pi * cov)[1][:, None]
        assert_allclose(g.score_samples(x), -0.5 * (distance + volume), atol=1e-4 * size)
        white = np.asarray(g.whiten(x.swapaxes(0, 1)))
        assert_allclose((white**2).sum(-1).T[:-1], distance[:-1], atol=1e-4 * size)


@pytest.mark.parametrize("seen", [20, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_posterior_under_one_sharp_sensor_among_many(rng, seen):
    variance, matrix, z = model(rng, seen, 3, 1)
    sensor = LinearGaussian(matrix, Gaussian.diagonal(0, variance))
    found, evidence = sensor.posterior(Gaussian.isotropic(np.zeros(3, np.float32), 1), z[:, 0])
    for i, (noise, rows, values) in enumerate(
        zip(*map(np.float64, (variance, matrix, z)), strict=True)
    ):
        state, total = (np.zeros(3), np.eye(3)), 0
        for j in [*range(4, seen), *range(4)]:
            one = rows[j : j + 1], 0, noise[j : j + 1, None], values[0, j : j + 1]
            *state, term = oracle.posterior(*state, *one)
            total += term
        assert_allclose(found.mean[i], state[0], atol=2e-5)
        assert_allclose(found.cov[i], state[1], atol=2e-5 * state[1].max())
        assert_allclose(evidence[i], total, rtol=1e-5)


def test_a_sharp_or_failed_problem_leaves_its_neighbours_their_bits(rng):
    variance, loadings, x = model(rng, 20, 3, 2)
    score = jax.jit(lambda *a: Gaussian.low_rank(0, *a).score_samples(x))
    usual = score(variance[[0] * len(x)], loadings)
    variance[1, :4], loadings[2] = 0, np.nan
    variance[3, :2], loadings[3, 1] = 0, 3 * loadings[3, 0]
    variance[4, 0] = loadings[4, 0] = 0
    found = np.asarray(score(variance, loadings))
    assert_array_equal(found[0], usual[0])
    assert np.isnan(found[1:5]).all()
    assert np.isfinite(found[5:]).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "rank", "count"), [(20, 3, 2), (40, 2, 70)])
def test_gradient_of_the_density(rng, size, rank, count):
    variance, loadings, x = model(rng, size, rank, count)
    precision = np.linalg.inv(dense(variance, loadings))
    pull = x @ precision

    def total(loadings, x):
        return Gaussian.low_rank(0, variance, loadings).score_samples(x).sum()

    found = jax.jit(jax.grad(total, (0, 1)))(loadings, x)
    oracle.assert_close(found, ((pull.mT @ pull - count * precision) @ loadings, -pull), 2000)


@pytest.mark.exhaustive
def test_gradient_of_whitening_over_spans_of_points(rng, x64):
    variance, loadings, x = (np.float64(a[2]) for a in model(rng, 40, 2, 30_000))
    pull = x @ np.linalg.inv(dense(variance, loadings))

    def total(loadings, x):
        return 0.5 * (Gaussian.low_rank(0, variance, loadings).whiten(x) ** 2).sum()

    found = jax.jit(jax.grad(total, (0, 1)))(loadings, x)
    oracle.assert_close(found, (-pull.T @ pull @ loadings, pull), 10**6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [20, 300])
def test_second_derivatives_with_and_without_pivoting(rng, x64, size):
    variance, loadings, x = (np.float64(a[:2]) for a in model(rng, size, 3, 1))
    variance[1, 3] = 1e-6

    @jax.jit
    def results(logarithm, loadings, x):
        g, noise = Gaussian.low_rank(0, jnp.exp(logarithm), loadings), jnp.exp(logarithm)
        sensor = LinearGaussian(loadings, Gaussian.diagonal(0, noise))
        found, evidence = sensor.posterior(Gaussian.isotropic(np.zeros(3), 1), x)
        return g.log_prob(x), g.whiten(x), found.mean, found.cholesky, evidence

    point = np.log(variance), loadings, x[:, 0]
    check_grads(results, point, order=2, modes=["rev"], eps=1e-6, atol=1e-4, rtol=1e-4)
