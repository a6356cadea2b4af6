"""Check and time one family of contenders on one row, on the default device. See `card`."""

import fcntl
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import rows
from benchmarks.formulas import DENSE
from benchmarks.session import arguments_of

_DISTINCT = 251
"""Problems, which are repeated to fill the batch. A prime leaves the last block ragged."""
Prepared = dict[str, Callable[[], Callable[[], Any]]]
"""For each contender, a function that puts the batch on the device and gives the call to time."""


def _jax(family: str, row: rows.Row, data: rows.Data, copies: int) -> tuple[Prepared, Any]:
    import jax

    import jaxgauss as jg
    from benchmarks import jax_peers, ours

    jax.config.update("jax_default_matmul_precision", "highest")
    if family == "jax":
        peers = jax_peers.Peers()
        peers.row = row
        functions = peers.contenders(row.work)
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            data = jax.tree.map(np.asarray, ours.with_models(row.work, data))
        functions = {family: jax.jit(ours.function_for(row))}

    def repeated(tree: Any) -> Any:
        return jax.tree.map(lambda a: jax.numpy.tile(a, [copies] + [1] * (a.ndim - 1)), tree)

    def prepared(function: Any) -> Any:
        few = arguments_of(function, data)
        fill = jax.jit(repeated).lower(few).compile()
        with jg.backend("auto" if family == "jax" else family):
            compiled = function.lower(*jax.eval_shape(repeated, few)).compile()
        return lambda: partial(compiled, *fill(few))

    return {name: prepared(f) for name, f in functions.items()}, jax_peers.Peers()


def _torch(platform: str, row: rows.Row, data: rows.Data, copies: int) -> tuple[Prepared, Any]:
    from benchmarks import torch_peers

    peers = torch_peers.Peers(platform)
    peers.row = row

    def prepared(function: Any) -> Any:
        many = [
            peers.put(a).tile(copies, *[1] * (a.ndim - 1)) for a in arguments_of(function, data)
        ]
        return partial(function, *many)

    functions = peers.contenders(row.work).items()
    return {name: partial(prepared, f) for name, f in functions}, peers


def _exact(row: rows.Row, data: rows.Data) -> list[np.ndarray]:
    data = {name: a.astype(float) for name, a in data.items()}
    if row.work == "gradient":
        precision = np.linalg.inv(data["cov"])
        pull = precision @ (data["x"] - data["mean"])[..., None]
        return [pull[..., 0], (pull * pull.mT - precision) / 2]
    function = next(iter(DENSE.contenders("NumPy", row.work).values()))
    found = function(*arguments_of(function, data))
    return list(found) if isinstance(found, tuple) else [found]


def _error(work: str, found: list[np.ndarray], exact: list[np.ndarray]) -> float:
    """The largest, over the largest entry of its result. NaN counts as infinity."""
    if work == "gradient":
        # A peer that reads one triangle of the covariance puts the whole gradient there.
        found = [found[0], (found[1] + found[1].mT) / 2]
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(found, exact, strict=False)]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def main(family: str, platform: str, lock: str, size: str, work: str, *sizes: str) -> None:
    """Prints a line of JSON for each contender. `size` is that of the input in bytes."""
    row = rows.Row(work, _DISTINCT, *map(int, sizes))
    data = rows.generate(row, "float32", 0)
    exact = _exact(row, data)
    formula = next(iter(DENSE.contenders("", "logpdf" if work == "gradient" else work).values()))
    read = sum(a.nbytes for a in arguments_of(formula, data))
    copies = -(-int(size) // read)
    prepare, first = (_torch, platform) if family == "torch" else (_jax, family)
    contenders, device = prepare(first, row, data, copies)
    # Trials compile side by side, but take the device in turn. Each keeps it until it has ended.
    fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    for name, start in contenders.items():
        result = device.wait((call := start())())
        result = result if isinstance(result, tuple) else (result,)
        ends = np.s_[:_DISTINCT], np.s_[-_DISTINCT:]
        error = max(_error(work, [device.fetch(a[end]) for a in result], exact) for end in ends)
        times = []
        while len(times) < 3 or (sum(times) < 0.1 and len(times) < 20):
            begun = time.perf_counter()
            device.wait([call() for _ in range(3)][-1])
            times.append((time.perf_counter() - begun) / 3)
        figures = {"seconds": statistics.median(times), "error": error}
        figures["bytes"] = copies * (read + sum(a.size * 4 for a in exact))
        label = replace(row, batch=copies * _DISTINCT).label()
        print(json.dumps({"row": label, "family": family, "name": name, **figures}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
