"""Drawing one member of a batch."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Ellipse
from scipy import special, stats

from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.plot.plane import Member

_STEPS = 160
_THINNEST = 0.02
"""The least √(1 - correlation²) that a grid of that many steps can follow."""


def radius(probability: Any) -> Any:
    """The Mahalanobis distance within which a Gaussian in the plane has that probability."""
    return np.sqrt(-2 * np.log1p(-probability))


def draw_ellipses(
    ax: Axes, member: Member, probability: np.ndarray, color: Any, principal_axes: bool
) -> None:
    for mean, lower in zip(member.means, member.lowers, strict=True):
        directions, deviations, _ = np.linalg.svd(lower)
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        style = {"angle": angle, "ec": color, "fc": to_rgba(color, 0.1), "lw": 1.3, "zorder": 2}
        for reach in radius(probability):
            ax.add_patch(Ellipse(mean, *(2 * reach * deviations), **style))
        if principal_axes:
            for tip in (radius(probability.max()) * directions * deviations).T:
                ax.plot(*np.transpose([mean - tip, mean + tip]), color=color, linewidth=0.7)
        ax.plot(*mean, marker="o", markersize=3, color=color)


def draw_contours(ax: Axes, member: Member, probability: np.ndarray, color: Any) -> None:
    # A lone Gaussian's contours are its ellipses, and a singular one has nothing else to show.
    lowers = member.lowers
    broad = (lowers[:, 0, 0] > 0) & (lowers[:, 1, 1] > _THINNEST * np.hypot(*lowers[:, 1].T))
    broad &= broad.sum() > 1
    draw_ellipses(ax, member.only(~broad), probability, color, principal_axes=False)
    if not broad.any():
        return
    weights, means, lowers = member.only(broad)
    deviations, reach = np.linalg.norm(lowers, axis=2), radius(probability.max()) + 1.5
    # Each component brings its own grid lines, so that a narrow one is not stepped over.
    steps = np.linspace(-reach, reach, max(2 * _STEPS // len(means), 24))[:, None, None]
    lines = np.sort((means + steps * deviations).reshape(-1, 2), axis=0)
    mesh = np.stack(np.meshgrid(*lines.T), axis=-1)
    # Float32 cannot hold the grid around narrow components that lie far apart.
    with jax.enable_x64():
        mixture = Mixture.from_weights(weights, Gaussian.from_cholesky(means, lowers))
        density, levels = np.asarray(mixture.log_prob(mesh)), _levels(mixture, probability)
    shades = [to_rgba(color, 1 - 0.9 ** (i + 1)) for i in range(len(levels))]
    # The grid sets the axes' limits, so it is cut back to the outermost contour.
    rows, columns = np.nonzero(density >= min(levels[0], density.max()))
    box = tuple(slice(max(a.min() - 1, 0), a.max() + 2) for a in (rows, columns))
    surface = mesh[box][..., 0], mesh[box][..., 1], np.maximum(density[box], levels[0] - 100)
    top = max(density.max(), levels[-1]) + 1
    filled = ax.contourf(*surface, levels=[*levels, top], colors=shades, zorder=2)
    drawn = ax.contour(*surface, levels=levels, colors=[color], linewidths=1, linestyles="solid")
    ax.plot(*means.T, "o", markersize=3, color=color)
    for artist in filled, drawn:
        artist.sticky_edges.x.clear()
        artist.sticky_edges.y.clear()


def _levels(mixture: Mixture, probability: np.ndarray) -> np.ndarray:
    """The log-densities above which the mixture has each probability, in rising order."""
    white = special.ndtri(stats.qmc.Halton(2, scramble=False).random(4097)[1:])
    parts = mixture.components
    points = np.asarray(parts.mean)[:, None] + white @ np.asarray(parts.cholesky).mT
    scores = np.asarray(mixture.log_prob(points), float)
    mass = np.broadcast_to(np.asarray(mixture.weights, float)[:, None], scores.shape)
    return np.unique(np.quantile(scores, 1 - probability, weights=mass, method="inverted_cdf"))
