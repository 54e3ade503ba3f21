"""The demo: a study of small language models that runs itself."""

import os
import shlex
import shutil
import sysconfig
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sl_tracker.credentials import public_uri
from sl_tracker.demo.corpus import load_corpus
from sl_tracker.demo.tiny_models import WIDTHS, params_of, train
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.running.outcome import StudyResult
from sl_tracker.running.study import run_study
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.study_journal import open_experiment

FEWEST_STEPS, MOST_STEPS = 256, 12_800
LARGEST_BATCH = 256
# The budget would train a model of this many parameters for the longest run's steps.
_BUDGET_IN_PARAMS = 200_000
_REACH = 10
# A study needs some jobs of this length, so a shorter demo takes smaller batches instead.
_SHORTEST_STUDY = 512
_WARMUP_STEPS = 20


@dataclass(frozen=True)
class Demo:
    experiment: str
    tracking_uri: str
    name: str
    study: StudyResult

    def record(self) -> dict[str, Any]:
        return {"experiment": self.experiment, "tracking_uri": self.tracking_uri, **self.study.record()}

    def __str__(self) -> str:
        uri = shlex.quote(self.tracking_uri)
        is_server = self.tracking_uri.startswith(("http", "databricks"))
        ui = (
            f"open {self.tracking_uri}" if is_server else f"{_program('mlflow')} ui --backend-store-uri {uri}"
        )
        source = f"--experiment {shlex.quote(self.experiment)} --tracking-uri {uri}"
        source += f" --study {shlex.quote(self.name)}"
        return (
            f"{self.study}\n\n"
            "Open the report in a browser. Then:\n"
            f"  See the runs:  {ui}\n"
            f"  Ask the law:   {_program('sl-tracker')} predict --params 100k --tokens 2M {source}"
        )


def longest_job(windows: int, steps: int) -> tuple[int, int]:
    """Its steps and its batch size, which is smaller for a short text, so that no window is seen twice."""
    longest = max(steps, _SHORTEST_STUDY)
    return longest, min(LARGEST_BATCH * steps, windows) // longest


def run_demo_study(
    folder: Path, experiment: str, tracking_uri: str | None, text: Path | None, steps: int
) -> Demo:
    """Run the study, whose size `steps` sets. Like any other, it goes on where it stopped."""
    if not FEWEST_STEPS <= steps <= MOST_STEPS:
        raise InputError(f"--steps must be from {FEWEST_STEPS} to {MOST_STEPS:,}, not {steps}")
    if find_spec("torch") is None:
        raise SlTrackerError("the demo trains models, which needs PyTorch: pip install 'sl-tracker[torch]'")
    corpus = load_corpus(text)
    steps, batch = longest_job(len(corpus.training), steps)
    uri = resolve_uri(
        tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder}/mlflow.db"
    )
    # For a local store MLflow would put the report in ./mlruns.
    artifacts = (folder / "artifacts").absolute().as_uri() if uri.startswith("sqlite:") else None
    open_experiment(uri, experiment, artifacts)
    # Losses compare only for one text and one batch size.
    name, flops = f"{corpus.name}-b{batch}", 6 * _BUDGET_IN_PARAMS * steps * batch
    study = run_study(
        partial(train, corpus),
        sizes={width: params_of(width) for width in WIDTHS},
        flops=flops,
        target_flops=_REACH * flops,
        tokens_per_step=batch,
        max_tokens=steps * batch,
        warmup_steps=_WARMUP_STEPS,
        lr=0.015 * (batch / LARGEST_BATCH) ** 0.5,
        experiment=experiment,
        tracking_uri=uri,
        study=name,
        workers=2,
        folder=folder / "jobs",
    )
    return Demo(experiment, public_uri(uri), name, study)


def _program(name: str) -> str:
    """Give a program's name, or its whole path if it is not on the PATH, as after `make demo`."""
    ours = Path(sysconfig.get_path("scripts"), name)
    return name if shutil.which(name) == str(ours) else shlex.quote(str(ours))
