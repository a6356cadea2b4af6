"""Every operation and structure against the dense oracle, under each way of calling it."""

import chex
import jax
import numpy as np
import operations
import pytest
from operations import FULL_ONLY, OPERATIONS, STRUCTURES, conform, problem

import jaxgauss as jg

CASES = [
    (name, structure)
    for structure in STRUCTURES
    for name in OPERATIONS
    if structure == "full" or name not in FULL_ONLY
]
# A low-rank Gaussian has a square root of its own, and is fitted by another model.
OWN_TESTS = [*FULL_ONLY, "log_prob", "sample", "fit", "fit_known_mean"]
CASES += [(name, "low_rank") for name in OPERATIONS if name not in OWN_TESTS]


@pytest.mark.parametrize(("name", "structure"), CASES)
def test_operation(rng, dtype, name, structure):
    conform(name, structure, problem(rng, (2, 3), 5, dtype=dtype))


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "condition"])
@pytest.mark.exhaustive
def test_one_dimension_without_a_batch(rng, name):
    conform(name, "full", problem(rng, (), 1, dtype=np.float32))


@pytest.mark.parametrize("name", OPERATIONS)
def test_empty_batch(rng, name):
    conform(name, "full", problem(rng, (0,), 3, dtype=np.float32))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_main_job(self):
        arrays = problem(np.random.default_rng(0), (2, 3), 5, dtype=np.float32)
        for name in ["fit", "score_samples", "condition", "posterior"]:
            conform(name, "full", arrays, self.variant)


@pytest.mark.parametrize("name", ["logpdf", "fit", "score_samples", "condition", "posterior"])
@pytest.mark.exhaustive
def test_nested_vmap(rng, name):
    conform(
        name, "full", problem(rng, (2, 3), 5, dtype=np.float32), lambda f: jax.vmap(jax.vmap(f))
    )


SHARED = {
    "matrices": (["cov", "noise", "matrix"], np.s_[:1, :1]),
    "first axis": (["cov", "noise", "matrix", "mean"], np.s_[:1]),
    "second axis": (["cov", "noise", "matrix", "offset"], np.s_[:, :1]),
    "sensor": (["noise", "matrix", "x", "z"], np.s_[:1]),
}


@pytest.mark.parametrize("pattern", SHARED)
@pytest.mark.parametrize("name", ["logpdf", "condition", "posterior"])
@pytest.mark.exhaustive
def test_broadcasting(rng, name, pattern):
    names, index = SHARED[pattern]
    whole = problem(rng, (2, 3), 3, dtype=np.float32)
    shared = whole | {key: whole[key][index] for key in names}
    repeated = {key: np.broadcast_to(a, whole[key].shape) for key, a in shared.items()}
    actual = operations.ours(name, "full", shared)
    operations.oracle.assert_close(actual, operations.expected(name, "full", repeated))


@pytest.mark.exhaustive
def test_problem_axes_on_both_sides_of_a_point_axis(rng):
    cov = operations.oracle.covariances(rng, (2, 1, 3), 2)
    x = rng.standard_normal((5, 2, 4, 1, 2))
    expected = operations.oracle.logpdf(x, np.zeros(2), cov)
    operations.oracle.assert_close(jg.logpdf(x, np.zeros(2), cov), expected)


def test_repeated_calls_compile_nothing(rng, compilations):
    def call_everything():
        arrays = problem(rng, (2, 3), 5, dtype=np.float32)
        for name in OPERATIONS:
            operations.ours(name, "full", arrays)

    call_everything()
    with compilations() as seen:
        call_everything()
        assert not seen
        jax.jit(lambda x: x + 1)(1)
        assert seen
