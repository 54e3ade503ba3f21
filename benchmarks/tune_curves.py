"""Chooses the curve law's constants from published curves, for sl_tracker/curves/constants.py.

python -m benchmarks.tune_curves DATA_FOLDER

`tuned(folder, files)` reads only those files, so the benchmarks can leave out the one that they score.
"""

import itertools
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from pprint import pprint

import numpy as np

from benchmarks.curve_studies import (
    FILES,
    evaluations_until_caught,
    laws_of_smaller_runs,
    part_way,
    studies,
)
from sl_tracker.curves.constants import LEARNT, Alarm
from sl_tracker.curves.fitting import fit_split_curves
from sl_tracker.curves.law import multiplier
from sl_tracker.curves.running import follow

# The centres of these priors are learnt. Each file is first fitted with these wide ones, centred on
# a plain reading: noise in proportion to the rate, and progress in proportion to its sum.
WIDE = {
    "noise_by_progress": (0.0, 0.2),
    "slow_share": (0.0, 1.5),
    "slow_power": (0.0, 0.7),
    "slow_speed": (-5.0, 2.0),
    "fast_speed": (-2.0, 2.0),
    "fast_speed_by_rate": (0.0, 0.7),
    "root_share": (0.0, 0.7),
    "progress_by_peak": (1.0, 1.0),
    "noise_by_peak": (1.0, 1.0),
    "speed_by_peak": (1.0, 1.0),
    "peak_cost": (0.0, 0.02),
}
ROUND_SPREADS = {"noise": 0.001, "shared": 0.001, "wander": 0.001, "level": 0.005, "peak": 0.01}
UNTUNED = LEARNT._replace(
    priors={**LEARNT.priors, **WIDE},
    spreads={name: ROUND_SPREADS.get(name.split("_")[0], 0.05) for name in LEARNT.spreads},
    size_power=0.0,
    loss_power=0.0,
    size_length=2.0,
)
PLAIN_PARTS = ("noise", "early", "level_of", "pace_of_size")
SHAPES = [
    {"size_power": size_power, "loss_power": loss_power, "size_length": size_length}
    for size_power, loss_power, size_length in itertools.product((0.0, 0.2, 0.4), (0.0, 1.0), (2.0, 4.0))
]
ALARMS = [Alarm(*each) for each in itertools.product((3.5, 3.0, 2.5), (0.01, 0.0075), (0.05,))]
# A false alarm is as bad as this many faults that go unnoticed. Each trunk is given three faults.
FALSE_ALARM = 6


@cache
def whole_studies(folder, name):
    """Join a file's sizes and peak rates, where they share a recipe."""
    parts = studies(folder, name)
    if name == "schaipp":
        sweeps = {"rates": "rerun", "sizes": "long"}
        return [
            [
                replace(each, run=f"{key} {each.run}", trunk=f"{key} {each.run}")
                for key in keys
                for each in parts[key]
            ]
            for keys in ([key for key in parts if key.startswith(start)] for start in sweeps.values())
        ]
    return [[replace(c, run=f"{key} {c.run}", trunk=f"{key} {c.trunk}") for key in parts for c in parts[key]]]


@cache
def measured_coefficients(folder, name):
    """Fit each study with the form left to explain its decays. A coefficient that it cannot tell is NaN."""
    plain = {part: spread for part, spread in UNTUNED.spreads.items() if part.startswith(PLAIN_PARTS)}
    apart = [curves for curves in studies(folder, name).values() if 2 < len(curves) < 40]
    rows = []
    for curves in apart + whole_studies(folder, name):
        law = fit_split_curves(curves, UNTUNED._replace(spreads=plain))
        errors = dict(zip(law.coefficients, np.sqrt(law.theta_covariance.diagonal()), strict=True))
        # What a peak rate does shows only in a sweep, since elsewhere it goes with the size.
        is_sweep = len({(each.params, round(each.schedule.peak, 5)) for each in curves}) > len(law.sizes)
        is_known = [errors[key] < WIDE[key][1] / 2 and (is_sweep or "peak" not in key) for key in WIDE]
        rows.append(np.where(is_known, [law.coefficients[key] for key in WIDE], np.nan))
    return rows


def learnt_priors(folder, files):
    """Centre each prior on the median of the studies that measure it."""
    measured = np.array([row for name in files for row in measured_coefficients(folder, name)])
    priors = dict(LEARNT.priors)
    for (name, (plain, _)), values in zip(WIDE.items(), measured.T, strict=True):
        known = values[np.isfinite(values)]
        priors[name] = round(float(np.median(known)) if len(known) else plain, 3), priors[name][1]
    return priors


@cache
def forecast_score(folder, name, shape):
    """Give the negative log density of larger runs' final losses, from part or none of their curves."""
    constants, scores = UNTUNED._replace(**SHAPES[shape]), []
    curves = whole_studies(folder, name)[-1]
    for trunk, branches, law in laws_of_smaller_runs(curves, 3, constants):
        for branch in branches[-2:]:
            alone = law.predict(params=trunk.params, schedule=branch.schedule, steps=branch.steps[-1:])
            forecasts = [alone[["loss", "high"]].iloc[0]]
            forecasts += [
                follow(law, part_way(trunk, branch, share)).future[["loss", "high"]].iloc[-1]
                for share in (0.25, 0.5)
            ]
            for loss, high in forecasts:
                spread = np.log(high / loss) / multiplier()
                scores.append(
                    np.log(spread) + 4.5 * np.log1p((np.log(branch.loss[-1] / loss) / spread) ** 2 / 8)
                )
    # A trunk is forecast six times, and counts as one observation.
    return np.sum(scores) / 6


def alarm_scores(folder, name, constants):
    scores = []
    for trunk, _, law in laws_of_smaller_runs(whole_studies(folder, name)[0], 1.5, constants):
        scores.append([])
        for alarm in ALARMS:
            strict = replace(law, constants=constants._replace(alarm=alarm))
            onsets = [int(share * len(trunk.steps)) for share in (0.25, 0.5, 0.75)]
            missed = sum(evaluations_until_caught(strict, trunk, onset, 0.015) is None for onset in onsets)
            scores[-1].append(missed + FALSE_ALARM * follow(strict, trunk).evaluations["off_track"].any())
    return np.sum(scores, axis=0) / FALSE_ALARM


def blend(candidates, scores):
    """Average the candidates by their likelihood. With so few ladders, the single best is largely luck."""
    mean = np.average(candidates, axis=0, weights=np.exp(np.min(scores) - np.array(scores)))
    return [float(f"{value:.2g}") for value in mean]


@cache
def tuned(folder, files):
    """Choose the constants from these files alone. The widths of the priors are round, and are not chosen."""
    ladders = [name for name in files if name in ("ladder", "gemstones")]
    scores = [sum(forecast_score(folder, name, at) for name in ladders) for at in range(len(SHAPES))]
    shape = dict(zip(SHAPES[0], blend([list(each.values()) for each in SHAPES], scores), strict=True))
    weighted = UNTUNED._replace(priors=learnt_priors(folder, files), **shape)
    laws = [fit_split_curves(curves, weighted) for name in files for curves in whole_studies(folder, name)]
    spreads = np.exp(np.log([law.spreads for law in laws]).mean(axis=0))
    return weighted._replace(
        spreads={name: float(f"{spread:.2g}") for name, spread in zip(LEARNT.spreads, spreads, strict=True)},
    )


@cache
def tuned_with_alarm(folder, files):
    constants = tuned(folder, files)
    scores = sum(alarm_scores(folder, name, constants) for name in files if name in ("ladder", "gemstones"))
    return constants._replace(alarm=Alarm(*blend(ALARMS, scores)))


def others(name):
    return tuple(each for each in FILES if each != name)


if __name__ == "__main__":
    pprint(tuned_with_alarm(Path(sys.argv[1]), FILES)._asdict(), sort_dicts=False)
