"""How many decay branches estimates can save, and how well a plan's expected curve follows the real one.

    python -m benchmarks.estimates FOLDER

The largest sizes of each ladder are hidden and forecast. Of the other trunks, only those of the few smallest
sizes keep their branches.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

import sl_tracker
from benchmarks.curve_studies import studies
from sl_tracker.numerics import group_close_values
from sl_tracker.points.curves import check_curves
from sl_tracker.points.schedules import schedule_text

# Sizes within this factor of the largest are hidden.
HIDDEN_WITHIN = 3
# Gemstones' shapes come in five classes of size, each this wide in the logarithm at most.
SAME_SIZE = 0.3


def ladder_of(folder, name):
    """Give the trunks and their branches as a curves table."""
    rows = [
        pd.DataFrame(
            {"run": each.run, "trunk": each.trunk, "params": each.params, "step": each.steps}
            | {
                "tokens": each.tokens,
                "loss": each.loss,
                "annealed": (each.run != each.trunk) & (each.steps == each.steps[-1]),
            }
        ).assign(schedule=text_of(each.schedule))
        for each in studies(folder, name)[name]
        if "cos" not in each.run
    ]
    return check_curves(pd.concat(rows))


def text_of(schedule):
    steps = np.arange(1, schedule.length + 1)
    return schedule_text(steps, schedule.at(steps))


def points_of(curves):
    """Give a point for each branch, and a row for each trunk that has none."""
    ends = curves.groupby("run").tail(1)
    ends = ends[ends["annealed"] | ~ends["trunk"].isin(ends.loc[ends["annealed"], "trunk"])]
    return sl_tracker.read_points(ends[["params", "tokens", "loss", "annealed"]].assign(run=ends["trunk"]))


def forecast(points, hidden):
    try:
        fit = sl_tracker.fit(points)
    except sl_tracker.TooFewPoints:
        return "no law"
    scored = score(fit.predict(hidden["params"], hidden["tokens"]), hidden["loss"].to_numpy())
    return scored + " (failed its checks)" * fit.findings.failed


def score(forecasts, measured):
    if not len(measured):
        return ""
    loss, low, high = forecasts[["loss", "low", "high"]].to_numpy().T
    inside = ((low <= measured) & (measured <= high)).sum()
    error, width = np.abs(loss / measured - 1).mean(), np.mean((high - low) / loss)
    return f"{error:.2%}, {inside}/{len(loss)} in {width:.1%}"


def branches_saved(known, hidden):
    size, is_trunk = group_close_values(known["params"].to_numpy(), SAME_SIZE), known["run"] == known["trunk"]
    for count in range(1, size.max() + 2):
        curves = known[is_trunk | (size < count)]
        points = points_of(curves)
        both = sl_tracker.with_estimates(points, curves)
        row = {"sizes": count, "branches": curves["annealed"].sum(), "without": forecast(points, hidden)}
        if "estimated" in both:
            estimates = both[both["estimated"]]
            forced = both.assign(left_out=both["left_out"].mask(both["estimated"], ""))
            row |= {"fed": f"{(estimates['left_out'] == '').sum()}/{len(estimates)}"}
            row |= {"as chosen": forecast(both, hidden), "all fed": forecast(forced, hidden)}
            row |= {"estimates": against_branches(estimates, known[known["annealed"]])}
        yield row


def against_branches(estimates, branches):
    """Score the estimates that lie among their trunk's real branches, whose losses are interpolated."""
    measured = []
    for row in estimates.itertuples():
        own = branches[branches["trunk"] == row.run].sort_values("tokens")
        is_among = len(own) and 0.99 * own["tokens"].min() <= row.tokens <= 1.01 * own["tokens"].max()
        curve = is_among and PchipInterpolator(np.log(own["tokens"]), own["loss"])
        measured.append(float(curve(np.log(row.tokens))) if is_among else np.nan)
    rows = estimates.assign(measured=measured).dropna(subset="measured")
    return score(rows.rename(columns={"loss_low": "low", "loss_high": "high"}), rows["measured"].to_numpy())


def expected_curves(known, hidden):
    """Plan each hidden trunk's last branch, and score the curve from a tenth of the run on."""
    fit, law, scored = sl_tracker.fit(points_of(known)), sl_tracker.fit_curves(known), []
    for end in hidden[hidden["annealed"]].sort_values("step").groupby("trunk").tail(1).itertuples():
        plan = sl_tracker.plan(
            fit,
            flops=6 * end.params * end.tokens,
            params=end.params,
            curves=law,
            tokens_per_step=round(end.tokens / end.step),
        )
        shared = (hidden["run"] == end.trunk) & hidden["step"].between(0.1 * end.step, 0.8 * end.step)
        real = hidden[shared | (hidden["run"] == end.run)]
        curve = {
            name: np.interp(real["step"], plan.curve["step"], plan.curve[name])
            for name in ("loss", "low", "high")
        }
        scored.append(pd.DataFrame(curve).assign(measured=real["loss"].to_numpy()))
    rows = pd.concat(scored)
    return f"{len(scored)} runs: {score(rows, rows['measured'].to_numpy())}"


def main(folder):
    for name in ("ladder", "gemstones"):
        curves = ladder_of(folder, name)
        is_hidden = curves["params"] * HIDDEN_WITHIN > curves["params"].max()
        known, hidden = curves[~is_hidden], curves[is_hidden]
        print(f"{name}: mean error, and how many lie inside intervals of what width")
        print(
            pd.DataFrame(branches_saved(known, hidden[hidden["annealed"]])).to_string(index=False, na_rep="")
        )
        print(f"Expected curves of {expected_curves(known, hidden)}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
