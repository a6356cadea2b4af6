"""The code that a CUDA thread gets, run on the CPU. `--backend grid` runs any other test on it."""

import re

import jax
import numpy as np
import operations
import oracle
import pytest
from grid import guarded, run_blocks
from lowering import for_cuda

import jaxgauss as jg
from jaxgauss.covariances import Full
from jaxgauss.engine import operations as engine
from jaxgauss.engine.llvm import cuda, wide

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a card runs the real thing")
MAIN_JOB = ["logpdf", "score_samples", "condition", "posterior", "fit"]


@pytest.fixture
def launches(monkeypatch):
    """The kernel, blocks, inputs and results of every launch that is lowered for a card."""
    seen, launch = [], cuda.on_grid
    monkeypatch.setattr(cuda, "on_grid", lambda *own: seen.append(own) or launch(*own))
    jax.clear_caches()
    with jg.backend("llvm"):
        yield seen


def room(a, at_end=True):
    """For an array like `a`. A card's buffers start and end at multiples of 16 bytes, at least."""
    size = a.size * a.dtype.itemsize
    return guarded(size + -size % wide.BYTES, at_end)[:size].view(a.dtype).reshape(a.shape)


def buffers_of(inputs, at_end=True):
    """Empty, except for the last, which holds the sizes."""
    buffers = [room(a, at_end) for a in inputs]
    buffers[-1][:] = inputs[-1]
    return buffers


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [1, 2, 6, 7, 16, 19])
@pytest.mark.parametrize("name", MAIN_JOB)
def test_every_alignment_and_a_ragged_end(rng, dtype, name, size):
    size += name == "condition" and size == 1
    arrays = operations.problem(rng, (cuda.THREADS + 3,), size, rows=4 * size + 135, dtype=dtype)
    with engine.backend("grid"):
        operations.conform(name, "full", arrays)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param(name, size, marks=() if size == 3 else pytest.mark.exhaustive)
        for name in MAIN_JOB
        for size in (3, 6, 9)
    ],
)
def test_no_thread_leaves_its_buffers(launches, rng, name, size):
    def total(arrays):
        return sum(a.sum() for a in jax.tree.leaves(operations.ours(name, "full", arrays)))

    for batch, rows in [(5, 21), (6, 22), (7, 23)]:
        arrays = operations.problem(rng, (batch,), size, rows=rows, dtype=np.float32)
        for_cuda(jax.value_and_grad(total), arrays)
    assert launches
    for kernel, blocks, inputs, types in launches:
        for at_end in (False, True):
            buffers, results = buffers_of(inputs, at_end), [room(a, at_end) for a in types]
            for a in buffers[:-1]:
                a[:] = rng.integers(-2, 3, a.shape) * (a.dtype.kind == "f")
            for a in results:
                a[:] = 12345
            run_blocks(kernel, range(blocks), buffers, results)
            assert not any((a == 12345).any() for a in results)


@pytest.mark.parametrize(("problems", "points"), [(2**28 + 5, 1), (2**20 + 1, 1023)])
def test_buffers_of_over_two_to_the_31_numbers(launches, rng, problems, points):
    """Only the last blocks run, so only the ends of the buffers take any memory."""
    shapes = (problems, 1, 3, 3), (problems, points, 3), (problems, 1, 3)
    types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    for_cuda(lambda lower, x, mean: jg.Gaussian(mean, Full(lower)).log_prob(x), *types)
    ((kernel, blocks, inputs, (result,)),) = launches
    buffers, found = buffers_of(inputs), room(result)
    assert max(a.size for a in buffers) > 2**31
    cov, (lower, x, mean, _) = oracle.covariances(rng, (), 3), buffers
    lower[-1], x[-1] = np.linalg.cholesky(cov), rng.standard_normal(x.shape[1:])
    run_blocks(kernel, range(blocks - 2, blocks), buffers, [found])
    oracle.assert_close(found[-1].ravel(), oracle.logpdf(x[-1], mean[-1], cov))


def test_the_ptx_has_wide_loads_and_exact_arithmetic(launches, rng):
    arrays = operations.problem(rng, (9,), 7, dtype=np.float32)
    for_cuda(jg.logpdf, arrays["x"], arrays["mean"], arrays["cov"])
    for_cuda(jg.logpdf, arrays["x"][:4], arrays["mean"][:4], arrays["cov"][:4])
    (kernel,) = {own[0] for own in launches}
    text = cuda.ptx(kernel)
    assert len(re.findall(r"ld\.global\.nc\.v4", text)) >= (49 + 7 + 7) / 4
    # Without a rounding mode, ptxas may fuse or approximate.
    assert not re.search(r"\.approx|\.ftz|div\.full|(add|sub|mul)\.f32", text)
