"""Finds the rows that are checkpoints from the middle of a schedule, whose losses are too high."""

import re

import numpy as np
import pandas as pd

from sl_tracker.numerics import Array, group_close_values, number_groups
from sl_tracker.points.exclusions import NOT_ANNEALED
from sl_tracker.points.factors import levels_of
from sl_tracker.points.schema import words_of
from sl_tracker.sources.cells import cell_texts, parse_flag, read_measures
from sl_tracker.sources.formulas import as_number
from sl_tracker.sources.records import NEAR_THE_END

CHECKPOINT = f"{NOT_ANNEALED}: a checkpoint from the middle of its run"

# These patterns match a header's words, joined by spaces.
_GROUP = r"((train|trainer|training|config|params|metrics|summary) )*"
_STEP = "(step|iter|iteration|update)"
_PLANNED = "(total|max|planned|target|scheduled?)( (train|training))?"
POSITION = re.compile(
    rf"{_GROUP}(((current|cur|global|checkpoint|ckpt|eval) {_STEP}s?)|{_STEP}|checkpoint|ckpt)"
)
# Each pair is how far a row has come, and how far its schedule goes.
_PROGRESS = (
    (rf"{POSITION.pattern}|{_STEP}s", rf"{_GROUP}({_PLANNED} {_STEP}s?|{_STEP}s? {_PLANNED})"),
    (POSITION.pattern, rf"{_GROUP}(num|n)( train| training)? {_STEP}s"),
    ("tokens", rf"{_GROUP}((planned|target)( train| training)? tokens|tokens? (budget|planned|target))"),
)
_FINAL = rf"{_GROUP}(is )?(final|last)( (checkpoint|ckpt|step|eval))?"
_NOT_FINAL = rf"{_GROUP}((is )?intermediate|is (checkpoint|ckpt))"
_PART = "(frac|fraction|pct|percent)"
_SHARE_DONE = rf"{_GROUP}(progress( {_PART})?|{_PART} (done|completed?|trained|of (run|training|schedule)))"
# The end of a name such as "small/checkpoint-160".
_SAVED_AT = re.compile(
    r"(?i)([\W_]*(checkpoint|ckpt|global_step)|[/@](step|iter))[\W_]?(step)?\d+(\.\w+)?/?$"
)
# Few studies anneal this many budgets of one model, or this many evenly spaced ones.
_MANY, _MANY_EVEN = 12, 5
# From this share of its tokens on, a run's log loss must bulge this far above a line to show a decay.
_LATE, _LEAST_BULGE, _STANDARD_ERRORS = 0.2, 0.001, 4
_OTHERWISE = "(if every row had a decay of its own, say so with --column annealed=1)"


def unfinished_schedules(rows: pd.DataFrame) -> np.ndarray:
    """Give a reason to each row that says itself that its schedule goes on, and the others ""."""
    reasons = np.full(len(rows), "", dtype=object)
    for position, length in _PROGRESS:
        if (now := _column(rows, position)) and (end := _column(rows, length)):
            done, total = _numbers(rows[now]), _numbers(rows[end])
            # If no row gets there, the total is only a cap, and something else ended the runs.
            if ((done >= NEAR_THE_END * total) & (total > 0)).any():
                run = number_groups(_models(rows), total)
                is_curve = pd.Series(done < NEAR_THE_END * total).groupby(run).transform("sum").to_numpy() > 2
                early = (done < NEAR_THE_END * total) | (is_curve & _before_last(done, run) & (done < total))
                reasons[early] = f"{CHECKPOINT}, as {now!r} is short of {end!r}"
                break
    for pattern, mark in ((_FINAL, 0), (_NOT_FINAL, 1)):
        if name := _column(rows, pattern):
            flags = [parse_flag(text) for text in cell_texts(rows[name])]
            if None not in flags and 1 - mark in flags:
                reasons[np.array(flags) == mark] = f"{CHECKPOINT}, going by {name!r}"
    if name := _column(rows, _SHARE_DONE):
        share = read_measures(rows[name]).values
        # The share may be a fraction or a percentage.
        whole = 100 if (share > 2).any() else 1
        if (share >= NEAR_THE_END * whole).any():
            reasons[share < NEAR_THE_END * whole] = f"{CHECKPOINT}, going by {name!r}"
    return reasons


def _saved_on_the_way(points: pd.DataFrame) -> np.ndarray:
    """Give a reason to each row that is named like a checkpoint, if its run has a later row."""
    reasons = np.full(len(points), "", dtype=object)
    for name in points.select_dtypes(["object", "string"]):
        if not re.search("checkpoint|ckpt|step|iter", str(points[name].tolist()).lower()):
            continue
        texts = cell_texts(points[name])
        is_saved = np.array([bool(_SAVED_AT.search(text[-80:])) for text in texts])
        if is_saved.any() and not re.fullmatch(POSITION.pattern, " ".join(words_of(str(name)))):
            stems = [re.sub(r"[\W_](final|last)$", "", _SAVED_AT.sub("", text[-200:])) for text in texts]
            run = number_groups(points["params"].to_numpy(), levels_of(np.array(stems, dtype=object)))
            early = is_saved & _before_last(points["tokens"].to_numpy(float), run)
            reasons[early] = f"{CHECKPOINT}, going by its {name!r}"
    return reasons


def _above_final_losses(points: pd.DataFrame, step: str) -> np.ndarray:
    """Find the rows before the end of each run, if such rows lose to runs that ended at the same N and D.

    Branches that were each annealed would reach the same loss.
    """
    model = _models(points.drop(columns=["run", "name", "run_id", "seed"], errors="ignore"))
    run = number_groups(model, levels_of(points["run"].to_numpy()))
    early = _before_last(_numbers(points[step]), run)
    tokens = group_close_values(np.nan_to_num(points["tokens"].to_numpy(float), nan=1))
    cell = number_groups(model, tokens)
    loss = points["loss"].where(points["left_out"] == "")
    ratios = (loss[early].groupby(cell[early]).min() / loss[~early].groupby(cell[~early]).min()).dropna()
    return np.asarray(early & (len(ratios) >= 4 and ratios.quantile(0.1) > 1.01))


def _falling_ever_faster(points: pd.DataFrame) -> np.ndarray:
    """Find the rows before the end of each model's evenly spaced ones, if their losses show a decay.

    Final losses flatten out against log D. Those of one run steepen towards its end, as its rate falls.
    """
    tokens, loss = (points[name].to_numpy(float) for name in ("tokens", "loss"))
    early, bulges = np.zeros(len(points), bool), []
    for rows in _evenly_spaced_models(
        points, (points["left_out"].to_numpy() == "") & (loss > 0) & (loss < np.inf)
    ):
        early[rows] = tokens[rows] < tokens[rows].max()
        # The start of any curve is S-shaped, so only the later rows are judged.
        late = rows[tokens[rows] >= _LATE * tokens[rows].max()]
        if len(np.unique(tokens[late])) >= 4:
            x = np.log(tokens[late] / tokens[late].max())
            bulges.append(-np.polyfit(x, np.log(loss[late]), 2)[0] * np.ptp(x) ** 2 / 4)
    if len(bulges) < 3:
        return np.zeros_like(early)
    error = np.std(bulges, ddof=1) / np.sqrt(len(bulges))
    return np.asarray(early & (np.mean(bulges) > max(_LEAST_BULGE, _STANDARD_ERRORS * error)))


def _evenly_spaced_models(points: pd.DataFrame, used: np.ndarray | bool = True) -> list[np.ndarray]:
    """Give the index labels of each model's `used` rows, if most models have rows at evenly spaced tokens."""
    used = used & (points["tokens"].to_numpy(float) > 0)
    rows_by_size = np.unique(points["params"].to_numpy(float)[used], return_counts=True)[1]
    if 2 * (rows_by_size // _MANY_EVEN).sum() <= len(rows_by_size):
        return []
    points = points[used]
    tokens, even = points["tokens"].to_numpy(float), []
    models = pd.Series(tokens).groupby(_models(points)).indices.values()
    for at in models:
        if len(at) >= _MANY_EVEN and len(gaps := np.diff(np.unique(tokens[at]))) + 1 >= _MANY_EVEN:
            even += [points.index.to_numpy()[at]] * _is_even(gaps)
    return even if 2 * len(even) > len(models) else []


def possible_checkpoints(rows: pd.DataFrame) -> str:
    """Name the column, of steps or tokens, in which most runs are evenly spaced, unless they show a decay."""
    if _column(rows, r".*(anneal|cooldown|(?<!weight )decay|branch).*"):
        return ""
    if not (step := _column(rows, POSITION.pattern)):
        return "tokens" if _evenly_spaced_models(rows) else ""
    done = _numbers(rows[step])
    gaps = [np.diff(np.unique(done[at])) for at in rows.groupby("run").indices.values()]
    even = sum(len(each) + 1 >= _MANY_EVEN and _is_even(each) for each in gaps)
    return step if 2 * even > len(gaps) else ""


def _is_even(gaps: Array) -> bool:
    """The last gap may be shorter, where a run ends between two evaluations."""
    return bool(len(gaps) >= 3 and np.ptp(gaps[:-1]) < 0.05 * gaps[0])


def checkpoint_reasons(points: pd.DataFrame, has_trunks: bool) -> np.ndarray:
    """Give each row of a table that is a checkpoint its reason, and the others "".

    `has_trunks` says that the table has a `run` column, whose rows may well be annealed branches.
    """
    reasons = unfinished_schedules(points)
    if len(points) < 2 or (reasons != "").any():
        return reasons
    if ((reasons := _saved_on_the_way(points)) != "").any():
        return reasons
    step = _column(points, POSITION.pattern)
    reasons[_falling_ever_faster(points)] = f"{CHECKPOINT}, as the loss falls faster at the end {_OTHERWISE}"
    if points["run"].duplicated().any():
        reasons[_above_final_losses(points, step or "tokens")] = (
            f"{CHECKPOINT}, as runs that ended at that {step or 'budget'} have lower losses {_OTHERWISE}"
        )
    if not step and "lr" not in points:
        return reasons
    done, model = _numbers(points[step or "tokens"]), _models(points)
    rates = points["lr"].to_numpy(float) if "lr" in points else np.full(len(points), np.nan)
    is_named = bool(re.search("checkpoint|ckpt", step.lower()))
    for rows in pd.Series(done).groupby(model).indices.values():
        rows = np.asarray(rows)[np.argsort(done[rows])][: np.isfinite(done[rows]).sum()]
        gaps = np.diff(np.unique(done[rows]))
        if len(gaps) < (1 if is_named else 3) or not (
            is_named or _is_one_run(points.iloc[rows], len(gaps) + 1, has_trunks)
        ):
            continue
        is_even = _is_even(gaps)
        early = rows[done[rows] < done[rows[-1]]]
        if (is_even or len(rows) >= _MANY) and len(rows) == len(gaps) + 1 and _decays(rates[rows]):
            reasons[early] = f"{CHECKPOINT}, as its learning rate is still falling"
        elif step and (is_named or len(gaps) + 1 >= (_MANY_EVEN if is_even and not has_trunks else _MANY)):
            reasons[early] = f"{CHECKPOINT}, going by {step!r} {_OTHERWISE}"
    return reasons


def _column(points: pd.DataFrame, pattern: str) -> str:
    return next((name for name in map(str, points) if re.fullmatch(pattern, " ".join(words_of(name)))), "")


def _numbers(column: pd.Series) -> Array:
    """Read a column of positions, which may be written like "step1000"."""
    if column.dtype.kind in "fiu":
        return column.to_numpy(float, na_value=np.nan)
    return np.array([as_number(re.sub(r"^\D+", "", str(cell))) for cell in column.tolist()], dtype=float)


def _models(points: pd.DataFrame) -> np.ndarray:
    """Number the rows that could be one run: they agree in size, in seed and in every label that recurs."""
    labels = points.drop(columns=["left_out", "status"], errors="ignore").select_dtypes(["object", "string"])
    labels = labels.drop(columns=_column(labels, POSITION.pattern), errors="ignore")
    recurring = [levels_of(points[name].to_numpy()) for name in (*labels, *{"seed"}.intersection(points))]
    return number_groups(
        points["params"].to_numpy(), *(level for level in recurring if level.max() < len(points) / 2)
    )


def _is_one_run(rows: pd.DataFrame, positions: int, has_trunks: bool) -> bool:
    """Rows that each have a name of their own are separate runs, wherever they ended."""
    names = [name for name in ("name", "run_id", *["run"] * has_trunks) if name in rows]
    return all(rows[name].nunique() < positions for name in names)


def _before_last(done: Array, run: np.ndarray) -> np.ndarray:
    return np.asarray(done < pd.Series(done).groupby(run).transform("max").to_numpy())


def _decays(rates: Array) -> bool:
    """Tell whether these rates follow a schedule: after their peak they fall to a small part of it."""
    after_peak = rates[np.argmax(rates) :]
    return bool((np.diff(after_peak) <= 0).all() and after_peak[-1] < 0.2 * after_peak[0])
