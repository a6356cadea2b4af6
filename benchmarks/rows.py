"""What is timed, and on which data. This needs only NumPy, so any environment can import it."""

from dataclasses import dataclass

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
    """Factors or components."""

    def label(self, scale: int = 1) -> str:
        name = {"posterior": "q", "fit_groups": "groups"}.get(self.work, "n")
        sizes = {"B": self.batch * scale, name: self.count, "p": self.size, "k": self.parts}
        return " ".join([self.work, *(f"{key}={size}" for key, size in sizes.items() if size)])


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
    Row("logpdf", 1, 8),
    Row("logpdf", 256, 128),
]

INPUTS = {
    "logpdf": ["x", "mean", "cov"],
    "gradient": ["x", "mean", "cov"],
    "score_samples": ["x", "mean", "lower"],
    "fit": ["x"],
    "fit_weighted": ["x", "weights"],
    "fit_shrunk": ["x"],
    "fit_groups": ["x", "labels"],
    "fit_stream": ["host"],
    "fit_em": ["x"],
    "mixture": ["x"],
    "mixture_diagonal": ["x"],
    "observed": ["x", "mean", "lower", "seen"],
    "low_rank": ["x", "mean", "variance", "loadings"],
    "condition": ["values", "mean", "cov"],
    "posterior": ["mean", "cov", "matrix", "offset", "noise", "z"],
}
"""The least that each work must read."""


def generate(row: Row, dtype: str, seed: int) -> Data:
    """Each covariance comes with its factor, so that every contender starts from its best form."""
    rng = np.random.default_rng(seed)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((row.batch, *shape), dtype=np.dtype(dtype))

    def covariance(size: int) -> tuple[np.ndarray, np.ndarray]:
        root = normal(size, 2 * size + 8)
        cov = root @ root.mT / root.shape[-1]
        return cov, np.linalg.cholesky(cov)

    size, mean = row.size, normal(row.size)
    if row.work == "fit_groups":
        return {
            "x": mean + 3,
            "labels": rng.permutation(np.arange(row.batch, dtype=np.int32) % row.count),
        }
    if row.work == "fit_stream":
        return {"host": mean + 3}
    if row.work.startswith("mixture"):
        centres = normal(row.parts, size) * 4 / size**0.5
        x = centres[:, np.arange(row.count) % row.parts] + normal(row.count, size)
        return {"x": x, "start": centres + normal(row.parts, size) / size}
    if row.work == "low_rank":
        variance, loadings = 1 + normal(size) ** 2, normal(size, row.parts) / 4
        return {
            "x": normal(row.count, size),
            "mean": mean,
            "variance": variance,
            "loadings": loadings,
        }
    cov, lower = covariance(size)
    if row.work.startswith("fit") or row.work == "score_samples":
        x = normal(row.count, size) @ lower.mT + mean[:, None]
        if row.work == "fit_em":
            x[rng.random(x.shape) < 0.2] = np.nan
        return {"x": x, "mean": mean, "lower": lower, "weights": abs(normal(row.count))}
    if row.work == "observed":
        return {
            "x": normal(size),
            "mean": mean,
            "cov": cov,
            "lower": lower,
            "seen": normal(size) < 1,
        }
    if row.work == "condition":
        return {"values": normal(size - size // 2), "mean": mean, "cov": cov, "lower": lower}
    if row.work == "posterior":
        noise, noise_lower = covariance(row.count)
        sensor = {
            "matrix": normal(row.count, size),
            "offset": normal(row.count),
            "z": normal(row.count),
        }
        return {
            "mean": mean,
            "cov": cov,
            "lower": lower,
            "noise": noise,
            "noise_lower": noise_lower,
            **sensor,
        }
    return {"x": normal(size), "mean": mean, "cov": cov}
