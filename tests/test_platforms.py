"""What the programs look like on other back ends, which needs no such device."""

import re
import subprocess
import sys

import jax
import numpy as np
import operations
import pytest

from jaxgauss.kernels import routes
from jaxgauss.kernels.routes import Arithmetic


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("name", ["logpdf", "score_samples", "sample", "joint", "posterior", "fit"])
def test_every_product_has_full_precision_on_a_gpu(rng, name, size):
    def total(arrays):
        return sum(a.sum() for a in jax.tree.leaves(operations.ours(name, "full", arrays)))

    arrays = operations.problem(rng, (2,), size, rows=80, dtype=np.float32)
    traced = jax.jit(jax.value_and_grad(total)).trace(arrays)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or size == 3
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_importing_changes_no_setting_and_touches_no_device():
    # Setting the number of devices raises once a back end exists.
    script = (
        "import jax; before = dict(jax.config.values); import jaxgauss;"
        "assert all(jax.config.values[key] == value for key, value in before.items());"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_choice_of_route():
    def arithmetic(platform, size, problems=10**6, devices=1):
        route, lanes = routes.choose(platform, devices, size, problems, size**2, 4)
        assert (lanes < problems) == (route.tiled and problems > 1)
        return route.arithmetic

    assert arithmetic("cpu", 8) is arithmetic("cpu", 64) is Arithmetic.LANES
    assert arithmetic("cpu", 65) is arithmetic("cpu", 32, problems=1) is Arithmetic.LIBRARY
    assert arithmetic("accelerator", 3) is Arithmetic.SCALAR
    assert arithmetic("accelerator", 200) is Arithmetic.LIBRARY
    assert not routes.choose("cpu", 2, 8, 10**6, 64, 4)[0].tiled
