"""Works out which of a table's headers stand for the columns of the schema."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache

import numpy as np

from sl_tracker.credentials import redact
from sl_tracker.errors import InputError
from sl_tracker.numerics import Array
from sl_tracker.points.schema import (
    FIRST_COLUMNS,
    GROUP_RATE,
    OTHER_DATA_UNITS,
    PARAM_COUNTS,
    SCHEMA,
    SIZES,
    table_columns,
    words_of,
)
from sl_tracker.sources.cells import Sheet, cell_texts, last_of_lists, read_counts, read_measures

# The prefix that a tracker's export adds to a key, followed by the prefix that the callback adds. "sl.params"
# keeps its prefix, since it is the size of a trunk and not of a point.
_EXPORT_PREFIX = re.compile(
    r"^((params|metrics|tags|config|summary)[.:](?=\S))?(sl/point/|sl\.(?!(params|problem|data|trunk)$))?"
)
_UNITS = {"count": 1.0, "k": 1e3, "thousand": 1e3, "m": 1e6, "mio": 1e6, "million": 1e6}
_UNITS |= {"b": 1e9, "bn": 1e9, "g": 1e9, "billion": 1e9, "t": 1e12, "trillion": 1e12}
_UNITS |= {"gflop": 1e9, "tflop": 1e12, "pflop": 1e15, "eflop": 1e18, "zflop": 1e21, "pfday": 8.64e19}
_FILLER = {"in", "x", "nats", "bits"}
_LISTED_HEADERS = 40
_EXAMPLES = {"params": "params, N or model size", "loss": "loss or val_loss"}
# Headers with these words may hold a count, unless they say that it is a rate or a part.
_COUNT_WORDS = {
    "params": r"param|weights|^(model|name|key|scale|config)\b|^n ",
    "tokens": r"tok|^d |^data$|^trained on$",
}
_NO_COUNT = re.compile(
    r"\b(per|s|sec|batch|step|eval|val|test|valid|warmup|vocab|max|embeddings?|emb|ratio)\b"
)
_LEAST_COUNT = 1e5
# This many rows are enough to show whether a column follows the loss.
_ROWS_COMPARED = 1000

# The words of a loss's header.
_LOSS = {"loss", "losses", "ce", "nll", "xent", "crossentropy", "entropy"}
_BITS = {"bpb", "bpc", "bpd"}
_PERPLEXITY = {"ppl", "perplexity"}
_VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev", "heldout", "holdout"}
_HELD_OUT = {*_VALIDATION, "test", "vloss"}
_TRAINING = {"train", "training", "tr"}
_PLAIN = {"final", "last", "end", "epoch", "lm", "l", "cross", "nats", "bits", "in", "per", "token", "value"}
_PLAIN |= {"params", "metrics", "summary", "results", "sl", "point"}
_NO_LOSS = {"std", "stdev", "sd", "stderr", "se", "sem", "var", "ci", "err", "error", "delta", "diff", "gap"}
_NO_LOSS |= {"pred", "predicted", "fit", "fitted", "residual", "irreducible", "log", "ratio", "improvement"}
_NO_LOSS |= {"aux", "z", "balance", "balancing", "weight", "scale", "coef", "fn", "type", "name", "time"}
_NO_LOSS |= {"init", "initial", "first", "start", "max", "history", "curve", "original", "target", "δ"}
_SAME_LOSS = {"smooth", "smoothed", "ema", "avg", "average", "mean", "median", "raw", "best", "min", "seed"}
_SAME_LOSS |= {
    "low",
    "lower",
    "high",
    "upper",
    "baseline",
    "expected",
    "forecast",
    "prediction",
    "law",
    "true",
}
# Corpora on which language models are commonly validated.
_CORPUS = re.compile(
    r"\b(wiki\w*|wt ?(2|103)|m?c4|(the)?pile|ptb|owt2?|(open ?)?web ?text2?|(fine|refined) ?web\w*|paloma|"
    r"lambada|dolma|dclm|(slim|red) ?pajama|enwik[89]|text8|lm1b|pg ?19|arxiv|books\d?|tiny ?stories)\b"
)
_RUN_TOGETHER = re.compile(r"\b(final|best)?(val|valid|validation|eval|test|train|training)?(loss|bpb|ppl)\b")


class LossRank(IntEnum):
    """The kinds of loss, from the surest down. A named one has further words, as in "c4_val_loss"."""

    VALIDATION = auto()
    TEST = auto()
    NAMED_HELD_OUT = auto()
    HELD_OUT_BITS = auto()
    UNMARKED = auto()
    UNMARKED_BITS = auto()
    SYMBOL = auto()
    TRAINING = auto()
    NAMED_TRAINING = auto()
    NAMED = auto()
    PERPLEXITY = auto()


@dataclass(frozen=True)
class HeaderMatch:
    """The column that a header stands for, and how surely. Rank 0 is the surest."""

    column: str
    rank: int


@lru_cache(maxsize=4096)
def match_header(header: str) -> HeaderMatch | None:
    if rank := _loss_rank(header):
        return HeaderMatch("loss", rank)
    if header[:1].isdigit():
        return None
    name = _EXPORT_PREFIX.sub("", _folded(header))
    if found := _match(_split_unit(name)[0]):
        return found
    # Trackers put keys in groups, as in "model/params", so the last part is tried alone, at a lower rank.
    found = _match(_split_unit(re.split(r"[/.](?=\w\w)", name)[-1])[0])
    return HeaderMatch(found.column, found.rank + 10) if found and found.column in SIZES else None


def _loss_rank(header: str) -> LossRank | None:
    if header.startswith("sl/trunk/") or ".sl/trunk/" in header:
        return None
    text = " ".join(words_of(re.sub(r" #\d+$", "", header)))
    text = re.sub(r"bits (per )?(byte|char|character|dim)\b", "bpb", text.replace("held out", "heldout"))
    listed = _RUN_TOGETHER.sub(r"\1 \2 \3", text).split()
    words = set(listed)
    if "l" in words and words <= {"l", "final", "nats", *_VALIDATION}:
        return LossRank.NAMED_HELD_OUT if words & _VALIDATION else LossRank.SYMBOL
    # "best_loss_step" is a step, and a long text is a title.
    is_count = bool(words & {"best", "min"}) and listed[-1] in ("step", "iter", "epoch")
    if not words & (_LOSS | _BITS | _PERPLEXITY) or words & _NO_LOSS or is_count or len(listed) > 12:
        return None
    held_out = words & {*_VALIDATION, "test"}
    is_named = bool(words - _LOSS - _BITS - _PLAIN - _TRAINING - held_out)
    if words & _PERPLEXITY:
        return None if words & _TRAINING else LossRank.PERPLEXITY
    if held_out and not (words & _TRAINING and listed[0] in held_out):
        if words & _BITS:
            return LossRank.HELD_OUT_BITS
        if is_named:
            return LossRank.NAMED_HELD_OUT
        return LossRank.VALIDATION if words & _VALIDATION else LossRank.TEST
    if words & _TRAINING:
        return LossRank.NAMED_TRAINING if is_named or words & _BITS else LossRank.TRAINING
    return LossRank.NAMED if is_named else LossRank.UNMARKED_BITS if words & _BITS else LossRank.UNMARKED


def loss_rivals(ranks: Mapping[str, int]) -> list[str]:
    """Give the headers that could be the loss, the likeliest first. More than one means real doubt.

    A loss that does not say what it was measured on may or may not be the training loss.
    """
    best = min(ranks.values())
    rivals = {best}
    if best < LossRank.UNMARKED:
        rivals.add(LossRank.UNMARKED)
    elif best in (LossRank.TRAINING, LossRank.NAMED_TRAINING):
        rivals |= {LossRank.NAMED, LossRank.PERPLEXITY}
    elif best == LossRank.SYMBOL:
        # "L" also stands for layers.
        rivals.add(LossRank.TRAINING)
    # Among its rivals, a training loss is the least likely to be wanted.
    found = [header for header in ranks if ranks[header] in rivals]
    return sorted(found, key=lambda header: (ranks[header] == LossRank.TRAINING, ranks[header]))


def unnamed_losses(loss_key: str, keys: Collection[str], read: Callable[[str], Array]) -> list[str]:
    """Find the columns that may hold a validation loss though their names do not say so, the likeliest first.

    Such a column follows the loss closely. It is often named only for its corpus, and may hold a perplexity,
    which is then given as `log(header)`.
    """
    rank = _loss_rank(loss_key)
    if rank is None or rank < LossRank.UNMARKED:
        return []
    found, loss, is_plain = [], read(loss_key), rank < LossRank.TRAINING
    for header in keys:
        words = set(words_of(header))
        is_hinted = bool(words & _HELD_OUT or _CORPUS.search(" ".join(words_of(header))))
        if match_header(header) or words & (_NO_LOSS | _TRAINING):
            continue
        values = read(header)
        # Beside a plain loss, a column with no hint may well be a score, or the same loss in another form.
        if is_plain and not is_hinted and (words & _SAME_LOSS or not (values > 1).any()):
            continue
        is_bare = bool(words & _HELD_OUT) and words <= _HELD_OUT | _PLAIN | {"best", "min"}
        with np.errstate(all="ignore"):
            forms = {header: values} | ({f"log({header})": np.log(values)} if is_hinted else {})
        for formula, other in forms.items():
            is_near, follows = _likeness(loss, other)
            if (is_near and follows) or (is_bare and formula == header and (is_near or follows)):
                found.append((not is_bare, not is_hinted, formula, other))
                break
    rivals = [other for *_, other in found]
    # A loss that repeats one of these columns, or is their mean, is what the table's author chose.
    if rivals and any(_is_same(loss, each) for each in (*rivals, np.mean(rivals, axis=0))):
        return []
    return [formula for _, _, formula in sorted(each[:3] for each in found)]


def _likeness(loss: Array, other: Array) -> tuple[bool, bool]:
    """Tell whether a column is within a factor of two of the loss, and whether it rises and falls with it."""
    both = (other > 0) & (loss > 0) & np.isfinite(other) & np.isfinite(loss)
    if not both.any():
        return False, False
    ours, theirs = np.log(loss[both]), np.log(other[both])
    follows = len(ours) > 2 and np.ptp(ours) and np.ptp(theirs) and np.corrcoef(ours, theirs)[0, 1] > 0.9
    return bool(abs(np.median(theirs - ours)) < np.log(2)), bool(follows)


def _is_same(loss: Array, other: Array) -> bool:
    return bool(np.allclose(loss, other, rtol=0, atol=1e-3, equal_nan=True))


def _refuse_unnamed_loss(sheet: Sheet, loss: str, unused: Collection[str]) -> None:
    rank = _loss_rank(loss)
    if rank is None or rank < LossRank.UNMARKED:
        return
    rivals = [
        f"last({header})"
        for header in unused
        if (_loss_rank(header) or rank) < LossRank.UNMARKED
        and np.isfinite(last_of_lists(sheet.cells[header])).any()
    ]
    sample = sheet.cells.iloc[:: 1 + len(sheet.cells) // _ROWS_COMPARED]
    numeric = [header for header in unused if sample[header].dtype.kind != "b"]
    rivals += unnamed_losses(loss, numeric, lambda header: read_measures(sample[header]).values)
    if rivals:
        raise InputError(
            f"{sheet.origin}: {loss!r} may be a training loss, and the validation loss could be "
            f"{' or '.join(map(repr, rivals[:_LISTED_HEADERS]))}. Say which is the loss, as in "
            f"{as_choice('loss', rivals[0])} (columns= in Python), or choose {loss!r} in the same way"
        )


def as_choice(ours: str, header: str) -> str:
    """Give the flag that reads our column from this header. A loss is the log of a perplexity."""
    is_perplexity = ours == "loss" and _loss_rank(header) is LossRank.PERPLEXITY
    return column_flag(ours, f"log({header})" if is_perplexity else header)


def column_flag(ours: str, formula: str) -> str:
    return f"--column {shlex.quote(f'{ours}={formula}')}"


def unit_of(header: str) -> float | None:
    """Give the unit that a header states, such as 1e6 for "Params (M)", or None if it states none."""
    return _split_unit(_folded(header))[1]


def data_unit_of(header: str) -> str:
    """Give what a header says that D counts, such as "images", or "" for tokens."""
    found = re.search(OTHER_DATA_UNITS, _folded(header))
    return found[0] if found and "token" not in _folded(header) else ""


def _folded(header: str) -> str:
    # "loss #7" is the second of two columns headed "loss".
    name = re.sub(r" #\d+$", "", header[:200])
    name = re.sub(r"10\^?([⁰¹²³⁴-⁹]+|(?<=\^)\d+)", r"1e\1", name)
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _split_unit(name: str) -> tuple[str, float | None]:
    words = [word for word in re.findall(r"pf.?days?|1e\d\d?|x(?=1e)|[^\W_]+", name) if word not in _FILLER]
    last = re.sub(r"\W|(?<=\w\w)s$", "", words[-1]) if words else ""
    unit = float(last) if re.fullmatch(r"1e\d\d?", last) else _UNITS.get(last)
    if unit is None or len(words) == 1:
        return "".join(words), None
    return "".join(words[:-1]), unit


def _match(letters: str) -> HeaderMatch | None:
    for column in (*SCHEMA, *table_columns([letters.replace("lrgroup", GROUP_RATE)])):
        for rank, pattern in enumerate(column.headers):
            if re.fullmatch(pattern, letters):
                return HeaderMatch(column.name, rank)
    return None


def is_points_table(sheet: Sheet) -> bool:
    """Tell whether the table is already a points table, whose names and units need no checking.

    The order of the columns counts, since a user's own table may well have all of these names.
    """
    return tuple(sheet.headers[: len(FIRST_COLUMNS)]) == FIRST_COLUMNS


def find_columns(sheet: Sheet, picked: Mapping[str, str], ignored: Collection[str]) -> dict[str, str]:
    """Map the schema's names to the sheet's headers.

    Those that the user has `picked` take precedence, and the names in `ignored` get no header.
    """
    if is_points_table(sheet):
        present = [column.name for column in table_columns(sheet.headers) if column.name not in ignored]
        return dict(zip(present, present, strict=True)) | dict(picked)
    _refuse_chart(sheet)
    candidates: dict[str, dict[str, int]] = {}
    for header in sheet.headers:
        meaning = match_header(header)
        if meaning and meaning.column not in (*picked, *ignored) and not _is_taken(header, meaning, picked):
            candidates.setdefault(meaning.column, {})[header] = meaning.rank
    surest = {ours: _surest(sheet, ours, ranks) for ours, ranks in candidates.items()}
    found = {ours: header for ours, header in surest.items() if header} | dict(picked)
    for count in PARAM_COUNTS:
        if count in found:
            found.setdefault("params", found[count])
    _refuse_missing(sheet, found, ignored)
    if "loss" not in picked:
        _refuse_unnamed_loss(sheet, found["loss"], [h for h in sheet.headers if h not in found.values()])
    return found


def _is_taken(header: str, meaning: HeaderMatch, picked: Mapping[str, str]) -> bool:
    """A column chosen as `tokens` is not also the FLOPs, but one chosen as `params` may say which count."""
    return header in picked.values() and not meaning.column.endswith("_params")


def header_called(sheet: Sheet, name: str) -> str | None:
    """Find the header that the user means, who may leave out its capitals or a tracker's prefix."""
    if name in sheet.cells:
        return name
    wanted = name.strip().casefold()
    alike = [header for header in sheet.headers if wanted in (header.casefold(), header.partition(".")[2])]
    return alike[0] if len(alike) == 1 and wanted else None


def _surest(sheet: Sheet, ours: str, ranks: Mapping[str, int]) -> str | None:
    """Choose among the headers for one column, and refuse if equally likely ones differ."""
    if len(ranks) == 1 and ours != "loss":
        return next(iter(ranks))
    cells = {header: cell_texts(sheet.cells[header]) for header in ranks}
    # A column that is empty, or has lists or "small" and "large" where numbers belong, is not a candidate.
    sign = r"(?m)^[^\w[{]*\d" if ours in ("loss", *SIZES) else r"\w"
    filled = {header: ranks[header] for header in ranks if re.search(sign, "\n".join(cells[header]))} or ranks
    likeliest = [header for header in filled if filled[header] == min(filled.values())]
    likeliest.sort(key=lambda header: unit_of(header) is not None)
    first, *others = loss_rivals(filled) if ours == "loss" else likeliest
    # For the other columns a wrong choice cannot change the law, so the first is taken.
    rivals = [
        header
        for header in (others if ours in ("loss", "study", *SIZES) else ())
        if (cells[first] != cells[header]).any() and not _is_rounded(sheet, header, first)
    ]
    if rivals:
        row = int(np.argmax(cells[first] != cells[rivals[0]]))
        more = f" So could {', '.join(map(repr, rivals[1:_LISTED_HEADERS]))}." if rivals[1:] else ""
        raise InputError(
            f"{sheet.origin}: columns {first!r} and {rivals[0]!r} could both be the {ours}, and they differ "
            + redact(f"({sheet.row(row)} has {cells[first][row]!r} and {cells[rivals[0]][row]!r}).")
            + f"{more} Say which to use, as in {as_choice(ours, first)} (columns= in Python)"
        )
    return None if ours == "loss" and ranks[first] == LossRank.PERPLEXITY else first


def _is_rounded(sheet: Sheet, header: str, exact: str) -> bool:
    """Tell whether a column such as "Params (M)" only repeats an exact count to its own precision."""
    if not (unit := unit_of(header)) or unit_of(exact):
        return False
    rounded, counts = (read_counts(sheet.cells[each], "").values for each in (header, exact))
    return bool(np.allclose(rounded * unit, counts, rtol=0.05, equal_nan=True))


def _refuse_chart(sheet: Sheet) -> None:
    """Weights & Biases exports a chart with a column for each run, headed "RUN - KEY"."""
    curves = [header for header in sheet.headers if " - " in header and _loss_rank(header.split(" - ")[-1])]
    keys = {header.split(" - ")[-1] for header in curves}
    if any(header.endswith("__MIN") for header in curves) or len(keys) < len(curves):
        raise InputError(
            f"{sheet.origin} is the export of a chart, with a loss curve in each column and no model sizes. "
            "Give the path of the exported CSV file, which is then read as logs"
        )


def _refuse_missing(sheet: Sheet, found: Mapping[str, str], ignored: Collection[str]) -> None:
    """Refuse a table without N or the loss, or one whose own count would be passed over for C = 6ND."""
    unused = [header for header in sheet.headers if header not in found.values() or header == "name"]
    for ours, other in (("params", "tokens"), ("tokens", "params")):
        is_derived = ours not in (*found, *ignored) and {other, "flops", "loss"} <= found.keys()
        if is_derived and (
            counts := likely_counts(sheet, ours, unused) or _near_derived(sheet, found, other, unused)
        ):
            raise InputError(
                f"{sheet.origin}: column {counts[0]!r} could be the {ours}. Use it with "
                f"{as_choice(ours, counts[0])}, or else ignore it, and the FLOPs will give them"
            )
    present = {*found, *(["params"] if {"tokens", "flops"} <= found.keys() else [])}
    if not (missing := [name for name in _EXAMPLES if name not in present]):
        return
    likely = {
        "params": likely_counts(sheet, "params", unused),
        "loss": [header for header in unused if _loss_rank(header)],
    }
    lacks = " and ".join(f"no column for {name} (such as {_EXAMPLES[name]})" for name in missing)
    flags = " ".join(as_choice(name, (likely[name] or ["NAME"])[0]) for name in missing)
    advice = f"Say which to use with {flags} (columns= in Python); a formula or a constant works too"
    if "params" in missing and not likely["params"] and {"step", "epoch"} & set(map(_folded, unused)):
        advice += ". If this is the curve of one run, make a table with a row for each run's final loss"
    raise InputError(f"{sheet.origin} has {lacks}. {list_headers(sheet)}. {advice}")


def _near_derived(sheet: Sheet, found: Mapping[str, str], other: str, headers: Collection[str]) -> list[str]:
    """Find the unknown columns whose numbers are near the count that the FLOPs give, but not the same."""

    def counts(header: str) -> Array:
        read = read_counts(sheet.cells[header], "")
        return np.asarray(np.where(read.bare, unit_of(header) or 1, 1) * read.values)

    with np.errstate(all="ignore"):
        derived = counts(found["flops"]) / (6 * counts(found[other]))
        gaps = {h: np.abs(np.log(counts(h) / derived)) for h in headers if not match_header(h)}
    return [h for h, gap in gaps.items() if 0.01 < gap[np.isfinite(gap)].max(initial=0) < np.log(4)]


def likely_counts(sheet: Sheet, ours: str, headers: Collection[str]) -> list[str]:
    """Find the headers that were not recognised, but whose words and numbers suit N or D."""
    found = []
    for header in headers:
        words = " ".join(words_of(header))
        is_free = header == "name" or not match_header(header)
        if re.search(_COUNT_WORDS[ours], words) and not _NO_COUNT.search(words) and is_free:
            counts = read_counts(sheet.cells[header], "")
            values = np.where(counts.bare, unit_of(header) or 1, 1) * counts.values
            if not counts.problems and (values >= _LEAST_COUNT).any():
                found.append((-np.nanmax(values), header))
    return [header for _, header in sorted(found)]


def list_headers(sheet: Sheet) -> str:
    headers = [header[:60] for header in sheet.headers]
    more = f" and {len(headers) - _LISTED_HEADERS} more" if len(headers) > _LISTED_HEADERS else ""
    return f"Its columns are {', '.join(map(repr, headers[:_LISTED_HEADERS]))}{more}"
