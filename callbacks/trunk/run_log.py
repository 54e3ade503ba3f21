"""All that a trunk reports to MLflow. Every rank keeps a log, and only that of rank 0 writes."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.learning_rates import RateHistory
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.counting.counter import Counter
from sl_tracker.callbacks.counting.meter import Meter, Position
from sl_tracker.callbacks.notices import warn
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.trunk.schedule_log import ScheduleLog
from sl_tracker.credentials import redact
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.points.sizes import format_size
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import resolve_uri, same_store
from sl_tracker.tracking.spool.recorder import Point, Recorder

# Some recipes give every weight a group of its own, which would bury the run's other metrics.
_MOST_GROUPS = 64
_DATA_FACTS = ("data", "tokenizer", "validation_set")
# A framework's logger uses one of these experiments when it is given none.
_DEFAULT_EXPERIMENTS = ("Default", "lightning_logs")


class RunLog:
    def __init__(
        self, settings: Settings, counter: Counter, meter: Meter, history: RateHistory, ranks: Ranks
    ) -> None:
        self.logs_trunk = True  # a decay job's steps are not the trunk's
        self.identity: dict[str, Any] = {}  # the recorder's state, which every rank knows
        self.facts: dict[str, Any] = {}
        self.earlier_tokens = settings.earlier_tokens  # those from before step 1
        self.logger: dict[str, str] = {}  # the "experiment" and "name" of a framework's own MLflow run
        self.reword: Callable[[str], str] = str  # puts a point's problem in a framework's terms
        self.schedule = ScheduleLog(history, self._log)
        self._experiment = settings.experiment
        self._counter = counter
        self._settings = settings
        self._meter = meter
        self._history = history
        self._ranks = ranks
        self._recorder: Recorder | None = None
        self._is_open = False
        self._parent: dict[str, Any] = {}  # the identity of the run whose checkpoint this one started from
        self._points: dict[int, Point] = {}
        self._carried: dict[int, Point] = {}  # finished before the checkpoint
        self._peak = math.nan
        self._mark: tuple[float, int, float] | None = None  # time, tokens and FLOPs at the last log
        self._timed_seconds = self._timed_flops = 0.0

    @property
    def points(self) -> list[Point]:
        return [self._points[budget] for budget in sorted(self._points)]

    @property
    def params(self) -> int:
        return self._counter.params.active

    @property
    def tokens_per_step(self) -> float:
        return (self._meter.tokens - self.earlier_tokens) / max(self._meter.steps, 1)

    def open(self) -> None:
        settings, problem = self._settings, ""
        if self._ranks.rank == 0:
            try:
                self._recorder = Recorder(
                    experiment=self._experiment,
                    tracking_uri=settings.tracking_uri,
                    run_id=settings.run_id,
                    name=settings.name,
                    study=settings.study,
                    trunk=getattr(settings.job, "trunk", ""),
                    resume=self.identity or None,
                    parent=None if self.identity else self._parent or None,
                )
                self.identity = dict(self._recorder.state_dict())
            except Exception as error:
                if self._ranks.size == 1:
                    raise
                problem = str(error)
        problem, self.identity = self._ranks.gather((problem, self.identity))[0]
        if problem:
            raise SlTrackerError(problem)
        self._is_open = True
        if self._recorder is not None:
            self._recorder.describe(self.facts)
            counts = self._counter.model_facts()
            self._peak = counts["peak_flops"] * counts["devices"]
            self.facts.pop("budgets", None)  # A resumed run may have added some.
            self.describe(self._first_facts() | counts)
            # The spool that held them may be gone. Sending a point twice changes nothing.
            for point in self._carried.values():
                self._recorder.point(point)

    def state_dict(self) -> dict[str, Any]:
        self._history.settle()
        self._mark_schedule()
        if self._recorder is not None:
            self._recorder.state_dict()  # so that all that was logged is on disk too
        finished = {point.budget: point for point in self.points if not point.problem} | self._carried
        return {
            "identity": dict(self.identity),
            "parent": dict(self._parent),
            "facts": dict(self.facts),
            "logger": dict(self.logger),
            "points": [asdict(point) | {"metrics": dict(point.metrics)} for point in finished.values()],
            "earlier_tokens": self.earlier_tokens,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved run, or, if this run was given another name or recipe, start one from it."""
        identity, facts = dict(state["identity"]), dict(state["facts"])
        self._mark, self.earlier_tokens = None, state["earlier_tokens"]
        self.schedule = ScheduleLog(self._history, self._log)
        renamed = {} if self._is_open else self._follow_logger(identity, state.get("logger"))
        if self._is_open:
            # The run only rolls back, and stays the same run.
            if identity and identity["trunk"] not in (self.identity["trunk"], self._parent.get("trunk")):
                raise InputError("load_state_dict() must come before the run's first step or evaluation")
        elif identity and (renamed or self._departs_from(identity, facts)):
            self._experiment = self._experiment or renamed.get("experiment")
            self.identity, self._parent, self._carried = {}, identity, {}
            stated = self._first_facts()
            self.facts = {name: facts[name] for name in _DATA_FACTS if name in facts and not stated[name]}
        else:
            self.identity, self._parent, self.facts = identity, dict(state.get("parent", {})), facts
            self._carried = {each["budget"]: Point(**each) for each in state["points"]}

    def describe(self, facts: Mapping[str, Any]) -> None:
        """The first word on each fact stands, also across a restart."""
        new = {name: fact for name, fact in facts.items() if name not in self.facts and fact is not None}
        self.facts |= new
        if new and self._recorder is not None:
            self._recorder.describe(new)

    def start_clock(self) -> None:
        self._mark = time.perf_counter(), self._meter.tokens, self._meter.flops

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Branches and evaluations do not count against the trunk's speed."""
        start = time.perf_counter()
        try:
            yield
        finally:
            if self._mark is not None:
                self._mark = self._mark[0] + time.perf_counter() - start, *self._mark[1:]

    def progress(self, factor: float) -> None:
        meter, mark, now = self._meter, self._mark, time.perf_counter()
        metrics = {"tokens": meter.tokens, "flops": meter.flops, "lr": self._history.rate * factor}
        if len(self._history.groups) > 1:
            metrics |= {name: rate * factor for name, rate in self._group_rates(peaks=False).items()}
        self._mark = now, meter.tokens, meter.flops
        if mark is not None and meter.tokens > mark[1]:
            seconds, flops = now - mark[0], meter.flops - mark[2]
            metrics["tokens_per_second"] = (meter.tokens - mark[1]) / seconds
            metrics["mfu"] = flops / seconds / self._peak
            self._timed_seconds += seconds
            self._timed_flops += flops
        self._log(meter.steps, metrics)

    def evaluation(self, result: Result, decayed: bool) -> None:
        """A trunk's "loss" is compared with that of other trunks, so it holds none from a decay."""
        metrics = {f"decay_{name}" if decayed else name: value for name, value in result.metrics.items()}
        if metrics:
            self._history.settle()
            self._mark_schedule()
            self._log(
                self._meter.steps, {**metrics, "tokens": self._meter.tokens, "flops": self._meter.flops}
            )
        if result.problem:
            self.warn(f"on step {self._meter.steps} of the trunk, {result.problem}")

    def fork(self, budget: int) -> None:
        """The decay of this budget starts with the next step."""
        self._mark_schedule()
        self._log(self._meter.steps, {keys.FORK: budget})

    def point(self, budget: int, end: Position, result: Result, expected: bool = False) -> None:
        """`expected` is for a problem that is no cause for a warning."""
        self._mark_schedule()
        problem = self._cleaned(self.reword(result.problem))
        if expected or not problem:
            self._describe_recipe()
        else:
            self.announce(budget, problem)
        metrics = dict(result.metrics) | self._settings.input_values
        loss = metrics.pop("loss", math.nan)
        if self._timed_seconds and self._recorder is not None:
            metrics.setdefault("mfu", self._timed_flops / self._timed_seconds / self._peak)
        step, tokens, flops = end
        point = Point(budget, step, self.params, tokens, flops, loss, metrics, problem)
        if budget not in self._points or self._points[budget].problem:
            self._points[budget] = point
        if self._recorder is not None:
            self._recorder.point(point)

    def announce(self, budget: int, problem: str) -> None:
        self.warn(f"budget {format_size(budget)} has no annealed point: {self.reword(problem)}")

    def warn(self, message: str) -> None:
        if self._ranks.rank == 0:
            warn(self._cleaned(message))

    def close(self, failed: bool) -> None:
        if self._recorder is not None:
            if self._history.steady_since < self._meter.steps:  # else it stopped while still warming up
                self._describe_recipe()
            self._recorder.close(failed)

    def _follow_logger(self, identity: dict[str, Any], saved: Mapping[str, str] | None) -> dict[str, str]:
        """Take up the `saved` names of a framework's logger, and give those that are different now."""
        now = {key: self._cleaned(name) for key, name in self.logger.items()}
        given = {key: name for key, name in now.items() if name and name not in _DEFAULT_EXPERIMENTS}
        self.logger = now | dict(saved or {}) | given
        uri, home = self._settings.tracking_uri, identity.get("tracking_uri")
        if now and uri and home and not same_store(resolve_uri(uri), home):
            # The run that the trunk had joined, which decided its experiment, is not in this store.
            identity["experiment"] = identity["experiment"] or now["experiment"]
        if saved is None:  # The checkpoint is from a version that did not keep them.
            return {}
        return {key: name for key, name in given.items() if name != (saved or identity).get(key)}

    def _departs_from(self, identity: Mapping[str, Any], facts: Mapping[str, Any]) -> bool:
        """A keyword that is not given keeps its saved value, so leaving one out is no departure."""
        settings, stated = self._settings, self._first_facts()
        names = {
            name: self._cleaned(getattr(settings, name) or "") for name in ("name", "study", "experiment")
        }
        saved = {"decay_floor": 0.0, **facts} if "decay" in facts else facts
        recipe = [
            name for name in ("decay", "decay_shape", "decay_floor") if name in stated and name in saved
        ]
        return (
            any(given and given != identity.get(name) for name, given in names.items())
            or any(stated[name] and stated[name] != saved.get(name) for name in _DATA_FACTS)
            or any(stated[name] != saved[name] for name in recipe)
        )

    def _cleaned(self, text: str) -> str:
        return redact(text, self._settings.tracking_uri or "") if text else text

    def _log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._recorder is not None and self.logs_trunk:
            self._recorder.log(step, metrics)

    def _mark_schedule(self) -> None:
        self.schedule.mark(self._meter.steps)

    def _group_rates(self, peaks: bool) -> dict[str, float]:
        rates = self._history.by_group(peaks)[:_MOST_GROUPS]
        return {f"lr_group_{number}": rate for number, rate in enumerate(rates)}

    def _describe_recipe(self) -> None:
        if self._meter.steps:
            groups = self._group_rates(peaks=True) if len(self._history.groups) > 1 else {}
            self.describe({"lr": self._history.peak or None, "batch_tokens": round(self.tokens_per_step)})
            self.describe({name: rate for name, rate in groups.items() if rate > 0})

    def _first_facts(self) -> dict[str, Any]:
        settings = self._settings
        facts: dict[str, Any] = {name: self._cleaned(getattr(settings, name)) for name in _DATA_FACTS}
        facts |= {f"input.{name}": value for name, value in settings.input_values.items()}
        if settings.token_budgets:
            decay = settings.rate_decay
            facts |= {"decay": float(settings.decay), "decay_shape": decay.name, "decay_floor": decay.floor}
            facts["decay_corners"] = decay.corners
            facts["budgets"] = " ".join(map(str, settings.token_budgets))
        return facts | {
            "unit": settings.unit,
            "tokens_seen": self.earlier_tokens or None,
            "unique_tokens": settings.size("unique_tokens"),
            "seed": torch.initial_seed() if settings.seed is None else int(settings.seed),
        }
