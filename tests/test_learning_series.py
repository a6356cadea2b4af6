"""`fit_state_space`."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import series
from operations import build
from series import random_model
from statsmodels.datasets import nile
from test_state_space import local_level

import jaxgauss as jg

FLOW = nile.load_pandas().data["volume"].to_numpy()
NOISES = "transition_noise", "observation_noise"
slow = pytest.mark.exhaustive


def variances(model):
    return np.concatenate([model.observation.noise.variance, model.transition.noise.variance], -1)


def test_the_nile_beside_series_that_fail(capsys):
    gaps, huge = FLOW.copy(), FLOW.copy()
    gaps[20:40] = gaps[60:80] = np.nan
    huge[3] = np.inf
    z = np.float32([FLOW, gaps, np.nan * FLOW, huge, 0 * FLOW + 5, FLOW + 2e8])[..., None]
    with pytest.warns(jg.FitWarning, match="4 of 6"):
        fit = jg.fit_state_space(z, local_level(1000, 10_000, 1e30), progress=True)
    names = [jg.Status(own).name for own in fit.status.tolist()]
    assert names == ["OK", "OK", "EMPTY", "NON_FINITE", "COLLAPSED", "LOW_PRECISION"]
    np.testing.assert_allclose(variances(fit.model[:2]), [[15099, 1469], [17900, 685.8]], 4e-4)
    assert fit.iterations[0] != fit.iterations[1] and fit.count[:2].tolist() == [100, 60]
    assert fit.parameters == 2 and "steps" in capsys.readouterr().err


@slow
def test_a_variance_that_starts_far_too_small_is_not_taken_to_have_converged():
    fit = jg.fit_state_space(FLOW, local_level([100, 3e4], [1, 10], 1e30))
    np.testing.assert_allclose(variances(fit.model), [[15099, 1469]] * 2, 4e-4)


def _drawn(rng, structure, count=400):
    m = random_model(rng, 2, 4)
    noise = build(structure, m["offset"], m["noise"])
    if structure == "low_rank":
        noise = jg.Gaussian.low_rank(m["offset"], 1, rng.standard_normal((4, 1)))
    model = replace(series.ours(m), observation=jg.LinearGaussian(m["sensor"], noise))
    z = np.array(model.sample(jax.random.key(0), count).observations)
    return model, np.where(rng.random(z.shape) < 0.2, np.nan, z)


@slow
@pytest.mark.parametrize(
    ("structure", "learn"),
    [
        *((name, NOISES) for name in ("full", "diagonal", "isotropic", "low_rank")),
        ("full", ("transition_matrix", *NOISES)),
        ("diagonal", ("observation_matrix", "observation_noise")),
        ("full", ("observation_matrix",)),
    ],
)
def test_the_likelihood_is_flat_at_the_fit(rng, x64, structure, learn):
    start, z = _drawn(rng, structure)
    fit = jg.fit_state_space(z, start, learn=learn, tol=1e-8)
    assert fit.model.observation.noise.kind == structure
    assert fit.log_likelihood > start.log_likelihood(z)
    slope = jax.jit(jax.grad(jg.StateSpace.log_likelihood))(fit.model, z)
    for name in learn:
        link, part = name.split("_")
        own = getattr(getattr(slope, link), part)
        assert max(abs(a).max() for a in jax.tree.leaves(getattr(own, "structure", own))) < 1e-3


@slow
def test_every_step_gains_when_everything_is_learnt(rng):
    start, z = _drawn(rng, "full", 100)
    learn = (*NOISES, "transition_matrix", "observation_matrix", "initial")
    step = jax.jit(lambda model: jg.fit_state_space(z, model, learn=learn, max_iter=1))
    fits = [step(start)]
    for _ in range(6):
        fits.append(step(fits[-1].model))
    assert (np.diff([start.log_likelihood(z), *(fit.log_likelihood for fit in fits)]) > 0).all()
    first = start.smooth(z).states[0]
    np.testing.assert_allclose(fits[0].model.initial.cov, first.cov, atol=1e-5)
    np.testing.assert_allclose(fits[0].model.initial.mean, first.mean, atol=1e-5)


@slow
def test_the_fit_is_differentiable(x64):
    def noise(scale):
        model = jg.fit_state_space(scale * FLOW, local_level(1000.0, 1e4, 1e30)).model
        return model.transition.noise.variance[0]

    value, slope = jax.jit(jax.value_and_grad(noise))(1.0)
    np.testing.assert_allclose([value, slope], [1469.176, 2 * 1469.176], 1e-6)


def test_errors(rng):
    varying = series.ours(random_model(rng, 2, 1, times=9), ("transition", "observation"))
    with pytest.raises(ValueError, match="transition_noise varies over time"):
        jg.fit_state_space(np.zeros(9), varying)
    with pytest.raises(ValueError, match="each name in learn must be one of"):
        jg.fit_state_space(FLOW, local_level(1, 1), learn="noise")
