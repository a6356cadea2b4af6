"""A scikit-learn estimator on `fit_mixture`. Needs the `sklearn` extra."""

from jaxgauss.extras import needs

with needs("sklearn"):
    from jaxgauss.sklearn.estimator import GaussianMixture

__all__ = ["GaussianMixture"]
