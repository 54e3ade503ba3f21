"""What the callback costs a training run, for each front end: python -m benchmarks.overhead

Steps are timed from inside the model, with and without the callback, so each figure holds all that the
callback adds. Time that other threads of the process spend is added in full. With --cpu the training
thread's own CPU time replaces the wall clock, for a machine that is busy with other work.
"""

import contextlib
import io
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from unittest.mock import patch

import lightning
import mlflow
import psutil
import torch
import transformers
from torch import nn

from benchmarks.timing import print_table
from sl_tracker.callbacks import ScalingRun
from sl_tracker.callbacks import huggingface as for_transformers
from sl_tracker.callbacks import lightning as for_lightning
from sl_tracker.callbacks.core.learning_rates import Rates
from sl_tracker.callbacks.trunk.trunk import Trunk

STEP_SECONDS, EVALUATION_SECONDS = 0.010, 0.050
ROWS, CONTEXT = 4, 16
# The machine's speed drifts by more than is being measured, so runs are paired and the median is taken.
SKIPPED, DECAY_STEPS, PAIRS = 20, 100, 11
thread_clock = time.thread_time if "--cpu" in sys.argv else time.perf_counter


def clock():
    return thread_clock() + time.process_time() - time.thread_time()


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Model(nn.Module):
    """Real layers and a real optimizer, with each forward pass padded by a fixed amount of work."""

    def __init__(self, layers, padding, stamps):
        super().__init__()
        self.table = nn.Embedding(256, 32)
        self.layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers)))
        self.padding, self.stamps = padding, stamps

    def forward(self, input_ids):
        print(clock(), file=self.stamps)  # a file, since a branch would take back what it added to a list
        spin(self.padding)
        return {"loss": self.layers(self.table(input_ids)).square().mean()}


def in_plain_loop(model, optimizer, rows, keywords):
    def step(batch):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    batches = torch.utils.data.DataLoader(rows, ROWS)
    with ScalingRun(model, optimizer, step, **keywords) if keywords else contextlib.nullcontext() as run:
        for batch in batches:
            (run.step if run else step)(batch)


def in_lightning(model, optimizer, rows, keywords):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return optimizer

    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    callbacks = [for_lightning.ScalingCallback(**keywords)] if keywords else []
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **off)
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, ROWS))


def in_transformers(model, optimizer, rows, keywords):
    options = {"save_strategy": "no", "logging_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=ROWS, num_train_epochs=1, **options
    )
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, constant))
    if keywords:
        for_transformers.ScalingCallback(**keywords).attach(trainer)
    trainer.train()


FRONTS = {"plain loop": in_plain_loop, "Lightning": in_lightning, "Transformers": in_transformers}


def stamps_of(front, steps, layers, padding, **keywords):
    """When each forward pass began, those of branches included."""
    model = Model(layers, padding, io.StringIO())
    rows = [{"input_ids": row} for row in torch.randint(256, (steps * ROWS, CONTEXT))]
    if keywords:
        keywords |= {"experiment": "overhead", "tokens_per_step": ROWS * CONTEXT}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        front(model, torch.optim.AdamW(model.parameters()), rows, keywords)
    return [float(line) for line in model.stamps.getvalue().split()]


def span(stamps, steps):
    return stamps[-1] - stamps[-1 - steps]


def logging_step(front):
    """The median time in the callback's core on a step that logs, among real steps of the front end.

    A framework's step varies by more than this from run to run, so it cannot be had as a difference.
    """
    hooks = {Trunk: ("begin", "pause", "end"), Rates: ("_before", "_after")}
    calls = {name: [] for names in hooks.values() for name in names}

    def timed(owner, name):
        method = getattr(owner, name)

        def wrapper(*args, **keywords):
            started = time.perf_counter()
            result = method(*args, **keywords)
            calls[name].append(time.perf_counter() - started)
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, names in hooks.items():
            stack.enter_context(patch.multiple(owner, **{name: timed(owner, name) for name in names}))
        stamps_of(front, 500, 1, 0, log_every=1)
    return sum(statistics.median(times) * len(times) / 500 for times in calls.values())


def mlflow_step():
    """The same five metrics through MLflow's own asynchronous call, a step apart."""
    times, names = [], ("tokens", "flops", "lr", "tokens_per_second", "mfu")
    with mlflow.start_run():
        for step in range(200):
            started = time.perf_counter()
            mlflow.log_metrics(dict.fromkeys(names, float(step)), step=step, synchronous=False)
            times.append(time.perf_counter() - started)
            time.sleep(STEP_SECONDS)
        mlflow.flush_async_logging()
    return statistics.median(times)


def padding_for(front, layers):
    return max(STEP_SECONDS - span(stamps_of(front, SKIPPED + 50, layers, 0), 50) / 50, 0)


def loop_overhead(front):
    """The share that logging adds to a second of steps, in which the writer wakes twice."""
    padding, steps = padding_for(front, 1), 100

    def seconds(**keywords):
        return span(stamps_of(front, SKIPPED + steps + 1, 1, padding, **keywords), steps)

    return statistics.median(seconds(log_every=10) / seconds() - 1 for _ in range(PAIRS))


def branch_overhead(front):
    """What a branch adds, recording included, beyond the same steps in the trunk and its evaluation."""
    padding, steps = padding_for(front, 12), SKIPPED + DECAY_STEPS
    branch = {
        "budgets": [steps * ROWS * CONTEXT],
        "decay": DECAY_STEPS / steps,
        "evaluate": lambda: spin(EVALUATION_SECONDS) or 1.0,
    }
    shares = []
    for _ in range(PAIRS):
        # Both from the step before the fork to the step after the branch.
        plain = span(stamps_of(front, steps + 1, 12, padding), DECAY_STEPS + 1)
        branched = span(stamps_of(front, steps + 1, 12, padding, **branch), 2 * DECAY_STEPS + 1)
        shares.append((branched - plain) / (plain * DECAY_STEPS / (DECAY_STEPS + 1) + EVALUATION_SECONDS) - 1)
    return statistics.median(shares)


def memory_growth():
    """Bytes of resident memory gained between step 100,000 and step 1,000,000 of an empty loop."""
    model, sizes = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    with ScalingRun(model, optimizer, bool, experiment="long", tokens_per_step=1, flops_per_token=1) as run:
        for steps in (100_000, 900_000):
            for _ in range(steps):
                run.step()
            sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ |= {"SL_TRACKER_SPOOL": "spool", "MLFLOW_TRACKING_URI": "sqlite:///overhead.db"}
    theirs, rows = mlflow_step(), []
    for name, front in FRONTS.items():
        ours = logging_step(front)
        shares = [f"{measure(front):+.1%}" for measure in (loop_overhead, branch_overhead)]
        rows.append([name, f"{ours * 1e6:.0f} µs", f"1/{theirs / ours:.0f}", *shares])
    versus = f"Against `log_metrics(synchronous=False)`, {theirs * 1e6:.0f} µs"
    print_table(["Front end", "A logging step", versus, "10 ms steps, logging every tenth", "A branch"], rows)
    print(f"Memory gained from step 100,000 to step 1,000,000: {memory_growth() / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        main()
