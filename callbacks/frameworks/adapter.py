"""What the Lightning and Transformers callbacks share: opening, resuming and closing a trunk."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from torch import nn

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, reshard
from sl_tracker.callbacks.frameworks.final_point import record_final_point
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.callbacks.trunk.trunk import Trunk
from sl_tracker.errors import InputError
from sl_tracker.tracking.spool.recorder import Point


class Adapter(Settings):
    """The base of both callbacks. It inherits its constructor, and so its keywords, from `Settings`."""

    _trunk: Trunk | None = None
    _saved: Mapping[str, Any] | None = None  # This callback's part of the checkpoint that is being resumed.
    _last_weights = ""  # A sample of the weights with which the last training ended.

    @property
    def points(self) -> list[Point]:
        """The points of this run, in the order of their budgets.

        A point whose `problem` is not empty has no usable loss, and fits leave it out. For example:

            losses = {point.tokens: point.loss for point in callback.points if not point.problem}
        """
        return self._trunk.run_log.points if self._trunk else []

    def _settings(self) -> Settings:
        """The keywords alone, which the core can copy and keep without the callback around them."""
        return Settings(**{each.name: getattr(self, each.name) for each in fields(Settings) if each.init})

    def _open(self, training: Training, settings: Settings, steps_done: int, obstacle: str) -> Trunk:
        """Make the trunk, and give it the history of the weights that training starts from.

        `obstacle` is the reason why no branch can be run, if there is one. `_start` marks their budgets.
        """
        self._lost = {budget: obstacle for budget in settings.replayed_budgets if obstacle}
        if obstacle and training.evaluate is None:
            self._lost = dict.fromkeys(settings.token_budgets, obstacle)
        if self._lost:
            kept = [budget for budget in settings.token_budgets if budget not in self._lost]
            settings = replace(settings, budgets=kept, decay_last=settings.decay_last and bool(kept))
        saved = self._history_of(training, steps_done)
        if steps_done and saved is None and settings.tokens_seen is None:
            raise InputError(
                f"training resumes at step {steps_done} from a checkpoint that this callback did not write "
                "to, so the tokens seen so far are unknown; pass them as tokens_seen=, or start anew"
            )
        self._trunk = Trunk(training, settings)
        self._model = training.model
        if saved is not None:
            self._trunk.load_state_dict(saved)
        return self._trunk

    def _start(self, trunk: Trunk, warmup_steps: int, total_steps: float) -> None:
        trunk.start(warmup_steps, total_steps)
        for budget, obstacle in self._lost.items():
            trunk.run_log.point(budget, trunk.meter.position, Result({}, obstacle))

    def _finish(self, reached_end: bool, floor: float = 0.0) -> None:
        """Close the run after training, which has either `reached_end` or was told to stop early."""
        if reached_end and self._trunk is not None and not self._trunk.closed:
            record_final_point(self._trunk, floor)
        self._close(failed=False)

    def _close(self, failed: bool) -> None:
        if self._trunk is not None and not self._trunk.closed:
            with suppress(RuntimeError):  # After a failure the GPU may refuse all work.
                self._last_weights = _sample_weights(self._model)
            self._trunk.close(failed)

    def _history_of(self, training: Training, steps_done: int) -> Mapping[str, Any] | None:
        """The state to resume: that of the checkpoint, or else that of this callback's last training."""
        self._close(failed=True)
        earlier, saved, self._saved = self._trunk, self._saved, None
        if steps_done and saved is not None:
            return saved
        if earlier is None:
            return None
        # A trainer that is called again may count its steps from zero, though the model keeps its weights.
        same_weights = _sample_weights(training.model) == self._last_weights
        goes_on = steps_done or all(Ranks(device=training.device).gather(same_weights))
        return earlier.state_dict() if goes_on else None


def _sample_weights(model: nn.Module) -> str:
    reshard(model)
    return repr([local(weight.detach()).flatten()[:4].tolist() for weight in model.parameters()])
