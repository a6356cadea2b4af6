"""`jax.debug_nans` and `jax.debug_infs` pass clean calls, and stop the others."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import public_calls
import pytest

import jaxgauss as jg

MAIN = ["logpdf", "condition", "posterior", "cdf", "fit"]
TRANSFORMS = {
    "direct": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2).sum()),
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAIN)
def test_clean_calls(rng, name):
    fixed, moving = public_calls.split(public_calls.arrays(rng, 40) | public_calls.models())
    total = partial(public_calls.total, name, fixed)
    with jax.debug_nans(True):
        values = total(moving), jax.jit(total)(moving), jax.value_and_grad(total)(moving)[0]
    np.testing.assert_allclose(values, total(moving), rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_singular_density_is_stopped(transform):
    density = transform(lambda x: jg.logpdf(x, np.zeros(2), np.ones((2, 2))))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        density(jnp.ones(2))


def test_an_infinite_distance_is_stopped():
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="inf"):
        jg.logpdf(jnp.full(2, 1e30), np.zeros(2), np.eye(2))


@pytest.mark.exhaustive
def test_a_failed_fit_is_stopped(rng):
    x = rng.standard_normal((40, 6, 2)).astype(np.float32)
    x[3, 0, 0] = np.inf
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        jg.fit(x)


@pytest.mark.exhaustive
def test_a_call_that_would_run_in_pieces(rng):
    cov = np.tile(oracle.covariances(rng, (), 12).astype(np.float32), (10_000, 1, 1))
    x = np.ones(12, np.float32)
    with jax.debug_nans(True):
        oracle.assert_close(
            jg.logpdf(x, 0 * x, cov), oracle.logpdf(x, 0 * x, cov.astype(float)), 200
        )
        cov[-1] = 1
        with pytest.raises(FloatingPointError, match="nan"):
            jg.logpdf(x, 0 * x, cov)
