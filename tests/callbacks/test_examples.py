import runpy
import sys
from pathlib import Path

import pytest

from tests.callbacks.launch import ROOT, environment, torchrun
from tests.slurm import slurm, slurm_cluster  # noqa: F401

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


def test_sharded_trunk_and_its_decay_job_through_the_slurm_script(example, store, slurm, tmp_path):  # noqa: F811
    trunk = torchrun(tmp_path, EXAMPLES / "sharded.py", "--budgets", "10240", "15360")
    assert trunk.returncode == 0, trunk.stderr
    assert sorted(store.points("sharded").left_out.str[:25]) == ["", "waiting for the decay job"]

    options = ["--wait", "--nodes=1", "--gpus-per-node=2", "--time=8", "--output=decay.log"]
    script = [EXAMPLES / "decay.sbatch", EXAMPLES / "sharded.py", *Path("forks").iterdir()]
    job = slurm.run("sbatch", *options, *script, env=environment(tmp_path))
    assert job.returncode == 0, job.stderr or Path("decay.log").read_text()
    points = store.points("sharded").sort_values("tokens")
    assert (list(points.tokens), set(points.left_out), points.run.nunique()) == ([10240, 15360], {""}, 1)
