import contextlib
from dataclasses import replace
from pathlib import Path

import grid
import jax
import numpy as np
import pytest

from jaxgauss.engine import generated, operations, xla
from jaxgauss.engine.llvm import cuda

pytest.register_assert_rewrite("lowering")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

QUICK_DERIVATIVES = ["logpdf", "score_samples", "fit"]
BACKENDS = ["llvm", "xla", "accelerator", "grid"]
"""The last two are the code that a GPU gets from XLA and from LLVM, run on the CPU."""
_on_xla, _generated, _on_grid = xla.run, generated.run, cuda.on_grid
xla.run = lambda call, platform, *rest: _on_xla(
    call, "accelerator" if call.backend in ("accelerator", "grid") else platform, *rest
)
generated.run = lambda call, platform, *rest: (
    _generated(replace(call, backend="llvm"), "cuda", *rest)
    if call.backend == "grid"
    else _generated(call, platform, *rest)
)
cuda.on_grid = lambda *own: (
    grid.on_cpu
    if operations.backend.value == "grid" and jax.default_backend() == "cpu"
    else _on_grid
)(*own)


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """Each compiled kernel maps memory, and Linux ends a process that has 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["auto", *BACKENDS], default="auto")


@pytest.fixture(autouse=True)
def default_backend(request):
    with operations.backend(request.config.getoption("backend")):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    with operations.backend(request.param):
        yield request.param


@pytest.fixture
def compilations():
    """A context manager that gives the list of compilations inside it."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling is most of the suite's time, so a grid runs whole only with `-m exhaustive`."""
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        rare = [
            chosen.get("dtype") is np.float64,
            chosen.get("backend") in ("xla", "accelerator", "grid"),
            "page" in chosen and chosen["page"].name != "README.md",
            item.path.stem in ("test_thresholds", "test_sharding", "test_reference_data"),
            item.path.stem in ("test_interop", "test_plot", "test_large_calls") and bool(chosen),
            chosen.get("structure") in ("isotropic", "low_rank"),
            chosen.get("covariance") in ("isotropic", "tied"),
            item.path.stem == "test_derivatives"
            and chosen.get("name", "fit") not in QUICK_DERIVATIVES,
        ]
        if any(rare):
            item.add_marker("exhaustive")
