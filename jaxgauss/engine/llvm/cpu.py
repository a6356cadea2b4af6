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
from jaxgauss.engine.llvm import ffi, modules
from jaxgauss.engine.llvm.code import ALIGNMENT, Code
from jaxgauss.engine.llvm.feeder import Feeder
from jaxgauss.engine.llvm.layout import Layout, Sizes
from jaxgauss.engine.llvm.values import Value
from jaxgauss.engine.program import Program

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
        return modules.parsed(text, machine), machine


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


def arguments(code: Code, inputs: int, results: int, sizes: int) -> tuple[list[Value], list[Value]]:
    """The buffers and the sizes that `call` passed."""
    frame = code.outside("%frame")

    def field(base: Value, path: str) -> Value:
        return code.load(code.address(base, "i8", ffi.offset(path)), "ptr").into()

    def entries(base: Value, count: int, kind: str = "ptr") -> list[Value]:
        return [code.load(code.address(base, kind, i), kind).into() for i in range(count)]

    buffers = entries(field(frame, "CallFrame.args.args"), inputs)
    buffers += entries(field(frame, "CallFrame.rets.rets"), results)
    numbers = field(entries(field(frame, "CallFrame.attrs.attrs"), 1)[0], "Array.data")
    numbers = code.address(numbers, "i64", 1 + results)
    return [field(a, "Buffer.data") for a in buffers], entries(numbers, sizes, "i64")


def source(program: Program, layout: Layout, lanes: int, registers: int) -> str:
    """A module whose `handler` XLA can call."""
    code = Code(lanes, registers)
    chunk, chunks = (Value(code, name, "i64", False) for name in ("%chunk", "%chunks"))
    buffers, numbers = arguments(code, layout.inputs, len(layout.results), layout.sizes)
    feeder = Feeder(code, program, layout, buffers, sizes := Sizes.of(numbers))
    groups = (sizes.tasks + (lanes - 1)) // lanes
    start, stop = (groups * own // chunks for own in (chunk, chunk + 1))
    code.each(start, stop, lambda group: feeder.feed(code.value(group * lanes)))
    return with_handler(code)


def with_handler(code: Code) -> str:
    names = "ptr %frame, ptr noalias align 64 %scratch, i64 %chunk, i64 %chunks"
    work, scratch_bytes = code.text(f"void @work({names})")
    return f"""{work}
declare ptr @jaxgauss_handle(ptr, ptr, i64)
define ptr @handler(ptr %frame) {{
%error = call ptr @jaxgauss_handle(ptr %frame, ptr @work, i64 {scratch_bytes + ALIGNMENT})
ret ptr %error
}}"""


def lanes_for(dtype: np.dtype, tasks: int) -> int:
    return 1 if tasks == 1 else host().vector_bytes // dtype.itemsize


def registered(text: str) -> str:
    """The name is a hash of the code, so a program from JAX's persistent cache finds the same."""
    name = "jaxgauss_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    with _lock:
        if not _engines:
            _load_runtime()
        if name not in _engines:
            handler = ctypes.CFUNCTYPE(None)(_loaded(name, text, "handler"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


@cache
def _target(program: Program, layout: Layout, lanes: int, registers: int) -> str:
    return registered(source(program, layout, lanes, registers))


def call(
    target: str, buffers: Sequence[Array], results: Sequence[Any], chunks: int, sizes: list[int]
) -> Sequence[Array]:
    lengths = (a.size * a.dtype.itemsize for a in results)
    numbers = np.array([chunks, *lengths, *sizes], np.int64)
    return jax.ffi.ffi_call(target, results)(*buffers, sizes=numbers)


def launch(
    program: Program, layout: Layout, sizes: Sizes, buffers: Sequence[Array], results: Sequence[Any]
) -> Sequence[Array]:
    lanes = lanes_for(buffers[0].dtype, sizes.tasks)
    numbers = sum(math.prod(a.shape) for a in [*buffers, *results])
    chunks = min(numbers // thresholds.CHUNK_NUMBERS, -(-sizes.tasks // lanes))
    target = _target(program, layout, lanes, host().registers)
    return call(target, buffers, results, chunks, sizes.flat())
