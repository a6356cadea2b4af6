"""Fitting data that arrive in pieces."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxgauss import checks
from jaxgauss.checks.narrowing import is_wider
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.estimators.chunks import tables
from jaxgauss.estimators.inputs import Table
from jaxgauss.estimators.moments import Moments, check_one_pass, fit_moments, of_table
from jaxgauss.estimators.options import checked
from jaxgauss.estimators.result import Fit, reported
from jaxgauss.host import aligned

_PIECE_NUMBERS = 2**21
_PIECE_ROWS = 64
_SHRINK = 16


class _Pieces:
    """Repacks rows into pieces of one length, so that their lengths cost no compiling."""

    def __init__(self, batch: tuple[int, ...], size: int) -> None:
        length = max(_PIECE_NUMBERS // max(math.prod(batch) * size, 1), _PIECE_ROWS)
        self.shape, self.filled = (*batch, length, size), 0
        self.x, self.dtype = np.empty(0), np.dtype(np.float32)
        self.weights: np.ndarray | None = None

    def add(self, table: Table) -> Iterator[Table]:
        x, dtype = np.asarray(table.x), table.dtype
        weights = None if table.weights is None else np.asarray(table.weights)
        stored = np.float64 if is_wider(x, np.dtype(np.float32)) else dtype
        if self.filled and (self.x.dtype, self.dtype) != (stored, dtype):
            yield self.flush()
        start, length = 0, self.shape[-2]
        while start < x.shape[-2]:
            if not self.filled:
                # A fresh one each time: the device may still be reading the last.
                self.x, self.weights, self.dtype = (
                    aligned(self.shape, np.dtype(stored)),
                    None,
                    dtype,
                )
            count = min(x.shape[-2] - start, length - self.filled)
            source, target = slice(start, start + count), slice(self.filled, self.filled + count)
            self.x[..., target, :] = x[..., source, :]
            if weights is not None:
                self._weights()[..., target] = weights[..., source]
            start, self.filled = start + count, self.filled + count
            if self.filled == length:
                yield self.flush()

    def _weights(self) -> np.ndarray:
        if self.weights is None:
            self.weights = np.ones(self.shape[:-1])
        return self.weights

    def flush(self, *, only: bool = False) -> Table:
        """The `only` piece of a short stream takes one of a few shorter lengths."""
        filled, length, self.filled = self.filled, self.shape[-2], 0
        while only and length >= _SHRINK * max(filled, _PIECE_ROWS):
            length //= _SHRINK
        if filled < length:
            self.x[..., filled:length, :] = self._weights()[..., filled:length] = 0
        weights = None if self.weights is None else self.weights[..., :length]
        return Table(self.x[..., :length, :], weights, self.dtype, None)


def fit_stream(
    chunks: Any,
    *,
    progress: bool = False,
    covariance: str = "full",
    ddof: Any = 0,
    mean: Any = None,
    shrinkage: Any = None,
    missing: str = "flag",
    rank: int | None = None,
    max_iter: int = 10_000,
    tol: float | None = None,
) -> Fit[Gaussian]:
    """Fit the rows of all `chunks` together, holding only a few megabytes of them at a time.

    `chunks` is any iterable of arrays or data frames (..., n, p), or of (rows, weights) pairs, with
    any n. One array, such as a `numpy.memmap`, is read piece by piece. `progress` shows a bar. The
    other options are those of `fit`, except `missing="em"` and `shrinkage="ledoit_wolf"`.
    """
    check_one_pass(missing, shrinkage)
    chunks = [chunks] if hasattr(chunks, "shape") else chunks
    total = pieces = settings = columns = None

    def absorb(table: Table) -> None:
        nonlocal total
        part = of_table(table, covariance, missing)
        # The device works on this piece while the next is read. Waiting for the one before keeps
        # pieces from queueing up in memory.
        total = part if total is None else jax.block_until_ready(total).merge(part)

    with tqdm(unit=" rows", unit_scale=True, disable=not progress) as bar:
        for table in tables(chunks):
            columns = table.columns
            if pieces is None:
                settings = checked(
                    table.shape,
                    table.dtype,
                    columns,
                    covariance=covariance,
                    ddof=ddof,
                    mean=mean,
                    shrinkage=shrinkage,
                    rank=rank,
                    missing=missing,
                    max_iter=max_iter,
                    tol=tol,
                )
                pieces = _Pieces(table.shape[:-1], table.shape[-1])
            if checks.is_traced(table.x, table.weights):
                absorb(table)
                continue
            for piece in pieces.add(table):
                absorb(piece)
                bar.update(int(piece.x.shape[-2]))
        if pieces is None or settings is None:
            raise ValueError("chunks is empty, so the number of columns is unknown")
        if pieces.filled:
            bar.update(pieces.filled)
            absorb(pieces.flush(only=total is None))
    if total is None:
        empty = np.zeros((*pieces.shape[:-2], 0, pieces.shape[-1]))
        total = Moments.from_data(empty, covariance=covariance)
    return reported(*fit_moments(replace(total, columns=columns), settings))
