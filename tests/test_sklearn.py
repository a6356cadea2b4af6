"""The scikit-learn estimator, against scikit-learn's own."""

import contextlib
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture as Reference
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxgauss as jg
from jaxgauss.sklearn import GaussianMixture, held_out, layout
from jaxgauss.sklearn.table import Table

exhaustive = pytest.mark.exhaustive
KINDS = ["full", *(pytest.param(kind, marks=exhaustive) for kind in ("tied", "diag", "spherical"))]
FITTED = ["weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"]
FITTED += ["converged_", "n_iter_", "lower_bound_", "n_features_in_"]


@pytest.fixture
def x(rng):
    near, far = rng.normal(size=(130, 2)), rng.normal(size=(70, 2)) @ [[1, 0.6], [0, 0.5]]
    return rng.permutation(np.concatenate([near, far + np.array([3, 2])]) + 10)


def assert_same_fit(ours, theirs, rtol=1e-7):
    for name in FITTED:
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name)), name
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol, 1e-12, err_msg=name)


def test_arguments_are_those_of_scikit_learn():
    assert GaussianMixture().get_params() == Reference().get_params() | {"reg_covar": None}


@pytest.mark.parametrize("reg_covar", [0, 1e-6, 0.3])
@pytest.mark.parametrize("kind", KINDS)
def test_an_explicit_reg_covar_reproduces_scikit_learn(x, kind, reg_covar):
    options = {"covariance_type": kind, "reg_covar": reg_covar, "random_state": 0, "tol": 1e-4}
    ours, theirs = GaussianMixture(2, **options), Reference(2, **options)
    assert_array_equal(ours.fit_predict(x), theirs.fit_predict(x))
    assert_same_fit(ours, theirs)
    assert_allclose(ours.lower_bounds_, theirs.lower_bounds_, 1e-9)
    for method in ["predict_proba", "score_samples", "score", "bic", "aic"]:
        assert_allclose(getattr(ours, method)(x[:50]), getattr(theirs, method)(x[:50]), 1e-7)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("method", ["k-means++", "random", "random_from_data"])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_starts(x, kind, method):
    options = {"init_params": method, "n_init": 3, "reg_covar": 1e-6, "random_state": 1}
    options["covariance_type"] = kind
    assert_same_fit(GaussianMixture(2, **options).fit(x), Reference(2, **options).fit(x))


@pytest.mark.parametrize("names", ["weights", "means", "precisions", "weights means precisions"])
@pytest.mark.parametrize("kind", KINDS)
def test_given_parameters(x, kind, names):
    options = {"covariance_type": kind, "reg_covar": 1e-6, "random_state": 0}
    other = Reference(2, **options).fit(x[:40])
    options |= {f"{name}_init": getattr(other, f"{name}_").tolist() for name in names.split()}
    assert_same_fit(GaussianMixture(2, **options).fit(x), Reference(2, **options).fit(x))


def test_warm_start_and_no_steps(x):
    options = {"reg_covar": 1e-6, "random_state": 0, "warm_start": True, "max_iter": 0}
    ours, theirs = GaussianMixture(2, **options), Reference(2, **options)
    assert_same_fit(ours.fit(x), theirs.fit(x))
    for model in ours, theirs:
        with pytest.warns(ConvergenceWarning):
            model.set_params(max_iter=1).fit(x)
        model.set_params(max_iter=100).fit(x)
    assert_same_fit(ours, theirs)
    with pytest.raises(ValueError, match="warm_start needs"):
        ours.set_params(n_components=3).fit(x)


def test_sample_weight_repeats_rows(x, rng):
    counts = rng.integers(0, 4, len(x))
    options = {"weights_init": [0.5, 0.5], "means_init": x[:2], "reg_covar": 0.01}
    options["precisions_init"] = [np.eye(2)] * 2
    repeated, spoilt = x.repeat(counts, 0), np.where(counts[:, None] == 0, 1e200, x)
    ours = GaussianMixture(2, **options).fit(spoilt, sample_weight=counts)
    theirs = Reference(2, **options).fit(repeated)
    assert_same_fit(ours, theirs)
    for method in ["score", "bic", "aic"]:
        found = getattr(ours, method)(spoilt, sample_weight=counts)
        assert_allclose(found, getattr(theirs, method)(repeated))


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_default_does_not_depend_on_units(x, scale):
    plain = GaussianMixture(2, random_state=0).fit(x)
    scaled = GaussianMixture(2, random_state=0).fit(x * [scale, 1])
    assert_allclose(scaled.predict_proba(x * [scale, 1]), plain.predict_proba(x), atol=1e-9)
    exact = Reference(2, reg_covar=0, random_state=0).fit(x)
    assert_allclose(scaled.score(x * [scale, 1]) + np.log(scale), exact.score(x), atol=2e-3)
    assert not scaled.reg_covar_.any()


def two_clusters(rng, rows=400):
    return rng.normal(size=(rows, 2)) + [8, 0] * (np.arange(rows)[:, None] % 2)


@pytest.mark.parametrize("precision", [np.float64, np.float32])
@pytest.mark.parametrize("outlier", [1e4, 1e7, 1e12])
def test_an_outlier_leaves_the_clusters_alone(rng, outlier, precision):
    rows = two_clusters(rng).astype(precision)
    model = GaussianMixture(3, random_state=0).fit(np.vstack([rows, precision([outlier] * 2)]))
    clean = Reference(2, random_state=0).fit(np.float64(rows))
    assert_allclose(model.score(rows), clean.score(rows) + np.log(400 / 401), atol=1e-3)
    assert_allclose(model.score(model.means_.max(0)[None]), np.log(1e6 / (2 * np.pi * 401)), 1e-4)
    assert model.means_.dtype == precision


def test_an_outlier_does_not_override_reg_covar(rng):
    rows = np.vstack([two_clusters(rng), [1e15, 1e15]])
    options = {"means_init": [[0, 0], [8, 0], rows[-1]], "weights_init": [0.4, 0.4, 0.2]}
    options |= {"precisions_init": [np.eye(2)] * 3, "reg_covar": 0.01}
    model = GaussianMixture(3, **options).fit(rows)
    expected = [np.cov(rows[:-1][i::2].T, ddof=0) for i in (0, 1)] + [np.zeros((2, 2))]
    assert_allclose(model.covariances_, expected + 0.01 * np.eye(2), atol=2e-3)


def spoilt(rng, share, value, scale=1):
    rows = two_clusters(rng) * scale
    return np.where(rng.random(rows.shape) < share, value, rows)


TABLES = {
    "sentinels": (3, lambda rng: spoilt(rng, [0, 0.1], -9999)),
    "large sentinels": (3, lambda rng: spoilt(rng, 0.05, 1e7)),
    "constant": (2, lambda rng: spoilt(rng, [0, 1], 0.1)),
    "nearly constant": (2, lambda rng: spoilt(rng, [0, 0.99], 7)),
    "rare flag": (3, lambda rng: spoilt(rng, [0, 0.02], 1, scale=np.array([1, 0]))),
    "many zeros": (3, lambda rng: spoilt(rng, [0, 0.5], 0, scale=np.array([1, 1e10]))),
    "collinear": (2, lambda rng: two_clusters(rng)[:, [0, 0]] * [1, 3]),
    "counts": (3, lambda rng: rng.poisson(1, (400, 2))),
    "heavy tails": (3, lambda rng: rng.standard_cauchy((400, 2))),
    "iris": (3, lambda rng: datasets.load_iris().data),
    "wine": (3, lambda rng: datasets.load_wine().data),
    "breast cancer": (2, lambda rng: datasets.load_breast_cancer().data),
    "digits": (4, lambda rng: datasets.load_digits().data[:500]),
    "faint digits": (4, lambda rng: datasets.load_digits().data[:500] / 255),
}


@exhaustive
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_default_is_never_clearly_worse(rng, kind, name):
    count, make = TABLES[name]
    for seed, precision in enumerate([np.float64, np.float32]):
        train, test = np.array_split(rng.permutation(make(rng)).astype(precision), 2)
        options = {"covariance_type": kind, "random_state": seed}
        ours = GaussianMixture(count, **options).fit(train)
        # In float32 scikit-learn may fail, or gain by its rounding errors, or break ties otherwise.
        theirs = [Reference(count, **options).fit(np.float64(train))]
        with contextlib.suppress(ValueError):
            theirs.append(Reference(count, **options).fit(train))
        for rows in train, test:
            expected = min(model.score(np.float64(rows)) for model in theirs)
            assert ours.score(rows) > expected - 0.05 - 1e-4 * abs(expected)


@pytest.mark.parametrize("fault", ["outlier", "constant", "long"])
def test_small_units_are_not_swamped_in_awkward_tables(rng, fault):
    rows = two_clusters(rng, 2400 if fault == "long" else 400)
    variance = 1e-8 * rows[:, 0].reshape(-1, 2).var(0)
    rows *= {"constant": [1e-4, 0], "outlier": [1e-4, 1], "long": 1e-4}[fault]
    rows = np.vstack([rows, [1e7, 1e7]]) if fault == "outlier" else rows
    model = GaussianMixture(2 + (fault == "outlier"), random_state=0).fit(rows)
    assert_allclose(model.covariances_[model.means_[:, 0].argsort()[:2], 0, 0], variance, 0.03)


def test_a_wide_column_of_noise_does_not_hide_the_clusters(rng):
    labels = GaussianMixture(2, random_state=0).fit_predict(two_clusters(rng) * [1, 1e4])
    assert_array_equal(labels == labels[1], np.arange(400) % 2)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_leaving_a_row_out_against_fitting_without_it(rng, kind):
    def fitted(weights):
        members = weights * (np.arange(20) % 2 == np.arange(2)[:, None])
        mass = members.sum(1) / members.sum()
        covs = np.array([np.cov(rows.T, aweights=shares, ddof=0) for shares in members])
        covs = {
            "tied": np.average(covs, 0, mass, keepdims=True),
            "diag": covs * np.eye(2),
            "spherical": covs.trace(0, 1, 2)[:, None, None] / 2 * np.eye(2),
        }.get(kind, covs)
        return mass, members @ rows / members.sum(1)[:, None], covs

    rows, weights = two_clusters(rng, 20) ** [3, 1], rng.uniform(0.5, 1, 20)
    rows[1::2] += 1e4
    table, (mass, means, covs) = Table.from_rows(kind, rows, weights), fitted(weights)
    lower = np.linalg.cholesky(covs)
    roots = lower if kind in layout.DENSE else lower.diagonal(0, 1, 2)
    found, _ = held_out.leave_one_out(table, layout.Model(mass, means, roots))
    for score, row in zip(found, table.sample, strict=True):
        others = weights * (np.arange(20) != row)
        mass, means, covs = fitted(others)
        own = stats.multivariate_normal(means[row % 2], covs[row % 2 % len(covs)])
        share = mass[row % 2] * others.sum() / weights.sum()
        assert_allclose(score - np.log(2 * np.pi), own.logpdf(rows[row]) + np.log(share), 1e-6)


def test_a_fit_that_float32_cannot_hold_stays_float64(rng):
    rows = np.float32(np.vstack([two_clusters(rng), [1e7, 1e7], [1e7 + 3, 1e7 + 2]]))
    model = GaussianMixture(3, random_state=0).fit(rows)
    assert model.means_.dtype == np.float64
    assert_allclose(model.score(rows), model.lower_bound_, atol=0.01)


@pytest.mark.parametrize("precision", [np.float64, pytest.param(np.float32, marks=exhaustive)])
@pytest.mark.parametrize("kind", KINDS)
def test_collapsing_data_give_a_usable_model(x, kind, precision):
    repeats = [[0, 0]] * 5 + [[9, 9], [9, 11], [11, 9], [11, 11]]
    for rows in [x[:, [0, 0]], x * [1, 0] + 7, np.ones((5, 2)).cumsum(0) > 2, repeats]:
        rows = np.asarray(rows, precision)
        model = GaussianMixture(2, covariance_type=kind, random_state=0).fit(rows)
        assert model.converged_ and np.isfinite(model.score_samples(rows + 1)).all()
        dense = kind in ("full", "tied")
        assert (np.linalg.eigvalsh(model.covariances_) if dense else model.covariances_).min() > 0
    assert_allclose(np.sort(model.weights_), [4 / 9, 5 / 9], 1e-6)
    if kind == "full":
        assert_allclose(model.covariances_[model.weights_.argmin()], np.eye(2), atol=1e-5)


def test_collapse_without_regularisation_warns(x):
    with pytest.warns(jg.FitWarning, match="collapsed"):
        model = GaussianMixture(2, reg_covar=0, random_state=0).fit(x * [1, 0])
    assert np.isfinite(model.score(x * [1, 0]))


def test_a_constant_column_does_not_widen_distant_clusters(x):
    rows = np.concatenate([x[:100], x[100:] + 1e4]) * [1, 0]
    model = GaussianMixture(2, random_state=0).fit(rows)
    expected = np.sort([x[:100, 0].var(), x[100:, 0].var()])
    assert_allclose(np.sort(model.covariances_[:, 0, 0]), expected, 1e-5)


@exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_float32_far_from_the_origin(x, kind):
    rows = (x + 1e4).astype(np.float32)
    options = {"covariance_type": kind, "reg_covar": 1e-6, "random_state": 0}
    ours = GaussianMixture(2, **options).fit(rows)
    theirs = Reference(2, **options).fit(rows.astype(np.float64))
    assert_allclose(ours.covariances_, theirs.covariances_, atol=1e-4)
    assert ours.means_.dtype == ours.precisions_.dtype == ours.score_samples(rows).dtype == "f4"


@pytest.mark.parametrize("kind", KINDS)
def test_samples_follow_the_model(x, kind):
    model = GaussianMixture(2, covariance_type=kind, random_state=0).fit(x)
    rows, labels = model.sample(100_000)
    assert_allclose(np.bincount(labels) / len(rows), model.weights_, atol=0.01)
    components = model.to_mixture().components
    for label, cov in enumerate(np.asarray(components.cov)):
        assert_allclose(rows[labels == label].mean(0), model.means_[label], atol=0.03)
        assert_allclose(np.cov(rows[labels == label].T), cov, atol=0.04)


def test_frames_pipelines_and_pickles(x):
    frame = pd.DataFrame(x, columns=["u", "v"])
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(2, random_state=0))
    grid = {"gaussianmixture__reg_covar": [10.0, None]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2).fit(frame)
    assert search.best_params_ == {"gaussianmixture__reg_covar": None}
    assert list(search.best_estimator_[-1].feature_names_in_) == ["u", "v"]
    assert search.best_estimator_[-1].to_mixture().columns == ("u", "v")
    copy = pickle.loads(pickle.dumps(search))
    assert_array_equal(copy.predict_proba(frame), search.predict_proba(frame))


def test_a_mixture_that_float32_cannot_hold_is_refused(x):
    model = GaussianMixture(2, random_state=0).fit(x + 1.7e9)
    assert_allclose(model.score(x + 1.7e9), Reference(2, random_state=0).fit(x).score(x), atol=0.01)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        model.to_mixture()


def test_parameters_set_by_hand_are_used(x):
    model = GaussianMixture(2)
    model.weights_, model.means_ = np.array([1.0, 0]), x[:2]
    model.precisions_cholesky_ = np.array([np.eye(2) / 2] * 2)
    assert_allclose(model.score_samples(x), stats.multivariate_normal(x[0], 4).logpdf(x))


def test_verbose(x, capsys):
    model = GaussianMixture(2, random_state=0, verbose=2, verbose_interval=2).fit(x)
    printed = capsys.readouterr().out
    assert printed.count("Step") == model.n_iter_ // 2 and f"{model.lower_bound_:.5f}" in printed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"covariance_type": "diagonal"}, "covariance_type must be one of"),
        ({"init_params": "k"}, "init_params must be one of"),
        ({"reg_covar": -1}, "reg_covar must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"n_init": 0}, "n_init"),
        ({"n_components": 201}, "only 200 rows"),
        ({"weights_init": [0.5, 0.6]}, "add up to 1"),
        ({"means_init": [0, 0]}, r"means_init must have shape \(2, 2\)"),
        ({"precisions_init": [np.eye(2), -np.eye(2)]}, "precisions_init.*definite.*position 1"),
        ({"precisions_init": [1, 0], "covariance_type": "spherical"}, "not positive"),
    ],
)
def test_bad_options(x, options, words):
    with pytest.raises(ValueError, match=words):
        GaussianMixture(2).set_params(**options).fit(x)


def test_bad_data(x):
    with pytest.raises(ValueError, match="outside the range of float32"):
        GaussianMixture(2).fit(np.float32(x * 1e25))
    with pytest.raises(ValueError, match="sample_weight is negative"):
        GaussianMixture(2).fit(x, sample_weight=x[:, 0] - 10)


@exhaustive
def test_check_estimator():
    results = check_estimator(GaussianMixture(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40
