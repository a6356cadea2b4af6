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
    """Rows in each dataset, or observations of each state."""

    def label(self, scale: int = 1) -> str:
        count = f" {'q' if self.work == 'posterior' else 'n'}={self.count}" if self.count else ""
        return f"{self.work} B={self.batch * scale}{count} p={self.size}"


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
    Row("logpdf", 1, 8),
    Row("logpdf", 256, 128),
]

INPUTS = {
    "logpdf": ["x", "mean", "cov"],
    "gradient": ["x", "mean", "cov"],
    "score_samples": ["x", "mean", "lower"],
    "fit": ["x"],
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
    cov, lower = covariance(size)
    if row.work in ("fit", "score_samples"):
        return {
            "x": normal(row.count, size) @ lower.mT + mean[:, None],
            "mean": mean,
            "lower": lower,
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
