"""jaxgauss, called directly with all its checks, and under `jit`. The gradient is always jitted."""

import time
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import numpy as np

import jaxgauss as jg
from benchmarks.jax_peers import OnDevice, gradient
from benchmarks.rows import CHUNKS, STEPS, Row, kalman_model
from benchmarks.session import arguments_of
from jaxgauss.engine import generated
from jaxgauss.engine.llvm import cpu

# A fixed number of steps is reported as not converged.
warnings.simplefilter("ignore", jg.FitWarning)

_KEY = np.zeros(2, np.uint32)
NAME, JITTED = "jaxgauss", "jaxgauss under jit"


def _marked(mark: float, *arguments: Any, source: Any = cpu.source) -> str:
    return f"{source(*arguments)}\n; {mark}"


def _parts(g: jg.Gaussian) -> tuple[Any, Any]:
    """What a Gaussian holds, which is all that it needs to score."""
    return g.mean, g.structure.root()


def _spread(g: jg.Gaussian) -> tuple[Any, Any]:
    return g.mean, g.variance


def _condition(prior: jg.Gaussian, values: Any) -> Any:
    return _parts(prior.condition(range(prior.dim // 2, prior.dim), values))


def _posterior(sensor: jg.LinearGaussian, prior: jg.Gaussian, z: Any) -> Any:
    g, evidence = sensor.posterior(prior, z)
    return *_parts(g), evidence


def _mixture(covariance: str, x: Any, start: Any) -> Any:
    count = start.shape[1]
    init = jg.Mixture.from_weights(np.ones(count, x.dtype), jg.Gaussian.isotropic(start, 1))
    options = {"covariance": covariance, "init": init, "max_iter": STEPS, "tol": 0}
    model = jg.fit_mixture(_KEY, x, count, **options).model
    return model.weights, model.components.mean


def _state_space(mean: Any, spread: Any, turn: Any, sensor: Any, scale: Any) -> jg.StateSpace:
    def link(matrix: Any) -> jg.LinearGaussian:
        cov = scale * jax.numpy.eye(len(matrix), dtype=matrix.dtype)
        return jg.LinearGaussian(matrix, jg.Gaussian.from_cov(0, cov))

    return jg.StateSpace(jg.Gaussian.isotropic(mean, spread**2), link(turn), link(sensor))


def _kalman(method: Any, series: Any, mean: Any, spread: Any) -> Any:
    model = _state_space(mean, spread, *kalman_model(mean.shape[-1], mean.dtype), 1)
    return _parts(method(model, series).states)


def _series_gradient(series: Any, mean: Any, spread: Any) -> Any:
    def likelihood(*model: Any) -> Any:
        return _state_space(mean, spread, *model).log_likelihood(series).mean() / series.shape[1]

    model = *kalman_model(mean.shape[-1], mean.dtype), np.ones(1, mean.dtype)
    return jax.grad(likelihood, (0, 1, 2))(*model)


def _axes(prior: jg.Gaussian) -> Any:
    variances, axes = prior.principal_axes()
    return variances[..., ::-1], axes


WORKS = {
    "filter": partial(_kalman, jg.StateSpace.filter),
    "smooth": partial(_kalman, jg.StateSpace.smooth),
    "filter_shared": lambda series, mean: _kalman(jg.StateSpace.filter, series, mean, 1),
    "series_gradient": jax.jit(_series_gradient),
    "log_prob": lambda prior, x: prior.log_prob(x),
    "shared": lambda x, mean, cov: jg.logpdf(x, mean[..., None, :], cov[..., None, :, :]),
    "diagonal": lambda prior, x: prior.log_prob(x),
    "whiten": lambda prior, x: prior.whiten(x),
    "from_cov": lambda mean, cov: _parts(jg.Gaussian.from_cov(mean, cov))[1],
    "from_precision": lambda mean, cov: _parts(jg.Gaussian.from_precision(mean, cov))[1],
    "cov": lambda prior: prior.cov,
    "precision": lambda prior: prior.precision,
    "entropy": lambda prior: prior.entropy(),
    "sample": lambda prior: prior.sample(_KEY),
    "principal_axes": _axes,
    "marginal": lambda prior: _parts(prior.marginal(range(prior.dim // 2, prior.dim))),
    "affine": lambda prior, matrix, offset: _parts(prior.affine(matrix, offset)),
    "predict": lambda sensor, prior: _parts(sensor.predict(prior)),
    "impute": lambda prior, holes: _parts(prior.impute(holes)),
    "kl_divergence": lambda prior, other: jg.kl_divergence(prior, other),
    "wasserstein": lambda prior, other: jg.wasserstein(prior, other),
    "mixture_score": lambda blend, x: blend.score_samples(x),
    "fit_diagonal": lambda x: _spread(jg.fit(x, covariance="diagonal").model),
    "fit_few_hard": lambda x: _parts(jg.fit(x).model),
    "fit_all_hard": lambda x: _parts(jg.fit(x).model),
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
    "from_cov_condition": lambda mean, cov, values: _condition(
        jg.Gaussian.from_cov(mean, cov), values
    ),
    "posterior": _posterior,
}

_SIZED_WORKS = {
    "rolling": lambda row, x: _parts(jg.fit_rolling(x, row.parts).model),
    "decaying": lambda row, x: _parts(jg.fit_decaying(x, row.parts).model),
    "fit_groups": lambda row, x, labels: _parts(jg.fit_groups(x, labels, row.count).model),
}


def function_for(row: Row) -> Callable[..., Any]:
    return WORKS.get(row.work) or partial(_SIZED_WORKS[row.work], row)


def with_models(work: str, data: dict[str, Any]) -> dict[str, Any]:
    """`data`, and the objects that a work starts from."""
    if "lower" in data and not work.startswith("fit"):
        data["prior"] = jg.Gaussian.from_cholesky(data["mean"], data["lower"])
    if work == "diagonal":
        data["prior"] = jg.Gaussian.diagonal(data["mean"], data["variance"])
    if "other_lower" in data:
        data["other"] = jg.Gaussian.from_cholesky(data["x"], data["other_lower"])
    if "lowers" in data:
        parts = jg.Gaussian.from_cholesky(data["start"], data["lowers"])
        data["blend"] = jg.Mixture.from_weights([1] * parts.batch_shape[-1], parts)
    if "noise" in data:
        noise = jg.Gaussian.from_cholesky(data["offset"], data["noise_lower"])
        data["sensor"] = jg.LinearGaussian(data["matrix"], noise)
    return data


class Ours(OnDevice):
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        data = with_models(work, self.data)
        self.function = function_for(self.row)
        if self.row.mode == "vmap":
            self.function = wraps(self.function)(jax.vmap(self.function))
        # A stream is read on the host.
        jitted = self.function if "host" in data else self.compiled(self.function)
        self.traced = jitted if self.row.mode in ("vmap", "grad") else self.function
        return {NAME: self.traced, JITTED: jitted}

    def cost(self) -> tuple[float, int]:
        """Seconds to trace and compile from cold, and bytes of working memory on the device."""
        arguments = arguments_of(self.function, self.data)
        jax.clear_caches()
        generated._program.cache_clear()
        # A kernel whose code is already loaded would not be compiled again.
        cpu.source = partial(_marked, time.time())
        start = time.perf_counter()
        if "host" in self.data:
            self.function(arguments[0][: CHUNKS * 100])
            return time.perf_counter() - start, 0
        compiled = jax.jit(self.traced).lower(*arguments).compile()
        return time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
