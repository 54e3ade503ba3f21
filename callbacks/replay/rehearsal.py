"""Two early steps are replayed with no decay. If that does not give the trunk, no branch can be trusted."""

import math
from collections.abc import Container, Iterable

import torch
from torch import nn

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.notices import warn
from sl_tracker.callbacks.replay.replayer import BranchFailed, Postponed, Replayer, StepFailed
from sl_tracker.callbacks.replay.window import Window
from sl_tracker.callbacks.state.discovery import Found, readable
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.state.tensor_store import take
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.errors import InputError

# Two, so that whatever the loop does between steps is put to the test.
_STEPS = 2
# How far the replay may land from the trunk, as a share of the distance that the steps moved. Sums on a
# GPU come in no fixed order, and Adam's first steps magnify the difference.
_CPU_TOLERANCE = 0.01
_ACCELERATOR_TOLERANCE = 0.2

_RULE = (
    "The step function must take all of its data as its argument, and do all of the update: backward, "
    "optimizer.step() and zero_grad(). Pass anything else that it changes as state=[...]."
)


def refuse_unreplayable(training: Training, found: Found) -> None:
    """For what shows in the code, before any step."""
    for name in training.iterators():
        raise InputError(
            f"the step takes from the iterator {name}, so a branch would use up the trunk's data. {_RULE}"
        )
    _refuse_stand_in(training, found.paths)


def _refuse_stand_in(training: Training, changed: Container[int]) -> None:
    if name := training.stand_in(changed):
        raise InputError(
            f"evaluate scores {readable(name)}, a copy of the model that the step never updates, so a "
            "branch's decay would not reach it; update the copy inside the step, or evaluate the model"
        )


class Rehearsal:
    def __init__(self, replayer: Replayer, training: Training, ranks: Ranks) -> None:
        self.passed = False
        self.window: Window | None = None
        self._replayer = replayer
        self._training = training
        self._ranks = ranks

    def plan(self, start: int) -> None:
        self.window = None if self.passed else Window(0, start)

    def is_due(self, steps: int) -> bool:
        return self.window is not None and steps >= self.window.start + _STEPS

    def hold(self, steps: int, again: bool) -> None:
        """Refuses a step that does not repeat. With no verdict, as when nothing moved, it may try `again`."""
        window, self.window = self.window, None
        assert window is not None
        try:
            drifts = self._replayer.replay(
                window, None, lambda trunk: _compare(window, trunk, self._training)
            )
            self.passed = self._judge(window, self._ranks.gather(drifts))
        except StepFailed as error:
            raise InputError(f"the step cannot be replayed: on a trial replay {error}. {_RULE}") from None
        except (BranchFailed, Postponed):
            pass
        if again:
            self.plan(2 * steps)

    def _judge(self, window: Window, drifts: list[tuple[float, float, bool]]) -> bool:
        tolerance = _CPU_TOLERANCE if self._training.device.type == "cpu" else _ACCELERATOR_TOLERANCE
        trained, others, moved = map(max, zip(*drifts, strict=True))
        if trained > tolerance:
            raise InputError(
                f"the step cannot be replayed: run again on the same batches, it ended {trained:.0%} of an "
                f"update away from the trunk. {_RULE}"
            )
        if moved and not any(step["rates"] for step in window.steps):
            raise InputError(f"the weights change without optimizer.step(), so no rate can decay. {_RULE}")
        if others > tolerance:
            _refuse_stand_in(self._training, set(map(id, self._training.model.parameters())))
        if others > tolerance and self._ranks.rank == 0:
            warn(
                "an average, a buffer or another model is updated outside the step function, so in a branch "
                "it stays as it was at the fork; update it inside the step if evaluate uses it"
            )
        return bool(moved)


def _compare(window: Window, trunk: Snapshot, training: Training) -> tuple[float, float, bool]:
    """The drift of what optimizers train, that of other models, and whether any weight moved at all."""
    found = training.find()
    owned = {
        id(p) for optimizer in found.optimizers for group in optimizer.param_groups for p in group["params"]
    }
    homes = tuple(f"{found.paths[id(optimizer)]}.state." for optimizer in found.optimizers)
    tensors = found.tensors.items()
    weights = [path for path, tensor in tensors if id(tensor) in owned]
    moments = [path for path, tensor in tensors if path.startswith(homes) and tensor.dim()]
    others = [
        path
        for path, tensor in tensors
        if id(tensor) not in owned
        and (isinstance(tensor, nn.Parameter) or path.startswith("state[") or "._buffers." in path)
    ]
    (weight_drift, moved), (moment_drift, _), (other_drift, _) = (
        _drift(paths, found, window, trunk) for paths in (weights, moments, others)
    )
    return max(weight_drift, moment_drift), other_drift, moved


def _drift(paths: Iterable[str], found: Found, window: Window, trunk: Snapshot) -> tuple[float, bool]:
    assert window.fork is not None
    forked = window.fork["values"]
    gap = moved = 0.0
    for path in paths:
        if path in forked and path in trunk.values:
            live, end, start = (
                local(found.tensors[path]).detach().cpu(),
                take(trunk.values[path]),
                take(forked[path]),
            )
            if live.shape == end.shape == start.shape and live.is_floating_point():
                gap += _squared_distance(live, end)
                moved += _squared_distance(start, end)
    return (math.sqrt(gap / moved) if moved else float(gap > 0)), moved > 0


def _squared_distance(left: torch.Tensor, right: torch.Tensor) -> float:
    difference = (left.to_dense().double() - right.to_dense().double()).nan_to_num(0.0, 0.0, 0.0)
    return float(difference.square().sum())
