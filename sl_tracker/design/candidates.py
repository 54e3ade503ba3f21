"""The points that a study could train next: on new trunks, and further along those that have a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from sl_tracker.design.suggestion import round_down
from sl_tracker.errors import InputError
from sl_tracker.fitting.repeated_data import corpus_size
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array
from sl_tracker.planning.launch import SAME_SIZE, Pace, Recipe
from sl_tracker.points.exclusions import IN_PROGRESS
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable
from sl_tracker.wording import listed, shorten

_MOST_TRUNKS = 30
_MOST_STEPS = 24
_RUNS_NAMED = 3


class Candidates:
    """What is worth weighing for a target, which is an N and a D.

    Attributes:
        pending: The N and the D of each point that is being trained.
        checkpoints: The checkpoint of each trunk that can go on, by its run.
        notes: Why trunks cannot be extended, in sentences.
    """

    def __init__(
        self,
        fit: Fit,
        recipe: Recipe,
        target: tuple[float, float],
        checkpoints: Mapping[str, str | os.PathLike[str]],
    ) -> None:
        self.fit, self.recipe, self.target = fit, recipe, target
        running = fit.points[fit.points["left_out"].isin(IN_PROGRESS)]
        sized = running[(running["params"] > 0) & (running["tokens"] > 0)]
        self.pending = list(dict.fromkeys(zip(sized["params"], sized["tokens"], strict=True)))
        self._trunks = _branched_trunks(fit).drop(index=list(running["run"]), errors="ignore")
        paths = _read_checkpoints(fit, checkpoints)
        self.checkpoints = {run: path for run, path in paths.items() if Path(path).exists()}
        self.notes = []
        if missing := [shorten(run, 60) for run in paths if run not in self.checkpoints]:
            more = ["others"] * (len(missing) > _RUNS_NAMED)
            self.notes.append(
                f"No checkpoint is at the path given for {listed(missing[:_RUNS_NAMED] + more)}."
            )
        elif len(self._trunks) and not paths:
            self.notes.append("If you kept checkpoints of trunks, name them: extending a trunk costs less.")
        ratios = np.quantile(fit.sample.tokens / fit.sample.params, [0.1, 0.9])
        # A study whose runs all have one ratio of tokens to parameters needs runs far from that ratio most.
        leeway = 4 if fit.sample.on_one_line else 2
        ratio = target[1] / target[0]
        self._ratios = min(ratios[0], ratio) / leeway, max(ratios[1], ratio) * leeway

    def pace(self, params: float, run: str = "") -> Pace:
        return self.recipe.pace(params, max(self._ratios[0] * params, self.fit.sample.tokens.min()), run)

    @property
    def points(self) -> pd.DataFrame:
        """The run, params and tokens of each point, and the tokens that its trunk has `reached`."""
        fit, (params, tokens) = self.fit, self.target
        wanted = round_down(_doublings(fit.sample.tokens.min(), max(2 * fit.sample.tokens.max(), tokens)))
        trunks = self._trunks[self._trunks.index.isin(self.checkpoints)]
        rows = [
            (f"new-{format_size(n)}", n, budget, 0.0)
            for n in sorted(set(self._sizes()) - set(trunks["params"]))
            for budget in self.pace(n).budgets(wanted)
        ]
        for run, n, reached in trunks.itertuples():
            further = round_down(np.r_[1.5 * reached, _doublings(2 * reached, max(2 * reached, wanted[-1]))])
            rows += [(run, n, budget, reached) for budget in self.pace(n, run).budgets(further)]
        table = pd.DataFrame(rows, columns=["run", "params", "tokens", "reached"])
        sizes, budgets = table[["params", "tokens"]].to_numpy(float).T
        known = np.vstack([np.c_[fit.sample.params, fit.sample.tokens], np.reshape(self.pending, (-1, 2))])
        is_known = [
            bool((np.abs(np.log(known / point)) <= SAME_SIZE).all(axis=1).any())
            for point in np.c_[sizes, budgets]
        ]
        is_sane = (self._ratios[0] <= budgets / sizes) & (budgets / sizes <= self._ratios[1])
        is_smaller = (sizes <= params) & (sizes * budgets <= params * tokens)
        # A run that would have to repeat data is no candidate, since it would not feed the law.
        return table.iloc[
            np.flatnonzero(
                is_sane & is_smaller & ~np.array(is_known, bool) & ~(budgets > corpus_size(fit.points))
            )
        ]

    def _sizes(self) -> list[float]:
        """List the user's sizes, or else the study's own and larger ones up to that of the target."""
        sizes, most = list(self.recipe.names), self.target[0]
        if not sizes:
            own = pd.Series(self.fit.sample.params).groupby(self.fit.sample.size).first()
            sizes = list(own.iloc[:: -(len(own) // _MOST_STEPS + 1)])
            if not own.min() <= most <= (1 + SAME_SIZE) * own.max():
                larger = _doublings(own.max(), max(most, own.max()))[1:]
                sizes += list(round_down(np.minimum([*larger, most], most)))
        return [built for size in sizes if (built := self.recipe.buildable(float(size), most))]


def _read_checkpoints(fit: Fit, checkpoints: Mapping[str, str | os.PathLike[str]]) -> dict[str, str]:
    if not isinstance(checkpoints, Mapping) or not all(
        isinstance(path, str | os.PathLike) and os.fspath(path) for path in checkpoints.values()
    ):
        raise InputError(f"checkpoints maps the names of runs to paths, and is not {checkpoints!r}")
    if unknown := [run for run in map(str, checkpoints) if not (fit.points["run"] == run).any()]:
        raise InputError(f"a checkpoint is given for {unknown[0]!r}, and the study has no run of that name")
    return {str(run): os.fspath(path) for run, path in checkpoints.items()}


def _doublings(start: float, end: float) -> Array:
    steps = int(np.ceil(np.log2(end / start)))
    if steps > _MOST_STEPS:
        return np.geomspace(start, end, _MOST_STEPS)
    return start * 2.0 ** np.arange(steps + 1)


def _branched_trunks(fit: Fit) -> pd.DataFrame:
    """Find the trunks that could go on. Only a run with branches is known to have had a constant rate."""
    runs = (
        usable(fit.points)
        .groupby("run")
        .agg(params=("params", "max"), reached=("tokens", "max"), points=("tokens", "nunique"))
    )
    trunks = runs.loc[runs["points"] > 1, ["params", "reached"]]
    return trunks.loc[(trunks["params"] * trunks["reached"]).nlargest(_MOST_TRUNKS).index]
