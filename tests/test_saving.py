"""Round trips through the public arrays and `numpy.savez`."""

import io

import jax
import numpy as np
import operations
import oracle
import pytest
from numpy.testing import assert_array_equal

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
