"""Gaussians and mixtures on matplotlib axes. Needs the `plot` extra."""

from jaxgauss.extras import needs

with needs("plot"):
    from jaxgauss.plot.figures import contours, ellipses, grid
    from jaxgauss.plot.series import band

__all__ = ["band", "contours", "ellipses", "grid"]
