"""Learn the two variances of a local-level model of the Nile's flow, and smooth its level."""

from statsmodels.datasets import nile

import jaxgauss as jg

flow = nile.load_pandas().data.set_index("year")["volume"]

# Nothing is known of the first level, and the variances start from a rough guess.
step = jg.LinearGaussian([[1]], jg.Gaussian.isotropic([0], flow.var() / 2))
start = jg.StateSpace(jg.Gaussian.isotropic([0], 1e30), transition=step, observation=step)
model = jg.fit_state_space(flow, start).model

noise, drift = (part.noise.variance[0] for part in (model.observation, model.transition))
print(f"variance of a reading: {noise:.0f}, of the level's yearly step: {drift:.0f}")

levels = model.smooth(flow).states
print(f"level in 1970: {levels.mean[-1, 0]:.0f} ± {levels.variance[-1, 0] ** 0.5:.0f}")
