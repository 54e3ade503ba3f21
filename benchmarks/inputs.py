"""Laws in further inputs on published studies, and against LightGBM. Run with the data folder.

LightGBM is installed into an environment of its own on the first run.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.studies import read_file
from benchmarks.timing import print_table

REQUIREMENT = "lightgbm==4.7.0"
ENVIRONMENT = Path(__file__).parents[1] / ".venv-lightgbm"
TARGET = "loss_pile_cc"
# A run counts as near the best if its loss is within this share of the lowest at its N and D.
NEAR_BEST = 0.01
ROUTING_INPUTS = ["experts", "top_k", "routing_frequency", "flop_increase"]

Rows = Iterator[tuple[object, ...]]


def spearman(forecast: object, measured: pd.Series) -> float:
    return float(np.corrcoef(pd.Series(np.asarray(forecast)).rank(), measured.rank())[0, 1])


def r_squared(forecast: pd.Series, measured: pd.Series) -> float:
    return float(1 - np.mean((forecast.to_numpy() - measured.to_numpy()) ** 2) / np.var(measured.to_numpy()))


def held(forecast: pd.DataFrame, measured: pd.Series) -> float:
    return float(pd.Series(measured.to_numpy()).between(forecast["low"], forecast["high"]).mean())


def cpu_seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.process_time()
        job()
        times.append(time.process_time() - started)
    return min(times)


def regmix_split(folder: Path) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    table = read_file(folder, "regmix")
    hidden = table[table["holdout"]]
    return table[~table["holdout"]], [rows for _, rows in hidden.groupby("params")]


def regmix(folder: Path) -> Rows:
    """Rank each size's unseen mixtures at the fitted size, from each quarter of the runs and from all."""
    known, targets = regmix_split(folder)
    for first, count in [*((first, 128) for first in range(0, 512, 128)), (0, 512)]:
        fit = sl_tracker.fit(known[first : first + count], mixture="weight_*", metric=TARGET)
        forecasts = [fit.predict(1e6, 1e9, at=rows) for rows in targets]
        ranks = [spearman(each["loss"], rows[TARGET]) for each, rows in zip(forecasts, targets, strict=True)]
        yield f"runs {first + 1} to {first + count}", *ranks, held(forecasts[0], targets[0][TARGET])


def sld_mixture(folder: Path) -> Rows:
    table = read_file(folder, "sld_mixture").drop(columns="study")
    hidden = table[table["holdout"]]
    fit = sl_tracker.fit(table[~table["holdout"]], mixture="weight_*", losses="loss_*")
    forecast = fit.predict(hidden["params"], hidden["tokens"], at=hidden)
    for name in fit.settings.losses:
        ends = forecast[[f"{name}_low", f"{name}_high"]].set_axis(["low", "high"], axis=1)
        yield name, r_squared(forecast[name], hidden[name]), held(ends, hidden[name])


def routing(folder: Path) -> Rows:
    table, bare = read_file(folder, "routing"), ["study", "params", "tokens", "loss", "experts", "holdout"]
    cases = {
        "all four studies, four inputs": (table, ROUTING_INPUTS),
        "all four studies, experts alone": (table, ["experts"]),
        "no other column but total_params": (table[[*bare, "total_params"]], ["experts"]),
        "no other column at all": (table[bare], ["experts"]),
    }
    for router in ("hash", "rlr", "sbase"):
        rows = table[table["main_grid"] & table["study"].isin(["routing_dense", f"routing_{router}"])]
        cases[f"{router}'s main grid"] = rows, ["experts"]
    for name, (rows, inputs) in cases.items():
        hidden = rows[rows["holdout"]]
        fit = sl_tracker.fit(rows[~rows["holdout"]].drop(columns="study"), inputs=inputs)
        forecast = fit.predict(hidden["params"], hidden["tokens"], at=hidden)
        errors = np.abs(forecast["loss"].to_numpy() / hidden["loss"].to_numpy() - 1)
        yield (
            name,
            r_squared(forecast["loss"], hidden["loss"]),
            errors.mean(),
            errors.max(),
            held(forecast, hidden["loss"]),
        )


def steplaw(folder: Path) -> Rows:
    """Hide the largest size.

    The run nearest to the planned setting is set against the best that was measured.
    """
    table, inputs = read_file(folder, "steplaw_sweep"), ["lr", "batch_tokens"]
    is_hidden = table["params"] == table["params"].max()
    fit = sl_tracker.fit(table[~is_hidden], inputs=inputs)
    for (params, tokens), runs in table[is_hidden].groupby(["params", "tokens"]):
        best = sl_tracker.plan(fit, params=params, flops=6 * params * tokens).inputs
        nearest = runs.loc[sum(np.log(runs[name] / best[name]) ** 2 for name in inputs).idxmin(), "loss"]
        near = runs[runs["loss"] <= (1 + NEAR_BEST) * runs["loss"].min()]
        forecast = fit.predict(params, tokens, at=near)
        errors = np.abs(forecast["loss"].to_numpy() / near["loss"].to_numpy() - 1)
        yield (
            f"{tokens:.3g}",
            nearest / runs["loss"].min() - 1,
            errors.mean(),
            errors.max(),
            held(forecast, near["loss"]),
        )


def other_studies(folder: Path) -> Rows:
    """Forecast the runs near the best at the largest size, or the most tokens, of four more studies."""
    moe = read_file(folder, "moe_sweep").drop(columns="study")
    gemstones = read_file(folder, "gemstones").assign(aspect=lambda rows: rows["width"] / rows["depth"])
    cooled = read_file(folder, "schaipp_runs").query("study == 'sweep_124m' and schedule == 'wsd_linear'")
    cooled = cooled.assign(cooldown=(1 - cooled["decay_start"] / cooled["steps"]).round(2))
    for name, table, inputs, scale in (
        ("misfitting_lr_sweep", read_file(folder, "misfitting_lr_sweep"), ["lr"], "params"),
        ("moe_sweep", moe.assign(params=moe.pop("active_params")), ["lr", "batch_tokens"], "tokens"),
        ("gemstones", gemstones, ["aspect"], "params"),
        ("schaipp_runs", cooled, ["peak_lr", "cooldown"], "tokens"),
    ):
        is_hidden = table[scale] > table[scale].max() / 1.3
        hidden = table[is_hidden]
        best = hidden.groupby(["params", "tokens"])["loss"].transform("min")
        near = hidden[hidden["loss"] <= (1 + NEAR_BEST) * best]
        forecast = sl_tracker.fit(table[~is_hidden], inputs=inputs).predict(
            near["params"], near["tokens"], at=near
        )
        errors = np.abs(forecast["loss"].to_numpy() / near["loss"].to_numpy() - 1)
        yield name, ", ".join(inputs), len(near), errors.mean(), errors.max(), held(forecast, near["loss"])


def lightgbm(known: pd.DataFrame, targets: list[pd.DataFrame]) -> tuple[list[list[float]], float]:
    """Give LightGBM's forecasts, and the CPU time of its fit."""
    python = ENVIRONMENT / "bin" / "python"
    if not list(ENVIRONMENT.glob("lib/*/site-packages/lightgbm")):
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", REQUIREMENT], check=True)
    weights = [rows.filter(like="weight_").to_numpy().tolist() for rows in (known, *targets)]
    job = json.dumps({"weights": weights[0], "loss": known[TARGET].tolist(), "targets": weights[1:]})
    script = Path(__file__).with_name("lightgbm_side.py")
    answer = json.loads(
        subprocess.run(
            [python, "-P", script], input=job, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    )
    return answer["forecasts"], answer["seconds"]


def speed(folder: Path) -> Rows:
    """Time both on regmix's runs, and on ten times as many mixtures with noisy losses from its law."""
    known, _ = regmix_split(folder)
    weights, random = known.filter(like="weight_"), np.random.default_rng(0)
    many = pd.DataFrame(random.dirichlet(2 * weights.mean(), 10 * len(known)), columns=weights.columns)
    losses = sl_tracker.fit(known, mixture="weight_*", metric=TARGET).predict(1e6, 1e9, at=many)["loss"]
    many = many.assign(params=1e6, tokens=1e9, **{TARGET: losses * random.normal(1, 0.005, len(many))})
    for runs in (known, many):
        ours = cpu_seconds(lambda runs=runs: sl_tracker.fit(runs, mixture="weight_*", metric=TARGET))  # type: ignore[misc]
        yield f"{len(runs):,}", ours, lightgbm(runs, [])[1]


def main(folder: Path) -> None:
    known, targets = regmix_split(folder)
    theirs = [
        spearman(each, rows[TARGET]) for each, rows in zip(lightgbm(known, targets)[0], targets, strict=True)
    ]
    misses = ["mean error", "largest error", "held"]
    for title, header, rows in (
        (
            "regmix, Spearman:",
            ["fit", "1M", "60M", "1B", "held at 1M"],
            [*regmix(folder), ("LightGBM, 512 runs", *theirs, "")],
        ),
        ("sld_mixture:", ["loss", "R²", "held"], sld_mixture(folder)),
        ("routing, largest size hidden:", ["rows", "R²", *misses], routing(folder)),
        ("steplaw_sweep, largest size hidden:", ["tokens", "above the best", *misses], steplaw(folder)),
        ("Other studies:", ["file", "inputs", "runs", *misses], other_studies(folder)),
        ("CPU seconds for a fit with 17 weights:", ["runs", "sl-tracker", "LightGBM"], speed(folder)),
    ):
        print_table(header, ([f"{x:.4f}" if isinstance(x, float) else x for x in row] for row in rows), title)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
