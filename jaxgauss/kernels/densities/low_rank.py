"""Squared distances under a diagonal plus a few factors, in O(p r) for each point."""

from jax import Array, lax

from jaxgauss.kernels.algebra.products import matmul
from jaxgauss.kernels.densities.density import explained
from jaxgauss.kernels.engine.primitive import run
from jaxgauss.kernels.routes import Route


def _distance_kernel(
    route: Route, scaled: Array, inverse: Array, spread: Array, x: Array, mean: Array
) -> list[Array]:
    common = matmul(x - mean, scaled / spread.mT)
    common = matmul(matmul(common, inverse.mT), inverse)
    # The residual of a least-squares fit: nothing cancels, and an error in `common` counts squared.
    misfit = (x - mean) * (1 / spread) - matmul(common, scaled.mT)
    distance = lax.optimization_barrier((misfit**2).sum(-1)) + (common**2).sum(-1)
    return [explained(distance, x, mean)[..., None]]


def distance(scaled: Array, inverse: Array, spread: Array, x: Array, mean: Array) -> Array:
    """Under D (I + V Vᵀ) D, with V `scaled`, D diag(spread) and the inverse factor of I + VᵀV."""
    matrices = [scaled, inverse, spread[..., None, :]]
    return run(_distance_kernel, matrices, [x, mean], [(1,)], size=scaled.shape[-1])[0][..., 0]
