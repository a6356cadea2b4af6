"""One step of EM for state-space models, with the series on the first axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import linalg
from jaxgauss.covariances import Covariance, Diagonal, Full, Isotropic, LowRank
from jaxgauss.distributions import rounding, series
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.series import Parts, Pass
from jaxgauss.engine.call import configured
from jaxgauss.engine.primitive import run
from jaxgauss.engine.scans import scan
from jaxgauss.estimators import iteration
from jaxgauss.kernels.factors import factor
from jaxgauss.kernels.series import expectations, smoothing
from jaxgauss.kernels.series.expectations import Later, Sums
from jaxgauss.kernels.series.terms import State
from jaxgauss.linalg import diagonal, matmul, rules

FIELDS = {
    "transition_noise": "transition_noise",
    "observation_noise": "observation_noise",
    "transition_matrix": "transition",
    "observation_matrix": "observation",
    "initial": "initial",
}
"""What can be learnt, and its field in `Parts`."""


def varies(part: Any) -> bool:
    """Whether a matrix, or the covariance of a noise, has more than one time."""
    if not isinstance(part, Gaussian):
        return part.shape[-3] != 1
    return any(a.shape[len(part.batch_shape) - 1] != 1 for a in jax.tree.leaves(part.structure))


def parameters(parts: Parts, learn: tuple[str, ...]) -> dict[str, Any]:
    """What is learnt. Of a noise, that is only the covariance."""
    found = {name: getattr(parts, FIELDS[name]) for name in learn}
    return {name: own.structure if name.endswith("noise") else own for name, own in found.items()}


def replaced(parts: Parts, found: dict[str, Any]) -> Parts:
    def part(name: str, own: Any) -> Any:
        return Gaussian(getattr(parts, name).mean, own) if name.endswith("noise") else own

    return parts._replace(**{FIELDS[name]: part(name, own) for name, own in found.items()})


def _expected(learn: tuple[str, ...], parts: Parts, z: Array) -> tuple[Later, State]:
    own = Pass.of(parts, z)
    (links, _), ahead = own.forward(smoothing.forward)
    size = parts.initial.dim

    def zeros(*shape: int) -> Array:
        return jnp.zeros((1, *shape), z.dtype)

    def empty(name: str, count: int) -> Sums:
        others = (
            (zeros(count, size), zeros(size, size)) if f"{name}_matrix" in learn else [None] * 2
        )
        return Sums(zeros(count, count), *others)

    counts = {"transition": size, "observation": z.shape[-1]}
    sums = {k: empty(k, n) for k, n in counts.items() if any(own.startswith(k) for own in learn)}
    start = Later(own.white(), zeros(size, size + 1), zeros(1, 1), (sums, sums))
    method = configured(expectations.step, independent=own.independent)
    start, fixed, rows = (
        jax.tree.map(lambda a, rank=rank: a[..., None, :] if a.ndim == rank else a, tree)
        for tree, rank in [(start, 2), (own.fixed, 2), ((own.rows, links), 3)]
    )
    return scan(method, start, fixed, rows, 1, reverse=True)[0], ahead


def _regression_kernel(*sums: Array) -> Any:
    return expectations.regressed(Sums(*sums))


def _factors_kernel(cov: Array, deviation: Array, loadings: Array) -> list[Array]:
    """One step of EM for factor analysis."""
    lower = linalg.cholesky(linalg.outer(loadings) + linalg.on_diagonal(deviation[0] ** 2))
    white = linalg.solve(lower, loadings)
    gain = linalg.solve_transposed(lower, white)
    cross = linalg.product(cov, gain)
    second = linalg.identity(gain.T) - linalg.outer(white.T) + linalg.product(gain.T, cross)
    change, rest = expectations.regressed(Sums(cov, cross, 0.5 * (second + second.T)))
    return [rules.safe_root(jnp.maximum(diagonal(rest), 0))[None], change]


def _like(old: Covariance, cov: Array) -> Covariance:
    """The likeliest of the structure of `old` for the second moment `cov`, or a step to it."""
    # Rounding must not give noise to a coordinate that has none.
    noisy = old.variance() > 0
    cov = jnp.where(noisy[..., None] & noisy[..., None, :], cov, 0)
    if isinstance(old, Full):
        return Full(factor.of_covariance(cov))
    if isinstance(old, LowRank):
        shapes = [(1, cov.shape[-1]), old.loadings.shape[-2:]]
        scale, loadings = run(
            _factors_kernel, [cov, old.scale[..., None, :], old.loadings], [], shapes
        )
        return LowRank(scale[..., 0, :], loadings)
    variances = jnp.maximum(diagonal(cov), 0)
    if isinstance(old, Isotropic):
        return Isotropic(rules.safe_root(variances.mean(-1)), old.size)
    return Diagonal(rules.safe_root(variances))


def _change(new: Covariance, old: Covariance, scale: Covariance) -> Array:
    """Of each covariance, in units of the deviations of `scale`."""
    unit = rules.nonzero(jnp.sqrt(scale.variance()))
    return (new.dense() - old.dense()) / unit[..., None] / unit[..., None, :]


def _growth(new: Covariance, old: Covariance, predicted: Array) -> Array:
    """A variance far below the `predicted` one hardly moves, even if it has far to grow."""
    before = rules.nonzero(old.variance())
    return jnp.maximum(new.variance() / before - 1, 0) * (predicted / before)


def step(learn: tuple[str, ...], found: dict[str, Any], data: Any, _: Array | None) -> Any:
    given, z, empty = data
    parts, new, changes = replaced(given, found), {}, []
    last, ahead = _expected(learn, parts, z)
    for name, sums in last.sums[0].items():
        count, noise = max(z.shape[1] - (name == "transition"), 1), getattr(parts, f"{name}_noise")
        rest = sums.noise
        if sums.cross is not None:
            shapes = [a.shape[-2:] for a in (sums.cross, rest)]
            change, rest = run(_regression_kernel, sums, [], shapes)
            new[f"{name}_matrix"] = getattr(parts, name) + change[:, None]
            # Its effect on what the matrix predicts, against the noise.
            effect = (matmul(change, sums.state) * change).sum(-1)
            changes.append(jnp.sqrt(abs(effect) / rules.nonzero(diagonal(sums.noise))))
        if f"{name}_noise" in learn:
            new[f"{name}_noise"] = own = _like(noise.structure, rest[:, None] / count)
            root = (
                matmul(parts.observation[:, -1], ahead.lower)
                if name == "observation"
                else ahead.lower
            )
            changes.append(_change(own, noise.structure, noise.structure))
            changes.append(_growth(own, noise.structure, (root**2).sum(-1)[:, None]))
    if "initial" in learn:
        old, scale, root = parts.initial, given.initial.structure, last.state[..., 1:]
        new["initial"] = Gaussian(last.state[..., 0], _like(old.structure, matmul(root, root.mT)))
        # The covariance of a single first state only shrinks, so the given one sets the units.
        shift = (new["initial"].mean - old.mean) / rules.nonzero(jnp.sqrt(scale.variance()))
        changes += [shift, _change(new["initial"].structure, old.structure, scale)]
    gauge = iteration.largest(lax.stop_gradient(changes))
    return new, jnp.where(empty | ~jnp.isfinite(ahead.total), jnp.nan, gauge)


def coarseness(parts: Parts, z: Array) -> Array:
    """The rounding of z over the spread with which the model predicts it, at the worst entry."""
    spread, size = series.least_spread(parts), jnp.where(jnp.isnan(z), 0, abs(z))
    typical = size.sum(1) / rules.nonzero((size > 0).sum(1).astype(z.dtype))
    return jnp.where(spread > 0, rounding.unit(typical) / spread, 0).max(-1)
