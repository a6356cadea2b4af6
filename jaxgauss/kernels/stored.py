"""`layout.fenced` for code that is differentiated as it stands."""

from typing import Any

import jax
from jax import Array

from jaxgauss.kernels.layout import fenced


@jax.custom_jvp
def stored(a: Array) -> Array:
    return fenced(a)


@stored.defjvp
def _stored_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # On older JAX the fence is a loop that reverse mode cannot pass, so derivatives go without it.
    return primals[0], tangents[0]
