"""What training code calls to log a trunk and its points. Loads neither MLflow nor pandas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from time import time_ns
from typing import Any

from sl_tracker.credentials import redact
from sl_tracker.errors import InputError
from sl_tracker.points.schema import column_of_fact
from sl_tracker.tracking import keys
from sl_tracker.tracking.spool.files import Record
from sl_tracker.tracking.spool.identity import Identity, choose_store, is_abandoned, new_trunk, resumed_trunk
from sl_tracker.tracking.spool.writer import Logged, Writer, close, now

# Past this many queued records, the training thread writes them itself, so that memory stays flat.
MOST_QUEUED = 5000


@dataclass(frozen=True)
class Point:
    """The result of one token budget.

    Attributes:
        budget: The budget, in tokens.
        step: The optimizer step at which the decay ended.
        params: The model's size, N.
        tokens: The tokens that the model has seen, D.
        flops: The training compute, C.
        loss: The validation loss after the decay.
        metrics: The other results of the evaluation.
        problem: Why the point is left out of fits, or "" if it counts.

    Raises:
        InputError: The budget, the step or the loss is not a number.
    """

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
    """Logs one trunk. After construction no method raises, and only `close` waits for the network.

    A new trunk joins the run `run_id`, else the caller's active run unless another trunk has joined it, and
    else gets a run of its own. A joined run is ended by its owner. Only when a trunk is resumed and that
    owner is gone does the recorder end it.

    Args:
        experiment: The experiment of the trunk and its points.
        tracking_uri: The store. With `resume` or `parent`, only this argument overrides the saved store.
        run_id: An MLflow run to join. With `resume`, it says which run the caller holds now.
        name: The trunk's name.
        study: The study that the points belong to.
        trunk: The id of a new trunk, in letters and digits. All attempts at a study's job share one.
        resume: An earlier `state_dict()`, whose run is continued. A side job, which adds points but must not
            end the trunk's run, sets "ends_run" in it to 0.
        parent: An earlier `state_dict()` to fork from. The new trunk names that one in its tags, and takes
            its store, workspace, experiment and study unless others are given.

    Raises:
        InputError: An argument or a saved state is not valid.

    Example:
        >>> recorder = Recorder(experiment="ladder", name="small")
        >>> recorder.log(100, {"loss": 3.4, "tokens": 1e6})
        >>> recorder.point(Point(budget=10**6, step=100, params=2e6, tokens=1e6, flops=1.2e13, loss=3.2))
        >>> recorder.close()
    """

    def __init__(
        self,
        *,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        run_id: str | None = None,
        name: str | None = None,
        study: str | None = None,
        trunk: str = "",
        resume: Mapping[str, Any] | None = None,
        parent: Mapping[str, Any] | None = None,
    ) -> None:
        for word, text in {"experiment": experiment, "run_id": run_id, "name": name, "study": study}.items():
            if text is not None and (not isinstance(text, str) or len(text) > keys.LONGEST_NAME):
                raise InputError(f"{word} must be text of at most {keys.LONGEST_NAME} characters: {text!r}")
        if resume and parent:
            raise InputError("a recorder takes either resume or parent, not both")
        saved = Identity.load(state) if (state := resume or parent) else None
        self._uri, workspace = choose_store(tracking_uri, saved)
        if saved and resume:
            self._identity = resumed_trunk(saved, self._uri, workspace, run_id or "", bool(tracking_uri))
        else:
            name = redact(name or "", self._uri)
            self._identity = new_trunk(self._uri, workspace, experiment or "", run_id or "", name, saved)
            if trunk:
                self._identity = replace(self._identity, trunk=trunk)
        abandoned = bool(resume) and is_abandoned(self._identity, run_id or "")
        self._header = replace(self._identity.header(abandoned, now()), resumed=bool(resume))
        self._facts: dict[str, str] = {}
        self._writer = Writer(self._header, self._uri)
        self.describe({"study": study or self._identity.study or None})

    def describe(self, facts: Mapping[str, object]) -> None:
        """Record fixed facts of the trunk. None means unknown."""
        texts = {str(name): redact(str(fact), self._uri) for name, fact in facts.items() if fact is not None}
        self._facts |= {name: text for name, text in texts.items() if column_of_fact(name)}
        self._put({"kind": "facts", "time": now(), "facts": texts})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record the trunk's metrics at an optimizer step; "loss" is the validation loss."""
        # This runs in the training loop, so it only queues a tuple. The writer thread makes the record.
        self._put((step, time_ns(), {**metrics}))

    def point(self, point: Point) -> None:
        """Record a point, which is on disk when this returns.

        Recording it again changes nothing. If the budget already has a finished point with another result,
        that one stands, and this one is kept beside it and left out of fits.
        """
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
        """What `resume` and `parent` need, without secrets. All that was logged is now on disk."""
        self._writer.flush()
        return replace(self._identity, study=self._facts.get("study", "")).save()

    def close(self, failed: bool = False) -> None:
        """End the run, unless it has another owner, and wait up to ten seconds for the records to arrive."""
        if not self._writer.closed:
            close([self._writer], failed)

    def _put(self, record: Record | Logged) -> None:
        if self._writer.closed:
            self._writer = Writer(replace(self._header, time=now()), self._uri)
        self._writer.queue.append(record)
        if len(self._writer.queue) > MOST_QUEUED:
            self._writer.flush()
