"""Learn the two variances of a local-level model of the Nile's flow, through a Kalman filter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from statsmodels.datasets import nile

import jaxgauss as jg

flow = nile.load_pandas().data[["volume"]].to_numpy()


def loss(log_variances: jax.Array) -> jax.Array:
    noise, drift = jnp.exp(log_variances)
    gauge = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], noise))
    year = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], drift))

    def step(level: jg.Gaussian, reading: jax.Array) -> tuple[jg.Gaussian, jax.Array]:
        level, log_evidence = gauge.posterior(year.predict(level), reading)
        return level, log_evidence

    # With no prior knowledge, the first reading gives the level to within the gauge's noise.
    start = jg.Gaussian.from_cov(flow[0], noise.reshape(1, 1))
    return -jax.lax.scan(step, start, flow[1:])[1].sum()


optimiser = optax.adam(0.1)


@jax.jit
def improve(log_variances: Any, state: Any) -> tuple[Any, Any]:
    updates, state = optimiser.update(jax.grad(loss)(log_variances), state)
    return optax.apply_updates(log_variances, updates), state


log_variances = jnp.log(jnp.array([flow.var(), flow.var()]))
state = optimiser.init(log_variances)
for _ in range(400):
    log_variances, state = improve(log_variances, state)

variances = np.exp(log_variances)
print(f"variance of a reading: {variances[0]:.0f}, of the level's yearly step: {variances[1]:.0f}")
