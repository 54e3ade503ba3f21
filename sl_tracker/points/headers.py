"""The names that people, MLflow and Weights & Biases give to our columns."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

_PARAMS = "(params?|parameters?)(count)?"
_NUMBER = "(n|num|number|numberof|noof)?"
_HELD_OUT = "(val|valid|validation|eval|evaluation|test|dev|heldout)"
_LOSS = "(ce|crossentropy|nll|lm)?loss"
_OTHER_DATA = "(samples|images|examples)"

# For each of our columns, patterns for a header's letters and digits, from the surest to the least sure.
# Two headers that match the same pattern are equally likely, and the user has to choose.
_PATTERNS = {
    "loss": [
        f"(final)?{_HELD_OUT}?{_LOSS}{_HELD_OUT}?(final|epoch|l)?",
        f".*{_HELD_OUT}.*loss",
        f"(final)?train(ing)?{_LOSS}(epoch)?|losstrain(ing)?",
        "l",
    ],
    "params": ["params", f"(model)?{_NUMBER}{_PARAMS}n?|modelsizen?|n{_PARAMS}", "n", "size"],
    "tokens": [
        "tokens",
        f"{_NUMBER}(total|train|training|trained|input|seen|consumed)*tokens?(seen|trained|count|budget)?d?",
        "d|dtokens|(data|dataset)size",
        f"{_NUMBER}(train|training)?{_OTHER_DATA}(seen)?",
    ],
    "flops": ["flops", "(total|train|training)?(flops?|flos|compute|computeflops?)(budget)?c?|cflops", "c"],
    "total_params": [f"total{_PARAMS}|{_PARAMS}total"],
    "active_params": [f"{_NUMBER}activ(e|ated){_PARAMS}|{_PARAMS}active"],
    "non_embedding_params": [f"{_NUMBER}non?emb(ed|edding)?{_PARAMS}|{_PARAMS}non?emb(ed|edding)?"],
    "unique_tokens": [f"{_NUMBER}uniquetokens"],
    "study": ["study"],
    "run": ["run", "trunk"],
    "name": ["name", "(mlflow)?runname"],
    "run_id": ["runid"],
    "parent_run_id": ["(mlflow)?parentrunid"],
    "experiment_id": ["experimentid"],
    "status": ["status", "state"],
    "lifecycle_stage": ["lifecyclestage"],
    "annealed": ["annealed"],
    "left_out": ["leftout"],
    "lr": ["lr", "(peak|max|optim|optimizer)?(lr|learningrate)"],
    "batch_tokens": ["batchtokens", "tokensper(step|batch)|batchsizetokens"],
    "batch_size": ["batchsize", "(global|train)batchsize|batch|batchseqs|bs"],
    "seed": ["seed"],
    "mfu": ["mfu"],
    "validation_set": ["validationset"],
    "tokenizer": ["tokeni[sz]er"],
    "dataset": ["sldata", "dataset", "corpus"],
    "sl.problem": ["slproblem"],
}
COLUMNS = tuple(_PATTERNS)
SIZES = (
    "params",
    "tokens",
    "flops",
    "total_params",
    "active_params",
    "non_embedding_params",
    "unique_tokens",
)

# What trackers put before a key, then what we put before ours. "sl.params" is a trunk's, not a point's.
_EXPORT_PREFIX = re.compile(
    r"^((params|metrics|tags|config|summary)[.:](?=\S))?(sl/point/|sl\.(?!(params|problem|data|trunk)$))?"
)
_UNITS = {"count": 1.0, "k": 1e3, "thousand": 1e3, "m": 1e6, "mio": 1e6, "million": 1e6}
_UNITS |= {"b": 1e9, "bn": 1e9, "g": 1e9, "billion": 1e9, "t": 1e12, "trillion": 1e12}
_UNITS |= {"gflop": 1e9, "tflop": 1e12, "pflop": 1e15, "eflop": 1e18, "zflop": 1e21, "pfday": 8.64e19}
_FILLER = {"in", "x", "nats", "bits"}


@dataclass(frozen=True)
class Meaning:
    """Which of our columns a header stands for, and how surely: rank 0 is the surest."""

    column: str
    rank: int


@lru_cache(maxsize=4096)
def meaning_of(header: str) -> Meaning | None:
    if header[:1].isdigit():
        return None
    name = _EXPORT_PREFIX.sub("", _folded(header))
    if found := _match(_split_unit(name)[0], COLUMNS):
        return found
    # Trackers group keys, as in "model/params"; the group says nothing that we need.
    found = _match(_split_unit(re.split(r"[/.](?=\w\w)", name)[-1])[0], ("loss", *SIZES))
    return found and Meaning(found.column, found.rank + 10)


def unit_of(header: str) -> float | None:
    """1e6 for "Params (M)"; None where the header states no unit."""
    return _split_unit(_folded(header))[1]


def counted_in(header: str) -> str:
    """What a header says that D counts, where that is not tokens."""
    found = re.search(_OTHER_DATA, _folded(header))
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


def _match(letters: str, columns: Iterable[str]) -> Meaning | None:
    for column in columns:
        for rank, pattern in enumerate(_PATTERNS[column]):
            if re.fullmatch(pattern, letters):
                return Meaning(column, rank)
    return None
