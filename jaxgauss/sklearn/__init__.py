"""A scikit-learn estimator for Gaussian mixtures. Needs the `sklearn` extra."""

from jaxgauss.extras import needs

with needs("sklearn"):
    from jaxgauss.sklearn.estimator import GaussianMixture

__all__ = ["GaussianMixture"]
