"""Mosaic GPU kernels that feed the entry-by-entry arithmetic, one thread for each problem.

Pallas calls this interface unstable, so this file is imported only when its route is chosen.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgauss import unstable
from jaxgauss.kernels import routes

pl, plgpu = unstable.pallas()
_THREADS = 128


def _launch(
    body: Callable[..., Sequence[Array]], count: int, widths: list[int], *tables: Array
) -> Array:
    """(problems, count), from `body(read)` on tables (problems, width).

    `read(table, start, width)` gives columns of a table, each a vector over the threads. `widths`
    lists the widths that it is asked for.
    """
    problems, dtype = len(tables[0]), tables[0].dtype
    tables = tuple(jnp.pad(a, ((0, max(_THREADS - problems, 0)), (0, 0))) for a in tables)
    padded = len(tables[0])

    def kernel(*refs: Any) -> None:
        inputs, output, stages = refs[: len(tables)], refs[len(tables)], refs[len(tables) + 1 :]
        # The last block steps back to end with the batch.
        own = pl.ds(jnp.minimum(lax.axis_index("block") * _THREADS, padded - _THREADS), _THREADS)

        def read(table: int, start: Array | int, width: int) -> list[Array]:
            # Neighbouring threads copy neighbouring numbers, and then each takes its own row.
            stage = stages[widths.index(width)]
            stage[:, :width] = _loaded(inputs[table].at[own, pl.ds(start, width)])
            return [_loaded(stage.at[:, column]) for column in range(width)]

        for index, value in enumerate(body(read)):
            output[index, own] = value

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((count, padded), dtype),
        # Rows whose length is a multiple of 4 would put many threads of a warp on one memory bank.
        scratch_types=[plgpu.SMEM((_THREADS, w if w % 4 else w + 2), dtype) for w in widths],
        grid=(pl.cdiv(padded, _THREADS),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*tables).T[:problems]


def _loaded(ref: Any) -> Array:
    """One number at a time for each thread, which rows of any length and alignment allow."""
    index: Any = [] if jax.__version_info__ >= (0, 11) else [()]
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1)
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def per_problem(function: Callable[..., Array], *operands: Array) -> Array:
    """`function` of a flat list of the entries of each operand (problems, ...), as (problems,)."""
    tables = [a.reshape(len(a), -1) for a in operands]
    widths = [a.shape[1] for a in tables]

    def body(read: Callable[..., list[Array]]) -> list[Array]:
        return [function(*(read(table, 0, width) for table, width in enumerate(widths)))]

    return _launch(body, 1, widths, *tables)[:, 0]


def row_sums(terms: Callable[..., list[Array]], x: Array, shift: Array) -> Array:
    """Σ terms(row - shift) over the rows of x (problems, length, p), for shifts (problems, p)."""
    problems, length, size = x.shape
    step = min(max(routes.STAGED_NUMBERS // size, 1), length)
    head, count = (length - 1) % step + 1, len(jax.eval_shape(terms, [shift] * size))

    def body(read: Callable[..., list[Array]]) -> list[Array]:
        origin = read(1, 0, size)

        def add(first: Array | int, rows: int, sums: list[Array]) -> list[Array]:
            entries = read(0, first * size, rows * size)
            for start in range(0, rows * size, size):
                more = terms([a - b for a, b in zip(entries[start:], origin, strict=False)])
                sums = [a + b for a, b in zip(sums, more, strict=True)] if sums else more
            return sums

        return lax.fori_loop(
            0,
            jnp.int32((length - head) // step),
            lambda index, sums: add(head + index * step, step, sums),
            add(0, head, []),
        )

    return _launch(body, count, [size, head * size, step * size], x.reshape(problems, -1), shift)
