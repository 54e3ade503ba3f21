"""Two early steps are replayed with no decay. If that does not give the trunk, no branch can be trusted."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from sl_tracker.callbacks.discovery import Found, readable
from sl_tracker.callbacks.notices import warn
from sl_tracker.callbacks.ranks import Ranks
from sl_tracker.callbacks.replay import BranchFailed, Replayer
from sl_tracker.callbacks.shelf import take
from sl_tracker.callbacks.snapshot import Snapshot, local
from sl_tracker.callbacks.training import Training
from sl_tracker.callbacks.window import Window
from sl_tracker.errors import InputError

# Two, so that whatever the loop does between steps is put to the test.
STEPS = 2
# How far the replay may land from the trunk, as a share of the distance that the steps moved. Sums on a
# GPU come in no fixed order, and Adam's first steps magnify the difference.
_TOLERANCE = {"cpu": 0.01}
_ACCELERATOR_TOLERANCE = 0.2

_RULE = (
    "The step function must take all of its data as its argument, and do all of the update: backward, "
    "optimizer.step() and zero_grad(). Pass anything else that it changes as state=[...]."
)


def refuse_iterators(found: Found) -> None:
    if found.iterators:
        name = readable(found.iterators[0])
        raise InputError(
            f"the step takes from the iterator {name}, so a branch would use up the trunk's data. {_RULE}"
        )


def rehearse(window: Window, replayer: Replayer, training: Training, ranks: Ranks) -> bool:
    """Refuses a step that does not repeat. False if there is no verdict yet, because nothing moved."""
    if ranks.first_problem(window.problem):
        return False
    try:
        verdicts = ranks.gather(
            replayer.replay(window, None, lambda trunk: _compare(window, trunk, training))
        )
    except BranchFailed as error:
        if not str(error).startswith("the step raised"):
            return False
        raise InputError(f"the step cannot be replayed: on a trial replay {error}. {_RULE}") from None
    tolerance = _TOLERANCE.get(training.device.type, _ACCELERATOR_TOLERANCE)
    drift = max(trained for trained, _, _ in verdicts)
    if drift > tolerance:
        raise InputError(
            f"the step cannot be replayed: run again on the same batches, it ended {drift:.0%} of an update "
            f"away from the trunk. {_RULE}"
        )
    if verdicts[ranks.rank][1] > tolerance:
        warn(
            "an average or other model in state= is updated outside the step function, so in a branch it "
            "stays as it was at the fork; update it inside the step if evaluate uses it"
        )
    return any(moved for _, _, moved in verdicts)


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
        if id(tensor) not in owned and (isinstance(tensor, nn.Parameter) or path.startswith("state["))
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
