"""Relative accuracy of box probabilities in far tails and on narrow intervals, and their limits."""

import subprocess
import sys

import boxes
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from test_cdf import COUNT, INF, pairs

import jaxgauss as jg

exhaustive = pytest.mark.exhaustive


def sides(rng, shape, scale, dtype):
    """Limits that are open, wide or narrow, on either side of zero."""
    high = dtype(scale * rng.standard_normal(shape))
    widths = INF, rng.uniform(0, 4, shape), 10 ** rng.uniform(-7, 0, shape)
    low = dtype(high - np.choose(rng.integers(3, size=shape), widths))
    low, mirrored = np.minimum(low, np.nextafter(high, -INF)), rng.random(shape) < 0.5
    return np.where(mirrored, -high, low), np.where(mirrored, -low, high)


def equicorrelated(size, correlation, signs=1):
    weights = np.resize([1, signs], size) * correlation**0.5
    noise = np.full(size, (1 - correlation) ** 0.5)
    lower = np.linalg.cholesky(np.outer(weights, weights) + np.diag(noise**2))
    return jg.Gaussian.from_cholesky(np.zeros(size), lower), weights, noise


def test_narrow_intervals_in_one_dimension():
    g = jg.Gaussian.diagonal([0], [1])
    assert_allclose(g.cdf([3 + 2**-18], lower=3), 1.6906e-8, rtol=1e-4)
    assert_allclose(g.cdf([1e-20], lower=0), 3.9894e-21, rtol=1e-4)
    for start, width in [(3, 1e-9), (0, 1e-50)]:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            g.logcdf([start + width], lower=start)


def test_one_dimension_against_mpmath(rng, dtype):
    mean, spread = dtype(rng.standard_normal(200)), dtype(rng.uniform(0.5, 3, 200))
    low, high = sides(rng, 200, rng.choice([1, 4, 40, 1000], 200), dtype)
    g = jg.Gaussian.from_cholesky(mean[:, None], spread[:, None, None])

    def exact(mean, spread, low, high):
        low, high = ((mpmath.mpf(a) - mean) / spread for a in (low, high))
        low, high = (-high, -low) if low + high > 0 else (low, high)
        return float(mpmath.log(mpmath.ncdf(high) - mpmath.ncdf(max(low, -1e6))))

    with mpmath.workdps(50):
        expected = [exact(*map(float, a)) for a in zip(mean, spread, low, high, strict=True)]
    eps = np.finfo(dtype).eps
    assert_allclose(g.logcdf(high[:, None], lower=low[:, None]), expected, 8 * eps, 8 * eps)


def test_logcdf_and_its_slope_from_far_below_to_near_zero():
    x = np.float32([-1000, -40, -1, 0, 6, 10])
    g = jg.Gaussian.isotropic([0], 1)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(g.logcdf)))(x)
    expected = special.log_ndtr(np.float64(x))
    assert_allclose(values, expected, rtol=1e-5)
    assert_allclose(slopes, np.exp(stats.norm.logpdf(np.float64(x)) - expected), rtol=1e-5)


@exhaustive
def test_many_independent_coordinates_and_a_width_that_underflows():
    g = jg.Gaussian.isotropic(np.zeros(50_000), 1)
    assert_allclose(g.logcdf(np.zeros(50_000)), 50_000 * np.log(0.5), rtol=1e-5)
    value = jg.Gaussian.isotropic([0], 1e30).logcdf([1e-30], lower=0)
    assert_allclose(value, np.log(1e-45) + stats.norm.logpdf(0), rtol=1e-6)


def test_narrow_intervals_in_two_dimensions():
    low = np.float32([[3, -INF], [0, -INF], [3, 3], [0, 0]] * 2)
    high = np.float32([[3 + 2**-18, 1], [1e-20, 0], [3 + 2**-18] * 2, [1e-20, 1e-10]] * 2)
    cosine = np.repeat([0.6, -0.6], 4)
    expected = [boxes.log_pair(c, 0.8, a, b) for c, a, b in zip(cosine, low, high, strict=True)]
    assert_allclose(pairs(cosine, 0.8).cdf(high, lower=low), np.exp(expected), rtol=3e-5)


@exhaustive
def test_two_dimensions_and_their_slopes_at_every_scale(rng):
    @jax.jit
    def evaluate(mean, lower, low, high):
        def one(mean, lower, low, high):
            return jg.Gaussian.from_cholesky(mean, lower).logcdf(high, lower=low)

        return jax.vmap(jax.value_and_grad(one))(mean, lower, low, high)

    angle = rng.uniform(0.05, np.pi - 0.05, 200)
    low, high = sides(rng, (200, 2), rng.choice([1, 4, 40, 1000], (200, 1)), np.float32)
    lower = np.zeros((200, 2, 2))
    lower[:, 0, 0], lower[:, 1, 0], lower[:, 1, 1] = 1, np.cos(angle), np.sin(angle)
    # The first box is nearly certain.
    low[0], high[0] = -INF, [6, 6.5]
    values, slopes = evaluate(np.zeros((200, 2)), lower, low, high)

    def exact(shift):
        moved = zip(lower[:, 1], low - shift, high - shift, strict=True)
        return np.array([boxes.log_pair(*row, a, b) for row, a, b in moved])

    assert_allclose(values, exact(np.zeros(2)), rtol=1e-5, atol=1e-5)
    both = np.exp(boxes.log_pair(*lower[0, 1], high[0], -low[0]))
    assert_allclose(values[0], both - special.ndtr(-np.float64(high[0])).sum(), rtol=1e-4)
    step = np.r_[2.0**-12, 0]
    gap = abs(slopes[:, 0] - (exact(step) - exact(-step)) / (2 * step[0]))
    assert (gap < 2e-3 * (1 + abs(slopes).max(1))).all()


def test_a_hundred_dimensions_in_the_tail():
    assert_allclose(equicorrelated(100, 0.1)[0].cdf(np.full(100, -1)), 2.88e-16, rtol=0.01)


@exhaustive
@pytest.mark.parametrize(("correlation", "signs"), [(0.1, 1), (0.9, 1), (0.9999, 1), (0.5, -1)])
def test_rare_boxes_under_one_factor(correlation, signs):
    g, weights, noise = equicorrelated(12, correlation, signs)
    limits = (-INF, -4), (-INF, -40), (-INF, -1000), (5, INF), (3, 4), (3, 3 + 2**-18), (0, 1e-20)
    low, high = np.repeat(np.float32(limits).T[..., None], 12, -1)
    expected = [boxes.log_one_factor(weights, noise, *a) for a in zip(low, high, strict=True)]
    assert_allclose(g.logcdf(high, lower=low), expected, rtol=2e-6, atol=0.01)


@exhaustive
def test_singular_tails_against_polygons(rng):
    angles = rng.uniform(0, 1, (7, 12)) * np.c_[[0.3, 1.5, 2.8, 2.8, 5, 5, 6]]
    angles[:, 0] = 0
    lower = np.zeros((7, 12, 12), np.float32)
    lower[..., 0], lower[..., 1] = np.cos(angles), np.sin(angles)
    rows = lower[..., :2] @ np.array([[0.8, 0.6], [-0.6, 0.8]])
    inside = rows @ np.r_[9.0, -20]
    high = np.float32(np.where(np.c_[[1, 1, 1, 0, 0, 0, 1]], -10, inside + rng.random((7, 12))))
    low = np.full_like(high, -INF)
    expected = [boxes.log_polygon(*a) for a in zip(rows, low, high, strict=True)]
    assert expected[-1] == -INF
    # This shares the program of the test above.
    for factor, a, b, answer in zip(lower, low, high, expected, strict=True):
        g = jg.Gaussian.from_cholesky(np.zeros(12), factor)
        value = g.logcdf(np.tile(b, (7, 1)), lower=np.tile(a, (7, 1)))
        assert_allclose(value, answer, rtol=2e-6, atol=0.01)


@exhaustive
def test_slopes_in_the_tail_and_a_box_that_falls_short():
    g, weights, noise = equicorrelated(3, 0.5)
    high = np.float32([[-40, -41, -39], [-1000, -900, -950], [1, 1, 0], [0, 0, 0]])
    low = np.float32([[-INF] * 3] * 2 + [[1 - 2**-20, -INF, -9], [-INF] * 3])

    def logs(mean):
        moved = jg.Gaussian.from_cholesky(mean, g.cholesky)
        return moved.logcdf(high, lower=low, tolerance=1e-8, max_points=2**13)

    @jax.jit
    def evaluate(cotangents):
        values, pull = jax.vjp(logs, jnp.zeros(3))
        return values, pull(cotangents)[0]

    for row, pick in enumerate(np.eye(4, dtype=np.float32)[:3]):
        ahead, behind = (
            [boxes.log_one_factor(weights, noise, low[row] - d, high[row] - d) for d in steps]
            for steps in (np.eye(3) / 1024, np.eye(3) / -1024)
        )
        values, slopes = evaluate(pick)
        if row < 2:
            assert_allclose(slopes, 512 * np.subtract(ahead, behind), rtol=0.01)
        else:
            assert_allclose(slopes, 512 * np.subtract(ahead, behind), atol=0.01)
    assert_array_equal(np.isnan(values), [False, False, False, True])
    assert np.isnan(evaluate(np.ones(4, np.float32))[1]).all()
    with pytest.raises(ValueError, match="max_points=8,192 at batch position 3; raise max_points"):
        logs(np.zeros(3))


@exhaustive
def test_a_component_of_weight_zero_never_falls_short():
    components = jg.Gaussian.from_cov([[0, 0, 0], [9, 9, 9]], (np.eye(3) + 1) / 2)
    options = {"tolerance": 1e-9, "max_points": 2**12}
    value = jg.Mixture.from_weights([0, 1], components).logcdf([0, 0, 0], **options)
    expected = boxes.log_one_factor(*equicorrelated(3, 0.5)[1:], [-INF] * 3, [-9] * 3)
    assert_allclose(value, expected, atol=0.01)
    with pytest.raises(ValueError, match="not within the tolerance"):
        jg.Mixture.from_weights([1, 1], components).logcdf([0, 0, 0], **options)


@exhaustive
def test_logcdf_of_a_mixture():
    mixture = jg.Mixture.from_weights([1, 3], jg.Gaussian.diagonal([[0], [2]], [[1], [4]]))
    x = np.array([-INF, -200, 0, 15, INF])
    logs = special.log_ndtr([x, (x - 2) / 2])
    expected = special.logsumexp(logs[:, 1:3], 0, [[0.25], [0.75]])
    expected = [-INF, *expected, [0.25, 0.75] @ logs[:, 3], 0]
    assert_allclose(mixture.logcdf(x[:, None]), expected, rtol=1e-5)


def test_reversed_limits_make_an_empty_box():
    low = np.float32([[1, -1], [1, 1]] * (COUNT // 2))
    assert_array_equal(pairs(0.6, 0.8).cdf(np.zeros_like(low), lower=low), 0)


_TOO_LARGE = """
import resource, numpy as np, jaxgauss as jg
ones = np.ones(20_000, np.float32)
g = jg.Gaussian.low_rank(ones, ones, ones[:, None])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
g.cdf(ones)
"""


@exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space through /proc")
def test_too_many_coordinates_are_refused_at_once():
    done = subprocess.run(
        [sys.executable, "-c", _TOO_LARGE], capture_output=True, text=True, timeout=120, check=False
    )
    assert "ValueError: cdf and logcdf take at most 2,048 correlated coordinates" in done.stderr
