"""Evaluates a branch, and makes sure that what is scored is what the branch has trained.

Many recipes score a copy of the weights, such as an average. The decay reaches a copy only if the step
updates it.
"""

import torch

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Aside, Training
from sl_tracker.callbacks.replay.loop_edits import changed_by_loop
from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.state.found import Found, readable
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.torch_internals import local


class Scoring:
    def __init__(self, fork: Snapshot, aside: Aside, training: Training, ranks: Ranks) -> None:
        """This has to be made while the trunk is still in place."""
        self._fork = fork
        self._aside = aside
        self._found = found = aside.trunk.found
        self._training = training
        self._ranks = ranks
        copies = _weight_copies(found)
        self._in_step = found.in_step(copies)
        self._beyond_step = [path for path in copies if not found.scopes[path].in_step]
        self._kept_by_loop = [path for path in self._beyond_step if self._has_changed(path)]

    def score(self, early: bool, has_withheld: bool) -> Result:
        """A problem that this finds is left in the branch's `withholding`, as a stand-in that was used.

        An `early` call evaluates only if there is a reason for doubt, and keeps no notes.
        """
        found, training, withholding = self._found, self._training, self._aside.withholding
        withholding.release([path for path in found.iterators if not training.iterators.is_shared(path)])
        withholding.withhold(training.iterators.reasons(found))
        withholding.withhold({path: changed_by_loop(path) for path in self._kept_by_loop})
        # Early on, a step that keeps an average may simply not have updated it yet.
        idle = [] if early else [path for path in self._in_step if not self._has_changed(path)]
        stale = [path for path in self._beyond_step + idle if not withholding.holds(found.objects[path])]
        trainable = sum(each.numel() for each in training.model.parameters() if each.requires_grad)
        is_a_model = 2 * sum(found.tensors[path].numel() for path in stale) >= max(trainable, 1)
        doubts = self._ranks.gather((is_a_model, has_withheld or bool(self._kept_by_loop)))
        if early and not any(map(any, doubts)):
            return Result({})
        # A stale copy may be a teacher or a reference. It is the model only if the weights do not matter.
        halved = self._with_weights_halved() if any(each[0] for each in doubts) else None
        result = self._evaluate(keep_notes=not early)
        if halved is not None and not result.problem and halved == result.metrics["loss"]:
            withholding.withhold({path: _stale_copy(path) for path in stale})
            self._evaluate(keep_notes=False)
        return result

    def _evaluate(self, keep_notes: bool) -> Result:
        return self._training.evaluate_aside(self._aside, self._ranks, keep_notes)

    def _with_weights_halved(self) -> float | None:
        with self._training.weights_kept():
            for weight in filter(has_values, map(local, self._found.optimized())):
                weight.data.mul_(0.5)
            return self._evaluate(keep_notes=False).metrics.get("loss")

    def _has_changed(self, path: str) -> bool:
        """Since the fork. The fork may know the tensor under another path, or not at all."""
        at_fork = self._fork.found.paths.get(id(self._found.objects[path]), "")
        if at_fork in self._fork.copies or at_fork in self._fork.checksums:
            return self._fork.has_changed(at_fork)
        return self._found.scopes[path].in_step


def _weight_copies(found: Found) -> list[str]:
    """Tensors that have the shape of a weight, or of all weights in a row, and that no optimizer trains."""
    weights, moments = found.optimized(), found.moment_paths()
    optimized = set(map(id, weights))
    shapes = {each.shape for each in weights} | {torch.Size([sum(each.numel() for each in weights)])}
    return [
        path
        for path, each in found.tensors.items()
        if id(each) not in optimized and each.shape in shapes and each.is_floating_point()
        if not path.startswith(moments) and not found.scopes[path].in_bulk
    ]


def _stale_copy(path: str) -> str:
    owner = readable(path.split("._parameters")[0].split("._modules")[0])
    return (
        f"evaluate scores {owner}, a copy of the model that the branch's steps did not update, so the decay "
        "did not reach it; update the copy inside the step, or evaluate the model"
    )
