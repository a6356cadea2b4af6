"""What each new number of rows costs a process, in time and in memory mappings. It needs Linux."""

import sys
import time
from pathlib import Path

import numpy as np

import jaxgauss as jg


def _mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def main(count: int = 50) -> None:
    x = np.random.default_rng(0).standard_normal((10, count + 20, 5), np.float32)
    jg.fit(x).model.score_samples(x)
    start, before = time.perf_counter(), _mappings()
    for rows in range(20, count + 20):
        jg.fit(x[:, :rows]).model.score_samples(x[:, :rows]).block_until_ready()
    seconds, mappings = (time.perf_counter() - start) / count, (_mappings() - before) / count
    print(f"fit and score_samples: {seconds:.2f} s and {mappings:.0f} mappings for each shape")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
