"""All that a trunk reports to MLflow. Every rank keeps one; only that of rank 0 writes."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.learning_rates import RateHistory
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.counting.counter import Counter
from sl_tracker.callbacks.counting.meter import Meter, Position
from sl_tracker.callbacks.notices import warn
from sl_tracker.callbacks.settings import Settings
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.points.sizes import format_size
from sl_tracker.tracking.spool.recorder import Point, Recorder


class RunLog:
    def __init__(
        self, settings: Settings, counter: Counter, meter: Meter, history: RateHistory, ranks: Ranks
    ) -> None:
        self._points: dict[int, Point] = {}
        self.logs_trunk = True  # a decay job's steps are not the trunk's
        self.identity: dict[str, Any] = {}  # the recorder's state, known to every rank
        self.facts: dict[str, Any] = {}
        self._counter = counter
        self._settings = settings
        self._meter = meter
        self._history = history
        self._ranks = ranks
        self._recorder: Recorder | None = None
        self._peak = math.nan
        self._mark: tuple[float, int, float] | None = None  # time, tokens and FLOPs at the last log
        self._timed_seconds = self._timed_flops = 0.0

    @property
    def params(self) -> int:
        return self._counter.params.active

    @property
    def points(self) -> list[Point]:
        return [self._points[budget] for budget in sorted(self._points)]

    def open(self) -> None:
        settings, problem = self._settings, ""
        if self._ranks.rank == 0:
            try:
                self._recorder = Recorder(
                    experiment=settings.experiment,
                    tracking_uri=settings.tracking_uri,
                    run_id=settings.run_id,
                    name=settings.name,
                    study=settings.study,
                    resume=self.identity or None,
                )
                self.identity = dict(self._recorder.state_dict())
            except Exception as error:
                if self._ranks.size == 1:
                    raise
                problem = str(error)
        problem, self.identity = self._ranks.gather((problem, self.identity))[0]
        if problem:
            raise SlTrackerError(problem)
        if self._recorder is not None:
            self._recorder.describe(self.facts)
            counts = self._counter.model_facts()
            self._peak = counts["peak_flops"] * counts["devices"]
            self.describe(self._first_facts() | counts)

    def resume(self, identity: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        """Take up an earlier run. One that is already open, and only rolls back, stays the same run."""
        self._mark = None
        if not self.identity:
            self.identity, self.facts = dict(identity), dict(facts)
        elif identity and identity["trunk"] != self.identity["trunk"]:
            raise InputError("load_state_dict() must come before the run's first step or evaluation")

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
        self._mark = now, meter.tokens, meter.flops
        if mark is not None and meter.tokens > mark[1]:
            seconds, flops = now - mark[0], meter.flops - mark[2]
            metrics["tokens_per_second"] = (meter.tokens - mark[1]) / seconds
            metrics["mfu"] = flops / seconds / self._peak
            self._timed_seconds += seconds
            self._timed_flops += flops
        self._log(metrics)

    def evaluation(self, result: Result, decayed: bool) -> None:
        """A trunk's "loss" is compared with that of other trunks, so it holds none from a decay."""
        metrics = {f"decay_{name}" if decayed else name: value for name, value in result.metrics.items()}
        if metrics:
            self._log({**metrics, "tokens": self._meter.tokens, "flops": self._meter.flops})
        if result.problem:
            self.warn(f"on step {self._meter.steps} of the trunk, {result.problem}")

    def point(self, budget: int, end: Position, result: Result, expected: bool = False) -> None:
        """`expected` is for a problem that is no cause for a warning."""
        if expected or not result.problem:
            self._describe_recipe()
        else:
            self.warn(f"budget {format_size(budget)} has no annealed point: {result.problem}")
        metrics = dict(result.metrics)
        loss = metrics.pop("loss", math.nan)
        if self._timed_seconds and self._recorder is not None:
            metrics.setdefault("mfu", self._timed_flops / self._timed_seconds / self._peak)
        step, tokens, flops = end
        point = Point(budget, step, self.params, tokens, flops, loss, metrics, result.problem)
        self._points[budget] = point
        if self._recorder is not None:
            self._recorder.point(point)

    def warn(self, message: str) -> None:
        if self._ranks.rank == 0:
            warn(message)

    def flush(self) -> None:
        if self._recorder is not None:
            self._recorder.state_dict()

    def close(self, failed: bool) -> None:
        if self._recorder is not None:
            if self._history.steady_since < self._meter.steps:  # else it stopped while still warming up
                self._describe_recipe()
            self._recorder.close(failed)

    def _log(self, metrics: Mapping[str, float]) -> None:
        if self._recorder is not None and self.logs_trunk:
            self._recorder.log(self._meter.steps, metrics)

    def _describe_recipe(self) -> None:
        if self._meter.steps:
            batch = round(self._meter.tokens / self._meter.steps)
            self.describe({"lr": self._history.peak or None, "batch_tokens": batch})

    def _first_facts(self) -> dict[str, Any]:
        settings = self._settings
        given = ("data", "tokenizer", "validation_set", "unit")
        facts = {name: getattr(settings, name) for name in given}
        if settings.token_budgets:
            facts |= {"decay": settings.decay, "decay_shape": settings.decay_shape}
        return facts | {
            "unique_tokens": settings.size("unique_tokens"),
            "seed": torch.initial_seed() if settings.seed is None else int(settings.seed),
        }
