"""PyTorch, with validation off."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributions import MultivariateNormal

from benchmarks.formulas import Formulas
from benchmarks.session import Session

_FORMULAS = Formulas(
    torch,
    lambda a: torch.linalg.cholesky_ex(a).L,
    lambda lower, b: torch.linalg.solve_triangular(lower, b, upper=False),
)


def _logpdf(x: Any, mean: Any, cov: Any) -> Any:
    return MultivariateNormal(mean, cov, validate_args=False).log_prob(x)


def _score(x: Any, mean: Any, lower: Any) -> Any:
    normal = MultivariateNormal(mean[:, None], scale_tril=lower[:, None], validate_args=False)
    return normal.log_prob(x)


def _gradient(logpdf: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(x: Any, mean: Any, cov: Any) -> Any:
        leaves = mean.detach().requires_grad_(), cov.detach().requires_grad_()
        return torch.autograd.grad(logpdf(x, *leaves).sum(), leaves)

    return gradient


class Peers(Session):
    def __init__(self, platform: str) -> None:
        self.device = "cpu" if platform == "cpu" else "cuda"

    def version(self) -> str:
        return torch.__version__

    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        table = _FORMULAS.table("PyTorch")
        table["logpdf"]["torch.distributions"] = _logpdf
        table["score_samples"]["torch.distributions"] = _score
        table["gradient"] = {name: _gradient(f) for name, f in table["logpdf"].items()}
        return table.get(work, {})

    def put(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self.device)

    def fetch(self, array: Any) -> np.ndarray:
        return array.cpu().numpy()

    def wait(self, result: Any) -> Any:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return result
