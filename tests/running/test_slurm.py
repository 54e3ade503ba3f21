"""Real jobs on a real Slurm of one node."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from sl_tracker.errors import InputError, SlTrackerError
from tests.running import toy
from tests.running.toy import BATCH, job_of, note, notes
from tests.slurm import slurm, slurm_cluster  # noqa: F401

pytestmark = pytest.mark.usefixtures("slurm")


def wait_for_sigterm(run):
    """Otherwise so short a job could end before the signal has found its way to it."""
    toy.wait_for(lambda: run._trunk.job._was_signalled)


def train_on_two_ranks(job):
    import torch
    import torch.distributed as dist

    from sl_tracker.callbacks import ScalingRun

    dist.init_process_group("gloo")
    note(
        "ranks.txt", f"{dist.get_rank()} of {dist.get_world_size()} with {os.environ['CUDA_VISIBLE_DEVICES']}"
    )
    model, validation = torch.nn.parallel.DistributedDataParallel(toy.build(job.size)), torch.randn(64, 8)
    optimizer = torch.optim.AdamW(model.parameters(), job.lr)

    def train_step(batch):
        toy.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    evaluate = torch.no_grad()(lambda: toy.loss_of(model, validation))
    with ScalingRun(model, optimizer, train_step, job=job, evaluate=evaluate) as run:
        while not run.done:
            run.step(torch.randn(BATCH // 2, 8))
            if run.steps == 45 and len(notes("ranks.txt")) == 2 and dist.get_rank() == 0:
                # This is Slurm's warning that the time limit is near.
                os.kill(os.getppid(), signal.SIGUSR2)
                wait_for_sigterm(run)
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def requeued_at_once(slurm):  # noqa: F811
    """Slurm holds a requeued job back for two minutes, and this lets it go."""
    script = (
        "while sleep 1; do squeue -h -t PD -o %i | xargs -r -I @ scontrol update job=@ StartTime=now; done"
    )
    releasing = subprocess.Popen(["sh", "-c", script], stderr=subprocess.DEVNULL)
    yield
    releasing.kill()
    releasing.wait()


def test_a_job_of_two_gpus_is_requeued_at_its_time_limit_and_resumes(run_jobs, store):
    job = job_of()

    study = run_jobs(train_on_two_ranks, [job], slurm={"sizes": {16: {"gpus_per_node": 2}}})

    assert study.runs[["status", "attempts"]].to_numpy().tolist() == [["finished", 1]]
    assert sorted(notes("ranks.txt")) == ["0 of 2 with 0,1"] * 2 + ["1 of 2 with 0,1"] * 2
    assert store.points()[["tokens", "left_out"]].to_numpy().tolist() == [[each, ""] for each in job.budgets]
    assert study.spent_flops < job.flops


def test_a_pre_empted_job_resumes_and_one_that_dies_without_a_word_is_noticed(run_jobs, monkeypatch):
    monkeypatch.setattr("sl_tracker.running.slurm._QUEUE_SECONDS", 1)

    def train(job):
        assert os.environ["SL_TRACKER_SPOOL_ONLY"]
        note("starts.txt", f"{job.size} {os.environ.get('SLURM_RESTART_COUNT', 0)}")
        if job.size == 8:
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(0)

        def in_loop(run):
            if run.steps == 50 and "SLURM_RESTART_COUNT" not in os.environ:
                subprocess.run(["sbatch", "-p", "urgent", "-c", "2", "--wrap", "true"], check=True)
                wait_for_sigterm(run)

        toy.train(job, in_loop)

    study = run_jobs(train, [job := job_of(), job_of(8)], slurm={}, workers=1)

    assert study.runs[["status", "attempts"]].to_numpy().tolist() == [["finished", 1], ["crashed", 2]]
    assert notes("starts.txt") == ["16 0", "16 1", "8 0", "8 0"]
    assert study.spent_flops < job.flops
    assert "died without an exit code" in study.failures["reason"].item()


def test_jobs_in_the_queue_are_adopted_after_a_kill_and_cancelled_by_ctrl_c(run_jobs, slurm, monkeypatch):  # noqa: F811
    """Two of the three jobs fit on the node, and the third waits."""
    command, jobs = (
        "sh -c 'echo {id} >> starts.txt; exec sleep 600'",
        [job_of(seed=seed) for seed in range(3)],
    )

    def run_until_waiting(stop):
        def wait(_):
            toy.wait_for(lambda: len(notes("starts.txt")) >= 2)
            raise stop

        monkeypatch.setattr("sl_tracker.running.driver.Driver._wait", wait)
        with pytest.raises(stop):
            run_jobs(command, jobs, slurm={})
        return slurm.run("squeue", "--noheader", "--sort=i", "--format=%i %t").stdout.splitlines()

    queue = run_until_waiting(SystemExit)

    assert [line.split()[1] for line in queue] == ["R", "R", "PD"]
    assert run_until_waiting(SystemExit) == queue
    assert run_until_waiting(KeyboardInterrupt) == []
    assert sorted(notes("starts.txt")[:2]) == sorted(job.id for job in jobs[:2])


def test_wrong_options_are_refused(run_jobs):
    with pytest.raises(InputError, match="gpu_count"):
        run_jobs("true", [job_of()], slurm={"gpu_count": 2})
    with pytest.raises(SlTrackerError, match=r"(?is)Slurm refused the job.*invalid partition"):
        run_jobs("true", [job_of()], slurm={"partition": "absent"})
    assert not list(Path("sl-tracker-jobs").rglob("log-*"))
