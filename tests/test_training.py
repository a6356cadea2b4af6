"""Models as parameters: gradients in the pytrees themselves, and log-weights."""

import jax
import jax.numpy as jnp
import numpy as np
import operations
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxgauss as jg
from jaxgauss import Gaussian, Mixture

KINDS = ["full", "diagonal", "isotropic", "low_rank"]


def test_the_factor_has_no_gradient_above_its_diagonal():
    slope = jax.grad(lambda g: g.log_prob([1, 2]))(Gaussian.from_cov([0, 0], np.eye(2)))
    assert_allclose(slope.structure.lower, [[0, 0], [2, 3]], atol=1e-6)


MATRIX, X = np.arange(8.0).reshape(2, 4) ** 2 / 20, np.array([1, -0.5, 0.3, 2])


def parts(g):
    return g.mean, g.cov, g.variance


def updates(g):
    sensor = jg.LinearGaussian(MATRIX, g.marginal([0, 1]))
    posterior, evidence = sensor.posterior(g, X[:2])
    derived = [posterior, sensor.predict(g), g.condition([2], X[:1]), g.marginal([3, 1])]
    return evidence, [parts(part) for part in derived]


def others(g):
    unit = Gaussian.isotropic(X, 1)
    distances = jg.kl_divergence(g, unit), jg.wasserstein(g, unit)
    masked = g.log_prob(X, observed=X > 0), parts(g.impute([1, np.nan, 2, np.nan]))
    return distances, masked, g.precision, g.principal_axes().variances


def scores(g):
    return g.log_prob(X), g.mahalanobis_squared(X), g.entropy(), g.cholesky, parts(g)


def any_leaves(rng, kind):
    """A Gaussian whose leaves are random numbers of either sign, and its covariance."""
    start = operations.build(kind, np.zeros(4), np.eye(4))
    g = jax.tree.map(lambda a: -rng.uniform(0.5, 1, a.shape), start)
    g = jax.tree.map(lambda a: a * rng.choice([-1, 1], a.shape) if a.ndim else a, g)
    if kind == "full":
        return g, np.tril(g.structure.lower) @ np.tril(g.structure.lower).T
    loadings = getattr(g.structure, "loadings", np.zeros((4, 1)))
    return g, g.structure.scale**2 * np.eye(4) + loadings @ loadings.T


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "use"), [*((kind, scores) for kind in KINDS), ("full", updates), ("full", others)]
)
def test_any_leaves_are_a_gaussian_with_true_gradients(rng, x64, kind, use):
    (g, cov), flat = any_leaves(rng, kind), lambda g: ravel_pytree(use(g))[0]
    expected = flat(Gaussian.from_cholesky(g.mean, np.linalg.cholesky(cov)))
    assert_allclose(flat(g), expected, atol=1e-9)

    def drawn(g):
        return jnp.concatenate([flat(g), g.whiten(X), g.sample(jax.random.key(0))])

    weights = rng.standard_normal(len(drawn(g)))
    line = jax.tree.map(lambda a: rng.normal(size=a.shape), g)
    slope = jax.grad(lambda g: drawn(g) @ weights)(g)
    ends = [drawn(jax.tree.map(lambda a, d, h=h: a + h * d, g, line)) for h in (1e-6, -1e-6)]
    expected = (ends[0] - ends[1]) @ weights / 2e-6
    assert_allclose(ravel_pytree(slope)[0] @ ravel_pytree(line)[0], expected, rtol=1e-6)


def test_a_weight_that_underflows_between_two_conditionals():
    mixture = Mixture.from_weights([1, 1], Gaussian.isotropic([[0, 0, 0], [15, 30, 5]], 1))
    assert_allclose(mixture.condition([0], [0]).condition([0], [30]).mean, [5], rtol=1e-6)


def test_logits_keep_a_tiny_weight_and_its_gradient():
    components = Gaussian.isotropic([[0], [20]], 1)
    value, slope = jax.value_and_grad(lambda a: Mixture.from_logits(a, components).log_prob([20]))(
        np.float32([0, -90])
    )
    assert_allclose(value, -90 + stats.norm.logpdf(0), rtol=1e-6)
    assert_allclose(slope, [-1, 1], atol=1e-6)


def test_logits_may_be_minus_infinity_but_not_nan():
    components = Gaussian.isotropic([[0], [2]], 1)
    score = jax.value_and_grad(lambda a: Mixture.from_logits(a, components).log_prob([1]))
    value, slope = score(np.float32([-np.inf, 3]))
    assert_allclose([value, *slope], [stats.norm.logpdf(1), 0, 0], atol=1e-6)
    for logits in [[np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]]:
        with pytest.raises(ValueError, match=r"logits .* at batch position 1"):
            Mixture.from_logits([[0, 0], logits], components)


@pytest.mark.exhaustive
def test_a_weight_of_zero_keeps_its_gradient_through_a_conditional():
    components = Gaussian.isotropic([[0, 0], [1, 2]], 1)

    def mean(weights):
        return Mixture.from_weights(weights, components).condition([0], [0.25]).mean[0]

    ratio = stats.norm.pdf(0.25) / stats.norm.pdf(0.75)
    assert_allclose(jax.grad(mean)(np.float32([0, 1])), [-2 * ratio, 0], atol=1e-5)


def trained(model, x, steps=1500):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def step(state, _):
        slope = jax.grad(lambda model: -model.score_samples(x).mean())(state[0])
        change, memory = optimiser.update(slope, state[1])
        return (optax.apply_updates(state[0], change), memory), None

    with jax.numpy_dtype_promotion("standard"):  # for Optax
        return jax.lax.scan(step, (model, optimiser.init(model)), length=steps)[0][0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_an_optimiser_finds_the_fit(rng, kind):
    # The steps are larger than the spreads, so the scales pass through zero.
    x = np.float32(0.05 * rng.standard_normal((200, 3)) @ (np.eye(3) + 0.5))
    start = operations.build(kind, np.zeros(3, np.float32), np.float32(np.eye(3) + 0.1))
    best = jg.fit(x, covariance="full" if kind == "low_rank" else kind).model
    assert_allclose(trained(start, x, 4000).cov, best.cov, atol=1e-4)


@pytest.mark.exhaustive
def test_a_trained_mixture_stays_normalised(rng):
    x = np.float32(rng.standard_normal((400, 1)) + 10 * (np.arange(400) < 100)[:, None])
    model = trained(Mixture.from_logits([0, 0], Gaussian.diagonal([[1], [8]], [[1], [1]])), x)
    assert_allclose(model.weights, [0.75, 0.25], atol=1e-3)
    parts = stats.norm(model.components.mean[:, 0], model.components.variance[:, 0] ** 0.5)
    assert_allclose(
        model.score_samples(x), special.logsumexp(parts.logpdf(x), 1, b=[0.75, 0.25]), atol=5e-3
    )
