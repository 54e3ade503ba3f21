"""What a study tells its user while it runs, on standard error."""

import shutil
import sys
import time
from collections.abc import Mapping

from sl_tracker.design.jobs import CRASHED, FINISHED, Job
from sl_tracker.fitting.result import Fit
from sl_tracker.points.sizes import format_size
from sl_tracker.running.history import Attempt, History
from sl_tracker.running.launched_job import Report
from sl_tracker.wording import format_flops, format_number, shorten, with_interval

_SECONDS_IN_A_TERMINAL, _SECONDS_IN_A_LOG = 0.5, 60.0


class Progress:
    """Events and forecasts get a line each. A terminal redraws the status, and a log repeats it."""

    def __init__(self, flops: float) -> None:
        self._flops = flops
        self._is_terminal = sys.stderr.isatty()
        self._stage = self._forecast = ""
        self._due = 0.0

    def tell(self, text: str) -> None:
        self.clear()
        print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def started(self, job: Job, again: bool) -> None:
        self.tell(f"{job.name}: {'started again' if again else 'started'}")
        self._due = 0.0

    def ended(self, attempt: Attempt) -> None:
        ending = attempt.ending
        assert ending is not None
        if ending.status == FINISHED:
            detail = f"loss {format_number(ending.losses[-1][1])}. {ending.reason}".removesuffix(". ")
        else:
            # The last line of a log is usually its error.
            detail = ending.reason.rpartition("\n")[2] if ending.status == CRASHED else ending.reason
        self.tell(f"{attempt.job.name}: {ending.status}, {detail}".removesuffix(", "))
        self._due = 0.0

    def learned(self, stage: str, fit: Fit | None, target: tuple[float, float] | None) -> None:
        forecast = "" if fit is None or target is None else f"  {forecast_of(fit, *target)}"
        if forecast not in ("", self._forecast):
            self.tell(forecast)
        self._stage, self._forecast = stage, forecast

    def show(self, history: History) -> None:
        """Show what has been spent and what is running, if that is due."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (_SECONDS_IN_A_TERMINAL if self._is_terminal else _SECONDS_IN_A_LOG)
        reports = [(attempt.job, Report.read(attempt.folder) or Report()) for attempt in history.live]
        spent = history.spent + sum(report.flops for _, report in reports)
        running = ", ".join(f"{job.size} ({report.tokens / job.budgets[-1]:.0%})" for job, report in reports)
        cost = f"  spent {spent / self._flops:.0%} of {format_flops(self._flops)} FLOPs"
        line = "; ".join(filter(None, [cost, running and f"running {running}", self._stage]))
        if self._is_terminal:
            self.clear()
            print(shorten(line, shutil.get_terminal_size().columns - 1), end="", file=sys.stderr, flush=True)
        else:
            self.tell(line)


def forecast_of(fit: Fit, params: float, tokens: float, inputs: Mapping[str, float] | None = None) -> str:
    row = fit.predict(params=[params], tokens=[tokens], at=inputs).iloc[0]
    loss = with_interval(format_number, row["loss"], row["low"], row["high"])
    run = f"{format_size(params)} parameters and {format_size(tokens)} tokens"
    return f"forecast {loss} for {run}{', a bet' if row['bet'] else ''}"
