"""jaxgauss, called directly with all its checks, and under `jit`. The gradient is always jitted."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxgauss as jg
from benchmarks.jax_peers import OnDevice, gradient
from benchmarks.rows import CHUNKS, STEPS
from benchmarks.session import arguments_of

# A fixed number of steps is reported as not converged.
warnings.simplefilter("ignore", jg.FitWarning)

NAME, JITTED = "jaxgauss", "jaxgauss under jit"


def _parts(g: jg.Gaussian) -> tuple[Any, Any]:
    return g.mean, g.structure.factor()


def _condition(prior: jg.Gaussian, values: Any) -> Any:
    return _parts(prior.condition(range(prior.dim // 2, prior.dim), values))


def _posterior(sensor: jg.LinearGaussian, prior: jg.Gaussian, z: Any) -> Any:
    g, evidence = sensor.posterior(prior, z)
    return *_parts(g), evidence


def _mixture(covariance: str, x: Any, start: Any) -> Any:
    count = start.shape[1]
    init = jg.Mixture.from_weights(np.ones(count, x.dtype), jg.Gaussian.isotropic(start, 1))
    options = {"covariance": covariance, "init": init, "max_iter": STEPS, "tol": 0}
    model = jg.fit_mixture(jax.random.key(0), x, count, **options).model
    return model.weights, model.components.mean


WORKS = {
    "mixture": partial(_mixture, "full"),
    "mixture_diagonal": partial(_mixture, "diagonal"),
    "logpdf": lambda x, mean, cov: jg.logpdf(x, mean, cov),
    "gradient": jax.jit(gradient(jg.logpdf)),
    "score_samples": lambda prior, x: prior.score_samples(x),
    "fit": lambda x: _parts(jg.fit(x).model),
    "fit_weighted": lambda x, weights: _parts(jg.fit(x, weights=weights).model),
    "fit_shrunk": lambda x: _parts(jg.fit(x, shrinkage="oas").model),
    "fit_stream": lambda host: _parts(jg.fit_stream(np.array_split(host, CHUNKS)).model),
    "fit_em": lambda x: _parts(jg.fit(x, missing="em", max_iter=STEPS, tol=0).model),
    "observed": lambda prior, x, seen: prior.log_prob(x, observed=seen),
    "low_rank": lambda x, mean, variance, loadings: jg.Gaussian.low_rank(
        mean, variance, loadings
    ).score_samples(x),
    "condition": _condition,
    "posterior": _posterior,
}

_SIZED_WORKS = {
    "fit_groups": lambda row, x, labels: _parts(jg.fit_groups(x, labels, row.count).model),
}


def with_models(work: str, data: dict[str, Any]) -> dict[str, Any]:
    """`data`, and the objects that a work starts from."""
    if "lower" in data and not work.startswith("fit"):
        data["prior"] = jg.Gaussian.from_cholesky(data["mean"], data["lower"])
    if work == "posterior":
        noise = jg.Gaussian.from_cholesky(data["offset"], data["noise_lower"])
        data["sensor"] = jg.LinearGaussian(data["matrix"], noise)
    return data


class Ours(OnDevice):
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        data = with_models(work, self.data)
        self.function = WORKS.get(work) or partial(_SIZED_WORKS[work], self.row)
        # A stream is read on the host.
        return {
            NAME: self.function,
            JITTED: self.function if "host" in data else jax.jit(self.function),
        }

    def cost(self) -> tuple[float, int]:
        """Seconds to trace and compile from cold, and bytes of working memory on the device."""
        arguments = arguments_of(self.function, self.data)
        jax.clear_caches()
        start = time.perf_counter()
        if "host" in self.data:
            self.function(arguments[0][: CHUNKS * 100])
            return time.perf_counter() - start, 0
        compiled = jax.jit(self.function).lower(*arguments).compile()
        return time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
