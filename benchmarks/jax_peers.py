"""Plain JAX, and whichever of NumPyro, Distrax and dynamax are installed. All are jitted."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

from benchmarks.formulas import Formulas
from benchmarks.rows import STEPS
from benchmarks.session import Session

_FORMULAS = Formulas(
    jnp,
    partial(jax.lax.linalg.cholesky, symmetrize_input=False),
    partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True),
)


def gradient(logpdf: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, mean, cov: jax.grad(lambda *a: logpdf(x, *a).sum(), (0, 1))(mean, cov)


def _fit_by_cov(x: Any) -> Any:
    return x.mean(1), _FORMULAS.cholesky(jax.vmap(partial(jnp.cov, rowvar=False, ddof=0))(x))


def _fit_groups(count: int, x: Any, labels: Any) -> Any:
    total = partial(jax.ops.segment_sum, segment_ids=labels, num_segments=count)
    sizes = total(jnp.ones_like(x[:, :1]))
    mean = total(x) / sizes
    centred = x - mean[labels]
    return mean, _FORMULAS.cholesky(total(centred[:, None] * centred[..., None]) / sizes[..., None])


@jax.vmap
def _fit_em(x: Any) -> Any:
    seen, eye = ~jnp.isnan(x), jnp.eye(x.shape[1], dtype=x.dtype)

    def step(_: int, state: Any) -> Any:
        mean, cov = state
        lower = _FORMULAS.cholesky(jnp.where(seen[:, None] & seen[..., None], cov, eye))
        residual = jnp.where(seen, x - mean, 0)[..., None]
        both = _FORMULAS.solve(lower, jnp.concatenate([cov * seen[..., None], residual], -1))
        gain = both[..., :-1]
        filled = (gain * both[..., -1:]).sum(1)
        shift = filled.mean(0)
        second = filled.T @ filled - jnp.einsum("nki,nkj->ij", gain, gain)
        return mean + shift, cov + second / len(x) - jnp.outer(shift, shift)

    mean, cov = jax.lax.fori_loop(0, STEPS, step, (jnp.nanmean(x, 0), jnp.diag(jnp.nanvar(x, 0))))
    return mean, _FORMULAS.cholesky(cov)


def _mixture(full: bool, x: Any, start: Any) -> Any:
    count, size = start.shape

    def step(_: int, state: Any) -> Any:
        weights, means, spread = state
        if full:
            scores = _FORMULAS.score_by_inverting(x[None], means, _FORMULAS.cholesky(spread))
        else:
            distance = (1 / spread) @ (x * x).T - 2 * (means / spread) @ x.T
            scores = -0.5 * (distance + (means**2 / spread + jnp.log(spread)).sum(1)[:, None])
        shares = jax.nn.softmax(scores + jnp.log(weights)[:, None], axis=0)
        mass = shares.sum(1)[:, None]
        means = shares @ x / mass
        if full:
            centred = x - means[:, None]
            spread = (shares[..., None] * centred).mT @ centred / mass[..., None]
        else:
            spread = shares @ (x * x) / mass - means**2
        return mass[:, 0] / len(x), means, spread

    spread = jnp.tile(jnp.eye(size, dtype=x.dtype), (count, 1, 1)) if full else jnp.ones_like(start)
    return jax.lax.fori_loop(0, STEPS, step, (jnp.full(count, 1 / count, x.dtype), start, spread))[
        :2
    ]


def _gmmx_mixture(kind: str, x: Any, start: Any) -> Any:
    from gmmx import EMFitter, GaussianMixtureModelJax

    count, size = start.shape[1:]
    spread = jnp.tile(jnp.eye(size), (count, 1, 1)) if kind == "full" else jnp.ones((count, size))
    model = GaussianMixtureModelJax.from_squeezed(start[0], spread, jnp.ones(count) / count, kind)
    model = EMFitter(max_iter=STEPS, tol=0, reg_covar=0).fit(x[0], model).gmm
    return model.weights.reshape(1, count), model.means.reshape(start.shape)


def _numpyro_low_rank(x: Any, mean: Any, variance: Any, loadings: Any) -> Any:
    from numpyro.distributions import LowRankMultivariateNormal

    def score(x: Any, *model: Any) -> Any:
        return LowRankMultivariateNormal(*model, validate_args=False).log_prob(x)

    return jax.vmap(score)(x, mean, loadings, variance)


def _numpyro_logpdf(x: Any, mean: Any, cov: Any) -> Any:
    from numpyro.distributions import MultivariateNormal

    return MultivariateNormal(mean, cov, validate_args=False).log_prob(x)


def _numpyro_score(x: Any, mean: Any, lower: Any) -> Any:
    from numpyro.distributions import MultivariateNormal

    normal = MultivariateNormal(mean[:, None], scale_tril=lower[:, None], validate_args=False)
    return normal.log_prob(x)


def _distrax_score(x: Any, mean: Any, lower: Any) -> Any:
    from distrax import MultivariateNormalTri

    return jax.vmap(lambda x, *model: MultivariateNormalTri(*model).log_prob(x))(x, mean, lower)


def _dynamax_posterior(mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any, z: Any) -> Any:
    from dynamax.linear_gaussian_ssm.inference import _condition_on

    def update(mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any, z: Any) -> Any:
        return _condition_on(
            mean, cov, matrix, jnp.zeros((len(z), 0)), offset, noise, jnp.zeros(0), z
        )

    # It is spared the evidence, which its filter computes apart.
    mean, cov = jax.vmap(update)(mean, cov, matrix, offset, noise, z)
    return mean, _FORMULAS.cholesky(cov)


class OnDevice(Session):
    def put(self, array: np.ndarray) -> Any:
        return jax.device_put(array)

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)


class Peers(OnDevice):
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        table = _FORMULAS.table("plain JAX")
        table["logpdf"]["jax.scipy"] = lambda x, mean, cov: multivariate_normal.logpdf(x, mean, cov)
        table["fit"]["jnp.cov"] = _fit_by_cov
        table["fit_groups"] = {"segment_sum": partial(_fit_groups, self.row.count)}
        table["fit_em"] = {"plain JAX": _fit_em}
        for name, kind in {"mixture": "full", "mixture_diagonal": "diag"}.items():
            table[name] = {"plain JAX": jax.vmap(partial(_mixture, kind == "full"))}
            if find_spec("gmmx") and self.row.batch == 1:
                table[name]["gmmx"] = partial(_gmmx_mixture, kind)
        if find_spec("numpyro"):
            table["low_rank"]["NumPyro"] = _numpyro_low_rank
            table["logpdf"]["NumPyro"] = _numpyro_logpdf
            table["score_samples"]["NumPyro"] = _numpyro_score
        if find_spec("distrax"):
            table["score_samples"]["Distrax"] = _distrax_score
        if find_spec("dynamax"):
            table["posterior"]["dynamax"] = _dynamax_posterior
        table["gradient"] = {name: gradient(f) for name, f in table["logpdf"].items()}
        return {name: jax.jit(f) for name, f in table.get(work, {}).items()}
