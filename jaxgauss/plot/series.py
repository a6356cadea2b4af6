"""A series of Gaussians, as a line in a band."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from scipy.special import ndtri

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.plot.figures import LITERAL, shares_of


def band(
    states: Gaussian,
    data: Any = None,
    *,
    coordinate: int | str = 0,
    probability: float | Sequence[float] = 0.95,
    times: Any = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean of one coordinate over time, in a band that holds each `probability`.

    Args:
        states: Of batch shape (..., T), such as a smoother's or `fit_rolling`'s. Each series gets a
            line, with a gap where a state is NaN.
        data: Numbers (T,) to scatter on top, or a table (T, k) that has this coordinate.
        coordinate: By position or by name.
        times: The T places on the horizontal axis, which may be datetimes.
        color: One colour for all, in place of one for each series.
        ax: Where to draw. The default is pyplot's current axes.
    """
    if not isinstance(states, Gaussian) or not states.batch_shape:
        raise TypeError(f"states must be a Gaussian of batch shape (..., T), but is {states!r}")
    (index,), count = (
        checks.coordinates([coordinate], states.dim, states.columns),
        states.batch_shape[-1],
    )
    times, name = (
        np.arange(count) if times is None else np.asarray(times),
        states.columns and states.columns[index],
    )
    if times.shape != (count,):
        raise ValueError(f"times must have shape ({count},), but has shape {times.shape}")
    points, widths = _points(data, index, name, count), ndtri(0.5 + shares_of(probability) / 2)
    means, variances = (checks.fetched(a)[..., index] for a in (states.mean, states.variance))
    ax = pyplot.gca() if ax is None else ax
    for number, place in enumerate(np.ndindex(states.batch_shape[:-1])):
        mean, deviation = means[place], np.sqrt(variances[place])
        shade = f"C{number}" if color is None else color
        for width in widths:
            edges = mean - width * deviation, mean + width * deviation
            ax.fill_between(times, *edges, color=shade, alpha=0.2, linewidth=0)
        ax.plot(times, mean, color=shade)
    if points is not None:
        ax.scatter(times, points, s=7, color="0.3", linewidths=0, rasterized=count > 10_000)
    if name is not None:
        ax.set_ylabel(str(name), **LITERAL)
    return ax


def _points(data: Any, index: int, name: Any, count: int) -> np.ndarray | None:
    if data is None:
        return None
    table, columns = checks.fetched(checks.as_array("data", data)), frames.columns(data) or ()
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim == 2 and len(table) == count:
        index = columns.index(name) if name in columns else index * (table.shape[1] > 1)
        if index < table.shape[1]:
            return table[:, index]
    raise ValueError(
        f"data must have shape ({count},), or ({count}, k) with a column for this coordinate, but"
        f" has shape {table.shape}"
    )
