"""Draw the README's chart: python -m benchmarks.chart figures.json docs/images/speed.png."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

WORKS = ("logpdf", "gradient", "score_samples", "fit", "condition", "posterior", "mixture")


def main(source: str, target: str) -> None:
    rows = json.loads(Path(source).read_text(encoding="utf-8"))["rows"]
    rows = [row for row in rows if row["row"].split()[0] in WORKS and row["input_bytes"] > 10**6]
    figure = Figure(figsize=(7, 1 + 0.24 * len(rows)), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh([row["row"] for row in rows], [row["ratio"] for row in rows])
    ax.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="Times faster than the fastest peer", ylim=(len(rows) - 0.4, -0.6))
    ax.tick_params(labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
