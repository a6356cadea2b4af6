"""What the second core gives, under `jit`, `vmap` and `grad`. It needs Linux."""

import os
import subprocess
import sys

from benchmarks.rows import Row, generate

ROWS = [
    Row("logpdf", 2**17, 8),
    Row("logpdf", 2**13, 32, mode="vmap"),
    Row("gradient", 2**13, 32),
    Row("fit", 2**15, 8, 128),
    Row("fit", 256, 64, 2048, mode="vmap"),
    Row("condition", 2**17, 8),
    Row("posterior", 2**17, 6, 3, mode="grad"),
    Row("mixture", 2**11, 4, 256, 3),
]


def _measure(cores: int) -> None:
    # XLA counts its cores when it starts.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from benchmarks.growth import seconds

    for row in ROWS:
        print(seconds(row, generate(row, "float32", 0))[1])


def main() -> None:
    command = [sys.executable, "-m", "benchmarks.scaling"]
    one, two = (map(float, subprocess.check_output([*command, n]).split()) for n in "12")
    print(f"{'':44}{'one core, ms':>14}{'two':>8}")
    for row, alone, together in zip(ROWS, one, two, strict=True):
        print(f"{row.label():44}{1e3 * alone:14.1f}{alone / together:7.2f}x")


if __name__ == "__main__":
    _measure(int(sys.argv[1])) if sys.argv[1:] else main()
