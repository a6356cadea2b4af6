"""PyTorch, with validation off."""

from collections.abc import Callable
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.distributions import MultivariateNormal

from benchmarks.formulas import Formulas
from benchmarks.rows import kalman_model
from benchmarks.session import Session

_FORMULAS = Formulas(
    torch,
    lambda a: torch.linalg.cholesky_ex(a).L,
    lambda lower, b: torch.linalg.solve_triangular(lower, b, upper=False),
    lambda a: torch.linalg.qr(a, mode="reduced" if a.requires_grad else "r").R,
)


def _logpdf(x: Any, mean: Any, cov: Any) -> Any:
    return MultivariateNormal(mean, cov, validate_args=False).log_prob(x)


def _score(x: Any, mean: Any, lower: Any) -> Any:
    normal = MultivariateNormal(mean[:, None], scale_tril=lower[:, None], validate_args=False)
    return normal.log_prob(x)


def _torch_kf(work: str, series: Any, mean: Any, spread: Any) -> Any:
    import torch_kf

    turn, sensor = (mean.new_tensor(a) for a in kalman_model(mean.shape[-1], np.dtype(float)))
    unit, noise = (torch.eye(len(a)).to(a) for a in (turn, sensor))
    model = torch_kf.KalmanFilter(turn, sensor, unit, noise)
    start = torch_kf.GaussianState(mean[..., None], unit * spread[:, None, None] ** 2)
    found = model.filter(start, series.transpose(0, 1)[..., None], return_all=True)
    found = model.rts_smooth(found, inplace=True) if work == "smooth" else found
    return found.mean[..., 0].transpose(0, 1), found.covariance.transpose(0, 1)


def _gradient(logpdf: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(x: Any, mean: Any, cov: Any) -> Any:
        leaves = mean.detach().requires_grad_(), cov.detach().requires_grad_()
        return torch.autograd.grad(logpdf(x, *leaves).sum(), leaves)

    return gradient


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*arguments: Any) -> Any:
        arguments = tuple(a.detach().requires_grad_(a.is_floating_point()) for a in arguments)
        results = function(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        values, leaves = [a.detach() for a in results], [a for a in arguments if a.requires_grad]
        return *values, list(torch.autograd.grad(results, leaves, values))

    return run


class Peers(Session):
    def __init__(self, platform: str) -> None:
        self.device = "cpu" if platform == "cpu" else "cuda"

    def version(self) -> str:
        return torch.__version__

    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        own = "logpdf" if work == "gradient" else work
        found = _FORMULAS.contenders("PyTorch", own)
        if classes := {"logpdf": _logpdf, "score_samples": _score}.get(own):
            found["torch.distributions"] = classes
        if work in ("filter", "smooth") and self.row.batch > 1 and find_spec("torch_kf"):
            found["torch-kf"] = partial(_torch_kf, work)
        if self.row.mode == "grad":
            return {name: _with_gradient(f) for name, f in found.items()}
        return {name: f if own == work else _gradient(f) for name, f in found.items()}

    def put(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self.device)

    def fetch(self, array: Any) -> np.ndarray:
        return array.cpu().numpy()

    def wait(self, result: Any) -> Any:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return result
