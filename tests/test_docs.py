"""The documentation and the examples run, and the examples get the right answers."""

import re
import runpy
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import Ridge

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
matplotlib.use("agg")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    # NumPyro's samplers rely on JAX's usual promotion.
    usual = "numpyro" in code
    with (
        jax.numpy_rank_promotion("allow" if usual else "raise"),
        jax.numpy_dtype_promotion("standard" if usual else "strict"),
    ):
        exec(code, {})
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()


def test_the_api_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/build_api.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["build"](), "run python docs/build_api.py"


def test_every_example_is_listed_and_tested():
    listed = (ROOT / "docs/examples.md").read_text(encoding="utf-8")
    for script in ROOT.glob("examples/*.py"):
        tested = f"test_{script.stem}" in globals() or (ROOT / f"tests/test_{script.name}").exists()
        assert script.name in listed and tested


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


def test_kalman_filter():
    with jax.numpy_dtype_promotion("standard"):  # for Optax
        found = example("kalman_filter")
    # Durbin and Koopman's estimates for this model.
    assert_allclose([found["noise"], found["drift"]], [15099, 1469.1], 2e-3)


@pytest.mark.exhaustive
def test_anomaly_scores():
    found = example("anomaly_scores")
    assert sorted(found["table"].nlargest(3, "distance").index) == found["faults"]
    assert (found["table"]["p_value"] < 0.05).mean() == pytest.approx(0.05, abs=0.005)


@pytest.mark.exhaustive
def test_bayesian_regression():
    found = example("bayesian_regression")
    x, y, noise, width = found["x"], found["y"], found["noise"], found["widths"][found["best"]]
    assert_allclose(found["coefficients"].mean, Ridge(noise / width**2).fit(x, y).coef_, atol=0.01)
    evidence = stats.multivariate_normal(cov=width**2 * x @ x.T + noise * np.eye(len(y)))
    assert_allclose(found["log_evidence"].max(), evidence.logpdf(y - y.mean()), 1e-5)


@pytest.mark.exhaustive
def test_mixture_regression():
    found = example("mixture_regression")
    assert np.abs(np.asarray(found["curve"]) - np.sin(found["inputs"])).mean() < 0.12
    assert Path("mixture_regression.png").stat().st_size < 100_000


@pytest.mark.exhaustive
def test_variance_bias():
    found = example("variance_bias")
    assert_allclose(found["likeliest"], 1 - 1 / found["sizes"], atol=3e-3)
    assert_allclose(found["corrected"], 1, atol=4e-3)
    assert Path("variance_bias.png").exists()
