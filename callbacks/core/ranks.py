"""Agreement between processes, so that all ranks take a branch or none does."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    def __init__(self, data_group: Any = None, device: torch.device | None = None) -> None:
        launched = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if launched else 0
        self.size = dist.get_world_size() if launched else 1
        self.data_rank = dist.get_rank(data_group) if launched else 0
        self.data_size = dist.get_world_size(data_group) if launched else 1
        self._data_group = data_group
        self._gpu = device.index if device is not None and device.type == "cuda" else -1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        # NCCL sends objects from the current GPU, which a script need not have set to its model's.
        with torch.cuda.device(self._gpu):
            dist.all_gather_object(values, value)
        return values

    def first_problem(self, problem: str) -> str:
        return next(filter(None, self.gather(problem)), "")

    def start_sum(self, counts: torch.Tensor) -> Any:
        """Sum over the data-parallel ranks, in place and without waiting; gives the work to wait for."""
        return dist.all_reduce(counts, group=self._data_group, async_op=True)
