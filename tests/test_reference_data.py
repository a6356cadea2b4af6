"""Published results. The data are not part of the project; see docs/development.md."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgauss as jg

FOLDER = os.environ.get("JAXGAUSS_REFERENCE_DATA", "")
pytestmark = pytest.mark.skipif(not FOLDER, reason="JAXGAUSS_REFERENCE_DATA is not set")

UNIVARIATE = ["michelso", "mavro", "lew", "lottery", "pidigits", *(f"numacc{i}" for i in "1234")]


def table(name):
    return np.loadtxt(Path(FOLDER, f"{name}.csv"), delimiter=",", skiprows=1)


def published(name, key):
    reference = json.loads(Path(FOLDER, "reference.json").read_text())
    return np.array(reference["datasets"][name]["values"][key]["value"], float)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("name", [f"nist_{name}" for name in UNIVARIATE])
def test_nist_univariate(x64, name, covariance):
    model = jg.fit(table(name), ddof=1, covariance=covariance).model
    assert_allclose(model.mean[0], published(name, "mean"), rtol=1e-14)
    assert_allclose(model.variance[0] ** 0.5, published(name, "sd"), rtol=1e-8)


def test_numacc4_in_float32():
    with pytest.warns(jg.FitWarning, match="jax_enable_x64"):
        fit = jg.fit(table("nist_numacc4"), ddof=1)
    assert fit.status == jg.Status.LOW_PRECISION
    assert_allclose(fit.model.variance[0] ** 0.5, 0.1, rtol=1e-5)


@pytest.mark.parametrize("full", [False, True])
def test_longley_as_a_posterior(x64, full):
    data = table("nist_longley")
    z, matrix = data[:, 0], np.column_stack([np.ones(len(data)), data[:, 1:]])
    noise = jg.Gaussian.isotropic(0 * z, published("nist_longley", "residual_sd") ** 2)
    noise = jg.Gaussian.from_cov(noise.mean, noise.cov) if full else noise
    g, _ = jg.LinearGaussian(matrix, noise).posterior(jg.Gaussian.isotropic(np.zeros(7), 1e30), z)
    assert_allclose(g.mean, published("nist_longley", "coefficients"), rtol=1e-9)
    assert_allclose(g.variance**0.5, published("nist_longley", "coefficient_sd"), rtol=1e-9)


def test_nile_by_scan(dtype):
    sensor = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], 15099))
    drift = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], 1469.1))

    def step(prior, z):
        state, evidence = sensor.posterior(prior, z)
        return drift.predict(state), evidence

    _, evidence = jax.lax.scan(step, jg.Gaussian.from_cov([0], [[1e7]]), table("nile")[:, 1:])
    assert_allclose(evidence.sum(), -641.5855784594, rtol=1e-10 if dtype is np.float64 else 1e-6)


def frame(name):
    return pd.read_csv(Path(FOLDER, f"{name}.csv"))


@pytest.mark.parametrize("name", ["apple", "missvals"])
def test_missing_data_against_mvnmle(x64, name):
    x = frame(name)
    fit = jg.fit(x, missing="em")
    assert_allclose(fit.model.mean, published(name, "mean_mvnmle"), rtol=1e-5)
    assert_allclose(fit.model.cov, published(name, "cov_mvnmle"), rtol=1e-5)
    constant = 0.5 * np.log(2 * np.pi) * x.count().sum()
    assert_allclose(fit.log_likelihood + constant, published(name, "loglik_mvnmle"), rtol=1e-9)


def test_airquality_in_float32():
    fit = jg.fit(frame("airquality"), missing="em")
    assert_allclose(fit.log_likelihood, published("airquality", "loglik_all6"), rtol=1e-6)


def test_penguins_by_species():
    penguins = frame("penguins")
    labels, names = pd.factorize(penguins["species"])
    fit = jg.fit_groups(penguins.iloc[:, 2:6], labels, missing="drop")
    for name, model in zip(names, fit.model, strict=True):
        assert_allclose(model.mean, published("penguins", f"mean_{name}"), rtol=1e-6)
        assert_allclose(model.cov, published("penguins", f"cov_{name}"), rtol=1e-5)


@pytest.mark.parametrize("units", [(1, 1), (1e-4, 1), (1, 1e4)])
def test_old_faithful_in_any_units(units):
    x = table("faithful")
    fit, plain = (jg.fit_mixture(jax.random.key(0), a, 2) for a in (x * units, x))
    assert_allclose(float(fit.log_likelihood) + len(x) * np.log(units).sum(), -1130.264, atol=2e-3)
    assert_allclose(
        fit.model.responsibilities(x * units), plain.model.responsibilities(x), atol=1e-4
    )


@pytest.mark.parametrize("covariance", ["full", "tied", "diagonal"])
def test_old_faithful_against_mclust(covariance):
    fit = jg.fit_mixture(jax.random.key(0), table("faithful"), 2, covariance=covariance)
    assert_allclose(-fit.bic, published("faithful", f"{covariance[:4]}_2_bic"), atol=5e-3)
