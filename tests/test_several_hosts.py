"""The several-hosts example, as two processes on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgauss as jg

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.exhaustive


@pytest.fixture
def rows(rng):
    return (rng.standard_normal((2001, 2)) + 5 * rng.integers(0, 3, (2001, 1))).astype(np.float32)


@pytest.fixture
def start(rows, tmp_path):
    """Starts the process with this index, and ends it after the test."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    with contextlib.ExitStack() as stack:

        def one(index, patience=20):
            np.save(path := tmp_path / f"{index}.npy", np.split(rows, [800])[index])
            command = [sys.executable, ROOT / "examples/several_hosts.py", path, tmp_path / "fit"]
            command += ["--process", str(index), "--coordinator", address, f"--patience={patience}"]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield one


@pytest.fixture
def processes(start):
    return [start(0), start(1)]


def test_two_processes_fit_what_one_does(processes, rows, tmp_path):
    assert [process.wait(240) for process in processes] == [0, 0]
    mixture = jg.fit_mixture(jax.random.key(0), rows, 3).model
    expected = {"mean": rows.mean(0, float), "cov": np.cov(rows.T, ddof=0)}
    expected |= {"weights": mixture.weights, "means": mixture.components.mean}
    with np.load(tmp_path / "fit.npz") as result:
        for name, value in (expected | {"covs": mixture.components.cov}).items():
            np.testing.assert_allclose(result[name], value, rtol=2e-5, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_process_ends_the_other_without_a_fit(processes, tmp_path, victim):
    assert any("holds" in line for line in processes[victim].stdout)
    processes[victim].kill()
    survivor = processes[1 - victim]
    assert "fitted" not in survivor.communicate(timeout=240)[0]
    assert survivor.returncode != 0
    assert not (tmp_path / "fit.npz").exists()


@pytest.mark.parametrize("index", [0, 1])
def test_a_process_gives_up_on_one_that_never_starts(start, tmp_path, index):
    # JAX alone would wait for five minutes.
    assert start(index, patience=2).wait(120) != 0
    assert not (tmp_path / "fit.npz").exists()
