"""A short use of one extra, or of the bare package, for an environment that has nothing else."""

import io
import sys
from importlib.util import find_spec

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxgauss as jg

x = np.random.default_rng(0).normal(size=(200, 2)) + 6 * (np.arange(200)[:, None] % 2)
g = jg.fit(x).model
at_the_mean = -0.5 * np.linalg.slogdet(2 * np.pi * np.cov(x.T, ddof=0))[1]


def bare():
    assert_allclose(g.log_prob(g.mean), at_the_mean, 1e-5)
    assert_allclose(jg.Gaussian.from_cov(0, (1 + np.eye(3)) / 2).cdf([0, 0, 0]), 1 / 4, 1e-2)
    assert_allclose(jg.fit_mixture(jax.random.key(0), x, 2).model.weights, 0.5, atol=0.01)
    if not find_spec("scipy"):
        with np.testing.assert_raises_regex(ImportError, r"\[scipy\]"):
            jg.interop.to_scipy(g)


def scipy():
    back = jg.interop.from_scipy(jg.interop.to_scipy(g))
    assert_allclose(back.log_prob(g.mean), at_the_mean, 1e-5)


def numpyro():
    for native in False, True:
        assert_allclose(jg.interop.to_numpyro(g, native=native).log_prob(g.mean), at_the_mean, 1e-5)


def plot():
    mixture = jg.Mixture.from_weights([1, 1], jg.Gaussian.isotropic([[0, 0], [6, 6]], 1))
    ax = jg.plot.contours(mixture, x)
    ax.figure.savefig(io.BytesIO())
    assert len(ax.collections[-1].get_paths()) == 4


def sklearn():
    assert_allclose(jg.sklearn.GaussianMixture(2, random_state=0).fit(x).weights_, 0.5, atol=0.01)


if __name__ == "__main__":
    globals()[sys.argv[1] or "bare"]()
