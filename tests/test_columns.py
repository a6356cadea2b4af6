"""Data frames: models remember their columns, and match later frames by name."""

import datetime
import decimal
import io

import jax
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgauss as jg
from jaxgauss import Gaussian, LinearGaussian, Mixture, Moments

NAMES = ("a", "b", "c")
ROWS = np.random.default_rng(0).normal(size=(40, 3)) @ [[1, 5, 0], [0, 10, 30], [0, 0, 100]]
ROWS += np.array([0, 100, 1000])
LIBRARIES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
}
each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def frame(order="abc", make=pd.DataFrame, rows=ROWS):
    return make({name: rows[:, NAMES.index(name)] for name in order})


@pytest.fixture(scope="module")
def model():
    return jg.fit(frame()).model


@each_library
def test_frames_are_scored_by_name(make):
    model, expected = jg.fit(frame(make=make)).model, oracle.logpdf(ROWS, *oracle.moments(ROWS))
    assert model.columns == NAMES
    for x in frame("cab", make), ROWS:
        assert_allclose(model.log_prob(x), expected, rtol=1e-4)
        assert_allclose(model.score_samples(x), expected, rtol=1e-4)
    with pytest.raises(ValueError, match=r"lacks \['c'\] and also has \['d'\]"):
        model.log_prob(make({name: [1.0] for name in "abd"}))


def test_a_series_is_one_point_and_a_list_of_frames_is_a_batch(model):
    assert_array_equal(model.log_prob(frame("cab").iloc[3]), model.log_prob(ROWS[3]))
    assert_array_equal(model.log_prob(pd.Series(ROWS[3])), model.log_prob(ROWS[3]))
    assert_array_equal(*model.score_samples([frame("bca"), frame("cab")]))


def test_only_real_labels_are_names():
    assert jg.fit(pd.DataFrame(ROWS)).model.columns is jg.fit(ROWS).model.columns is None
    years = jg.fit(pd.DataFrame(ROWS, columns=[2001, 2002, 2003])).model
    assert years.columns == (2001, 2002, 2003)
    point = pd.Series(ROWS[0, ::-1], [2003, 2002, 2001])
    assert_array_equal(years.log_prob(point), years.log_prob(ROWS[0]))
    repeated = jg.fit(pd.DataFrame(ROWS, columns=["a", "a", "b"])).model
    with pytest.raises(ValueError, match="repeated"):
        repeated.log_prob(pd.DataFrame(ROWS, columns=["b", "a", "a"]))


def test_masks_follow_their_names_or_else_the_points(model):
    seen = np.random.default_rng(1).random(ROWS.shape) < 0.7
    expected = model.log_prob(ROWS, observed=seen)
    nullable = frame("bca", rows=seen).astype("boolean")
    for mask in nullable, nullable.where(nullable), seen[:, [2, 0, 1]]:
        assert_array_equal(model.log_prob(frame("cab"), observed=mask), expected)
    nameless = model.with_columns(None)
    assert_array_equal(nameless.log_prob(frame(), observed=nullable), expected)


def test_names_follow_the_coordinates(model):
    assert model.marginal([2, 0]).columns == model.marginal(["c", "a"]).columns == ("c", "a")
    given = model.condition(["c", "a"], frame("ac"))
    assert given.columns == given[0].columns == given.broadcast().columns == ("b",)
    assert_array_equal(given.mean, model.condition([2, 0], ROWS[:, [2, 0]]).mean)
    with pytest.raises(ValueError, match=r"values must have the columns \['c'\]"):
        model.condition([2], frame("a"))
    with pytest.raises(IndexError, match=r"\['z'\]"):
        model.marginal(["z"])


@pytest.mark.exhaustive
def test_names_in_updates_limits_and_distances(model):
    holes = np.where(np.eye(40, 3), np.nan, ROWS)
    filled = model.impute(frame("cab", rows=holes))
    assert filled.columns == NAMES
    assert_array_equal(filled.mean, model.impute(holes).mean)
    matrix = pd.DataFrame([[1.0, 0, 0], [0, 0, 2]], columns=["c", "a", "b"])
    assert_allclose(model.affine(matrix).mean, matrix[list(NAMES)] @ ROWS.mean(0), rtol=1e-5)
    sensor = LinearGaussian(matrix, Gaussian.isotropic([0, 0], 1).with_columns(["u", "v"]))
    state = sensor.posterior(model, pd.Series({"v": 200, "u": 1000})).gaussian
    assert_allclose(state.mean[1:], [100, 1000], atol=0.1)
    assert (state.columns, sensor.predict(model).columns) == (NAMES, ("u", "v"))
    assert sensor.joint(model).columns == (*NAMES, "u", "v")
    pair, low, high = model.marginal([0, 1]), ROWS.min(0), ROWS.mean(0)
    named = pair.cdf(pd.Series(high[1::-1], ["b", "a"]), lower=pd.Series(low[:2], ["a", "b"]))
    assert_array_equal(named, pair.cdf(high[:2], lower=low[:2]))
    other = jg.fit(frame("cab")).model
    assert jg.kl_divergence(model, other) < 1e-4
    with pytest.raises(ValueError, match="lacks"):
        jg.wasserstein(model, other.with_columns(list("abd")))


def test_parameters_that_come_with_names():
    mean, cov = frame("cab").mean(), frame().cov(ddof=0)
    expected = oracle.logpdf(ROWS, *oracle.moments(ROWS))
    assert_allclose(Gaussian.from_cov(mean, cov).log_prob(frame("bca")), expected, rtol=1e-4)
    assert_allclose(jg.logpdf(frame("bca"), mean, cov), expected, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_every_way_of_fitting_keeps_names(covariance):
    mean, cov = oracle.moments(ROWS)
    options = {"covariance": covariance}
    first, second = frame(rows=ROWS[:9]), frame("cab", pl.DataFrame, ROWS[9:])
    merged = Moments.from_data(first, **options).merge(Moments.from_data(second, **options))
    for fitted in (
        merged.fit().model,
        jg.fit(frame(), mean=frame("cab").mean(), **options).model,
        jg.fit_groups(frame(), np.zeros(40, int), **options).model[0],
        jg.fit_stream(frame(make=pa.table).to_batches(7), **options).model,
    ):
        assert fitted.columns == merged.columns == NAMES
        oracle.assert_close((fitted.mean, fitted.cov), (mean, oracle.restrict(cov, covariance)))


@pytest.mark.exhaustive
def test_mixtures_keep_names():
    fit = jg.fit_mixture(jax.random.key(0), frame(), 2, covariance="diagonal")
    mixture = fit.model
    assert_allclose(mixture.score_samples(frame("cab")).sum(), fit.log_likelihood, rtol=1e-5)
    assert mixture.condition(["b"], frame("b"))[0].columns == ("a", "c")
    assert mixture.impute(frame("cab")).broadcast().columns == NAMES
    assert Mixture.from_logits([0, 0], mixture.components).marginal(["c"]).columns == ("c",)
    again = jg.fit_mixture(
        jax.random.key(0), frame("cab"), 2, covariance="diagonal", init=mixture, max_iter=50
    )
    assert again.model.columns == ("c", "a", "b")
    assert_allclose(again.model.components.mean, mixture.components.mean[:, [2, 0, 1]], atol=0.5)


def test_names_are_no_part_of_the_pytree(model):
    renamed = model.with_columns(["x", "y", "z"])
    assert jax.tree.structure(model) == jax.tree.structure(renamed)
    assert jax.tree.structure(model) == jax.tree.structure(model.with_columns(None))
    identity = jax.jit(lambda g: g)
    assert identity(model).columns is identity(renamed).columns is None
    with pytest.raises(ValueError, match="3 names"):
        model.with_columns(["a"])


@pytest.mark.parametrize("names", [NAMES, None, (2001, 2002, 2003), (("a", "x"),) * 3])
def test_saving_keeps_names(model, names):
    g, file = model.with_columns(names), io.BytesIO()
    np.savez(file, kind=g.kind, columns=g.columns or (), **g.parameters)
    file.seek(0)
    assert Gaussian.from_parameters(**np.load(file)).columns == names


@each_library
@pytest.mark.parametrize("entry", [datetime.date(2020, 1, 1), datetime.timedelta(1), "12"])
def test_a_column_that_is_not_numbers_is_named(make, entry):
    with pytest.raises(TypeError, match="column 'when' of x"):
        jg.fit(make({"a": [1.0, 2.0], "when": [entry, entry]}))


@each_library
def test_columns_of_mixed_kinds(make):
    columns = {
        "a": [True, False, None, True],
        "b": [1, None, 3, 4],
        "c": [decimal.Decimal("0.5"), decimal.Decimal("1.5"), None, decimal.Decimal("2.5")],
    }
    expected = [[1, 1, 0.5], [0, np.nan, 1.5], [np.nan, 3, np.nan], [1, 4, 2.5]]
    standard = Gaussian.isotropic(np.zeros(3), 1)
    assert_array_equal(standard.whiten(make(columns)), expected)


def test_strings_and_lazy_frames_are_refused():
    with pytest.raises(TypeError, match="strings"):
        jg.fit(np.array([["1", 2], ["3", 4]], object))
    with pytest.raises(TypeError, match="collect"):
        jg.fit(frame(make=pl.LazyFrame))


@pytest.mark.exhaustive
def test_outputs_are_matched_to_the_index_of_a_matrix():
    g, noise = jg.Gaussian.isotropic([1, 2], 1), jg.Gaussian.isotropic([0, 0], 1)
    matrix, swapped = pd.DataFrame(np.eye(2), index=["u", "v"]), pd.Series({"v": 10, "u": 0})
    assert_allclose(g.affine(matrix, swapped).mean, [1, 12])
    assert_allclose(jg.LinearGaussian(matrix, noise).posterior(g, swapped)[0].mean, [0.5, 6], 1e-6)
    assert_allclose(
        jg.LinearGaussian(matrix, noise.with_columns(["v", "u"])).predict(g).mean, [2, 1]
    )
