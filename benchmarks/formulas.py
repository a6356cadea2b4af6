"""What a careful user would write by hand, once for JAX, PyTorch and NumPy.

Each function's parameters are named after the data it needs. Whatever yields a Gaussian ends with
its Cholesky factor, ready to score. Conditioning is on the second half, our slowest case.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Formulas:
    xp: Any
    cholesky: Callable[[Any], Any]
    solve: Callable[[Any, Any], Any]
    """With a lower triangle."""
    triangle: Callable[[Any], Any]
    """R of a QR factorisation."""

    def constant(self, lower: Any) -> Any:
        pivots = self.xp.linalg.diagonal(lower)
        return -self.xp.log(pivots).sum(-1) - 0.5 * lower.shape[-1] * math.log(2 * math.pi)

    def log_prob(self, x: Any, mean: Any, lower: Any) -> Any:
        return self.constant(lower) - 0.5 * (self.whiten(x, mean, lower) ** 2).sum(-1)

    def logpdf(self, x: Any, mean: Any, cov: Any) -> Any:
        return self.log_prob(x, mean, self.cholesky(cov))

    def shared(self, x: Any, mean: Any, cov: Any) -> Any:
        return self.score_by_inverting(x, mean, self.cholesky(cov))

    def diagonal(self, x: Any, mean: Any, variance: Any) -> Any:
        return -0.5 * ((x - mean) ** 2 / variance + self.xp.log(2 * math.pi * variance)).sum(-1)

    def whiten(self, x: Any, mean: Any, lower: Any) -> Any:
        return self.solve(lower, (x - mean)[..., None])[..., 0]

    def from_cov(self, cov: Any) -> Any:
        return self.cholesky(cov)

    def from_precision(self, cov: Any) -> Any:
        return self.cholesky(self.precision(self.cholesky(cov)))

    def cov(self, lower: Any) -> Any:
        return lower @ lower.mT

    def precision(self, lower: Any) -> Any:
        whitener = self.solve(lower, self._eye(lower))
        return whitener.mT @ whitener

    def entropy(self, lower: Any) -> Any:
        return 0.5 * lower.shape[-1] - self.constant(lower)

    def principal_axes(self, cov: Any) -> Any:
        return tuple(self.xp.linalg.eigh(cov))

    def marginal(self, mean: Any, cov: Any) -> Any:
        h = mean.shape[-1] // 2
        return mean[:, h:], self.cholesky(cov[:, h:, h:])

    def affine(self, mean: Any, cov: Any, matrix: Any, offset: Any) -> Any:
        return self.predict(mean, cov, matrix, offset, 0)

    def predict(self, mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any) -> Any:
        centre = (matrix * mean[:, None]).sum(-1) + offset
        return centre, self.cholesky(matrix @ cov @ matrix.mT + noise)

    def impute(self, holes: Any, mean: Any, cov: Any) -> Any:
        """The covariance has no Cholesky factor, so this is spared one."""
        seen = ~self.xp.isnan(holes)
        lower = self.cholesky(self._masked(cov, seen))
        residual = self.xp.where(seen, holes - mean, 0)[..., None]
        both = self.solve(lower, self.xp.concatenate([cov * seen[..., None], residual], -1))
        gain = both[..., :-1]
        return mean + (gain * both[..., -1:]).sum(1), cov - gain.mT @ gain

    def kl_divergence(self, mean: Any, lower: Any, x: Any, other_lower: Any) -> Any:
        both = self.solve(other_lower, self.xp.concatenate([lower, (x - mean)[..., None]], -1))
        volume = self.constant(lower) - self.constant(other_lower)
        return 0.5 * ((both**2).sum((1, 2)) - x.shape[-1]) + volume

    def wasserstein(self, mean: Any, lower: Any, x: Any, other_lower: Any) -> Any:
        cross = lower.mT @ other_lower
        shared = (self.xp.linalg.eigvalsh(cross @ cross.mT) ** 0.5).sum(1)
        own = ((mean - x) ** 2).sum(1) + (lower**2 + other_lower**2).sum((1, 2))
        return abs(own - 2 * shared) ** 0.5

    def mixture_score(self, x: Any, start: Any, lowers: Any) -> Any:
        scores = self.score_by_inverting(x, start[0], lowers[0]) - math.log(start.shape[1])
        peak = self.xp.amax(scores, 0)
        return (self.xp.log(self.xp.exp(scores - peak).sum(0)) + peak)[None]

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

    def fit_diagonal(self, x: Any) -> Any:
        mean = x.mean(1)
        return mean, ((x - mean[:, None]) ** 2).mean(1)

    def fit_by_qr(self, x: Any) -> Any:
        mean = x.mean(1)
        upper = self.triangle(x - mean[:, None])
        signs = self.xp.sign(self.xp.linalg.diagonal(upper))[:, None]
        return mean, upper.mT * signs / x.shape[1] ** 0.5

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
        missing = 0.5 * math.log(2 * math.pi) * (~seen).sum(-1)
        return self.logpdf(x * seen, mean * seen, self._masked(cov, seen)) + missing

    def low_rank(self, x: Any, mean: Any, variance: Any, loadings: Any) -> Any:
        centred, scaled = x - mean[:, None], loadings / variance[..., None]
        core = loadings.mT @ scaled
        core = self.cholesky(core + self._eye(core[:1]))
        common = (self.solve(core, (centred @ scaled).mT) ** 2).sum(1)
        volume = self.xp.log(2 * math.pi * variance).sum(1) - core.shape[1] * math.log(2 * math.pi)
        distance = (centred**2 / variance[:, None]).sum(-1) - common
        return (self.constant(core) - 0.5 * volume)[:, None] - 0.5 * distance

    def _masked(self, cov: Any, seen: Any) -> Any:
        return self.xp.where(seen[:, None] & seen[:, :, None], cov, self._eye(cov[:1]))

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

    def contenders(self, name: str, work: str) -> dict[str, Callable[..., Any]]:
        if work == "score_samples":
            return {name: self.score_by_solving, f"{name}, inverse": self.score_by_inverting}
        # Where only a few datasets are hard, the peer is spared getting those right.
        method = {"fit_all_hard": "fit_by_qr", "fit_few_hard": "fit"}.get(work, work)
        method = method.removeprefix("from_cov_")
        return {name: getattr(self, method)} if hasattr(self, method) else {}


DENSE = Formulas(np, np.linalg.cholesky, np.linalg.solve, lambda a: np.linalg.qr(a, mode="r"))
"""NumPy, which has no triangular solve."""
