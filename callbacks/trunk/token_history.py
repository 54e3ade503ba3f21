"""Whether the tokens that a run has counted are all that its model has been trained on.

Most optimizers count their own steps. Where that count and the run's part ways, the model has a history that
the run did not see, and a point's D would be wrong.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sl_tracker.callbacks.core.learning_rates import Rates, innermost
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.torch_internals import local

_REMEDY = "restore the run with load_state_dict() together with the model, or pass tokens_seen="
# Weights that were saved in half precision, or by a schedule-free optimizer, come back a little different.
_SAME_WEIGHTS = 0.02


class _Counts(NamedTuple):
    """The steps of one optimizer."""

    own: int  # by its own count, or zero if it keeps none
    anywhere: int  # those that this run has seen it take
    in_steps: int  # those of them that were inside the run's steps


class TokenHistory:
    def __init__(self, training: Training, rates: Rates, ranks: Ranks) -> None:
        self.problem = ""  # once it is set, no point's token count can be trusted
        self._training = training
        self._rates = rates
        self._ranks = ranks
        self._saved: dict[str, Any] | None = None  # what a checkpoint said, until it has been checked
        self._optimizer = next(iter(innermost(rates.optimizers)), None)
        self._number = 0 if self._optimizer is None else rates.optimizers.index(self._optimizer)
        self._last: _Counts | None = None  # when they were last compared

    def check_start(self, found: Found, stated: bool) -> None:
        """Before the first step that this process counts. `stated` is whether tokens_seen= was given."""
        taken, saved = self._counts().own, self._saved
        signs = _signs_of_training(found)
        # PyTorch's distributed checkpoint makes a new optimizer's state by one step with zero gradients.
        taken = 0 if taken == 1 and saved is None and not signs else taken
        # A run that only logs is told of a step after it has been taken.
        slack = max(1, self._rates.updates[self._number]) if self._training.repeat is None else 0
        if saved is not None:
            problem = self._mismatch(saved, taken, slack)
        elif not stated and (known := max(taken, signs)) > slack:
            problem = (
                f"the optimizer has already taken {known} steps or more, whose tokens are unknown; {_REMEDY}"
            )
        else:
            problem = ""
        self.problem = self.problem or self._ranks.first_problem(problem)
        self._saved, self._last = None, self._counts()

    def check(self, wait: bool) -> None:
        """Between steps. Unless it may `wait`, a count that lives on a GPU is left for a later call."""
        # An optimizer that steps inside a CUDA graph calls no hook, so there is nothing to compare.
        if self._optimizer is None or self._last is None or not self._rates.updates[self._number]:
            return
        own = _count_of(self._rates.optimizers[self._number])
        if isinstance(own, Tensor) and not own.is_cpu and not wait:
            return
        last, now = self._last, self._counts()
        self._last = now
        # Some loops call optimizer.step() themselves, after run.step().
        new = now.in_steps - last.in_steps if now.in_steps else now.anywhere - last.anywhere
        last_count, count = (last.anywhere, now.anywhere) if own is None else (last.own, now.own)
        # A count that starts again from zero is an optimizer that was reset, which changes no history.
        if not self.problem and (count > last_count + new or new < count < last_count):
            self.problem = (
                f"the optimizer's count of steps went from {last_count} to {count} while the run counted "
                f"{new}, so the model was trained or restored behind the run's back; {_REMEDY}"
            )

    def state_dict(self) -> dict[str, Any]:
        place = (self._ranks.rank, self._ranks.size)
        known = {"count": self._counts().own, "weights": self._size_of_weights(), "place": place}
        return (self._saved or known) | {"problem": self.problem, "began_at": self._training.began_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self._last, self.problem = dict(state), None, state["problem"]
        self._training.began_at = min(self._training.began_at, state.get("began_at", math.inf))

    def _mismatch(self, saved: dict[str, Any], taken: int, slack: int) -> str:
        if taken > slack and saved["count"] is not None:
            if not 0 <= taken - saved["count"] <= slack:
                return (
                    f"the optimizer has taken {taken} steps, but had taken {saved['count']} when the run's "
                    "state was saved; restore both from the same checkpoint"
                )
        elif saved["weights"] is not None and tuple(saved["place"]) == (self._ranks.rank, self._ranks.size):
            size = self._size_of_weights()
            if not slack and not math.isclose(size, saved["weights"], rel_tol=_SAME_WEIGHTS):
                return "the model is not the one that the run's state was saved with; restore both together"
        return ""

    def _counts(self) -> _Counts:
        rates, number = self._rates, self._number
        own = None if self._optimizer is None else _count_of(rates.optimizers[number])
        return _Counts(0 if own is None else int(own), rates.updates[number], rates.updates_in_steps[number])

    def _size_of_weights(self) -> float:
        weights = [local(each).detach() for each in self._training.model.parameters()]
        norms = [each.float().norm().cpu() for each in weights if has_values(each)]
        return float(torch.stack(norms).norm()) if norms else 0.0


def _count_of(optimizer: Optimizer) -> Any:
    first: Any = next(iter(optimizer.state.values()), {})
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    # Apex keeps the count in the group, and so do the schedule-free optimizers, as `k`.
    in_group = group.get("step", group.get("k") if "train_mode" in group else None)
    count = first.get("step", in_group) if isinstance(first, dict) else None
    return (
        count
        if isinstance(count, int | float) or (isinstance(count, Tensor) and count.numel() == 1)
        else None
    )


def _signs_of_training(found: Found) -> int:
    """The least number of steps that must have been taken, for optimizers that keep no count."""
    momenta = (
        value
        for optimizer in found.optimizers
        for state in list(vars(optimizer).get("state", {}).values())[:1]
        for name, value in (state.items() if isinstance(state, dict) else ())
        if isinstance(value, Tensor)
        and ("momentum" in name or "exp_avg" in name)
        and has_values(local(value))
    )
    schedulers = (
        each
        for path, each in found.objects.items()
        if issubclass(type(each), LRScheduler) and found.scopes[path].in_step
    )
    # Some loops step their scheduler before the optimizer.
    scheduled = max((each.last_epoch for each in schedulers if each.last_epoch > 1), default=0)
    return max(scheduled, int(any(local(each).any() for each in momenta)))
