"""Rows drawn at random, to find the slow corners that a fixed table hides."""

import math
from typing import Any

import numpy as np

from benchmarks.rows import MODES, SENSING, Row

PER_PROBLEM = [
    *("logpdf", "log_prob", "whiten", "observed", "diagonal", "from_cov", "from_precision", "cov"),
    *("precision", "entropy", "sample", "principal_axes", "marginal", "condition", "impute"),
    *("kl_divergence", "wasserstein", *SENSING),
]
ON_ROWS = ["score_samples", "shared", "low_rank", "fit", "fit_weighted", "fit_shrunk"]
ON_ROWS += ["fit_diagonal", "fit_few_hard", "fit_all_hard"]
ON_TABLES = ["fit_groups", "fit_stream", "fit_em", "mixture", "mixture_diagonal", "mixture_score"]
_NUMBERS = 2**24
"""In the largest input."""


def _row(work: str, mode: str, rng: np.random.Generator) -> Row:
    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(max(high, low)))))

    single = work in ("logpdf", "log_prob", "diagonal", "fit", "score_samples", "fit_diagonal")
    size = between(0.6 if single else 2, 256 if rng.random() < 0.3 else 64)
    # Three rows in four are large, because that is what the library is for.
    numbers = between(_NUMBERS / 8, _NUMBERS) if rng.random() < 0.75 else between(1, _NUMBERS / 8)
    if work in PER_PROBLEM:
        # A peer cannot factorise the image under a nearly square matrix.
        count = between(1, size / 2 if work == "affine" else size) if work in SENSING else 0
        return Row(
            work, max(numbers // size ** (1 if work == "diagonal" else 2), 1), size, count, 0, mode
        )
    if work in ON_ROWS:
        # A peer needs a definite covariance to agree on.
        least = 3 * size + 8 if work.startswith("fit") and work != "fit_diagonal" else 2
        count = between(least, numbers / size)
        parts = between(1, size / 2) if work == "low_rank" else 0
        return Row(work, max(numbers // (size * max(count, size)), 1), size, count, parts, mode)
    if work == "fit_stream":
        return Row(work, max(numbers // size, 100 * size), size)
    size = min(size, 16 if work == "fit_em" else 64)
    if work == "fit_groups":
        rows = max(numbers // size**2 * 4, 8 * size)
        return Row(work, rows, size, between(1, rows / (8 * size)))
    parts = 0 if work == "fit_em" else between(2, 32)
    rows = max(numbers // (size * (parts or size)), 40 * size * (parts or 1))
    count = rows if work == "mixture_score" else between(40 * size * (parts or 1), rows)
    return Row(work, rows // count, size, count, parts)


def drawn(count: int, seed: int) -> list[Row]:
    """Each work in turn, at log-uniform sizes and in a random mode."""
    rng, works = np.random.default_rng(seed), [*PER_PROBLEM, *ON_ROWS, *ON_TABLES]
    rows = []
    for index in range(count):
        work, mode = works[index % len(works)], str(rng.choice(MODES))
        # Mapped draws are other numbers, and a peer's gradient of a hard fit is NaN.
        unfit = (work, mode) in [("sample", "vmap"), ("fit_few_hard", "grad")]
        rows.append(_row(work, "direct" if unfit else mode, rng))
    return rows


def summarise(results: list[dict[str, Any]]) -> None:
    ratios = np.array([result["ratio"] for result in results])
    print(f"\nMedian {np.median(ratios):.2f}. Of {len(ratios)} rows,", end=" ")
    print(f"{(ratios >= 2).sum()} reach 2x and {(ratios < 1).sum()} are under 1x. The worst:")
    for result in sorted(results, key=lambda result: result["ratio"])[:15]:
        print(f"{result['ratio']:6.2f}  {result['row']}")
