"""Conversion to and from SciPy and NumPyro, and what importing the package leaves unloaded."""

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
from scipy import stats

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
        numpyro.infer.util.log_density(walk, (make,), {}, path)[0]
        for make in (ours, lambda mean: dist.MultivariateNormal(mean, COV))
    )
    assert_allclose(found, expected, 1e-5)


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
    assert not {"matplotlib", "numpyro", "pandas", "sklearn"} & set(loaded)


@pytest.mark.parametrize(
    ("extra", "package"), [("plot", "matplotlib"), ("sklearn", "sklearn"), ("numpyro", "numpyro")]
)
def test_a_missing_dependency_names_its_extra(monkeypatch, extra, package):
    for name in list(sys.modules):
        if name.startswith(("jaxgauss.plot", "jaxgauss.sklearn", "jaxgauss.interop", package)):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(jg, "interop", jg.interop)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        module = importlib.import_module(f"jaxgauss.{extra.replace('numpyro', 'interop')}")
        module.from_numpyro(None)
