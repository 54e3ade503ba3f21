"""The CPU time that reading logs takes, and that following the learning rate takes on a training step.

python -m benchmarks.logs
"""

import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import sl_tracker
from sl_tracker.callbacks.core.learning_rates import RateHistory
from sl_tracker.callbacks.trunk.schedule_log import ScheduleLog
from tests.logs.written import BATCH, Run, to_lightning, to_tensorboard

COSINE_STEPS = 100_000


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def entries(steps):
    """Log a rate and a training loss every ten steps, and a validation loss every five hundred."""
    rates = Run(10**6, steps).rates
    for step in range(10, steps + 1, 10):
        yield from ((step, "lr", float(rates[step - 1])), (step, "train/loss", 2 + 30 / step**0.5))
        yield from [(step, "val/loss", 2 + 30 / step**0.5)] * (step % 500 == 0)


def reading(write, steps):
    with TemporaryDirectory() as folder:
        write(Path(folder), entries(steps))
        sizes = {"params": "1M", "batch_tokens": str(BATCH)}
        return cpu_seconds(lambda: sl_tracker.load_curves(Path(folder), columns=sizes))


def recording():
    """Give the seconds that following the rate takes on each step of a cosine, and the entries logged."""
    history, logged = RateHistory(), []
    log = ScheduleLog(history, lambda *entry: logged.append(entry))

    def train():
        for step in range(1, COSINE_STEPS + 1):
            history.add(step, {0: [1 + math.cos(math.pi * step / COSINE_STEPS)]}, later=False)
            log.follow(step, 1.0)

    return cpu_seconds(train) / COSINE_STEPS, len(logged)


if __name__ == "__main__":
    for write in (to_tensorboard, to_lightning):
        reading(write, 1000)
        times = ", ".join(f"{reading(write, steps):.2f} s for {steps:,} steps" for steps in (50_000, 500_000))
        print(f"{write.__name__.removeprefix('to_')}: {times}")
    seconds, count = recording()
    print(f"A cosine of {COSINE_STEPS:,} steps: {1e6 * seconds:.1f} µs a step, and {count} entries")
