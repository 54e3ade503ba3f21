"""A ladder of runs with known curves, and the ways in which tools write it down."""

import csv
from dataclasses import dataclass

import numpy as np

BATCH, WARMUP, PEAK = 4096, 40, 2e-3


@dataclass(frozen=True)
class Run:
    params: int
    steps: int
    decay: float = 0.2

    @property
    def name(self):
        return f"n{self.params // 1000}k-{self.steps}"

    @property
    def rates(self):
        step = np.arange(1, self.steps + 1)
        left = (self.steps - step + 1) / (self.decay * self.steps) if self.decay else 1
        return PEAK * np.minimum(np.minimum(step / WARMUP, left), 1)

    def loss(self, step):
        fallen = 1 - self.rates[step - 1] / PEAK if step > WARMUP else 0
        return float(1.6 + 60 / self.params**0.33 + 90 / (BATCH * step) ** 0.3 - 0.08 * fallen)

    def entries(self, first=1, last=None):
        """(step, key, value) as a training loop logs them."""
        for step in range(first, (last or self.steps) + 1):
            if step % 10 == 0:
                yield step, "train/loss", self.loss(step) + 0.05
                yield step, "lr", float(self.rates[step - 1])
            if step % 50 == 0:
                yield step, "val/loss", self.loss(step)


LADDER = [Run(params, steps) for params in (200_000, 800_000, 3_200_000) for steps in (500, 1000, 2000)]


def to_tensorboard(folder, entries, **options):
    from torch.utils.tensorboard import SummaryWriter

    before = set(folder.glob("*tfevents*"))
    with SummaryWriter(folder) as writer:
        for step, key, value in entries:
            writer.add_scalar(key, value, step, **options)
    return (set(folder.glob("*tfevents*")) - before).pop()


def to_lightning(folder, entries, **settings):
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(folder, flush_logs_every_n_steps=10**6)
    logger.log_hyperparams(settings)
    for step, key, value in entries:
        logger.log_metrics({key.replace("/", "_"): value}, step - 1)
    logger.save()
    return folder / "lightning_logs" / f"version_{logger.version}" / "metrics.csv"


def to_chart(path, runs, key, axis="Step", scale=1):
    """Weights & Biases makes these in the browser: every cell quoted, and no newline at the end."""
    curves = {run.name: {step: x for step, name, x in run.entries() if name == key} for run in runs}
    with path.open("w", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(
            [axis, *(f"{name} - {key}{end}" for name in curves for end in ("", "__MIN", "__MAX"))]
        )
        for step in sorted(set().union(*curves.values())):
            writer.writerow(
                [step * scale, *(each.get(step, "") for each in curves.values() for _ in range(3))]
            )
    path.write_text(path.read_text().rstrip("\n"))
    return path


def to_run_table(path, runs=LADDER):
    path.write_text("run,params,batch_tokens\n" + "".join(f"{x.name},{x.params},{BATCH}\n" for x in runs))
    return path


def tear(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def rates_of(curves, run):
    from sl_tracker.points.curves import corners_by_run

    steps, rates = corners_by_run(curves)[run]
    return np.interp(np.arange(1, steps[-1] + 1), steps, rates)
