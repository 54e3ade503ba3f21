"""The columns of the points table, each described once for every source.

A table may hold other columns too, such as scores. This module imports no heavy library, because the callback
reads it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from sl_tracker.errors import InputError

# Every points table begins with these columns, in this order.
FIRST_COLUMNS = ("study", "run", "params", "tokens", "flops", "loss", "left_out")
# A forecast has columns of these names beside those of its further inputs.
NOT_INPUTS = (*FIRST_COLUMNS, "low", "high", "bet", "level")
# A row cannot feed a law without these.
REQUIRED = ("params", "tokens", "loss")
# If a table has no `params`, the first of these that it has is N.
PARAM_COUNTS = ("total_params", "active_params", "non_embedding_params")

OTHER_DATA_UNITS = "(samples|images|examples)"
_PARAMS = "(params?|parameters?)(count)?"
_NUMBER = "(n|num|number|numberof|noof)?"
_NO_EMBEDDING = "(non?|excl|excluding|without|wo)emb(ed|eds|edding|eddings)?"
_ACTIVE = "act(ive|ivated)?"
_PARAMS_HEADERS = (
    "params",
    f"(model)?{_NUMBER}{_PARAMS}n?|n{_PARAMS}",
    f"(actual|exact|real){_NUMBER}{_PARAMS}|{_NUMBER}{_PARAMS}(num|number|actual|exact)|nummodel{_PARAMS}",
    "modelsizen?",
    "n",
    f"{_NUMBER}trainable{_PARAMS}|{_PARAMS}trainable|modelsize{_PARAMS}",
    "size",
)
# A count that was logged outranks one that was planned or estimated.
_LOGGED = (
    "(n|num|number|no|of|total|train|training|trained|pretrain|pretraining|input|seen|consumed|processed|"
    "count|used|actual|real|measured|final|global|cum|cumulative|on|d|c)*"
)
_PLANNED = (
    f"({_LOGGED[1:-2]}|budget|target|planned|nominal|est|estimated?|approx|theoretical|6nd|data|dataset)*"
)
_TOKENS = "(tokens?|toks?)"
_TOKENS_HEADERS = (
    "tokens",
    f"{_LOGGED}{_TOKENS}{_LOGGED}",
    f"{_PLANNED}{_TOKENS}{_PLANNED}",
    "d|(data|dataset)size",
    f"{_NUMBER}(train|training)?{OTHER_DATA_UNITS}(seen)?",
)
_FLOPS = "(flops?|flos|compute|computeflops?)"
_FLOPS_HEADERS = ("flops", f"{_LOGGED}{_FLOPS}{_LOGGED}", f"{_PLANNED}{_FLOPS}{_PLANNED}", "c")
_LR_HEADERS = ("lr", "(peak|max|optim|optimizer)?(lr|learningrate)")
_BATCH_TOKENS_HEADERS = ("batchtokens", "tokensper(step|batch)|batchsizetokens")
_BATCH_SIZE_HEADERS = ("batchsize", "(global|train)batchsize|batch|batchseqs|bs")
# The peak learning rate of each parameter group has a column of its own: lr_group_0, lr_group_1 and so on.
GROUP_RATE = "lr_group_"
_GROUP_RATE = re.compile(rf"{GROUP_RATE}(\d{{1,4}})")


class Kind(Enum):
    """How a column's cells are read."""

    COUNT = auto()  # A large number, which may be written as 7B or carry a unit in its header.
    MEASURE = auto()  # A small number.
    LABEL = auto()  # A number or a word; it matters only which rows share it.
    TEXT = auto()
    FLAG = auto()


class Role(Enum):
    """What a column means for a fit."""

    SIZE = auto()  # An amount of model, data or compute, which must be positive.
    SETTING = auto()  # Runs that differ in it are settings of a sweep, and not seeds.
    CONDITION = auto()  # Losses compare only where it agrees, so runs that differ in it are separate studies.
    BOOKKEEPING = auto()  # It describes the record that a row came from, and not the training.
    OTHER = auto()


@dataclass(frozen=True)
class Column:
    """One column of the points table.

    Attributes:
        headers: Patterns for the letters and digits of a table's header, from the surest to the least sure.
            If two headers match the same pattern, the user has to choose.
        fact: The name under which the callback records it with every point, if it does.
        usual_params: The params in which other training code usually logs it.
    """

    name: str
    kind: Kind
    role: Role = Role.OTHER
    headers: tuple[str, ...] = ()
    fact: str = ""
    usual_params: tuple[str, ...] = ()

    @property
    def is_number(self) -> bool:
        return self.kind in (Kind.COUNT, Kind.MEASURE, Kind.LABEL)


def _recorded_size(name: str, *headers: str) -> Column:
    return Column(name, Kind.COUNT, Role.SIZE, headers, name)


def _param_count(name: str, word: str, *symbols: str) -> Column:
    spelled = f"{_NUMBER}({word}{_PARAMS}|{_PARAMS}{word})"
    return _recorded_size(name, spelled, "|".join([f"n{word}|{word}n|{word}(model)?size", *symbols]))


def _bookkeeping(name: str, *headers: str) -> Column:
    return Column(name, Kind.TEXT, Role.BOOKKEEPING, headers)


def _condition(name: str, headers: tuple[str, ...], fact: str, *usual_params: str) -> Column:
    return Column(name, Kind.TEXT, Role.CONDITION, headers, fact, usual_params)


SCHEMA = (
    # Losses have too many names for patterns, so `sources/headers.py` ranks them by their words.
    Column("loss", Kind.MEASURE, Role.OTHER, ("loss",)),
    Column("params", Kind.COUNT, Role.SIZE, _PARAMS_HEADERS),
    Column("tokens", Kind.COUNT, Role.SIZE, _TOKENS_HEADERS),
    Column("flops", Kind.COUNT, Role.SIZE, _FLOPS_HEADERS),
    _param_count("total_params", "total"),
    _param_count("active_params", _ACTIVE, "na"),
    _param_count("non_embedding_params", _NO_EMBEDDING),
    _recorded_size("unique_tokens", f"{_NUMBER}uniquetokens"),
    Column("study", Kind.TEXT, Role.OTHER, ("study",), "study", ("study",)),
    Column("run", Kind.TEXT, Role.OTHER, ("run", "trunk"), "run"),
    _bookkeeping("name", "name", "(mlflow)?runname"),
    _bookkeeping("run_id", "runid"),
    _bookkeeping("parent_run_id", "(mlflow)?parentrunid"),
    _bookkeeping("experiment_id", "experimentid"),
    _bookkeeping("status", "status", "state"),
    _bookkeeping("lifecycle_stage", "lifecyclestage"),
    Column("annealed", Kind.FLAG, Role.OTHER, ("annealed",)),
    _bookkeeping("left_out", "leftout"),
    Column("lr", Kind.MEASURE, Role.SETTING, _LR_HEADERS, "lr", ("learning_rate", "lr", "max_lr", "peak_lr")),
    Column("batch_tokens", Kind.COUNT, Role.SETTING, _BATCH_TOKENS_HEADERS, "batch_tokens"),
    Column("batch_size", Kind.LABEL, Role.SETTING, _BATCH_SIZE_HEADERS),
    Column("seed", Kind.LABEL, Role.OTHER, ("seed",), "seed", ("seed",)),
    Column("mfu", Kind.MEASURE, Role.OTHER, ("mfu",)),
    # The names of split studies list their conditions in this order, and stored analyses carry those names.
    _condition("dataset", ("sldata", "dataset", "corpus"), "data", "dataset", "dataset_name"),
    _condition("tokenizer", ("tokeni[sz]er",), "tokenizer", "tokenizer", "tokenizer_name"),
    _condition("validation_set", ("validationset",), "validation_set", "validation_set"),
    _bookkeeping("sl.problem", "slproblem"),
    Column("logged_at", Kind.MEASURE, Role.BOOKKEEPING),
    Column("device", Kind.TEXT, fact="device"),
    Column("peak_flops", Kind.COUNT, fact="peak_flops"),
    Column("unit", Kind.TEXT, fact="unit"),
)
_BY_FACT = {column.fact: column for column in SCHEMA if column.fact}
CONDITIONS = tuple(column for column in SCHEMA if column.role is Role.CONDITION)
SIZES = tuple(column.name for column in SCHEMA if column.role is Role.SIZE)


def words_of(header: str) -> list[str]:
    """Split a header such as "eval/CrossEntropyLoss" into its words, in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header[:200]).lower())


def check_input_name(name: object) -> None:
    """Refuse a name under which a further input could not be recorded, or would be mistaken."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII)):
        raise InputError(f"an input's name is a letter and up to 99 letters, digits or '_', not {name!r}")
    if name in NOT_INPUTS or column_of_fact(name) or any(name == column.name for column in SCHEMA):
        raise InputError(f"{name!r} is a column of every point already, so give the input another name")


def column_of_fact(fact: str) -> Column | None:
    """Find the column for a fact that the callback records with every point. Other facts have none."""
    return _BY_FACT.get(fact) or _group_rate(fact)


def table_columns(names: Iterable[str]) -> list[Column]:
    """Find the columns among `names` that are read from tables, in the order that the points table has."""
    present = set(names)
    groups = sorted(filter(None, map(_group_rate, present)), key=lambda group: (len(group.name), group.name))
    return [column for column in SCHEMA if column.headers and column.name in present] + groups


def _group_rate(name: str) -> Column | None:
    found = _GROUP_RATE.fullmatch(name)
    return Column(name, Kind.MEASURE, Role.SETTING, (f"lrgroup{found[1]}",), name) if found else None
