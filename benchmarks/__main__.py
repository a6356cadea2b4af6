"""Time jaxgauss beside every installed peer, on the default device, once the answers agree."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgauss as jg
from benchmarks import jax_peers, ours, rows, session, sweep

_SHORTEST_TIMING = 0.005


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        default="",
        help="a regular expression that picks rows of the table by their labels",
    )
    add("--row", nargs="+", action="append", help="a row of your own: WORK B p [n [k]]; repeatable")
    add("--mode", choices=rows.MODES, default="direct", help="how your own rows are called")
    add("--random", type=int, metavar="ROWS", help="draw rows from --seed, and list the worst")
    add(
        "--exact",
        action="store_true",
        help="take the sizes of the table, not random ones near them",
    )
    add("--scale", type=int, default=1, help="repeat each batch of more than one this many times")
    add("--dtype", choices=["float32", "float64"], default="float32")
    add("--repeats", type=int, default=7)
    add("--settle", type=float, default=0.1, help="seconds for other threads to stop spinning")
    add("--seed", type=int, default=0)
    add("--torch", default=sys.executable, help="a Python that has PyTorch")
    add("--backend", choices=["auto", "llvm", "xla"], default="auto")
    add("--json", type=Path, help="also write every figure to this file")
    return parser.parse_args()


def _bytes_per_second() -> float:
    """How fast the device reads an array that is too large for its caches."""
    numbers = 2**25 if jax.default_backend() == "cpu" else 2**29
    array, total = (
        jax.random.uniform(jax.random.key(0), (numbers,), "float32"),
        jax.jit(jax.numpy.sum),
    )
    return array.nbytes / min(
        timeit.repeat(lambda: total(array).block_until_ready(), number=1, repeat=9)
    )


def _check(work: str, answers: dict[str, Any]) -> None:
    for name, answer in answers.items():
        theirs = [np.array(part) for part in answer]
        if work == "gradient":
            # A peer that reads one triangle of the covariance puts the whole gradient there.
            theirs[1] = (theirs[1] + theirs[1].mT) / 2
        # Axes have no fixed sign, and an imputed covariance comes as a factor.
        theirs = theirs[:1] if work in ("principal_axes", "impute") else theirs
        if work in ("filter", "smooth", "filter_shared") and not name.startswith(ours.NAME):
            theirs[1] = np.linalg.cholesky(theirs[1])
        theirs = theirs[:1] if name == "pandas" else theirs
        for pair in zip(theirs, answers[ours.NAME], strict=False):
            np.testing.assert_allclose(
                *np.broadcast_arrays(*pair), rtol=2e-3, atol=2e-3, equal_nan=False, err_msg=name
            )


def _measure(row: rows.Row, sessions: list[Any], options: argparse.Namespace) -> dict[str, Any]:
    data = rows.generate(row, options.dtype, options.seed)
    scale = options.scale if row.batch > 1 else 1
    owners, answers = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "data.npz"))
        np.savez(path, **data)
        for owner in sessions:
            loaded = owner.load(vars(row), path, scale)
            owners |= dict.fromkeys(loaded, owner)
            answers |= loaded
    _check(row.work, answers)
    calls = {
        name: 1 + int(_SHORTEST_TIMING / own.seconds(name, 1, 0)) for name, own in owners.items()
    }
    rounds = [
        {name: owner.seconds(name, calls[name], options.settle) for name, owner in owners.items()}
        for _ in range(options.repeats)
    ]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in owners}
    own, jitted = seconds.pop(ours.NAME), seconds.pop(ours.JITTED)
    peer = min(seconds, key=seconds.__getitem__)
    compile_seconds, working_bytes = sessions[0].cost()
    return {
        "row": row.label(scale),
        "seconds": own,
        "fastest_peer": peer,
        "ratio": seconds[peer] / own,
        "jit_ratio": seconds[peer] / jitted,
        "peer_seconds": seconds,
        "input_bytes": min(s.input_bytes() for s in sessions[1:3] if s.ready),
        "compile_seconds": compile_seconds,
        "working_bytes": working_bytes,
    }


def main() -> None:
    options = _arguments()
    # PyTorch needs its share of a GPU, and the peers' products must be real float32 too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    backend = jax.default_backend()
    sessions: list[Any] = [ours.Ours(), jax_peers.Peers()]
    setting = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "dtype": options.dtype,
    }
    setting |= {"python": platform.python_version(), "jax": jax.__version__}
    sessions.append(session.NumPy(backend))
    if not subprocess.run([options.torch, "-c", "import torch"], capture_output=True).returncode:
        sessions.append(session.Remote(options.torch, "benchmarks.torch_peers", backend))
        setting["torch"] = sessions[-1].version()
    setting["read_bytes_per_second"] = bandwidth = round(_bytes_per_second())
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    print(
        f"{'':46}{'ms':>9}  {'fastest peer':20}{'ms':>9}{'ratio':>8}{'in jit':>8}"
        f"{'x floor':>9}{'compile s':>11}{'work MB':>9}"
    )

    chosen = [rows.Row(w, *map(int, sizes), mode=options.mode) for w, *sizes in options.row or []]
    table = [row for row in rows.ROWS if re.search(options.only, row.label())]
    table = table if options.exact else rows.nearby(table, options.seed)
    chosen = chosen or (sweep.drawn(options.random, options.seed) if options.random else table)
    results = []
    for row in chosen:
        with jg.backend(options.backend):
            r = _measure(row, sessions, options)
        r["floor_ratio"] = r["seconds"] * bandwidth / r["input_bytes"]
        results.append(r)
        print(
            f"{r['row']:46}{1e3 * r['seconds']:9.3f}  {r['fastest_peer']:20}"
            f"{1e3 * r['seconds'] * r['ratio']:9.3f}{r['ratio']:8.2f}{r['jit_ratio']:8.2f}"
            f"{r['floor_ratio']:9.1f}"
            f"{r['compile_seconds']:11.1f}{r['working_bytes'] / 1e6:9.1f}",
            flush=True,
        )
        if options.json:
            options.json.write_text(json.dumps({"setting": setting, "rows": results}, indent=1))
    if options.random:
        sweep.summarise(results)


if __name__ == "__main__":
    main()
