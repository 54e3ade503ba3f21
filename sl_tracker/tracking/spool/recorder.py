"""What training code calls to log a trunk and its points. Loads neither MLflow nor pandas."""

import math
import os
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from time import time_ns
from typing import Any

from sl_tracker.errors import InputError
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import public_uri, redact, resolve_uri
from sl_tracker.tracking.spool.files import Header, Record
from sl_tracker.tracking.spool.writer import Logged, Writer, close, now

# A loop that logs faster than the writer wakes pays for the writing itself, and memory stays flat.
MOST_QUEUED = 5000


@dataclass(frozen=True)
class Point:
    """The result of one budget. With a `problem` it is not annealed, and is left out for that reason."""

    budget: int
    step: int
    params: float
    tokens: float
    flops: float
    loss: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    problem: str = ""

    def __post_init__(self) -> None:
        for name, kind in {"budget": int, "step": int, "loss": float}.items():
            try:
                object.__setattr__(self, name, kind(getattr(self, name)))
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"a point's {name} must be a number, not {getattr(self, name)!r}") from None


class Recorder:
    """Logs one trunk. After construction no method raises or waits for the network, but `close`.

    The MLflow run is that of `resume`, an earlier `state_dict()`; else `run_id`; else the caller's active
    run, unless another trunk has joined it; else a new one. A side job that must not end the trunk's run
    resumes with "ends_run" set to 0.
    """

    def __init__(
        self,
        *,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        run_id: str | None = None,
        name: str | None = None,
        study: str | None = None,
        resume: Mapping[str, Any] | None = None,
    ) -> None:
        for word, text in {"experiment": experiment, "run_id": run_id, "name": name, "study": study}.items():
            if text is not None and (not isinstance(text, str) or len(text) > keys.LONGEST_NAME):
                raise InputError(f"{word} must be text of at most {keys.LONGEST_NAME} characters: {text!r}")
        self._uri = resolve_uri(tracking_uri)
        state = resume or _new_state(experiment, run_id, name, _active_run(self._uri))
        self._header = _header(state, self._uri)
        self._facts: dict[str, str] = {}
        self._writer = Writer(self._header, self._uri)
        self.describe({"study": study or state.get("study") or None})

    def describe(self, facts: Mapping[str, object]) -> None:
        """Record fixed facts of the trunk. None means unknown."""
        texts = {str(name): redact(str(fact), self._uri) for name, fact in facts.items() if fact is not None}
        self._facts |= {name: text for name, text in texts.items() if name in keys.POINT_FACTS}
        self._put({"kind": "facts", "time": now(), "facts": texts})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record the trunk's metrics at an optimizer step; "loss" is the validation loss."""
        # A tuple is the least that can be done here; the writer thread makes a record of it.
        self._put((step, time_ns(), {**metrics}))

    def point(self, point: Point) -> None:
        """Record a point, on disk before this returns. A budget has one run however often it is recorded."""
        sizes = {"params": point.params, "tokens": point.tokens, "flops": point.flops}
        diverged = "" if math.isfinite(point.loss) else "diverged"
        self._put(
            {
                "kind": "point",
                "time": now(),
                "budget": point.budget,
                "step": point.step,
                "metrics": {**point.metrics, **sizes, "loss": point.loss},
                "facts": dict(self._facts),
                "problem": redact(point.problem, self._uri) or diverged,
            }
        )
        self._writer.flush()

    def state_dict(self) -> dict[str, str | int]:
        """What `resume` needs. All that was logged before a checkpoint is on disk once it is taken."""
        self._writer.flush()
        state: dict[str, str | int] = {name: getattr(self._header, name) for name in _SAVED}
        return state | {"ends_run": int(self._header.ends_run), "study": self._facts.get("study", "")}

    def close(self, failed: bool = False) -> None:
        """Wait up to ten seconds for the records to arrive. A run that was joined is not ended."""
        if not self._writer.closed:
            close([self._writer], failed)

    def _put(self, record: Record | Logged) -> None:
        if self._writer.closed:
            self._writer = Writer(replace(self._header, time=now()), self._uri)
        self._writer.queue.append(record)
        if len(self._writer.queue) > MOST_QUEUED:
            self._writer.flush()


_SAVED = ("trunk", "experiment", "experiment_id", "run_id", "name")
# A run holds one size and one curve, so a ladder inside one `start_run` must not pile into it.
_joined: set[str] = set()


def _new_state(experiment: str | None, run_id: str | None, name: str | None, active: Any) -> dict[str, Any]:
    experiment_id = ""
    if active and not run_id and active.run_id not in _joined:
        run_id = active.run_id
        _joined.add(active.run_id)
    elif active and not (experiment or run_id):
        experiment_id = active.experiment_id
    elif not (experiment or run_id):
        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID", "")
    return {
        "trunk": uuid.uuid4().hex,
        "experiment": experiment or "",
        "experiment_id": experiment_id,
        "run_id": run_id or "",
        "name": name or "",
        "ends_run": not run_id,
    }


def _header(state: Mapping[str, Any], uri: str) -> Header:
    saved: dict[str, Any] = {name: state.get(name) for name in _SAVED}
    if not all(isinstance(text, str) for text in saved.values()) or not saved["trunk"].isalnum():
        raise InputError(f"resume takes what state_dict() gave, with the text of {', '.join(_SAVED)}")
    return Header(**saved, tracking_uri=public_uri(uri), ends_run=bool(state.get("ends_run")), time=now())


def _active_run(uri: str) -> Any:
    """The info of this thread's active run, if in the same store. There is none unless MLflow is loaded."""
    mlflow = sys.modules.get("mlflow")
    run = mlflow and mlflow.active_run()
    return run.info if run and public_uri(resolve_uri(None)) == public_uri(uri) else None
