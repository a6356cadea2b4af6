"""Check and time every route over a sweep of p on the default device, and print the crossovers."""

import argparse
import json
import os
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import ours, rows
from benchmarks.formulas import DENSE
from benchmarks.session import arguments_of
from jaxgauss.kernels import routes

SIZES = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128]
WORKS = ["logpdf", "fit", "score_samples", "gradient", "condition", "posterior"]
_WRITTEN_OUT = 16
"""Above this order, entry-by-entry code takes too long to compile."""
_PERIOD = 61
"""Distinct problems, repeated to fill the batch. A prime, so that a wrapped index shows."""
_HOPELESS = 3


def _dense_gradient(x: Any, mean: Any, cov: Any) -> Any:
    precision = np.linalg.inv(cov)
    pull = precision @ (x - mean)[..., None]
    return pull[..., 0], 0.5 * (pull * pull.mT - precision)


class _Case:
    """One work at one order, on about `size_bytes` of input."""

    def __init__(self, work: str, size: int, size_bytes: float, dtype: str) -> None:
        count = {"fit": 16 * size, "score_samples": 512, "posterior": max(size // 2, 1)}
        base = rows.generate(rows.Row(work, _PERIOD, size, count.get(work, 0)), dtype, 0)
        dense = {"gradient": _dense_gradient, "score_samples": DENSE.score_by_solving}
        formula = dense.get(work) or getattr(DENSE, work)
        each = sum(a.nbytes for a in arguments_of(formula, base)) / _PERIOD
        self.batch = max(int(size_bytes / each), _PERIOD) | 1
        self.bytes, self.function = self.batch * each, ours.WORKS[work]
        wide = {name: a.astype(float) for name, a in base.items()}
        self.expected = formula(*arguments_of(formula, wide))
        data = ours.with_models(work, jax.device_put(base))
        repeat = jax.jit(partial(jax.tree.map, lambda a: a[jnp.arange(self.batch) % _PERIOD]))
        self.arguments = repeat(arguments_of(self.function, data))

    def compiled(self, route: routes.Route | None) -> Any:
        with routes.forced(route):
            return jax.jit(self.function).lower(*self.arguments).compile()

    def seconds(self, program: Any) -> float:
        """Raises unless the first and the last problems are right."""
        result, last = program(*self.arguments), np.arange(self.batch - _PERIOD, self.batch)
        for actual, expected in zip(*map(jax.tree.leaves, (result, self.expected)), strict=True):
            limit = 2000 * np.finfo(actual.dtype).eps * abs(expected).max()
            np.testing.assert_allclose(actual[:_PERIOD], expected, 0, limit)
            np.testing.assert_allclose(actual[-_PERIOD:], expected[last % _PERIOD], 0, limit)
        call = partial(program, *self.arguments)
        return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=3))


def _eligible(name: str, work: str, size: int) -> bool:
    if name == "pallas" and (jax.default_backend() != "gpu" or work not in ("logpdf", "fit")):
        return False
    return size <= _WRITTEN_OUT or name not in ("pallas", "scalar")


def _timed(case: _Case, names: list[str], failures: list[str], label: str) -> dict[str, float]:
    chosen = [None if n == "default" else routes.named(n, jax.default_backend()) for n in names]
    with ThreadPoolExecutor() as pool:
        programs = [pool.submit(case.compiled, route) for route in chosen]
    seconds = {}
    for name, program in zip(names, programs, strict=True):
        try:
            seconds[name] = case.seconds(program.result())
        except Exception as error:  # One route that fails must not cost the figures of the rest.
            failures.append(f"{label} {name}: {type(error).__name__}: {str(error)[:400]}")
    return seconds


def _copy_rate(size_bytes: float) -> float:
    """Bytes read and written in a second."""
    array, copy = (
        jax.random.uniform(jax.random.key(0), (int(size_bytes) // 4,), "float32"),
        jax.jit(jnp.negative, donate_argnums=0),
    )
    best = np.inf
    for _ in range(6):
        start = time.perf_counter()
        array = copy(array).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * array.nbytes / best


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routes", description=__doc__)
    add, small = parser.add_argument, jax.default_backend() == "cpu"
    add("--works", nargs="+", choices=WORKS, default=WORKS)
    add("--sizes", nargs="+", type=int, default=SIZES)
    add("--megabytes", type=float, default=16 if small else 1024, help="of input in each case")
    add("--large", type=float, default=2400, help="megabytes in the last cases; 0 leaves them out")
    add("--dtype", choices=["float32", "float64"], default="float32")
    add("--minutes", type=float, default=6, help="start no case of the sweep after this time")
    add("--json", type=Path, help="also write every figure to this file")
    return parser.parse_args()


def main() -> int:
    start, options = time.perf_counter(), _arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    rate, device = _copy_rate(max(options.megabytes, 256) * 1e6), jax.devices()[0].device_kind
    print(f"{device}, JAX {jax.__version__}, {options.dtype}, copies at {rate / 1e9:.0f} GB/s")
    failures: list[str] = []
    results: list[dict[str, Any]] = []

    def measure(work: str, size: int, megabytes: float, names: list[str]) -> dict[str, float]:
        case = _Case(work, size, megabytes * 1e6, options.dtype)
        label = f"{work} B={case.batch} p={size}"
        seconds = _timed(case, [n for n in names if _eligible(n, work, size)], failures, label)
        share = case.bytes / rate / min(seconds.values(), default=np.inf)
        figures = "  ".join(f"{name} {1e3 * value:.2f}" for name, value in seconds.items())
        print(f"{label:32} ms: {figures:64} best reads at {share:.0%} of the copy rate", flush=True)
        results.append({"work": work, "p": size, "bytes": case.bytes, "seconds": seconds})
        return seconds

    for work in options.works if options.large else []:
        measure(work, 8, options.large, ["default", "pallas"])
    alive = {work: list(routes.NAMES) for work in options.works}
    winners: dict[str, dict[int, str]] = {work: {} for work in options.works}
    for size, work in ((size, work) for size in options.sizes for work in options.works):
        if time.perf_counter() - start > 60 * options.minutes:
            print(f"Out of time before {work} p={size}; go on with --sizes.")
            break
        if seconds := measure(work, size, options.megabytes, alive[work]):
            best = winners[work][size] = min(seconds, key=seconds.__getitem__)
            # A route that is far behind one meant for larger orders will not catch up.
            earlier = routes.NAMES[: routes.NAMES.index(best)]
            lost = [name for name in earlier if seconds.get(name, 0) > _HOPELESS * seconds[best]]
            alive[work] = [name for name in alive[work] if name not in lost]

    print("\nThe fastest route from each p on, for the table in jaxgauss/kernels/routes.py:")
    for work, found in winners.items():
        before = [None, *found.values()]
        changes = (
            f"{new} from {p}"
            for (p, new), old in zip(found.items(), before, strict=False)
            if new != old
        )
        print(f"{work:16}" + ", ".join(changes))
    print(*(f"FAILED {failure}" for failure in failures), sep="\n")
    if options.json:
        report = {"device": device, "copy_rate": rate, "rows": results, "failures": failures}
        options.json.write_text(json.dumps(report, indent=1))
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
