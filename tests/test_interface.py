"""Ordinary input just works, and wrong input gets an error that names the cause."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal
from numpy.testing import assert_allclose, assert_array_equal
from operations import STRUCTURES, build

import jaxgauss as jg
from jaxgauss import Gaussian, LinearGaussian
from jaxgauss.host import aligned

TABLE = np.array([[1, 2], [3, 5], [4, 4], [8, 1]])


def read_only(a):
    a.flags.writeable = False
    return a


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        jnp.asarray,
        pd.DataFrame,
        lambda a: pd.DataFrame(a).convert_dtypes(),
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(">f8"),
        lambda a: jnp.asarray(a, jnp.bfloat16),
        lambda a: read_only(np.repeat(a, 2, axis=1).astype(np.float32)[:, ::2]),
    ],
)
def test_kinds_of_input(convert):
    model = jg.fit(convert(TABLE)).model
    assert model.dtype == np.float32
    oracle.assert_close((model.mean, model.cov), oracle.moments(TABLE))
    oracle.assert_close(
        model.log_prob(convert(TABLE)), oracle.logpdf(TABLE, *oracle.moments(TABLE))
    )


def test_masked_entries_are_not_used_as_data():
    with pytest.warns(jg.FitWarning, match="NON_FINITE"):
        jg.fit(np.ma.masked_equal(TABLE, 8))


def test_the_widest_array_sets_the_type(x64):
    g = Gaussian.diagonal(np.float32([0, 0]), [1.0, 2.0])
    assert g.log_prob([1.0, 2]).dtype == np.float32
    assert g.log_prob(np.ones(2)).dtype == g.condition([0], np.ones(1)).dtype == np.float64
    assert Gaussian.isotropic([0, 0], 1).dtype == np.float64


def test_lists_of_traced_numbers():
    def density(a):
        return Gaussian.from_cov([0, a], [[1, 0], [0, a]]).log_prob([0, a])

    assert_allclose(jax.grad(density)(2.0), -0.25, rtol=1e-6)


@pytest.mark.parametrize("shapes", [((4,), (), ()), ((4,), (), (4,)), ((4, 2), (2,), ())])
def test_logpdf_takes_numbers_as_jax_does(rng, shapes):
    x, mean, cov = (np.float32(rng.uniform(1, 2, shape)) for shape in shapes)
    with jax.numpy_rank_promotion("allow"):
        expected = multivariate_normal.logpdf(x, mean, cov)
    oracle.assert_close(jg.logpdf(x, mean, cov), expected)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("shared", [(2, 3), (3,), ()])
@pytest.mark.exhaustive
def test_indexing(rng, structure, shared):
    g = build(structure, rng.standard_normal((2, 3, 2)), oracle.covariances(rng, shared, 2))
    mean, cov = np.asarray(g.mean), np.asarray(g.cov)
    for index in [(1,), (..., 2), (slice(None), None), ([1, 0],), (mean[..., 0] > 0,)]:
        chosen = g[index if len(index) > 1 else index[0]]
        assert_array_equal(chosen.mean, mean[(*index, slice(None))])
        assert_allclose(chosen.cov, cov[(*index, slice(None), slice(None))], rtol=1e-5)
    assert [part.batch_shape for part in g] == [(3,), (3,)]
    assert_array_equal(jax.jit(lambda i: g[i].mean)(1), mean[1])


def test_vmap_of_a_factory_gives_a_batch():
    g = jax.vmap(lambda mean: Gaussian.from_cov(mean, np.eye(2)))(np.zeros((3, 2)))
    assert repr(g) == "Gaussian(full, batch_shape=(3,), dim=2, dtype=float32)"


def test_a_shared_covariance_is_stored_once_and_mapped_only_when_broadcast():
    g = Gaussian.from_cov(np.zeros((5, 3)), np.eye(3)).condition([0], np.ones((4, 5, 1)))
    assert sorted(leaf.shape for leaf in jax.tree.leaves(g)) == [(1, 1, 2, 2), (4, 5, 2)]
    with pytest.raises(ValueError, match="inconsistent sizes"):
        jax.vmap(Gaussian.entropy)(g)
    assert_allclose(jax.vmap(Gaussian.entropy)(g.broadcast()), g.entropy())


def test_ways_to_name_coordinates():
    g = Gaussian.diagonal([0, 1, 2], [1, 2, 3])
    for indices in [[0, 2], (0, -1), range(0, 3, 2), np.s_[::2], [True, False, True]]:
        assert_array_equal(g.marginal(indices).mean, [0, 2])
    assert_array_equal(g.condition(1, 5.0).mean, [0, 2])
    assert_array_equal(g.condition([], []).mean, g.mean)


def test_structured_forms_never_become_dense():
    size = 10**5
    g = jg.fit(np.float32(np.arange(3 * size).reshape(3, size)), covariance="diagonal").model
    assert np.isfinite(g.condition([0], [1]).log_prob(g.sample(jax.random.key(0))[1:]))
    sensor = LinearGaussian(np.ones((1, size)), Gaussian.isotropic([0], 1))
    assert_allclose(sensor.predict(g).variance, [2 / 3 * size**3], rtol=1e-5)


def huge(*shape):
    return np.broadcast_to(0.0, shape)


def plain():
    return Gaussian.isotropic(np.zeros((4, 3)), 1)


ERRORS = [
    (lambda: Gaussian(np.zeros(2), np.eye(2)), "Gaussian.from_cov"),
    (lambda: Gaussian(mean=[0, 0], cov=np.eye(2)), "with a factory"),
    (lambda: Gaussian(0.0, 1), "not with Gaussian"),
    (lambda: jg.Mixture(np.full(4, 0.25), plain()), "from_weights"),
    (lambda: jg.Mixture(weights=[1, 1, 1, 1], components=plain()), "from_logits"),
    (lambda: Gaussian.from_cov([0, 0], np.eye(3)), r"mean must have shape \(..., 3\)"),
    (lambda: Gaussian.from_cov([0, 0], [1, 1]), "Gaussian.diagonal"),
    (lambda: Gaussian.from_cov(huge(2, 2), huge(3, 2, 2)), r"mean \(2,\), cov \(3,\)"),
    (lambda: Gaussian.from_cov([0, 0], [[1, 0], [0, np.nan]]), "NaN or infinity"),
    (lambda: Gaussian.from_cov([0, 0], [[np.inf, 0], [0, 1]]), "NaN or infinity"),
    (lambda: Gaussian.from_cov(0, huge(40_000, 40_000)), "32,768.*diagonal"),
    (lambda: Gaussian.from_precision([0, 0], np.ones((2, 2))), "not positive definite"),
    (lambda: Gaussian.from_cholesky([0, 0], [[1, 1], [0, 1]]), "not lower triangular"),
    (lambda: Gaussian.diagonal([0, 0], [[1, 1], [1, -1]]), "negative at batch position 1"),
    (lambda: Gaussian.isotropic([0], -np.ones((2, 4))), r"\(0, 0\), \(0, 1\).* and 3 more"),
    (lambda: Gaussian.diagonal([0, 0], [1, 1, 1]), "variance must have shape"),
    (lambda: Gaussian.diagonal([1j], [1]), "real numbers"),
    (lambda: Gaussian.isotropic(huge(40_000), 1).cov, "32,768"),
    (lambda: plain().log_prob([1, 2]), r"\(..., 3\), but has shape \(2,\)"),
    (lambda: plain().log_prob(huge(4, 9, 3)), "score_samples"),
    (lambda: plain().score_samples([1, 2, 3]), "log_prob"),
    (lambda: plain().marginal([3]), "out of range"),
    (lambda: plain().marginal([0.5]), "integers"),
    (lambda: plain().condition([0, -3], [1, 1]), "distinct"),
    (lambda: plain().condition([0, 1, 2], [1, 1, 1]), "leave one free"),
    (lambda: plain().condition([0, 1], [1]), "one for each index"),
    (lambda: jax.jit(plain().marginal)(np.array([0])), "cannot be traced"),
    (lambda: plain().affine(np.eye(2)), r"A must have shape \(..., q, 3\)"),
    (lambda: plain()[4], "batch axes"),
    (lambda: plain()[0, 0], "batch axes"),
    (lambda: LinearGaussian(np.eye(3), np.eye(3)).predict(plain()), "noise must be a Gaussian"),
    (lambda: LinearGaussian(huge(2, 3), plain()).predict(plain()), "one coordinate for each row"),
    (lambda: LinearGaussian(np.eye(3), plain()).posterior(plain(), [1]), "z must have shape"),
    (lambda: jg.fit(TABLE, covariance="diag"), "one of 'full', 'diagonal'"),
    (lambda: jg.fit(TABLE, ddof=-1), "ddof"),
    (lambda: jg.fit(TABLE, mean=[0, 0, 0]), "mean must have shape"),
    (lambda: jg.fit(1.0), r"\(..., n, p\)"),
    (lambda: jg.fit([[1, 2], [3]]), "rectangular"),
    (lambda: jg.fit(pd.DataFrame({"a": [1, 2], "b": ["u", "v"]})), "numbers"),
    (lambda: jg.fit(huge(2, 40_000)), "32,768"),
    (lambda: jg.gradient_check([1, 2], 0, [1, 0]), "not positive at batch position 1"),
]


@pytest.mark.parametrize(("call", "words"), ERRORS, ids=[words for _, words in ERRORS])
def test_error(call, words):
    with pytest.raises((ValueError, TypeError, IndexError), match=words):
        call()


def test_a_negative_variance_is_nan_alone_under_jit():
    g = jax.jit(Gaussian.diagonal)(np.zeros(2), np.array([[1.0, 1], [1, -1]]))
    assert_array_equal(g.variance, [[1, 1], [np.nan, np.nan]])


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_allclose(jg.logpdf([0, 0], [0, 0], np.eye(2)), -np.log(2 * np.pi), rtol=1e-6)


def test_a_data_frame_with_nullable_columns():
    table = pd.DataFrame({"a": [1, None, 3, 5], "b": [0.5, 1, 2, 1.5]}).convert_dtypes()
    fit = jg.fit(table, missing="drop", covariance="diagonal")
    np.testing.assert_allclose(fit.model.mean, [3, 4 / 3], rtol=1e-6)


def test_masks_survive_in_lists_labels_and_weights():
    hidden = np.ma.masked_equal(np.r_[TABLE, [[99, 0]]], 99)
    for x in list(hidden), [list(row) for row in hidden]:
        oracle.assert_close(jg.fit(x, missing="drop").model.cov, oracle.moments(TABLE)[1])
    weights = np.ma.array([1, 1, 1, 1, 7], mask=hidden.mask[:, 0])
    oracle.assert_close(jg.fit(hidden.data, weights=weights).model.cov, oracle.moments(TABLE)[1])
    g, seen = Gaussian.isotropic([0, 0], 1), np.ma.array([True, True], mask=[False, True])
    assert_allclose(g.log_prob([0, 9], observed=seen), -0.5 * np.log(2 * np.pi), rtol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [
        np.ma.array([0, 0, 0, 0, 0], np.uint8, mask=[0, 0, 0, 0, 1]),
        np.ma.array([0, 0, 0, 0, 0], np.uint64, mask=[0, 0, 0, 0, 1]),
        pd.Series([0, 0, 0, 0, None], dtype="Int64"),
        [0, 0, 0, 0, None],
    ],
)
def test_a_missing_label_leaves_its_row_out(labels):
    fit = jg.fit_groups(np.r_[TABLE, [[99, 0]]], labels, covariance="diagonal")
    assert_allclose(fit.model.mean, [TABLE.mean(0)], rtol=1e-6)


def test_logpdf_takes_a_number_for_the_mean_of_a_matrix():
    cov = np.array([[2, 1], [1, 2]])
    for dtype in np.float32, np.float64:
        value = jg.logpdf(np.ones(2, dtype), np.zeros((), dtype), cov.astype(dtype))
        assert value.shape == ()
        assert_allclose(value, oracle.logpdf(np.ones(2), np.zeros(2), cov), rtol=1e-6)


def test_objects_do_not_change_with_the_arrays_that_they_were_given():
    mean, matrix = aligned((2,), np.dtype("f4")), aligned((2, 2), np.dtype("f4"))
    mean[:], matrix[:], listed = 1, np.eye(2), [[1, 0], [0, 1]]
    g = Gaussian.low_rank(mean, mean, matrix)
    sensors = [LinearGaussian(a, g) for a in (matrix, listed, pd.DataFrame(matrix, copy=False))]
    mean[:], matrix[:], listed[0][0] = 7, 7, 7
    assert_array_equal([g.mean, *g.parameters["loadings"]], [[1, 1], [1, 0], [0, 1]])
    assert_array_equal([sensor.matrix for sensor in sensors], [np.eye(2)] * 3)


def test_constructors_still_take_what_jax_gives_them():
    mixture = jg.Mixture.from_weights([1, 1, 1, 1], plain())
    assert_array_equal(jax.tree.map(jnp.ones_like, mixture).log_weights, np.ones(4))
    assert jax.vmap(Gaussian.entropy, [Gaussian(0, 0)])(plain().broadcast()).shape == (4,)
    assert pickle.loads(pickle.dumps(mixture.with_columns(list("abc")))).columns[2] == "c"


CAPPED = """
import resource
import jax, numpy as np, pytest
import jaxgauss as jg

x, key = np.random.default_rng(0).normal(size=(100, 2)), jax.random.key(0)
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for call in [
    lambda: jg.fit_groups(x, np.zeros(100, int), 10**9),
    lambda: jg.fit_groups(np.ones((100, 1000)), np.zeros(100, int), 10**5),
    lambda: jg.fit_mixture(key, x, 2, restarts=10**8),
    lambda: jg.fit_mixture(key, x, 1000, restarts=10**4),
    lambda: jg.fit_mixture(key, x, 10**6),
    lambda: jg.fit_mixture(key, x, 10**4),
]:
    with pytest.raises(ValueError, match="limit"):
        call()
"""


@pytest.mark.exhaustive
def test_sizes_past_the_limits_are_refused_at_once():
    subprocess.run([sys.executable, "-c", CAPPED], check=True, timeout=300)
