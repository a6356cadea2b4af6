"""Simulate many datasets, then fit, score, condition and update them all, checking each step."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgauss as jg

_CHECKED = 100
_TOLERANCE = 1e-3


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxgauss", description=__doc__)
    parser.add_argument("--datasets", type=int, default=100_000)
    parser.add_argument("--samples", type=int, help="rows in each dataset (default: 16 × dim)")
    parser.add_argument("--dim", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(words)
    options.samples = 16 * options.dim if options.samples is None else options.samples
    if options.datasets < 1 or options.dim < 1 or options.seed < 0:
        parser.error("--datasets and --dim must be at least 1, and --seed at least 0")
    if options.samples <= options.dim:
        parser.error("--samples must be above --dim, or no fitted Gaussian has a density")
    return options


def _log_density(residual: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """For residuals (B, n, p), by the textbook."""
    distance = (residual * np.linalg.solve(cov, residual.mT).mT).sum(-1)
    return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * cov)[1][:, None])


def _update(
    mean: np.ndarray, cov: np.ndarray, matrix: np.ndarray, noise: float, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Equations 1-49 and 1-50 as they are written, and the evidence."""
    predicted = matrix @ cov @ matrix.T + noise * np.eye(len(matrix))
    gain, residual = np.linalg.solve(predicted, matrix @ cov), (z - mean @ matrix.T)[:, None]
    evidence = _log_density(residual, predicted)[:, 0]
    return mean + (residual @ gain)[:, 0], cov - gain.mT @ matrix @ cov, evidence


class _Report:
    def __init__(self, datasets: int) -> None:
        self.datasets, self.passed = datasets, True
        self.sample = np.unique(np.linspace(0, datasets - 1, _CHECKED).astype(int))
        print(f"{'step':16}{'ms':>9}{'datasets/s':>15}{'error':>10}")

    def sampled(self, array: Any) -> np.ndarray:
        return np.asarray(array[self.sample], np.float64)

    def step(
        self, name: str, call: Callable[[], Any], read: Callable[[Any], Any], expected: Any
    ) -> Any:
        """Time `call` once it is compiled, and compare what `read` takes from its result."""
        jax.block_until_ready(call())
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        seconds = time.perf_counter() - start
        pairs = zip(read(result), expected, strict=True)
        error = np.max([abs(self.sampled(a) - b).max() / max(abs(b).max(), 1) for a, b in pairs])
        passed = bool(error < _TOLERANCE)
        self.passed &= passed
        rate, verdict = self.datasets / seconds, "ok" if passed else "FAILED"
        print(f"{name:16}{1e3 * seconds:9.2f}{rate:15,.0f}{error:10.1e}  {verdict}", flush=True)
        return result


def main(words: Sequence[str] | None = None) -> int:
    """Errors are against float64 NumPy on a sample of datasets, relative to the largest value."""
    options = _arguments(words)
    count, rows, size = options.datasets, options.samples, options.dim
    rng, device = np.random.default_rng(options.seed), jax.devices()[0]
    correlation = 0.5 + 0.5 * np.eye(size)
    truth = jg.Gaussian.from_cov(rng.normal(0, 3, (count, size)), correlation)
    x = truth.sample(jax.random.key(options.seed), rows).swapaxes(0, 1)
    print(
        f"{count:,} datasets of {rows:,} x {size} in {x.dtype} on {device} ({device.device_kind})"
    )
    report = _Report(count)
    data = report.sampled(x)

    mean = data.mean(1)
    centred = data - mean[:, None]
    cov = centred.mT @ centred / rows
    g = report.step("fit", lambda: jg.fit(x).model, lambda g: (g.mean, g.cov), (mean, cov))
    report.step("score", lambda: g.score_samples(x), lambda s: [s], [_log_density(centred, cov)])

    half, first = size // 2, x[:, 0]
    if half:
        values = first[:, -half:]
        centre, rest, _ = _update(mean, cov, np.eye(size)[-half:], 0, report.sampled(values))
        report.step(
            "condition",
            lambda: g.condition(range(-half, 0), values),
            lambda g: (g.mean, g.cov),
            (centre[:, :-half], rest[:, :-half, :-half]),
        )

    matrix = rng.normal(0, size**-0.5, (half + 1, size))
    sensor = jg.LinearGaussian(matrix, jg.Gaussian.isotropic(np.zeros(half + 1), 0.25))
    z = sensor.predict(g).sample(jax.random.key(options.seed + 1))
    report.step(
        "posterior",
        lambda: sensor.posterior(g, z),
        lambda result: (result.gaussian.mean, result.gaussian.cov, result.log_evidence),
        _update(mean, cov, matrix, 0.25, report.sampled(z)),
    )

    # Away from the estimate, where the derivatives are not simply zero.
    column, mu, sigma = x[..., 0], g.mean[:, 0] + 0.5, jnp.full(count, 1.5, x.dtype)
    residual = data[..., 0] - report.sampled(mu)[:, None]
    by_mean, by_std = -2 * residual.sum(1), (residual**2 / 1.5**3 - 1 / 1.5).sum(1)
    expected = by_mean, by_mean, by_std, by_std
    report.step("1-7 and 1-11", lambda: jg.gradient_check(column, mu, sigma), tuple, expected)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
