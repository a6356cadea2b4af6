"""Independent coordinates of one variance."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.covariances.diagonal import Independent


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Isotropic(Independent):
    """Σ = scale² I of order `size`, with one `scale` for each batch position."""

    name = "isotropic"
    scale: Array
    size: int = field(metadata={"static": True})

    def parameters(self) -> dict[str, Array]:
        return {"variance": self.scale**2}

    def deviation(self) -> Array:
        return jnp.broadcast_to(abs(self.scale)[..., None], (*self.scale.shape, self.size))

    def take(self, kept: tuple[int, ...]) -> "Isotropic":
        return Isotropic(self.scale, len(kept))
