"""Compiling a kernel for this processor, with a task in each vector lane, and calling it."""

import ctypes
import hashlib
import math
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np
from jax import Array

from jaxgauss.engine import thresholds
from jaxgauss.engine.llvm import ffi
from jaxgauss.engine.llvm.code import ALIGNMENT, Code
from jaxgauss.engine.llvm.feeder import Feeder
from jaxgauss.engine.llvm.layout import Layout, Sharing, Sizes
from jaxgauss.engine.llvm.program import Program
from jaxgauss.engine.llvm.values import Value

_lock = threading.Lock()
_engines: dict[str, Any] = {}
"""The machine code of each target. XLA may call it at any time, so it is never freed."""


class Processor(NamedTuple):
    triple: str
    name: str
    features: str
    vector_bytes: int
    registers: int

    def compiled(self, text: str) -> tuple[Any, Any]:
        machine = llvm.Target.from_triple(self.triple).create_target_machine(
            self.name, self.features, opt=2, jit=True
        )
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        return module, machine


@cache
def host() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    # Narrower vectors come in pairs, which hides the latency of their arithmetic.
    vectors = (64, 32) if features.get("avx512f") else (32, 16)
    return Processor(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), *vectors
    )


def _loaded(name: str, text: str, function: str) -> int:
    _engines[name] = engine = llvm.create_mcjit_compiler(*host().compiled(text))
    engine.finalize_object()
    return engine.get_function_address(function)


def _load_runtime() -> None:
    for name in ffi.SYMBOLS.split():
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    llvm.add_symbol("jaxgauss_handle", _loaded("runtime", ffi.runtime(), "jaxgauss_handle"))


def source(program: Program, layout: Layout, lanes: int, registers: int) -> str:
    """A module whose `handler` XLA can call."""
    code = Code(lanes, registers)
    frame, chunk, chunks = (
        Value(code, f"%{name}", kind, False)
        for name, kind in [("frame", "ptr"), ("chunk", "i64"), ("chunks", "i64")]
    )

    def field(base: Value, path: str) -> Value:
        return code.load(code.address(base, "i8", ffi.offset(path)), "ptr")

    def entries(base: Value, count: int, kind: str = "ptr") -> list[Value]:
        return [code.load(code.address(base, kind, i), kind) for i in range(count)]

    count = len(layout.operands) + sum(own.sharing is Sharing.INDEXED for own in layout.operands)
    buffers = entries(field(frame, "CallFrame.args.args"), count)
    buffers += entries(field(frame, "CallFrame.rets.rets"), len(layout.results))
    numbers = field(entries(field(frame, "CallFrame.attrs.attrs"), 1)[0], "Array.data")
    numbers = code.address(numbers, "i64", 1 + len(layout.results))
    sizes = Sizes.of(entries(numbers, len(Sizes._fields) - 1 + len(layout.operands), "i64"))
    feeder = Feeder(code, program, layout, [field(a, "Buffer.data") for a in buffers], sizes)
    groups = (sizes.tasks + (lanes - 1)) // lanes
    start, stop = (groups * own // chunks for own in (chunk, chunk + 1))
    code.each(start, stop, lambda group: feeder.feed(code.value(group * lanes)))
    arguments = "ptr %frame, ptr noalias align 64 %scratch, i64 %chunk, i64 %chunks"
    return f"""{code.text(f"void @work({arguments})")}
declare ptr @jaxgauss_handle(ptr, ptr, i64)
define ptr @handler(ptr %frame) {{
%error = call ptr @jaxgauss_handle(ptr %frame, ptr @work, i64 {code.scratch_bytes + ALIGNMENT})
ret ptr %error
}}"""


def lanes_for(dtype: np.dtype, tasks: int) -> int:
    return 1 if tasks == 1 else host().vector_bytes // dtype.itemsize


@cache
def _target(program: Program, layout: Layout, lanes: int, registers: int) -> str:
    """The name is a hash of the code, so a program from JAX's persistent cache finds the same."""
    text = source(program, layout, lanes, registers)
    name = "jaxgauss_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    with _lock:
        if not _engines:
            _load_runtime()
        if name not in _engines:
            handler = ctypes.CFUNCTYPE(None)(_loaded(name, text, "handler"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def launch(
    program: Program, layout: Layout, sizes: Sizes, buffers: Sequence[Array], results: Sequence[Any]
) -> Sequence[Array]:
    lanes = lanes_for(buffers[0].dtype, sizes.tasks)
    numbers = sum(math.prod(a.shape) for a in [*buffers, *results])
    chunks = min(numbers // thresholds.CHUNK_NUMBERS, -(-sizes.tasks // lanes))
    # Short tasks lie close together, so the next group's are fetched. Long ones fetch their own.
    near = numbers * lanes <= thresholds.CHUNK_NUMBERS * sizes.tasks
    length = sizes.rows if sizes.segments == 1 else sizes.segment_rows
    sizes = sizes._replace(lead=lanes * length if near else 2 * thresholds.BLOCK_ROWS)
    call = jax.ffi.ffi_call(_target(program, layout, lanes, host().registers), results)
    lengths = (a.size * a.dtype.itemsize for a in results)
    return call(*buffers, sizes=np.array([chunks, *lengths, *sizes.flat()], np.int64))
