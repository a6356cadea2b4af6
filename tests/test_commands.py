"""The main job and the benchmark, at small sizes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgauss import __main__ as job


def test_main_job(capsys):
    assert job.main(["--datasets", "300", "--dim", "3"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == 5


def test_main_job_fails_on_a_wrong_answer(capsys, monkeypatch):
    fit = job.jg.fit
    monkeypatch.setattr(job.jg, "fit", lambda x: fit(1.1 * x))
    assert job.main(["--datasets", "300", "--dim", "3"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_main_job_refuses_too_few_samples(capsys):
    with pytest.raises(SystemExit, match="2"):
        job.main(["--samples", "3"])
    assert "--samples must be above --dim" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_command_for_a_card_on_this_device(tmp_path):
    command = [sys.executable, "-m", "benchmarks.card", tmp_path, "--no-tests", "--bytes", "99999"]
    subprocess.run([*command, "--rows", "gradient 2"], cwd=Path(__file__).parents[1], check=True)
    table = (tmp_path / "figures.md").read_text("utf-8")
    assert "| gradient B=3263 p=2 |" in table and "The faster for `gradient`" in table


@pytest.mark.exhaustive
def test_benchmark_compares_and_writes_json(tmp_path):
    path = tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks", "--repeats", "1", "--json", path]
    command += ["--row", "logpdf", "5", "2", "--row", "condition", "5", "2"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    rows = json.loads(path.read_text())["rows"]
    assert [row["row"] for row in rows] == ["logpdf B=5 p=2", "condition B=5 p=2"]
    assert all("plain JAX" in row["peer_seconds"] for row in rows)
