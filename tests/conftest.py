import contextlib

import jax
import numpy as np
import pytest

from jaxgauss.kernels import routes
from jaxgauss.kernels.routes import Arithmetic, Route

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

ROUTES = {
    "scalar": Route(Arithmetic.SCALAR, tiled=False),
    "lanes": Route(Arithmetic.LANES, tiled=True),
    "library": Route(Arithmetic.LIBRARY, tiled=False),
}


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


@pytest.fixture(params=ROUTES)
def route(request):
    """Each kind of arithmetic in turn, whatever the thresholds would choose."""
    with routes.forced(ROUTES[request.param]):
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
        chosen = getattr(item, "callspec", None)
        chosen = chosen.params if chosen else {}
        float64 = chosen.get("dtype") is np.float64 and item.path.stem != "test_reference_data"
        if float64 or (chosen.get("route") == "scalar" and item.originalname != "test_route"):
            item.add_marker("exhaustive")
