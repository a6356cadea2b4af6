"""Deciding the rank: matrices that are singular, and matrices that only look it."""

import families
import jax
import numpy as np
import oracle
import pytest
from families import smooth
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgauss as jg
from jaxgauss import Gaussian, LinearGaussian


def rank(g):
    return np.count_nonzero(np.asarray(g.cholesky).diagonal(0, -2, -1), axis=-1)


def exact_condition(cov, count, values):
    """Given the first `count` coordinates, by the textbook formula in the arguments' type."""
    gain = np.linalg.solve(cov[..., :count, :count], cov[..., :count, count:]).mT
    return oracle.times(gain, values), cov[..., count:, count:] - gain @ cov[..., :count, count:]


def test_a_kernel_with_the_usual_jitter():
    t = np.linspace(0, 1, 50)
    cov, y = smooth(t, 0.04) + 1e-6 * np.eye(50), np.sin(6 * t)
    g = Gaussian.from_cov(0, np.float32(cov))
    rest = g.condition(range(30), y[:30])
    assert_allclose([rest.mean[-1], rest.variance[-1]], [-0.459, 0.675], atol=0.03)


@pytest.mark.exhaustive
def test_a_kernel_with_the_usual_jitter_in_double_precision():
    t = np.linspace(0, 1, 50)
    g = Gaussian.from_cov(0, smooth(t, 0.04) + 1e-6 * np.eye(50))
    rest = g.impute(np.where(np.arange(50) < 30, np.sin(6 * t), np.nan))
    assert_allclose([rest.mean[-1], rest.variance[-1]], [-0.459, 0.675], atol=0.002)


@pytest.mark.exhaustive
def test_a_kernel_without_jitter_extrapolates_within_its_own_spread(dtype):
    t = np.linspace(0, 1, 50)
    g = Gaussian.from_cov(0, smooth(t, 0.04).astype(dtype))
    rest = g.condition(range(30), np.sin(6 * t[:30]))
    assert (abs(rest.mean - np.sin(6 * t[30:]).astype(dtype)) < 3 * rest.variance**0.5).all()
    assert 0.01 < rest.variance[-1] < 1


@pytest.mark.exhaustive
def test_a_large_kernel_with_noise_on_some_points():
    t = np.concatenate([np.linspace(0, 10, 2000), np.linspace(0.01, 9.99, 200)])
    cov = smooth(t, 1) + np.diag(0.01 * (np.arange(2200) < 2000))
    rest = Gaussian.from_cov(0, np.float32(cov)).condition(range(2000), np.zeros(2000))
    assert_allclose(rest.variance, exact_condition(cov, 2000, np.zeros(2000))[1].diagonal(), 0.05)


@pytest.mark.parametrize("size", [10, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_coordinates_that_add_up_to_zero(dtype, size):
    cov, x = (size * np.eye(size) - 1) / (size - 1), np.eye(size)[0] - np.eye(size)[1]
    expected = -(size - 1) / size - (size - 1) / 2 * np.log(2 * np.pi * size / (size - 1))
    cov, x = cov.astype(dtype), x.astype(dtype)
    assert_allclose(jg.logpdf(x, 0 * x, cov, allow_singular=True), expected, rtol=2e-5)
    assert jg.logpdf(x + dtype(0.01), 0 * x, cov, allow_singular=True) == -np.inf


@pytest.mark.exhaustive
def test_a_kernel_scores_its_own_samples():
    g = Gaussian.from_cov(0, smooth(np.linspace(0, 8, 20), 1).astype(np.float32))
    assert np.isfinite(g.log_prob(g.sample(jax.random.key(0), 200), allow_singular=True)).all()


@pytest.mark.parametrize(
    "size", [3, *(pytest.param(p, marks=pytest.mark.exhaustive) for p in (30, 70))]
)
def test_logpdf_finds_what_is_singular(rng, size):
    root = rng.standard_normal((1000, size, size), np.float32)
    root[::2, :, -1] = 0
    cov, x = root @ root.mT, root[..., 0]
    value, g = jax.jit(jg.logpdf)(x, 0 * x, cov), Gaussian.from_cov(0, cov)
    assert np.isnan(value[::2]).all()
    assert_array_equal(np.isnan(value), rank(g) < size)
    least = np.linalg.eigvalsh(np.float64(cov))[:, 0] / size
    sound = least > 1e-4
    expected = oracle.logpdf(np.float64(x[sound]), 0, np.float64(cov[sound]))
    assert_allclose(np.asarray(value)[sound], expected, atol=0.02)
    assert np.isfinite(np.asarray(value)[least > 2e-6]).all()


@pytest.mark.exhaustive
def test_a_posterior_by_the_textbook_formula_is_accepted(rng, dtype):
    k, eye = 4 * smooth(rng.uniform(0, 4, (50, 24)), 64).astype(dtype), np.eye(24, dtype=dtype)
    for cov in k - k @ np.linalg.solve(k + eye, k), k - k @ np.linalg.inv(k + eye) @ k:
        assert_allclose(Gaussian.from_cov(0, cov).cov, cov, rtol=0, atol=200 * np.finfo(dtype).eps)


def test_an_invertible_map_keeps_the_rank():
    g = Gaussian.from_cov(0, np.diag([1e-4, 1e8])).affine([[1, 1], [0, 1]])
    assert_allclose(g.cholesky[1, 1], 0.01, rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [3, 20])
def test_maps_of_graded_gaussians_have_the_rank_of_exact_arithmetic(rng, size):
    spread = 10 ** rng.uniform(-5, 5, (40, size)) * (
        rng.uniform(size=(40, size)) > [[0], [0.3]] * 20
    )
    g = Gaussian.from_cholesky(0, spread[..., None] * np.eye(size))
    matrix = np.linalg.qr(rng.standard_normal((40, size, size))).Q
    image = g.affine(matrix)
    assert_array_equal(rank(image), np.count_nonzero(spread, axis=1))
    assert_array_equal(rank(image.marginal(range(size)[::-1])), rank(image))
    assert_allclose(image.entropy()[::2], g.entropy()[::2], atol=1e-2)
    matrix[:, 1] = 3 * matrix[:, 0]
    assert_array_equal(rank(g[::2].affine(matrix[::2])), size - 1)


def test_a_line_filtered_from_a_vague_prior():
    state = Gaussian.from_cov([0, 0], 1e8 * np.eye(2))
    sensor = LinearGaussian([[1, 0]], Gaussian.isotropic([0], 1e-4))
    for reading in [1.02, 1.49, 2.01, 2.5, 2.97, 3.52]:
        state = sensor.posterior(state, [reading]).gaussian.affine([[1, 1], [0, 1]])
    assert_allclose([state.mean[1], state.variance[1]], [0.498, 1e-4 / 17.5], rtol=1e-3)


@pytest.mark.exhaustive
def test_exact_observations_of_a_small_difference():
    prior = Gaussian.from_cholesky([0, 0], [[1e4, 0], [1e4, 1e-3]])
    g, evidence = LinearGaussian([[-1, 1]], Gaussian.isotropic([0], 0)).posterior(prior, [1e-3])
    assert_allclose(g.mean, [0, 1e-3], atol=1e-9)
    assert_allclose(evidence, stats.norm.logpdf(1e-3, scale=1e-3), rtol=1e-5)


def test_rotations_of_tiny_entries(backend):
    g = Gaussian.from_cov(0, np.eye(3)).affine([[1, 1.05e-19, 1.1e-19], [0, 1, 1]])
    assert_allclose(g.variance, [1, 2], rtol=1e-6)


@pytest.mark.parametrize("size", [pytest.param(6, marks=pytest.mark.exhaustive), 12])
def test_divergence_between_low_rank_gaussians_without_noise(rng, size):
    loadings, mixing, step = rng.standard_normal((size, 2)), np.array([[1, 0.5], [0, 2]]), [1, -1]
    noise = np.zeros((2, size))
    noise[1, :3] = 0.5
    g = Gaussian.low_rank(np.zeros(size), noise, loadings)
    assert_allclose(jg.kl_divergence(g, g), 0, atol=1e-6)
    moved = Gaussian.low_rank(loadings @ step, noise, loadings @ mixing)
    expected = 0.5 * ((mixing**2).sum() - 2 - np.log(4) + 2)
    assert_allclose(jg.kl_divergence(moved, g), expected, rtol=1e-4)
    nudge = 0.05 * np.eye(size)[-1]
    for mean, wide in (nudge, loadings), (0 * nudge, loadings + nudge[:, None]):
        assert_array_equal(jg.kl_divergence(Gaussian.low_rank(mean, noise, wide), g), np.inf)


@pytest.mark.exhaustive
def test_the_support_does_not_depend_on_the_order(rng):
    dtype = np.float32
    # Neighbouring points fix a cubic only by a far extrapolation.
    root = np.vander(np.linspace(-1, 1, 60), 4)
    white, other = rng.standard_normal((30, 4)), root @ np.diag([1, 2, 3, 4])
    x, nudge = white @ root.T, 0.1 * rng.standard_normal(60)
    volume = np.linalg.slogdet(2 * np.pi * root.T @ root)[1]
    for order in np.arange(60), rng.permutation(60):
        g, wide = (
            Gaussian.from_cov(0, (a @ a.T)[order][:, order].astype(dtype)) for a in (root, other)
        )
        on, off = (a[:, order].astype(dtype) for a in (x, x + nudge))
        assert_allclose(
            g.log_prob(on, allow_singular=True), -0.5 * ((white**2).sum(1) + volume), 1e-3
        )
        assert_array_equal(g.log_prob(off, allow_singular=True), -np.inf)
        nearest = np.linalg.lstsq(root, (x + nudge).T)[0]
        assert_allclose(g.mahalanobis_squared(off, allow_singular=True), (nearest**2).sum(0), 1e-3)
        assert_allclose(jg.kl_divergence(wide, g), 0.5 * (30 - 4) - np.log(24), rtol=1e-3)
        assert_allclose(g.condition(range(40), on[:, :40]).mean, on[:, 40:], atol=2e-3)
        sensor = LinearGaussian(
            np.eye(60)[:12, :] + np.eye(60)[30:42], Gaussian.isotropic(np.zeros(12), 0)
        )
        assert_allclose(sensor.posterior(g, on[:, :12] + on[:, 30:42]).gaussian.mean, on, atol=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["fit", "groups", "merge"])
def test_a_column_that_is_a_small_difference_of_two_others(rng, how):
    x = np.float32(np.round(2**10 * rng.standard_normal((20, 100, 4))))
    x[..., 0] *= 2**8
    x[..., 1] = x[..., 0] + x[..., 2]

    @jax.jit
    def fitted(x):
        if how == "groups":
            return jg.fit_groups(x.reshape(-1, 4), np.arange(2000) // 100, 20)
        halves = (jg.Moments.from_data(part) for part in (x[:, :50], x[:, 50:]))
        return jg.fit(x) if how == "fit" else next(halves).merge(next(halves)).fit()

    for order in [0, 1, 2, 3], [3, 2, 1, 0]:
        fit = fitted(x[..., order])
        assert_array_equal(fit.status, jg.Status.SINGULAR)
        assert_array_equal(rank(fit.model), 3)
        cov = oracle.moments(x[..., order])[1]
        assert relative_errors(cov, fit.model.cov, cov).max() < 1e-3


@pytest.mark.exhaustive
def test_few_smooth_curves_have_the_right_covariance(rng):
    t = np.linspace(0, 1, 60)
    x = np.float32(rng.standard_normal((10, 8, 12)) @ np.cos(np.arange(12)[:, None] * t * 3))
    model, cov = jax.jit(jg.fit)(x).model, oracle.moments(x)[1]
    assert relative_errors(cov, model.cov, cov).max() < 1e-5
    assert np.isfinite(model[:, None].log_prob(x, allow_singular=True)).all()


@pytest.mark.exhaustive
def test_a_wide_matrix_is_factorised_before_it_is_rounded():
    cov = np.array([[[1, 1], [1, 1 + 1e-10]], [[2, 1], [1, 2]], [[1, 1], [1, 1]]])
    x = np.float32([1, 1])
    expected = [*oracle.logpdf(np.float64(x), 0, cov[:2]), np.nan]
    for transform in (lambda f: f), jax.jit:
        score = transform(
            lambda x: (Gaussian.from_cov(0, cov).log_prob(x), jg.logpdf(x, 0 * x, cov))
        )
        assert_allclose(score(x), [expected] * 2, rtol=1e-5)
    inverse = np.linalg.inv(cov[:2])
    assert_allclose(Gaussian.from_precision(0, inverse).log_prob(x), expected[:2], rtol=1e-5)


@pytest.mark.exhaustive
def test_a_singular_precision_is_refused(rng):
    root = rng.standard_normal((500, 5, 4), np.float32)
    assert np.isnan(jax.jit(Gaussian.from_precision)(0, root @ root.mT).variance).all()


@pytest.mark.exhaustive
def test_the_pseudo_inverse_in_mixed_units(rng):
    units = 10 ** np.linspace(-3, 3, 30)
    rows, new = (np.float32(rng.standard_normal((count, 30)) * units) for count in (5, 4))
    centred = np.float64(rows) - np.float64(rows).mean(0)
    source = (new - np.float64(rows).mean(0)) @ np.linalg.pinv(centred / 5**0.5, rcond=1e-10)
    distance = jax.jit(jg.fit)(rows).model.mahalanobis_squared(new, allow_singular=True)
    assert_allclose(distance, (source**2).sum(1), rtol=1e-3)


def relative_errors(cov, actual, expected):
    """The largest in each problem, with every entry in the units of its own coordinates."""
    spread = np.sqrt(cov.diagonal(0, -2, -1))[:, -actual.shape[1] :]
    scale = spread if actual.ndim == 2 else spread[..., None] * spread[:, None]
    with np.errstate(invalid="ignore"):
        return (abs(np.asarray(actual) - expected) / scale).reshape(len(cov), -1).max(1)


def drawn(rng, family, size, dtype):
    """Covariances, square roots with one column for each unit of rank, and a point of each."""
    cov = families.disguised(rng, family(rng, 64, size, np.finfo(dtype).eps))
    spread = np.sqrt(cov.diagonal(0, 1, 2))[..., None]
    variances, axes = np.linalg.eigh(cov / spread / spread.mT)
    least = 1e-13 if family in families.SINGULAR else 0
    root = spread * axes * np.sqrt(np.where(variances > least, variances, 0))[:, None]
    return cov, root, oracle.times(root, rng.standard_normal((64, size)))


SIZES = [10, pytest.param(40, marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("family", families.DEFINITE)
def test_as_accurate_as_the_textbook_formulas_wherever_they_work(rng, family, size):
    cov, _, y = drawn(rng, family, size, np.float32)
    single, y = np.float32(cov), np.float32(y)
    g, eps = Gaussian.from_cov(0, single), np.finfo(np.float32).eps
    assert relative_errors(cov, g.cov, cov).max() < 5 * size**0.5 * eps
    for count in 2, size // 2:
        expected = families.condition_by_elimination(cov, count, np.float64(y[:, :count]))
        rest = g.condition(range(count), y[:, :count])
        textbook = families.condition_by_elimination(single, count, y[:, :count])
        theirs, ours = (
            np.array([relative_errors(cov, *pair) for pair in zip(found, expected, strict=True)])
            for found in (textbook, (rest.mean, rest.cov))
        )
        # Either method can be lucky on one matrix, so their errors are compared by quantiles.
        if (works := (theirs < 0.01).all(0)).sum() >= 10:
            ours, theirs = (np.quantile(a[:, works], [0.1, 0.5, 0.9], 1) for a in (ours, theirs))
            assert (ours <= 10 * theirs + 4 * eps).all()
    spread = np.sqrt(cov.diagonal(0, 1, 2))
    least = np.linalg.eigvalsh(cov / spread[..., None] / spread[:, None])[:, 0]
    sound = least > 6 * eps * (1 + size / 30)
    values = np.array([jg.logpdf(y, 0 * y, single), g.log_prob(y)])
    assert np.isfinite(values[:, sound]).all()
    assert_array_equal(*np.isnan(values))
    errors = abs(values[:, sound] - oracle.logpdf(np.float64(y[sound]), 0, cov[sound]))
    assert (errors < 4 * size * eps / least[sound] + 1e-4).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("family", families.SINGULAR)
def test_singular_matrices_are_found_and_conditioned(rng, dtype, family, size):
    cov, root, y = drawn(rng, family, size, dtype)
    g, eps = Gaussian.from_cov(0, cov.astype(dtype)), np.finfo(dtype).eps
    assert_array_equal(rank(g), root.any(1).sum(1))
    assert relative_errors(cov, g.cov, cov).max() < 8 * size**0.5 * eps
    assert np.isfinite(g.log_prob(y.astype(dtype), allow_singular=True)).all()
    count, spread = size - 3, np.sqrt(cov.diagonal(0, 1, 2))
    inverse = np.linalg.pinv((root / spread[..., None])[:, :count], rcond=1e-9)
    expected = oracle.times(root[:, count:] @ inverse, (y / spread)[:, :count])
    errors = relative_errors(
        cov, g.condition(range(count), y[:, :count].astype(dtype)).mean, expected
    )
    assert (errors < 30 * eps * np.linalg.norm(inverse, 2, (1, 2)) ** 2 + 100 * eps).all()
