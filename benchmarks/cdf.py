"""Time `Gaussian.cdf` against `scipy.stats.multivariate_normal.cdf`, at equal error.

SciPy's tolerance starts loose and is tightened until its root-mean-square error on the first
problems is no more than ours. It is timed at the last setting at which it was still less accurate.
The reference is our float64 estimate at a far smaller tolerance, so a bias of ours would show as an
error that SciPy cannot get below. The last column gives SciPy our tolerance instead. For p = 2 both
are right to the rounding of their types, ours float32. The default run takes about ten minutes.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.stats import multivariate_normal

import jaxgauss as jg

_TOLERANCES = 1e-3 / 2 ** np.arange(0, 9, 0.5)


def _problems(kind: str, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlation matrices, and upper limits that give probabilities of every size."""
    rng = np.random.default_rng(size)
    if kind == "random":
        root = rng.standard_normal((count, size, 2 * size))
    else:
        noise = np.broadcast_to(0.2 * np.eye(size), (count, size, size))
        root = np.concatenate([rng.standard_normal((count, size, 2)), noise], -1)
    root /= np.linalg.norm(root, axis=-1, keepdims=True)
    x = 0.7 * rng.standard_normal((count, size)) + rng.uniform(0, 2.5, (count, 1))
    return (root @ root.mT).astype(np.float32), x.astype(np.float32)


def _ours(cov: np.ndarray, x: np.ndarray, **accuracy: Any) -> np.ndarray:
    return np.asarray(jg.Gaussian.from_cov(np.zeros_like(x), cov).cdf(x, **accuracy))


def _scipy(cov: np.ndarray, x: np.ndarray, tolerance: float) -> np.ndarray:
    cdf = partial(multivariate_normal.cdf, abseps=tolerance, rng=np.random.default_rng(0))
    return np.array([cdf(point, cov=c) for point, c in zip(x, cov.astype(float), strict=True)])


def _seconds(clock: Callable[[], float], work: Callable[[], Any], repeats: int) -> float:
    def once() -> float:
        start = clock()
        work()
        return clock() - start

    return float(np.median([once() for _ in range(repeats)]))


def _row(kind: str, size: int, count: int, checked: int, clock: Callable[[], float]) -> str:
    cov, x = _problems(kind, count, size)
    few = cov[:checked], x[:checked]
    with jax.enable_x64():
        reference = _ours(*(a.astype(float) for a in few), tolerance=5e-6, max_points=2**23)

    def error(values: np.ndarray) -> float:
        return float(np.sqrt(np.mean((values[:checked] - reference) ** 2)))

    values = _ours(cov, x)
    tolerance = _TOLERANCES[0]
    reached = error(_scipy(*few, tolerance))
    for tighter in _TOLERANCES[1:]:
        if (closer := error(_scipy(*few, tighter))) <= error(values):
            break
        tolerance, reached = tighter, closer
    ours = _seconds(clock, partial(_ours, cov, x), 3)
    theirs = _seconds(clock, partial(_scipy, cov, x, tolerance), 1)
    nominal = _seconds(clock, partial(_scipy, cov, x, 1e-4), 1)
    return (
        f"| {kind} | {size} | {1e3 * ours:.1f} | {error(values):.1e}"
        f" | {abs(values[:checked] - reference).max():.1e}"
        f" | {1e3 * theirs:.0f} | {reached:.1e} | {theirs / ours:.1f}x | {nominal / ours:.1f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cdf", description=__doc__)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--checked", type=int, default=32, help="problems that measure the error")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 3, 5, 10])
    kinds = ["random", "correlated"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(
        "| Covariances | p | Ours, ms | RMS error | Largest | SciPy, ms | RMS error | Ratio"
        " | Ratio at abseps=1e-4 |"
    )
    print("| --- " * 9 + "|")
    for kind in options.kinds:
        for size in options.sizes:
            print(_row(kind, size, options.problems, options.checked, clock), flush=True)


if __name__ == "__main__":
    main()
