"""The conformance suite on both sides of every threshold."""

from functools import partial

import jax
import numpy as np
import pytest
from operations import conform, expected, ours, problem

import jaxgauss as jg
from jaxgauss.kernels import routes

KERNELS = ["logpdf", "log_prob", "condition", "posterior", "fit"]


def sides(threshold):
    return [threshold, threshold + 1]


@pytest.mark.parametrize("size", sides(routes.LANES_SIZE["cpu"]))
@pytest.mark.parametrize("name", ["logpdf", "condition"])
def test_order_at_which_the_library_takes_over(rng, name, size):
    conform(name, "full", problem(rng, (9,), size, dtype=np.float32))


@pytest.mark.parametrize("size", sides(routes.FEW_LANES_SIZE))
@pytest.mark.parametrize("count", sides(routes.FEW_LANES - 1))
def test_few_problems(rng, dtype, count, size):
    conform("logpdf", "full", problem(rng, (count,), size, dtype=dtype))


@pytest.mark.parametrize("size", sides(routes.SCALAR_POINT_SIZE))
@pytest.mark.parametrize("rows", sides(routes.MANY_POINTS - 1))
def test_many_points(rng, dtype, rows, size):
    conform("score_samples", "full", problem(rng, (3,), size, rows=rows, dtype=dtype))


@pytest.mark.parametrize("seen", sides(routes.INFORMATION_COUNT - 1))
def test_information_form(rng, dtype, seen):
    conform("posterior", "full", problem(rng, (3,), 3, seen=seen, dtype=dtype))


@pytest.mark.parametrize("seen", sides(routes.MANY_OBSERVATIONS))
def test_many_observations(rng, dtype, seen):
    conform("posterior", "diagonal", problem(rng, (3,), 3, seen=seen, dtype=dtype))


@pytest.mark.parametrize("structure", ["full", "diagonal"])
@pytest.mark.parametrize("rows", [*sides(routes.BLOCK_ROWS), routes.TILE_BYTES // 4 + 77])
def test_blocks_of_rows(rng, rows, structure):
    conform("fit", structure, problem(rng, (2,), 2, rows=rows, dtype=np.float32), units=30)


@pytest.mark.parametrize("size", sides(routes.JACOBI_SIZE))
def test_principal_axes(rng, size):
    conform("principal_axes", "full", problem(rng, (3,), size, dtype=np.float32))


@pytest.mark.parametrize("name", KERNELS)
def test_several_tiles_and_a_remainder(rng, name):
    conform(name, "full", problem(rng, (1499,), 6, rows=200, dtype=np.float32))


@pytest.mark.parametrize("size", [10, 11, 15, 16])
@pytest.mark.parametrize("name", ["logpdf", "log_prob"])
def test_fused_loops(rng, name, size):
    conform(name, "full", problem(rng, (9,), size, dtype=np.float32))


@pytest.mark.parametrize("rows", sides(routes.SHORT_DATASET))
def test_short_datasets(rng, rows):
    conform("fit", "full", problem(rng, (9,), 3, rows=rows, dtype=np.float32))


SQUARING = ["properties", "marginal", "affine", "predict", "observed", "impute"]


@pytest.mark.parametrize("name", SQUARING)
def test_large_roots_by_squaring(rng, name):
    conform(name, "full", problem(rng, (9,), 2 * routes.SQUARED_SIZE + 1, dtype=np.float32))


@pytest.mark.parametrize("name", SQUARING[1:])
def test_derivatives_of_large_roots(rng, x64, name):
    arrays, step = problem(rng, (2,), 2 * routes.SQUARED_SIZE), 1e-6
    direction = problem(rng, (2,), 2 * routes.SQUARED_SIZE)

    def total(method, t):
        moved = jax.tree.map(lambda a, b: a + t * b, arrays, direction)
        return sum((a**2).sum() for a in jax.tree.leaves(method(name, "full", moved)))

    slope = (total(expected, step) - total(expected, -step)) / (2 * step)
    np.testing.assert_allclose(jax.jit(jax.grad(partial(total, ours)))(0.0), slope, rtol=1e-6)


@pytest.mark.parametrize("pivot", [1e-4, 0])
def test_large_roots_keep_a_small_pivot_beside_easy_neighbours(rng, pivot):
    size = routes.SQUARED_SIZE + 2
    lower = np.tile(np.eye(size, dtype=np.float32), (9, 1, 1))
    lower[4, -1, -2:] = 1, pivot
    g, wanted = jg.Gaussian.from_cholesky(0, lower), np.where(np.arange(9) == 4, pivot, 1)
    x = np.where(np.arange(size) < size - 2, 0, np.nan).astype(np.float32)
    for root in [g.marginal(range(1, size)), g.affine(np.eye(size)), g.impute(x)]:
        np.testing.assert_allclose(root.cholesky[:, -1, -1], wanted, rtol=1e-3)
    np.testing.assert_allclose(g.principal_axes().variances[4, -1], pivot**2 / 2, 1e-2, 1e-14)
