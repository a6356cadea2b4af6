"""Fit a file-backed array with `fit_stream`, and report the working memory. Needs Linux."""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxgauss as jg

_ROWS, _COLUMNS = 2**18, 16


def _private_bytes() -> int:
    """Resident memory, less the file's pages, which the system may drop at any time."""
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_file", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    block = np.random.default_rng(0).standard_normal((_ROWS, _COLUMNS), np.float32) + 100
    blocks, sizes = int(np.ceil(parser.parse_args().gigabytes * 1e9 / block.nbytes)), []

    with tempfile.TemporaryFile() as file:
        x = np.memmap(file, np.float32, "w+", shape=(blocks, _ROWS, _COLUMNS))
        x[:] = block

        def chunks() -> Iterator[np.ndarray]:
            for chunk in x:
                sizes.append(_private_bytes())
                yield chunk

        start = time.perf_counter()
        cov = np.asarray(jg.fit_stream(chunks()).model.cov)
    error = abs(cov - np.cov(block.T, ddof=0, dtype=float)).max()
    seconds = time.perf_counter() - start
    print(f"{x.nbytes / 1e9:.1f} GB in {seconds:.1f} s; covariance error {error:.1e}")
    print(f"the whole process peaked at {max(sizes) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
