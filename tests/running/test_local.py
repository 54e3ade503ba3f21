"""Real jobs in real local processes."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.running.launched_job import LaunchedJob
from sl_tracker.running.local import visible_gpus
from sl_tracker.running.training import Command
from tests.callbacks.launch import ROOT
from tests.running import toy
from tests.running.toy import BATCH, job_of, note, notes, params_of
from tests.stores import Store

SCRIPTS = Path(__file__).parent


def test_each_way_for_a_job_to_end_is_told_apart_and_paid_for(run_jobs, store, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    fates = ["fine", "flaky", "raises", "killed", "diverges", "pre-empted", "larger", "no callback"]
    jobs = [job_of(seed=seed, lr=1e30 if fate == "diverges" else 0.01) for seed, fate in enumerate(fates)]
    jobs[6] = job_of(seed=6, margin=0.5)
    # Between the failures, so that the study as a whole is not taken to fail.
    jobs.insert(4, job_of(32))
    log = Path("steps.txt").absolute()

    def train(job):
        from torch.optim.optimizer import register_optimizer_step_post_hook

        fate = fates[job.seed]
        note("starts.txt", f"{job.id} {os.environ['CUDA_VISIBLE_DEVICES']}")
        is_first = sum(line.startswith(job.id) for line in notes("starts.txt")) == 1
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        register_optimizer_step_post_hook(lambda *_: os.write(descriptor, f"{job.size}\n".encode()))

        def in_loop(run):
            if run.steps == 50 and (fate == "raises" or (fate == "flaky" and is_first)):
                raise ValueError("the real cause")
            if run.steps == 50 and (fate == "killed" or (fate == "pre-empted" and is_first)):
                os.kill(os.getpid(), signal.SIGKILL if fate == "killed" else signal.SIGTERM)

        if fate != "no callback":
            toy.train(job, in_loop, flops_per_token=6 * params_of(job.size))

    study = run_jobs(train, jobs)

    runs = study.runs[study.runs["size"] == 16].set_index("seed").rename(index=dict(enumerate(fates)))
    assert {fate: (row.status, row.attempts) for fate, row in runs.iterrows()} == {
        "fine": ("finished", 1),
        "flaky": ("finished", 2),
        "raises": ("crashed", 2),
        "killed": ("crashed", 2),
        "diverges": ("diverged", 1),
        "pre-empted": ("finished", 2),
        "larger": ("too costly", 1),
        "no callback": ("crashed", 2),
    }
    assert runs.reason["raises"].endswith("ValueError: the real cause")
    assert "signal 9" in runs.reason["killed"] and "job=job" in runs.reason["no callback"]
    assert len(study.failures) == 3
    assert runs.flops["pre-empted"] < 1.06 * runs.flops["fine"] < runs.flops["flaky"]
    really_spent = sum(6 * params_of(int(size)) * BATCH for size in notes(log))
    assert really_spent <= study.spent_flops * (1 + 1e-9) < 1.06 * really_spent
    assert {line.split()[1] for line in notes("starts.txt")} == {"5", "7"}
    trunks = store.runs("trunk")
    assert len(trunks) == 8 and "RUNNING" not in {run.info.status for run in trunks}
    progress = capsys.readouterr().err
    assert "ValueError: the real cause" in progress and "spent " in progress and "running 16" in progress
    assert not list(Path("sl-tracker-jobs").glob("*/*/checkpoint"))


def test_data_that_runs_out_is_named_and_not_retried_and_the_points_before_it_stay(run_jobs):
    def train(job):
        def in_loop(run):
            if run.tokens >= job.budgets[0] + (1 if job.seed else -1) * 5 * BATCH:
                next(iter([]))

        toy.train(job, in_loop)

    runs = run_jobs(train, [job_of(seed=1), job_of(seed=0)]).runs

    assert runs[["status", "attempts"]].to_numpy().tolist() == [["finished", 1], ["crashed", 1]]
    assert runs["reason"].str.contains("data ran out after .* max_tokens").all()


def test_a_function_that_ignores_the_size_stops_the_study_at_the_second_size(run_jobs):
    def train(job):
        note("starts.txt", job.size)
        with patch.object(toy, "build", lambda _, build=toy.build: build(8)):
            toy.train(job)

    with pytest.raises(SlTrackerError, match=r"sizes 8 and 16 both have \d+ parameters.*job\.size"):
        run_jobs(train, [job_of(8), job_of(16), job_of(32)], workers=1)
    assert notes("starts.txt") == ["8", "16"]


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_frameworks_script_needs_no_parsing_and_resumes(framework, run_jobs, store, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    job = job_of(lr=0.03, margin=20)

    study = run_jobs([sys.executable, SCRIPTS / "framework_script.py", framework], [job])

    assert study.runs[["status", "attempts"]].to_numpy().tolist() == [["finished", 2]], study.runs.reason[0]
    points = store.points().sort_values("tokens")
    assert points[["tokens", "left_out"]].to_numpy().tolist() == [[budget, ""] for budget in job.budgets]
    assert points["lr"].tolist() == pytest.approx([0.03, 0.03])
    rows, rates = zip(*map(json.loads, notes("trunk.txt")), strict=True)
    assert rows == tuple(range(80))
    assert rates[:12] == pytest.approx([0.003 * min(step, 10) for step in range(1, 13)])
    assert rates[63] == pytest.approx(0.03) and rates[-1] < 0.002


def test_a_command_on_another_disk_is_followed_through_mlflow_and_leaks_no_password(
    run_jobs, guarded_store, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("remote.py").write_text(
        "import dataclasses, sl_tracker\nfrom tests.running import toy\n"
        "toy.train(dataclasses.replace(sl_tracker.current_job(), folder='/dev/null/elsewhere'))"
    )
    place = {"tracking_uri": guarded_store.uri, "experiment": guarded_store.experiment}

    study = run_jobs([sys.executable, "remote.py"], [job := job_of(margin=2)], **place)

    assert study.runs["status"].tolist() == ["finished"]
    assert 0.5 * job.flops < study.spent_flops < job.flops
    files = [path.read_bytes() for path in Path("sl-tracker-jobs").rglob("*") if path.is_file()]
    journal = str(Store(*place.values()).runs("journal")).encode()
    assert not any(b"a-password-for-tests" in each for each in (*files, journal))


def test_a_command_that_fails_stops_the_study_and_leaves_nothing_running(run_jobs):
    command = "sh -c 'sleep 600 & echo $! >> strays.txt; echo no such data set; exit 3'"

    with pytest.raises(SlTrackerError, match=r"(?s)every job fails.*code 3.*no such data set"):
        run_jobs(command, [job_of(seed=seed) for seed in range(9)])

    strays = [int(pid) for pid in notes("strays.txt")]
    assert len(strays) == 3
    assert not [pid for pid in strays if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def test_values_stay_single_arguments():
    size = "big; touch 'hacked' $(id) {lr}"
    job = LaunchedJob(**vars(job_of()) | {"size": size})

    words = Command.of("run --size {size} 'at lr={lr}' {budgets} {{seed}} ${HOME} '{\"a\": 1}'").filled(job)

    assert words == ["run", "--size", size, "at lr=0.01", "1280,2560", "{seed}", "${HOME}", '{"a": 1}']


def holds_a_lock(lock=threading.Lock()):  # noqa: B008
    return lambda job: lock


@pytest.mark.parametrize(
    ("train", "keywords", "message"),
    [
        ("python train.py {width}", {}, "unknown placeholder 'width'"),
        ("python 'train.py", {}, "No closing quotation"),
        ("", {}, "command is empty"),
        (None, {}, "must be a function"),
        ("no-such-program {size}", {}, "'no-such-program' was not found"),
        ("absent.py:train", {}, "absent.py:train cannot be loaded"),
        (holds_a_lock(), {}, "cannot be sent to another process"),
        ("true", {"workers": 0}, "workers must be"),
        ("true", {"experiment": ""}, "experiment must be text"),
        ("true", {"slurm": {"sizes": {3: {}}}}, "the size 3, which is not among"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    train, keywords, message, run_jobs, store, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match=message):
        run_jobs(train, [job_of()], **keywords)
    assert store.runs() == [] and not Path("sl-tracker-jobs").exists()


@pytest.mark.parametrize(("listed", "gpus"), [("", []), ("-1", []), ("2, GPU-a1", ["2", "GPU-a1"])])
def test_visible_gpus(listed, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == gpus
