"""Weights, groups, merged moments and streams all agree with one plain fit."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from operations import STRUCTURES, parts
from test_hard_fit import collinear, fitted_log_determinant, log_determinant
from test_properties import dataset, generators, quick, units

import jaxgauss as jg
from jaxgauss import Moments, Status

ROUTES = {
    "weights": lambda x, w, **options: jg.fit(x, weights=w, **options),
    "groups": lambda x, w, **options: jax.tree.map(
        lambda a: a[0], jg.fit_groups(x, np.zeros(len(x), int), weights=w, **options)
    ),
    "moments": lambda x, w, **options: (
        Moments.from_data(x[:1], w[:1]).merge(Moments.from_data(x[1:], w[1:])).fit(**options)
    ),
    "stream": lambda x, w, **options: jg.fit_stream([(x[:1], w[:1]), (x[1:], w[1:])], **options),
}
each_function = pytest.mark.parametrize("fit", ROUTES.values(), ids=ROUTES)


@each_function
def test_small_cases(fit):
    model = fit(np.float32([0, 1, 4]), np.float32([2, 1, 1])).model
    assert_allclose([model.mean, model.variance], [[1.25], [2.6875]], rtol=1e-6)
    offset = fit(np.float32([10000, 10001, 10002]), np.ones(3, np.float32))
    assert_allclose(offset.model.variance, 2 / 3, rtol=1e-6)
    with pytest.warns(jg.FitWarning, match="EMPTY"):
        assert np.isnan(fit(np.float32([0, 1, 4]), np.zeros(3, np.float32)).model.mean)
    with pytest.warns(jg.FitWarning, match="jax_enable_x64"):
        wide = fit(np.array([1e30, 1e7 + 0.1, 1e7 + 0.3]), np.array([0, 1, 1]))
    assert_allclose(wide.model.variance, 0.01, rtol=1e-5)
    with pytest.raises(ValueError, match="negative"):
        fit(np.float32([0, 1, 4]), np.float32([1, -1, 1]))


@each_function
@pytest.mark.exhaustive
def test_a_zero_weight_removes_nan_from_values_and_gradients(fit):
    variance = jax.value_and_grad(lambda *data: fit(*data).model.variance[0], (0, 1))
    value, (by_x, by_weight) = jax.jit(variance)(np.float32([1, 3, np.nan]), np.float32([1, 1, 0]))
    assert_allclose(value, 1, rtol=1e-6)
    assert_allclose([by_x, by_weight], [[-1, 1, 0], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("name", ["weights", "groups", "moments"])
@pytest.mark.parametrize("covariance", ["full", "isotropic"])
@pytest.mark.exhaustive
def test_gradients_in_data_and_weights(x64, rng, name, covariance):
    point = rng.standard_normal((9, 2)), rng.uniform(1, 2, 9)
    line, mix = [rng.standard_normal(a.shape) for a in point], rng.standard_normal((3, 2))

    def ours(step):
        moved = (a + step * d for a, d in zip(point, line, strict=True))
        model = ROUTES[name](*moved, covariance=covariance).model
        return (jnp.vstack(parts(model)) * mix).sum()

    def dense(step):
        x, w = (a + step * d for a, d in zip(point, line, strict=True))
        cov = oracle.restrict(np.cov(x.T, aweights=w, ddof=0), covariance)
        return (np.vstack([np.average(x, 0, w), cov]) * mix).sum()

    assert_allclose(jax.jit(jax.grad(ours))(0.0), (dense(1e-6) - dense(-1e-6)) / 2e-6, rtol=1e-6)


@quick
@given(generators)
def test_a_weight_of_two_is_a_repeated_row(rng):
    x, weights = dataset(rng), rng.permutation(np.repeat([0, 1, 2], [10, 20, 10]))
    weighted, repeated = jg.fit(x, weights=weights, ddof=1), jg.fit(x.repeat(weights, 0), ddof=1)
    oracle.assert_close(
        (*parts(weighted.model), weighted.bic), (*parts(repeated.model), repeated.bic)
    )


@quick
@given(generators, units)
def test_any_split_in_any_order_and_units_merges_to_the_whole(rng, scale):
    x, piece = dataset(rng) + 100, rng.choice(3, 40, p=rng.dirichlet([0.5] * 3))
    a, b, c = (Moments.from_data(x * scale, piece == i) for i in range(3))
    for merged in [a.merge(b).merge(c), c.merge(a.merge(b)), b.merge(c).merge(a)]:
        cov = np.asarray(merged.fit().model.cov) / np.outer(scale, scale)
        oracle.assert_close(cov, oracle.moments(x)[1], units=30)


@pytest.mark.exhaustive
def test_a_ragged_batch(rng):
    x, lengths = rng.standard_normal((5, 50, 3), np.float32), np.array([0, 2, 3, 4, 50])
    live = np.arange(50) < lengths[:, None]
    fit = jax.jit(jg.fit)(np.where(live[..., None], x, np.nan), weights=live)
    assert_array_equal(fit.status, [Status.EMPTY, Status.SINGULAR, Status.SINGULAR, 0, 0])
    assert_array_equal(fit.count, lengths)
    for i in range(1, 5):
        oracle.assert_close(np.asarray(fit.model.cov)[i], oracle.moments(x[i, : lengths[i]])[1])
    bad = jax.jit(jg.fit)(x, weights=np.where(live, 1.0, np.array([0, 0, 0, -1, 0])[:, None]))
    assert_array_equal(bad.status[3:], [Status.NON_FINITE, Status.OK])


@pytest.mark.exhaustive
def test_very_uneven_groups(rng):
    labels = rng.permutation(np.concatenate([np.full(10**6, 7), np.arange(5 * 10**5) // 5, [-1]]))
    x = np.float32(rng.integers(0, 9, (len(labels), 3)) / 10 + labels[:, None] % 100)
    x[labels < 0] = np.nan
    fit = jax.jit(jg.fit_groups, static_argnums=2)(x, labels, 10**5 + 1)
    assert fit.status[-1] == Status.EMPTY
    mean, cov = map(np.asarray, parts(fit.model))
    for group in [0, 7, 99_999]:
        oracle.assert_close(
            (mean[group], cov[group]), oracle.moments(x[labels == group]), units=100
        )


@pytest.mark.exhaustive
def test_groups_need_no_memory_for_each_row_s_products():
    shapes = jax.ShapeDtypeStruct((10**6, 32), np.float32), jax.ShapeDtypeStruct((10**6,), np.int32)
    compiled = jax.jit(jg.fit_groups, static_argnums=2).lower(*shapes, 100).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 32 * 10**6


@pytest.mark.exhaustive
def test_collinear_and_singular_groups(rng):
    x = collinear(rng, 12, 256, 8, 1e-4)
    x[0, :, 2], x[1, :, 5], x[2, 9, 0] = 3, x[1, :, 1], np.nan
    labels = np.repeat(np.arange(12), 256)
    labels[3 * 256 + 6 : 4 * 256] = -1
    order = rng.permutation(len(labels))
    with pytest.warns(jg.FitWarning, match="4 of 12"):
        fit = jg.fit_groups(x.reshape(-1, 8)[order], labels[order])
    assert_array_equal(fit.status[:4], [1, 1, Status.NON_FINITE, 1])
    for group, rows in [(0, x[0]), (1, x[1]), (3, x[3, :6])]:
        oracle.assert_close(fit.model.cov[group], oracle.moments(rows)[1])
    fit = jax.tree.map(lambda a: a[4:], fit)
    assert_allclose(fitted_log_determinant(fit), log_determinant(x[4:]), rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"covariance": "diagonal", "ddof": 1, "shrinkage": 0.2},
        {"mean": np.ones((3, 2)), "shrinkage": "ledoit_wolf", "missing": "drop"},
        {"missing": "em", "mean": 1},
    ],
)
@pytest.mark.exhaustive
def test_groups_take_the_options_of_fit(rng, options):
    x, weights = rng.standard_normal((3, 30, 2)) * [1, 3], rng.uniform(0, 2, (3, 30))
    x[:, 4, 1] = np.nan if "missing" in options else 0
    labels = np.repeat(np.arange(3), 30)
    grouped = jg.fit_groups(x.reshape(-1, 2), labels, weights=weights.ravel(), **options)
    batched = jg.fit(x, weights=weights, **options)
    oracle.assert_close((*parts(grouped.model), grouped.bic), (*parts(batched.model), batched.bic))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([0, 1, 2], 2), "below num_groups"),
        (([0, 1, 10**12],), r"pandas\.factorize"),
        ((["a", "b", "a"],), r"pandas\.factorize"),
        (([0, 1],), "one for each row"),
    ],
)
def test_wrong_labels(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        jg.fit_groups([1, 2, 3], *arguments)


@pytest.mark.exhaustive
def test_merging_collinear_pieces(rng):
    x = collinear(rng, 20, 256, 8, 1e-4)
    pieces = (Moments.from_data(piece) for piece in np.split(x, 64, axis=1))
    fit = functools.reduce(Moments.merge, pieces).fit()
    assert_allclose(fitted_log_determinant(fit), log_determinant(x), rtol=0, atol=0.01)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.exhaustive
def test_a_billion_rows_merged_one_piece_at_a_time(rng, covariance):
    x = np.float32(rng.standard_normal((100, 10_001, 2)) @ [[1, 1], [0, 0.1]] + 1000)
    pieces = Moments.from_data(x, covariance=covariance)

    def piece(index):
        return jax.tree.map(lambda a: a[index % 100], pieces)

    total = jax.lax.fori_loop(1, 10**5, lambda i, total: total.merge(piece(i)), piece(0))
    fit, (mean, cov) = total.fit(), oracle.moments(x.reshape(-1, 2))
    assert fit.count == np.float32(10_001 * 10**5)
    oracle.assert_close(parts(fit.model), (mean, oracle.restrict(cov, covariance)), units=5)


@pytest.mark.parametrize("covariance", STRUCTURES[:2])
@pytest.mark.exhaustive
def test_a_stream_of_frames_compiles_once(rng, compilations, capsys, covariance):
    x = rng.standard_normal((700_000, 4)) + 50
    x[5, 1] = np.nan
    options = {"covariance": covariance, "missing": "drop"}
    jg.fit_stream(x, **options)
    cuts = np.sort([0, *rng.integers(0, len(x), 30)])
    with compilations() as seen:
        fit = jg.fit_stream(map(pd.DataFrame, np.split(x, cuts)), progress=True, **options)
    assert not seen
    assert "700k rows" in capsys.readouterr().err
    mean, cov = oracle.moments(np.delete(x, 5, 0))
    oracle.assert_close(parts(fit.model), (mean, oracle.restrict(cov, covariance)), units=10)


def test_a_file_is_read_in_little_memory(rng, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**24, 4))
    x.reshape(-1, 2**16, 4)[:] = block = rng.standard_normal((2**16, 4), np.float32)
    jg.fit_stream(x[: 2**20])
    tracemalloc.start()
    fit = jg.fit_stream(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    oracle.assert_close(fit.model.cov, oracle.moments(block)[1], units=10)


@pytest.mark.parametrize(
    ("chunks", "options", "words"),
    [
        ([], {}, "empty"),
        (np.eye(3).tolist(), {}, "single rows"),
        (list(np.eye(3)), {}, "single rows"),
        ([(1, 2), (3, 4)], {}, "single rows"),
        ([row for _, row in pd.DataFrame(np.eye(2), columns=["a", "b"]).iterrows()], {}, "rows"),
        ([list(np.eye(2))], {}, "two rows"),
        ([np.ones((2, 2)), np.ones((2, 3))], {}, "chunk 1 has shape"),
        ([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [1], "a": [2]})], {}, "columns"),
        ([np.ones((2, 2))], {"missing": "em"}, "many times"),
        ([np.ones((2, 2))], {"shrinkage": "ledoit_wolf"}, "oas"),
    ],
)
def test_wrong_streams(chunks, options, words):
    with pytest.raises(ValueError, match=words):
        jg.fit_stream(chunks, **options)


def test_the_forms_of_a_chunk(rng):
    x, weights = rng.standard_normal((10, 3)), rng.uniform(1, 2, 10)
    pairs = [[x[:4], weights[:4]], [x[4:].tolist(), weights[4:].tolist()]]
    oracle.assert_close(jg.fit_stream(pairs).model.cov, np.cov(x.T, aweights=weights, ddof=0))
    for chunks in [tuple(x[:8]), tuple(x[8:])], [x[:2].tolist(), list(x[2:])]:
        oracle.assert_close(jg.fit_stream(chunks).model.cov, oracle.moments(x)[1])
    assert_allclose(jg.fit_stream(np.split(x[:, 0], [3])).model.variance, x[:, 0].var(), 1e-5)
