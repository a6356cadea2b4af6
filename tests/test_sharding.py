"""Two CPU devices, in a process of their own because the count is fixed at start-up."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgauss as jg


def job(x):
    g, z = jg.fit(x).model, x.mean(1)[:, :1] + 1
    evidence = jg.LinearGaussian([[1, 1]], jg.Gaussian.isotropic([0], 1)).posterior(g, z)[1]
    return g.score_samples(x).sum(1) + g.condition([1], z).entropy() + evidence


def shared_gradient(x):
    return jax.grad(lambda cov: jg.logpdf(x, np.zeros(2), cov).sum())(np.eye(2))


def check(kind):
    jax.config.update("jax_num_cpu_devices", 2)
    x = np.random.default_rng(0).standard_normal((6, 9, 2), np.float32)
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    sharded = jax.device_put(x, NamedSharding(mesh, P("d")))
    mapped = jax.shard_map(job, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    compiled = jax.jit(mapped if kind == "manual" else job).lower(sharded).compile()
    result = compiled(sharded)
    np.testing.assert_allclose(result, job(x), rtol=1e-5)
    assert result.sharding.spec == P("d")
    assert kind == "auto" or not re.search("all-(gather|reduce|to-all)", compiled.as_text())
    expected = shared_gradient(x)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(shared_gradient(sharded), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["explicit", "auto", "manual"])
def test_datasets_stay_on_their_devices(kind, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert subprocess.run([sys.executable, __file__, kind], check=False).returncode == 0


if __name__ == "__main__":
    check(sys.argv[1])
