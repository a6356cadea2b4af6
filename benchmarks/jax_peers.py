"""Plain JAX, and whichever of NumPyro, Distrax and dynamax are installed. All are jitted."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

from benchmarks import series_peers
from benchmarks.formulas import Formulas
from benchmarks.rows import SERIES, STEPS
from benchmarks.session import Session

_FORMULAS = Formulas(
    jnp,
    partial(jax.lax.linalg.cholesky, symmetrize_input=False),
    partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True),
    partial(jnp.linalg.qr, mode="r"),
)


def gradient(logpdf: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, mean, cov: jax.grad(lambda *a: logpdf(x, *a).sum(), (0, 1))(mean, cov)


def _fit_by_cov(x: Any) -> Any:
    cov = jax.vmap(lambda x: jnp.atleast_2d(jnp.cov(x, rowvar=False, ddof=0)))(x)
    return x.mean(1), _FORMULAS.cholesky(cov)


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


def _sample(mean: Any, lower: Any) -> Any:
    white = jax.random.normal(jax.random.key(0), mean.shape, mean.dtype)
    return mean + (lower * white[:, None]).sum(-1)


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """The results, and the gradient of half their squares in every floating-point input."""

    @wraps(function)
    def run(*arguments: Any) -> Any:
        results, pull = jax.vjp(function, *arguments)
        slopes = [a for a in jax.tree.leaves(pull(results)) if a.dtype != jax.dtypes.float0]
        return *jax.tree.leaves(results), slopes

    return run


class OnDevice(Session):
    def put(self, array: np.ndarray) -> Any:
        return array if self.row.mode == "host" else jax.device_put(array)

    def wait(self, result: Any) -> Any:
        for a in result if isinstance(result, tuple) else [result]:
            (a[0] if isinstance(a, list) else a).block_until_ready()
        return result

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(with_gradient(function) if self.row.mode == "grad" else function)


class Peers(OnDevice):
    def contenders(self, work: str) -> dict[str, Callable[..., Any]]:
        table: dict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)
        table["logpdf"]["jax.scipy"] = lambda x, mean, cov: multivariate_normal.logpdf(x, mean, cov)
        table["fit"]["jnp.cov"] = _fit_by_cov
        table["fit_groups"]["segment_sum"] = partial(_fit_groups, self.row.count)
        table["fit_em"]["plain JAX"] = _fit_em
        table["sample"]["plain JAX"] = _sample
        for name, kind in {"mixture": "full", "mixture_diagonal": "diag"}.items():
            table[name]["plain JAX"] = jax.vmap(partial(_mixture, kind == "full"))
            # gmmx refuses float64.
            if find_spec("gmmx") and self.row.batch == 1 and not jax.enable_x64.value:
                table[name]["gmmx"] = partial(_gmmx_mixture, kind)
        if find_spec("numpyro"):
            table["low_rank"]["NumPyro"] = _numpyro_low_rank
            table["logpdf"]["NumPyro"] = _numpyro_logpdf
            table["score_samples"]["NumPyro"] = _numpyro_score
        if find_spec("distrax"):
            table["score_samples"]["Distrax"] = _distrax_score
        if find_spec("dynamax"):
            table["posterior"]["dynamax"] = _dynamax_posterior
        if work in SERIES:
            table[work] = series_peers.in_jax(self.row)
        own = "logpdf" if work == "gradient" else work
        found = _FORMULAS.contenders("plain JAX", own) | table[own]
        return {k: self.compiled(f if own == work else gradient(f)) for k, f in found.items()}
