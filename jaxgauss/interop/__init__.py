"""Conversion to and from SciPy's and NumPyro's distributions. Each needs the extra of its name."""

from typing import Any

from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.extras import needs

__all__ = ["from_numpyro", "from_scipy", "to_numpyro", "to_scipy"]


def to_numpyro(model: Gaussian | Mixture, *, native: bool = False) -> Any:
    """A NumPyro distribution with the model's batch shape and the event shape (p,).

    It scores and samples with this library's kernels. With `native` it is one of NumPyro's own
    classes instead: `MultivariateNormal`, `LowRankMultivariateNormal`, an `Independent` `Normal`,
    or a `MixtureSameFamily` of those.
    """
    with needs("numpyro"):
        from jaxgauss.interop import with_numpyro

    if not isinstance(model, Gaussian | Mixture):
        raise TypeError(
            f"model must be a Gaussian or a Mixture, such as fit.model, not {type(model).__name__}"
        )
    return with_numpyro.native(model) if native else with_numpyro.Adapter(model)


def from_numpyro(distribution: Any) -> Gaussian | Mixture:
    """The model behind anything that `to_numpyro` returns, also after `expand`.

    A plain `Normal` becomes a batch with p = 1. Call its `to_event(1)` first to make the last axis
    the coordinates.
    """
    with needs("numpyro"):
        from jaxgauss.interop import with_numpyro

    return with_numpyro.read(distribution)


def to_scipy(gaussian: Gaussian) -> Any:
    """A frozen `multivariate_normal` for one Gaussian, or for p = 1 a frozen `norm` of any batch.

    SciPy gets the covariance's factor, so it accepts one that is singular or badly scaled.
    """
    with needs("scipy"):
        from jaxgauss.interop import with_scipy

    return with_scipy.frozen(gaussian)


def from_scipy(distribution: Any) -> Gaussian:
    """The Gaussian of a frozen `multivariate_normal`, or the batch with p = 1 of a frozen `norm`.

    A diagonal covariance stays diagonal. Any other is factorised in float64, from its square root
    if it is a `Covariance` that holds one, before it is rounded to JAX's default type.
    """
    with needs("scipy"):
        from jaxgauss.interop import with_scipy

    return with_scipy.read(distribution)
