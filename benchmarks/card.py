"""Test both back ends on the default device, and time them beside the peers, in under ten minutes.

The most valuable steps come first, and each saves its output as it goes.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

_ROWS = [
    "logpdf 131072 8",
    "fit 32768 8 128",
    "condition 131072 8",
    "posterior 131072 6 3",
    "score_samples 4096 8 512",
    "gradient 131072 8",
    "logpdf 1048576 3",
    "logpdf 32768 16",
]


def _start(folder: Path, name: str, seconds: int, arguments: list[str]) -> subprocess.Popen:
    # An interrupt, unlike a kill, lets pytest print its failures.
    command = ["timeout", "-k", "15", "-s", "INT", str(seconds), sys.executable, "-m", *arguments]
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    with (folder / f"{name}.log").open("w") as log:
        root = Path(__file__).parents[1]
        return subprocess.Popen(command, cwd=root, env=settings, stdout=log, stderr=log)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the logs and figures go")
    parser.add_argument("--seconds", type=int, default=150, help="for each of the three steps")
    parser.add_argument("--scale", default="16", help="how many times to repeat each batch")
    options = parser.parse_args()
    folder, backends = options.folder.resolve(), ("llvm", "xla")
    folder.mkdir(parents=True, exist_ok=True)

    workers = str(max((os.cpu_count() or 1) // 2 - 1, 1))
    pytest = ["pytest", "-p", "no:benchmark", "-q", "--tb=short", "-rf", "-n", workers]
    pytest += ["--dist", "load", "--continue-on-collection-errors", "--backend"]
    tests = [_start(folder, f"tests-{own}", options.seconds, [*pytest, own]) for own in backends]
    codes = [process.wait() for process in tests]
    timing = ["benchmarks", "--scale", options.scale, "--repeats", "3", "--settle", "0"]
    timing += [word for row in _ROWS for word in ["--row", *row.split()]]
    for own in backends:
        arguments = [*timing, "--backend", own, "--json", str(folder / f"{own}.json")]
        codes.append(_start(folder, f"speed-{own}", options.seconds, arguments).wait())
    for log in sorted(folder.glob("*.log")):
        print(f"== {log.name}", *log.read_text().splitlines()[-20:], sep="\n")
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
