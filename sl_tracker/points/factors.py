"""Finds the columns outside the schema in which runs differ, so that such runs are not taken for seeds.

A condition, such as the corpus or the context, changes what the loss measures, and a recipe, such as the
architecture, has a law of its own. Both split a study. A setting, such as the weight decay, is swept.
Results, bookkeeping and columns that merely go with size are neither.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from sl_tracker.numerics import Array, group_close_values, number_groups
from sl_tracker.points.schema import CONDITIONS, SCHEMA, table_columns, words_of
from sl_tracker.points.table import Arrays, one_spelling

# These patterns are searched for in a header's words, joined by spaces.
_NO_FACTOR = re.compile(
    r"\b(loss|losses|bpb|bpc|ppl|perplexity|nll|acc|accuracy|score|err|error|std|stderr|f1|em|pass|reward|"
    r"norm(?! (type|layer))|best|optimal|pareto|frontier|rank|converged|diverged|outlier|excluded|holdout|"
    r"time|timestamp|date|created|updated|duration|runtime|elapsed|wall|sec|seconds|minutes|hours|throughput|"
    r"mfu|flops?|memory|mem|cost|seeds?|rep|repeat|replica|replicate|rerun|trial|attempt|fold|index|idx|"
    r"unnamed|column|original|notes?|comments?|description|user|owner|author|host|hostname|nodes?|gpus?|"
    r"device|cluster|job|(?<!git )(?<!commit )hash|url|color|colour|marker)\b|^(id|run \w+)$"
)
_CORPUS = re.compile(
    r"((train|training|pretrain|pretraining|eval|val|validation|test|config|params) )*"
    r"(data|dataset|data set|corpus|tokeni[sz]er|language|lang|(eval|val|validation|test) set)"
    r"( (name|config|mix|mixture|source|path|dir|version|id|type))*"
)
_CONDITION = re.compile(
    r"\b(context|ctx|(seq|sequence) ?(len|length)|block size|max length|positions?|vocab|vocabulary|"
    r"resolution|image size)\b"
)
_SETTING = re.compile(
    r"\b(wd|decay|dropout|warmup|warmdown|cooldown|schedule|scheduler|momentum|beta ?[12]|betas|eps|epsilon|"
    r"clip|clipping|smoothing|init|lr|learning rate|batch|experts|top ?k)\b"
)
_CONDITION_NAMES = tuple(dict.fromkeys(name for each in CONDITIONS for name in (each.fact, each.name)))
_BLANKS = ("", "nan", "none", "<na>", "n/a", "-")
_MOST_STUDIES = 20
_MOST_LEVELS = 50
# Levels whose losses differ by less than this change no decision.
_NOTABLE_EFFECT = 0.005
# Two ranges of sizes overlap if their logs come this close.
_TOUCHING = 0.25


def factor_columns(points: pd.DataFrame, inputs: Collection[str] = ()) -> list[str]:
    """List the columns that could be factors: they vary, and are not named like results or bookkeeping."""
    known = {*(column.name for column in (*SCHEMA, *table_columns(points.columns))), *inputs}
    named = [name for name in map(str, points) if name not in known and not _NO_FACTOR.search(_words(name))]
    counts = {name: levels_of(points[name].to_numpy()).max(initial=0) + 1 for name in named}
    # A result differs from run to run, whereas the values of a setting recur.
    return [
        name
        for name, count in counts.items()
        if 1 < count <= len(points) / 2 or (count > 1 and _is_named_factor(name))
    ]


def may_split(name: str, is_text: bool) -> bool:
    """Tell whether a column is of a kind that can split a study: a condition, or the name of a recipe."""
    return bool(_CONDITION.search(_words(name)) or (is_text and not is_setting(name)))


def is_setting(name: str) -> bool:
    """Tell whether a column is named like something that is tuned, such as the weight decay."""
    return bool(_SETTING.search(_words(name)))


def levels_of(values: np.ndarray) -> np.ndarray:
    """Number a column's distinct values from zero. Blanks share a number."""
    return pd.factorize(values if values.dtype.kind in "fiub" else _labels(values), use_na_sentinel=False)[0]


def swept_columns(table: Arrays, candidates: Iterable[str], setting: np.ndarray) -> Iterator[str]:
    """Find the settings among `candidates`. Rows that share a number in `setting` would else be seeds."""
    if setting.max() + 1 == len(setting):
        return
    for name in candidates:
        level = levels_of(table[name])
        if number_groups(setting, level).max() > setting.max() and (
            is_setting(name) or _evidence(table, level) > 1
        ):
            yield name


def split_by_factors(points: pd.DataFrame) -> pd.DataFrame:
    """Split each study whose usable rows differ in a condition or a recipe, as in "web arch=mamba"."""
    factors = list(dict.fromkeys([*filter(points.__contains__, _CONDITION_NAMES), *factor_columns(points)]))
    if not factors:
        return points
    table = {name: points[name].to_numpy() for name in ("params", "tokens", "loss", *factors)}
    feeds, names = (points["left_out"] == "").to_numpy(), points["study"].to_numpy(object, copy=True)
    waiting = list(points.groupby("study").indices.values())
    while waiting:
        rows = np.asarray(waiting.pop())
        used = feeds[rows]
        parts = _splitting({name: values[rows[used]] for name, values in table.items()}, factors)
        for name in parts:
            labels = _labels(table[name][rows])
            # A run that crashed before it logged the column is listed with the first study.
            labels[~used & (labels == "")] = min(labels[used])
            names[rows] = [
                f"{study} {name}={label or 'unknown'}".lstrip()
                for study, label in zip(names[rows], labels, strict=True)
            ]
        if parts:
            waiting += [rows[at] for at in pd.Series(rows).groupby(names[rows]).indices.values()]
    return points.assign(study=names)


def _splitting(table: Arrays, factors: Collection[str]) -> list[str]:
    """Give the corpora that vary in one study, or else the column that best explains its losses, if any."""
    if len(table["loss"]) < 2:
        return []
    if corpora := [name for name in factors if _is_corpus(name, table)]:
        return corpora
    evidence = {}
    for name in factors:
        # This includes a corpus that only some rows name, as when two tables are imported.
        if may_split(name, _is_text(table[name])) or _is_unswept(name, table):
            level = levels_of(table[name])
            if 0 < level.max() < _MOST_STUDIES and _has_rival_ladders(table, level):
                evidence[name] = _evidence(table, level)
    return [name for name in sorted(evidence, key=evidence.__getitem__)[-1:] if evidence[name] > 1]


def _is_unswept(name: str, table: Arrays) -> bool:
    """Tell whether a setting's values hardly ever meet at one N and D, so that no sweep can pick the best."""
    if not is_setting(name):
        return False
    cell = number_groups(*(group_close_values(np.exp(logs)) for logs in _log_sizes(table)))
    return bool((pd.Series(levels_of(table[name])).groupby(cell).nunique() > 1).mean() < 0.25)


def _is_corpus(name: str, table: Arrays) -> bool:
    """Tell whether a column names several corpora, tokenizers or validation sets."""
    if not (name in _CONDITION_NAMES or _CORPUS.fullmatch(_words(name))):
        return False
    labels = _labels(table[name])
    # People often fill in a value that never changes on the first row only, so blanks alone split nothing.
    if len(set(labels) - {""}) < 2:
        return False
    if name in (column.name for column in CONDITIONS):
        return True
    # Subsets of one corpus, as in "web_1B" and "web_2B", stand for amounts of data.
    budget = group_close_values(np.nan_to_num(table["tokens"], nan=1))
    is_amount = levels_of(labels).max() == budget.max() == number_groups(labels, budget).max()
    return _is_text(table[name]) and not is_amount


def _has_rival_ladders(table: Arrays, level: np.ndarray) -> bool:
    """Tell whether two levels each span several sizes, and cover the same ground.

    A label of the size, the budget, the compute or the tokens per parameter fails this.
    """
    size, data = _log_sizes(table)
    measures = np.array([size, data, size + data, data - size])
    spans = [
        (measures[:, level == each].min(axis=1), measures[:, level == each].max(axis=1))
        for each in range(level.max() + 1)
    ]
    ladders = [(low, high) for low, high in spans if high[0] - low[0] > _TOUCHING]
    return any(
        (np.maximum(one[0], other[0]) <= np.minimum(one[1], other[1]) + _TOUCHING).all()
        for one, other in combinations(ladders, 2)
    )


def _evidence(table: Arrays, level: np.ndarray) -> float:
    """Measure how surely the levels explain the losses, beyond what N and D do. Above 1 is sure enough.

    This is an F test of an offset for each level, added to a quadratic in log N and log D.
    """
    if (extra := level.max()) >= _MOST_LEVELS:
        return 0
    size, data = (group_close_values(np.exp(logs)) for logs in _log_sizes(table))
    cell = number_groups(size, data)
    # Each level is judged by its best run in each cell, so that a sweep within it adds no noise.
    best = pd.Series(table["loss"]).groupby(number_groups(cell, level)).idxmin().to_numpy(int)
    loss = table["loss"][best]
    values = np.log(loss) if loss.min() > 0 else loss / (np.abs(loss).mean() or 1)
    x, y = (logs[best] - logs[best].mean() for logs in _log_sizes(table))
    smooth = [x**0, x, y, x * x, x * y, y * y][: 6 if cell.max() >= 5 else 3]
    before, rank_before, _ = _least_squares(smooth, values)
    after, rank, weights = _least_squares([*smooth, *np.eye(extra + 1)[level[best]].T[1:]], values)
    freedom, chance = len(best) - rank, 1e-3
    if len(best) - (cell.max() + 1) < 3:
        # With few runs to compare directly, a level may owe its offset to a few lucky trunks.
        freedom, chance = min(freedom, number_groups(size, level).max() + 1 - extra - 3), 1e-2
    if freedom < 2 or rank == rank_before or np.ptp([0, *weights[len(smooth) :]]) < _NOTABLE_EFFECT:
        return 0
    from scipy.special import fdtri  # Most tables never get here, and SciPy is slow to import.

    ratio = (before - after) / (rank - rank_before) / max(after / freedom, 1e-12)
    return float(ratio / fdtri(rank - rank_before, freedom, 1 - chance))


def _least_squares(columns: list[Array], values: Array) -> tuple[float, int, Array]:
    design = np.column_stack(columns)
    weights, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-4)
    return float(((design @ weights - values) ** 2).sum()), int(rank), weights


def _log_sizes(table: Arrays) -> tuple[Array, Array]:
    return np.log(table["params"]), np.log(np.nan_to_num(table["tokens"], nan=1))


def _labels(values: np.ndarray) -> np.ndarray:
    """Write values as text, alike whether a file or a tracker held them. Blanks become ""."""
    texts = (str(value).strip().removesuffix(".0") for value in values.tolist())
    return np.array(one_spelling("" if text.lower() in _BLANKS else text for text in texts), dtype=object)


def _is_text(values: np.ndarray) -> bool:
    """Numbers, sizes such as "2B", and true or false are not text."""
    other = re.compile(r"(?i)|true|false|[-+\d.,e ]+[kmbtx]?")
    return values.dtype.kind not in "fiub" and not all(map(other.fullmatch, set(_labels(values))))


def _is_named_factor(name: str) -> bool:
    return bool(is_setting(name) or _CORPUS.fullmatch(_words(name)))


def _words(name: object) -> str:
    return " ".join(words_of(str(name)))
