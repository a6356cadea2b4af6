"""Mixtures, and fitting them."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn.mixture import GaussianMixture
from test_missing import holey

import jaxgauss as jg
from jaxgauss import Gaussian, Mixture, Status
from jaxgauss.engine import thresholds

KINDS = {"full": "full", "tied": "tied", "diagonal": "diag", "isotropic": "spherical"}
quiet_fit = jax.jit(
    jg.fit_mixture,
    static_argnums=2,
    static_argnames=["covariance", "max_iter", "tol", "missing", "restarts"],
)


@pytest.fixture
def key():
    return jax.random.key(0)


def clusters(rng, batch, rows, size, count, gap=3):
    centres = gap * np.eye(count, size)[np.arange(rows) % count]
    return centres + rng.standard_normal((*batch, rows, size))


def test_a_mixture_against_the_dense_formulas(rng, key):
    weights, means = rng.dirichlet(np.ones(3), 2), 2 * rng.standard_normal((2, 3, 3))
    cov, x = oracle.covariances(rng, (2, 3), 3), rng.standard_normal((5, 2, 3))
    mixture = Mixture.from_weights(7 * weights, Gaussian.from_cov(means, cov))
    assert repr(mixture[0]) == "Mixture(3 full, batch_shape=(), dim=3, dtype=float32)"
    joint = np.log(weights) + oracle.logpdf(x[:, :, None], means, cov)
    oracle.assert_close(mixture.log_prob(x), logsumexp(joint, -1))
    oracle.assert_close(mixture.score_samples(x.swapaxes(0, 1)), logsumexp(joint, -1).T)
    oracle.assert_close(mixture.responsibilities(x), softmax(joint, -1))

    mean = np.einsum("bk,bki->bi", weights, means)
    second = np.einsum("bk,bkij->bij", weights, cov + means[..., None] * means[..., None, :])
    total = second - mean[..., None] * mean[:, None]
    oracle.assert_close((mixture.mean, mixture.cov), (mean, total))
    draws = np.asarray(mixture.sample(key, 10**5)).swapaxes(0, 1)
    assert_allclose(oracle.moments(draws)[1], total, atol=0.1)
    image = mixture.affine([[1, 2, 0]], [1])
    oracle.assert_close(
        (image.mean, image.cov), oracle.predict(mean, total, np.array([[1, 2, 0]]), 1, 0)
    )

    rest, part = mixture.condition([1], x[..., 1:2]), mixture.marginal([1])
    oracle.assert_close(
        rest.log_prob(x[..., ::2]) + part.log_prob(x[..., 1:2]), logsumexp(joint, -1)
    )
    filled = np.asarray(mixture.impute(np.where([False, True, False], x, np.nan)).mean)
    oracle.assert_close(filled[..., ::2], rest.mean)
    assert_array_equal(filled[..., 1], np.float32(x[..., 1]))


def test_many_points_are_scored_a_component_at_a_time(rng):
    x = rng.standard_normal((thresholds.MIXTURE_NUMBERS // 2 + 1, 1), np.float32)
    mixture = Mixture.from_weights([1, 3], Gaussian.isotropic([[0], [1]], 1))
    oracle.assert_close(mixture.log_prob(x)[-9:], mixture.log_prob(x[-9:]))


def test_a_weight_of_zero():
    def density(weights, means, x=1.0):
        return Mixture.from_weights(weights, Gaussian.isotropic(means[:, None], 1)).log_prob([x])

    point = np.array([0.0, 1]), np.array([0.0, 2])
    value, (by_weight, by_mean) = jax.value_and_grad(density, (0, 1))(*point)
    assert_allclose(value, -1.418939, rtol=1e-6)
    assert_allclose([by_weight, by_mean], [[0, 0], [0, -1]], atol=1e-6)
    assert density(*point, np.inf) == -np.inf
    with pytest.raises(ValueError, match="negative"):
        density([-1, 2], point[1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("covariance", "size"), [*((kind, 3) for kind in KINDS), ("full", 20), ("diagonal", 20)]
)
def test_step_for_step_with_scikit_learn(x64, rng, key, covariance, size):
    x, means, kind = (
        clusters(rng, (), 5000, size, 3),
        rng.standard_normal((3, size)),
        KINDS[covariance],
    )
    eye = np.eye(size)
    precisions = {"full": [eye] * 3, "tied": eye, "diag": np.ones((3, size)), "spherical": [1] * 3}[
        kind
    ]
    start = {"weights_init": np.ones(3) / 3, "means_init": means, "precisions_init": precisions}
    theirs = GaussianMixture(3, covariance_type=kind, max_iter=4, tol=0, reg_covar=0, **start).fit(
        x
    )
    init = Mixture.from_weights(np.ones(3), Gaussian.isotropic(means, 1))
    fit = quiet_fit(key, x, 3, covariance=covariance, init=init, max_iter=4, tol=0)
    assert (fit.iterations, fit.status) == (4, Status.NOT_CONVERGED)
    assert_allclose(fit.model.weights, theirs.weights_, rtol=1e-9)
    assert_allclose(fit.model.components.mean, theirs.means_, atol=1e-9)
    assert_allclose(fit.model.score_samples(x), theirs.score_samples(x), rtol=1e-9)
    assert_allclose([fit.bic, fit.aic], [theirs.bic(x), theirs.aic(x)], rtol=1e-9)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.exhaustive
def test_the_likelihood_never_falls_and_is_that_of_the_observed_entries(x64, rng, key, covariance):
    x = holey(rng, (), 90, 2) + 3 * (np.arange(90) % 2)[:, None]
    model, values = Mixture.from_weights([1, 1], Gaussian.isotropic(np.eye(2), 1)), []
    for _ in range(30):
        fit = quiet_fit(
            key, x, 2, covariance=covariance, init=model, max_iter=1, tol=0, missing="em"
        )
        model, values = fit.model, [*values, fit.log_likelihood]
    assert (np.diff(values) > 0).all()
    assert_allclose(values[-1], model.log_prob(x, observed=~np.isnan(x)).sum(), rtol=1e-10)


@pytest.mark.exhaustive
def test_one_component_with_holes_is_the_plain_estimate(rng, key):
    x = holey(rng, (), 60, 3)
    assert_allclose(
        jg.fit_mixture(key, x, 1, missing="em").model.cov,
        jg.fit(x, missing="em").model.cov,
        atol=2e-3,
    )


@pytest.mark.parametrize("covariance", KINDS)
def test_offsets_and_degenerate_data(rng, key, covariance):
    x = np.zeros((6, 9, 2), np.float32)
    x[0, 5:] = 10 + np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    x[1] = clusters(rng, (), 9, 2, 2, gap=30)
    x[2], x[3, :, 0], x[4] = x[1] + 10000, x[1, :, 0], 5
    x[5, 3] = np.nan
    fit = quiet_fit(key, x, 2, covariance=covariance)
    assert all(np.isfinite(leaf[:5]).all() for leaf in jax.tree.leaves(fit))
    assert_array_equal(
        np.asarray(fit.status)[[1, 2, 4, 5]], [0, 0, Status.COLLAPSED, Status.NON_FINITE]
    )
    weights, cov = np.asarray(fit.model.weights), np.asarray(fit.model.components.cov)
    assert_allclose(np.sort(weights[0]), [4 / 9, 5 / 9], rtol=1e-5)
    assert_allclose(cov[2], cov[1], atol=5e-3)
    if covariance != "tied":
        assert fit.status[0] == Status.COLLAPSED
        assert_allclose(cov[0, weights[0].argmin()], np.eye(2), atol=1e-4)
    one = jg.fit_mixture(key, np.float32([10000, 10001, 10002]), 1, covariance=covariance)
    assert_allclose(one.model.cov, 2 / 3, rtol=1e-5)


@pytest.mark.parametrize(("covariance", "size"), [("full", 2), ("diagonal", 12)])
def test_a_tight_cluster_is_left_alone(rng, key, covariance, size):
    tight = np.float32(5 + 1e-3 * rng.standard_normal((200, size)))
    fit = jg.fit_mixture(
        key,
        np.vstack([tight, np.float32(rng.standard_normal((200, size)))]),
        2,
        covariance=covariance,
    )
    assert_allclose(fit.model.components.variance.min(0), np.float64(tight).var(0), rtol=1e-3)


@pytest.mark.exhaustive
def test_each_dataset_of_a_ragged_batch_converges_as_it_would_alone(rng, key, capsys):
    x, weights = np.float32(clusters(rng, (40,), 120, 2, 2, gap=4)), rng.integers(0, 3, (40, 120))
    x[weights == 0] = np.nan
    fit = jg.fit_mixture(key, x, 2, weights=weights, restarts=2, progress=True)
    assert f"{fit.iterations.max() // 10}" in capsys.readouterr().err
    assert len(set(fit.iterations.tolist())) > 5
    alone = jg.fit_mixture(key, x[33].repeat(weights[33], 0), 2)
    assert_allclose(fit.bic[33], alone.bic, rtol=1e-5)


@pytest.mark.exhaustive
def test_restarts_prefer_a_fit_that_has_not_collapsed(rng, key):
    x = np.float32(clusters(rng, (60,), 30, 2, 3))
    once, often = (quiet_fit(key, x, 3, restarts=restarts) for restarts in (1, 8))
    collapsed = [np.count_nonzero(fit.status == int(Status.COLLAPSED)) for fit in (once, often)]
    assert collapsed[1] < collapsed[0]


@pytest.mark.parametrize("covariance", ["full", "isotropic"])
@pytest.mark.exhaustive
def test_gradients_against_finite_differences(x64, rng, key, covariance):
    x, line, mix = clusters(rng, (), 60, 2, 2), rng.standard_normal((60, 3)), rng.standard_normal(2)

    def outcome(step):
        weights = 1 + step * line[:, 2]
        fit = jg.fit_mixture(
            key, x + step * line[:, :2], 2, covariance=covariance, weights=weights, tol=1e-24
        )
        return fit.log_likelihood + (fit.model.weights * mix).sum() + fit.model.log_prob(mix)

    both = jax.jit(jax.value_and_grad(outcome))
    assert_allclose(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, rtol=1e-5)


@pytest.mark.exhaustive
def test_memory_grows_with_neither_components_nor_steps(key):
    def memory(count, steps):
        def likelihood(x):
            return jnp.sum(
                jg.fit_mixture(key, x, count, covariance="diagonal", max_iter=steps).model.mean
            )

        compiled = (
            jax.jit(jax.grad(likelihood))
            .lower(jax.ShapeDtypeStruct((10**6, 2), "float32"))
            .compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(200, 10**4) < 2 * memory(4, 10)


@pytest.mark.exhaustive
def test_an_empty_batch():
    fit = jg.fit_mixture(jax.random.key(0), np.zeros((2, 0, 9, 3)), 4, restarts=2)
    assert (fit.status.shape, fit.model.components.cov.shape) == ((2, 0), (2, 0, 4, 3, 3))
