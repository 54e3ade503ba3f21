"""Curves from the Multi-Power Law of Luo et al., summed step by step. The curve law has another form."""

from functools import cache

import numpy as np
import pandas as pd

from sl_tracker import Schedule

PEAK, TOKENS_PER_STEP = 1e-3, 1e6
SIZES = (2e7, 5e7, 1e8, 2e8, 4e8)


def wsd(steps, decay=0.2, shape="sqrt"):
    return Schedule.standard(steps, peak=PEAK, warmup=100, decay=decay, shape=shape)


def true_loss(params, schedule, steps):
    rates = schedule.at(np.arange(1, schedule.length + 1)) / PEAK
    area, falls = np.cumsum(rates), np.maximum(-np.diff(rates, prepend=0), 0)
    gains = [falls[:at] @ (1 - (1 + 0.02 * (area[at - 1] - area[:at])) ** -0.6) for at in steps]
    tokens = area[np.asarray(steps) - 1] * TOKENS_PER_STEP
    return 1.7 + 400 / params**0.34 + 410 / tokens**0.28 - 0.15 * np.array(gains)


def evaluations(run, params, schedule, steps, noise=0.001):
    steps = np.asarray(steps)
    wobble = np.random.default_rng([int(params), *run.encode()]).normal(1, noise, len(steps))
    columns = {
        "step": steps,
        "tokens": steps * TOKENS_PER_STEP,
        "loss": true_loss(params, schedule, steps) * wobble,
    }
    return pd.DataFrame({"run": run, "params": params, **columns})


@cache
def ladder(sizes=SIZES, steps=8000):
    """Give a table with a constant run and two decayed ones of each size, and their schedules."""
    kinds = {"constant": wsd(steps, 0), "short": wsd(steps // 2), "long": wsd(steps)}
    tables, schedules = [], {}
    for params in sizes:
        for kind, schedule in kinds.items():
            schedules[run := f"{kind} {params:g}"] = schedule
            tables.append(evaluations(run, params, schedule, range(200, schedule.length + 1, 200)))
    return pd.concat(tables, ignore_index=True), schedules
