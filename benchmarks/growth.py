"""How much longer ten times the work takes, called directly and under `jit`."""

import statistics
import timeit
from functools import partial

import jax
import numpy as np

from benchmarks import ours, rows

WORKS = (
    "logpdf",
    "gradient",
    "score_samples",
    "fit",
    "condition",
    "posterior",
    "mixture",
    "fit_groups",
)


def seconds(row: rows.Row, data: rows.Data) -> list[float]:
    session = ours.Ours()
    session.row, session.data = row, jax.device_put(data)
    calls = [session.bind(function) for function in session.contenders(row.work).values()]
    runs = (partial(lambda call: session.wait(call()), call) for call in calls)
    return [statistics.median(timeit.repeat(run, number=1, repeat=12)[1:]) for run in runs]


def main() -> None:
    print(f"{'':40}{'ms':>9}{'tenfold':>9}{'in jit':>9}")
    for row in rows.ROWS:
        if row.work not in WORKS or row.batch * max(row.count, 1) == 1:
            continue
        data = rows.generate(row, "float32", 0)
        # One dataset grows in its rows, and a batch in its datasets.
        grown, axis = (data, 0) if row.batch > 1 else (["x"], 1)
        larger = data | {name: np.concatenate([data[name]] * 10, axis) for name in grown}
        base, tenfold = seconds(row, data), seconds(row, larger)
        ratios = "".join(f"{b / a:9.1f}" for a, b in zip(base, tenfold, strict=True))
        print(f"{row.label():40}{1e3 * base[0]:9.1f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
