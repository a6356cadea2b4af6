"""Compiling a kernel for an NVIDIA GPU, with a task in each thread, and launching it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import llvmlite.binding as llvm
from jax import Array

from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.feeder import Feeder
from jaxgauss.engine.llvm.layout import Layout, Sizes
from jaxgauss.engine.llvm.program import Program
from jaxgauss.engine.llvm.values import Value

_THREADS = 128
"""In a block."""


@cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The driver compiles PTX for this, the oldest card that JAX supports, for any newer one.
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_75", opt=2)


def ptx(program: Program, layout: Layout, sizes: Sizes, buffers: int) -> str:
    # A thread has many registers, and an array that it indexes in a loop is far slower.
    code = Code(1, 16, on_stack=True, unrolling=6)
    pointers = [Value(code, f"%buffer{i}", "ptr", False) for i in range(buffers)]
    block, thread = (
        code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32", False).to("i64")
        for name in ("ctaid", "tid")
    )
    task, known = block * _THREADS + thread, Sizes.of([code.value(n) for n in sizes.flat()])
    code.branch(
        task >= known.tasks,
        lambda: Feeder(code, program, layout, pointers, known).feed(task) or [],
        list,
    )
    arguments = ", ".join(f"ptr noalias align 16 {a.text}" for a in pointers)
    machine = _machine()
    module = llvm.parse_assembly(code.text(f"ptx_kernel void @kernel({arguments})"))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def launch(
    program: Program, layout: Layout, sizes: Sizes, buffers: Sequence[Array], results: Sequence[Any]
) -> Sequence[Array]:
    count = len(buffers) + len(results)
    text = "".join(f"\\{byte:02X}" for byte in ptx(program, layout, sizes, count).encode())
    settings = (
        f'{{name = "kernel", kernel_type = "ptx", kernel_data = "{text}",'
        f" grid_x = {-(-sizes.tasks // _THREADS)}, grid_y = 1, grid_z = 1,"
        f" block_x = {_THREADS}, block_y = 1, block_z = 1, shared_mem_bytes = 0,"
        f" output_indices = {list(range(len(buffers), count))}}}"
    )
    options = {"custom_call_api_version": 2, "legacy_backend_config": settings}
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results, **options)(*buffers)
