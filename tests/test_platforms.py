"""What the programs look like on other back ends, which needs no such device."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import operations
import pytest
from lowering import exact_products, for_cuda, usual_path

import jaxgauss as jg
from jaxgauss.covariances import Full

LIBRARY_CALL = "cusolver|cublas|stablehlo.cholesky|stablehlo.triangular_solve"
PAIRS = [("mean", "cov"), ("offset", "noise")]


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("name", ["logpdf", "score_samples", "sample", "joint", "posterior", "fit"])
@pytest.mark.exhaustive
def test_every_product_has_full_precision_on_a_gpu(rng, name, size):
    def total(arrays):
        return sum(a.sum() for a in jax.tree.leaves(operations.ours(name, "full", arrays)))

    arrays = operations.problem(rng, (2,), size, rows=80, dtype=np.float32)
    text = for_cuda(jax.value_and_grad(total), arrays)
    products = exact_products(text)
    assert products or size == 3


def assert_straight(names):
    assert "stablehlo.multiply" in names
    assert not re.search(f"{LIBRARY_CALL}|while|custom_call", " ".join(names))


def many(arrays):
    return {k: jax.ShapeDtypeStruct((10**6, *a.shape[1:]), a.dtype) for k, a in arrays.items()}


@pytest.mark.parametrize("name", ["logpdf", "log_prob", "score_samples", "condition", "posterior"])
def test_small_problems_on_a_gpu_are_straight_line_code(rng, name):
    def job(arrays):
        case = operations.Ours("full", arrays)
        g, noise = (jg.Gaussian(arrays[m], Full(arrays[c])) for m, c in PAIRS)
        return {
            "logpdf": lambda: jax.grad(lambda cov: jg.logpdf(case.x, case.mean, cov).sum())(
                case.cov
            ),
            "log_prob": lambda: g.log_prob(case.x),
            "score_samples": lambda: g.score_samples(case.data),
            "condition": lambda: g.condition([0, 3], case.x[:, :2]),
            "posterior": lambda: jg.LinearGaussian(case.matrix, noise).posterior(g, case.z),
        }[name]()

    arrays = many(operations.problem(rng, (1,), 4, rows=40, dtype=np.float32))
    # Only the search for the rank of a doubtful matrix has loops, or calls a library.
    with jg.backend("xla"):
        assert_straight(usual_path(job, arrays))
    with jg.backend("llvm"):
        assert for_cuda(job, arrays).count("__gpu$xla.gpu.ptx") == 1
        assert "stablehlo.case" not in usual_path(job, arrays)


def test_small_fits_on_a_gpu_are_straight_line_code():
    with jg.backend("xla"):
        assert_straight(usual_path(jg.fit, jax.ShapeDtypeStruct((10**5, 100, 4), np.float32)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [3, 20])
def test_mixtures_on_a_gpu_keep_full_precision(size):
    def likelihood(x):
        return jg.fit_mixture(jax.random.key(0), x, 3).model.components.mean.sum()

    text = for_cuda(jax.grad(likelihood), jax.ShapeDtypeStruct((10**5, size), np.float32))
    products = exact_products(text)
    assert products or size == 3


def test_importing_changes_no_setting_and_touches_no_device():
    # Setting the number of devices raises once a back end exists.
    script = (
        "import jax; before = dict(jax.config.values); import jaxgauss;"
        "assert all(jax.config.values[key] == value for key, value in before.items());"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_one_file_holds_the_unstable_names_of_jax():
    unstable = re.compile(r"jaxlib\b|jax\.(_src|core|experimental|extend|interpreters|lib)\b")

    def names(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    root = Path(jg.__file__).parent
    users = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if any(map(unstable.match, names(node)))
    }
    assert users == {"unstable.py"}
