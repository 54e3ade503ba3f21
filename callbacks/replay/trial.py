"""The trial replay: two early steps are repeated, so that a run that cannot work is refused at its start.

With their own rates they must give the trunk. With far smaller rates they must not.
"""

import math

from torch import Tensor, nn

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.replay import checks
from sl_tracker.callbacks.replay.recording import CHECKED_STEPS
from sl_tracker.callbacks.replay.replayer import Branch, BranchFailed, Postponed, Replayer, Unrepeatable
from sl_tracker.callbacks.replay.window import Window
from sl_tracker.callbacks.state.tensor_store import take
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.errors import InputError

# How far the replay may land from the trunk, as a share of the distance that the steps moved. Sums on a
# GPU come in no fixed order, and Adam's first steps magnify the difference.
_HOST_TOLERANCE = 0.01
_ACCELERATOR_TOLERANCE = 0.2
# A weight that moves just as far at this share of its rate is not governed by that rate.
_SMALL_SHARE = 0.01


class Trial:
    def __init__(self, replayer: Replayer, training: Training, ranks: Ranks) -> None:
        self.window: Window | None = None
        self._passed = False
        self._replayer = replayer
        self._training = training
        self._ranks = ranks

    def plan(self, start: int) -> None:
        self.window = None if self._passed else Window(0, start)

    def is_due(self, steps: int) -> bool:
        return self.window is not None and steps >= self.window.start + CHECKED_STEPS

    def hold(self, steps: int, again: bool) -> None:
        """Raises InputError for a step that does not repeat. With no verdict it is tried `again` later."""
        window, self.window = self.window, None
        assert window is not None
        try:
            with self._replayer.branching(window) as branch:
                self._passed = self._judge(branch, window)
        except Unrepeatable as error:
            raise InputError(f"the step cannot be replayed: {error}") from None
        except (BranchFailed, Postponed):
            pass
        if again:
            self.plan(steps if steps < 10 else steps + min(steps, 100))

    def _judge(self, branch: Branch, window: Window) -> bool:
        """False if no weight has moved yet, as when the first steps only accumulate gradients."""
        found = branch.fork.found
        weights = {path: each for path, each in found.trained().items() if path in branch.fork.copies}
        trained = checks.Backpropagated(weights)
        try:
            branch.play(lambda _, step: (step["factor"], None))
        finally:
            trained.close()
        drift, moved = map(max, zip(*self._ranks.gather(self._drift(branch)), strict=True))
        if drift > (_HOST_TOLERANCE if self._training.device.type == "cpu" else _ACCELERATOR_TOLERANCE):
            raise Unrepeatable(
                f"run again on the same batches, it ended {drift:.0%} of an update away from the trunk; "
                f"{checks.STEP_RULE}"
            )
        if not moved:
            return False
        branch.evaluate(early=True)
        self._require_rates_to_matter(branch, window, trained.paths)
        return True

    def _require_rates_to_matter(self, branch: Branch, window: Window, trained: set[str]) -> None:
        # Only up to the first update, since later gradients depend on the rates of all other weights.
        steps = 1 + next((at for at, step in enumerate(window.steps) if step["rates"]), 0)
        rates = [rate for group in window.steps[steps - 1]["rates"].values() for rate in group]
        if all(self._ranks.gather(bool(rates) and not any(rates))):
            return  # The optimizer chooses its own rate, which costs each budget its point when it is due.
        distances = []
        for share in (1.0, _SMALL_SHARE):
            branch.play(lambda _, step: (step["factor"] * share, None), steps)  # noqa: B023
            distances.append({path: self._distance(branch, path) for path in trained})
        tolerance = 1e-9 if self._training.device.type == "cpu" else 1e-3
        full, small = distances
        alike = [
            path
            for path in trained
            if full[path] and math.isclose(full[path], small[path], rel_tol=tolerance)
        ]
        if problem := self._ranks.first_problem(checks.updated_by_hand(alike)):
            raise Unrepeatable(problem)

    @staticmethod
    def _distance(branch: Branch, path: str) -> float:
        return _squared_distance(
            local(branch.fork.found.tensors[path]), take(branch.fork.copies[path].values)
        )

    @staticmethod
    def _drift(branch: Branch) -> tuple[float, bool]:
        """How far weights, or else the optimizers' moments, are from the trunk's, and whether they moved."""
        fork, trunk = branch.fork, branch.aside.trunk
        held, states = set(map(id, fork.found.optimized())), fork.found.moment_paths()
        gaps, moves = [0.0, 0.0], [0.0, 0.0]
        for path in fork.found.in_step(fork.copies):
            tensor = fork.found.tensors[path]
            is_weight, is_moment = id(tensor) in held, path.startswith(states) and tensor.dim() > 0
            end = trunk.copies.get(trunk.found.paths.get(id(tensor), ""))
            if (is_weight or is_moment or _is_trained(tensor, branch)) and end is not None:
                gaps[is_moment] += _squared_distance(local(tensor), take(end.values))
                moves[is_moment] += _squared_distance(take(fork.copies[path].values), take(end.values))
        drifts = [
            math.sqrt(gap / move) if move else float(gap > 0) for gap, move in zip(gaps, moves, strict=True)
        ]
        return max(drifts), moves[0] > 0


def _is_trained(tensor: Tensor, branch: Branch) -> bool:
    return isinstance(tensor, nn.Parameter) and not branch.aside.withholding.holds(tensor)


def _squared_distance(left: Tensor, right: Tensor) -> float:
    if left.shape != right.shape or not left.is_floating_point():
        return 0.0
    difference = left.detach().to_dense().cpu().float() - right.to_dense().float()
    return float(difference.nan_to_num(0.0, 0.0, 0.0).double().square().sum())
