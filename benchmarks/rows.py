"""What is timed, and on which data. This needs only NumPy, so any environment can import it."""

from dataclasses import dataclass, replace

import numpy as np

Data = dict[str, np.ndarray]


@dataclass(frozen=True)
class Row:
    work: str
    batch: int
    size: int
    count: int = 0
    """Rows in each dataset, observations of each state, or groups."""
    parts: int = 0
    """Factors or components, or a window or half-life."""
    mode: str = "direct"
    """One of `MODES`."""

    def label(self, scale: int = 1) -> str:
        name = "q" if self.work in SENSING else "groups" if self.work == "fit_groups" else "n"
        sizes = {"B": self.batch * scale, name: self.count, "p": self.size, "k": self.parts}
        words = [self.work, *(f"{key}={size}" for key, size in sizes.items() if size)]
        return " ".join(words if self.mode == "direct" else [*words, self.mode])


MODES = ["direct", "vmap", "grad", "host"]
"""In the last, the data start as NumPy arrays."""
SENSING = ["posterior", "predict", "affine"]
SERIES = ["filter", "smooth", "series_gradient", "filter_shared", "rolling", "decaying"]
_HARD = slice(49, -8, 100)
"""One dataset in a hundred, away from the ends at which answers are compared."""
CHUNKS = 100
"""In a stream."""
STEPS = 10
"""Of each iteration."""

ROWS = [
    Row("logpdf", 2**20, 3),
    Row("logpdf", 2**17, 8),
    Row("logpdf", 2**15, 16),
    Row("logpdf", 2**13, 32),
    Row("logpdf", 2**11, 64),
    Row("gradient", 2**17, 8),
    Row("gradient", 2**13, 32),
    Row("score_samples", 4096, 8, 512),
    Row("score_samples", 64, 32, 8192),
    Row("fit", 2**18, 3, 32),
    Row("fit", 2**15, 8, 128),
    Row("fit", 4096, 16, 512),
    Row("fit", 256, 64, 2048),
    Row("condition", 2**17, 8),
    Row("condition", 2**13, 32),
    Row("from_cov_condition", 2**17, 8),
    Row("posterior", 2**17, 6, 3),
    Row("fit_weighted", 2**15, 8, 128),
    Row("fit_shrunk", 4096, 32, 24),
    Row("fit_groups", 2**22, 8, 2**16),
    Row("fit_stream", 2**22, 16),
    Row("fit_em", 256, 8, 256),
    Row("observed", 2**17, 8),
    Row("low_rank", 16, 4096, 256, 16),
    Row("mixture", 1, 16, 2**18, 16),
    Row("mixture", 2048, 4, 256, 3),
    Row("mixture_diagonal", 1, 128, 2**15, 256),
    Row("fit_few_hard", 2**15, 8, 128),
    Row("fit_all_hard", 2**15, 8, 128),
    *(Row(work, 10_000, size, 400 // size) for work in SERIES[:3] for size in (4, 16)),
    *(Row(work, 1, size, 20_000) for work in SERIES[:2] for size in (4, 16)),
    Row("filter_shared", 10_000, 4, 100),
    *(Row(work, 4000 // size**2 * 4, size, 1000, 100) for work in SERIES[4:] for size in (4, 16)),
    *(Row(work, 1, 8, 200_000, 250) for work in SERIES[4:]),
    Row("logpdf", 1, 8, mode="host"),
    Row("logpdf", 1, 8),
    Row("logpdf", 256, 128),
]


def nearby(chosen: list[Row], seed: int) -> list[Row]:
    """The rows with each size drawn within a quarter of its own, so that none can be tuned to."""

    def drawn(row: Row) -> Row:
        rng = np.random.default_rng([seed, ROWS.index(row)])
        names = "batch", "size", "count", "parts"
        return replace(row, **{n: round(getattr(row, n) * rng.uniform(0.75, 1.25)) for n in names})

    return list(map(drawn, chosen))


def generate(row: Row, dtype: str, seed: int) -> Data:
    """Each covariance comes with its factor, so that every contender starts from its best form."""
    rng = np.random.default_rng(seed)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((row.batch, *shape), dtype=np.dtype(dtype))

    def covariance(size: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        root = normal(*shape, size, 2 * size + 8)
        cov = root @ root.mT / root.shape[-1]
        return cov, np.linalg.cholesky(cov)

    size, mean = row.size, normal(row.size)
    if row.work == "fit_groups":
        labels = rng.permutation(np.arange(row.batch, dtype=np.int32) % row.count)
        return {"x": mean + 3, "labels": labels}
    if row.work == "fit_stream":
        return {"host": mean + 3}
    if row.work in SERIES[:4]:
        return {
            "series": normal(row.count, max(size // 2, 1)),
            "mean": mean,
            "spread": 1 + normal() ** 2,
        }
    if row.work in SERIES:
        return {"x": normal(row.count, size) + mean[:, None]}
    if row.work.startswith("mixture"):
        centres = normal(row.parts, size) * 4 / size**0.5
        x = centres[:, np.arange(row.count) % row.parts] + normal(row.count, size)
        lowers = {"lowers": covariance(size, row.parts)[1]} if row.work == "mixture_score" else {}
        return {"x": x, "start": centres + normal(row.parts, size) / size, **lowers}
    if row.work == "diagonal":
        return {"x": normal(size), "mean": mean, "variance": 1 + normal(size) ** 2}
    if row.work == "low_rank":
        model = {"variance": 1 + normal(size) ** 2, "loadings": normal(size, row.parts) / 4}
        return {"x": normal(row.count, size), "mean": mean, **model}
    cov, lower = covariance(size)
    data = {"mean": mean, "cov": cov, "lower": lower}
    if row.work.startswith("fit") or row.work in ("score_samples", "shared"):
        if row.work.endswith("hard"):
            # Squaring the data would lose the last pivot.
            lower[_HARD if row.work == "fit_few_hard" else slice(None), -1, -1] *= 1e-3
        x = normal(row.count, size) @ lower.mT + mean[:, None]
        if row.work == "fit_em":
            x[rng.random(x.shape) < 0.2] = np.nan
        return data | {"x": x, "weights": abs(normal(row.count))}
    if row.work in SENSING:
        noise, noise_lower = covariance(row.count)
        sensor = {"matrix": normal(row.count, size), "offset": normal(row.count)}
        return data | sensor | {"z": normal(row.count), "noise": noise, "noise_lower": noise_lower}
    if row.work in ("kl_divergence", "wasserstein"):
        data["other_lower"] = covariance(size)[1]
    x, seen = normal(size), normal(size) < 1
    return data | {
        "x": x,
        "seen": seen,
        "holes": np.where(seen, x, np.nan),
        "values": x[:, size // 2 :],
    }


def kalman_model(size: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The filters' transition and sensor. Both noises have covariance I."""
    rng = np.random.default_rng(0)
    turn = 0.9 * np.linalg.qr(rng.standard_normal((size, size))).Q
    return turn.astype(dtype), rng.standard_normal((max(size // 2, 1), size)).astype(dtype)
