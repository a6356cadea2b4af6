"""What a careful user would write by hand, once for JAX, PyTorch and NumPy.

Each function's parameters are named after the data it needs. Whatever yields a Gaussian ends with
its Cholesky factor, ready to score. Conditioning is on the second half, our slowest case.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Formulas:
    xp: Any
    cholesky: Callable[[Any], Any]
    solve: Callable[[Any, Any], Any]
    """With a lower triangle."""

    def constant(self, lower: Any) -> Any:
        pivots = self.xp.linalg.diagonal(lower)
        return -self.xp.log(pivots).sum(-1) - 0.5 * lower.shape[-1] * math.log(2 * math.pi)

    def logpdf(self, x: Any, mean: Any, cov: Any) -> Any:
        lower = self.cholesky(cov)
        white = self.solve(lower, (x - mean)[..., None])
        return self.constant(lower) - 0.5 * (white**2).sum((-2, -1))

    def score_by_solving(self, x: Any, mean: Any, lower: Any) -> Any:
        white = self.solve(lower, (x - mean[:, None]).mT)
        return self.constant(lower)[:, None] - 0.5 * (white**2).sum(-2)

    def score_by_inverting(self, x: Any, mean: Any, lower: Any) -> Any:
        eye = self._eye(lower)
        white = (x - mean[:, None]) @ self.solve(lower, eye).mT
        return self.constant(lower)[:, None] - 0.5 * (white**2).sum(-1)

    def fit(self, x: Any) -> Any:
        mean = x.mean(1)
        centred = x - mean[:, None]
        return mean, self.cholesky(centred.mT @ centred / x.shape[1])

    def fit_weighted(self, x: Any, weights: Any) -> Any:
        shares = (weights / weights.sum(1)[:, None])[..., None]
        mean = (shares.mT @ x)[:, 0]
        centred = x - mean[:, None]
        return mean, self.cholesky((shares * centred).mT @ centred)

    def fit_shrunk(self, x: Any) -> Any:
        (_, count, size), mean = x.shape, x.mean(1)
        centred = x - mean[:, None]
        cov = centred.mT @ centred / count
        level, squares = self.xp.linalg.diagonal(cov).mean(-1), (cov**2).mean((1, 2))
        share = (squares + level**2) / ((count + 1) * (squares - level**2 / size))
        share, level = self.xp.clip(share, 0, 1)[:, None, None], level[:, None, None]
        return mean, self.cholesky((1 - share) * cov + share * level * self._eye(cov[:1]))

    def observed(self, x: Any, mean: Any, cov: Any, seen: Any) -> Any:
        masked = self.xp.where(seen[:, None] & seen[:, :, None], cov, self._eye(cov[:1]))
        missing = 0.5 * math.log(2 * math.pi) * (~seen).sum(-1)
        return self.logpdf(x * seen, mean * seen, masked) + missing

    def low_rank(self, x: Any, mean: Any, variance: Any, loadings: Any) -> Any:
        centred, scaled = x - mean[:, None], loadings / variance[..., None]
        core = loadings.mT @ scaled
        core = self.cholesky(core + self._eye(core[:1]))
        common = (self.solve(core, (centred @ scaled).mT) ** 2).sum(1)
        volume = self.xp.log(2 * math.pi * variance).sum(1) - core.shape[1] * math.log(2 * math.pi)
        distance = (centred**2 / variance[:, None]).sum(-1) - common
        return (self.constant(core) - 0.5 * volume)[:, None] - 0.5 * distance

    def _eye(self, like: Any) -> Any:
        return self.xp.triu(self.xp.tril(self.xp.ones_like(like)))

    def _update(self, mean: Any, cov: Any, cross: Any, spread: Any, residual: Any) -> Any:
        seen = self.cholesky(spread)
        both = self.solve(seen, self.xp.concatenate([cross, residual[..., None]], -1))
        gain, white = both[..., :-1], both[..., -1:]
        evidence = self.constant(seen) - 0.5 * (white**2).sum((-2, -1))
        return mean + (gain * white).sum(-2), self.cholesky(cov - gain.mT @ gain), evidence

    def condition(self, values: Any, mean: Any, cov: Any) -> Any:
        h = mean.shape[-1] // 2
        blocks = cov[:, :h, :h], cov[:, h:, :h], cov[:, h:, h:]
        return self._update(mean[:, :h], *blocks, values - mean[:, h:])[:2]

    def posterior(self, mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any, z: Any) -> Any:
        cross, residual = matrix @ cov, z - offset - (matrix * mean[:, None]).sum(-1)
        return self._update(mean, cov, cross, cross @ matrix.mT + noise, residual)

    def table(self, name: str) -> dict[str, dict[str, Callable[..., Any]]]:
        works = ["logpdf", "fit", "condition", "posterior"]
        works += ["fit_weighted", "fit_shrunk", "observed", "low_rank"]
        scores = {name: self.score_by_solving, f"{name}, inverse": self.score_by_inverting}
        return {work: {name: getattr(self, work)} for work in works} | {"score_samples": scores}
