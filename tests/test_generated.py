"""What must hold of machine code that reads and writes raw memory on XLA's threads."""

import ctypes
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib
import llvmlite.binding as llvm
import numpy as np
import operations
import oracle
import pytest
from grid import guarded

import jaxgauss as jg
from jaxgauss.engine.llvm import cpu, ffi
from jaxgauss.engine.llvm.layout import Sharing

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="this is the CPU's code")
MAIN_JOB = ["logpdf", "score_samples", "condition", "posterior", "fit"]


@pytest.fixture(autouse=True)
def generated(default_backend):
    with jg.backend("llvm"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """The arguments of every launch that is lowered."""
    seen, launch = [], cpu.launch
    monkeypatch.setattr(cpu, "launch", lambda *own: seen.append(own) or launch(*own))
    jax.clear_caches()
    return seen


def test_the_structures_are_those_of_the_header():
    header = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
    text = re.sub(r"//.*|XLA_FFI_", "", header.read_text("utf-8"))
    text = re.sub(r"\bInternalExtension\b", "Extension_Base", text)
    text = re.sub(r"_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)
    words = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64}

    def declared(name):
        body = re.search(rf"struct {name} \{{(.*?)\}}", text, re.S)
        if not body:
            return words.get(name, ctypes.c_int)
        fields = re.findall(r"(\w+)(\**) (\w+);", body[1])
        own = [(field, ctypes.c_void_p if star else declared(kind)) for kind, star, field in fields]
        return type(name, (ctypes.Structure,), {"_fields_": own})

    for name, ours in ffi.STRUCTURES.items():
        theirs = declared(name)
        for field in (name for name, _ in ours._fields_ if not name.startswith("_")):
            pair = (getattr(own, field) for own in (ours, theirs))
            assert len({(own.offset, own.size) for own in pair}) == 1, (name, field)


def run_guarded(rng, program, layout, sizes, operands, results, at_end):
    """Calls the machine code itself, on random numbers, which also take it down its rare paths."""
    lanes = cpu.lanes_for(operands[0].dtype, sizes.tasks)
    text = cpu.source(program, layout, lanes, cpu.host().registers)
    engine = cpu._engines[cpu._target(program, layout, lanes, cpu.host().registers)]
    arrays = [
        guarded(a.size * a.dtype.itemsize, at_end).view(a.dtype) for a in [*operands, *results]
    ]
    pairs = zip(layout.operands, sizes.lengths, strict=True)
    lengths = [n for own, n in pairs if own.sharing is Sharing.INDEXED]
    for i, a in enumerate(arrays[: len(operands)]):
        whole = i >= len(layout.operands)
        a[:] = rng.integers(0, lengths.pop(0), a.size) if whole else rng.integers(-2, 3, a.size)
    for a in arrays[len(operands) :]:
        a[:] = 12345
    kept = [ffi.STRUCTURES["Buffer"](data=a.ctypes.data) for a in arrays]
    numbers = np.array([1, *[0] * len(results), *sizes.flat()], np.int64)
    kept.append(ffi.STRUCTURES["Array"](data=numbers.ctypes.data))
    table, frame = np.array(list(map(ctypes.addressof, kept))), ffi.STRUCTURES["CallFrame"]()
    frame.args.args, frame.rets.rets = table.ctypes.data, table[len(operands) :].ctypes.data
    frame.attrs.attrs = table[-1:].ctypes.data
    scratch = guarded(int(re.search(r"ptr @work, i64 (\d+)", text)[1]) - 64, at_end)
    work = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(engine.get_function_address("work"))
    for chunk in range(3):
        work(ctypes.addressof(frame), scratch.ctypes.data, chunk, 3)
    assert not any((a == 12345).any() for a in arrays[len(operands) :])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param(
            name, size, marks=() if name in MAIN_JOB and size == 3 else pytest.mark.exhaustive
        )
        for name in operations.OPERATIONS
        for size in (3, 10)
    ],
)
def test_no_kernel_leaves_its_buffers(launches, rng, name, size):
    def total(arrays):
        return sum(a.sum() for a in jax.tree.leaves(operations.ours(name, "full", arrays)))

    lanes = cpu.lanes_for(np.dtype("f4"), 2)
    for batch, rows in [
        (1, 15),
        (lanes - 1, 17),
        (lanes, 32),
        (lanes + 1, 2100 if size == 3 else 40),
    ]:
        arrays = operations.problem(rng, (batch,), size, rows=rows, dtype=np.float32)
        jax.jit(jax.value_and_grad(total)).lower(arrays)
    assert launches
    for launch in launches:
        for at_end in (False, True):
            run_guarded(rng, *launch, at_end)


def main_job(arrays):
    return jax.tree.leaves([operations.ours(name, "full", arrays) for name in MAIN_JOB])


@pytest.mark.parametrize("size", [3, pytest.param(13, marks=pytest.mark.exhaustive)])
def test_a_result_has_the_same_bits_in_any_lane_at_any_width(monkeypatch, rng, size):
    arrays = operations.problem(rng, (37,), size, rows=21, dtype=np.float32)
    arrays["data"][5, :, 1] = arrays["data"][5, :, 0]
    arrays["cov"][6] = 1

    def results(part):
        jax.clear_caches()
        return [np.asarray(a) for a in jax.jit(main_job)(jax.tree.map(lambda a: a[part], arrays))]

    whole, host = results(slice(None)), cpu.host()
    for vector_bytes, part in [(16, slice(None, None, -1)), (32, slice(7, 8)), (64, slice(3, 30))]:
        other = host._replace(vector_bytes=vector_bytes, registers=max(vector_bytes // 2, 16))
        monkeypatch.setattr(cpu, "host", lambda other=other: other)
        for found, wanted in zip(results(part), whole, strict=True):
            np.testing.assert_array_equal(found, wanted[part])


def test_subnormal_numbers_fare_alike_on_every_thread():
    x = np.full((2**19, 2), 1e-20, np.float32)
    distances = np.asarray(jg.Gaussian.from_cov(0, np.eye(2)).mahalanobis_squared(x))
    assert (distances == distances[0]).all()


def test_calls_from_many_threads_at_once(rng):
    cov, x = oracle.covariances(rng, (2**15,), 3).astype("f4"), np.ones(3, "f4")
    score = jax.jit(lambda cov: [jg.logpdf(x, k * x, cov) for k in range(3)])
    wanted = np.array(score(cov))
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda _: np.array(score(cov)), range(64), timeout=120):
            np.testing.assert_array_equal(found, wanted)


def test_new_sizes_compile_no_new_kernel(rng):
    def job(batch, rows):
        x = rng.standard_normal((batch, rows, 3), np.float32)
        g = jg.fit(x).model
        wanted = oracle.logpdf(x[0], np.asarray(g.mean)[0], np.asarray(g.cov)[0])
        oracle.assert_close(g.score_samples(x)[0], wanted, 200)

    job(2, 20)
    known = set(cpu._engines)
    for batch, rows in [(5, 9), (17, 333), (100, 1025)]:
        job(batch, rows)
    assert set(cpu._engines) == known


def test_code_for_an_arm_processor(launches, rng):
    jax.jit(main_job).lower(operations.problem(rng, (9,), 3, dtype=np.float32))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = cpu.host()._replace(triple="aarch64-unknown-linux-gnu", name="generic", features="+neon")
    texts = [cpu.source(program, layout, 8, 16) for program, layout, *_ in launches]
    module, machine = arm.compiled(ffi.runtime())
    assert "ldaxr" in machine.emit_assembly(module)
    modules = map(arm.compiled, dict.fromkeys(texts))
    assert any("fmla" in machine.emit_assembly(module) for module, machine in modules)


@pytest.mark.exhaustive
def test_a_program_from_the_persistent_cache_finds_its_kernels(tmp_path):
    script = f"""
import jax, numpy as np, jaxgauss as jg
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
cov = np.ones((9, 1, 1)) * np.eye(2)
print(jax.jit(jg.logpdf)(np.zeros((9, 2)), np.zeros(2), cov)[8], any(hits))
"""
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert [run.split()[1] for run in runs] == ["False", "True"]
    np.testing.assert_allclose(float(runs[1].split()[0]), -math.log(2 * math.pi), 1e-6)


def test_the_choice_of_backend_is_followed_and_checked():
    def text(name):
        with jg.backend(name):
            return jax.jit(jg.logpdf).lower(np.ones((9, 3)), np.ones(3), np.eye(3)).as_text()

    assert ["custom_call @jaxgauss_" in text(name) for name in ("auto", "llvm", "xla")] == [1, 1, 0]
    with pytest.raises(ValueError, match='"auto", "llvm" or "xla"'):
        jg.backend("fast")
