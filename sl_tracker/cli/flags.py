"""Every command's flags, by the section of --help that lists them. Each has its Python keyword's name."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sl_tracker.limits import DEFAULT_LEVEL

# Importing these from their own modules would add a third to the time of --help. A test keeps them the same.
COUNTS = ("params", "total_params", "non_embedding_params", "flops_per_token")
RESIDUALS = ("log", "raw")
PUBLISHED = ("besiroglu", "hoffmann", "kaplan", "kaplan-params", "muennighoff")

# These name what an answer is about, so two of them ask for both. For any other flag of one value the last
# holds, which lets a script's defaults be overridden.
_SUBJECTS = (
    "--metric",
    "--score",
    "--sampling",
    "--csv",
    "--logs",
    "--fit",
    "--published",
    "--study",
    "--experiment",
)


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second one, which argparse would let replace the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if (earlier := getattr(args, self.dest)) is not self.default and earlier != value:
            parser.error(f"{flag} takes one value, but was given {earlier!r} and {value!r}")
        setattr(args, self.dest, value)


class _Pairs(argparse.Action):
    """Gathers NAME=VALUE from each use of a flag into one mapping."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        pairs, (name, _, text) = getattr(args, self.dest) or {}, value.rpartition("=")
        if not (name and text) or name in pairs:
            parser.error(f"{flag} takes {self.metavar}, each name once, not {value!r}")
        setattr(args, self.dest, pairs | {name: text})


class Flag:
    """The arguments of one call to argparse's `add_argument`."""

    def __init__(self, name: str, metavar: str | tuple[str, str] | None, text: str, **options: Any) -> None:
        action = "extend" if options.get("nargs") == "+" else _Once if name in _SUBJECTS else "store"
        self.name, self.options = name, {"metavar": metavar, "help": text, "action": action, **options}

    @property
    def keyword(self) -> str:
        return str(self.options.get("dest") or self.name.removeprefix("--").replace("-", "_"))


Sections = Mapping[str, Sequence[Flag]]


def add_flags(parser: argparse.ArgumentParser, sections: Sections, needs_source: bool = False) -> None:
    """Add the flags to a command. Of those in the section "source", at most one may be given."""
    for title, flags in sections.items():
        group = parser.add_argument_group(title)
        into = group.add_mutually_exclusive_group(required=needs_source) if title == "source" else group
        for flag in flags:
            into.add_argument(flag.name, **flag.options)


def values_of(args: argparse.Namespace, sections: Sections) -> dict[str, Any]:
    """Give the values of those of the flags that were given, by keyword."""
    values = {flag.keyword: getattr(args, flag.keyword) for flags in sections.values() for flag in flags}
    return {name: value for name, value in values.items() if value is not None}


def _named_target(text: str) -> dict[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return {name: float(value if name else "")}
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes NAME=VALUE, such as mmlu=0.6, not {text!r}") from None


def _schedule(text: str) -> str | list[float]:
    """A name stays as it is, and a file gives its numbers."""
    if not re.search(r"[./]", text) or re.fullmatch(r"[-+\d.e: ]+", text):
        return text
    try:
        return [float(word) for word in re.findall(r"[^\s,\[\]]+", Path(text).read_text("utf-8-sig"))]
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"takes a file that holds only each step's rate: {error}") from None


_TABLE = "a table: CSV, TSV, xlsx, Parquet, JSON, JSON Lines or Markdown"
_LOGS = "a folder or file of TensorBoard, Transformers, Lightning or Weights & Biases logs"
_STORE = Flag("--tracking-uri", "URI", "default: $MLFLOW_TRACKING_URI")
_COLUMNS = [
    Flag("--column", "OURS=THEIRS", "a column, a formula or a constant; repeatable", action="append"),
    Flag("--ignore", "COLUMN", "read as if this column were absent; repeatable", action="append"),
]
_RUN_TABLE = Flag("--run-table", "FILE", "each log's params and batch_tokens (default: runs.csv beside them)")
_EXPERIMENT = Flag("--experiment", "NAME", "MLflow experiment; repeatable", action="append")
_POINTS = [_EXPERIMENT, Flag("--csv", "FILE", _TABLE), Flag("--logs", "PATH", _LOGS, dest="csv")]
_FIXED_LAWS = [
    Flag("--fit", "FILE", "a saved fit.json"),
    Flag("--published", None, "a law from the literature", choices=PUBLISHED),
    Flag("--coefficients", "E=…,A=…,B=…,alpha=…,beta=…", "a law typed in"),
]
_SCORE_FACTS = [
    Flag("--chance", "S", "the score of guessing (default: fitted)", type=float),
    Flag("--score-ceiling", "S", "the best possible score (default: fitted)", type=float),
    Flag("--steps", "K", "the score needs K right steps in a row", type=int),
]

FITTING: Sections = {
    "fitting": [
        Flag("--law", "NAME", "default, chinchilla, tied, kaplan, coupled, params, tokens or flops"),
        Flag("--count", None, "what N counts (default: params)", choices=COUNTS),
        Flag("--metric", "NAME", "fit this metric in place of the loss"),
        Flag("--ceiling", None, "the metric's upper bound, when higher is better", type=float),
        Flag("--pin", "NAME=VALUE", "hold a coefficient; repeatable", action="append"),
        Flag("--residuals", None, "default: log", choices=RESIDUALS),
        Flag("--draws", None, "resamples (default: 1000)", type=int),
        Flag("--seed", None, "default: 0", type=int),
        Flag("--input", "NAME", "numeric columns that the loss depends on too", nargs="+", dest="inputs"),
        Flag("--mixture", "NAME", "the weights of a data mixture, such as 'weight_*'", nargs="+"),
        Flag("--losses", "NAME[=WEIGHT]", "fit the mean of several losses, such as 'loss_*'", nargs="+"),
    ]
}
_READING = {
    "reading": [_STORE, Flag("--study", "NAME", "the study, if there are several"), *_COLUMNS],
    **FITTING,
}
_ANY_POINTS = {"source": _POINTS, "logs": [_RUN_TABLE], **_READING}
_ANY_LAW = _ANY_POINTS | {"source": _POINTS + _FIXED_LAWS}

_UNIQUE_TOKENS = Flag("--unique-tokens", "U", "the size of the corpus; tokens beyond it are repeats")
_WORTH_OF_TOKENS = [
    Flag("--repetition", "fitted|published", "repeat constants (default: fitted, if runs repeated data)"),
    Flag("--quality", "Q", "what one token is worth against the ladder's, such as 0.5"),
]
_AT = Flag("--at", "NAME=VALUE", "the value of a further input; repeatable", action=_Pairs)
TRAINING_DATA: Sections = {"data": [_UNIQUE_TOKENS, *_WORTH_OF_TOKENS]}

_INTERVALS: Sections = {
    "intervals": [
        Flag(
            "--level",
            "P",
            "the share that they hold (default: %(default)s)",
            type=float,
            default=DEFAULT_LEVEL,
        )
    ]
}

PREDICT: Sections = {
    "run": [
        Flag("--params", "N", "model size, such as 7B", required=True),
        Flag("--tokens", "D", "training tokens, such as 2T; a law in N alone needs none"),
        _AT,
    ],
    **TRAINING_DATA,
    **_INTERVALS,
    "scores": [
        Flag("--score", "NAME", "also forecast this column or metric, through the loss"),
        *_SCORE_FACTS,
        Flag(
            "--sampling",
            "TASK",
            "set one sample against many of smaller models, by pass@k",
            nargs="?",
            const=True,
        ),
    ],
    **_ANY_LAW,
}
_LAUNCH: Sections = {
    "shapes and settings (by default these follow the study's runs, or else rules of thumb)": [
        Flag("--sizes", "[NAME=]N", "the models that you can build", nargs="+"),
        Flag("--vocabulary", "V", "with --context, sizes are shapes of the built-in transformer"),
        Flag("--context", "T", "the tokens in a sequence"),
        Flag("--tokens-per-step", "B", "the batch size"),
        Flag("--warmup-steps", "W", "the warm-up"),
    ]
}
PLANNING: Sections = {
    "budget (the tightest holds)": [
        Flag(
            "--flops", "C", "FLOPs, such as 5.76e23 (an analysis without a budget takes 10× the largest run)"
        ),
        Flag("--hours", "H", "wall-clock hours on --gpus"),
        Flag("--dollars", "X", "money, at --price"),
    ],
    "goal (at most one)": [
        Flag("--loss", "L", "the loss to reach with the fewest FLOPs"),
        Flag("--score", "NAME=VALUE", "a benchmark score to reach", type=_named_target),
        Flag("--match", ("N", "D"), "a model to equal, such as 70B 1.4T", nargs=2),
    ],
    "what is known of the score": _SCORE_FACTS,
    "model": [
        Flag("--params", "N", "the size, or sizes to choose among", nargs="+"),
        Flag("--max-params", "N", "the largest size allowed"),
        Flag("--tokens-per-param", "R", "a fixed ratio, such as 20"),
        Flag("--served-tokens", "Q", "tokens to be served; their FLOPs count with training's"),
        Flag("--within", "LOSS", "the extra loss that bounds the valley (default: 0.01)"),
    ],
    "data": [_UNIQUE_TOKENS, Flag("--max-epochs", "E", "the most passes over it"), *_WORTH_OF_TOKENS],
    "further inputs (the plan chooses those that --at leaves free)": [
        _AT,
        Flag("--bounds", "NAME=LOW:HIGH", "the range allowed; either end may be empty", action=_Pairs),
        Flag(
            "--domain-tokens", "WEIGHT=U", "a domain's unique tokens, used --max-epochs times", action=_Pairs
        ),
        Flag("--max-total-params", "N", "the most parameters, idle experts included"),
        Flag("--extrapolate", None, "let inputs leave what was tried", action="store_const", const=True),
    ],
    **_LAUNCH,
    "schedule of the expected curve (default: the study's own)": [
        Flag(
            "--schedule",
            "NAME|FILE",
            "wsd, cosine, linear, or a file with the rate of every step",
            type=_schedule,
        ),
        Flag("--decay", "F", "the share of the steps that WSD spends decaying"),
        Flag("--decay-shape", "NAME", "sqrt, linear or cosine"),
        Flag("--decay-floor", "F", "the share of the peak at which the decay ends (default: 0)"),
    ],
    "hardware": [
        Flag("--gpu", "NAME|PEAK", "A100, H100, B200… or a peak in FLOP/s (default: the ladder's, or H100)"),
        Flag("--gpus", "G", "how many (default: 8)"),
        Flag("--mfu", "F", "the fraction of the peak reached (default: the ladder's, or 0.4)"),
        Flag("--price", "X", "dollars a GPU-hour (default: 2)"),
    ],
}
PLAN: Sections = {
    **PLANNING,
    "expected curve": [
        Flag("--curves", "PATH", "a table of curves or logs (default: those that come with the points)"),
        Flag("--curve-out", "FILE", "write the expected curve to this CSV file"),
    ],
    **_INTERVALS,
    **_ANY_LAW,
}
SUGGEST_REQUEST: Sections = {
    "runs (with no source, or a law that has no runs, a whole ladder is designed)": [
        Flag("--flops", "C", "the compute to spend on these runs"),
        Flag("--target-flops", "C", "the run to forecast is the optimum at this budget"),
        Flag("--target-params", "N", "or it has this size"),
        Flag("--target-tokens", "D", "and this many tokens"),
        Flag("--runs", None, "the most runs to add to a study (default: 5)", type=int),
        Flag("--decay", None, "a branch's share of its budget (default: 0.2)", type=float),
        Flag("--checkpoints", "RUN=PATH", "a trunk that can be extended; repeatable", action=_Pairs),
    ],
    **_LAUNCH,
}
SUGGEST: Sections = {**SUGGEST_REQUEST, **_ANY_LAW}
COMPARE: Sections = {
    **_ANY_POINTS,
    "comparison": [
        Flag("--baseline", "STUDY", "the study to measure against (default: the first)"),
        Flag("--studies", "STUDY", "those to compare (default: all)", nargs="+"),
        Flag("--flops", "C", "budgets (default: those that the data covers)", nargs="+"),
    ],
    **_INTERVALS,
}
_ANALYSIS = [
    Flag("--config", "FILE", "a TOML file of settings; flags outrank it"),
    Flag("--model", "NAME", "the registered model (default: EXPERIMENT-law)"),
    Flag("--ui-url", "URL", "the MLflow UI's address, for links in the report"),
]
FIT: Sections = {
    **_ANY_POINTS,
    "analysis": [*_ANALYSIS, Flag("--out", "DIR", "write the analysis to this folder, and not to MLflow")],
    **PLANNING,
}
REFIT: Sections = {
    "source": [_EXPERIMENT],
    **_READING,
    "analysis": _ANALYSIS,
    **PLANNING,
    "schedule (exit codes: 0 fine, 1 could not run, 3 ran and something needs a look)": [
        Flag("--every", "30m", "repeat until stopped; in s, m, h or d")
    ],
}
IMPORT: Sections = {
    "import": [
        Flag("file", "PATH", f"{_TABLE}; or {_LOGS}"),
        Flag("--experiment", "NAME", "created if it does not exist", required=True),
        Flag("--study", "NAME", "the study of the rows that name none"),
        _STORE,
        *_COLUMNS,
        _RUN_TABLE,
    ]
}
DEMO: Sections = {
    "demo": [
        Flag("--text", "FILE", "text to train on (default: Python's standard library)", type=Path),
        Flag(
            "--out",
            "DIR",
            "where the results go (default: %(default)s)",
            type=Path,
            default="sl-tracker-demo",
        ),
        Flag("--experiment", "NAME", "default: %(default)s", default="demo"),
        Flag("--tracking-uri", "URI", "default: $MLFLOW_TRACKING_URI, else a SQLite file in --out"),
        Flag(
            "--steps",
            None,
            "steps of the longest job (default: %(default)s)",
            type=int,
            default=3200,
        ),
    ]
}
RUN: Sections = {
    "study": [
        Flag("file", "FILE", "a TOML file whose keys are the keywords of sl_tracker.run_study"),
        Flag("--dry-run", None, "print the first runs and their cost", action="store_const", const=True),
        Flag("--flops", "C", "the budget, in place of the file's; a larger one continues a finished study"),
        Flag("--workers", "N", "how many jobs run at once (default: one for each GPU)"),
        Flag("--experiment", "NAME", "in place of the file's"),
        Flag("--tracking-uri", "URI", "in place of the file's"),
    ]
}
SYNC: Sections = {
    "sync": [
        Flag(
            "--spool", "DIR", "its folder (default: $SL_TRACKER_SPOOL, else ~/.local/state/sl-tracker/spool)"
        ),
        Flag("--tracking-uri", "URI", "send everything to this store, not to the trainer's"),
        Flag("--workspace", "NAME", "send everything to this workspace ('' is the server's default)"),
    ]
}
