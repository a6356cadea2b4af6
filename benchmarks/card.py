"""Check both back ends on the default device, and time them beside the peers, in nine minutes.

The most valuable rows come first, and figures.md is rewritten after each trial. Every trial has a
process of its own, so a crash costs no other. The tests run last, for the time that is left.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

_BACKENDS = "llvm", "xla"
_ROWS = [
    *("logpdf 8", "fit 8 128", "condition 8", "posterior 6 3", "score_samples 8 512"),
    *("gradient 8", "logpdf 3", "fit 3 32", "logpdf 16", "fit 16 512", "condition 16"),
    *("posterior 16 8", "gradient 16", "logpdf 7", "fit 7 101", "kl_divergence 8"),
    *("logpdf 24", "logpdf 32", "logpdf 44", "condition 32", "score_samples 32 512", "fit 21 256"),
]
"""WORK p [n]. The largest orders are about the last that generated code takes."""
_TOLERANCE = 1e-4
_DEVICE = """
import jax, json, timeit
a = jax.numpy.ones({size} // 4)
copy = jax.jit(lambda a: a + 1)
best = min(timeit.repeat(lambda: [copy(a) for _ in range(5)][-1].block_until_ready(), number=1))
names = jax.default_backend(), a.device.device_kind, jax.__version__
print(json.dumps([*names, 10 * a.nbytes / best]))
"""
Trial = dict[str, Any]


def _run(python: str, arguments: list[str], deadline: float, log: Path) -> str:
    """What the command printed by the `deadline`. Its errors go to `log`."""
    if (left := deadline - time.monotonic()) < 5:
        return ""
    # An interrupt, unlike a kill, lets pytest print its failures.
    command = ["timeout", "-k", "10", "-s", "INT", f"{left:.0f}", python, *arguments]
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=settings, capture_output=True, text=True
    )
    if done.returncode:
        with log.open("a") as errors:
            print(f"== {' '.join(arguments)}: {done.returncode}", done.stderr[-3000:], file=errors)
    return done.stdout


def report(trials: list[Trial], bandwidth: float) -> str:
    """A table for the docs, and the orders at which each back end was the faster."""
    by_row, wins = defaultdict(dict), defaultdict(lambda: defaultdict(list))
    for trial in trials:
        by_row[trial["row"]][trial["name"]] = trial
    lines = [
        "| Work | Fastest peer | Its ms | llvm, ms | Ratio | Of copy | Error "
        "| xla, ms | Ratio | Of copy | Error |",
        "| --- | --- |" + " --: |" * 9,
    ]
    for label, found in sorted(by_row.items(), key=lambda pair: pair[0].split()[::-1]):
        right = {name: own["seconds"] for name, own in found.items() if own["error"] < _TOLERANCE}
        peer = min(right.keys() - _BACKENDS, key=right.get, default="")
        seconds = right.get(peer, float("nan"))
        cells = [label, peer, f"{1e3 * seconds:.3g}"]
        for own in map(found.get, _BACKENDS):
            cells += _cells(own, seconds, bandwidth) if own else ["–"] * 4
        lines.append(f"| {' | '.join(cells)} |")
        if right.keys() >= set(_BACKENDS):
            work, *_, order = label.split()
            wins[work][min(_BACKENDS, key=right.get)].append(int(order.removeprefix("p=")))
    lines.append("")
    for work, own in wins.items():
        orders = (f"{name} at p = {sorted(own[name])}" for name in _BACKENDS if own[name])
        lines.append(f"- The faster for `{work}` is {', and '.join(orders)}.")
    return "\n".join(lines) + "\n"


def _cells(own: Trial, peer_seconds: float, bandwidth: float) -> list[str]:
    seconds, error = own["seconds"], f"{own['error']:.0e}" + " WRONG" * (own["error"] >= _TOLERANCE)
    share = own["bytes"] / seconds / bandwidth
    return [f"{1e3 * seconds:.3g}", f"{peer_seconds / seconds:.1f}", f"{share:.0%}", error]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where the figures and logs go")
    add("--seconds", type=int, default=510, help="for everything")
    add("--bytes", type=int, default=2**30, help="in the input of each row")
    add("--rows", nargs="+", default=_ROWS, metavar="'WORK p [n]'")
    add("--torch", default=sys.executable, help="a Python that has PyTorch")
    add("--no-tests", action="store_true")
    options = parser.parse_args()
    folder, deadline = options.folder.resolve(), time.monotonic() + options.seconds
    folder.mkdir(parents=True, exist_ok=True)
    log, workers = folder / "errors.log", max(min((os.cpu_count() or 1) - 2, 14), 1)
    printed = _run(sys.executable, ["-c", _DEVICE.format(size=options.bytes)], deadline, log)
    platform, device, version, bandwidth = json.loads(printed)
    heading = (
        f"{device}, JAX {version}, float32, under `jit`. It copies {bandwidth / 1e9:,.0f} GB/s."
    )

    def trial(row: str, family: str) -> list[Trial]:
        python = options.torch if family == "torch" else sys.executable
        setting = [family, platform, str(folder / "lock"), str(options.bytes)]
        lines = _run(python, ["-m", "benchmarks.trial", *setting, *row.split()], deadline, log)
        return [json.loads(line) for line in lines.splitlines() if line.startswith("{")]

    trials, families = [], [*_BACKENDS, "jax", "torch"]
    with ThreadPoolExecutor(workers) as pool:
        started = [pool.submit(trial, row, own) for row in options.rows for own in families]
        for done in as_completed(started):
            trials += done.result()
            (folder / "figures.json").write_text(json.dumps(trials, indent=1))
            (folder / "figures.md").write_text(f"{heading}\n\n{report(trials, bandwidth)}", "utf-8")
    print((folder / "figures.md").read_text("utf-8"), flush=True)
    right = [own for own in trials if own["family"] in _BACKENDS and own["error"] < _TOLERANCE]
    passed = len(right) == len(_BACKENDS) * len(options.rows)

    def tested(backend: str) -> bool:
        pytest = ["-m", "pytest", "-p", "no:benchmark", "-q", "--tb=short", "-rf"]
        pytest += ["-n", str(-(-workers // 2)), "--continue-on-collection-errors"]
        text = _run(sys.executable, [*pytest, "--backend", backend], deadline, log)
        (folder / f"tests-{backend}.log").write_text(text, "utf-8")
        print(f"Tests on {backend}:", *text.splitlines()[-1:], flush=True)
        return "FAILED" not in text

    with ThreadPoolExecutor() as pool:
        passed &= all(list(pool.map(tested, () if options.no_tests else _BACKENDS)))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
