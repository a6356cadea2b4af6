"""Running one family of contenders, in this process or in another Python."""

import importlib
import inspect
import json
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.formulas import Formulas

_COMPARED = 8
_SETTLE = 0.1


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
        arguments = [self.data[name] for name in inspect.signature(function).parameters]
        return lambda: function(*arguments)

    def load(self, work: str, path: str, scale: int) -> dict[str, Any]:
        """Warm up each contender, and give the two ends of its answers."""
        self.data, self.ready = {}, {}
        with np.load(path) as arrays:
            self.data = {name: self.put(np.concatenate([a] * scale)) for name, a in arrays.items()}
        self.ready = {name: self.bind(f) for name, f in self.contenders(work).items()}
        return {name: self._ends(self.wait(call())) for name, call in self.ready.items()}

    def _ends(self, result: Any) -> list[Any]:
        arrays = result if isinstance(result, tuple) else (result,)
        return [
            [self.fetch(a[:_COMPARED]).tolist(), self.fetch(a[-_COMPARED:]).tolist()]
            for a in arrays
        ]

    def seconds(self, name: str, calls: int) -> float:
        # The thread pools of the contender before spin for a while, and would take a core.
        time.sleep(_SETTLE)
        self.wait(self.ready[name]())
        start = time.perf_counter()
        for _ in range(calls):
            self.wait(self.ready[name]())
        return (time.perf_counter() - start) / calls


class NumPy(Session):
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        # NumPy has no triangular solve.
        return Formulas(np, np.linalg.cholesky, np.linalg.solve).table("NumPy").get(work, {})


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
