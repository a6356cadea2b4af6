"""Rebuilding a Gaussian's mean and covariance from its public arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances import Covariance
from jaxgauss.distributions import parameters

_KINDS: dict[str, tuple[Callable[..., tuple[Array, Covariance]], tuple[str, ...]]] = {
    "full": (partial(parameters.from_matrix, "lower"), ("mean", "lower")),
    "diagonal": (partial(parameters.from_variance, isotropic=False), ("mean", "variance")),
    "isotropic": (partial(parameters.from_variance, isotropic=True), ("mean", "variance")),
    "low_rank": (parameters.from_loadings, ("mean", "variance", "loadings")),
}


@partial(jax.jit, static_argnums=0)
def _unchecked(kind: str, values: list[Array]) -> tuple[Array, Covariance]:
    return _KINDS[kind][0](*values)


def restore(kind: Any, arrays: dict[str, Any]) -> tuple[Array, Covariance]:
    # NumPy stores a string as an array without axes.
    kind = kind.item() if isinstance(kind, np.ndarray) and not kind.ndim else kind
    checks.option("kind", kind, tuple(_KINDS))
    factory, names = _KINDS[kind]
    if set(arrays) != set(names):
        raise TypeError(
            f"a Gaussian of kind {kind!r} has the parameters {', '.join(names)},"
            f" but got {', '.join(arrays) or 'none'}"
        )
    values = checks.as_floats(**{name: arrays[name] for name in names})
    if checks.is_traced(values) or not any(np.isnan(np.asarray(a)).any() for a in values[1:]):
        return factory(*values)
    # NaN marks a member that had failed before it was saved. Every other fault still raises.
    factory(*(np.where(np.isnan(a), 0, a) for a in map(np.asarray, values)))
    return _unchecked(kind, values)
