"""Sobol's sequence, scrambled in one fixed way, in units of 2⁻³²."""

import functools
import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

_BITS = 32
BLOCK = 2**10
"""The points that are made together."""
_INITIAL = (
    *((1,), (1, 3), (1, 3, 1), (1, 1, 1), (1, 1, 3, 3), (1, 3, 5, 13), (1, 1, 5, 5, 17)),
    *((1, 1, 5, 5, 5), (1, 1, 7, 11, 19), (1, 1, 5, 1, 1), (1, 1, 1, 3, 11), (1, 3, 5, 5, 31)),
    *((1, 3, 3, 9, 7, 49), (1, 1, 1, 15, 21, 21), (1, 3, 1, 13, 27, 49), (1, 1, 1, 15, 7, 5)),
)
"""Joe and Kuo's initial direction numbers, from the second dimension. Later ones are arbitrary."""


def _primitive_polynomials() -> Iterator[int]:
    """Over GF(2), as bits: those modulo which the powers of x take every value but zero."""
    for polynomial in itertools.count(3, 2):
        top, power, order = 1 << polynomial.bit_length() - 1, 1, 0
        while power != 1 or not order:
            power, order = power << 1, order + 1
            power ^= polynomial if power & top else 0
        if order == top - 1:
            yield polynomial


def directions(size: int) -> np.ndarray:
    """(size, 32): point i is the exclusive or of the columns at the set bits of i."""
    rng, rows = np.random.default_rng(0), [[1] * _BITS]
    for index, polynomial in zip(range(size - 1), _primitive_polynomials(), strict=False):
        degree = polynomial.bit_length() - 1
        arbitrary = (2 * rng.integers(2 ** np.arange(degree)) + 1).tolist()
        row = list(_INITIAL[index]) if index < len(_INITIAL) else arbitrary
        while len(row) < _BITS:
            new = row[-degree]
            for lag in range(1, degree + 1):
                new ^= (polynomial >> degree - lag & 1) * row[-lag] << lag
            row.append(new)
        rows.append(row)
    return np.array(rows, np.uint32) << np.arange(_BITS, dtype=np.uint32)[::-1]


def _combined(columns: np.ndarray, bits: np.ndarray) -> np.ndarray:
    return np.bitwise_xor.reduce(columns[:, None] * bits, axis=-1)


@functools.cache
def _tables(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The scrambled directions, and the first block. Each digit also flips random later ones."""
    places = np.arange(_BITS, dtype=np.uint32)
    drawn = np.random.default_rng(1).integers(2**_BITS, size=(size, _BITS + 1), dtype=np.uint32)
    flips = (drawn[:, 1:] | np.uint32(2**31)) >> places[::-1]
    columns = _combined(flips, directions(size)[..., None] >> places & 1)
    first = _combined(columns, np.arange(BLOCK, dtype=np.uint32)[:, None] >> places & 1)
    return columns, first ^ drawn[:, :1]


def block(size: int, index: Array) -> Array:
    """Block `index` of the sequence, (size, BLOCK)."""
    columns, first = _tables(size)
    bits = (BLOCK * index.astype(jnp.uint32)) >> jnp.arange(_BITS, dtype=jnp.uint32) & 1
    return jnp.asarray(first) ^ jnp.bitwise_xor.reduce(columns * bits[None], axis=1)[:, None]
