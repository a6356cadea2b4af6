"""Round trips through `numpy.savez`, and what earlier versions stored."""

import io
import pickle

import jax
import numpy as np
import operations
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxgauss as jg

KINDS = ["full", "diagonal", "isotropic", "low_rank"]


def stored(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    file.seek(0)
    with np.load(file, allow_pickle=False) as loaded:
        return dict(loaded)


def reloaded(g):
    return jg.Gaussian.from_parameters(**stored(kind=g.kind, **g.parameters))


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for pair in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert_array_equal(*pair, strict=True)


def example(rng, kind, dtype=np.float32, shared=False):
    cov = oracle.covariances(rng, () if shared else (5,), 3)
    return operations.build(kind, dtype(rng.standard_normal((5, 3))), dtype(cov))


@pytest.mark.parametrize("structure", KINDS)
def test_round_trip_is_exact(rng, structure, dtype):
    g = example(rng, structure, dtype)
    assert g.kind == structure
    assert_identical(reloaded(g), g)
    assert_identical(
        jax.jit(lambda p: jg.Gaussian.from_parameters(structure, **p))(g.parameters), g
    )


@pytest.mark.parametrize("structure", KINDS)
def test_a_shared_covariance_is_stored_once(rng, structure):
    g = example(rng, structure, shared=True)
    assert all(len(a) == (5 if name == "mean" else 1) for name, a in g.parameters.items())
    assert_identical(reloaded(g), g)


def test_parameters_are_the_arguments_of_the_factories():
    g = jg.Gaussian.low_rank([1, 2], [4, 0], [[3], [5]])
    expected = {"mean": [1, 2], "variance": [4, 0], "loadings": [[3], [5]]}
    assert {name: a.tolist() for name, a in g.parameters.items()} == expected
    assert_identical(jg.Gaussian.low_rank(**g.parameters), g)


def test_variances_of_every_size_come_back_exactly(rng):
    g = jg.Gaussian.diagonal(0, np.float32([0, *10 ** rng.uniform(-37, 38, 10_000)]))
    assert_identical(reloaded(g), g)


def test_singular_and_failed_members_come_back():
    lower = np.float32([np.eye(3), [[1, 0, 0], [2, 0, 0], [3, 0, 1e-6]], *[np.eye(3)] * 3])
    lower[2, 0, 0] = np.nan
    g = jax.jit(jg.Gaussian.from_cholesky)(np.zeros((5, 3), np.float32), lower)
    assert np.isnan(g.parameters["lower"]).any((1, 2)).tolist() == [0, 0, 1, 0, 0]
    assert_identical(reloaded(g), g)
    with pytest.raises(ValueError, match=r"not lower triangular.* position 1"):
        jg.Gaussian.from_parameters("full", mean=g.mean, lower=g.cholesky.mT)


def test_mixture_and_linear_model(rng):
    g = example(rng, "diagonal")
    mixture = jg.Mixture.from_weights(rng.random(5), g)
    saved = stored(weights=mixture.weights, kind=g.kind, **mixture.components.parameters)
    back = jg.Mixture.from_weights(saved.pop("weights"), jg.Gaussian.from_parameters(**saved))
    assert_identical(back.components, g)
    oracle.assert_close(back.weights, mixture.weights, units=2)
    sensor = jg.LinearGaussian(np.float32(rng.random((3, 2))), g)
    saved = stored(matrix=sensor.matrix, kind=g.kind, **sensor.noise.parameters)
    back = jg.LinearGaussian(saved.pop("matrix"), jg.Gaussian.from_parameters(**saved))
    assert_identical(back, sensor)


def test_errors():
    with pytest.raises(ValueError, match="kind must be one of 'full'"):
        jg.Gaussian.from_parameters("spherical", mean=[0], variance=1)
    with pytest.raises(TypeError, match="mean, lower, but got mean, cov"):
        jg.Gaussian.from_parameters("full", mean=[0], cov=[[1]])
    with pytest.raises(ValueError, match="negative at batch position 1"):
        jg.Gaussian.from_parameters("isotropic", mean=[0], variance=[np.nan, -1])


@pytest.mark.parametrize(
    ("stored", "cov"),
    [
        ({"kind": "full", "lower": [[2, 0], [1, 1]]}, [[4, 2], [2, 2]]),
        ({"kind": "diagonal", "variance": [4, 9]}, [[4, 0], [0, 9]]),
        ({"kind": "isotropic", "variance": 4}, [[4, 0], [0, 4]]),
        ({"kind": "low_rank", "variance": [1, 4], "loadings": [[1], [2]]}, [[2, 2], [2, 8]]),
    ],
)
def test_what_version_0_2_stored_keeps_its_meaning(stored, cov):
    g = jg.Gaussian.from_parameters(**{k: np.array(v) for k, v in stored.items()}, mean=[1, 2])
    np.testing.assert_allclose(g.cov, cov, rtol=1e-6)


def test_a_mixture_and_a_linear_model_that_version_0_2_stored():
    parts = {"kind": "full", "mean": [[0], [3]], "lower": [[[2]]]}
    saved = stored(weights=np.float32([0.25, 0.75]), **parts)
    mixture = jg.Mixture.from_weights(saved.pop("weights"), jg.Gaussian.from_parameters(**saved))
    assert_allclose(
        mixture.log_prob([1]), np.log(stats.norm([0, 3], 2).pdf(1) @ [0.25, 0.75]), 1e-6
    )
    saved = stored(matrix=np.float32([[1, 2]]), kind="isotropic", mean=[5], variance=4)
    sensor = jg.LinearGaussian(saved.pop("matrix"), jg.Gaussian.from_parameters(**saved))
    reading = sensor.predict(jg.Gaussian.isotropic([1, 1], 1))
    assert_allclose([reading.mean[0], reading.variance[0]], [8, 9], 1e-6)


def pickled_by_version_0_2(kind, covariances, precisions, upper):
    """That version's pickle: the class by its path, and then exactly these attributes."""
    state = {"n_components": 2, "covariance_type": kind, "tol": 1e-3, "reg_covar": None}
    state |= {"max_iter": 100, "n_init": 1, "init_params": "kmeans", "weights_init": None}
    state |= {"means_init": None, "precisions_init": None, "random_state": 0, "warm_start": False}
    state |= {"verbose": 0, "verbose_interval": 10, "n_features_in_": 2}
    state |= {"feature_names_in_": np.array(["u", "v"], object), "reg_covar_": np.zeros(2)}
    state |= {"weights_": np.array([0.25, 0.75]), "means_": np.array([[6.0, 7], [1, 1]])}
    state |= {"covariances_": covariances, "precisions_": precisions, "precisions_cholesky_": upper}
    state |= {"converged_": True, "n_iter_": 2, "lower_bound_": -3.3, "lower_bounds_": [-3.4, -3.3]}
    # In protocol 2: look the class up, make a bare instance, and give it the state.
    instance = b"\x80\x02cjaxgauss.sklearn.estimator\nGaussianMixture\n)\x81"
    return instance + pickle.dumps(state, 2)[2:-1] + b"b.", state


@pytest.mark.parametrize(
    "kind",
    [
        "full",
        *(pytest.param(k, marks=pytest.mark.exhaustive) for k in ("tied", "diag", "spherical")),
    ],
)
def test_an_estimator_that_version_0_2_pickled(rng, kind):
    full = np.array([[[2, 0.6], [0.6, 1]], [[0.5, -0.2], [-0.2, 3]]])
    if kind in ("full", "tied"):
        own = full if kind == "full" else full[0]
        spreads = own, np.linalg.inv(own), np.linalg.inv(np.linalg.cholesky(own)).mT
        dense = np.broadcast_to(own, full.shape)
    else:
        own = full.diagonal(0, 1, 2) if kind == "diag" else full[:, 0, 0]
        spreads, dense = (own, 1 / own, own**-0.5), own.reshape(2, -1, 1) * np.eye(2)
    data, state = pickled_by_version_0_2(kind, *spreads)
    model = pickle.loads(data)
    np.testing.assert_equal(vars(model), state)

    x = pd.DataFrame(rng.normal(size=(40, 2)) + state["means_"].repeat(20, 0), columns=["u", "v"])
    joint = np.log(state["weights_"]) + oracle.logpdf(x.to_numpy()[:, None], state["means_"], dense)
    assert_allclose(model.score_samples(x), special.logsumexp(joint, 1), 1e-12)
    assert_allclose(model.predict_proba(x), special.softmax(joint, 1), atol=1e-12)
    assert_allclose(model.to_mixture().components.cov, dense, atol=1e-6)
    assert model.sample(3)[0].shape == (3, 2) and "n_components=2" in repr(model)
    assert_allclose(model.set_params(warm_start=True).fit(x).weights_, 0.5, atol=0.01)
