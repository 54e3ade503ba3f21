"""Turns logs into run records, and so into the points table and the curves table."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from sl_tracker.points.exclusions import unfinished_status
from sl_tracker.points.origins import CHART_STEP, origins_of, with_origins
from sl_tracker.points.schedules import schedule_text
from sl_tracker.points.schema import words_of
from sl_tracker.sources.cells import parse_flag
from sl_tracker.sources.formulas import as_number, split_choices
from sl_tracker.sources.headers import LossRank, match_header
from sl_tracker.sources.histories import (
    NO_HISTORY,
    History,
    curve_of,
    curves_table,
    evaluations,
    rate_key,
    whole_schedule,
)
from sl_tracker.sources.logs.axes import check_axis
from sl_tracker.sources.logs.folders import read_logs
from sl_tracker.sources.logs.formats import Log
from sl_tracker.sources.logs.run_table import RUN_TABLE, incomplete_runs, read_run_table, row_for
from sl_tracker.sources.mapping import MAPPABLE, sole_key
from sl_tracker.sources.missing_tokens import tokens_formulas
from sl_tracker.sources.records import LAST_STEP, NEAR_THE_END, Logged, Row, RunRecord
from sl_tracker.sources.runs import point_rows, rows_to_points
from sl_tracker.sources.tables import Columns, TableSource

_NOT_SETTINGS = ("left_out", "status", "annealed", "trunk")
_PLANNED_STEPS = re.compile(r"(\w+ )?(max|total|num training|num train) (steps|iters)")
_OF_NO_BATCH = re.compile(r"^(?!.*accum).*(steps|iters|iterations|updates)$|eval|val_|test_")
_PER_DEVICE = re.compile(r"micro|device|gpu|local", re.IGNORECASE)
_DEVICES = re.compile(r"world_size|gpus|devices|n_gpu")
# A log does not say whether its run ended or was killed, so only a rate this low shows a whole schedule. The
# usual floor is a tenth of the peak.
_DECAYED = 0.15
# A rate this low has ended its schedule, whatever the settings say of its length.
_SPENT = 0.01


@dataclass(frozen=True)
class LoggedRuns:
    """The runs of some logs: each one's record, and the row that the mapping makes of it."""

    logs: dict[str, Log]
    records: dict[str, RunRecord]
    rows: list[Row]
    mapping: dict[str, str]
    points: pd.DataFrame

    @classmethod
    def read(
        cls, paths: Sequence[Path], runs: TableSource | None, columns: Columns | None, higher_is_better: bool
    ) -> "LoggedRuns":
        folders = [path if path.is_dir() else path.parent for path in paths]
        if runs is None:
            runs = next((each / RUN_TABLE for each in folders if (each / RUN_TABLE).is_file()), None)
        table, logs = {} if runs is None else read_run_table(runs), read_logs(paths)
        chosen, ignored = split_choices(columns)
        mapping = {"params": "params", "tokens": "tokens"} | _validation_loss(logs, ignored) | chosen
        records, origins, by_batch = {}, dict[str, dict[str, None]](), set()
        names: dict[Log | None, str] = {log: name for name, log in logs.items()}
        for name, log in logs.items():
            given = row_for(name, log, table)
            known = {"name": name, "run": given.get("trunk") or names.get(log.trunk, name)}
            records[name], found = _record(known, log, given, mapping)
            if "tokens" not in chosen and found.get("tokens", "").startswith(f"{LAST_STEP}*"):
                by_batch.add(name)
            for column, origin in found.items():
                origins.setdefault(column, {})[origin] = None
        absent = [size for size in ("params", "tokens") if size not in (*origins, *chosen)]
        if absent == ["params"] and all("total_flos" in each.metrics for each in records.values()):
            # Transformers counts 6ND as its FLOPs, with N less the embeddings.
            mapping.setdefault("flops", "total_flos")
        if len(absent) == 1 and "flops" in mapping:
            del mapping[absent[0]]
        _require_sizes(records, mapping, Path(os.path.commonpath([each.absolute() for each in folders])))
        wanted = dict.fromkeys(ignored) | mapping
        rows, _, used = point_rows([], [], list(records.values()), wanted, higher_is_better)
        for (name, log), row in zip(logs.items(), rows, strict=True):
            run = records[name]
            steps = evaluations(used.get("loss", "loss"), log.history, run.number).steps
            if len(steps) and not run.excluded:
                batch = row.get("tokens", math.nan) / max(steps[-1], 1)
                check_axis(name, log, steps, batch, is_assumed=name in by_batch)
        points = rows_to_points(rows, used, higher_is_better).drop(columns=["run_id", "experiment_id"])
        points = with_origins(
            points, {k: " or ".join(found) for k, found in origins.items() if k not in chosen}
        )
        if not all(log.has_own_axis for log in logs.values()):
            origin = origins_of(points).get("tokens", "")
            with_origins(points, {"tokens": re.sub(rf"\b{LAST_STEP}\b", CHART_STEP, origin)})
        return cls(logs, records, rows, used, points)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The curves of the runs that the user has not left out."""
        curves = []
        for (name, log), row, study in zip(self.logs.items(), self.rows, self.points["study"], strict=True):
            if not (record := self.records[name]).excluded:
                row = {key: x for key, x in row.items() if key not in ("run_id", "experiment_id")}
                curve = curve_of(record, log.history, row | {"study": study, "run": name}, self.mapping)
                if row["run"] != name and row["run"] in self.logs:
                    curve |= self._as_branch(name, row["run"])
                curves.append({"trunk": row["run"]} | curve)
        return curves_table(curves)

    def _as_branch(self, name: str, trunk: str) -> Row:
        """A branch's log begins at its fork, and its trunk's has the rates before that."""
        own, shared = (
            self.logs[each].history(rate_key(self.records[each], self.mapping)) for each in (name, trunk)
        )
        if not len(own.steps):
            return {}
        rates = whole_schedule(shared.then(own), self.logs[name].last_step, self.records[name].params)
        fork = shared.steps[shared.steps < own.steps[0]].max(initial=0) or math.nan
        return {"fork_step": fork, "schedule": schedule_text(*rates)}


def _validation_loss(logs: Mapping[str, Log], ignored: Sequence[str]) -> dict[str, str]:
    """Choose the loss if one key is plainly the held-out one. Tools spell it "eval/loss" or "eval_loss"."""
    found = {
        key: (meaning.rank, words_of(key)[-1] == "step")
        for key in dict.fromkeys(key for log in logs.values() for key in log.histories)
        if (meaning := match_header(key))
        and meaning.column == "loss"
        and meaning.rank < LossRank.UNMARKED
        and key not in ignored
    }
    best = sorted(key for key in found if found[key] == min(found.values()))
    spellings = [{tuple(words_of(key)) for key in best if key in log.histories} for log in logs.values()]
    if (
        not best
        or max(map(len, spellings)) > 1
        or (len(set().union(*spellings)) > 1 and found[best[0]][0] > LossRank.TEST)
    ):
        return {}
    for log in logs.values():
        if own := [key for key in best if key in log.histories]:
            log.histories[best[0]] = log.histories[own[0]]
    return {"loss": best[0]}


def _record(
    known: Row, log: Log, given: Mapping[str, str], mapping: Mapping[str, str]
) -> tuple[RunRecord, dict[str, str]]:
    """Make a log's record, with N and D as the metrics `params` and `tokens`, and give their origins."""
    left_out, annealed = given.get("left_out", ""), parse_flag(given.get("annealed", ""))
    run = RunRecord(
        metrics={
            key: float(each.values[-1])
            for key, each in log.histories.items()
            if key not in given or key == mapping.get("loss")
        },
        params=log.settings | {key: text for key, text in given.items() if key not in _NOT_SETTINGS},
        tags={},
        # A log has no clock that can be trusted across restarts, so its steps stand in for one.
        logged={key: Logged(int(each.steps[-1]), int(each.steps[-1])) for key, each in log.histories.items()},
        known=known | {"run_id": known["name"], "experiment_id": ""},
        excluded={None: left_out, 1.0: "marked as left out"}.get(parse_flag(left_out), ""),
        unfinished=unfinished_status(given.get("status", "")),
        is_annealed=bool(annealed) if annealed in (0, 1) else None,
    )
    losses = evaluations(mapping.get("loss", "loss"), log.history, run.number)
    end = float(losses.steps[-1]) if len(losses.steps) else log.last_step
    rates = whole_schedule(log.history(rate_key(run, mapping)), log.last_step, run.params)
    sizes, origins = {}, {}
    if key := "params" if "params" in given else sole_key(run, "params"):
        sizes["params"], origins["params"] = run.evaluate(key), "the table of runs" if key in given else key
    tokens, origin = _tokens(run, log, mapping.get("batch_tokens", ""))
    if origin:
        sizes["tokens"], origins["tokens"] = float(tokens.total_at(end)), origin
        log.histories["tokens"] = History(losses.steps, tokens.total_at(losses.steps))
    peak = (
        {"lr": f"{rates.values.max():.6g}"}
        if len(rates.steps) and not run.usual_param(MAPPABLE["lr"])
        else {}
    )
    batch = {"batch_tokens": f"{sizes['tokens'] / end:.0f}"} if origin and end > 0 else {}
    run = replace(run, metrics={**run.metrics, **sizes}, params={**peak, **batch, **run.params})
    return replace(run, schedule_problem=_unfinished_schedule(run, rates, end)), origins


def _tokens(run: RunRecord, log: Log, formula: str) -> tuple[History, str]:
    """Find the tokens seen at some steps, and the key or formula that gave them, which is "" if none did."""
    if formula := formula or sole_key(run, "batch_tokens"):
        return History.of([(1, run.evaluate(formula))]), f"{LAST_STEP}*{formula}"
    if "tokens" in run.params:
        return History.of([(log.last_step, run.evaluate("params.tokens"))]), "tokens"
    for key, history in sorted(log.histories.items(), key=lambda item: -len(item[1].steps)):
        meaning, growth = match_header(key), np.diff(history.values)
        is_count = meaning and meaning.column == "tokens" and "tok" in key.lower()
        # The same name may stand for the tokens of one step, or for a count that a restart set back to zero.
        if is_count and (growth > 0).all() and history.values[-1] >= history.steps[-1] > 0:
            return history, key
    if (each := run.evaluate(product := _batch_formula(run))) > 0:
        return History.of([(1, each)]), f"{LAST_STEP}*{product}"
    return NO_HISTORY, ""


def _batch_formula(run: RunRecord) -> str:
    """Give the product of settings that is the tokens in a step, or "" if they leave any doubt."""
    numbers = {key: as_number(text) or 0 for key, text in run.params.items() if not _OF_NO_BATCH.search(key)}
    products = list(tokens_formulas({LAST_STEP: 1} | {key: x for key, x in numbers.items() if x > 0}))
    if len(products) != 1 or numbers.get("num_nodes", 1) > 1:
        return ""
    # A batch for each device is no use without their number, and a guess could be wrong many times over.
    is_whole = _DEVICES.search(products[0]) or not _PER_DEVICE.search(products[0])
    return products[0].removeprefix(f"{LAST_STEP}*") if is_whole else ""


def _unfinished_schedule(run: RunRecord, rates: History, end: float) -> str:
    """Say what shows that the loss at step `end` is not that of a whole schedule."""
    stated = (
        as_number(x) or 0
        for key, x in run.params.items()
        if _PLANNED_STEPS.fullmatch(" ".join(words_of(key)))
    )
    planned = next((each for each in stated if each > 0), math.nan)
    share = float(rates.at(end) / rates.values.max()) if len(rates.steps) else math.nan
    if run.last_step < NEAR_THE_END * planned and not share < _SPENT:
        return f"it stopped at step {run.last_step:,} of {planned:,.0f}"
    if math.isnan(planned) and not len(rates.steps):
        return "it logged no learning rate and no max_steps, so nothing shows that it ended a decay"
    has_ended = end >= planned and share < 1 - _SPENT
    return f"its learning rate ended at {share:.0%} of the peak" if share > _DECAYED and not has_ended else ""


def _require_sizes(records: Mapping[str, RunRecord], mapping: Mapping[str, str], folder: Path) -> None:
    """Refuse runs that have the loss but not N or D. A mistyped key gets the mapping's own error."""
    if any(all(run.missing_key(x) for run in records.values()) for name, x in mapping.items() if x != name):
        return
    rows = [
        (
            name,
            *(run.evaluate(mapping.get(size, "1")) for size in ("params", "tokens")),
            max(run.last_step, 1),
        )
        for name, run in records.items()
        if not run.excluded and not run.missing_key(mapping.get("loss", "1"))
    ]
    sizes = pd.DataFrame(rows, columns=["run", "params", "tokens", "steps"])
    if sizes.isna().to_numpy().any():
        known = [run.evaluate("batch_tokens") for run in map(records.__getitem__, sizes["run"])]
        batch = pd.Series(known).fillna(sizes["tokens"] / sizes["steps"])
        raise incomplete_runs(sizes[["run", "params"]].assign(batch_tokens=batch), folder)
