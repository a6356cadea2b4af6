"""jaxgauss, called directly with all its checks, and under `jit`. The gradient is always jitted."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxgauss as jg
from benchmarks.jax_peers import OnDevice, gradient

NAME, JITTED = "jaxgauss", "jaxgauss under jit"


def _parts(g: jg.Gaussian) -> tuple[Any, Any]:
    return g.mean, g.structure.factor()


def _condition(prior: jg.Gaussian, values: Any) -> Any:
    return _parts(prior.condition(range(prior.dim // 2, prior.dim), values))


def _posterior(sensor: jg.LinearGaussian, prior: jg.Gaussian, z: Any) -> Any:
    g, evidence = sensor.posterior(prior, z)
    return *_parts(g), evidence


_WORKS = {
    "logpdf": lambda x, mean, cov: jg.logpdf(x, mean, cov),
    "gradient": jax.jit(gradient(jg.logpdf)),
    "score_samples": lambda prior, x: prior.score_samples(x),
    "fit": lambda x: _parts(jg.fit(x).model),
    "condition": _condition,
    "posterior": _posterior,
}


class Ours(OnDevice):
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        data = self.data
        if "lower" in data and work != "fit":
            data["prior"] = jg.Gaussian.from_cholesky(data["mean"], data["lower"])
        if work == "posterior":
            noise = jg.Gaussian.from_cholesky(data["offset"], data["noise_lower"])
            data["sensor"] = jg.LinearGaussian(data["matrix"], noise)
        return {NAME: _WORKS[work], JITTED: jax.jit(_WORKS[work])}

    def cost(self, work: str) -> tuple[float, int]:
        """Seconds to trace and compile from cold, and bytes of working memory."""
        arguments = [self.data[name] for name in inspect.signature(_WORKS[work]).parameters]
        jax.clear_caches()
        start = time.perf_counter()
        compiled = jax.jit(_WORKS[work]).lower(*arguments).compile()
        return time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
