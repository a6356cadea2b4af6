"""Compile for NVIDIA cards that are not there, and count what each program would do on them.

This needs the `cuda` extra. Traffic is a lower bound, over that of reading the inputs and writing
the results once: each array in between is written once and read at least once.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

import jaxgauss as jg
from benchmarks import hlo, jax_peers, ours, rows, sweep
from benchmarks.session import arguments_of
from jaxgauss.engine.llvm import cuda


class Card(NamedTuple):
    major: int
    minor: int
    multiprocessors: int
    threads: int
    """That one multiprocessor holds."""
    shared_kilobytes: int
    gigabytes_per_second: int


CARDS = {"H100": Card(9, 0, 132, 2048, 227, 3352), "T4": Card(7, 5, 40, 1024, 64, 320)}
_DESCRIPTION = """
platform_name: "CUDA" runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {0.major} minor: {0.minor} }}
  core_count: {0.multiprocessors} threads_per_core_limit: {0.threads} fpus_per_core: 64
  clock_rate_ghz: 1.6 threads_per_warp: 32 threads_per_block_limit: 1024
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_core: {1} shared_memory_per_block_optin: {1}
  memory_bandwidth: {0.gigabytes_per_second}000000000 l2_cache_size: 4194304
  device_memory_size: 16000000000
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""
_NUMBERS = 2**26
"""In the largest input."""


class Census(NamedTuple):
    launches: int
    waits: int
    loops: int
    traffic: float
    seconds: float
    """To compile. For generated kernels `ptxas` stands in for the driver."""
    registers: int = 0
    spilt: int = 0
    """Bytes that did not fit in a thread's registers."""
    stack: int = 0
    """Bytes of working memory in each thread."""


@cache
def _device(name: str) -> Any:
    description = _DESCRIPTION.format(card := CARDS[name], 1024 * card.shared_kilobytes)
    found = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return found.devices[0]


def _assembled(ptx: str, card: Card) -> tuple[int, ...]:
    """The registers, spilt bytes and stack of a kernel."""
    folders = map(Path, find_spec("nvidia").submodule_search_locations)
    ptxas = next(path for folder in folders for path in folder.glob("*/bin/ptxas"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", f"-arch=sm_{card.major}{card.minor}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    names = "registers", "bytes spill stores", "bytes stack frame"
    return tuple(int(re.search(rf"(\d+) {name}", report.stderr)[1]) for name in names)


def census(function: Callable[..., Any], arguments: Any, card: str) -> Census:
    """For `arguments` that need only have shapes and types."""
    place = jax.sharding.make_single_device_sharding(_device(card))
    types = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), arguments
    )
    jax.clear_caches()
    start = time.perf_counter()
    with mock.patch.object(cuda, "ptx", wraps=cuda.ptx) as ptx:
        compiled = jax.jit(function).lower(*types).compile()
    texts = {call.args[0] for call in ptx.call_args_list}
    kernels = [_assembled(cuda.ptx(text), CARDS[card]) for text in texts]
    seconds = time.perf_counter() - start
    counts, memory = hlo.counted(compiled.as_text()), compiled.memory_analysis()
    least = memory.argument_size_in_bytes + memory.output_size_in_bytes
    traffic = 1 + 2 * max(counts.written - memory.output_size_in_bytes, 0) / least
    worst = map(max, zip(*kernels, strict=True))
    return Census(counts.launches, counts.waits, counts.loops, traffic, seconds, *worst)


def row_for(work: str, size: int) -> rows.Row:
    """A large batch of this work."""
    if work in rows.SENSING:
        return rows.Row(work, _NUMBERS // size**2, size, max(size // 2, 1))
    if work in [*sweep.PER_PROBLEM, "gradient", "from_cov_condition"]:
        return rows.Row(work, _NUMBERS // size**2, size)
    if work == "fit_groups":
        return rows.Row(work, _NUMBERS // size, size, 1000)
    batch = 1 if work == "mixture_score" else _NUMBERS // (128 * size)
    return rows.Row(work, batch, size, 128, 3)


def of_row(row: rows.Row, contender: str, card: str, dtype: str = "float32") -> Census:
    """`contender` is one of our back ends, or "stock" for the best of the peers in plain JAX."""
    small = rows.generate(replace(row, batch=1), dtype, 0)
    data = {k: jax.ShapeDtypeStruct((row.batch, *a.shape[1:]), a.dtype) for k, a in small.items()}
    if contender == "stock":
        peers = jax_peers.Peers()
        peers.row = row
        functions = peers.contenders(row.work).values()
        found = [census(f, arguments_of(f, data), card) for f in functions]
        return min(found, key=lambda own: own.traffic)
    function = ours.function_for(row)
    function = jax_peers.with_gradient(function) if row.mode == "grad" else function
    data = jax.eval_shape(partial(ours.with_models, row.work), data)
    with jg.backend(contender):
        return census(function, arguments_of(function, data), card)


def main() -> None:
    works = ["gradient", *sweep.PER_PROBLEM, *sweep.ON_ROWS, *sweep.ON_TABLES]
    works = [work for work in works if work != "fit_stream" and not work.endswith("hard")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    add = parser.add_argument
    add("--works", nargs="+", default=works, choices=works, metavar="WORK")
    add("--sizes", nargs="+", default=[3, 8, 16], type=int)
    add("--cards", nargs="+", default=list(CARDS), choices=CARDS)
    add("--contenders", nargs="+", default=["llvm", "xla", "stock"])
    add("--mode", choices=["direct", "grad"], default="direct")
    add("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")
    print(f"{'':56}", *(f"{name:>9}" for name in Census._fields))
    for card in options.cards:
        for row in (row_for(work, size) for work in options.works for size in options.sizes):
            for contender in options.contenders:
                found = of_row(replace(row, mode=options.mode), contender, card, options.dtype)
                figures = (f"{round(figure, 1):>9}" for figure in found)
                print(f"{card:5}{row.label():45}{contender:6}", *figures, flush=True)


if __name__ == "__main__":
    main()
