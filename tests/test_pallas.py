"""The Mosaic GPU kernels: on a card if there is one, in the interpreter, and lowered for CUDA."""

import contextlib

import jax
import numpy as np
import oracle
import pytest
from jax.experimental.pallas import mosaic_gpu

import jaxgauss as jg
from jaxgauss.kernels import routes
from jaxgauss.kernels.densities import density
from jaxgauss.kernels.engine.fused import Fused
from jaxgauss.kernels.moments import one_pass
from jaxgauss.kernels.moments.rows import Rows

ROUTE = routes.named("pallas", "accelerator")
pytestmark = pytest.mark.exhaustive


@pytest.fixture
def runnable():
    on_card = jax.default_backend() == "gpu"
    if not on_card and not hasattr(mosaic_gpu, "force_gpu_interpret_mode"):
        pytest.skip("the interpreter came with JAX 0.11")
    with contextlib.nullcontext() if on_card else mosaic_gpu.force_gpu_interpret_mode():
        yield


@pytest.mark.parametrize(("count", "size"), [(5, 1), (131, 4)])
def test_log_density(runnable, rng, count, size):
    cov = oracle.covariances(rng, (count,), size).astype(np.float32)
    x, mean = rng.standard_normal((2, count, size), np.float32)
    expected = oracle.logpdf(x, mean, cov)
    cov[1], x[2, 0] = -cov[1], np.inf
    expected[1:3] = np.nan, -np.inf
    with routes.forced(ROUTE):
        actual = Fused(density._logpdf_entries, 0).over(
            "accelerator", jax.device_put([cov, x, mean])
        )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(130, 23, 3), (1, 263, 1)])
def test_moments(runnable, rng, shape):
    x = jax.numpy.asarray(rng.standard_normal(shape, np.float32) + 100)
    total, raw = one_pass.in_threads(ROUTE, Rows(x, x[:, :1], 0 * x[:, :1], None))
    centred = np.asarray(x - x[:, :1], np.float64)
    oracle.assert_close((total, raw), (centred.sum(1), centred.mT @ centred), 20)


@pytest.mark.parametrize("size", [3, 8])
def test_they_lower_for_cuda(dtype, size):
    def job(x):
        g = jg.fit(x).model
        return jg.logpdf(x[:, 0], g.mean, g.cov)

    with routes.forced(ROUTE):
        traced = jax.jit(job).trace(jax.ShapeDtypeStruct((1000, 50, size), dtype))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2
