"""Input that float32 cannot hold gives the right answer, `LOW_PRECISION`, or an error."""

import warnings

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from operations import STRUCTURES, build
from scipy.stats import multivariate_normal

import jaxgauss as jg
from jaxgauss import Gaussian, LinearGaussian, Mixture, Moments, Status

NOW = 1.7e9
"""A timestamp that float32 holds exactly. Its neighbours there are 128 away."""
MEAN, COV = np.full(2, NOW), np.array([[100.0, 50], [50, 100]])
POINT = MEAN + np.array([30, -20])
KEY = jax.random.key(0)


def exact():
    return Gaussian.from_cov(MEAN, COV)


def small():
    return Gaussian.from_cov(np.zeros(2), COV)


def mixed():
    return Mixture.from_weights([1, 1], Gaussian.from_cov([MEAN, 0 * MEAN], COV))


def sensor(variance):
    return LinearGaussian(np.eye(2), Gaussian.isotropic([0, 0], variance))


def quietly(fit, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=jg.FitWarning):
        return fit(*arguments, **options)


LOSSY = {
    "from_cov": lambda: Gaussian.from_cov(POINT, COV),
    "from_cholesky": lambda: Gaussian.from_cholesky(POINT.tolist(), np.eye(2)),
    "diagonal": lambda: Gaussian.diagonal(POINT.astype(np.int64), [100, 100]),
    "log_prob": lambda: exact().log_prob(POINT),
    "int32": lambda: exact().log_prob(jax.numpy.asarray(POINT, np.int32)),
    "score_samples": lambda: exact().score_samples([MEAN, POINT]),
    "cdf": lambda: exact().cdf(POINT),
    "sample": lambda: exact().sample(KEY),
    "values": lambda: exact().condition([0], NOW + 30),
    "impute": lambda: exact().impute([NOW + 30, np.nan]),
    "overflow": lambda: Gaussian.from_cov([1e39, 0], COV),
    "variance overflow": lambda: Gaussian.diagonal([0, 0], [1e39, 1]),
    "variance underflow": lambda: Gaussian.diagonal([0, 0], [1e-50, 1]),
    "cov underflow": lambda: Gaussian.from_cov([0, 0], 1e-42 * COV),
    "logpdf underflow": lambda: jg.logpdf([0, 0], [0, 0], 1e-50 * COV),
    "values overflow": lambda: small().condition([0], 1e39),
    "narrow box": lambda: small().cdf([3 + 1e-8, 1], lower=[3, 0]),
}
RARER = {
    "from_precision": lambda: Gaussian.from_precision(POINT, np.linalg.inv(COV)),
    "isotropic": lambda: Gaussian.isotropic(NOW + 30, 100),
    "low_rank": lambda: Gaussian.low_rank(POINT, 50, np.ones((2, 1))),
    "from_parameters": lambda: Gaussian.from_parameters("isotropic", mean=POINT, variance=1.0),
    "singular": lambda: Gaussian.from_cov(POINT, np.ones((2, 2))),
    "whiten": lambda: exact().whiten(POINT),
    "observed": lambda: exact().log_prob(POINT, observed=[True, False]),
    "lower": lambda: exact().cdf([np.inf, np.inf], lower=POINT),
    "many points": lambda: jg.logpdf(np.tile(POINT, (9, 1)), MEAN, COV),
    "offset": lambda: small().affine(np.eye(2), POINT),
    "exact offset": lambda: Gaussian.from_cov([30, 0], COV).affine(np.eye(2), MEAN),
    "cancelling offset": lambda: exact().affine(np.eye(2), -POINT),
    "conditional mean": lambda: exact().condition([0], NOW + 128),
    "sample of a marginal": lambda: exact().marginal([1]).sample(KEY),
    "z": lambda: sensor(100).posterior(Gaussian.isotropic([0, 0], 1e20), POINT),
    "exact z": lambda: sensor(0).posterior(exact(), POINT),
    "predict": lambda: LinearGaussian(np.eye(2), exact()).predict(Gaussian.from_cov([30, 0], COV)),
    "responsibilities": lambda: mixed().responsibilities(POINT),
    "mixture values": lambda: mixed().condition([0], NOW + 30),
    "mixture offset": lambda: mixed().affine(np.eye(2), -POINT),
    "mixture sample": lambda: mixed().sample(KEY),
    "a mean that counts against a later pivot": lambda: Gaussian.from_cholesky(
        [1e6 + 0.03, 0], [[1000, 0], [1000, 0.01]]
    ),
    "a point on a narrow ridge": lambda: Gaussian.from_cholesky(
        [0, 0], [[1, 0], [1, 1e-7]]
    ).log_prob([1.3, 1.3 + 5e-8]),
    "a large batch": lambda: Gaussian.from_cov(np.r_[np.ones((10**4, 2)), [POINT]], COV),
}


@pytest.mark.parametrize(
    "name", [*LOSSY, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in RARER)]
)
def test_lost_digits_are_an_error(name):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        (LOSSY | RARER)[name]()


def test_differences_are_taken_before_rounding():
    assert_allclose(jg.logpdf(POINT, MEAN, COV), -18.966, atol=1e-3)
    assert_allclose(jax.jit(lambda cov: jg.logpdf(POINT, MEAN, cov))(COV), -18.966, atol=1e-3)
    assert_allclose(jax.jit(lambda mean: jg.logpdf(POINT, mean, COV))(MEAN), -18.966, atol=1e-3)
    assert_allclose(jg.gradient_check(POINT, NOW + 1, 10), [-16, -16, 1.082, 1.082], rtol=1e-5)


@pytest.mark.exhaustive
def test_under_a_transformation_only_the_member_at_fault_is_nan():
    def results(cov):
        both = np.stack([POINT, POINT - MEAN])
        wide = Gaussian.from_cov(0, 1e18 * cov)
        return (
            Gaussian.from_cov(both, cov).mean[:, 0],
            Gaussian.from_cov([MEAN, 0 * MEAN], cov).log_prob(both),
            Gaussian.from_cov([MEAN, 0 * MEAN], cov).sample(KEY)[:, 0],
            sensor(100).posterior(wide, both).gaussian.mean[:, 0],
        )

    assert_array_equal(np.isnan(jax.jit(results)(COV)), [[True, False]] * 4)


def test_exact_values_and_far_outliers_are_no_error():
    at_mean = multivariate_normal.logpdf(MEAN, MEAN, COV)
    assert_allclose(exact().log_prob(MEAN), at_mean, rtol=1e-6)
    for far in [0.1, 0.1], [1e15 + 1, NOW]:
        assert_allclose(exact().log_prob(far), multivariate_normal.logpdf(far, MEAN, COV), 1e-5)
    assert small().log_prob([1e300, 0.1]) == -np.inf
    assert exact().affine(np.eye(2), -MEAN).log_prob([0.1, 0.1]) > at_mean - 1e-3


@pytest.mark.exhaustive
def test_singular_and_smooth_covariances_are_no_error(rng):
    t = np.linspace(0, 8, 60)
    mean = 290 + np.sin(t)
    g = Gaussian.from_cov(mean, np.exp(-0.5 * (t[:, None] - t) ** 2))
    assert_allclose(g.sample(KEY, 2000).mean(0), mean, atol=0.1)
    assert_allclose(g.condition([0, 30], mean[[0, 30]]).mean, np.delete(mean, [0, 30]), atol=1e-3)
    line = Gaussian.from_cov([1000.1, 1000.1, 0.3], [[1, 1, 0], [1, 1, 0], [0, 0, 0]])
    assert_allclose(line.log_prob([1001.1, 1001.1, 0.3], allow_singular=True), -1.7655, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("structure", STRUCTURES)
def test_any_offset_is_right_or_refused(rng, structure):
    for power in np.arange(0, 9, 0.1):
        cov = oracle.restrict(oracle.covariances(rng, (), 3), structure)
        truth = build(structure, np.zeros(3), cov)
        lower = np.asarray(truth.cholesky, float)
        mean = 10**power * lower.diagonal() * rng.uniform(-1, 1, 3)
        gaps = rng.standard_normal((20, 3)) @ lower.T
        try:
            moved = Gaussian.from_parameters(truth.kind, **truth.parameters | {"mean": mean})
            scores = moved.log_prob(mean + gaps)
        except ValueError as error:
            assert "jax_enable_x64" in str(error)
            assert power > 5
        else:
            assert_allclose(scores, oracle.logpdf(gaps, np.zeros(3), lower @ lower.T), atol=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("noise", [1, 1e-3])
def test_a_fit_scores_its_rows_or_has_low_precision(rng, noise):
    powers = np.arange(0, 9, 0.1)
    x = rng.standard_normal((len(powers), 50, 2)) @ [[1, 1], [0, noise]]
    x[..., 0] += noise * 10 ** powers[:, None]
    fit = quietly(jg.fit, x)
    assert not fit.status[powers < 5].any()
    assert (fit.status[powers > 6.5] == Status.LOW_PRECISION).all()
    for i in np.flatnonzero(fit.status == Status.OK):
        expected = oracle.logpdf(x[i], *oracle.moments(x[i]))
        assert_allclose(fit.model[i].score_samples(x[i]), expected, atol=0.1)


FITS = {
    "fit": jg.fit,
    "moments": lambda x, weights=None, missing="flag", **options: (
        Moments.from_data(x[:9], None if weights is None else weights[:9], missing=missing)
        .merge(Moments.from_data(x[9:], None if weights is None else weights[9:], missing=missing))
        .fit(**options)
    ),
    "stream": lambda x, weights=None, **options: jg.fit_stream([[x, weights]], **options),
    "groups": lambda x, **options: jax.tree.map(
        lambda a: a[1], jg.fit_groups(x, np.ones(len(x), int), **options)
    ),
}
each_function = pytest.mark.parametrize(
    "name", ["fit", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in list(FITS)[1:])]
)


def rows(rng):
    return 1.3 * rng.standard_normal((1000, 2)) @ [[1, 1], [0, 3]]


@each_function
@pytest.mark.parametrize("place", [0, -1])
def test_the_origin_comes_from_rows_that_count(rng, name, place):
    x, weights = rows(rng), np.ones(1000)
    expected = oracle.moments(np.delete(x, place, 0))
    x[place] = np.nan, 99999999
    fits = [quietly(FITS[name], x, missing="drop")]
    x[place] = 99999999
    for weights[place] in 0, 1e-30:
        fits.append(quietly(FITS[name], x, weights=weights))
    for fit in fits:
        assert fit.status == Status.OK
        oracle.assert_close((fit.model.mean, fit.model.cov), expected)


@pytest.mark.exhaustive
def test_the_origin_under_traced_weights_and_labels(rng):
    x, labels = rows(rng), np.arange(1000) % 2
    x[labels == 0] += NOW
    fit = jax.jit(lambda weights: jg.fit(x, weights=weights))(np.float32([1 - labels, labels]))
    grouped = jax.jit(lambda labels: jg.fit_groups(x, labels, 2))(labels)
    for result in fit, grouped:
        assert_array_equal(result.status, [Status.LOW_PRECISION, Status.OK])
        oracle.assert_close(result.model.cov, np.stack([np.cov(x[i::2].T, ddof=0) for i in (0, 1)]))


@each_function
@pytest.mark.parametrize("scale", [1e-300, 1e-41, 1e-20, 1e37, 1e200])
def test_only_the_ratios_of_weights_set_the_model(rng, name, scale):
    x, weights = rows(rng), rng.uniform(0.1, 1, 1000)
    weights[:9] *= 1000
    fit = quietly(FITS[name], x, weights=scale * weights)
    assert fit.status == Status.OK
    expected = np.average(x, 0, weights), np.cov(x.T, aweights=weights, ddof=0)
    oracle.assert_close((fit.model.mean, fit.model.cov), expected)
    if scale == 1e-20:
        assert_allclose(fit.count, scale * weights.sum(), rtol=1e-5)
        likelihood = scale * weights @ oracle.logpdf(x, *expected)
        assert_allclose(fit.log_likelihood, likelihood, rtol=1e-5)


@pytest.mark.exhaustive
def test_each_dataset_has_its_own_scale_of_weights(rng):
    x, labels, scales = rows(rng), np.arange(1000) // 500, np.array([1e-50, 1])
    weights = rng.uniform(0.1, 1, (2, 500))
    expected = np.stack([np.cov(x[labels == i].T, aweights=weights[i]) for i in (0, 1)])
    weights *= scales[:, None]
    batched = jg.fit(x.reshape(2, 500, 2), weights=weights, ddof=1)
    grouped = jg.fit_groups(x, labels, weights=weights.ravel(), ddof=1)
    for fit in batched, grouped:
        oracle.assert_close(fit.model.cov, expected)


@each_function
def test_weights_that_add_up_to_one(rng, name):
    x, weights = rows(rng), rng.dirichlet(np.ones(1000))
    fit = quietly(FITS[name], x, weights=weights, ddof=1)
    oracle.assert_close(fit.model.cov, np.cov(x.T, aweights=weights))
    alone = quietly(FITS[name], x, weights=0.3 * (np.arange(1000) == 4), ddof=1)
    assert alone.status == Status.EMPTY


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"shrinkage": "oas"}) for name in FITS]
    + [(name, {"shrinkage": "ledoit_wolf"}) for name in ("fit", "groups")]
    + [("fit", {"missing": "em", "ddof": 1, "covariance": "diagonal"})],
)
def test_equal_weights_below_one_change_nothing(rng, name, options):
    x = rows(rng)[:20]
    plain, shared = jg.fit(x, **options), quietly(FITS[name], x, weights=[0.05] * 20, **options)
    oracle.assert_close((shared.model.cov, shared.shrinkage), (plain.model.cov, plain.shrinkage))


@each_function
@pytest.mark.parametrize("scale", [1e-60, 1e-38, 1e60])
def test_data_out_of_range(rng, name, scale):
    assert quietly(FITS[name], rows(rng) * [1, scale]).status == Status.LOW_PRECISION


@pytest.mark.exhaustive
def test_a_known_mean_missing_entries_and_squares_that_underflow(rng):
    x = rows(rng)
    assert quietly(jg.fit, x + NOW, mean=POINT).status == Status.LOW_PRECISION
    assert quietly(jg.fit, x + NOW, missing="em").status == Status.LOW_PRECISION
    whole = quietly(jg.fit, jax.numpy.asarray(np.round(x) + NOW, np.int32))
    oracle.assert_close(whole.model.cov, oracle.moments(np.round(x))[1])
    far = jg.fit(np.r_[[[np.nan, 1e8]], x], weights=np.r_[1e-30, np.ones(1000)], missing="em")
    oracle.assert_close(far.model.cov, oracle.moments(x)[1], units=100)
    assert quietly(FITS["groups"], np.float32(2e-19 * x)).status == Status.LOW_PRECISION


@pytest.mark.exhaustive
def test_each_component_of_a_mixture_is_judged(rng):
    x = 20 * rng.standard_normal((400, 1)) + 86400 * (np.arange(400)[:, None] % 2)
    fit = quietly(jg.fit_mixture, KEY, np.stack([x + NOW, x]), 2)
    assert_array_equal(fit.status, [Status.LOW_PRECISION, Status.OK])
    assert_allclose(fit.model[1].score_samples(x).sum(), fit.log_likelihood[1], rtol=1e-4)
    x[::2] = 3e6 + 0.1
    x[1::2] += 3e6
    collapsed = quietly(jg.fit_mixture, KEY, np.stack([x, x]), 2)
    assert_array_equal(collapsed.status, Status.COLLAPSED)
    assert np.isfinite(collapsed.model[0].score_samples(x)).all()


def test_a_mixture_keeps_weights_that_float32_cannot_hold():
    components = Gaussian.isotropic([[0], [20]], 1)
    for weights in [1, 1e-60], [1e-60, 1e-120], [1e200, 1e140]:
        logs = Mixture.from_weights(weights, components).log_weights
        assert_allclose(logs, [0, -60 * np.log(10)], rtol=1e-6)


@pytest.mark.exhaustive
def test_timestamps_in_a_design_matrix_are_refused():
    t = np.linspace(0, 600, 50)
    prior, noise = jg.Gaussian.diagonal([0, 0], [1e20, 1e2]), jg.Gaussian.isotropic(0 * t, 0.01)
    late, early = (jg.LinearGaussian(np.c_[1 + 0 * t, t + start], noise) for start in (1.7e9, 0))
    z = np.float32(20 + t / 120)
    with pytest.raises(ValueError, match=r"matrix .*jax_enable_x64"):
        late.posterior(prior, z)
    assert np.isnan(jax.jit(lambda z: late.posterior(prior, z).log_evidence)(z))
    for slope in (f := lambda z: early.posterior(prior, z).gaussian.mean[1]), jax.jit(f):
        assert_allclose(slope(z), 1 / 120, rtol=1e-4)


@pytest.mark.exhaustive
def test_numpys_covariance_of_a_constant_column_is_taken(rng):
    x = np.c_[rng.standard_normal((100, 2)), np.full(100, 0.1)]
    assert 0 < x.var(0)[2] < 1e-30
    for g in (
        jg.Gaussian.from_cov(x.mean(0), np.cov(x.T)),
        jg.Gaussian.diagonal(x.mean(0), x.var(0)),
    ):
        assert g.variance[2] == 0
        assert np.isfinite(g.log_prob(x, allow_singular=True)).all()


@pytest.mark.exhaustive
def test_differences_of_limits_and_of_logits_are_taken_before_rounding():
    g = jg.Gaussian.isotropic([170], 100)
    assert_allclose(
        g.cdf([180.001], lower=[180.0]), 1e-4 * np.exp(-0.50005) / (2 * np.pi) ** 0.5, 1e-5
    )
    mixture = jg.Mixture.from_logits([1e8, 1e8 + 1], jg.Gaussian.isotropic([[0], [1]], 1))
    assert_allclose(mixture.weights, np.array([1, np.e]) / (1 + np.e), rtol=1e-6)
