"""The names of everything kept in MLflow. docs/formats.md describes them."""

import re

SCHEMA_VERSION = 1

# Tags that we write.
SCHEMA = "sl.schema"
KIND = "sl.kind"
# Chosen before the run exists, so that a request whose answer was lost need not make a second run.
ID = "sl.id"
TRUNK_ID = "sl.trunk"
TRUNK_EXPERIMENT = "sl.trunk_experiment"
# On a joined run: the experiment that its points go to.
POINT_EXPERIMENT = "sl.point_experiment"
PROBLEM = "sl.problem"
# On an imported point: the columns that gave N, D, the FLOPs and the loss, as a JSON object.
COLUMNS = "sl.columns"
PARENT = "mlflow.parentRunId"
# On a trunk that started from another trunk's checkpoint: that trunk's ID, and its MLflow run.
FORKED_FROM = "sl.forked_from"
FORKED_FROM_RUN = "sl.forked_from_run"

# Values of KIND. Only points feed a law.
TRUNK = "trunk"
POINT = "point"
ANALYSIS = "analysis"
OVERVIEW = "overview"
JOURNAL = "journal"
FORECAST = "forecast"

# Tags that users set. On a trunk they apply to its branches.
LEFT_OUT = "sl.left_out"
STUDY = "sl.study"

# Facts are params. For the study and its facts, a tag of the same name takes the param's place.
FACT = "sl."
CHANGED_FACT = "sl.changed."

# Apart, so that a chart of sl/point/loss against sl/point/params shows no un-annealed trunk.
TRUNK_METRIC = "sl/trunk/"
POINT_METRIC = "sl/point/"
EVALUATED_TOKENS = "evaluated_tokens"
# A trunk's rate at the corners of its schedule, and the budget whose decay starts after a step.
SCHEDULE = "schedule"
FORK = "fork"
FIT_METRIC = "sl/fit/"
FORECAST_METRIC = "sl/forecast/"

# Params of an analysis.
NUMBER = "sl.number"
FINGERPRINT = "sl.fingerprint"
MEANING = "sl.meaning"
HEADLINE = "sl.headline"

# Its tags that say whose analysis it is: the series, what the job read and was asked, and the points fitted.
SERIES = "sl.series"
MODEL = "sl.model"
CHOSEN_MODEL = "sl.chosen_model"
EXPERIMENTS = "sl.experiments"
POINTS = "sl.points"
# Why the registry did not take it, and why its law no longer holds. A successor has taken over its points.
UNREGISTERED = "sl.unregistered"
WITHDRAWN = "sl.withdrawn"
SUCCESSOR = "sl.successor"
# An analysis has this tag while its figures and its report are still to come.
UNDRAWN = "sl.undrawn"

# Its other tags; the last two are on its model version too.
NOTE = "mlflow.note.content"
RUN_NAME = "mlflow.runName"
CAVEAT = "sl.caveat"
GIVEN = "sl.given"
SIZE_UNIT = "sl.size_unit"
WARNINGS = "sl.warnings"
FOLLOWS = "sl.follows"
CHECKS = "sl.checks"
PASSED, FAILED = "passed", "failed"

# Its tags about running trunks: where each stands, the ids of those off track, and a digest of their state.
WATCH = "sl.watch"
OFF_TRACK = "sl.off_track"
WATCHED = "sl.watched"

# Tags of the run that shows a trunk's expected curve: that trunk's run, and its forecasts so far as JSON.
FORECAST_OF = "sl.forecast_of"
FORECASTS = "sl.forecasts"

# A tag of an overview: a digest of the analyses that it shows.
SHOWN = "sl.shown"

# Tags of the journal of a study that runs itself: that study's name, and the version of the entries.
JOURNAL_OF = "sl.journal_of"
JOURNAL_VERSION = "sl.journal_version"
# Its params: whether it is the journal that counts, and the entries, each followed by its number.
JOURNAL_ELECTED = "sl.elected"
JOURNAL_ENTRY = "sl.entry."

# A tag of the experiment, followed by the id of a series.
LATEST = "sl.latest_analysis."

LONGEST_NAME = 200
LONGEST_VALUE = 5000

_REFUSED = re.compile(r"[^\w.\- /]|(?<!\w)/|/(?!\w)|[ .]\Z|_(?=x[0-9A-F])")
_ESCAPED = re.compile(r"_x([0-9A-F]{2,5})_")


def marks(kind: str) -> dict[str, str]:
    """The tags that say whose run this is and how to read it."""
    return {KIND: kind, SCHEMA: str(SCHEMA_VERSION)}


def escape(name: str) -> str:
    """A name that MLflow accepts in a key: "pass@8" becomes "pass_x40_8"."""
    return _REFUSED.sub(lambda found: f"_x{ord(found[0]):02X}_", name)


def unescape(name: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), name)


def value(text: str) -> str:
    """Text that every database takes: NUL and the surrogates of undecodable file names are replaced."""
    return text[:LONGEST_VALUE].encode(errors="replace").decode().replace("\0", "?")


def key(prefix: str, name: str) -> str:
    return prefix + (escape(name)[:LONGEST_NAME].rstrip("/") or "_")
