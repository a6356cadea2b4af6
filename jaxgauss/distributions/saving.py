"""Rebuilding a Gaussian's mean and covariance from its public arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.covariances import Covariance
from jaxgauss.distributions import construction, parameters
from jaxgauss.engine import buffers

_KINDS: dict[str, tuple[Callable[..., tuple[Array, Covariance]], tuple[str, ...]]] = {
    "full": (partial(parameters.from_matrix, "lower"), ("mean", "lower")),
    "diagonal": (partial(parameters.from_variance, isotropic=False), ("mean", "variance")),
    "isotropic": (partial(parameters.from_variance, isotropic=True), ("mean", "variance")),
    "low_rank": (parameters.from_loadings, ("mean", "variance", "loadings")),
}


@partial(buffers.jit, static_argnums=0)
def _unchecked(kind: str, values: list[Array]) -> tuple[Array, Covariance]:
    return _KINDS[kind][0](*values)


def restore(cls: Any, kind: Any, arrays: dict[str, Any]) -> Any:
    # NumPy stores a string as an array without axes.
    kind = kind.item() if isinstance(kind, np.ndarray) and not kind.ndim else kind
    checks.option("kind", kind, tuple(_KINDS))
    names = _KINDS[kind][1]
    if set(arrays) != set(names):
        raise TypeError(
            f"a Gaussian of kind {kind!r} has the parameters {', '.join(names)},"
            f" but got {', '.join(arrays) or 'none'}"
        )
    labels = ("mean", kind) if kind == "isotropic" else names
    given = {label: arrays[name] for label, name in zip(labels, names, strict=True)}
    return construction.built(cls, partial(_keeping_failures, kind), **given)


def _keeping_failures(kind: str, *arrays: Any) -> tuple[Array, Covariance]:
    factory, names = _KINDS[kind]
    values = checks.as_floats(**dict(zip(names, arrays, strict=True)))
    if checks.is_traced(values) or not any(np.isnan(np.asarray(a)).any() for a in values[1:]):
        return factory(*values)
    # NaN marks a member that had failed before it was saved. Every other fault still raises.
    factory(*(np.where(np.isnan(a), 0, a) for a in map(np.asarray, values)))
    return _unchecked(kind, values)
