"""Filter 1,000 noisy random walks at once, and find the likeliest size of their steps."""

import jax
import numpy as np

import jaxgauss as jg

rng = np.random.default_rng(0)
walks = rng.normal(0, 0.5, (100, 1000, 1)).cumsum(0)
readings = walks + rng.normal(0, 1, walks.shape)


@jax.jit
def log_likelihood(step_variance: float) -> jax.Array:
    drift = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], step_variance))
    sensor = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], 1))

    def step(state: jg.Gaussian, z: jax.Array) -> tuple[jg.Gaussian, jax.Array]:
        state, log_evidence = sensor.posterior(drift.predict(state), z)
        return state, log_evidence

    # All series share one covariance, which is therefore updated only once in each step.
    start = jg.Gaussian.from_cov(np.zeros((1000, 1)), [[1e-2]])
    return jax.lax.scan(step, start, readings)[1].sum()


grid = np.linspace(0.05, 0.5, 10)
best = grid[jax.vmap(log_likelihood)(grid).argmax()]
print(f"likeliest step variance: {best:.2f} (true: 0.25)")
