"""Trains the demo's ladder, logs it to MLflow and analyzes it."""

import os
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sl_tracker.analysis.outcomes import Outcomes
from sl_tracker.credentials import public_uri
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.points.sizes import format_size
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.analyze import analyze
from sl_tracker.tracking.client import all_runs, connect, find_experiment

# The shortest budget, an eighth, must begin its decay after the warm-up.
FEWEST_STEPS, MOST_STEPS = 256, 12_800


@dataclass(frozen=True)
class Demo:
    experiment: str
    tracking_uri: str
    outcomes: Outcomes

    def record(self) -> dict[str, Any]:
        return {"experiment": self.experiment, "tracking_uri": self.tracking_uri, **self.outcomes.record()}

    def __str__(self) -> str:
        uri = shlex.quote(self.tracking_uri)
        is_server = self.tracking_uri.startswith(("http", "databricks"))
        ui = (
            f"open {self.tracking_uri}" if is_server else f"{_program('mlflow')} ui --backend-store-uri {uri}"
        )
        source = f"--experiment {shlex.quote(self.experiment)} --tracking-uri {uri}"
        study = self.outcomes.only.study
        source += f" --study {shlex.quote(study)}" if study else ""
        return (
            f"{self.outcomes}\n\n"
            "Open the report in a browser. Then:\n"
            f"  See the runs:  {ui}\n"
            f"  Ask the law:   {_program('sl-tracker')} predict --params 100k --tokens 2M {source}"
        )


def train_and_analyze(
    folder: Path, experiment: str, tracking_uri: str | None, text: Path | None, steps: int
) -> Demo:
    """Train and analyze the ladder. A second demo in the same store adds a second seed to it."""
    if not FEWEST_STEPS <= steps <= MOST_STEPS:
        raise InputError(f"--steps must be from {FEWEST_STEPS} to {MOST_STEPS:,}, not {steps}")
    if find_spec("torch") is None:
        raise SlTrackerError("the demo trains models, which needs PyTorch: pip install 'sl-tracker[torch]'")
    _tell("Loading PyTorch and opening the MLflow store…")
    import torch

    from sl_tracker.demo.tiny_models import WIDTHS, Ladder, load_corpus

    # Models this small are slower on several threads, and another core is then free to talk to MLflow.
    torch.set_num_threads(1)
    ladder = Ladder(load_corpus(text), steps)
    uri = resolve_uri(
        tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder}/mlflow.db"
    )
    # Losses compare only for one text and one batch size.
    study = f"{ladder.corpus.name}-b{ladder.batch}"
    seed = _unused_seed(uri, experiment, study, folder)
    for number, width in enumerate(WIDTHS, 1):
        points = ladder.train(width, seed, experiment=experiment, tracking_uri=uri, study=study)
        losses = ", ".join(f"{point.loss:.3f} at {format_size(point.tokens)}" for point in points)
        _tell(f"[{number}/{len(WIDTHS)}] {format_size(points[0].params)} parameters: loss {losses} tokens")
    _tell("Fitting the law and drawing the report…")
    return Demo(experiment, public_uri(uri), analyze(experiment, tracking_uri=uri, study=study))


def _unused_seed(uri: str, experiment: str, study: str, folder: Path) -> int:
    """Find a seed that the study lacks.

    This comes before any training, so an unreachable store costs no time.
    """
    # For a local store MLflow would put the report in ./mlruns.
    artifacts = (folder / "artifacts").absolute().as_uri() if uri.startswith("sqlite:") else None
    with connect(uri, create=True) as client:
        found = find_experiment(client, experiment, create=True, artifacts=artifacts)
        facts = [run.data.params for run in all_runs(client, [found.experiment_id])]
    return len({fact.get(f"{keys.FACT}seed") for fact in facts if fact.get(keys.STUDY) == study})


def _program(name: str) -> str:
    """Give a program's name, or its whole path if it is not on the PATH, as after `make demo`."""
    ours = Path(sysconfig.get_path("scripts"), name)
    return name if shutil.which(name) == str(ours) else shlex.quote(str(ours))


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
