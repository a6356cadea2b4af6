"""Probabilities of boxes, against closed forms, one-dimensional quadrature and SciPy."""

import boxes
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import operations
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from lowering import exact_products, for_cuda
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxgauss as jg
from jaxgauss.kernels.probabilities import normal, sobol

exhaustive = pytest.mark.exhaustive
INF = np.inf
# Most tests share this batch, and so their compiled programs.
COUNT = 8


def pairs(cosine, sine, dtype=np.float32):
    lower = np.zeros((COUNT, 2, 2), dtype)
    lower[:, 0, 0], lower[:, 1, 0], lower[:, 1, 1] = 1, cosine, sine
    return jg.Gaussian.from_cholesky(np.zeros(2, dtype), lower)


def interval(low, high):
    return np.exp(boxes.log_interval(low, high, high - low))


def one_factor(*arguments):
    return np.exp(boxes.log_one_factor(*arguments))


@exhaustive
def test_one_third_and_its_slope():
    def value(correlation):
        lower = [[1, 0], [correlation, jnp.sqrt(1 - correlation**2)]]
        return jg.Gaussian.from_cholesky([0, 0], lower).cdf([0, 0])

    assert_allclose(jax.jit(jax.value_and_grad(value))(0.5), [1 / 3, 0.183776], rtol=3e-6)


@exhaustive
def test_slopes_of_many_points_under_one_covariance(rng):
    # The points fill several chunks, and the last one only in part.
    def total(x, correlation):
        lower = [[1, 0], [correlation, jnp.sqrt(1 - correlation**2)]]
        return jg.Gaussian.from_cholesky([0, 0], lower).cdf(x).sum()

    x = np.float32(2 * rng.standard_normal((2503, 2)))
    by_point, by_correlation = jax.jit(jax.grad(total, (0, 1)))(x, 0.6)
    edges = stats.norm.pdf(x) * special.ndtr((x[:, ::-1] - 0.6 * x) / 0.8)
    assert_allclose(by_point, edges, rtol=1e-4)
    corners = stats.multivariate_normal.pdf(x, cov=[[1, 0.6], [0.6, 1]])
    assert_allclose(by_correlation, corners.sum(), rtol=1e-5)


@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.parametrize("sine", [0.9, 0.3, 1e-2, 1e-5])
def test_two_dimensions_to_rounding_error_also_in_the_tails(rng, dtype, sine, spread):
    g = pairs(np.sqrt(1 - sine**2) * (-1) ** np.arange(COUNT), sine, dtype)
    high = dtype(spread * rng.standard_normal((COUNT, 2)))
    low = dtype(np.where(rng.random((COUNT, 2)) < 0.5, -INF, high - 2))
    expected = [
        one_factor(*row[:, None], a[1:], b[1:], a[0], b[0])
        for row, a, b in zip(*map(np.float64, (g.cholesky[:, 1], low, high)), strict=True)
    ]
    value, eps = g.cdf(high, lower=low), np.finfo(dtype).eps
    assert value.dtype == dtype
    assert_allclose(value, expected, rtol=0, atol=16 * eps)
    assert_allclose(value, expected, rtol=1000 * eps, atol=1e-35)


def test_perfect_correlation_and_infinite_limits():
    g = pairs([1, 1, -1, -1, 0.6, 0.6, 0.6, 0.6], [0] * 4 + [0.8] * 4)
    high = np.float32([[1, 2], [1, 1], [1, 2], [1, -2], [1, INF], [INF] * 2, [1, -INF], [1, 1]])
    low = np.float32([[-INF] * 2] * 7 + [[0, 2]])
    below = special.ndtr(1)
    expected = [below, below, below - special.ndtr(-2), 0, below, 1, 0, 0]
    assert_allclose(g.cdf(high, lower=low), expected, rtol=1e-6)


def test_a_constant_is_below_a_limit_that_it_equals():
    mean, variance = np.float32([0, 3]), np.float32([4, 0])
    high = np.float32([[2, 3], [2, 2.9], [2, 4], [2, 4]] * 2)
    low = np.float32([[-INF, 2], [-INF, 2], [-INF, 3], [0, -INF]] * 2)
    expected = [special.ndtr(1), 0, 0, special.ndtr(1) - 0.5] * 2
    full = jg.Gaussian.from_cholesky(mean, np.tile(np.diag(variance**0.5), (COUNT, 1, 1)))
    for g in (full, jg.Gaussian.diagonal(mean, variance)):
        assert_allclose(g.cdf(high, lower=low), expected, rtol=1e-6)


def test_independent_coordinates_multiply(dtype):
    tail = jg.Gaussian.from_cov(dtype([1]), dtype([[4]])).cdf(INF, lower=21)
    assert_allclose(tail, float(mpmath.ncdf(-10)), rtol=100 * np.finfo(dtype).eps)
    wide = jg.Gaussian.isotropic(np.zeros(50_000, dtype), 0.25)
    assert_allclose(wide.cdf(np.full(50_000, 2)), special.ndtr(4) ** 50_000, rtol=2e-3)


def factor_problems(rng, size, noise, level, count=COUNT):
    noise = noise * rng.uniform(0.7, 1, (count, size))
    weights = np.sqrt(1 - noise**2) * np.where(rng.random((count, size)) < 0.2, -1, 1)
    high = level + 0.3 * rng.standard_normal((count, size))
    low = np.where(rng.random((count, size)) < 0.7, -INF, high - 4)
    expected = [one_factor(*p) for p in zip(weights, noise, low, high, strict=True)]
    cov = weights[..., None] * weights[:, None] + noise[..., None] ** 2 * np.eye(size)
    return np.linalg.cholesky(cov), low, high, expected


@pytest.mark.parametrize("noise", [0.9, 0.3, 0.05, 1e-4])
@pytest.mark.parametrize("level", [0.5, 2, 3.7])
@pytest.mark.exhaustive
def test_more_dimensions_within_the_tolerance(rng, dtype, noise, level):
    size = 10
    lower, low, high, expected = factor_problems(rng, size, noise, level)
    units = 10 ** rng.uniform(-6, 6, size)
    g = jg.Gaussian.from_cholesky(dtype(units), dtype(units[:, None] * lower))
    value = g.cdf(dtype(units * (high + 1)), lower=dtype(units * (low + 1)))
    assert_allclose(value, expected, rtol=0, atol=1e-4)


@exhaustive
def test_singular_covariance_against_the_angle_of_a_cone(rng):
    # Ten half-planes through the origin of a plane leave a wedge.
    angles = rng.uniform(0, 1, (COUNT, 10)) * np.linspace(0, 3.1, COUNT)[:, None]
    angles -= angles[:, :1]
    lower = np.zeros((COUNT, 10, 10), np.float32)
    lower[..., 0], lower[..., 1] = np.cos(angles), np.sin(angles)
    zero = np.zeros((COUNT, 10), np.float32)
    value = jg.Gaussian.from_cholesky(zero[0], lower).cdf(zero, lower=zero - INF)
    assert_allclose(value, (np.pi - np.ptp(angles, axis=1)) / (2 * np.pi), rtol=0, atol=1e-4)


@exhaustive
def test_low_rank_against_scipy_with_broadcasting(rng):
    kind = "low_rank"
    mean, cov = rng.standard_normal((2, 5)), oracle.covariances(rng, (2,), 5)
    x = rng.standard_normal((3, 1, 5)) + 1.5
    expected = [
        stats.multivariate_normal.cdf(x[:, 0], m, c, lower_limit=np.full(5, -2), rng=rng)
        for m, c in zip(mean, oracle.restrict(cov, kind), strict=True)
    ]
    value = operations.build(kind, mean, cov).cdf(x, lower=-2)
    assert_allclose(value.T, expected, rtol=0, atol=1e-4)


@exhaustive
def test_tolerance_far_tails_and_twenty_dimensions(rng):
    lower, low, high, expected = factor_problems(rng, 4, 0.7, 1)
    g = jg.Gaussian.from_cholesky(np.zeros(4), lower)
    assert_allclose(g.cdf(high, lower=low, tolerance=2e-6), expected, rtol=0, atol=2e-6)
    for size, limit in [(4, -5), (20, 1)]:
        half, high = np.full(size, 0.5**0.5), np.full(size, limit)
        g = jg.Gaussian.from_cov(np.zeros(size), (np.eye(size) + 1) / 2)
        assert_allclose(g.cdf(high), one_factor(half, half, high - INF, high), rtol=0.03)


@exhaustive
def test_slopes_in_three_dimensions_against_the_orthant_formula():
    # The probability is 1/8 + Σ arcsin(correlation) / 4π.
    def value(r):
        lower = jnp.linalg.cholesky(jnp.array([[1, r[0], r[1]], [r[0], 1, r[2]], [r[1], r[2], 1]]))
        return jg.Gaussian.from_cholesky([0, 0, 0], lower).cdf([0, 0, 0])

    slope = jax.jit(jax.grad(value))
    for r in np.float32([[0.5, -0.3, 0.2], [0, 0, 0], [0.97, 0.5, 0.6], [0.98, 0.98, 0.98]]):
        assert_allclose(slope(r), 1 / (4 * np.pi * np.sqrt(1 - r**2)), rtol=5e-3)
    r = np.float32([0.5, -0.3, 0.2])
    curvature = np.diag(r / (4 * np.pi * (1 - r**2) ** 1.5))
    assert_allclose(jax.jit(jax.hessian(value))(r), curvature, atol=2e-3)


@exhaustive
@pytest.mark.parametrize("size", [2, 3])
def test_derivatives_under_scan_and_vmap(rng, x64, size):
    def one(mean, root, high, low):
        g = jg.Gaussian.from_cholesky(mean, jnp.tril(root))
        return g.cdf(high, lower=low.at[0].set(-INF), tolerance=INF)

    mean, high, low = rng.standard_normal((3, 4, size)) / 3 + np.c_[[0, 1, -1]][..., None]
    arguments = mean, np.linalg.cholesky(oracle.covariances(rng, (4,), size)), high, low
    scanned = jax.jit(lambda *a: jax.lax.map(lambda p: one(*p), a))
    check_grads(scanned, arguments, order=1, modes=["rev"], eps=1e-6)
    if size == 2:
        assert_allclose(jax.vmap(one)(*arguments), scanned(*arguments), rtol=1e-12)
        slope = jax.jit(jax.grad(lambda a: scanned(*a).sum()))
        check_grads(slope, (arguments,), order=1, modes=["rev"], eps=1e-6)


@exhaustive
@pytest.mark.parametrize(("kind", "size"), [("diagonal", 2), ("full", 2), ("full", 3)])
def test_a_bad_member_spoils_only_itself(rng, kind, size):
    def total(mean, cov, x):
        values = operations.build(kind, mean, cov).cdf(x, tolerance=INF)
        return values[2:].sum(), values

    arrays = operations.problem(rng, (6,), size, dtype=np.float32)
    mean, cov, x = arrays["mean"][0], arrays["cov"], arrays["x"]
    x[2, 0], x[3, 0], cov[4], cov[5, 0], cov[5, :, 0] = INF, -INF, 1, 0, 0
    evaluate = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    slopes, values = evaluate(mean, cov, x)
    assert all(np.isfinite(a).all() for a in (*slopes, values))
    x, cov = x.copy(), cov.copy()
    x[0, 0], cov[1] = np.nan, -cov[1]
    spoilt_slopes, spoilt = evaluate(mean, cov, x)
    assert_array_equal(spoilt, [np.nan, np.nan, *values[2:]])
    assert_array_equal(spoilt_slopes[0], slopes[0])
    assert_array_equal(spoilt_slopes[1][2:], slopes[1][2:])


@exhaustive
@pytest.mark.parametrize("size", [2, 10])
def test_memory_stays_near_that_of_the_points(size):
    g = jg.Gaussian.from_cov(np.zeros(size), np.eye(size) + 1)
    x = jax.ShapeDtypeStruct((10**6, size), np.float32)
    compiled = jax.jit(jg.Gaussian.cdf).lower(g, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5 * 4 * x.size
    assert g.cdf(np.zeros((0, size))).shape == (0,)


@exhaustive
def test_lowers_for_a_gpu_with_full_precision():
    g = jg.Gaussian.from_cov(np.zeros((2, 3)), np.eye(3) + 1)
    assert exact_products(for_cuda(jax.grad(lambda g: g.cdf(np.ones(3)).sum()), g))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32).map(np.random.default_rng))
def test_the_parts_of_a_box_add_up(rng):
    angle = rng.uniform(0, np.pi, COUNT)
    g = pairs(np.cos(angle), np.sin(angle))
    low, cut, high = np.sort(np.float32(2 * rng.standard_normal((3, COUNT, 2))), axis=0)
    left = g.cdf(np.c_[cut[:, 0], high[:, 1]], lower=low)
    right = g.cdf(high, lower=np.c_[cut[:, 0], low[:, 1]])
    assert_allclose(left + right, g.cdf(high, lower=low), rtol=1e-4, atol=1e-7)


def test_mixture():
    mixture = jg.Mixture.from_weights([1, 3], jg.Gaussian.diagonal([[0], [2]], [[1], [4]]))
    x = np.array([-1, 0.5, 3])
    expected = 0.25 * interval(-2, x) + 0.75 * interval(-2, (x - 2) / 2)
    assert_allclose(mixture.cdf(x[:, None], lower=-2), expected, rtol=1e-6)


def test_the_approximations_and_the_sequence_against_scipy():
    z = np.linspace(-8.4, 5, 1001, dtype=np.float32)
    assert_allclose(jax.jit(normal.below)(z), special.ndtr(np.float64(z)), rtol=4e-6)
    u = special.ndtr(z)
    assert_allclose(jax.jit(normal.quantile)(u), special.ndtri(np.float64(u)), rtol=1e-4, atol=1e-6)
    # SciPy visits the points in Gray-code order, where point 2ᵏ⁺¹ - 1 is direction k.
    points = stats.qmc.Sobol(17, scramble=False).random(1024)[2 ** np.arange(1, 11) - 1]
    assert_array_equal(sobol.directions(17)[:, :10].T / 2**32, points)


def test_errors():
    g = pairs(0, 1)
    with pytest.raises(ValueError, match=r"x must have shape \(..., 2\)"):
        g.cdf([0, 0, 0])
    with pytest.raises(ValueError, match=r"lower must have shape \(..., 2\)"):
        g.cdf([0, 0], lower=[0, 0, 0])
    with pytest.raises(ValueError, match=r"do not broadcast.*lower \(3,\)"):
        g.cdf([0, 0], lower=np.zeros((3, 2)))
    with pytest.raises(ValueError, match="tolerance must be at least 0"):
        g.cdf([0, 0], tolerance=-1)
    with pytest.raises(ValueError, match="max_points must be at least 1024"):
        g.cdf([0, 0], max_points=10)
