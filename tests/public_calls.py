"""One call of each public function, for the contracts that all of them must keep."""

from types import SimpleNamespace

import jax
import numpy as np
import oracle

import jaxgauss as jg
from jaxgauss import Gaussian, LinearGaussian, Mixture, Moments


def arrays(rng, count):
    """Float32 arguments at p = 2, for `count` problems or rows."""
    normal, cov = rng.standard_normal, oracle.covariances(rng, (count,), 2)
    x = normal((count, 2)) + 8 * (np.arange(count) % 2)[:, None]
    holes = np.where(np.arange(2 * count).reshape(count, 2) % 7 == 0, np.nan, x)
    made = {"x": x, "holes": holes, "mean": normal((count, 2)), "z": normal((count, 1))}
    made |= {"cov": cov, "lower": np.linalg.cholesky(cov), "matrix": normal((count, 1, 2))}
    made |= {"variance": rng.uniform(1, 2, (count, 2)), "weights": rng.uniform(1, 2, count)}
    made |= {"loadings": normal((count, 2, 1)), "data": normal((count, 6, 2))}
    made = {name: a.astype(np.float32) for name, a in made.items()}
    made["key"] = np.array([1, 2], np.uint32)
    return made | {"seen": ~np.isnan(holes), "labels": np.arange(count, dtype=np.int32) % 2}


def models():
    cov = np.array([[2, 1], [1, 3]], np.float32)
    pair = Gaussian.from_cov(np.array([[0, 0], [8, 8]], np.float32), cov)
    return {
        "g": Gaussian.from_cov(np.ones(2, np.float32), cov),
        "noise": Gaussian.isotropic(np.zeros(1, np.float32), 1),
        "pair": pair,
        "mixture": Mixture.from_weights([1, 2], pair),
    }


def _link(c):
    return LinearGaussian([[0.5, 0], [0.25, 0.5]], c.g)


_CALLS = {
    "logpdf": lambda c: jg.logpdf(c.x, c.mean, c.cov),
    "from_cov": lambda c: Gaussian.from_cov(c.mean, c.cov),
    "from_cholesky": lambda c: Gaussian.from_cholesky(c.mean, c.lower),
    "from_precision": lambda c: Gaussian.from_precision(c.mean, c.cov),
    "from_parameters": lambda c: Gaussian.from_parameters("full", mean=c.mean, lower=c.lower),
    "diagonal": lambda c: Gaussian.diagonal(c.mean, c.variance),
    "isotropic": lambda c: Gaussian.isotropic(c.mean, c.weights),
    "low_rank": lambda c: Gaussian.low_rank(c.mean, c.variance, c.loadings),
    "log_prob": lambda c: c.g.log_prob(c.x),
    "observed": lambda c: c.g.log_prob(c.holes, observed=c.seen),
    "on_support": lambda c: c.g.log_prob(c.x, allow_singular=True),
    "score_samples": lambda c: c.g.score_samples(c.x),
    "whiten": lambda c: (c.g.whiten(c.x), c.g.mahalanobis_squared(c.mean)),
    "cdf": lambda c: c.g.cdf(c.variance, lower=c.mean - 9),
    "sample": lambda c: (c.g.sample(c.key, 3), c.mixture.sample(c.key, 3)),
    "affine": lambda c: c.g.affine(c.matrix, c.z),
    "condition": lambda c: c.g.condition([1], c.z),
    "impute": lambda c: c.g.impute(c.holes),
    "index": lambda c: c.pair[c.labels],
    "sensor": lambda c: LinearGaussian(c.matrix, c.noise),
    "mixture_impute": lambda c: c.mixture.impute(c.holes),
    "predict": lambda c: LinearGaussian(c.matrix, c.noise).predict(c.g),
    "joint": lambda c: LinearGaussian(c.matrix, c.noise).joint(c.g),
    "posterior": lambda c: LinearGaussian(c.matrix, c.noise).posterior(c.g, c.z),
    "distances": lambda c: (
        jg.kl_divergence(c.g, c.pair),
        jg.wasserstein(c.g, c.pair[0].affine([[1, 0], [1, 2]])),
    ),
    "from_weights": lambda c: Mixture.from_weights(c.variance, c.pair),
    "from_logits": lambda c: Mixture.from_logits(c.mean, c.pair),
    "mixture_scores": lambda c: (c.mixture.log_prob(c.x), c.mixture.responsibilities(c.mean)),
    "mixture_condition": lambda c: c.mixture.condition([1], c.z),
    "fit": lambda c: jg.fit(c.data),
    "fit_weighted": lambda c: jg.fit(c.x, weights=c.weights, mean=c.mean[0], covariance="diagonal"),
    "fit_groups": lambda c: jg.fit_groups(c.x, c.labels, 2, weights=c.weights),
    "fit_stream": lambda c: jg.fit_stream([(c.x, c.weights), c.mean]),
    "fit_mixture": lambda c: jg.fit_mixture(c.key, c.x, 2, added_variance=c.variance[0]),
    "moments": lambda c: Moments.from_data(c.x, c.weights),
    "merge": lambda c: Moments.from_data(c.x).merge(Moments.from_data(c.mean)).fit(),
    "partly_seen": lambda c: _link(c).posterior(c.g, c.holes, observed=c.seen),
    "reverse": lambda c: LinearGaussian(c.matrix, c.noise).reverse(c.g),
    "smooth": lambda c: jg.StateSpace(c.g, _link(c), _link(c)).smooth(c.data),
    "windows": lambda c: jg.fit_rolling(c.data, 4),
    "gradient_check": lambda c: jg.gradient_check(c.x, c.mean[:, 0], c.weights),
}
TAKE_ARRAYS = [name for name in _CALLS if name != "distances"]


def call(name, arguments):
    """`arguments` holds the `arrays` and the `models`."""
    return _CALLS[name](SimpleNamespace(**arguments))


def is_float(a):
    return np.issubdtype(a.dtype, np.floating)


def total(name, fixed, moving):
    """A number to differentiate."""
    leaves = jax.tree.leaves(call(name, fixed | moving))
    return sum(a.sum() for a in leaves if is_float(a))


def split(arguments):
    """The arguments that have no derivative, and the others."""
    fixed = {name: arguments[name] for name in ("seen", "labels", "key")}
    return fixed, {name: a for name, a in arguments.items() if name not in fixed}
