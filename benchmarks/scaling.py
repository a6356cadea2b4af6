"""What a second core gives: one program on one device, a direct call, and two CPU devices."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import ours, rows
from benchmarks.rows import Row
from benchmarks.session import arguments_of

ROWS = [
    Row("logpdf", 2**17, 16),
    Row("logpdf", 2**15, 32),
    Row("fit", 2**20, 3, 32),
    Row("condition", 2**19, 8),
    Row("posterior", 2**19, 6, 3),
    Row("mixture", 2**13, 4, 256, 3),
]


def _seconds(call: Callable[[], Any]) -> float:
    return timeit.timeit(lambda: jax.block_until_ready(call()), number=1)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_platforms", "cpu")
    kinds = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}
    print(f"{'':36}{'jit, ms':>10}" + "".join(f"{name:>12}" for name in ["direct", *kinds]))
    for row in ROWS:
        function, data = ours.WORKS[row.work], jax.device_put(rows.generate(row, "float32", 0))
        arguments = arguments_of(function, ours.with_models(row.work, data))
        calls = [partial(jax.jit(function), *arguments), partial(function, *arguments)]
        for kind in kinds.values():
            split = NamedSharding(jax.make_mesh((2,), ("batch",), (kind,)), PartitionSpec("batch"))
            calls.append(partial(jax.jit(function), *jax.device_put(arguments, split)))
        rounds = [[_seconds(call) for call in calls] for _ in range(10)][1:]
        base, *others = map(statistics.median, zip(*rounds, strict=True))
        print(f"{row.label():36}{1e3 * base:10.1f}" + "".join(f"{base / t:11.2f}x" for t in others))


if __name__ == "__main__":
    main()
