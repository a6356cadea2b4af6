"""Turning what users pass into arrays, and saying clearly what is wrong with it."""

from jaxgauss.checks.arrays import as_array, as_floats, cast, float_type, is_traced
from jaxgauss.checks.faults import fetched, positions, refuse
from jaxgauss.checks.options import (
    CoordinateError,
    axis_names,
    coordinates,
    option,
    sample_shape,
    whole_number,
)
from jaxgauss.checks.points import as_mask, in_order
from jaxgauss.checks.shapes import as_vector, batch_shape, map_rows, square_size

__all__ = [
    "CoordinateError",
    "as_array",
    "as_floats",
    "as_mask",
    "as_vector",
    "axis_names",
    "batch_shape",
    "cast",
    "coordinates",
    "fetched",
    "float_type",
    "in_order",
    "is_traced",
    "map_rows",
    "option",
    "positions",
    "refuse",
    "sample_shape",
    "square_size",
    "whole_number",
]
