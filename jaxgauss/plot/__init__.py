"""Gaussians and mixtures on matplotlib axes. Needs the `plot` extra."""

from jaxgauss.extras import needs

with needs("plot"):
    from jaxgauss.plot.figures import contours, ellipses, grid

__all__ = ["contours", "ellipses", "grid"]
