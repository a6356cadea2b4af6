"""Running one family of contenders, in this process or in another Python."""

import importlib
import inspect
import json
import subprocess
import sys
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.formulas import DENSE
from benchmarks.rows import CHUNKS, SERIES, STEPS, Row

_COMPARED = 8


def arguments_of(function: Callable[..., Any], data: dict[str, Any]) -> list[Any]:
    """Each contender names its parameters after the data that it needs."""
    return [data[name] for name in inspect.signature(function).parameters]


class Session(ABC):
    """Holds one row's data on the device, and the contenders that are ready to run on it."""

    @abstractmethod
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]: ...

    def put(self, array: np.ndarray) -> Any:
        return array

    def fetch(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def wait(self, result: Any) -> Any:
        return result

    def bind(self, function: Callable[..., Any]) -> Callable[[], Any]:
        arguments = arguments_of(function, self.data)
        return lambda: function(*arguments)

    def input_bytes(self) -> int:
        """The least that a contender reads."""
        functions = self.contenders(self.row.work).values()
        return min(sum(a.nbytes for a in arguments_of(f, self.data)) for f in functions)

    def load(self, sizes: dict[str, Any], path: str, scale: int) -> dict[str, Any]:
        """Warm up each contender, and give the two ends of its answers."""
        self.row, self.data, self.ready = Row(**sizes), {}, {}
        with np.load(path) as arrays:
            for name, array in arrays.items():
                array = np.concatenate([array] * scale)
                self.data[name] = array if name == "host" else self.put(array)
        self.ready = {name: self.bind(f) for name, f in self.contenders(self.row.work).items()}
        return {name: self._ends(self.wait(call())) for name, call in self.ready.items()}

    def _ends(self, result: Any) -> list[Any]:
        arrays = result if isinstance(result, tuple) else (result,)
        if self.row.work in SERIES and self.row.work != "series_gradient":
            arrays = [a[:, -_COMPARED:] for a in arrays]
        return [
            [self.fetch(a[:_COMPARED]).tolist(), self.fetch(a[-_COMPARED:]).tolist()]
            for a in arrays
            if not isinstance(
                a, list
            )  # Gradients come as a list. Contenders differ in their inputs.
        ]

    def seconds(self, name: str, calls: int, settle: float) -> float:
        # The thread pools of the contender before spin for a while, and would take a core.
        time.sleep(settle)
        self.wait(self.ready[name]())
        start = time.perf_counter()
        for _ in range(calls):
            self.wait(self.ready[name]())
        return (time.perf_counter() - start) / calls


def _fit_stream(host: np.ndarray) -> Any:
    """Shifted sums over chunks, added up in float64."""
    shift, total, gram = host[0], 0.0, 0.0
    for chunk in np.array_split(host, CHUNKS):
        centred = chunk - shift
        total = total + (np.ones(len(chunk), chunk.dtype) @ centred).astype(float)
        gram = gram + (centred.T @ centred).astype(float)
    offset = total / len(host)
    return shift + offset, np.linalg.cholesky(gram / len(host) - np.outer(offset, offset))


@cache
def _scipy() -> Any:
    return importlib.import_module("scipy.stats").multivariate_normal


def _scipy_logpdf(x: np.ndarray, mean: np.ndarray, cov: np.ndarray) -> Any:
    return _scipy().logpdf(x[0], mean[0], cov[0])[None]


def _scikit_learn(kind: str, x: np.ndarray, start: np.ndarray) -> Any:
    from sklearn.mixture import GaussianMixture

    count, size = start.shape[1:]
    precisions = np.tile(np.eye(size), (count, 1, 1)) if kind == "full" else np.ones((count, size))
    model = GaussianMixture(count, covariance_type=kind, max_iter=STEPS, tol=0, reg_covar=0)
    model.set_params(
        weights_init=np.ones(count) / count, means_init=start[0], precisions_init=precisions
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(x[0])
    return model.weights_[None], model.means_[None]


class NumPy(Session):
    def __init__(self, platform: str) -> None:
        self.platform = platform

    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        if work == "fit_stream":
            return {"NumPy": _fit_stream}
        # NumPy's Cholesky raises for the whole batch if it fails on one hard dataset.
        if self.platform != "cpu" or self.row.mode == "grad" or work == "fit_few_hard":
            return {}
        if work in SERIES:
            return importlib.import_module("benchmarks.series_peers").on_host(self.row)
        if work in ("mixture", "mixture_diagonal") and self.row.batch == 1 and find_spec("sklearn"):
            return {"scikit-learn": partial(_scikit_learn, "full" if work == "mixture" else "diag")}
        if work == "logpdf" and self.row.batch == 1:
            return {"NumPy": DENSE.logpdf, "SciPy": _scipy_logpdf}
        return DENSE.contenders("NumPy", work)


class Remote:
    """The `Peers` session of `module`, served by another interpreter over pipes."""

    def __init__(self, python: str, module: str, platform: str) -> None:
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.session", module, platform],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return call


if __name__ == "__main__":
    served = importlib.import_module(sys.argv[1]).Peers(sys.argv[2])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(served, name)(*arguments)), flush=True)
