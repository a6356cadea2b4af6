"""Bayesian linear regression on the diabetes data, with the prior's width chosen by evidence."""

import numpy as np
from sklearn.datasets import load_diabetes

import jaxgauss as jg

x, y = load_diabetes(return_X_y=True)  # the columns of x are centred
noise = 54.0**2
regression = jg.LinearGaussian(x, jg.Gaussian.isotropic(np.full(len(y), y.mean()), noise))

# A batch of priors gives a batch of posteriors.
widths = np.geomspace(10, 10_000, 61)
posteriors, log_evidence = regression.posterior(jg.Gaussian.isotropic(np.zeros(10), widths**2), y)
best = int(log_evidence.argmax())
coefficients = posteriors[best]

patient = jg.LinearGaussian(x[:1], jg.Gaussian.isotropic([y.mean()], noise)).predict(coefficients)
print(f"prior standard deviation: {widths[best]:.0f}")
print(f"first patient: {patient.mean[0]:.0f} +/- {patient.variance[0] ** 0.5:.0f} (seen: {y[0]})")
