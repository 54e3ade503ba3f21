"""Reads one file of TensorBoard, Transformers, Lightning or Weights & Biases into logs of the same form."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.points.schema import words_of
from sl_tracker.points.table import unescape_formula
from sl_tracker.sources.cells import Sheet, cell_texts, decimal_mark, read_counts, read_measures
from sl_tracker.sources.checkpoints import POSITION
from sl_tracker.sources.file_formats import below_header, decode, read_bytes, read_delimited
from sl_tracker.sources.histories import NO_HISTORY, History
from sl_tracker.sources.json_runs import flatten

LIGHTNING_SETTINGS = "hparams.yaml"
# A line's end, or a last cell with so many decimals that losing the rest of them changes nothing.
_WHOLE_LINE = re.compile(r'(["\r\n,;\t]|(?<![\de])[1-9]\d*\.\d{5,})\Z')
# Weights & Biases heads a column "RUN - KEY", and adds these two for the band around each line.
_BANDS = ("__MIN", "__MAX")


@dataclass(eq=False)
class Log:
    """What one attempt at a run wrote, or several attempts once they are joined.

    Attributes:
        path: The run's folder, or its name in an export.
        settings: Its hyperparameters, as text.
        trunk: The log that this one branched from.
        has_own_axis: False for a chart against "Step", which may count calls of `wandb.log` and not steps.
    """

    path: Path
    histories: dict[str, History] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    trunk: "Log | None" = None
    has_own_axis: bool = True

    @property
    def last_step(self) -> float:
        return max((float(each.steps[-1]) for each in self.histories.values()), default=0)

    def history(self, key: str) -> History:
        return self.histories.get(key, NO_HISTORY)

    def continue_with(self, later: "Log") -> None:
        self.histories |= {key: self.history(key).then(each) for key, each in later.histories.items()}
        self.settings |= later.settings
        self.has_own_axis &= later.has_own_axis


def read_events(path: Path) -> tuple[float, Log]:
    """Read a TensorBoard event file as far as it is whole, and give the time at which it was begun."""
    # These imports take a second, which only those who have such files should pay.
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    entries, settings, began = defaultdict(list), dict[str, str](), 0.0
    for event in LegacyEventFileLoader(str(path)).Load():
        began = began or event.wall_time
        for value in event.summary.value:
            plugin = value.metadata.plugin_data
            if value.HasField("simple_value"):
                entries[value.tag].append((event.step, value.simple_value))
            elif plugin.plugin_name == "scalars" or value.tag in entries:
                entries[value.tag].append((event.step, make_ndarray(value.tensor).item()))
            elif plugin.plugin_name == "hparams":
                settings |= _hparams(plugin.content)
            elif plugin.plugin_name == "text" and value.tensor.string_val:
                settings |= _settings_in_text(value.tensor.string_val[0])
    # Lightning logs this constant only so that TensorBoard shows the hyperparameters.
    is_lightning = bool(entries.pop("hp_metric", None)) or path.with_name(LIGHTNING_SETTINGS).exists()
    histories = {key: _from_zero(History.of(each), is_lightning) for key, each in entries.items()}
    return began, Log(path.parent, with_trainer_names(histories), settings)


def _hparams(content: bytes) -> dict[str, str]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    given = HParamsPluginData.FromString(content).session_start_info.hparams
    return _as_text({key: getattr(value, value.WhichOneof("kind")) for key, value in given.items()})


def _settings_in_text(text: bytes) -> dict[str, str]:
    """Transformers logs its arguments and the model's config as JSON. Any other text is passed over."""
    try:
        return _as_text(json.loads(text))
    except ValueError:
        return {}


def with_trainer_names(histories: dict[str, History]) -> dict[str, History]:
    """Transformers renames its metrics for a dashboard, as "eval/loss", so its own names are added."""
    if not {"train/epoch", "train/global_step"} & histories.keys():
        return histories
    return histories | {
        re.sub(r"^train/|(?<=^eval)/", lambda x: "_" * (x[0] == "/"), key): each
        for key, each in histories.items()
    }


def read_trainer_state(path: Path) -> Log | None:
    """Give None for a file that was cut off as it was written, since an earlier checkpoint may be whole."""
    try:
        state = json.loads(decode(read_bytes(path), path))
    except ValueError:
        return None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise InputError(f"{path} has no log_history, so it is not the state of a Transformers Trainer")
    # These totals are kept whether or not they are logged, and are zero if they are not counted.
    totals = {key: state[key] for key in ("num_input_tokens_seen", "total_flos") if state.get(key)}
    entries: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for entry in [*state["log_history"], totals | {"step": state.get("global_step")}]:
        if isinstance(entry, dict) and isinstance(entry.get("step"), int | float):
            for key in entry.keys() - {"step"}:
                entries[key] += [(entry["step"], entry[key])] * isinstance(entry[key], int | float)
    histories = {key: History.of(each) for key, each in sorted(entries.items()) if each}
    return Log(path.parent, histories, _as_text({"max_steps": state.get("max_steps")}))


def read_settings(path: Path) -> dict[str, str]:
    """Read YAML or JSON. This loader builds none of the Python objects that Lightning's tags may name."""
    import yaml

    try:
        return _as_text(yaml.load(decode(read_bytes(path), path), yaml.BaseLoader))
    except (yaml.YAMLError, InputError):
        return {}


def read_log_sheet(path: Path) -> Sheet:
    """Read a CSV file, less a last line that was cut off as it was written."""
    text = decode(read_bytes(path), path)
    whole, _, last = text.rpartition("\n")
    before = whole.rstrip().rpartition("\n")[2]
    is_short = any(last.count(mark) < before.count(mark) for mark in ';\t"') or (
        last.count(",") < before.count(",") and not re.search("[;\t]", before)
    )
    if whole and last and (is_short or not _WHOLE_LINE.search(last)):
        text = whole
    return below_header(
        read_delimited(text, path, ("step", "Step")), str(path), ("step", "Step"), is_text=True
    )


def lightning_log(sheet: Sheet) -> Log:
    steps = _steps(sheet, axis := step_header(sheet))
    histories = {key: _from_zero(history, True) for key, history in _histories(sheet, steps) if key != axis}
    return Log(Path(sheet.file).parent, histories)


def step_header(sheet: Sheet) -> str:
    return next((each for each in sheet.headers if POSITION.fullmatch(" ".join(words_of(each)))), "")


def is_chart(sheet: Sheet) -> bool:
    """Tell whether this is the export of a chart: an axis, and columns headed "RUN - KEY"."""
    lines = [header for header in sheet.headers if " - " in header]
    has_bands = any(header.upper().endswith(_BANDS) for header in lines)
    return has_bands or (0 < len(lines) == len(sheet.headers) - 1 and bool(step_header(sheet)))


def chart_logs(sheet: Sheet) -> list[Log]:
    logs: dict[str, Log] = {}
    if not (axis := step_header(sheet)):
        raise InputError(
            f"{sheet.origin} is a chart against {sheet.headers[0]!r}; set its X axis to the optimizer's "
            "step, such as train/global_step, and export it again"
        )
    for header, history in _histories(sheet, _steps(sheet, axis)):
        name, _, key = unescape_formula(header).rpartition(" - ")
        if name and key != "_step" and not key.upper().endswith(_BANDS):
            logs.setdefault(name, Log(Path(name))).histories[key] = _from_zero(
                history, axis == "trainer/global_step"
            )
    for log in logs.values():
        log.has_own_axis = axis != "Step"
    return list(logs.values())


def _steps(sheet: Sheet, header: str) -> np.ndarray:
    steps = read_counts(sheet.cells[header], decimal_mark(sheet.cells[header]))
    for position, problem in steps.problems.items():
        raise sheet.error(position, header, problem)
    for position, text in enumerate(cell_texts(sheet.cells[header])):
        if re.fullmatch(r"\d{1,3}\.\d{3}", text) or steps.values[position] % 1 > 0:
            raise sheet.error(position, header, f"{text!r} is no whole step; write it without a separator")
    return steps.values


def _histories(sheet: Sheet, steps: np.ndarray) -> Iterator[tuple[str, History]]:
    """Give each column of numbers. A blank was not logged, whereas "nan" was."""
    for header in sheet.headers:
        logged = (cell_texts(sheet.cells[header]) != "") & np.isfinite(steps)
        numbers = read_measures(sheet.cells[header][logged])
        if 2 * len(numbers.problems) < logged.sum():
            for position, problem in numbers.problems.items():
                raise sheet.error(np.flatnonzero(logged)[position], header, problem)
            yield header, History.of(zip(steps[logged], numbers.values, strict=True))


def _from_zero(history: History, applies: bool) -> History:
    """Lightning numbers its first step 0, and we count the steps that are done."""
    return History(history.steps + applies, history.values)


def _as_text(settings: Any) -> dict[str, str]:
    flat = flatten(settings) if isinstance(settings, Mapping) else {}
    return {key: str(x).removesuffix(".0") for key, x in flat.items() if isinstance(x, str | int | float)}
