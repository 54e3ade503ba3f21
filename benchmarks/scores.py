"""Scores forecast for hidden runs: python -m benchmarks.scores DATA_FOLDER"""

import sys
from pathlib import Path

import pandas as pd

import sl_tracker
from benchmarks.studies import read_file
from benchmarks.timing import print_table

# Absolute relative errors for OLMo 2 13B in Bhagia et al. 2024 (arXiv:2412.04403).
PUBLISHED = {"mmlu": 0.007, "piqa": 0.011, "hellaswag": 0.025, "arc_challenge": 0.175}


def forecast(known: pd.DataFrame, target: pd.Series, name: str, metric: str = "loss") -> pd.Series:
    curve = sl_tracker.fit_score(sl_tracker.fit(known, metric=metric), name)
    run = curve.predict(target["params"], target["tokens"]).iloc[0]
    run["observed"], run["error"] = target[name], run["score"] / target[name] - 1
    run["inside"] = run["score_low"] <= target[name] <= run["score_high"]
    run["curve_error"] = curve.at_loss(target[metric])["score"].iloc[0] / target[name] - 1
    return run


def show(title: str, runs: dict[str, pd.Series], published: dict[str, float]) -> None:
    rows = []
    for name, run in runs.items():
        forecast = f"{run.score:.3f} ({run.score_low:.3f} to {run.score_high:.3f})"
        errors = f"{run.error:+.1%}", f"{run.curve_error:+.1%}", f"{published[name]:.1%}" if published else ""
        rows.append((name, f"{run.observed:.3f}", forecast, *errors))
    table = pd.DataFrame(runs.values())
    means = [f"{table[name].abs().mean():.2%}" for name in ("error", "curve_error")]
    means.append(f"{sum(published.values()) / len(published):.1%}" if published else "")
    rows.append(("**mean absolute**", "", f"{table['inside'].sum()} of {len(table)} inside", *means))
    header = title, "Observed", "Forecast (95%)", "Error", "Error at the true loss", "Published error"
    print_table(header, rows)


def main(folder: Path) -> None:
    gadre = read_file(folder, "gadre").assign(error17=lambda table: 1 - table["acc_mean17"])
    runs = {
        str(study): forecast(rows[rows["params"] < 6e9], rows.loc[rows["params"].idxmax()], "error17")
        for study, rows in gadre.groupby("study")
    }
    show("Gadre 6.9B, 1 − mean of 17 tasks", runs, {})

    olmo = read_file(folder, "olmo_ladder")
    ladder, target = olmo[~olmo["holdout"]], olmo.loc[olmo["params"].idxmax()]
    for through, metric in (("C4 loss", "loss"), ("the task's bits per byte", "bpb_{}")):
        runs = {task: forecast(ladder, target, f"acc_{task}", metric.format(task)) for task in PUBLISHED}
        show(f"OLMo 2 13B, through {through}", runs, PUBLISHED)

    tasks = [name.removeprefix("acc_") for name in olmo.filter(regex="^acc_")]
    every = pd.DataFrame(
        forecast(ladder, run, f"acc_{task}") for task in tasks for _, run in olmo[olmo["holdout"]].iterrows()
    )
    print(
        f"All {len(tasks)} tasks on OLMo 2 7B and 13B, through C4 loss: mean absolute error "
        f"{every['error'].abs().mean():.1%}, {every['inside'].sum()} of {len(every)} inside the interval."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
