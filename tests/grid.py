"""The code of a CUDA kernel, run on the CPU. Its threads share nothing, so they can go in turn."""

import ctypes
import mmap
import re
from functools import cache

import numpy as np

from jaxgauss.engine.llvm import cpu, cuda
from jaxgauss.engine.llvm.code import Code


def guarded(size, at_end):
    """Bytes that touch a page which any access makes fatal. Only those in use take memory."""
    page, libc = mmap.PAGESIZE, ctypes.CDLL(None)
    inside = size + -size % page
    whole = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for start in (0, page + inside):
        assert not libc.mprotect(ctypes.c_void_p(whole.ctypes.data + start), page, 0)
    return whole[page + (inside - size) * at_end :][:size]


@cache
def _target(kernel, inputs, results):
    """The only change to the kernel is that its place in the grid comes as two more arguments."""
    kernel = re.sub(r"declare i32 @llvm\.nvvm.*|ptx_kernel ", "", kernel)
    kernel = re.sub(
        r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"add i32 %\1, 0", kernel
    )
    code = Code(1, 16)
    buffers, (blocks,) = cpu.arguments(code, inputs, results, 1)

    def run(index):
        place = (a.to("i32") for a in (index.value() // cuda.THREADS, index.value() % cuda.THREADS))
        code.call("kernel", "void", False, *buffers, *place)

    code.each(0, blocks * cuda.THREADS, run)
    code.declarations["kernel"] = kernel.replace(") nounwind", ", i32 %ctaid, i32 %tid) nounwind")
    return cpu.registered(cpu.with_handler(code))


def on_cpu(kernel, blocks, buffers, results):
    """In place of `cuda.on_grid`."""
    return cpu.call(_target(kernel, len(buffers), len(results)), buffers, results, 1, [blocks])


def run_blocks(kernel, blocks, buffers, results):
    """Runs these blocks of the grid on NumPy arrays, where they lie."""
    engine = cpu._engines[_target(kernel, len(buffers), len(results))]
    addresses = [a.ctypes.data for a in [*buffers, *results]]
    kinds = [ctypes.c_void_p] * len(addresses) + [ctypes.c_int] * 2
    thread = ctypes.CFUNCTYPE(None, *kinds)(engine.get_function_address("kernel"))
    for block in blocks:
        for index in range(cuda.THREADS):
            thread(*addresses, block, index)
