"""The maximum-likelihood variance of n rows is (n - 1) / n of the true one, on average."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxgauss as jg

truth = jg.Gaussian.isotropic([0], 1)
x = truth.sample(jax.random.key(0), (1_000_000, 12))  # a million datasets of 12 rows

sizes = np.arange(3, 13)
likeliest, corrected = np.zeros((2, len(sizes)))
for i, n in enumerate(sizes):
    # Weights of zero drop the other rows and keep the shape, so nothing is compiled again.
    moments = jg.Moments.from_data(x, np.arange(12) < n)
    likeliest[i] = moments.fit().model.variance.mean()
    corrected[i] = moments.fit(ddof=1).model.variance.mean()

figure, ax = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
ax.plot(sizes, corrected, "s", label="ddof=1")
ax.plot(sizes, likeliest, "o", label="maximum likelihood")
ax.plot(sizes, (sizes - 1) / sizes, color="0.5", zorder=1, label="(n - 1) / n")
ax.set(xlabel="rows in a dataset, n", ylabel="mean estimate of a variance of 1")
ax.legend()
figure.savefig("variance_bias.png")
print("wrote variance_bias.png")
