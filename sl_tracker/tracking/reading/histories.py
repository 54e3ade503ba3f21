"""Reads the histories of an experiment's runs as the curves table: trunks, their branches and other runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run

from sl_tracker.numerics import evenly_spaced
from sl_tracker.points.curves import branch_name
from sl_tracker.points.schedules import recorded_decay, schedule_text
from sl_tracker.points.sizes import format_size
from sl_tracker.progress import progress
from sl_tracker.sources.formulas import as_number, to_float
from sl_tracker.sources.histories import (
    NO_HISTORY,
    History,
    curve_columns,
    curve_of,
    curves_table,
    evaluations,
    whole_schedule,
)
from sl_tracker.sources.records import Row
from sl_tracker.sources.runs import study_of_trunks
from sl_tracker.tracking import keys
from sl_tracker.tracking.mlflow_internals import latest_metric_entries
from sl_tracker.tracking.reading.experiments import Experiments
from sl_tracker.tracking.reading.run_rows import exclusion_by_user, record_of

# An analysis reads this many runs with their branches.
MOST_CURVES = 24
# A rate below this share of the peak has begun to decay.
_FALLEN = 0.998
# A branch's decay is followed through this many steps, which crowd at its start, where it may be steepest.
_DECAY_SAMPLES = np.linspace(0, 1, 200) ** 2


def read_histories(
    experiments: Experiments, study: str | None = None, limit: int | None = None
) -> pd.DataFrame:
    """Read the curves of the runs that the user has not left out.

    Each run costs a few requests. With a `limit`, the running ones are read, and others across the sizes.
    """
    points = defaultdict(list)
    for row in experiments.point_rows:
        points[experiments.runs[row["run_id"]].data.tags.get(keys.PARENT)].append(row)
    rows = [row for row in _candidates(experiments) if study in (None, row["study"])]
    curves = []
    with experiments.connect() as client:
        for row in progress(_choose(rows, len(rows) if limit is None else limit), "Reading curves"):
            run = experiments.runs[row["run_id"]]
            if run.data.tags.get(keys.KIND):
                found = _OwnRun(client, run, experiments).curves(row, points[row["run_id"]])
            else:
                history = cache(lambda key, run=run: _history(client, run, key))
                found = [curve_of(record_of(run, None), history, row, experiments.mapping)]
            curves += [{"trunk": row["trunk"], "running": row["running"]} | curve for curve in found]
    return curves_table(curves)


def _candidates(experiments: Experiments) -> list[Row]:
    """Give a row for each trunk, for each run that a mapping reads, and for each log that was imported."""
    points, trunks, runs = experiments.point_rows, experiments.trunk_rows, experiments.runs
    # A trunk takes its size from its points, if it has any, since the mapping applies to those.
    sizes = {row["run"]: row.get("params", math.nan) for row in (*trunks, *points)}
    # The losses of a trunk's points may have put them in a study of their own.
    studies = dict(zip(experiments.points["run"], experiments.points["study"], strict=True))
    found: dict[tuple[str, str], Row] = {}
    for trunk, name in zip(trunks, study_of_trunks(trunks, points), strict=True):
        if f"{studies.get(trunk['run'], '')} ".startswith(f"{name} ".lstrip()):
            name = studies.get(trunk["run"], name)
        found[name, trunk["run"]] = trunk | {
            "study": name,
            "params": sizes[trunk["run"]],
            "trunk": trunk["run"],
        }
    for row, name in zip(points, experiments.points["study"], strict=False):
        run = runs[row["run_id"]]
        is_imported = keys.TRUNK_METRIC + "loss" in run.data.metrics
        if is_imported or (keys.KIND not in run.data.tags and "loss" in row):
            # Runs that share a trunk are told apart by their names. A log that has grown was imported again.
            own = row["name"] if is_imported else row["run"]
            own = own if is_imported or (name, own) not in found else branch_name(own, row["run_id"][:6])
            found[name, own] = row | {"study": name, "run": own, "trunk": row["run"]}
    return [
        row | {"running": row["run_id"] in experiments.running}
        for row in found.values()
        if row.get("params", 0) > 0
        and not exclusion_by_user(
            runs[row["run_id"]], runs.get(runs[row["run_id"]].data.tags.get(keys.PARENT, ""))
        )
    ]


def _choose(rows: list[Row], limit: int) -> list[Row]:
    """A killed run stays RUNNING for ever, so running ones get only half the places when others want them."""
    running = sorted((row for row in rows if row["running"]), key=lambda row: -row["logged_at"])
    ended = sorted((row for row in rows if not row["running"]), key=lambda row: row["params"])
    running = running[: max(limit - len(ended), (limit + 1) // 2)]
    return running + [ended[i] for i in evenly_spaced(len(ended), limit - len(running))]


def _entries(client: MlflowClient, run: Run, key: str) -> list[tuple[float, float]]:
    """Give a metric's steps and values in the order in which they were logged."""
    found = client.get_metric_history(run.info.run_id, key) if key in run.data.metrics else []
    return [(each.step, each.value) for each in sorted(found, key=lambda each: (each.timestamp, each.step))]


def _history(client: MlflowClient, run: Run, key: str) -> History:
    """A resumed run logs some steps twice, and the later value is the one that went on."""
    return History.of(sorted(dict(_entries(client, run, key)).items()))


class _OwnRun:
    """A trunk that the callback logged, or a log that was imported under the same keys."""

    def __init__(
        self, client: MlflowClient, run: Run, experiments: Experiments, forks: Sequence[str] = ()
    ) -> None:
        self._client, self._run, self._experiments = client, run, experiments
        self._lineage = (*forks, run.info.run_id)
        self._facts = {key.removeprefix(keys.FACT): text for key, text in run.data.params.items()}
        self._read = cache(lambda name: _history(client, run, keys.key(keys.TRUNK_METRIC, name)))

    def curves(self, row: Row, points: Sequence[Row]) -> list[Row]:
        """Give the run's own curve, and a curve of one row for each branch."""
        formula = self._experiments.columns.get("loss", "loss")
        losses, annealed_at = evaluations(formula, self._metric, self._constant), -1
        branches: list[Row] = []
        ends = {self._step_of(point): point for point in points if not point["left_out"]}
        tokens = dict(self._read(keys.EVALUATED_TOKENS).entries)
        tokens |= {step: point["tokens"] for step, point in ends.items()} | self._latest_tokens
        seen = History.of(sorted(tokens.items()))
        for step, point in ends.items():
            budget = to_float(self._experiments.runs[point["run_id"]].data.tags[keys.ID].rpartition("-")[2])
            if self._is_branch(budget, step, max(ends)):
                fork = min(self._fork_step(budget, step, point["tokens"]), step - 1)
                named = row | {"run": branch_name(row["run"], format_size(budget)), "run_id": point["run_id"]}
                if any(named["run"] == each["run"] for each in branches):
                    named["run"] = branch_name(row["run"], f"{budget:.0f}")
                last, rates = History.of([(step, point["loss"])]), self._decayed(fork, step)
                branch = curve_columns(named, last, seen.total_at(last.steps), rates, annealed=True)
                branches.append(branch | {"fork_step": fork, "running": False})
            elif len(self._rates.steps) and step <= self._rates.steps[-1]:
                losses, annealed_at = (
                    History.of(sorted(dict([*losses.entries, (step, point["loss"])]).items())),
                    step,
                )
        own = curve_columns(row, losses, seen.total_at(losses.steps), self._rates, row["annealed"])
        own["annealed"] |= losses.steps == annealed_at
        return [own | ({"plan": schedule_text(*self._plan(seen))} if row["running"] else {}), *branches]

    @cached_property
    def _rates(self) -> History:
        """The rates from the first step on. They are empty if those of the earlier training are unknown."""
        # A restart finds other corners than the attempt that it replaces, so the order of logging decides.
        rates = History.of(_entries(self._client, self._run, keys.TRUNK_METRIC + keys.SCHEDULE))
        if "tokens_seen" in self._facts:
            return NO_HISTORY
        if len(rates.steps) and rates.steps[0] <= 1:
            return rates
        # Version 0.1.0 logged the rate only every so many steps, and a fork's earlier rates are its parent's.
        rates = self._read("lr").then(rates)
        if keys.FORKED_FROM not in self._run.data.tags:
            return whole_schedule(rates, 0, {})
        parent = self._experiments.runs.get(self._run.data.tags.get(keys.FORKED_FROM_RUN, ""))
        if parent is None or parent.info.run_id in self._lineage or not len(rates.steps):
            return NO_HISTORY
        earlier = _OwnRun(self._client, parent, self._experiments, self._lineage)._rates
        return _up_to(earlier, rates.steps[0] - 1).then(rates) if len(earlier.steps) else NO_HISTORY

    @cached_property
    def _budgets(self) -> list[float]:
        """The budgets that the trunk was last given, the largest last."""
        listed = self._run.data.tags.get(keys.CHANGED_FACT + "budgets", self._facts.get("budgets", ""))
        return sorted(budget for budget in map(to_float, listed.split()) if budget > 0)

    @cached_property
    def _latest_tokens(self) -> dict[float, float]:
        entries = latest_metric_entries(self._run)
        return {each.step: each.value for each in entries if each.key == keys.TRUNK_METRIC + "tokens"}

    def _metric(self, name: str) -> History:
        """Evaluations during the trunk's own decay have keys of their own. A restart may have undone it."""
        during = self._read(f"decay_{name}")
        entries = self._read(name).entries + during.where(self._has_fallen(during.steps)).entries
        return History.of(sorted(dict(entries).items()))

    def _constant(self, name: str) -> float | None:
        return as_number(self._facts.get(name))

    def _has_fallen(self, steps: np.ndarray) -> np.ndarray:
        return np.asarray(self._rates.at(steps) < _FALLEN * self._rates.values.max(initial=0))

    def _step_of(self, point: Row) -> int:
        return int(max(each.step for each in latest_metric_entries(self._experiments.runs[point["run_id"]])))

    def _is_branch(self, budget: float, step: int, last_point: int) -> bool:
        """Tell a branch from a point that the trunk itself decayed to, by a budget or by its own schedule."""
        # Version 0.1.0 did not list the budgets. A trunk may also take idle steps after its own decay.
        is_last = step >= self._rates.steps.max(initial=0)
        is_last = is_last or (step == last_point and budget >= max(self._budgets, default=0))
        return "decay" in self._facts and not (is_last and self._has_fallen(np.array(step)))

    def _fork_step(self, budget: float, step: float, tokens: float) -> int:
        """Give the last step before a budget's decay. Unless it is on record, all steps count as equal."""
        forks = self._read(keys.FORK)
        share = (1 - to_float(self._facts.get("decay", "0"))) * budget / tokens
        return int(forks.steps[forks.values == budget].max(initial=0) or math.ceil(round(share * step, 6)))

    def _decayed(self, fork: int, end: int) -> History:
        if not len(self._rates.steps):
            return NO_HISTORY
        done = np.unique(np.round(_DECAY_SAMPLES * (end - fork - 1)))
        shares = recorded_decay(self._facts, done / (end - fork))
        return _up_to(self._rates, fork).then(History(fork + 1 + done, self._rates.at(fork) * shares))

    def _plan(self, seen: History) -> History:
        """Give the rates that lead to the point of the last budget, once the trunk has warmed up."""
        rates = self._rates
        if not (self._budgets and len(seen.steps) and len(rates.steps) > 1):
            return NO_HISTORY
        (step, tokens), budget = seen.entries[-1], self._budgets[-1]
        end = step + math.ceil(round((budget - tokens) * step / tokens, 6))
        fork = self._fork_step(budget, end, end * tokens / step)
        is_on_course = rates.values[-1] == rates.values[-2] or fork <= rates.steps[-1]
        return self._decayed(fork, int(end)) if is_on_course and max(step, fork) < end else NO_HISTORY


def _up_to(rates: History, step: float) -> History:
    return rates.then(History.of([(step, float(rates.at(step)))]))
