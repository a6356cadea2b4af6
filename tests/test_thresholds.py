"""The conformance suite on both sides of every threshold."""

import numpy as np
import pytest
from operations import conform, problem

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
