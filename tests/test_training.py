"""Models as parameters: gradients in the pytrees themselves, and log-weights."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxgauss import Gaussian, Mixture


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
def test_a_trained_mixture_stays_normalised(rng):
    x = np.float32(rng.standard_normal((400, 1)) + 10 * (np.arange(400) < 100)[:, None])
    model = trained(Mixture.from_logits([0, 0], Gaussian.diagonal([[1], [8]], [[1], [1]])), x)
    assert_allclose(model.weights, [0.75, 0.25], atol=1e-3)
    parts = stats.norm(model.components.mean[:, 0], model.components.variance[:, 0] ** 0.5)
    assert_allclose(
        model.score_samples(x), special.logsumexp(parts.logpdf(x), 1, b=[0.75, 0.25]), atol=5e-3
    )
