import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.callbacks.launch import ROOT, environment, torchrun
from tests.stores import free_port

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_plain_loop(example, store):
    example("plain_loop.py")
    points = store.points("plain-loop").sort_values("tokens")
    assert (list(points.tokens), set(points.left_out)) == ([16e3, 32e3, 64e3], {""})
    assert points.loss.is_monotonic_decreasing


def test_gpt_ladder(example, store):
    example("gpt_ladder.py", "--steps", "80")
    points = store.points("gpt-ladder")
    assert (len(points), points.params.nunique(), set(points.left_out)) == (20, 5, {""})
    assert len(store.runs("analysis", "gpt-ladder")) == 1


def test_sharded_trunk_and_its_decay_job_through_the_slurm_script(example, store, tmp_path):
    trunk = torchrun(tmp_path, EXAMPLES / "sharded.py", "--budgets", "10240", "15360")
    assert trunk.returncode == 0, trunk.stderr
    assert sorted(store.points("sharded").left_out.str[:25]) == ["", "waiting for the decay job"]

    # Slurm itself is stood in for: one node, which is this machine.
    for name, body in {"srun": 'exec "$@"', "scontrol": "echo 127.0.0.1"}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {
        "SLURM_JOB_NODELIST": "here",
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
        "SLURM_GPUS_ON_NODE": "2",
    }
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    job = subprocess.run(
        ["bash", EXAMPLES / "decay.sbatch", EXAMPLES / "sharded.py", *Path("forks").iterdir()],
        env=environment(tmp_path) | slurm | {"PATH": path, "MASTER_PORT": str(free_port())},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert job.returncode == 0, job.stderr
    points = store.points("sharded").sort_values("tokens")
    assert (list(points.tokens), set(points.left_out), points.run.nunique()) == ([10240, 15360], {""}, 1)
