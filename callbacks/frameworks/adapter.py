"""What the Lightning and Transformers callbacks share: opening, resuming and closing a trunk."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from torch import nn

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, reshard
from sl_tracker.callbacks.frameworks.final_point import record_final_point
from sl_tracker.callbacks.frameworks.schedule_free import training_weights
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.callbacks.trunk.trunk import Trunk
from sl_tracker.design.jobs import Job
from sl_tracker.errors import InputError
from sl_tracker.tracking.spool.recorder import Point


class Adapter(Settings):
    """The base of both callbacks. It inherits its constructor, and so its keywords, from `Settings`."""

    _WHAT_IS_REPEATED = ""  # A sentence that tells this framework's users what "the step" and "the loop" are.
    _trunk: Trunk | None = None
    _saved: Mapping[str, Any] | None = None  # This callback's part of the checkpoint that is being resumed.
    _why_unsaved = ""  # Why the checkpoint has no such part, where that is known.
    _last_weights = ""  # A sample of the weights with which the last training ended.

    @property
    def points(self) -> list[Point]:
        """The points of this run, in the order of their budgets.

        A point whose `problem` is not empty has no usable loss, and fits leave it out. For example:

            losses = {point.tokens: point.loss for point in callback.points if not point.problem}
        """
        return self._trunk.run_log.points if self._trunk else []

    @property
    def in_branch(self) -> bool:
        """Whether a branch is being trained or scored. A hook can check this to print or write only once:

        if not callback.in_branch:
            print(loss)
        """
        return self._trunk is not None and self._trunk.branches.replayer.branch is not None

    @property
    def decay_progress(self) -> float:
        """How much of a decay is done when this step begins, from 0 to 1. It is 0 outside a decay:

        loss = loss + (1 - callback.decay_progress) * penalty
        """
        return (self._trunk.rates.progress or 0.0) if self._trunk else 0.0

    def _settings(self) -> Settings:
        """The keywords alone, which the core can copy and keep without the callback around them."""
        return Settings(**{each.name: getattr(self, each.name) for each in fields(Settings) if each.init})

    def _open(
        self, training: Training, settings: Settings, steps_done: int, obstacle: str, logger: dict[str, str]
    ) -> Trunk:
        """Make the trunk, and give it the history of the weights that training starts from.

        `obstacle` is the reason why no branch can be run, if there is one. `_start` marks their budgets.
        `logger` holds the "experiment" and the "name" of the framework's own MLflow run, if it has one.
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
                f"to{self._why_unsaved}, so the tokens seen so far are unknown; pass them as tokens_seen=, "
                "or start anew"
            )
        self._trunk = Trunk(training, settings)
        self._trunk.run_log.logger, self._trunk.run_log.reword = logger, self._reword
        self._model = training.model
        if saved is not None:
            self._trunk.load_state_dict(saved)
        return self._trunk

    def _start(self, trunk: Trunk, warmup_steps: int, total_steps: float) -> None:
        trunk.start(warmup_steps, total_steps)
        for budget, obstacle in self._lost.items():
            trunk.run_log.point(budget, trunk.meter.position, Result({}, obstacle))

    def _end_step(self, trunk: Trunk, outputs: Any = None) -> Any:
        try:
            if not trunk.records:
                return trunk.end(outputs)
            with training_weights(trunk):
                return trunk.end(outputs)
        except InputError as error:
            error.args = (self._reword(str(error)),)
            raise

    def _reword(self, problem: str) -> str:
        """Put one of the core's messages in the terms of someone who has written neither step nor loop."""
        assert self._trunk is not None
        lists = {"state": self._trunk.training.state, "feed": self._trunk.training.feeds}

        def owner(match: re.Match[str]) -> str:
            listed = dict(enumerate(lists[match[1]])).get(int(match[2]))
            return match[0] if listed is None else getattr(listed, "__qualname__", type(listed).__name__)

        problem = re.sub(r"(?<![\w.])(state|feed)\[(\d+)\]", owner, problem)
        if re.search("the loop|inside the step", problem) and self._WHAT_IS_REPEATED not in problem:
            return f"{problem}. {self._WHAT_IS_REPEATED}"
        return problem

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


def most_steps_of(job: Job) -> int:
    """A limit for the framework that the job ends before, even if padding leaves few tokens in a step."""
    return 100 * job.steps


def names_of_run(client: Any, experiment_id: str, name: str | None) -> dict[str, str]:
    """The experiment of a run that a framework's logger has just opened, and the `name` that it was given."""
    experiment = ""
    with suppress(Exception):  # A store that does not answer must not stop the training.
        experiment = client.get_experiment(experiment_id).name
    return {"experiment": experiment, "name": name or ""}


def names_of_active_run(name: str | None = None) -> dict[str, str]:
    """The same for a logger that uses MLflow's active run, which only the first rank has."""
    mlflow = sys.modules.get("mlflow")
    run = mlflow and mlflow.active_run()
    return names_of_run(mlflow, run.info.experiment_id, name) if run else {}


def _sample_weights(model: nn.Module) -> str:
    reshard(model)
    return repr([local(weight.detach()).flatten()[:4].tolist() for weight in model.parameters()])
