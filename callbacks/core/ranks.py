"""Agreement between processes, so that all ranks take a branch or none does."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """The processes of a launch, or a single process.

    `rank` and `size` count all of them. `data_rank` and `data_size` count those of `data_group`, which is
    all of them by default. `device` is where a tensor must be for a collective to take it.
    """

    def __init__(self, data_group: Any = None, device: torch.device | None = None) -> None:
        launched = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if launched else 0
        self.size = dist.get_world_size() if launched else 1
        self.data_rank = dist.get_rank(data_group) if launched else 0
        self.data_size = dist.get_world_size(data_group) if launched else 1
        self.device = device or torch.device("cpu")
        if launched:
            self.device = _supported_device(self.device, dist.get_backend_config())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        # NCCL sends objects from the current GPU, which a script need not have set to its model's.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            dist.all_gather_object(values, value)
        return values

    def first_problem(self, problem: str) -> str:
        """The problem of the lowest rank that has one, on every rank."""
        return next(filter(None, self.gather(problem)), "")

    def start_sum(self, counts: torch.Tensor) -> Any:
        """Sum a tensor on `device` over all ranks, in place. Returns at once, with the work to wait for."""
        return dist.all_reduce(counts, async_op=True)


def _supported_device(preferred: torch.device, backends: str) -> torch.device:
    """`backends` reads like "cpu:gloo,cuda:nccl".

    The model's device need not be among them: FSDP2 can keep parameters on the CPU while NCCL carries all
    messages. A device without an index is the process's current one.
    """
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    return preferred if preferred.type in kinds else torch.device(kinds[0])
