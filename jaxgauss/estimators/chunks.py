"""Reading the chunks of a stream, which must all be rows of the same columns."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxgauss import checks
from jaxgauss.checks import frames
from jaxgauss.estimators import inputs
from jaxgauss.estimators.inputs import Table


def _split(chunk: Any, size: int | None) -> tuple[Any, Any]:
    """The rows and the weights. `size` is the number of columns, once that is known."""
    if not (isinstance(chunk, tuple | list) and len(chunk) == 2):
        return chunk, None
    x, weights = chunk
    if (
        weights is None
        or checks.as_array("x", x).shape != checks.as_array("weights", weights).shape
    ):
        return x, weights
    # Two arrays of one shape are two rows, or one column and its weights.
    if isinstance(x, list | tuple) or checks.as_array("x", x).ndim != 1 or size not in (None, 1):
        return chunk, None
    if isinstance(chunk, list) and size is None:
        raise ValueError(
            "a list of two vectors may be two rows, or one column and its weights; stack the rows"
            " into one array, or pass the tuple (column, weights)"
        )
    return x, weights


def _may_be_a_row(x: Any) -> bool:
    """Whether `x` is a vector, other than a series that is plainly a column."""
    if frames.wrapped(x) is not None:
        return not frames.is_frame(frames.wrapped(x)) and bool(frames.columns(x, point=True))
    return checks.as_array("x", x).ndim == 1


def tables(chunks: Iterable[Any]) -> Iterator[Table]:
    shape, columns, lengths, index, x = None, None, set(), 0, None
    for index, chunk in enumerate(chunks):
        x, weights = _split(chunk, shape[-1] if shape else None)
        table = inputs.table(x, weights)
        shape, columns = shape or table.shape, columns or table.columns
        if table.columns not in (None, columns):
            raise ValueError(
                f"chunk {index} has the columns {frames.listed(table.columns)}, but those before"
                f" it have {frames.listed(columns or ())}"
            )
        if table.shape != shape:
            raise ValueError(
                f"chunks may differ only in their number of rows, but chunk {index} has shape"
                f" {table.x.shape}, and the first has batch shape {shape[:-1]} and p = {shape[-1]}"
            )
        if len(lengths) < 2:
            lengths.add(
                len(table.x) if shape == (1,) and weights is None and _may_be_a_row(x) else 1
            )
        yield table._replace(columns=columns)
    if (
        len(lengths) == 1
        and (length := lengths.pop()) > 1
        and (index or isinstance(x, list | tuple))
    ):
        raise ValueError(
            f"every chunk is a vector of length {length:,}, so they may be single rows or pieces of"
            " one column; give each the shape (n, p), as row[None] or column[:, None]"
        )
