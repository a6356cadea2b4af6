"""Large calls that could hang or outlive the main thread, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive

# Float64 input is converted on every core, and the log-densities are then computed in pieces.
LARGE_CALL = """
import atexit, threading
import numpy as np

def work():
    import jaxgauss as jg
    values = jg.logpdf(np.ones(12), np.zeros(12), np.tile(np.eye(12), (10_000, 1, 1)))
    np.testing.assert_allclose(values, -6 * (1 + np.log(2 * np.pi)), rtol=1e-6)
    print("right")

def later():
    threading.main_thread().join()
    work()
"""


def printed(script):
    command, root = [sys.executable, "-c", script], Path(__file__).parents[1]
    # On a busy machine, OpenBLAS's own threads spin for long enough to pass for a deadlock.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, cwd=root, env=environment, timeout=180, check=True
    )
    return done.stdout.decode().split()


def test_calls_after_the_main_thread_has_ended():
    start = "import jaxgauss; threading.Thread(target=later).start(); atexit.register(work)"
    assert printed(LARGE_CALL + start) == ["right"] * 2


def test_they_also_follow_a_call_that_used_the_threads():
    # JAX's own handler then runs first, and drops its back ends.
    start = "atexit.register(work); work(); threading.Thread(target=later).start()"
    assert printed(LARGE_CALL + start) == ["right"] * 3


def test_lapack_calls_do_not_wait_for_each_other():
    # They run side by side in the pieces of one call, in a user's threads, and in one program.
    script = """
from concurrent.futures import ThreadPoolExecutor
import jax
import numpy as np
import jaxgauss as jg

x = np.random.default_rng(0).standard_normal((512, 200, 80), np.float32)
fits = [jg.fit(x) for _ in range(3)]
fits += ThreadPoolExecutor(2).map(jg.fit, [x] * 6)
for fit in fits:
    np.testing.assert_allclose(fit.model.cov[-1], np.cov(x[-1].T, ddof=0), atol=1e-5)

divergence = jax.jit(lambda *covs: jg.kl_divergence(*(jg.Gaussian.from_cov(0, c) for c in covs)))
cov = fit.model.cov[:64]
for _ in range(50):
    np.testing.assert_allclose(divergence(cov, 2 * cov), 40 * (np.log(2) - 0.5), rtol=1e-4)
print("right")
"""
    assert printed(script) == ["right"]
