"""Divergences and distances, against the textbook formulas in float64 and in 50 digits."""

import itertools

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

import jaxgauss as jg
from jaxgauss.covariances import Full

exhaustive = pytest.mark.exhaustive
MIXED = [
    ("isotropic", "diagonal"),
    ("diagonal", "full"),
    ("full", "low_rank"),
    ("diagonal", "low_rank"),
    ("low_rank", "isotropic"),
]
BOTH = [jg.kl_divergence, jg.wasserstein]
# Most tests share this batch and size, and so their compiled programs.
COUNT, SIZE = 6, 3


def dense_kl(mean_a, a, mean_b, b):
    ratio = np.linalg.solve(b, a)
    spread = np.trace(ratio, axis1=-2, axis2=-1) - a.shape[-1] - np.linalg.slogdet(ratio)[1]
    return 0.5 * (spread + oracle.distance(mean_a, mean_b, b))


def dense_wasserstein(mean_a, a, mean_b, b):
    overlap = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum(-1)
    spread = np.trace(a + b, axis1=-2, axis2=-1) - 2 * overlap
    return np.sqrt(((mean_a - mean_b) ** 2).sum(-1) + spread)


DENSE = dict(zip(BOTH, [dense_kl, dense_wasserstein], strict=True))


@mpmath.workdps(50)
def precise(function, a, b):
    """Between zero-mean Gaussians with the square roots `a` and `b`."""
    a, b = (mpmath.matrix(np.asarray(root, float).tolist()) for root in (a, b))
    if function is jg.wasserstein:
        overlap = sum(mpmath.svd_r(b.T * a, compute_uv=False))
        return float(mpmath.sqrt(abs(sum(x**2 for x in [*a, *b]) - 2 * overlap)))
    ratio = (b * b.T) ** -1 * (a * a.T)
    return float(sum(ratio[i, i] - 1 for i in range(a.rows)) - mpmath.log(mpmath.det(ratio))) / 2


def centred(lower):
    return jg.Gaussian.from_cholesky(np.zeros(lower.shape[:-1], np.float32), np.float32(lower))


def factors(rng, size=SIZE, count=COUNT):
    return np.linalg.cholesky(oracle.covariances(rng, (count,), size))


def compare(rng, function, kinds, batches, size, dtype=np.float32):
    ours, dense = [], []
    for kind, batch in zip(kinds, batches, strict=True):
        mean, cov = rng.standard_normal((*batch, size)), oracle.covariances(rng, batch, size)
        ours.append(operations.build(kind, dtype(mean), dtype(cov)))
        dense += [mean, oracle.restrict(cov, kind)]
    value = function(*ours)
    assert value.dtype == dtype
    oracle.assert_close(value, DENSE[function](*dense), units=50)


@pytest.mark.parametrize("function", BOTH)
@pytest.mark.parametrize("kinds", [("full",) * 2, ("diagonal", "isotropic"), ("isotropic",) * 2])
def test_against_the_formula(rng, function, kinds, dtype):
    compare(rng, function, kinds, [(COUNT,), (COUNT,)], SIZE, dtype)


@exhaustive
@pytest.mark.parametrize("kinds", MIXED, ids="-".join)
def test_mixed_structures_broadcast(rng, kinds):
    compare(rng, jg.kl_divergence, kinds, [(2, 1), (3,)], 9)
    if kinds in MIXED[:3]:
        compare(rng, jg.wasserstein, kinds, [(2, 1), (3,)], 2)


@exhaustive
@pytest.mark.parametrize("function", BOTH)
@pytest.mark.parametrize(("size", "count"), [(1, 0), (1, 3), (20, 130)])
def test_other_sizes(rng, function, size, count):
    means, lower = rng.standard_normal((count + 1, size)), factors(rng, size, count + 1)
    a, b = (
        jg.Gaussian(*jax.tree.map(np.float32, (means[i], Full(lower[i])))) for i in (np.s_[1:], 0)
    )
    cov = lower @ lower.mT
    oracle.assert_close(function(a, b), DENSE[function](means[1:], cov[1:], means[0], cov[0]), 50)


@exhaustive
@pytest.mark.parametrize("function", BOTH)
def test_large_singular_pairs_and_their_gradients(rng, function):
    def value(scale):
        return function(jg.Gaussian(mean, Full(scale * lower)), jg.Gaussian(mean, Full(lower)))

    mean, lower = (
        np.zeros(70, np.float32),
        np.float32(factors(rng, 70, 1)[0] * (np.arange(70) < 50)),
    )
    length = np.linalg.norm(lower)
    expected = [length, length] if function is jg.wasserstein else [75 - 50 * np.log(2), 75]
    assert_allclose(jax.jit(jax.value_and_grad(value))(2.0), expected, rtol=1e-4)


@exhaustive
@pytest.mark.parametrize("function", BOTH)
def test_backends(rng, function, backend):
    compare(rng, function, ["full"] * 2, [(COUNT,), (COUNT,)], SIZE)


@pytest.mark.parametrize("function", BOTH)
@pytest.mark.parametrize("change", [1, 1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("decades", [0, 4])
def test_small_distances_keep_their_digits_in_any_units(rng, function, change, decades):
    a = factors(rng) * 10 ** rng.uniform(-decades, decades, (COUNT, SIZE, 1))
    # Only the smaller coordinates differ, which a product of the factors would lose.
    b = a * np.where(abs(a) < 2, np.exp(change * rng.standard_normal(a.shape)), 1)
    a, b = centred(a), centred(b)
    expected = [precise(function, *pair) for pair in zip(a.cholesky, b.cholesky, strict=True)]
    assert_allclose(function(a, b), expected, rtol=2e-5, atol=1e-19)
    assert_array_equal(function(a, a), 0)


def test_nearly_equal_variances():
    a, b = (jg.Gaussian.diagonal([0], [variance]) for variance in (1, 1 + 2**-15))
    expected = precise(jg.kl_divergence, a.cholesky, b.cholesky)
    assert_allclose(jg.kl_divergence(a, b), expected, rtol=1e-6)


def test_wasserstein_between_singular_gaussians(rng):
    a, b = (centred(factors(rng) * (rng.random((COUNT, 1, SIZE)) < 0.5)) for _ in "ab")
    expected = [precise(jg.wasserstein, *pair) for pair in zip(a.cholesky, b.cholesky, strict=True)]
    assert_allclose(jg.wasserstein(a, b), expected, rtol=1e-5)


def test_divergence_is_finite_only_on_a_common_support():
    plane, tilted = ([[1, 0, 0], [slope, 0, 0], [0, 0, 1]] for slope in (3, 2))
    a = np.float32([plane, plane, plane, tilted, plane, np.eye(3)])
    b = np.float32([plane, 2 * a[0], plane, plane, np.eye(3), plane])
    mean = np.float32([[0, 0, 0], [0.1, 0.3, 0], [0, 1, 0], *[[0, 0, 0]] * 3])
    within = dense_kl(np.array([0.1, 0]), np.eye(2), 0, 4 * np.eye(2))
    value = jg.kl_divergence(jg.Gaussian.from_cholesky(mean, a), centred(b))
    assert_allclose(value, [0, within, *[np.inf] * 4], rtol=1e-6)
    a = jg.Gaussian.diagonal([[1, 1], [0, 2], [0, 1], [0, 1]], [[1, 0], [1, 0], [1, 1], [0, 0]])
    assert_allclose(jg.kl_divergence(a, jg.Gaussian.diagonal([0, 1], [1, 0])), [0.5, *[np.inf] * 3])


def low_rank_pair(rng, case, change, size=10):
    variance, loadings = rng.uniform(0.5, 2, size), rng.standard_normal((size, 2))
    variance *= {"strong": 1e-6, "noiseless": np.arange(size) > 1}.get(case, 1)
    loadings *= case != "no_loadings"
    other = [a * np.exp(change * rng.standard_normal(a.shape)) for a in (variance, loadings)]
    if case == "heywood":
        variance[3], other[0][3] = 1e-8, change
    if case == "turned":
        other[1] = other[1] @ [[0.6, 0.8], [0.8, -0.6]]
    return [jg.Gaussian.low_rank(np.zeros(size), *p) for p in ((variance, loadings), other)]


@pytest.mark.parametrize("case", ["turned", "strong", "heywood", "noiseless", "no_loadings"])
@pytest.mark.parametrize("change", [1, 1e-3, 0])
def test_low_rank_divergence_does_not_cancel(rng, case, change):
    pair = low_rank_pair(rng, case, change)
    for a, b in (pair, pair[::-1]):
        roots = (np.c_[np.diag(g.structure.scale), g.structure.loadings] for g in (a, b))
        value = jg.kl_divergence(a, b)
        assert value >= 0
        assert_allclose(value, precise(jg.kl_divergence, *roots), rtol=1e-3, atol=1e-11)


@exhaustive
def test_low_rank_divergence_of_singular_gaussians(rng):
    pair = low_rank_pair(rng, "turned", 1, size=12)
    x = np.where(np.arange(12) < 3, 1.0, np.nan)
    a, b = (g.impute(x) for g in pair)
    rest = [np.asarray(p, float) for g in (a, b) for p in (g.mean[3:], g.cov[3:, 3:])]
    assert_allclose(jg.kl_divergence(a, b), dense_kl(*rest), rtol=1e-5)
    flat = jg.Gaussian.low_rank(np.zeros(12), 0, pair[0].parameters["loadings"])
    apart = [
        (a, pair[1]),
        (pair[1], a),
        (a, pair[1].impute(2 * x)),
        (flat, pair[1]),
        (pair[1], flat),
    ]
    assert all(jg.kl_divergence(*pair) == np.inf for pair in apart)


def test_structured_pairs_form_no_dense_matrix():
    size = 100_000
    mean, ones = np.zeros(size, np.float32), np.ones((size, 1), np.float32)
    a, b = jg.Gaussian.low_rank(mean, 1, ones / 100), jg.Gaussian.isotropic(mean, 1)
    assert_allclose(jg.kl_divergence(a, b), (10 - np.log(11)) / 2, rtol=1e-4)
    assert_allclose(jg.wasserstein(b, jg.Gaussian.diagonal(mean, 4)), size**0.5, rtol=1e-6)


@pytest.mark.parametrize("function", BOTH)
@pytest.mark.exhaustive
def test_gradient_at_the_identity_and_at_equality(function):
    def value(cov):
        b = jg.Gaussian.from_cholesky(jnp.zeros(2), jnp.eye(2))
        return function(jg.Gaussian.from_cholesky(jnp.zeros(2), cov), b)

    slope = jax.jit(jax.grad(value))
    expected = 1.5 if function is jg.kl_divergence else 0.5**0.5
    assert_allclose(slope(2 * jnp.eye(2)), expected * np.eye(2), atol=1e-6)
    assert_array_equal(slope(jnp.eye(2)), 0)


@exhaustive
@pytest.mark.parametrize(
    ("function", "kind", "size"),
    [*itertools.product(BOTH, ["full", "diagonal"], [3]), (jg.kl_divergence, "low_rank", 9)],
)
def test_derivatives_to_second_order(rng, x64, function, kind, size):
    def value(means, roots):
        if kind == "full":
            return function(*map(jg.Gaussian.from_cholesky, means, jnp.tril(roots)))
        pair = (operations.build(kind, m, r @ r.mT) for m, r in zip(means, roots, strict=True))
        return function(*pair)

    # A general pair, multiples of the identity, and equal covariances.
    a, b, eye = *factors(rng, size, 2), np.eye(size)
    roots = np.array([[a, eye, a], [b, 2 * eye, a]])
    point = rng.standard_normal((2, 3, size)), roots
    direction = tuple(rng.standard_normal(p.shape) for p in point)

    @jax.jit
    def along(step):
        return value(*(p + step * d for p, d in zip(point, direction, strict=True))).sum()

    slope, step = jax.jit(jax.value_and_grad(jax.grad(along))), 1e-6
    first, curved = slope(0.0)
    assert_allclose(first, (along(step) - along(-step)) / (2 * step), rtol=1e-6)
    assert_allclose(curved, (slope(step)[0] - slope(-step)[0]) / (2 * step), rtol=1e-6)


@exhaustive
@pytest.mark.parametrize("function", BOTH)
def test_under_vmap_and_scan(rng, x64, function):
    means, lower = rng.standard_normal((3, 2)), factors(rng, 2, 3)
    b = jg.Gaussian.diagonal(np.zeros(2), [1, 2])

    def one(mean, lower):
        return function(jg.Gaussian.from_cholesky(mean, jnp.tril(lower)), b)

    assert_allclose(jax.vmap(one)(means, lower), one(means, lower), rtol=1e-12)
    scanned = jax.jit(lambda *a: jax.lax.map(lambda pair: one(*pair), a))
    check_grads(scanned, (means, lower), order=1, modes=["rev"])


@exhaustive
@pytest.mark.parametrize(
    ("function", "kind", "size"),
    [*itertools.product(BOTH, ["full", "diagonal"], [2]), (jg.kl_divergence, "low_rank", 9)],
)
def test_a_bad_member_spoils_only_itself(rng, function, kind, size):
    def total(shared, mean, cov):
        values = function(operations.build(kind, mean, cov), operations.build(kind, *shared))
        return values[2:].sum(), values

    arrays = operations.problem(rng, (4,), size, dtype=np.float32)
    mean, cov = arrays["mean"], arrays["cov"]
    shared, evaluate = (mean[0] + 1, 2 * cov[0]), jax.jit(jax.grad(total, has_aux=True))
    slopes, values = evaluate(shared, mean, cov)
    mean, cov = mean.copy(), cov.copy()
    mean[0, 0], cov[1] = np.nan, -cov[1]
    spoilt_slopes, spoilt = evaluate(shared, mean, cov)
    assert_array_equal(spoilt, [np.nan, np.nan, *values[2:]])
    oracle.assert_close(spoilt_slopes, slopes, units=4)


@exhaustive
@pytest.mark.parametrize("function", BOTH)
@pytest.mark.parametrize(("kind", "size"), [("full", 70), ("low_rank", 30)])
def test_every_product_has_full_precision_on_a_gpu(rng, function, kind, size):
    g = operations.build(kind, np.zeros(size, "f"), np.float32(oracle.covariances(rng, (), size)))
    assert exact_products(for_cuda(jax.value_and_grad(function, (0, 1)), g, g))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32).map(np.random.default_rng))
def test_metric_axioms_and_invariance(rng):
    lowers = [factors(rng) * 10 ** rng.uniform(-1, 1, (COUNT, 1, SIZE)) for _ in "abc"]
    a, b, c = map(centred, lowers)
    assert_allclose(jg.wasserstein(a, b), jg.wasserstein(b, a), rtol=1e-5)
    assert (jg.wasserstein(a, c) <= jg.wasserstein(a, b) + jg.wasserstein(b, c)).all()
    units = np.exp2(rng.integers(-30, 30, (SIZE, 1)))
    rescaled = jg.kl_divergence(centred(units * lowers[0]), centred(units * lowers[1]))
    assert_allclose(rescaled, jg.kl_divergence(a, b), rtol=1e-6)


@pytest.mark.parametrize("function", BOTH)
def test_errors(rng, function):
    g = centred(factors(rng))
    with pytest.raises(TypeError, match="b must be a Gaussian, but is a list"):
        function(g, [0, 0, 0])
    with pytest.raises(ValueError, match="same dimension, but have 3 and 1"):
        function(g, jg.Gaussian.diagonal([0], [1]))
    with pytest.raises(ValueError, match=r"do not broadcast: a \(6,\), b \(2,\)"):
        function(g, g[:2])
