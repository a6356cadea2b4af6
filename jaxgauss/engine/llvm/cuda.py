"""Compiling a kernel for an NVIDIA GPU, with a task in each thread, and launching it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np
from jax import Array

from jaxgauss.engine.llvm import modules, wide
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.feeder import Feeder
from jaxgauss.engine.llvm.layout import Layout, Sizes
from jaxgauss.engine.program import Program

THREADS = 64
"""In a block. Small blocks spread a short batch over more of the card."""


@cache
def source(program: Program, layout: Layout) -> str:
    """A kernel whose buffers are the inputs, the sizes and the results."""
    code, reads = Code(1, 16, on_card=True), layout.inputs + 1
    buffers = [code.outside(f"%buffer{i}") for i in range(reads + len(layout.results))]
    arguments = ", ".join(
        f"ptr noalias {'readonly ' * (i < reads)}align {wide.BYTES} {a.text}"
        for i, a in enumerate(buffers)
    )
    numbers = buffers.pop(layout.inputs)
    sizes = Sizes.of(
        [code.load(code.address(numbers, "i64", i), "i64") for i in range(layout.sizes)]
    )
    block, thread = (
        code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32", False).to("i64")
        for name in ("ctaid", "tid")
    )
    task = block * THREADS + thread
    code.branch(
        task >= sizes.tasks, lambda: Feeder(code, program, layout, buffers, sizes).feed(task), list
    )
    return code.text(f"ptx_kernel void @kernel({arguments})")[0]


@cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The driver compiles PTX for this, the oldest card that JAX supports, for any newer one.
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_75", opt=2)


@cache
def ptx(text: str) -> str:
    return _machine().emit_assembly(modules.parsed(text, _machine()))


def on_grid(
    text: str, blocks: int, buffers: Sequence[Any], results: Sequence[Any]
) -> Sequence[Array]:
    escaped = ptx(text).replace('"', '\\"').replace("\n", "\\n")
    settings = (
        f'{{name = "kernel", kernel_type = "ptx", kernel_data = "{escaped}",'
        f" grid_x = {blocks}, grid_y = 1, grid_z = 1,"
        f" block_x = {THREADS}, block_y = 1, block_z = 1, shared_mem_bytes = 0,"
        f" output_indices = {[len(buffers) + i for i in range(len(results))]}}}"
    )
    options = {"custom_call_api_version": 2, "legacy_backend_config": settings}
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results, **options)(*buffers)


def launch(
    program: Program, layout: Layout, sizes: Sizes, buffers: Sequence[Array], results: Sequence[Any]
) -> Sequence[Array]:
    # The sizes are data, so the driver's cache serves every batch. JAX may have no 64-bit integers.
    numbers = np.array(sizes.flat(), "<i8").view("<i4")
    blocks = -(-sizes.tasks // THREADS)
    return on_grid(source(program, layout), blocks, [*buffers, numbers], results)
