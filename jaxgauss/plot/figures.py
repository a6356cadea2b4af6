"""Ellipses, contours and grids of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from jaxgauss import checks
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.plot.plane import Member, project, texts
from jaxgauss.plot.shapes import draw_contours, draw_ellipses

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Names come from users' tables, where a dollar sign is a dollar sign."""


def ellipses(
    model: Gaussian | Mixture,
    data: Any = None,
    *,
    coordinates: Sequence[int | str] = (0, 1),
    probability: float | Sequence[float] = (0.5, 0.95),
    principal_axes: bool = True,
    labels: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the ellipses of every Gaussian in a batch, or of a mixture's components, on one axes.

    A singular Gaussian is a segment or a point, and a failed fit is left out.

    Args:
        data: Rows (..., n, p) to scatter underneath. A data frame is matched to the model's
            `columns`, or names the coordinates if the model has none.
        coordinates: The two to show, by position or by name. The picture is of their marginal.
        probability: What each ellipse holds of that marginal.
        principal_axes: Also draw its principal axes.
        labels: The names of all p coordinates.
        names: Text to put at each member of the batch.
        color: One colour for all, in place of one for each member.
        ax: Where to draw. The default is pyplot's current axes.
    """
    plane, shares = project(model, data, coordinates, labels), shares_of(probability)
    names = texts("names", names, len(plane.members))
    ax = _prepared(ax, plane.points, plane.labels)
    for index, member in enumerate(plane.members):
        shade = f"C{index}" if color is None else color
        draw_ellipses(ax, member, shares, shade, principal_axes)
        for mean in member.means if names else []:
            ax.annotate(names[index], mean, (4, 4), textcoords="offset points", **LITERAL)
    ax.autoscale_view()
    return ax


def contours(
    model: Gaussian | Mixture,
    data: Any = None,
    *,
    coordinates: Sequence[int | str] = (0, 1),
    probability: float | Sequence[float] = (0.25, 0.5, 0.75, 0.95),
    labels: Sequence[str] | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the density's contours around the smallest regions that hold each `probability`.

    The arguments are those of `ellipses`. A component that is singular, or nearly so, is drawn as
    its own ellipses, and the contours are those of the others.
    """
    plane, shares = project(model, data, coordinates, labels), shares_of(probability)
    ax = _prepared(ax, plane.points, plane.labels)
    for index, member in enumerate(plane.members):
        draw_contours(ax, member, shares, f"C{index}" if color is None else color)
    ax.autoscale_view()
    return ax


def grid(
    model: Gaussian | Mixture,
    data: Any = None,
    *,
    groups: Any = None,
    coordinates: Sequence[int | str] = (0, 1),
    probability: float | Sequence[float] = (0.5, 0.95),
    labels: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    color: Any = "C0",
    columns: int | None = None,
    share: bool = False,
) -> np.ndarray:
    """Draw each member of a batch in a panel of a new figure, and return the axes, (members,).

    A Gaussian is drawn as by `ellipses`, which has the other arguments, and a mixture as by
    `contours`. The panel of a failed fit says so.

    Args:
        data: Datasets (..., n, p) that broadcast against the batch, or one table with `groups`.
        groups: The member that each row of the table belongs to, as given to `fit_groups`.
        names: The panels' titles. The default is their batch positions.
        columns: Panels in a row.
        share: Give all panels the same limits.
    """
    plane, shares = project(model, data, coordinates, labels), shares_of(probability)
    shape, count = model.batch_shape, len(plane.members)
    names = texts("names", names, count) or [", ".join(map(str, i)) for i in np.ndindex(shape)]
    datasets = _datasets(plane.points, groups, shape)
    columns = math.ceil(math.sqrt(count)) if columns is None else columns
    columns = checks.whole_number("columns", columns, 1)
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(2.4 * columns + 0.4, 2.2 * rows + 0.4), layout="constrained")
    axes: list[Axes] = []
    for member, points, name in zip(plane.members, datasets, names, strict=True):
        first = axes[0] if share and axes else None
        axes.append(figure.add_subplot(rows, columns, len(axes) + 1, sharex=first, sharey=first))
        _panel(_prepared(axes[-1], points, []), member, shares, color, isinstance(model, Mixture))
        axes[-1].set_title(name, fontsize="medium", **LITERAL)
    figure.supxlabel(plane.labels[0], fontsize="medium", **LITERAL)
    figure.supylabel(plane.labels[1], fontsize="medium", **LITERAL)
    return np.array(axes)


def _panel(ax: Axes, member: Member, shares: np.ndarray, color: Any, mixed: bool) -> None:
    if not len(member.means):
        ax.text(0.5, 0.5, "no fit", ha="center", va="center", transform=ax.transAxes)
    elif mixed:
        draw_contours(ax, member, shares, color)
    else:
        draw_ellipses(ax, member, shares, color, principal_axes=True)
    ax.autoscale_view()


def _datasets(points: np.ndarray | None, groups: Any, shape: tuple[int, ...]) -> list[Any]:
    count = math.prod(shape)
    if groups is not None:
        groups = np.asarray(groups)
        if points is None or points.shape != (groups.size, 2) or groups.dtype.kind not in "iub":
            raise ValueError("groups must hold one integer for each row of data, a table (n, p)")
        return [points[groups.ravel() == index] for index in range(count)]
    if points is None:
        return [None] * count
    if checks.batch_shape(model=shape, data=points.shape[:-2]) != shape:
        raise ValueError(f"data has the batch shape {points.shape[:-2]}, but the model {shape}")
    points = np.broadcast_to(points, shape + points.shape[-2:])
    return [points[index] for index in np.ndindex(shape)]


def shares_of(probability: Any) -> np.ndarray:
    shares = np.unique(np.asarray(checks.as_array("probability", probability), float))
    if not shares.size or not ((shares > 0) & (shares < 1)).all():
        raise ValueError(f"probability must lie strictly between 0 and 1, but is {probability!r}")
    return shares


def _prepared(ax: Axes | None, points: np.ndarray | None, labels: list[str]) -> Axes:
    """The axes, with the data and the labels on them."""
    ax = pyplot.gca() if ax is None else ax
    if points is not None:
        x, y = points.reshape(-1, 2).T
        # A vector file would hold every one of many points.
        ax.scatter(x, y, s=7, color="0.45", alpha=0.6, linewidths=0, rasterized=len(x) > 10_000)
    if labels:
        ax.set_xlabel(labels[0], **LITERAL)
        ax.set_ylabel(labels[1], **LITERAL)
    return ax
