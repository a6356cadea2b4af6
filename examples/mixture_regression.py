"""Fit a curve by conditioning a mixture of (x, y) on x, and plot both."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxgauss as jg
from jaxgauss import plot

rng = np.random.default_rng(0)
x = 11 * rng.beta(2, 2, 500) - 5.5
table = pd.DataFrame({"x": x, "y": np.sin(x) + rng.normal(0, 0.3 + 0.02 * x)})

mixture = jg.fit_mixture(jax.random.key(0), table, 3, restarts=8).model
inputs = np.linspace(-5, 5, 200)
given = mixture.condition([0], inputs[:, None])  # 200 mixtures of y
curve, spread = given.mean[:, 0], np.sqrt(given.cov[:, 0, 0])

figure, axes = plt.subplots(1, 3, figsize=(10, 2.9), sharex=True, sharey=True, layout="constrained")
plot.ellipses(mixture.components, table, principal_axes=False, ax=axes[0])
plot.contours(mixture, table, probability=[0.5, 0.8, 0.95], ax=axes[1])
axes[2].scatter("x", "y", data=table, s=7, color="0.45", alpha=0.6, linewidths=0)
axes[2].fill_between(inputs, curve - 2 * spread, curve + 2 * spread, color="C3", alpha=0.2, lw=0)
axes[2].plot(inputs, curve, color="C3")
for ax, title in zip(axes, ["Components", "Density", "y given x"], strict=True):
    ax.set(title=title, xlabel="x", xlim=(-6, 6), ylim=(-2.2, 2.2))
    ax.spines[["top", "right"]].set_visible(False)
    ax.label_outer()
figure.savefig("mixture_regression.png", dpi=85)
print("wrote mixture_regression.png")
