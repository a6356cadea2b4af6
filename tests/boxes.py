"""Log-probabilities of boxes in float64, by SciPy and one-dimensional quadrature."""

import numpy as np
from scipy import special, stats

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2


@np.errstate(all="ignore")
def log_interval(low, high, width):
    """Under the standard normal. The width is given apart, since narrow limits do not hold it."""
    low, high, width = np.broadcast_arrays(low, high, width)
    mirrored = low > -high
    low, high = np.where(mirrored, -high, low), np.where(mirrored, -low, high)
    top = special.log_ndtr(high)
    result = top + np.log1p(-np.exp(special.log_ndtr(low) - top))
    narrow = width * (1 + abs(high)) < 1
    depth = width[narrow][:, None] * _NODES
    mean = np.exp(depth * (high[narrow][:, None] - depth / 2)) @ _WEIGHTS
    result = np.array(result)
    result[narrow] = stats.norm.logpdf(high[narrow]) + np.log(width[narrow] * mean)
    return result


def log_one_factor(weights, noise, low, high, start=-1e5, end=1e5):
    """For y = weights · t + noise · e and start < t < end, in pieces that resolve every step."""
    weights, noise, low, high = map(np.float64, (weights, noise, low, high))

    def integrand(t):
        shift = weights * t[..., None]
        given = log_interval((low - shift) / noise, (high - shift) / noise, (high - low) / noise)
        return given.sum(-1) + stats.norm.logpdf(t)

    start, end = max(float(start), -1e5), min(float(end), 1e5)
    around = start, end
    for _ in range(24):
        grid = np.linspace(*around, 11)
        best = integrand(grid).argmax()
        around = grid[max(best - 1, 0)], grid[min(best + 1, 10)]
    offsets = np.r_[2.0 ** np.arange(-30, 0), np.arange(1, 13)]
    sharp = noise < 0.3 * abs(weights)
    steps = (np.r_[low[sharp], high[sharp]] + np.tile(noise[sharp], 2) * np.c_[-9:10]).T
    steps = steps / np.tile(weights[sharp], 2)[:, None]
    cuts = np.r_[around[0] + offsets, around[0] - offsets, steps.ravel()]
    cuts = np.unique(cuts.clip(max(start, around[0] - 12), min(end, around[0] + 12)))
    lengths = np.diff(cuts)[:, None]
    return special.logsumexp(integrand(cuts[:-1, None] + lengths * _NODES), b=lengths * _WEIGHTS)


def log_pair(cosine, sine, low, high):
    """For the factor [[1, 0], [cosine, sine]]."""
    return log_one_factor([cosine], [sine], low[1:], high[1:], low[0], high[0])


@np.errstate(all="ignore")
def log_polygon(rows, low, high):
    """For y = rows · z with z in the plane, by sections at every z₀ between the corners."""
    rows, low, high = map(np.float64, (rows, low, high))
    ends = np.sort([low / rows[:, 1], high / rows[:, 1]], axis=0)
    slopes = rows[:, 0] / rows[:, 1]

    def integrand(t):
        foot, top = (
            (ends[0] - slopes * t[..., None]).max(-1),
            (ends[1] - slopes * t[..., None]).min(-1),
        )
        return np.where(top > foot, log_interval(foot, top, top - foot), -np.inf) - t**2 / 2

    both = np.tile(slopes, 2)
    corners = (ends.ravel() - ends.ravel()[:, None]) / (both - both[:, None])
    feet = ends.ravel() * both / (1 + both**2)
    cuts = np.unique(np.r_[corners[abs(corners) < 1e4], feet[np.isfinite(feet)], -1e4, 0, 1e4])
    heights = integrand(cuts[:-1, None] + np.diff(cuts)[:, None] * np.r_[1e-9, 1 - 1e-9])
    best = np.c_[cuts[:-1], cuts[1:]].ravel()[heights.argmax()]
    offsets = 2.0 ** np.arange(-30, 5, 0.5)
    cuts = np.unique(np.r_[cuts, best + offsets, best - offsets])
    lengths = np.diff(cuts)[:, None]
    logs = integrand(cuts[:-1, None] + lengths * _NODES)
    return special.logsumexp(logs, b=lengths * _WEIGHTS) - np.log(2 * np.pi) / 2
