"""What the Lightning and Transformers callbacks have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.core.trunk import Trunk
from sl_tracker.callbacks.notices import warn
from sl_tracker.callbacks.settings import Settings
from sl_tracker.errors import InputError
from sl_tracker.tracking.spool.recorder import Point


class Adapter:
    def __init__(self, **keywords: Any) -> None:
        """The keywords are those of ScalingRun."""
        self._settings = Settings.of(keywords)
        self._trunk: Trunk | None = None
        self._saved: Mapping[str, Any] | None = None

    @property
    def points(self) -> list[Point]:
        """Those that this process has recorded, by budget; one with a `problem` is not annealed."""
        return self._trunk.run_log.points if self._trunk else []

    def _open(self, training: Training, settings: Settings, steps_done: int, obstacle: str) -> Trunk:
        """With an `obstacle` to replay, the callback says so now and does what it can without."""
        if obstacle and settings.replayed_budgets:
            warn(f"no decay branch will be replayed, and the trunk is only logged: {obstacle}")
            settings = replace(settings, budgets=settings.token_budgets[-1:] if settings.decay_last else ())
        earlier, saved, self._saved = self._trunk, self._saved, None
        if earlier is not None:
            earlier.close(failed=True)
            saved = saved or earlier.state_dict()
        if steps_done and saved is None:
            raise InputError(
                f"training resumes at step {steps_done} from a checkpoint that this callback did not write "
                "to, so the tokens seen so far are unknown; resume without the callback, or start anew"
            )
        self._trunk = Trunk(training, settings)
        if steps_done and saved is not None:
            self._trunk.load_state_dict(saved)
        return self._trunk


def lacking(owner: object, paths: tuple[str, ...], framework: str) -> str:
    """Names the first of these private attributes that this version of the framework does not have."""
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            return f"{framework} has no trainer.{path}; docs/frameworks.md lists the tested versions"
    return ""


@contextmanager
def swapped(owner: object, **values: Any) -> Iterator[None]:
    """Give an object's own attributes other values for a while."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a framework's logging during a branch."""
