"""Derivatives in both modes against finite differences of the NumPy oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import operations
import oracle
import pytest
from operations import OPERATIONS, problem

import jaxgauss as jg
from jaxgauss.engine import thresholds

pytestmark = pytest.mark.usefixtures("x64")


def along_a_line(rng, name, structure, arrays):
    """Our function and the oracle's, from a step along a random line to a random projection."""
    line = {key: 0.1 * rng.standard_normal(a.shape) for key, a in arrays.items()}
    line |= {key: line[key] + line[key].mT for key in ("cov", "noise")}
    shapes = jax.tree.leaves(operations.expected(name, structure, arrays))
    weights = [rng.standard_normal(a.shape) for a in shapes]

    def scalar(method):
        def at(step):
            moved = {key: a + step * line[key] for key, a in arrays.items()}
            values = jax.tree.leaves(method(name, structure, moved))
            return sum((a * w).sum() for a, w in zip(values, weights, strict=True))

        return at

    return scalar(operations.ours), scalar(operations.expected)


def difference(function, step=1e-3):
    """The derivative, with an error of order step⁴."""

    def slope(at):
        near, far = (function(at + k * step) - function(at - k * step) for k in (1, 2))
        return (8 * near - far) / (12 * step)

    return slope


def forward(function):
    return lambda at: jax.jvp(function, (at,), (1.0,))[1]


def check(modes, ours, dense):
    for _ in modes[0]:
        dense = difference(dense)
    for stack in modes:
        derivative = ours
        for mode in stack:
            derivative = mode(derivative)
        np.testing.assert_allclose(jax.jit(derivative)(0.0), dense(0.0), rtol=1e-6, atol=1e-6)


FIRST = [(forward,), (jax.grad,)]
SECOND = [(forward, forward), (jax.grad, forward), (forward, jax.grad), (jax.grad, jax.grad)]


@pytest.mark.parametrize("name", OPERATIONS)
def test_first(rng, name):
    check(FIRST, *along_a_line(rng, name, "full", problem(rng, (3,), 3)))


@pytest.mark.parametrize("structure", ["diagonal", "isotropic"])
@pytest.mark.parametrize("name", ["log_prob", "affine", "condition", "fit", "fit_known_mean"])
def test_first_with_structure(rng, name, structure):
    check(FIRST[1:], *along_a_line(rng, name, structure, problem(rng, (3,), 3)))


@pytest.mark.parametrize(
    ("name", "structure", "options"),
    [
        ("score_samples", "full", {"rows": 33}),
        ("posterior", "full", {"seen": thresholds.INFORMATION_COUNT}),
        ("posterior", "diagonal", {"seen": 2 * thresholds.INFORMATION_COUNT + 1}),
    ],
)
@pytest.mark.exhaustive
def test_first_beyond_a_threshold(rng, name, structure, options):
    check(FIRST[1:], *along_a_line(rng, name, structure, problem(rng, (2,), 2, **options)))


@pytest.mark.parametrize("name", ["logpdf", "posterior"])
def test_first_on_each_backend(backend, rng, name):
    check(FIRST[1:], *along_a_line(rng, name, "full", problem(rng, (3,), 2)))


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        ("logpdf", SECOND),
        ("score_samples", SECOND[::3]),
        ("posterior", SECOND[1:2]),
        ("condition", SECOND[2:3]),
        ("principal_axes", SECOND[:1]),
        ("fit", SECOND[1:2]),
    ],
)
@pytest.mark.exhaustive
def test_second(rng, name, modes):
    check(modes, *along_a_line(rng, name, "full", problem(rng, (2,), 2, rows=33)))


@pytest.mark.exhaustive
def test_second_under_scan_vmap_and_checkpoint(rng):
    ours, dense = along_a_line(rng, "logpdf", "full", problem(rng, (2,), 2))
    scales = np.array([[1.0, -0.5], [0.3, 0.7]])

    def looped(at):
        def step(total, scale):
            return total + jax.checkpoint(jax.vmap(ours))(at * scale).sum(), None

        return jax.lax.scan(step, 0.0, scales)[0]

    def summed(at):
        return sum(dense(at * scale) for scale in scales.flat)

    check(FIRST, looped, summed)
    check(SECOND[1::2], looped, summed)


@pytest.mark.parametrize("count", [3, 33])
@pytest.mark.exhaustive
def test_a_shared_covariance_has_a_gradient_for_each_point_and_one_for_all(rng, count):
    cov, x = oracle.covariances(rng, (), 3), rng.standard_normal((count, 3))
    pull = oracle.solve(cov, x)
    each = 0.5 * (pull[:, :, None] * pull[:, None] - np.linalg.inv(cov))

    def gradient(x):
        return jax.grad(lambda *a: jg.logpdf(x, *a).sum(), (0, 1))(np.zeros(3), cov)

    oracle.assert_close(jax.vmap(gradient)(x), (pull, each))
    oracle.assert_close(gradient(x), (pull.sum(0), each.sum(0)))


def test_no_points_give_a_gradient_of_zero():
    gradient = jax.grad(lambda cov: jg.logpdf(np.zeros((0, 2)), np.zeros(2), cov).sum())(np.eye(2))
    np.testing.assert_array_equal(gradient, np.zeros((2, 2)))


def test_hessian_in_the_point_is_minus_the_precision(rng):
    cov = oracle.covariances(rng, (), 3)
    hessian = jax.hessian(jg.Gaussian.from_cov(np.zeros(3), cov).log_prob)(np.ones(3))
    oracle.assert_close(hessian, -np.linalg.inv(cov))


def test_a_singular_image_has_the_derivative_of_its_covariance(rng):
    # The second row repeats the first, so a zero pivot stands above one that is not zero.
    matrix, weights = np.array([[1.0, 2], [2, 4], [0, 1]]), rng.standard_normal((3, 3))
    prior = jg.Gaussian.from_cov(np.zeros(2), np.eye(2))
    gradient = jax.grad(lambda a: (prior.affine(a).cov * weights).sum())(matrix)
    oracle.assert_close(gradient, (weights + weights.T) @ matrix)


@pytest.mark.exhaustive
def test_an_exact_observation_counts_once_in_the_gradient_however_often_it_is_repeated(rng):
    cov, row = oracle.covariances(rng, (), 3), rng.standard_normal((1, 3))

    def total(cov, count):
        sensor = jg.LinearGaussian(row.repeat(count, 0), jg.Gaussian.isotropic(np.zeros(count), 0))
        g = sensor.posterior(jg.Gaussian.from_cov(0, cov), np.ones(count)).gaussian
        return (g.mean**2).sum() + (g.cov**2).sum()

    def dense(cov):
        gain = cov @ row.T / (row @ cov @ row.T)
        return (gain**2).sum() + ((cov - gain @ row @ cov) ** 2).sum()

    wanted = jax.grad(dense)(cov)
    oracle.assert_close(jax.jit(jax.grad(total), static_argnums=1)(cov, 2), (wanted + wanted.T) / 2)


def test_a_failed_dataset_leaves_other_gradients_alone(rng):
    x = rng.standard_normal((3, 8, 2))
    spoilt = x.copy()
    spoilt[1, 4, 0] = np.nan

    @jax.jit
    @jax.grad
    def gradient(shift, x):
        fit = jg.fit(x + shift[None])
        return jnp.where(jnp.array([True, False, True]), fit.log_likelihood, 0).sum()

    shift = np.zeros((8, 2))
    np.testing.assert_array_equal(gradient(shift, spoilt), gradient(shift, x))
    assert np.abs(gradient(shift, x)).min() > 0


def test_a_masked_point_leaves_a_shared_gradient_alone():
    x, g = (
        np.array([[1, 2], [np.nan, 0], [3, 1]]),
        lambda mean: jg.Gaussian.from_cov(mean, np.eye(2)),
    )
    gradient = jax.grad(lambda mean: jnp.nansum(g(mean).log_prob(x)))(np.zeros(2))
    np.testing.assert_allclose(gradient, [4, 3])


def test_second_derivatives_where_the_factor_has_zeros():
    def corner(correlation):
        cov = jnp.array([[1, correlation], [correlation, 1]])
        return jg.Gaussian.from_cov(0, cov).cholesky[1, 1]

    def entry(variance, correlation):
        cov = jnp.array([[variance, correlation], [correlation, 1]])
        return jg.Gaussian.from_cov(0, cov).cholesky[1, 0]

    # These are sqrt(1 - r²) and r / sqrt(v).
    np.testing.assert_allclose(jax.hessian(corner)(0.0), -1, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(jax.grad(entry), 1)(1.0, 0.0), -0.5, rtol=1e-6)
