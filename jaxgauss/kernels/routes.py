"""The one table of size thresholds, and the choice of route that follows from it."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import jax

from jaxgauss.host import CORES

_RECENT = jax.__version_info__ >= (0, 12)

LEAST_SPLIT, PIECE_BYTES = 2**20, (2**21, 2**24)
"""From this many numbers, a direct call on a CPU runs in pieces, of a size in that range."""
FRESH_BYTES = 2**25
"""From this size the C library maps fresh pages for every allocation."""
FUSED_STEPS = 1000 if _RECENT else 125
"""Up to this p³, or the like, XLA makes one loop over all cores of a kernel with one result."""
UNSHARED_LOOP = 512
"""XLA keeps such a loop on one core if it has fewer problems than this."""
SHARED_LOOP_STEP = math.lcm(*range(1, min(CORES, 8) + 1), CORES, math.isqrt(CORES - 1) + 1)
"""A loop whose length its threads do not divide gets a bounds check, and is not vectorised."""
SCALAR_SIZE = {"cpu": 0, "accelerator": 9}
"""The largest matrix order that is written out entry by entry."""
LANES_SIZE = {"cpu": 64, "accelerator": 24}
"""The largest order that runs with the batch in the vector lanes. Above it, the library."""
FEW_LANES, FEW_LANES_SIZE = 8, 16
"""With fewer problems than the first, the library takes over above the second."""
REPAIR_LANES_SIZE = 8
"""The same for repairs."""
VECTOR_LANES = 16
"""Tiles hold a multiple of this many problems where they can."""
TILE_NUMBERS, TILE_LANES = 2**14, 112
"""A tile of small problems has about this many numbers per matrix, and at least this many lanes.

With fewer lanes LLVM unrolls the loop over them and no longer vectorises it. With more, XLA
splits single operations between cores, and the tile bounces between their caches.
"""
TILE_BYTES = 2**21
"""Bytes in a tile of long datasets, enough for XLA to split one operation over its threads."""
LONG_DATASET = 8
"""A problem counts as a long dataset from this many matrices' worth of numbers."""
PANEL = 8
"""Rows that one loop of a blocked factorisation or solve finishes."""
NARROW_SOLVE = 8
"""Up to this many right-hand sides, a solve is not blocked."""
UNROLLED_SUM = 64
"""The longest sum over lanes that is written out term by term."""
LONG_SUM, SMALL_PRODUCT = 512 if _RECENT else 128, 256
"""A CPU takes a sum of up to that length in the lanes, if the product has so few entries."""
ROLLED_SUM = 25 if _RECENT else math.inf
"""From this length it does so in a loop, which older compilers do not vectorise."""
UNROLLED_PRODUCT = {"matrix": 24, "flipped": 12, "vector": 32}
"""The longest sum at which a product with the batch first is written out, by its right side."""
UNROLLED_STEPS = 2**14
"""The most multiplications in it, unless the sum is too short for the library."""
MANY_POINTS = 32
"""From this many points per Gaussian, or twice a small order, the factor is inverted."""
SCALAR_POINT_SIZE = 8
"""The largest order at which work on each point is written out entry by entry."""
SCALAR_DISTANCE_SIZE = 24
"""The same for distances on a CPU, which have one result and so stay one vectorised loop."""
SUMMED_GRAM_SIZE = 16 if jax.__version_info__ >= (0, 11) else 0
"""The largest order at which a Gram matrix is a sum of products and not a matrix product."""
BLOCK_ROWS = 2048
"""Rows in one running sum. Longer datasets are summed in blocks, which keeps float32 accurate."""
THREAD_ROWS, STAGED_NUMBERS = 256, 32
"""The most rows that one thread of a Pallas kernel sums, and the numbers it reads in one step."""
GROUP_RUN = 256
"""Rows in one running sum of a group, until the group has the square of that many."""
SPAN_NUMBERS, ACCELERATOR_SPANS = 2**16, 1024
"""Numbers in one step over a long table on a CPU, and how many times more an accelerator takes."""
EM_SPANS, EM_ROWS = 16, 256
"""A block of a mixture's rows is that many such steps, and has at least this many rows."""
EXPANDED_NUMBERS, EXPANDED_SIZE, EXPANDED_SHARE = 32, 48, 5
"""EM forms products of a row's entries from this k × p, and if full, up to this p and p / k."""
MIXTURE_NUMBERS, COMPONENT_NUMBERS = 2**22, 2**16
"""Components are scored in turn above so many numbers in all, or in the points that they share."""
SHORT_NUMBERS = {False: 640, True: 1024}
"""The most numbers in a dataset that is summed in the lanes, by whether the program is `alone`."""
SHORT_DATASET = 32
"""Up to this many rows, a dataset is rotated in the lanes."""
QR_NUMBERS = 2**14
"""Up to this many numbers, LAPACK's QR repairs a dataset faster than a second pass does."""
INFORMATION_COUNT = 8
"""From this many observations, an update tries the information form before it rotates."""
MANY_OBSERVATIONS = 16
"""Above this many observations, and twice the state's size, diagonal noise is not made dense."""
JACOBI_SIZE = 24
"""The largest order at which rotations in the lanes find principal axes faster than the library."""
LANES_PRODUCT_SIZE = 15
"""The largest order at which a kernel of little but matrix products gains from the lanes."""
ROTATED_SIZE = 64
"""The largest order at which rotations, and not the library's SVD, redo hard Wasserstein pairs."""
DENSE_RANKS = 4
"""Up to this many times the rank, the dimension is too small for a low-rank divergence to gain."""
TALL_SIZE, TALL_NUMBERS = 256, 1024
"""The longest vectors, and the most numbers in them, of a least-squares problem in the lanes."""
FUSED_PRODUCT = 4
"""XLA fuses a matrix product with its neighbours only if no side is shorter than this."""
DENSE_SCORES = 32
"""The largest order at which many points are scored faster by a dense factor than by low rank."""
BOX_PAIRS = 2**10
"""Boxes in two dimensions that a CPU integrates together."""
BOX_NUMBERS = 2**12
"""Above two dimensions, it plans as many boxes together as have this many numbers per factor."""
ACCELERATOR_BOXES = 32
"""How many times more an untiled route takes of both."""
SQUARED_SIZE = 4
"""From this many rows, a square root is first sought by squaring and factorising."""
LOST_UNITS = 256
"""The error, in units of rounding, from which a method that squares gives way to a slower one."""
DENSE_SIZE = 32_768
"""The largest dense covariance. One more row and it has over 2**30 entries."""


class Arithmetic(enum.Enum):
    SCALAR = "scalar"
    LANES = "lanes"
    LIBRARY = "library"


@dataclass(frozen=True)
class Route:
    arithmetic: Arithmetic
    tiled: bool
    """Whether the work is cut into pieces for a CPU's cache, or done whole."""
    pallas: bool = False
    """Whether Mosaic GPU feeds the log-density and the moments. It is never a default."""
    rare: bool = False
    """Whether compile time counts more than speed."""

    def batch_first(self) -> "Route":
        """The route on which arrays stay in memory as users have them."""
        return Route(Arithmetic.LIBRARY, self.tiled)

    def for_products(self, size: int) -> "Route":
        """The route for work at order `size` that is little but matrix products."""
        return self.batch_first() if size > LANES_PRODUCT_SIZE else self

    def for_repairs(self, size: int = 0) -> "Route":
        """The route that compiles fastest. Above some `size`, that is the library's."""
        lanes = self.arithmetic is not Arithmetic.LIBRARY and size <= REPAIR_LANES_SIZE
        return Route(Arithmetic.LANES if lanes else Arithmetic.LIBRARY, self.tiled, rare=True)


def named(name: str, platform: str) -> Route:
    """The route for one of `NAMES`, fed in the way that suits `platform`."""
    if name == "pallas":
        return Route(Arithmetic.SCALAR, tiled=False, pallas=True)
    return Route(Arithmetic(name), tiled=platform == "cpu")


NAMES = ("pallas", *(arithmetic.value for arithmetic in Arithmetic))
forced: Any = jax.make_user_context(default_value=None)
"""`with forced(route)` sends every kernel down one route, to test or time it."""
alone: Any = jax.make_user_context(default_value=False)
"""True while compiling a program that will have one core to itself, and no other."""


def choose(
    platform: str, size: int, problems: int, numbers: int, itemsize: int
) -> tuple[Route, int]:
    """The route and the problems per tile, for matrices of order `size` in `numbers` of data."""
    tiled = forced.value.tiled if forced.value else platform == "cpu"
    lanes = evened(problems, _lanes(size, numbers, itemsize)) if tiled else problems
    if forced.value:
        return forced.value, lanes
    if size <= SCALAR_SIZE[platform]:
        arithmetic = Arithmetic.SCALAR
    elif size > LANES_SIZE[platform] or (problems < FEW_LANES and size > FEW_LANES_SIZE):
        arithmetic = Arithmetic.LIBRARY
    else:
        arithmetic = Arithmetic.LANES
    return Route(arithmetic, tiled), lanes


def fuses(steps: int, platform: str) -> bool:
    """Whether a kernel with one result, and about `steps` of arithmetic, is written out whole."""
    if forced.value:
        return forced.value.arithmetic is Arithmetic.SCALAR and steps <= 16**3
    return steps <= max(SCALAR_SIZE[platform] ** 3, FUSED_STEPS)


def are_many(count: int, size: int) -> bool:
    """Whether `count` points for each Gaussian are scored by multiplying with the inverse."""
    return count >= (min(2 * size, MANY_POINTS) if size <= SCALAR_POINT_SIZE else MANY_POINTS)


def scores_densely(count: int, size: int) -> bool:
    """Whether `count` points pay for making a low-rank covariance dense."""
    return size <= DENSE_SCORES and 2 * count >= size**2


def low_rank_streams(rank: int) -> float:
    """The `streams` of a low-rank density. JAX 0.10 fuses its products well only within tiles."""
    return (
        max(2 * MANY_POINTS, LONG_DATASET * rank) if jax.__version_info__ >= (0, 11) else math.inf
    )


def informs(route: Route, seen: int, hidden: int) -> bool:
    """Whether an update tries the information form, which is slower to compile in the lanes."""
    many = seen >= INFORMATION_COUNT and 4 * seen >= hidden
    return many or route.arithmetic is Arithmetic.LIBRARY


def expands(count: int, size: int, full: bool) -> bool:
    """Whether EM for `count` components tries the products of a row's entries, which they share."""
    fits = not full or size <= min(EXPANDED_SIZE, EXPANDED_SHARE * count)
    return fits and count * size >= EXPANDED_NUMBERS


def is_short(count: int, size: int) -> bool:
    """Whether datasets of `count` rows are summed with the batch in the lanes."""
    longest = min(SHORT_NUMBERS[alone.value] // size, LONG_SUM)
    return 1 < size <= LANES_PRODUCT_SIZE and count <= longest


def _lanes(size: int, numbers: int, itemsize: int) -> int:
    lanes = max(TILE_BYTES // max(numbers * itemsize, 1), 1)
    if numbers < LONG_DATASET * size**2 or is_short(numbers // size, size):
        lanes = min(lanes, max(TILE_NUMBERS // max(size**2, numbers // 4), TILE_LANES))
    return lanes // VECTOR_LANES * VECTOR_LANES or lanes


def evened(count: int, most: int) -> int:
    """A length near `most` for pieces of `count` things, at which the last repeats little."""
    length = -(-count // max(-(-count // most), 1))
    step = VECTOR_LANES if most >= VECTOR_LANES else 1
    return min(max(length + -length % step, min(most, TILE_LANES)), count)


def block_count(count: int) -> int:
    """Blocks for `count` rows. If a few more divide them evenly, the rows need no padding."""
    least = -(-count // BLOCK_ROWS)
    return next((n for n in range(least, least + min(3 * least, 64)) if count % n == 0), least)


def point_span(row_bytes: int) -> int:
    """Points that a derivative takes at once. There are enough to pay for a factorisation."""
    return 2 ** max((TILE_BYTES // max(row_bytes, 1)).bit_length() - 1, 12)


def span(width: int, tiled: bool | None = None) -> int:
    """Rows of a long table to take at once, if each gives rise to `width` numbers."""
    tiled = jax.default_backend() == "cpu" if tiled is None else tiled
    return max(SPAN_NUMBERS * (1 if tiled else ACCELERATOR_SPANS) // width, VECTOR_LANES)
