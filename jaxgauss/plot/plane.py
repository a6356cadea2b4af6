"""A model and its data, cut down to the two coordinates of a picture."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture

_MOST_MEMBERS = 400


class Member(NamedTuple):
    """k components in the plane, in float64. A Gaussian has k = 1, and a failed fit k = 0."""

    weights: np.ndarray
    means: np.ndarray
    lowers: np.ndarray

    def only(self, kept: np.ndarray) -> "Member":
        return Member(*(part[kept] for part in self))


class Plane(NamedTuple):
    members: list[Member]
    """The batch, flattened."""
    points: np.ndarray | None
    """(..., n, 2)."""
    labels: list[str]


def project(model: Any, data: Any, coordinates: Any, labels: Any) -> Plane:
    if not isinstance(model, Gaussian | Mixture):
        raise TypeError(
            f"model must be a Gaussian or a Mixture, such as fit.model, not {type(model).__name__}"
        )
    if model.dim < 2:
        raise ValueError("a plot needs two coordinates, but the model has only one")
    count = math.prod(model.batch_shape)
    if not 0 < count <= _MOST_MEMBERS:
        raise ValueError(
            f"a plot holds 1 to {_MOST_MEMBERS} members, but the batch shape is"
            f" {model.batch_shape}; index the batch first"
        )
    points = None
    if data is not None:
        points = np.asarray(checks.in_order("data", data, model.columns, point=False))
    if points is not None and (points.ndim < 2 or points.shape[-1] != model.dim):
        raise ValueError(f"data must have shape (..., n, {model.dim}), not {points.shape}")
    columns = model.columns or frames.columns(data) or ()
    names = texts("labels", labels, model.dim) or [str(name) for name in columns]
    pair = _pair(coordinates, [[str(name) for name in columns], names], model.dim)
    return Plane(
        _members(model.marginal(pair), count),
        None if points is None else points[..., pair],
        [names[index] if names else f"coordinate {index}" for index in pair],
    )


def texts(name: str, values: Any, count: int) -> list[str]:
    if values is None:
        return []
    values = [values] if isinstance(values, str) else [str(value) for value in values]
    if len(values) != count:
        raise ValueError(f"{name} must have {count} entries, but has {len(values)}")
    return values


def _pair(coordinates: Any, namings: list[list[str]], size: int) -> list[int]:
    def position(name: str) -> int:
        for names in namings:
            if name in names:
                return names.index(name)
        raise ValueError(f"no coordinate is named {name!r}; the names are {namings[-1]}")

    if np.shape(coordinates) != (2,):
        raise ValueError(f"coordinates must be two positions or names, not {coordinates!r}")
    chosen = [position(entry) if isinstance(entry, str) else entry for entry in coordinates]
    return list(checks.coordinates(chosen, size))


def _members(model: Gaussian | Mixture, count: int) -> list[Member]:
    if isinstance(model, Mixture):
        weights, parts = model.weights, model.components
    else:
        weights, parts = np.ones(count), model
    weights = np.asarray(weights, float).reshape(count, -1)
    means = np.asarray(parts.mean, float).reshape(count, -1, 2)
    lowers = np.asarray(parts.cholesky, float).reshape(count, -1, 2, 2)
    drawn = (weights > 0) & np.isfinite(means).all(2) & np.isfinite(lowers).all((2, 3))
    return [Member(weights[i], means[i], lowers[i]).only(drawn[i]) for i in range(count)]
