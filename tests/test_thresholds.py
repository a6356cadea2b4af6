"""The conformance suite on both sides of every threshold."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import oracle
import pytest
from operations import OPERATIONS, conform, expected, ours, problem

import jaxgauss as jg
from jaxgauss.engine import thresholds

KERNELS = ["logpdf", "log_prob", "condition", "posterior", "fit"]


def sides(threshold):
    return [threshold, threshold + 1]


@pytest.mark.parametrize("size", [math.isqrt(thresholds.GENERATED_ENTRIES) + d for d in (-40, 1)])
@pytest.mark.parametrize("name", ["logpdf", "condition"])
def test_order_at_which_the_library_takes_over(rng, name, size):
    conform(name, "full", problem(rng, (9,), size, dtype=np.float32))


@pytest.mark.parametrize(
    "size", [math.isqrt(thresholds.GENERATED_ENTRIES // 4) + d for d in (-2, 1)]
)
@pytest.mark.parametrize("count", sides(thresholds.FEW_PROBLEMS - 1))
def test_few_problems(rng, dtype, count, size):
    conform("logpdf", "full", problem(rng, (count,), size, dtype=dtype))


@pytest.mark.parametrize("size", [1, 8, 9, 25])
@pytest.mark.parametrize("rows", [*sides(thresholds.BLOCK_ROWS // 2), 16, 1500])
def test_many_points(rng, dtype, rows, size):
    conform("score_samples", "full", problem(rng, (3,), size, rows=rows, dtype=dtype))


@pytest.mark.parametrize("seen", sides(thresholds.INFORMATION_COUNT - 1))
def test_information_form(rng, dtype, seen):
    conform("posterior", "full", problem(rng, (3,), 3, seen=seen, dtype=dtype))


@pytest.mark.parametrize("seen", sides(2 * thresholds.INFORMATION_COUNT))
def test_many_observations(rng, dtype, seen):
    conform("posterior", "diagonal", problem(rng, (3,), 3, seen=seen, dtype=dtype))


@pytest.mark.parametrize("structure", ["full", "diagonal"])
@pytest.mark.parametrize("rows", [*sides(thresholds.SEGMENT_ROWS), 5003, 2**19 + 77])
def test_blocks_of_rows(rng, rows, structure):
    conform("fit", structure, problem(rng, (2,), 2, rows=rows, dtype=np.float32), units=30)


@pytest.mark.parametrize("size", sides(thresholds.JACOBI_ORDER))
def test_principal_axes(rng, size):
    conform("principal_axes", "full", problem(rng, (9,), size, dtype=np.float32))


@pytest.mark.parametrize("size", [4, 11])
def test_principal_variances_in_very_different_units(rng, size):
    cov = problem(rng, (4,), size)["cov"]
    lower = (np.linalg.cholesky(cov) * 10 ** rng.uniform(-6, 6, (4, size, 1))).astype(np.float32)
    variances, axes = map(np.asarray, jg.Gaussian.from_cholesky(0, lower).principal_axes())
    with mpmath.workdps(60):
        exact = [list(mpmath.svd_r(mpmath.matrix(a.tolist()), compute_uv=False)) for a in lower]
    np.testing.assert_allclose(variances, np.array(exact, float) ** 2, rtol=1e-5)
    np.testing.assert_allclose(axes.mT @ axes, np.tile(np.eye(size), (4, 1, 1)), atol=1e-5)


def test_principal_axes_do_not_depend_on_their_neighbours(rng):
    lower = np.linalg.cholesky(problem(rng, (9,), 7)["cov"]).astype(np.float32)
    mixed = lower.copy()
    mixed[1], mixed[2, :, 3], mixed[3] = np.eye(7), 0, np.nan
    find = jax.jit(lambda lower: jg.Gaussian.from_cholesky(0, lower).principal_axes())
    for a, b in zip(find(lower), find(mixed), strict=True):
        np.testing.assert_array_equal(a[4:], b[4:])
        assert np.isnan(b[3]).all()
    variances, axes = (np.asarray(a[1:3], float) for a in find(mixed))
    np.testing.assert_allclose(axes.mT @ axes, np.tile(np.eye(7), (2, 1, 1)), atol=1e-5)
    np.testing.assert_allclose(
        axes * variances[:, None] @ axes.mT, mixed[1:3] @ mixed[1:3].mT, atol=1e-5
    )


@pytest.mark.parametrize("name", KERNELS)
def test_several_chunks_and_a_remainder(rng, name):
    conform(name, "full", problem(rng, (1499,), 6, rows=200, dtype=np.float32))


@pytest.mark.parametrize("size", [8, 9, 11, 12])
@pytest.mark.parametrize("name", ["logpdf", "log_prob"])
def test_written_out_or_in_loops(rng, name, size):
    conform(name, "full", problem(rng, (9,), size, dtype=np.float32))


@pytest.mark.parametrize("rows", sides(8 * thresholds.BLOCK_ROWS))
def test_short_datasets(rng, rows):
    arrays = problem(rng, (9,), 5, rows=rows, dtype=np.float32)
    conform("fit", "full", arrays)
    weights = rng.integers(0, 3, (9, rows))
    x = np.where(weights[..., None] == 0, np.nan, arrays["data"])
    g = jg.fit(x, weights=weights).model
    repeated = (
        oracle.moments(np.repeat(a, w, 0).astype(float)) for a, w in zip(x, weights, strict=True)
    )
    oracle.assert_close((g.mean, g.cov), tuple(map(np.array, zip(*repeated, strict=True))), 200)


SQUARING = ["properties", "marginal", "affine", "predict", "observed", "impute"]
SEVERAL_BLOCKS = 19


@pytest.mark.parametrize("size", [*sides(3), SEVERAL_BLOCKS, 82])
@pytest.mark.parametrize("name", SQUARING)
def test_roots_by_squaring(rng, name, size):
    conform(
        name, "full", problem(rng, (9,), size, seen=size // 2 + 2 * (size > 4), dtype=np.float32)
    )


@pytest.mark.parametrize(
    "name", [*SQUARING, "from_precision", "log_prob", "condition", "posterior", "principal_axes"]
)
def test_derivatives_over_several_blocks(rng, x64, name):
    arrays, direction = (problem(rng, (9,), SEVERAL_BLOCKS, seen=9) for _ in range(2))
    step = 1e-6

    def total(method, t):
        moved = jax.tree.map(lambda a, b: a + t * b, arrays, direction)
        return sum((a**2).sum() for a in jax.tree.leaves(method(name, "full", moved)))

    slope = (total(expected, step) - total(expected, -step)) / (2 * step)
    np.testing.assert_allclose(jax.jit(jax.grad(partial(total, ours)))(0.0), slope, rtol=1e-6)


@pytest.mark.parametrize("size", [2, 9])
def test_gradient_over_several_segments_of_points(rng, x64, backend, size):
    cov, x = oracle.covariances(rng, (), size), rng.standard_normal((341, size))
    weights, pull = rng.standard_normal(len(x)), oracle.solve(cov, x)
    weights[250], x[250] = 0, np.nan

    def total(x, mean, cov):
        return jnp.where(weights == 0, 0, weights * jg.logpdf(x, mean, cov)).sum()

    scaled = weights[:, None] * pull
    by_cov = 0.5 * (scaled.T @ pull - weights.sum() * np.linalg.inv(cov))
    found = jax.jit(jax.grad(total, (0, 1, 2)))(x, np.zeros(size), cov)
    oracle.assert_close(found, (-scaled, scaled.sum(0), by_cov), 2000)
    curvature = jax.jit(jax.jacrev(jax.grad(total, 1), 1))(x, np.zeros(size), cov)
    oracle.assert_close(curvature, -weights.sum() * np.linalg.inv(cov), 2000)


@pytest.mark.parametrize("size", [5, SEVERAL_BLOCKS])
@pytest.mark.parametrize("pivot", [1e-4, 0])
def test_squared_roots_keep_a_small_pivot_beside_easy_neighbours(rng, pivot, size):
    lower = np.tile(np.eye(size, dtype=np.float32), (9, 1, 1))
    lower[4, -1, -2:] = 1, pivot
    g, wanted = jg.Gaussian.from_cholesky(0, lower), np.where(np.arange(9) == 4, pivot, 1)
    x = np.where(np.arange(size) < size - 2, 0, np.nan).astype(np.float32)
    for root in [g.marginal(range(1, size)), g.affine(np.eye(size)), g.impute(x)]:
        np.testing.assert_allclose(root.cholesky[:, -1, -1], wanted, rtol=1e-3)
    np.testing.assert_allclose(g.principal_axes().variances[4, -1], pivot**2 / 2, 1e-2, 1e-14)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "fit_known_mean"])
def test_each_backend(backend, rng, dtype, name):
    conform(name, "full", problem(rng, (19,), 3, dtype=dtype))


@pytest.mark.parametrize("name", ["logpdf", "condition", "posterior", "impute", "fit"])
def test_the_librarys_reflections(rng, name):
    with jg.backend("xla"):
        conform(name, "full", problem(rng, (3,), thresholds.LIBRARY_ORDER + 1, dtype=np.float32))
