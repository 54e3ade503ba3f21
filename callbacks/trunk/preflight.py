"""What can be said before it happens: the cost of the branches, and budgets that will give no point."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from torch.optim import SGD, Optimizer

from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.errors import InputError
from sl_tracker.points.sizes import format_size


def state_cost(training: Training, settings: Settings) -> str:
    """One sentence on the branches' cost. Refuses snapshots that host memory cannot hold at all."""
    budgets = settings.replayed_budgets
    open_at_once = max(
        sum(settings.fork_tokens(other) < end <= other for other in budgets) for end in budgets
    )
    each = _snapshot_bytes(training)
    peak = each * (open_at_once + 1)
    extra = sum(budget - settings.fork_tokens(budget) for budget in budgets) / settings.token_budgets[-1]
    if settings.snapshot_dir is None:
        place = "host memory"
        if problem := _shortfall(peak, "the branches' snapshots"):
            raise InputError(problem)
    else:
        place = f"{settings.snapshot_dir} ({_bytes(_free_bytes(Path(settings.snapshot_dir)))} free)"
    longest = format_size(budgets[-1] - settings.fork_tokens(budgets[-1]))
    return (
        f"decay branches will add {extra:.0%} to the training and use {place}: up to {open_at_once + 1} "
        f"snapshots of about {_bytes(each)} per process, and the batches of {longest} {settings.unit}"
    )


def batches_too_large(settings: Settings, budget: int, bytes_per_token: float) -> str:
    """Images, unlike token ids, can outweigh the model by far; their size is known after one step."""
    if budget not in settings.replayed_budgets or settings.snapshot_dir is not None:
        return ""
    return _shortfall(bytes_per_token * (budget - settings.fork_tokens(budget)), "the batches of its decay")


def foresee(
    settings: Settings, budgets: list[int], warmup_tokens: float, total_tokens: float, each_step: float
) -> Iterator[str]:
    """Warnings from the schedule as planned; the verdicts come when training gets there."""
    for budget in budgets:
        name = f"budget {format_size(budget)}"
        if settings.fork_tokens(budget) < warmup_tokens:
            least = format_size(warmup_tokens / (1 - settings.decay))
            yield f"{name} would decay inside the warm-up and give no point; budgets must be above {least}"
        elif budget >= total_tokens + each_step:  # one that is less than a step short still gets its point
            yield f"{name} lies past the end of training, near {format_size(total_tokens)} {settings.unit}"


def _shortfall(each_process: float, what: str) -> str:
    needed = each_process * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not hasattr(os, "sysconf") or needed <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return ""
    return (
        f"{what} need {_bytes(needed)}, more than this host's memory; pass snapshot_dir= to keep them on "
        "disk, or fork_dir= to decay in separate jobs"
    )


def _snapshot_bytes(training: Training) -> int:
    found = training.find()
    held = [tensor for path, tensor in found.tensors.items() if path.startswith(("model", "state"))]
    moments = {
        id(param): local(param).nbytes * (1 + _moments(optimizer, group))  # one more for the gradient
        for optimizer in training.updaters()
        for group in optimizer.param_groups
        for param in group["params"]
        if param.requires_grad
    }
    return sum(local(tensor).nbytes for tensor in held if not tensor.is_sparse) + sum(moments.values())


def _moments(optimizer: Optimizer, group: dict[str, object]) -> int:
    """Before the first step the optimizer's state does not exist yet, so this is a guess."""
    return bool(group.get("momentum")) if isinstance(optimizer, SGD) or "betas" not in group else 2


def _free_bytes(folder: Path) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"snapshot_dir must be a folder that can be written to: {error}") from None
    return shutil.disk_usage(folder).free


def _bytes(count: float) -> str:
    number, prefix = re.fullmatch(r"(.*?)([kMBT]?)", format_size(count)).groups()  # type: ignore[union-attr]
    return f"{number} {prefix.replace('B', 'G')}B"
