"""`jax.export`, through serialisation and back."""

from functools import partial

import jax
import numpy as np
import operations
import oracle
import public_calls
import pytest

import jaxgauss as jg

MAIN = ["logpdf", "score_samples", "condition", "posterior", "sample", "cdf", "fit_groups"]


def restored(function, *arguments, vjp_order=0, **options):
    exported = jax.export.export(jax.jit(function), **options)(*arguments)
    return jax.export.deserialize(exported.serialize(vjp_order))


def assert_same(actual, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4), actual, expected)


def test_a_pipeline_with_a_fit(rng):
    def pipeline(x):
        return jg.fit(x).model.score_samples(x)

    x = rng.standard_normal((20, 30, 3)).astype(np.float32)
    mean, cov = oracle.moments(x.astype(float))
    expected = oracle.logpdf(x, mean[:, None], cov[:, None])
    oracle.assert_close(restored(pipeline, x).call(x), expected, 200)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "platforms"), [(3, ("cpu", "cuda")), (70, ("cpu",))])
def test_the_gradient_of_an_exported_fit(rng, size, platforms):
    def likelihood(x):
        return jg.fit(x).log_likelihood.sum()

    x = rng.standard_normal((2, 4 * size, size)).astype(np.float32)
    loaded = restored(likelihood, x, vjp_order=1, platforms=platforms)
    mean, cov = oracle.moments(x.astype(float))
    assert_same(jax.grad(loaded.call)(x), -oracle.solve(cov[:, None], x - mean[:, None]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["logpdf", "condition"])
def test_many_problems_against_the_dense_formulas(rng, name):
    def exported(function):
        return lambda arrays: restored(function, arrays).call(arrays)

    operations.conform(
        name, "full", operations.problem(rng, (700,), 12, dtype=np.float32), exported
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAIN)
def test_values_and_gradients(rng, name):
    def both(arrays):
        fixed, moving = public_calls.split(arrays)
        return jax.value_and_grad(partial(public_calls.total, name, fixed | models))(moving)

    arrays, models = public_calls.arrays(rng, 40), public_calls.models()
    assert_same(restored(both, arrays).call(arrays), jax.jit(both)(arrays))


@pytest.mark.exhaustive
def test_a_mixture_fit(rng):
    def means(x):
        return jg.fit_mixture(jax.random.key(0), x, 2).model.components.mean

    x = public_calls.arrays(rng, 40)["x"]
    found = np.sort(restored(means, x).call(x), axis=0)
    assert_same(found, np.stack([x[::2].mean(0), x[1::2].mean(0)]))


@pytest.mark.exhaustive
def test_every_public_object_goes_in_and_comes_out(rng):
    arguments = public_calls.arrays(rng, 40) | public_calls.models()
    names = ["isotropic", "low_rank", "sensor", "posterior", "from_weights", "fit_weighted"]
    objects = [public_calls.call(name, arguments) for name in [*names, "moments", "gradient_check"]]
    objects.append(arguments["g"].principal_axes())
    assert_same(restored(lambda objects: objects, objects).call(objects), objects)
