"""What XLA's GPU compiler and ptxas make of the main job. This needs the `cuda` extra."""

from dataclasses import replace
from importlib.util import find_spec

import jax
import numpy as np
import pytest

import jaxgauss as jg

if not find_spec("jax_cuda13_plugin"):
    pytest.skip("needs the cuda extra", allow_module_level=True)

from benchmarks import census

pytestmark = pytest.mark.exhaustive
ONE_LAUNCH = ["logpdf", "log_prob", "from_cov", "from_precision", "score_samples", "condition"]
ONE_LAUNCH += ["posterior", "kl_divergence", "wasserstein"]


@pytest.fixture(autouse=True)
def usual_rules():
    """The benchmark's formulas broadcast freely."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize(("card", "size"), [("H100", 3), ("T4", 7), ("H100", 8), ("H100", 16)])
@pytest.mark.parametrize("work", [*ONE_LAUNCH, "gradient", "fit"])
def test_generated_code(work, card, size):
    found = census.of_row(census.row_for(work, size), "llvm", card)
    # A gradient's other launch fills its cotangent.
    assert found.launches == {"gradient": 2, "fit": 3}.get(work, 1)
    assert found.waits == 0
    assert found.traffic < (1.5 if work == "fit" else 1.1)
    assert size > 8 or not found.spilt


@pytest.mark.parametrize(
    "work", ["logpdf", "condition", "posterior", "kl_divergence", "wasserstein"]
)
def test_a_pullback_is_one_launch(work):
    row = census.row_for(work, 6)
    found = census.of_row(replace(row, mode="grad"), "llvm", "H100")
    assert (found.launches, found.waits) == (2, 0)


def test_float64():
    with jax.enable_x64():
        found = census.of_row(census.row_for("posterior", 5), "llvm", "T4", "float64")
    assert (found.launches, found.waits) == (1, 0)


@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.parametrize("work", ["logpdf", "score_samples", "fit", "condition", "posterior"])
def test_xla(work, size):
    found = census.of_row(census.row_for(work, size), "xla", "H100")
    assert found.loops == 0
    assert found.waits <= 1


def test_new_sizes_need_no_new_kernel():
    def fitted(*shape):
        with jg.backend("llvm"):
            return census.census(jg.fit, [np.empty(shape, np.float32)], "H100")

    fitted(100, 50, 2)
    known = census.cuda.ptx.cache_info().currsize
    assert fitted(333, 77, 2).waits == 0
    assert census.cuda.ptx.cache_info().currsize == known
