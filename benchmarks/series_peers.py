"""Filters, smoothers and moving windows in JAX, NumPy and the libraries that are installed.

A filter or smoother gives its means and covariances, and is spared their Cholesky factors.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rows import Row, kalman_model

Contenders = dict[str, Callable[..., Any]]


def for_each(function: Callable[..., Any], *batches: Any) -> Any:
    """`vmap`, except that a single problem is run as one."""
    if len(batches[0]) > 1:
        return jax.vmap(function)(*batches)
    return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], batches)))


def _plain(smooth: bool, turn: Any, sensor: Any, scale: Any, z: Any, mean: Any, cov: Any) -> Any:
    unit, noise = (scale * jnp.eye(len(a), dtype=a.dtype) for a in (turn, sensor))

    def forward(state: Any, z: Any) -> Any:
        mean, cov = state
        lower = jnp.linalg.cholesky(sensor @ cov @ sensor.T + noise)
        solve = partial(jax.scipy.linalg.solve_triangular, lower, lower=True)
        gain, white = solve(sensor @ cov).T, solve(z - sensor @ mean)
        mean, cov = mean + gain @ white, cov - gain @ gain.T
        evidence = -0.5 * white @ white - jnp.log(lower.diagonal()).sum()
        return (turn @ mean, turn @ cov @ turn.T + unit), (mean, cov, evidence)

    def backward(later: Any, own: Any) -> Any:
        ahead = turn @ own[1] @ turn.T + unit
        gain = jax.scipy.linalg.solve(ahead, turn @ own[1], assume_a="pos").T
        new = (
            own[0] + gain @ (later[0] - turn @ own[0]),
            own[1] + gain @ (later[1] - ahead) @ gain.T,
        )
        return new, new

    last, (*states, evidence) = jax.lax.scan(forward, (mean, cov), z)
    states = jax.lax.scan(backward, last, tuple(states), reverse=True)[1] if smooth else states
    return *states, evidence.sum()


def _dynamax(smooth: bool, turn: Any, sensor: Any, scale: Any, z: Any, mean: Any, cov: Any) -> Any:
    from dynamax.linear_gaussian_ssm import inference

    unit, noise = (scale * jnp.eye(len(a), dtype=a.dtype) for a in (turn, sensor))
    model = inference.make_lgssm_params(mean, cov, turn, unit, sensor, noise)
    if smooth:
        found = inference.lgssm_smoother(model, z)
        return found.smoothed_means, found.smoothed_covariances, found.marginal_loglik
    found = inference.lgssm_filter(model, z)
    return found.filtered_means, found.filtered_covariances, found.marginal_loglik


def _kalman(work: str, method: Any, series: Any, mean: Any, spread: Any) -> Any:
    def run(*model: Any) -> Any:
        def one(z: Any, mean: Any, spread: Any) -> Any:
            cov = jnp.eye(len(mean), dtype=z.dtype) * (1 if work == "filter_shared" else spread**2)
            return method(work == "smooth", *model, z, mean, cov)

        return for_each(one, series, mean, spread)

    model = *map(jnp.asarray, kalman_model(mean.shape[-1], mean.dtype)), jnp.ones(1, mean.dtype)
    if work == "series_gradient":
        return jax.grad(lambda *own: run(*own)[2].mean() / series.shape[1], (0, 1, 2))(*model)
    return run(*model)[:2]


def _moments(x: Any) -> Any:
    """Of each row about the series' first, which keeps their sums from losing too much."""
    centred = x - x[:, :1]
    return centred, centred[..., None] * centred[..., None, :]


def _factored(xp: Any, x: Any, first: Any, second: Any) -> Any:
    return x[:, :1] + first, xp.linalg.cholesky(second - first[..., None] * first[..., None, :])


def _rolling(xp: Any, window: int, x: Any) -> Any:
    """By differences of running sums, which is the fastest way and not a safe one."""
    sums = (xp.concatenate([0 * a[:, :1], xp.cumsum(a, 1)], 1) for a in _moments(x))
    return _factored(xp, x, *((a[:, window:] - a[:, :-window]) / window for a in sums))


def _decaying(halflife: int, x: Any) -> Any:
    def step(state: Any, row: Any) -> Any:
        count = state[0] * 0.5 ** (1 / halflife) + 1
        gap, share = row - state[1], 1 / count
        mean = state[1] + share * gap
        cov = (1 - share) * (state[2] + share * gap[..., None] * gap[..., None, :])
        return (count, mean, cov), (mean, cov)

    start = jnp.zeros((), x.dtype), x[:, 0], 0 * _moments(x[:, :1])[1][:, 0]
    mean, cov = (a.swapaxes(0, 1) for a in jax.lax.scan(step, start, x.swapaxes(0, 1))[1])
    return mean, jax.lax.linalg.cholesky(cov, symmetrize_input=False)


def in_jax(row: Row) -> Contenders:
    if row.work == "rolling":
        return {"plain JAX": partial(_rolling, jnp, row.parts)}
    if row.work == "decaying":
        return {"plain JAX": partial(_decaying, row.parts)}
    methods = {"plain JAX": _plain} | ({"dynamax": _dynamax} if find_spec("dynamax") else {})
    return {name: partial(_kalman, row.work, method) for name, method in methods.items()}


def _simdkalman(work: str, series: Any, mean: Any, spread: Any) -> Any:
    import simdkalman

    turn, sensor = kalman_model(mean.shape[-1], mean.dtype)
    model = simdkalman.KalmanFilter(turn, np.eye(len(turn)), sensor, np.eye(len(sensor)))
    start = mean[..., None], np.eye(len(turn)) * spread[:, None, None] ** 2
    smooth = work == "smooth"
    found = model.compute(
        series, 0, *start, smoothed=smooth, filtered=not smooth, observations=False
    )
    states = (found.smoothed if smooth else found.filtered).states
    return states.mean, states.cov


def _statsmodels(work: str, series: Any, mean: Any, spread: Any) -> Any:
    from statsmodels.tsa.statespace import kalman_smoother

    turn, sensor = kalman_model(size := mean.shape[-1], np.dtype(float))
    unit, noise = np.eye(size), np.eye(len(sensor))
    parts = {"transition": turn, "selection": unit, "state_cov": unit, "obs_cov": noise}
    model = kalman_smoother.KalmanSmoother(len(sensor), size, design=sensor, **parts)
    model.bind(series[0].astype(float))
    model.initialize_known(mean[0].astype(float), unit * spread[0] ** 2)
    if work == "smooth":
        found = model.smooth(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV)
        return found.smoothed_state.T[None], found.smoothed_state_cov.T[None]
    found = model.filter()
    return found.filtered_state.T[None], found.filtered_state_cov.T[None]


def _pandas(row: Row, x: Any) -> Any:
    import pandas as pd

    frame = pd.DataFrame(x[0])
    own = frame.rolling(row.parts) if row.work == "rolling" else frame.ewm(halflife=row.parts)
    first = row.parts - 1 if row.work == "rolling" else 0
    cov = own.cov().to_numpy().reshape(1, -1, row.size, row.size)
    return own.mean().to_numpy()[None, first:], cov[:, first:]


def on_host(row: Row) -> Contenders:
    """pandas and statsmodels take one series at a time, so they run only where there is one."""
    if row.work in ("rolling", "decaying"):
        found = {"NumPy": partial(_rolling, np, row.parts)} if row.work == "rolling" else {}
        return found | (
            {"pandas": partial(_pandas, row)} if row.batch == 1 and find_spec("pandas") else {}
        )
    name, method = ("statsmodels", _statsmodels) if row.batch == 1 else ("simdkalman", _simdkalman)
    runs = row.work in ("filter", "smooth") and find_spec(name)
    return {name: partial(method, row.work)} if runs else {}
