"""Conversion to and from SciPy and NumPyro, and what importing the package leaves unloaded."""

import contextlib
import importlib
import subprocess
import sys

import jax
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy import special, stats

import jaxgauss as jg
from jaxgauss.interop import from_numpyro, from_scipy, to_numpyro, to_scipy

exhaustive = pytest.mark.exhaustive
KEY = jax.random.key(0)
MEAN, COV = np.array([1.0, -2, 0.5]), np.array([[2, 1, 0], [1, 2, 0.5], [0, 0.5, 1]])
MEANS, POINTS = np.array([MEAN, -MEAN]), np.linspace(-2, 2, 12).reshape(4, 1, 3)


@pytest.fixture(autouse=True)
def numpyro_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


THEIRS = {
    "full": lambda: dist.MultivariateNormal(MEANS, COV),
    "diagonal": lambda: dist.Normal(MEANS, COV.diagonal()).to_event(1),
    "low_rank": lambda: dist.LowRankMultivariateNormal(MEANS, COV[:, :2], COV.diagonal()),
    "expanded": lambda: dist.MultivariateNormal(MEAN, precision_matrix=COV).expand([2]),
    "standard": lambda: dist.Normal(0, 2).expand([2, 3]).to_event(1),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(logits=np.array([0.0, 1])), THEIRS["diagonal"]()
    ),
    "expanded mixture": lambda: THEIRS["mixture"]().expand([2]),
}


@pytest.mark.parametrize(
    "name", [name if name == "full" else pytest.param(name, marks=exhaustive) for name in THEIRS]
)
def test_numpyro_round_trip(name):
    theirs = THEIRS[name]()
    model = from_numpyro(theirs)
    adapter, native = to_numpyro(model), to_numpyro(model, native=True)
    assert from_numpyro(adapter) is model
    assert type(native) is type(theirs) or "expanded" in name
    for ours in adapter, native:
        assert ours.shape() == theirs.shape() and ours.event_shape == (3,)
        assert_allclose(ours.log_prob(POINTS), theirs.log_prob(POINTS), 1e-5)
        assert_allclose(ours.variance, theirs.variance, 1e-5)
    assert adapter.has_rsample == ("mixture" not in name)


@exhaustive
def test_a_plain_normal_has_one_coordinate():
    model = from_numpyro(dist.Normal(MEAN, 2))
    assert (model.batch_shape, model.dim) == ((3,), 1)
    assert_allclose(model.log_prob(0), stats.norm(MEAN, 2).logpdf(0), 1e-6)


def test_the_adapter_is_a_pytree():
    mapped = jax.vmap(lambda mean: to_numpyro(jg.Gaussian.from_cov(mean, COV)))(MEANS)
    assert mapped.batch_shape == (2,)
    expected = [stats.multivariate_normal(mean, COV).logpdf(MEAN) for mean in MEANS]
    assert_allclose(jax.jit(lambda d: d.log_prob(MEAN))(mapped), expected, 1e-5)


@exhaustive
def test_plates_give_independent_draws():
    def model():
        with numpyro.plate("columns", 2), numpyro.plate("rows", 5000):
            numpyro.sample("y", to_numpyro(jg.Gaussian.from_cov(MEANS, COV)))

    draws = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()["y"]["value"]
    assert draws.shape == (5000, 2, 3)
    assert_allclose(draws.mean(0), MEANS, atol=0.1)
    assert_allclose(np.cov(draws.reshape(-1, 6).T), np.kron(np.eye(2), COV), atol=0.15)


@exhaustive
@pytest.mark.parametrize("start", [MEAN, MEANS], ids=["expanded", "batch"])
def test_numpyro_scan(start):
    def walk(make):
        def step(state, _):
            with numpyro.plate("series", 2):
                return numpyro.sample("y", make(state)).reshape(-1, 3)[: start.size // 3], None

        scan(step, start.reshape(-1, 3).astype(np.float32), None, length=4)

    def ours(mean):
        return to_numpyro(jg.Gaussian.from_cov(mean, COV))

    path = {"y": Predictive(walk, num_samples=1)(KEY, ours)["y"][0]}
    found, expected = (
        log_density(walk, (make,), {}, path)[0]
        for make in (ours, lambda mean: dist.MultivariateNormal(mean, COV))
    )
    assert_allclose(found, expected, 1e-5)


def pair(family, mean):
    """One distribution, as ours and as NumPyro's own."""
    if family == "full":
        return to_numpyro(jg.Gaussian.from_cov(mean, COV)), dist.MultivariateNormal(mean, COV)
    if family == "isotropic":
        ours = jg.Gaussian.isotropic(mean, 2)
    else:
        parts = jg.Gaussian.from_cov(mean[..., None, :] + MEANS, COV)
        ours = jg.Mixture.from_logits([0.0, 1], parts)
    return to_numpyro(ours), to_numpyro(ours, native=True)


MASK = np.array([True, False, True, True])
COMBINATORS = {
    "plain": lambda d: d,
    "expand": lambda d: d.expand([4]),
    "expand_by": lambda d: d.expand_by([1]).expand([4]),
    "mask": lambda d: d.mask(MASK),
    "one flag": lambda d: d.mask(np.array(True)),
    "to_event": lambda d: d.expand([2]).to_event(1),
    "masked event": lambda d: d.mask(MASK).to_event(1),
}


def assert_scan_matches_a_loop(family, combinator, length, plates):
    def site(name, mean, obs=None, side=0):
        with contextlib.ExitStack() as stack:
            for axis, size in enumerate(plates):
                stack.enter_context(numpyro.plate(f"axis {axis}", size, dim=-1 - axis))
            return numpyro.sample(name, COMBINATORS[combinator](pair(family, mean)[side]), obs=obs)

    def walk(path=None):
        return scan(lambda _, step: (None, site("y", *step)), None, (means, path))[1]

    def loop(path):
        for time in range(length):
            site(f"y {time}", means[time], path[time], side=1)

    means = np.arange(length, dtype=np.float32)[:, None] * np.float32(MEAN)
    path = numpyro.handlers.seed(walk, 0)()
    assert path.shape[1:] == numpyro.handlers.seed(site, 0)("y", means[0], side=1).shape
    assert len(np.unique(path)) > 0.99 * path.size
    found, expected = (log_density(model, (path,), {}, {})[0] for model in (walk, loop))
    assert_allclose(found, expected, 1e-5)


def test_a_plate_as_long_as_the_scan_around_it():
    assert_scan_matches_a_loop("full", "plain", 4, [4])


@pytest.mark.parametrize(
    ("family", "combinator", "length", "plates"),
    [
        ("full", "plain", 3, [4, 3]),
        ("full", "expand", 3, []),
        ("full", "expand_by", 4, [4]),
        ("full", "mask", 4, []),
        ("full", "mask", 3, [4, 3]),
        ("full", "one flag", 4, [4]),
        ("full", "to_event", 3, [4]),
        ("full", "masked event", 3, []),
        ("isotropic", "to_event", 3, [4, 3]),
        ("mixture", "one flag", 4, [4]),
    ],
)
def test_combinators_inside_a_scan(family, combinator, length, plates):
    assert_scan_matches_a_loop(family, combinator, length, plates)


@pytest.mark.parametrize("family", ["full", "mixture"])
def test_an_expanded_adapter(family):
    ours, theirs = (d.expand([4, 5, 2]) for d in pair(family, MEANS[None]))
    assert ours.shape() == theirs.shape() == (*from_numpyro(ours).batch_shape, 3)
    for name in ["mean", "variance"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-5, strict=True)
    assert_allclose(ours.log_prob(MEAN), theirs.log_prob(MEAN), 1e-5, strict=True)
    assert len(np.unique(ours.sample(KEY, (2,)))) == 2 * 4 * 5 * 2 * 3
    for shape in [(2,), (4, 5, 3), (4, 1, 2)]:
        with pytest.raises(ValueError, match="cannot be expanded"):
            ours.expand(shape)


@pytest.mark.parametrize("family", ["full", "mixture"])
def test_handlers_and_wrappers(rng, family):
    rows = rng.normal(size=(6, 3))

    def model(mean, side):
        d = pair(family, mean)[side]
        with numpyro.handlers.scale(scale=2.5), numpyro.plate("rows", 6, subsample_size=4):
            with numpyro.handlers.mask(mask=MASK):
                numpyro.sample("x", d, obs=numpyro.subsample(rows, event_dim=1))
            image = dist.TransformedDistribution(d, dist.transforms.ExpTransform())
            numpyro.sample("positive", image, obs=np.exp(rows[:4]))
        blend = dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), d.expand([2]))
        numpyro.sample("blend", blend, obs=rows[0])

    def density(mean, side):
        return log_density(numpyro.handlers.seed(model, 0), (mean, side), {}, {})[0]

    found, expected = (jax.value_and_grad(density)(MEAN, side) for side in (0, 1))
    assert_allclose(np.hstack(found), np.hstack(expected), 1e-4)


@exhaustive
def test_no_weight_underflows_on_the_way():
    components = dist.Normal(np.array([[0.0], [30]]), 1).to_event(1)
    logits = np.array([0.0, -200])
    expected = special.logsumexp(logits + stats.norm([0, 30]).logpdf(30))
    model = from_numpyro(dist.MixtureSameFamily(dist.Categorical(logits=logits), components))
    for d in model, to_numpyro(model).expand([2]), to_numpyro(model, native=True):
        assert_allclose(d.log_prob(np.array([30.0])), expected, 1e-6)
    unused = to_numpyro(jg.Mixture.from_weights([1, 0], model.components), native=True)
    assert_allclose(unused.log_prob(np.array([30.0])), stats.norm.logpdf(30), 1e-6)


@exhaustive
def test_nuts_finds_the_conjugate_posterior(rng):
    rows = rng.multivariate_normal(MEAN, COV, 10)

    def model():
        mean = numpyro.sample("mean", to_numpyro(jg.Gaussian.isotropic(np.zeros(3), 0.5)))
        with numpyro.plate("rows", len(rows)):
            numpyro.sample("x", to_numpyro(jg.Gaussian.from_cov(mean, COV)), obs=rows)

    sampler = MCMC(NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    sampler.run(KEY)
    draws = np.asarray(sampler.get_samples()["mean"])
    cov = np.linalg.inv(2 * np.eye(3) + len(rows) * np.linalg.inv(COV))
    assert_allclose(draws.mean(0), cov @ np.linalg.solve(COV, rows.sum(0)), atol=0.04)
    assert_allclose(np.cov(draws.T), cov, atol=0.025)


@pytest.mark.parametrize(("cov", "name"), [(COV, "full"), ([1, 2, 3], "diagonal")])
def test_scipy_round_trip(cov, name):
    theirs = stats.multivariate_normal(MEAN, cov)
    model = from_scipy(theirs)
    assert (model.structure.name, model.dtype) == (name, np.float32)
    assert_allclose(model.log_prob(POINTS[:, 0]), theirs.logpdf(POINTS), 1e-5)
    assert_allclose(to_scipy(model).logpdf(POINTS), theirs.logpdf(POINTS), 1e-5)


def test_scipy_norm():
    theirs = stats.norm(MEAN, scale=2)
    model = from_scipy(theirs)
    assert (model.batch_shape, model.dim) == ((3,), 1)
    assert_allclose(to_scipy(model).ppf(0.9), theirs.ppf(0.9), 1e-6)


@exhaustive
def test_scipy_takes_badly_scaled_and_singular_covariances():
    frozen = to_scipy(jg.Gaussian.from_cov([0, 0], np.diag([1e-6, 1e6])))
    assert_allclose(frozen.logpdf([1e-3, 1e3]), -np.log(2 * np.pi) - 1, 1e-6)
    thin = jg.Gaussian.from_cholesky([0, 0], [[1, 0], [1, 1e-4]])
    assert_allclose(from_scipy(to_scipy(thin)).log_prob([1, 1]), 6.872463, 1e-6)
    line = from_scipy(stats.multivariate_normal([0, 0], np.ones((2, 2)), allow_singular=True))
    assert_allclose(to_scipy(line).logpdf([[1, 1], [1, -1]]), [-1.765512, -np.inf], 1e-6)
    assert_allclose(to_scipy(line).logpdf([1, 1]), -1.765512, 1e-6)
    both = jg.Gaussian.from_cov(0, [[1e6, 1e6, 0], [1e6, 1e6, 0], [0, 0, 1e-6]])
    expected = stats.norm(0, [2e6**0.5, 1e-3]).logpdf([0, 1e-3]).sum()
    assert_allclose(to_scipy(both).logpdf([0, 0, 1e-3]), expected, 1e-6)


def test_a_factor_from_scipy_keeps_its_digits(dtype):
    theirs = stats.multivariate_normal(cov=stats.Covariance.from_cholesky([[1, 0], [1, 1e-9]]))
    assert_allclose(from_scipy(theirs).log_prob([0, 0]), 18.885389, 1e-6)


@pytest.mark.parametrize("form", ["cholesky", "untidy", "precision", "spectrum", "singular"])
def test_every_covariance_object_keeps_its_digits(x64, rng, form):
    axes, lower = np.linalg.qr(rng.normal(size=(3, 3)))[0], [[1, 0, 0], [1, 1e-9, 0], [2, 1, 1e-8]]
    # The product of this and its transpose is exact.
    steep = np.array([[1, 0, 0], [2**11, 1, 0], [0, 2**1, 1]], float) * [[1], [1], [2**-30]]
    cov = {
        "cholesky": stats.Covariance.from_cholesky(lower),
        "untidy": stats.Covariance.from_cholesky(lower + np.triu(COV, 1)),
        "precision": stats.Covariance.from_precision(steep @ steep.T),
        "spectrum": stats.Covariance.from_eigendecomposition(([1e-20, 1, 1e-9], axes)),
        "singular": stats.Covariance.from_eigendecomposition(([1e-18, 0, 1], axes)),
    }[form]
    theirs = stats.multivariate_normal(cov=cov)
    model = from_scipy(theirs)
    x = np.asarray(model.sample(KEY, 5))
    assert_allclose(model.log_prob(x, allow_singular=True), theirs.logpdf(x), atol=1e-4)
    assert_allclose(to_scipy(model).logpdf(x), theirs.logpdf(x), atol=1e-4)


@pytest.mark.parametrize("form", ["norm", "diagonal", "full", "tiny"])
def test_what_float32_cannot_hold_is_refused(form):
    theirs = {
        "norm": stats.norm(1.7e9 + 30, 10),
        "diagonal": stats.multivariate_normal([1.7e9 + 30, 0], 100),
        "full": stats.multivariate_normal([1.7e9 + 30, 0], [[100, 50], [50, 100]]),
        "tiny": stats.norm(0, 1e-30),
    }[form]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        from_scipy(theirs)
    with jax.enable_x64():
        model = from_scipy(theirs)
        assert_allclose(model.log_prob(model.mean), theirs.logpdf(np.asarray(model.mean)))


def test_a_zero_variance_in_scipy():
    frozen = to_scipy(jg.Gaussian.diagonal([[3], [5]], [[0], [4]]))
    assert_allclose(frozen.stats("mv"), [[3, 5], [0, 4]])
    assert_allclose(frozen.ppf(0.9), [3, stats.norm(5, 2).ppf(0.9)])
    assert_allclose(frozen.cdf([[2.9, 5], [3.1, 5]]), [[0, 0.5], [1, 0.5]])
    assert (frozen.rvs((9, 2), random_state=0)[:, 0] == 3).all()
    assert_allclose(from_scipy(frozen).variance, [[0], [4]])


@pytest.mark.parametrize("unit", [1e-6, 1, 1e8])
def test_the_support_in_scipy_does_not_depend_on_units(unit):
    mean, line = unit * np.array([0.1, 0.7]), unit * np.array([0.6, 0.8])
    frozen = to_scipy(jg.Gaussian.isotropic([0], 1).affine(line[:, None], mean))
    expected = [stats.norm(0, unit).logpdf(unit), -np.inf]
    assert_allclose(frozen.logpdf([mean + line, mean + line[::-1]]), expected, 1e-5)
    frozen = to_scipy(jg.Gaussian.diagonal(mean, [0, unit**2]))
    assert_allclose(frozen.logpdf(mean + unit * np.eye(2)[::-1]), expected, 1e-5)


def test_what_cannot_be_converted():
    with pytest.raises(ValueError, match="index the batch"):
        to_scipy(jg.Gaussian.from_cov(MEANS, COV))
    with pytest.raises(ValueError, match="zero or NaN"):
        to_numpyro(jg.Gaussian.from_cov(MEANS, np.ones((3, 3))), native=True)
    for convert, wrong in [
        (from_scipy, stats.norm),
        (from_scipy, stats.t(3)),
        (from_numpyro, dist.Normal(MEANS).to_event(2)),
        (from_numpyro, dist.Laplace(MEAN).to_event(1)),
        (to_numpyro, MEAN),
        (to_scipy, MEAN),
    ]:
        with pytest.raises(TypeError, match="must be"):
            convert(wrong)


@exhaustive
def test_importing_loads_no_optional_dependency():
    code = "import sys, jaxgauss, jaxgauss.interop; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "numpyro", "pandas", "scipy.stats", "sklearn"} & set(loaded)


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("plot", "matplotlib"),
        ("plot", "scipy"),
        ("sklearn", "sklearn"),
        ("numpyro", "numpyro"),
        ("scipy", "scipy"),
    ],
)
def test_a_missing_dependency_names_its_extra(monkeypatch, extra, package):
    for name in list(sys.modules):
        if name.startswith(("jaxgauss.plot", "jaxgauss.sklearn", "jaxgauss.interop", package)):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(jg, "interop", jg.interop)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        converts = extra in ("numpyro", "scipy")
        module = importlib.import_module(f"jaxgauss.{'interop' if converts else extra}")
        getattr(module, f"from_{extra}")(None)
