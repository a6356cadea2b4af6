"""`StateSpace`, against statsmodels and 150 digits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
import series
from operations import build, problem
from scipy.linalg import block_diag
from series import plain, random_model, with_gaps
from statsmodels.datasets import nile

import jaxgauss as jg

BOTH = "transition", "observation"
slow = pytest.mark.exhaustive


def agree(model, z, wanted, tolerance=1e-4, skip=0):
    """The first `skip` filtered states may still be diffuse."""
    for name, own in wanted.items():
        *moments, likelihood = series.errors(getattr(model, name)(z), own)
        assert max(a[skip * (name == "filter") :].max() for a in moments) < tolerance, name
        assert likelihood < tolerance * len(z), name


def test_gaps(rng, dtype):
    m, z = random_model(rng, 3, 2), with_gaps(rng, (30, 2)).astype(dtype)
    z[7] = np.nan
    agree(series.ours(m), z, series.statsmodels(m, z), 1000 * np.finfo(dtype).eps)


@slow
def test_each_backend(backend, rng):
    m, z = random_model(rng, 2, 3), with_gaps(rng, (12, 3))
    agree(series.ours(m), z, series.statsmodels(m, z))


@slow
@pytest.mark.parametrize(("size", "seen"), [(1, 1), (12, 9), (20, 1)])
def test_other_sizes(rng, size, seen):
    m, z = random_model(rng, size, seen), with_gaps(rng, (12, seen))
    agree(series.ours(m), z, series.statsmodels(m, z))


@slow
def test_parts_that_vary(rng):
    m, z = random_model(rng, 3, 2, times=20), with_gaps(rng, (20, 2))
    agree(series.ours(m, BOTH), z, wanted := series.statsmodels(m, z))
    shorter = m | {name: m[name][:-1] for name in ("transition", "drift", "motion")}
    agree(series.ours(shorter, BOTH), z, wanted)
    m |= {name: m[name][0] for name in ("transition", "drift", "motion", "noise")}
    agree(series.ours(m, "observation"), z, series.statsmodels(m, z))


@slow
@pytest.mark.parametrize("slope", [0.1, 0.5, -0.9])
def test_a_moving_average_that_is_observed_exactly(rng, slope):
    m = plain([[0.6, 1], [0, 0]], np.outer([1, slope], [1, slope]), [1, 0], 0, 3 * np.eye(2))
    z = rng.standard_normal((80, 1))
    for name, (mean, cov, likelihood) in series.exact(m, z).items():
        states, found = getattr(series.ours(m), name)(z)
        oracle.assert_close((states.mean, states.cov, found), (mean, cov, likelihood), 100)


SEASONS = np.zeros((5, 5))
SEASONS[:2, :2], SEASONS[2, 2:], SEASONS[3:, 2:4] = [[1, 1], [0, 1]], -1, np.eye(2)
DIFFUSE = {
    "trend": ([[1, 1], [0, 1]], np.diag([0.5, 0.01]), [1, 0]),
    "line": ([[1, 1], [0, 1]], np.zeros((2, 2)), [1, 0]),
    "unidentified": (np.eye(2), np.diag([0.5, 0.01]), [1, 0.3]),
    "cycle": ([[0.8, 0.5], [-0.5, 0.8]], np.eye(2), [0.7, 0.3]),
    "seasons": (SEASONS, np.diag([0.5, 0.01, 0.1, 0, 0]), [1, 0, 1, 0, 0]),
}


@pytest.mark.parametrize("variance", [1e7, 1e16, 1e30])
@pytest.mark.parametrize(
    "name", ["trend", *(pytest.param(n, marks=slow) for n in list(DIFFUSE)[1:])]
)
def test_diffuse_priors(rng, name, variance):
    m = plain(*DIFFUSE[name], 1, variance * np.eye(len(DIFFUSE[name][2])))
    z = rng.standard_normal((30, 1)).cumsum(0)
    z[1] = np.nan
    agree(series.ours(m), z, series.exact(m, z), 3e-4, skip=7)


@slow
@pytest.mark.parametrize("gaps", [[3, 5], [0, 4, 8, 9], [2, 3, 4, 11, 14]])
@pytest.mark.parametrize("kind", ["dummies", "harmonics"])
def test_gaps_before_a_diffuse_prior_is_resolved(rng, kind, gaps):
    """Some later observations then see none of the directions that are still diffuse."""
    cosines, sines = (f(np.pi * np.arange(1, 6) / 6) for f in (np.cos, np.sin))
    turns = [[[c, s], [-s, c]] for c, s in zip(cosines, sines, strict=True)]
    seasons, sensor = block_diag(*turns), np.tile([1, 0], 5)
    if kind == "dummies":
        seasons, sensor = np.r_[-np.ones((1, 11)), np.eye(10, 11)], np.eye(11)[0]
    matrix, motion = block_diag([[1, 1], [0, 1]], seasons), np.diag(np.r_[0.5, 0.01, sensor / 9])
    m = plain(matrix, motion, np.r_[1, 0, sensor], 1, 1e14 * np.eye(len(matrix)))
    z = rng.standard_normal((32, 1)).cumsum(0)
    z[gaps] = np.nan
    # The rounding of the matrix itself would show in an exact filter from 1e30.
    lost = len(matrix) * np.log(1e8)
    wanted = {name: (*own[:2], own[2] - lost) for name, own in series.exact(m, z).items()}
    agree(series.ours(m | {"cov": 1e16 * m["cov"]}), z, wanted, 3e-4, skip=30)


@slow
@pytest.mark.parametrize("variance", [1, 1e30])
def test_gradients_of_draws_and_of_one_posterior_under_a_wide_prior(variance):
    prior, z = jg.Gaussian.isotropic([0, 0], variance), np.array([1.0, 2, 4, 3, 5])

    def results(t):
        motion = jg.LinearGaussian([[1, 1], [0, 0.9 + t]], jg.Gaussian.diagonal([0, 0], [0.5, 0.2]))
        rows = jnp.array([[1, 0.3], [-0.5, 0.8], [0.2, 0.1]]) + t
        one, three = (
            jg.LinearGaussian(rows[:q], jg.Gaussian.isotropic([0] * q, 1 + t)) for q in (1, 3)
        )
        g, evidence = three.posterior(prior, z[:3])
        path = jg.StateSpace(prior, motion, one).sample_posterior(jax.random.key(0), z)
        return jnp.stack([*path[::2].sum(1), g.mean.sum(), g.cov.sum(), evidence])

    results = jax.jit(results)
    slope = (results(0.004) - results(-0.004)) / 0.008
    np.testing.assert_allclose(jax.jit(jax.jacrev(results))(0.0), slope, 2e-3, 2e-3)


def local_level(drift, noise, prior=1e7):
    link = (jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], own)) for own in (drift, noise))
    return jg.StateSpace(jg.Gaussian.isotropic([0], prior), *link)


def test_the_nile():
    flow = nile.load_pandas().data["volume"]
    np.testing.assert_allclose(
        local_level(1469.1, 15099).log_likelihood(flow), -641.5856, atol=1e-4
    )


@slow
def test_a_million_steps_in_float32(rng):
    m = plain([[1, 1], [0, 0.9]], np.diag([0.01, 1e-4]), [1, 0], 1, np.eye(2))
    z = np.array(series.ours(m).sample(jax.random.key(0), 10**6).observations)
    z[::7] = np.nan
    wanted = series.statsmodels(m, z)
    agree(series.ours(m), z, wanted, 5e-3)
    np.testing.assert_allclose(series.ours(m).log_likelihood(z), wanted["filter"][2], 1e-6)


def test_series_share_covariances_and_a_bad_one_harms_no_other(rng):
    m, z = random_model(rng, 3, 2), rng.standard_normal((19, 30, 2), np.float32)
    model, z[:, 4, 1] = series.ours(m), np.nan
    together = model.filter(z)
    assert together.states.parameters["lower"].shape == (1, 30, 3, 3)
    z[3, 9], z[5, 2] = np.inf, np.nan
    apart, good = model.filter(z), np.delete(np.arange(19), [3, 5])
    assert not np.isfinite(apart.log_likelihood[3])
    oracle.assert_close(*((g.mean[good], g.cov[good]) for g, _ in (apart, together)), 10)
    oracle.assert_close(apart.log_likelihood[5], series.statsmodels(m, z[5])["filter"][2])


@slow
@pytest.mark.parametrize("share", [0, 0.2])
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: f])
def test_a_batch_of_models_against_a_batch_of_series(rng, transform, share):
    m, z = random_model(rng, 2, 2, (3,)), with_gaps(rng, (4, 1, 10, 2), share)
    model = series.ours(m)
    found = transform(model.smooth)(z)
    assert found.states.batch_shape == (4, 3, 10) and model[1].batch_shape == ()
    wanted = series.statsmodels({name: a[1] for name, a in m.items()}, z[2, 0])["smooth"]
    oracle.assert_close((found.states[2, 1].mean, found.states[2, 1].cov), wanted[:2])
    oracle.assert_close(model[1].log_likelihood(z[2, 0]), wanted[2])


@slow
@pytest.mark.parametrize("batch", [(), (50,)])
def test_the_likelihood_takes_no_memory_for_each_time(rng, batch):
    model = series.ours(random_model(rng, 3, 2, batch))

    def working(count):
        z = jax.ShapeDtypeStruct((50, count, 2), np.float32)
        compiled = jax.jit(jg.StateSpace.log_likelihood).lower(model, z).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert working(100_000) < 2 * working(1000) + 10**6


@slow
@pytest.mark.parametrize(("name", "size", "share"), [("filter", 4, 0.2), ("smooth", 2, 0)])
def test_derivatives_in_every_parameter(rng, x64, name, size, share):
    (m, direction), z = (
        (random_model(rng, size, 2) for _ in range(2)),
        with_gaps(rng, (3, 9, 2), share),
    )

    def moved(t):
        return jax.tree.map(lambda a, b: a + t * b, m, direction), z + t

    def ours(t):
        own, z = moved(t)
        states, likelihood = getattr(series.ours(own), name)(z)
        return (states.mean**2).sum() + (states.cov**2).sum() + likelihood.sum()

    def theirs(t):
        own, z = moved(t)
        found = (series.statsmodels(own, one)[name] for one in z)
        return sum((mean**2).sum() + (cov**2).sum() + total for mean, cov, total in found)

    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(ours), (t,), (1.0,)))(0.0)
    left, middle, right = map(theirs, (-1e-4, 0, 1e-4))
    np.testing.assert_allclose(slope, (right - left) / 2e-4, 1e-6)
    np.testing.assert_allclose(curvature, (right - 2 * middle + left) / 1e-8, 1e-4)


@slow
@pytest.mark.parametrize("kind", ["moving average", "diffuse"])
def test_gradients_of_hard_models_in_float32(rng, kind):
    z = rng.standard_normal((60, 1))

    def parts(t):
        if kind == "diffuse":
            return [[1, 1], [0, 0.9 + t]], [[1 + t, 0], [0, 0.1]], 1 + t, 1e15
        return [[0.6 + t, 1], [0, 0]], [[1 + t, 0], [0.5 - t, 0]], 0.0, 2.0

    def ours(t):
        matrix, lower, noise, prior = map(jnp.array, parts(t))
        return jg.StateSpace(
            jg.Gaussian.isotropic(np.zeros(2), prior**2),
            jg.LinearGaussian(matrix, jg.Gaussian.from_cholesky(0, lower)),
            jg.LinearGaussian([[1, 0]], jg.Gaussian.isotropic([0], noise)),
        ).log_likelihood(z)

    def exact(t):
        matrix, lower, noise, prior = map(np.array, parts(t))
        m = plain(matrix, lower @ lower.T, [1, 0], noise, prior**2 * np.eye(2))
        return series.exact(m, z)["filter"][2]

    np.testing.assert_allclose(
        jax.jit(jax.grad(ours))(0.0), (exact(1e-6) - exact(-1e-6)) / 2e-6, 1e-4
    )


def test_forecasts_are_a_filter_without_data(rng):
    m, z = random_model(rng, 3, 2), with_gaps(rng, (30, 2))
    z[24:], model = np.nan, series.ours(m)
    ahead = model.forecast(model.filter(z).states[23], 6)
    mean, cov, _ = series.statsmodels(m, z)["filter"]
    oracle.assert_close((ahead.mean, ahead.cov), (mean[24:], cov[24:]))


@slow
def test_samples_have_the_right_moments(rng):
    m, z, key = random_model(rng, 2, 1), with_gaps(rng, (5, 1)), jax.random.key(0)
    model, count = series.ours(m), 40_000
    drawn = model.sample(key, 5, count)
    for paths, data in [(drawn.states, np.nan * z), (model.sample_posterior(key, z, count), z)]:
        found = oracle.moments(np.asarray(paths, float).swapaxes(0, 1))
        mean, cov, _ = series.statsmodels(m, data)["smooth"]
        np.testing.assert_allclose(found[0], mean, atol=0.03 * cov.max() ** 0.5)
        np.testing.assert_allclose(found[1], cov, atol=0.03 * cov.max())
    # Paths whose steps were wrongly linked would not have the model's own entropy.
    spread = model.log_likelihood(drawn.observations)
    peak = model.log_likelihood(np.asarray(drawn.observations).mean(0))
    np.testing.assert_allclose(peak - spread.mean(), 2.5, atol=0.04)
    fixed = series.ours(m | {"motion": 0 * m["motion"]}).sample_posterior(key, z)
    oracle.assert_close(fixed[1:], np.asarray(fixed[:-1]) @ m["transition"].T + m["drift"])


@slow
def test_frames_are_matched_by_name(rng):
    m, z = random_model(rng, 2, 2), with_gaps(rng, (9, 2))
    model = series.ours(m)
    sensor = replace(model.observation, noise=model.observation.noise.with_columns(["a", "b"]))
    named = jg.StateSpace(model.initial.with_columns(["u", "v"]), model.transition, sensor)
    found = named.smooth(pd.DataFrame(z, columns=["a", "b"])[["b", "a"]])
    assert found.states.columns == ("u", "v")
    np.testing.assert_array_equal(found.states.mean, model.smooth(z).states.mean)


@slow
def test_no_times_and_no_series():
    model = local_level(1, 1)
    assert model.smooth(np.zeros((3, 0, 1))).states.batch_shape == (3, 0)
    assert model.log_likelihood(np.zeros((0, 1))) == 0
    assert model.filter(np.zeros((0, 4, 1))).states.batch_shape == (0, 4)


def test_wrong_input_says_which_axis_is_which(rng):
    many, varying = series.ours(random_model(rng, 3, 2, (7,))), random_model(rng, 3, 2, times=7)
    for model, shape, words in [
        (many, (30, 7, 2), "the series, then time"),
        (many, (7, 2, 30), "the series, then time"),
        (series.ours(varying, BOTH), (7, 30, 2), "varies over 7 times.*z has 30 times"),
        (local_level(1, 1), (7, 30), r"z\[\.\.\., None\]"),
        (replace(many, transition=many.observation), (7, 30, 2), "transition's matrix must have"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.filter(np.zeros(shape))
    with pytest.raises(ValueError, match="each name in varying"):
        replace(many, varying=["initial"])
    with pytest.raises(ValueError, match="z needs more digits than float32"):
        local_level(1, 1, 1e30).filter(1.7e9 + rng.standard_normal(30))


@pytest.mark.parametrize(("structure", "seen"), [("full", 3), ("diagonal", 40), ("low_rank", 3)])
def test_a_posterior_from_part_of_an_observation(rng, structure, seen):
    a, mask = problem(rng, (4,), 2, seen=seen), rng.random((4, seen)) < 0.6
    mask[0], noise = False, build(structure, a["offset"], a["noise"])
    prior, sensor = build("full", a["mean"], a["cov"]), jg.LinearGaussian(a["matrix"], noise)
    g, evidence = sensor.posterior(prior, np.where(mask, a["z"], np.nan), observed=mask)
    for i, own in enumerate(mask):
        m = plain(np.eye(2), np.eye(2), a["matrix"][i], noise.cov[i], a["cov"][i])
        m |= {"mean": a["mean"][i], "offset": a["offset"][i]}
        mean, cov, total = series.statsmodels(m, np.where(own, a["z"][i], np.nan)[None])["filter"]
        oracle.assert_close((g.mean[i], g.cov[i]), (mean[0], cov[0]))
        np.testing.assert_allclose(evidence[i], total, 1e-5, 1e-5)


def test_the_reverse_gives_every_posterior(rng):
    m, z = random_model(rng, 3, 2), rng.standard_normal((5, 2))
    model = series.ours(m)
    back, (wanted, _) = (
        model.observation.reverse(model.initial),
        model.observation.posterior(model.initial, z),
    )
    found = back.predict(jg.Gaussian.isotropic(z, 0))
    oracle.assert_close((found.mean, found.cov), (wanted.mean, wanted.cov))
    prior = back.predict(model.observation.predict(model.initial))
    oracle.assert_close((prior.mean, prior.cov), (m["mean"], m["cov"]))
