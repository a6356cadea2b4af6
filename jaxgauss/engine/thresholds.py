"""Every size at which the library changes its method."""

GENERATED_ENTRIES = 70_000
"""A problem with more numbers in its operands and results outgrows the cache, and goes to XLA."""
FEW_PROBLEMS = 4
"""Fewer problems leave most lanes idle, so they go to XLA from a quarter of that size."""
WRITTEN_OUT_ENTRIES = 50
"""Generated code loops over an array with more entries, and keeps a smaller one in registers."""
WRITTEN_OUT_STEPS = 400
"""A factorisation, solve or product with more multiplications is a loop, and not written out."""
CHUNK_NUMBERS = 2**16
"""Reading and writing this many numbers takes long enough to be worth waking another thread."""
BLOCK_ROWS = 16
"""A CPU takes points and rows this many at a time, and a GPU thread a quarter as many."""
BUSY_TASKS = 128
"""This many tasks fill the lanes and threads of a CPU. A GPU needs a thousand times as many."""
SEGMENT_ROWS = 2048
"""The most rows in one running sum. Summing longer datasets in parts keeps float32 accurate."""
SPAN_NUMBERS = 2**16
"""The numbers that XLA takes in one step over a long table on a CPU, to stay in the cache."""
LIBRARY_ORDER = 16
"""Above this order XLA triangularises by the library's reflections, and up to it by rotations."""
INFORMATION_COUNT = 8
"""From this many observations, an update tries the information form before it rotates."""
JACOBI_ORDER = 24
"""Up to this order, rotations find principal axes faster than the library's eigensolver."""
EXPANDED_NUMBERS = 32
"""From this product of components and columns, EM's pass over many rows is two matrix products."""
MIXTURE_NUMBERS = 2**22
"""Components are scored in turn where scoring all at once would store more numbers than this."""
BOX_NUMBERS = 2**12
"""A CPU integrates as many boxes together as have this many entries in their factors."""
