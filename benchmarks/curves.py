"""The curve law on published curves: unseen schedules, running trunks, the watch, and speed.

python -m benchmarks.curves DATA_FOLDER [schedules] [trunks] [watch] [speed] [--shipped]

Each file is scored with constants that were chosen without it, which takes some minutes. `--shipped` scores
the package's own constants, which have seen every file.
"""

import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.curve_studies import (
    evaluations_until_caught,
    laws_of_smaller_runs,
    part_way,
    studies,
    trunks_with_smaller_runs,
)
from benchmarks.timing import print_table
from benchmarks.tune_curves import others, tuned, tuned_with_alarm
from sl_tracker.curves.constants import LEARNT
from sl_tracker.curves.fitting import fit_split_curves
from sl_tracker.curves.running import follow

MPL_FITTED = ("constant_24000", "cosine_24000", "wsdcon_9")
# This many of each file's trunks are "the largest".
LARGEST = 3


def processor_seconds(job):
    started = time.process_time()
    result = job()
    return time.process_time() - started, result


def constant_and_shortest_cooldown(curves):
    """Name a constant run and its shortest cooldown, or the shortest of all if none has its length."""
    constant = next((each for each in curves if each.run.startswith("const")), None)
    cooled = [each for each in curves if each.run.startswith("lin")]
    if constant is None or not cooled:
        return ()
    cooled = [each for each in cooled if each.schedule.length == constant.schedule.length] or cooled
    shortest = min(cooled, key=lambda each: float(each.run[3:].split("-")[0]) * each.schedule.length)
    return constant.run, shortest.run


def misses(law, curves):
    """Give each curve's mean error, that after step 1,000, the last, the share held and the width."""
    rows = []
    for each in curves:
        found = law.predict(params=each.params, schedule=each.schedule, steps=each.steps)
        error, held = (
            (found["loss"] / each.loss - 1).abs(),
            (found["low"] <= each.loss) & (each.loss <= found["high"]),
        )
        width = (found["high"] / found["low"] - 1).median()
        rows.append([error.mean(), error[each.steps > 1000].mean(), error.iloc[-1], held.mean(), width])
    return np.array(rows)


def summary(rows):
    mean, late, last, held, width = rows.mean(axis=0)
    return [len(rows), f"{mean:.3%}", f"{late:.3%}", f"{last:.2%}", f"{held:.0%}", f"{width:.1%}"]


def schedules(folder, constants):
    table, found = [], []
    for name, curves in studies(folder, "mpl").items():
        law = fit_split_curves([each for each in curves if each.run in MPL_FITTED], constants("mpl"))
        found.append(misses(law, [each for each in curves if each.run not in MPL_FITTED]))
        table.append([name, *summary(found[-1])])
    table.append(["mpl, all", *summary(np.vstack(found))])
    by_size = studies(folder, "mpl")
    smaller = [each for name in ("mpl_25m", "mpl_100m") for each in by_size[name]]
    law = fit_split_curves(smaller, constants("mpl"))
    table.append(["mpl, 400M from 25M and 100M", *summary(misses(law, by_size["mpl_400m"]))])

    found, laws, sweeps = {}, {}, studies(folder, "schaipp")
    for name, curves in sweeps.items():
        if fitted := constant_and_shortest_cooldown(curves):
            laws[name] = fit_split_curves(
                [each for each in curves if each.run in fitted], constants("schaipp")
            )
            found[name] = misses(laws[name], [each for each in curves if each.run not in fitted])
    for sweep in ("sweep_124m", "rerun_124m", "sweep_209m", ""):
        rows = np.vstack([each for name, each in found.items() if name.startswith(sweep)])
        table.append([f"schaipp, {sweep or 'all'}", *summary(rows)])
    other_peaks = [*sweeps["sweep_124m at 0.0005"], *sweeps["sweep_124m at 0.002"]]
    table.append(
        ["schaipp, half and twice the peak", *summary(misses(laws["sweep_124m at 0.001"], other_peaks))]
    )
    header = ["Curves", "Unseen", "Mean error", "After step 1,000", "At the end", "Held", "Width"]
    print_table(header, table, "Unseen schedules")


def final_forecast(law, trunk, branch, share):
    """Give the error of the forecast of a branch's last loss, its width, and whether it held."""
    if share:
        found = follow(law, part_way(trunk, branch, share)).future.iloc[-1]
    else:
        found = law.predict(params=trunk.params, schedule=branch.schedule, steps=branch.steps[-1:]).iloc[0]
    real = branch.loss[-1]
    return found["loss"] / real - 1, found["high"] / found["low"] - 1, found["low"] <= real <= found["high"]


def forecast_row(results):
    errors, widths, held = np.transpose(results)
    return [f"{np.abs(errors).mean():.2%}", f"{np.median(widths):.1%}", f"{held.sum():.0f} of {len(held)}"]


def trunks(folder, constants):
    table, quarter = [], []
    for name in ("ladder", "gemstones"):
        curves = studies(folder, name)[name]
        cases = [(law, t, b[-1]) for t, b, law in laws_of_smaller_runs(curves, 3, constants(name)) if b]
        for share in (0, 0.25, 0.5, 0.75):
            results = [final_forecast(*case, share) for case in cases]
            table.append([name, f"{share:.0%}", *forecast_row(results[:LARGEST]), *forecast_row(results)])
            print(
                name,
                share,
                "missed:",
                *(t.run for (_, t, _), each in zip(cases, results, strict=True) if not each[2]),
            )
            if share == 0.25:
                quarter += results[:LARGEST]
                print(
                    name, *(f"{t.run} {each[0]:+.2%}" for (_, t, _), each in zip(cases, results, strict=True))
                )
        results = []
        for trunk, branches, smaller in list(trunks_with_smaller_runs(curves, 3))[:LARGEST]:
            short = [each.take(each.steps <= 0.26 * branches[-1].steps[-1]) for each in smaller]
            law = fit_split_curves([each for each in short if len(each.steps)], constants(name))
            results.append(final_forecast(law, trunk, branches[-1], 0.25))
        table.append([name, "25%, where the others end too", *forecast_row(results), "", "", ""])
    table.append(["both", "25%", *forecast_row(quarter), "", "", ""])
    header = ["Curves", "Seen", f"Largest {LARGEST}: error", "Width", "Held", "All: error", "Width", "Held"]
    print_table(header, table, "\nThe final loss of a running trunk")


def caught(delays):
    found = [delay for delay in delays if delay is not None]
    return f"{len(found)} of {len(delays)}" + (f", median {np.median(found):g}" if found else "")


def watch(folder, constants):
    table = []
    for name in ("gemstones", "ladder"):
        for gap in (1.5, 3, 8):
            cases = [
                (law, t)
                for t, _, law in laws_of_smaller_runs(studies(folder, name)[name], gap, constants(name))
            ]
            healthy = [follow(*case).evaluations["off_track"].to_numpy() for case in cases]
            print(
                name,
                gap,
                "flagged:",
                *(t.run for (_, t), flags in zip(cases, healthy, strict=True) if flags.any()),
            )
            halfway = [[int(np.searchsorted(t.steps, t.steps[-1] / 2))] for _, t in cases]
            quartiles = [[int(share * len(t.steps)) for share in (0.25, 0.5, 0.75)] for _, t in cases]
            row = [name, f"{gap}×", f"{sum(flags.any() for flags in healthy)} of {len(cases)}"]
            for onsets, excess in (
                (halfway, 0.015),
                (quartiles, 0.015),
                (quartiles, 0.03),
                ([[0]] * len(cases), 0.03),
            ):
                pairs = [(case, at) for case, some in zip(cases, onsets, strict=True) for at in some]
                row.append(caught([evaluations_until_caught(*case, at, excess) for case, at in pairs]))
            table.append(row)
    header = ["Curves", "Gap in size", "Healthy trunks ever flagged", "1.5% from half the tokens"]
    print_table(
        [*header, "1.5% from a quartile", "3% from a quartile", "3% from the start"], table, "\nThe watch"
    )


def simulated(curves, steps):
    """Make runs of many sizes and decays, with 100 evaluations each, to be timed."""
    random, tables, rates = np.random.default_rng(0), [], {}
    at = np.linspace(0, steps, 101).astype(int)[1:]
    for run, params in enumerate(np.geomspace(1e7, 1e9, 10)[np.arange(curves) % 10]):
        schedule = sl_tracker.Schedule.standard(
            steps, peak=1e-3, warmup=steps // 200, decay=random.uniform(0.1, 0.9)
        )
        rates[str(run)], tokens = schedule.at(np.arange(1, steps + 1)), at * 1e10 / steps
        loss = 1.7 + 400 / params**0.34 + 410 / tokens**0.28 + 0.1 * np.sqrt(schedule.at(at) / 1e-3)
        loss *= random.normal(1, 0.001, len(at))
        tables.append(
            pd.DataFrame({"run": str(run), "params": params, "step": at, "tokens": tokens, "loss": loss})
        )
    return pd.concat(tables), rates


def speed(folder, _):
    jobs, table = {}, []
    rows = pd.read_csv(folder / "mpl_curves.csv").query("study == 'mpl_400m' and not holdout")
    rates = {
        c.run: c.schedule.at(np.arange(1, c.schedule.length + 1)) for c in studies(folder, "mpl")["mpl_400m"]
    }
    jobs["One size of mpl"] = lambda: (rows, rates)
    for curves, steps in ((10, 10**5), (10, 10**6), (100, 10**4), (1000, 10**4)):
        jobs[f"{curves:,} curves of {steps:,} steps"] = lambda size=(curves, steps): simulated(*size)
    for name, make in jobs.items():
        curves, given = make()
        fitting, law = processor_seconds(lambda: sl_tracker.fit_curves(curves, schedules=given))  # noqa: B023
        asked = {"params": law.sizes[-1], "schedule": max(given.values(), key=len)}
        forecasting, _ = processor_seconds(lambda: law.predict(**asked))  # noqa: B023
        tracemalloc.start()
        sl_tracker.fit_curves(curves, schedules=given)
        table.append(
            [name, f"{fitting:.2f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}", f"{forecasting:.2f}"]
        )
        tracemalloc.stop()
    print_table(["Curves", "Fit (s)", "Its peak memory (MB)", "Forecast of 200 steps (s)"], table, "Speed")


def main(folder, *words):
    parts = {"schedules": schedules, "trunks": trunks, "watch": watch, "speed": speed}
    for name in [word for word in words if word in parts] or parts:
        choose = tuned if name == "schedules" else tuned_with_alarm
        parts[name](
            Path(folder),
            lambda scored, choose=choose: (
                LEARNT if "--shipped" in words else choose(Path(folder), others(scored))
            ),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
