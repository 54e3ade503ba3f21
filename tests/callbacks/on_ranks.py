"""Cases that test_distributed.py runs under torchrun, all in one launch. Each rank writes its verdicts."""

import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from sl_tracker import SlTrackerError
from sl_tracker.callbacks.trunk import run_log
from tests.callbacks import fronts, toy
from tests.callbacks.leave_group import leave_group
from tests.callbacks.toy import ROWS, assert_same, make_batch, schedule

CASES = {}
BUDGET, WINDOW = 2 * 20 * ROWS, (16, 20)


def case(function):
    CASES[function.__name__] = function


def place(name):
    return {"experiment": name, "tracking_uri": sys.argv[1]}


class Job(toy.Job):
    def __init__(self, kind, share=None):
        toy.seed_all()
        self.model = toy.make_model()
        if kind == "fsdp2":
            for module in (self.model[0], self.model):
                fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        else:
            self.model = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=toy.RATE)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share or schedule())
        self.evaluated = []
        toy.seed_all(dist.get_rank() + 1)

    def weights(self):
        return [
            getattr(each, "_local_tensor", each).detach().clone() for each in self.model.state_dict().values()
        ]

    def evaluate(self):
        self.evaluated.append(self.weights())
        toy.validation_loss(self.model)
        return {"loss": 1.0 + dist.get_rank(), "tokens": 1 + 2 * dist.get_rank()}


def exact(kind, **keywords):
    job = Job(kind)
    with job.run(budgets=[BUDGET], evaluate_every=7, weights_dir=kind, **place(kind), **keywords) as run:
        job.train(22, run)
    (point,) = run.points
    assert (point.tokens, point.params, point.loss, point.problem) == (BUDGET, 129, 1.75, "")
    assert point.flops == BUDGET * 352
    assert_same(job.weights(), Job(kind).train(22).weights())
    assert_same(job.evaluated[2], Job(kind, schedule(window=WINDOW)).train(20).weights())
    toy.make_model().load_state_dict(torch.load(next(Path(kind).iterdir())))


@case
def ddp_is_exact():
    exact("ddp")


@case
def fsdp2_is_exact():
    exact("fsdp2", snapshot_dir="snapshots")


@case
def uneven_tokens_add_up_and_one_rank_may_read_them():
    job, rank = Job("ddp"), dist.get_rank()
    with job.run(tokens_per_step=lambda batch: len(batch[0]), budgets=[600], **place("uneven")) as run:
        for step in range(1, 52):
            run.step(make_batch(rows=3 + 6 * rank))
            if rank == 0 and step % 3 == 0:
                assert run.state_dict()["tokens"] == 12 * step
    assert [(point.step, point.tokens) for point in run.points] == [(50, 600)]


@case
def ranks_that_share_a_batch_count_it_once():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    job = toy.Job()
    with job.run(data_group=mesh.get_group("data"), budgets=[20 * ROWS], **place("shared")) as run:
        job.train(20, run)
    assert [(point.step, point.tokens) for point in run.points] == [(20, 20 * ROWS)]


@case
def one_ranks_trouble_hangs_nobody():
    job, rank = Job("ddp"), dist.get_rank()
    with job.run(budgets=[BUDGET], evaluate=lambda: 1 / (1 - rank), **place("trouble")) as run:
        job.train(22, run)
    assert run.points[0].problem.startswith("evaluate raised ZeroDivisionError")
    assert_same(job.weights(), Job("ddp").train(22).weights())

    job = Job("ddp")
    with job.run(budgets=[BUDGET], snapshot_dir=f"lost-{rank}", **place("trouble")) as run:
        job.train(10, run)
        if rank == 1:
            Path("lost-1").rmdir()
            Path("lost-1").touch()
        job.train(12, run)
    assert "could not be kept" in run.points[0].problem
    assert_same(job.weights(), Job("ddp").train(22).weights())


@case
def failed_logging_on_rank_0_hangs_nobody():
    Path("file").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SL_TRACKER_SPOOL", "file/spool")
        job = Job("ddp")
        with job.run(budgets=[BUDGET], **place("no-spool")) as run:
            job.train(22, run)
    assert run.points[0].problem == ""
    with pytest.raises(SlTrackerError, match="experiment must be text"):
        job.train(1, job.run(experiment="x" * 300))


@case
def resuming_needs_each_ranks_state_and_says_so():
    for saver, problem in [(dist.get_rank(), ""), (0, "the checkpoint lacks this rank's fork")]:
        job = Job("fsdp2")
        with job.run(budgets=[BUDGET], **place(f"resume-{bool(problem)}")) as run:
            job.train(18, run)
        torch.save(run.state_dict(), f"run-{dist.get_rank()}.pt")
        dist.barrier()
        with job.run(budgets=[BUDGET], **place(f"resume-{bool(problem)}")) as run:
            run.load_state_dict(torch.load(f"run-{saver}.pt"))
            job.train(2, run)
        assert run.points[0].problem.split(";")[0] == problem
        if not problem:
            assert_same(job.evaluated[1], Job("fsdp2", schedule(window=WINDOW)).train(20).weights())


@case
def the_run_can_be_part_of_a_distributed_checkpoint():
    job = Job("fsdp2")
    with job.run(budgets=[BUDGET], **place("dcp")) as run:
        job.train(10, run)
        dcp.save({"run": run}, checkpoint_id="checkpoint")
    with job.run(budgets=[BUDGET], **place("dcp")) as run:
        dcp.load({"run": run}, checkpoint_id="checkpoint")
        job.train(10, run)
    assert [(point.tokens, point.problem) for point in run.points] == [(BUDGET, "")]


@case
def a_separate_job_decays_a_sharded_fork():
    job = Job("fsdp2")
    with job.run(budgets=[BUDGET], fork_dir="forks", **place("fork")) as run:
        job.train(22, run)
    assert_same(job.weights(), Job("fsdp2").train(22).weights())
    job = Job("fsdp2")
    with job.run(fork=next(Path("forks").iterdir()), **place("fork")) as run:
        job.train(4, run)
    assert_same(job.evaluated, [Job("fsdp2", schedule(window=WINDOW)).train(20).weights()])


def in_framework(front, options):
    budget = 1500
    start, end = fronts.window_of(budget, 0.3, ranks=2)
    assert start < 16 < end
    scaling = {"budgets": [budget], "decay": 0.3, **place(front)}

    def train(steps, scaling=None, **settings):
        return fronts.Job("gpt2", steps, scaling, options=options, **settings).train(front)

    job, scratch = train(end, scaling), train(end, share=schedule(window=(start, end)))
    assert_same(job.weights, train(end).weights)
    assert [point.tokens for point in job.points] == [fronts.tokens_after(end, ranks=2)]
    # Five validation rows do not divide between two ranks.
    assert job.points[0].loss == pytest.approx(fronts.true_loss(scratch.model), rel=1e-6)

    scaling |= place(f"{front}-resumed")
    train(16, scaling, save_at=16)
    dist.barrier()
    assert [(point.tokens, point.problem) for point in train(end, scaling, resume=True).points] == [
        (job.points[0].tokens, "")
    ]


@case
def transformers_with_ddp():
    in_framework("transformers", {"ddp_backend": "gloo"})


@case
def lightning_with_ddp():
    in_framework("lightning", {"strategy": "ddp", "devices": 2})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank():
        run_log.Recorder = None  # only rank 0 may talk to MLflow
    verdicts, path = {}, Path(f"verdicts-{dist.get_rank()}.json")
    for name in sys.argv[2:] or CASES:
        try:
            CASES[name]()
            verdicts[name] = "passed"
        except (Exception, pytest.fail.Exception):
            verdicts[name] = traceback.format_exc()
            raise
        finally:
            path.write_text(json.dumps(verdicts))
    leave_group()
