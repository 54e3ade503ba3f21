"""The published loss curves, each with the learning rates that its authors describe."""

from dataclasses import replace

import numpy as np
import pandas as pd

from sl_tracker.curves.fitting import fit_split_curves
from sl_tracker.curves.running import follow
from sl_tracker.curves.schedules import Schedule
from sl_tracker.curves.table import Curve

FILES = ("mpl", "schaipp", "ladder", "gemstones")


def studies(folder, name):
    """Give a file's curves, as a list for each study."""
    return {"mpl": mpl, "schaipp": schaipp, "ladder": ladder, "gemstones": gemstones}[name](folder)


def curve(run, trunk, rows, schedule):
    rows = rows.sort_values("step")
    steps, tokens, loss = rows["step"].to_numpy(int), rows["tokens"].to_numpy(float), rows["loss"].to_numpy()
    return Curve(run, trunk, float(rows["params"].iloc[0]), schedule, steps, tokens, loss)


def mpl(folder):
    """Luo et al. 2025. The three sizes share their recipe, but are fitted apart, as in the paper."""
    table = pd.read_csv(folder / "mpl_curves.csv")
    return {
        study: [curve(run, run, rows, mpl_schedule(run)) for run, rows in runs.groupby("run")]
        for study, runs in table.groupby("study")
    }


def mpl_schedule(run):
    kind, *numbers = run.split("_")
    peak, warmup, last = 3e-4, 2160, int(numbers[-1])
    trunk = Schedule([1, warmup], [0, peak])
    if kind == "wsdcon":
        return Schedule([1, warmup, 8000, 8001, 16_000], [0, peak, peak, last * 1e-5, last * 1e-5])
    if kind == "constant":
        return Schedule([1, warmup, last], [0, peak, peak])
    if kind == "cosine":
        return trunk.annealed(warmup, last, "cosine", floor=0.1)
    if kind == "wsdld":
        return trunk.annealed(int(numbers[0]), last, "linear", floor=0.1)
    return trunk.annealed(int(numbers[0]), last, lambda done: 0.1**done)


def schaipp(folder):
    """Schaipp et al. 2025, with a study for each of their sweeps at each peak rate."""
    table, found = pd.read_csv(folder / "schaipp_curves.csv").groupby(["study", "run"]), {}
    for run in pd.read_csv(folder / "schaipp_runs.csv").itertuples():
        schedule = Schedule([1, 300, run.steps], np.array([0.01, 1, 1]) * run.peak_lr)
        if run.schedule != "constant":
            shape, floor = run.schedule.removeprefix("wsd_"), run.final_lr / run.peak_lr
            schedule = schedule.annealed(max(run.decay_start, 300), run.steps, shape, floor)
        rows = table.get_group((run.study, run.run))
        found.setdefault(f"{run.study} at {run.peak_lr:g}", []).append(
            curve(run.run, run.run, rows, schedule)
        )
    return found


def ladder(folder):
    table, found = pd.read_csv(folder / "ladder_curves.csv"), []
    peaks = table[table["phase"] == "trunk"].groupby("params")["lr"].max()
    for (run, end), rows in table.fillna({"end_step": 0}).groupby(["run", "end_step"]):
        peak, phase = peaks[rows["params"].iloc[0]], rows["phase"].iloc[0]
        decay, shape = {"trunk": (0, "sqrt"), "decay": (0.2, "sqrt"), "cosine": (1, "cosine")}[phase]
        floor = rows["lr"].iloc[-1] / peak if phase == "cosine" else 0
        schedule = Schedule.standard(
            rows["step"].max(), peak=peak, warmup=128, decay=decay, shape=shape, floor=floor
        )
        found.append(curve(f"{run} to {end:.0f}" if phase == "decay" else run, run, rows, schedule))
    return {"ladder": found}


def gemstones(folder):
    """McLeish et al. 2025. The files have no rates, so every trunk is given the same one."""
    trunks = {
        run: curve(run, run, rows, Schedule.standard(rows["step"].max(), warmup=80, decay=0))
        for run, rows in pd.read_csv(folder / "gemstones_curves.csv").groupby("run")
    }
    branches = []
    for (run, end), row in pd.read_csv(folder / "gemstones.csv").groupby(["run", "step"]):
        start = round(end * (row["tokens_before_decay"] / row["tokens"]).iloc[0])
        branches.append(
            curve(f"{run} to {end}", run, row, trunks[run].schedule.annealed(start, end, "linear"))
        )
    return {"gemstones": [*trunks.values(), *branches]}


def trunks_with_smaller_runs(curves, gap, fewest_sizes=3):
    """Give each trunk, from the largest down, with its branches and the runs that are `gap` times smaller.

    The trunk's schedule is that of its last branch, if it has one.
    """
    trunks = [
        each for each in curves if each.run == each.trunk and each.schedule.rates[-1] == each.schedule.peak
    ]
    for trunk in sorted(trunks, key=lambda each: -each.params):
        smaller = [each for each in curves if each.params * gap <= trunk.params]
        branches = [each for each in curves if each.trunk == trunk.run != each.run]
        if len({each.params for each in smaller}) >= fewest_sizes:
            yield trunk, sorted(branches, key=lambda each: each.steps[-1]), smaller


def laws_of_smaller_runs(curves, gap, constants, fewest_sizes=3):
    """Give each trunk with its branches and the law of the runs that are `gap` times smaller."""
    laws = {}
    for trunk, branches, smaller in trunks_with_smaller_runs(curves, gap, fewest_sizes):
        if len(smaller) not in laws:
            laws[len(smaller)] = fit_split_curves(smaller, constants)
        yield trunk, branches, laws[len(smaller)]


def part_way(trunk, branch, share):
    """Give the trunk after that share of the steps to a branch's end, with that end as its plan."""
    return replace(trunk.take(trunk.steps <= share * branch.steps[-1]), schedule=branch.schedule)


def spoiled(trunk, onset, excess):
    """Raise a trunk's losses from the evaluation numbered `onset` on."""
    return replace(trunk, loss=trunk.loss * np.where(np.arange(len(trunk.loss)) >= onset, 1 + excess, 1))


def evaluations_until_caught(law, trunk, onset, excess):
    """Count the first spoiled evaluation as one. None means that the run ends unnoticed."""
    rows = follow(law, spoiled(trunk, onset, excess)).evaluations.iloc[onset:]
    flagged = np.flatnonzero(rows["off_track"] & (rows["loss"] > rows["high"]))
    return int(flagged[0]) + 1 if flagged.size else None
