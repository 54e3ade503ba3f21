"""The checkpoint from which a plain loop resumes its job, though the loop itself knows nothing of it.

The script starts again from its first line, and the steps that the checkpoint holds return at once. That
brings the loop's own data and counters to where they were. All that the step reaches is then put back.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sl_tracker.callbacks.core.learning_rates import innermost
from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.state.containers import SCALARS
from sl_tracker.callbacks.state.portable import from_portable, to_portable
from sl_tracker.callbacks.state.tensor_store import for_checkpoint, from_checkpoint, wait_for_copies
from sl_tracker.callbacks.trunk.checkpoints import save_whole
from sl_tracker.callbacks.trunk.trunk import Trunk

VERSION = 1


def save_checkpoint(trunk: Trunk, folder: Path, result: Any) -> bool:
    """Save this rank's part after a step that returned `result`, and say whether every rank could."""
    training, problem = trunk.training, ""
    try:
        fork = training.fork()
        if fork.found.in_step(fork.found.iterators):
            problem = "the step takes from an iterator, which cannot be saved"
        else:
            program = to_portable(fork, fork.found)
            # The optimizers' own `state_dict` holds these, and can also make them in a new optimizer.
            moments = fork.found.moment_paths()
            program["values"] = {k: v for k, v in program["values"].items() if not k.startswith(moments)}
            wait_for_copies()
            saved = {
                "version": VERSION,
                "ranks": trunk.ranks.size,
                "run": trunk.state_dict(),
                "optimizers": [each.state_dict() for each in innermost(trunk.rates.optimizers)],
                "program": for_checkpoint(program),
                "random": fork.random,
                "result": _plain(result),
            }
            save_whole(saved, _file(folder, trunk))
    except Exception as error:
        problem = describe_error(error)
    if problem := trunk.ranks.first_problem(problem):
        trunk.run_log.warn(f"the job has no checkpoint, so it would start anew: {problem}")
    return not problem


class CatchUp:
    """The steps that a resumed job passes over."""

    def __init__(self, trunk: Trunk, saved: dict[str, Any], path: Path) -> None:
        self._trunk, self._saved, self._path = trunk, saved, path
        self._steps = 0

    @classmethod
    def find(cls, trunk: Trunk, folder: Path) -> "CatchUp | None":
        """Open the checkpoint, if every rank has its part of the same one."""
        saved, path = None, _file(folder, trunk)
        try:
            saved = torch.load(path, map_location="cpu") if path.exists() else None
        except Exception as error:
            warn(f"the job starts anew, since {path} cannot be read ({describe_error(error)})")
        marks = set(trunk.ranks.gather(saved and (saved["version"], saved["ranks"], saved["run"]["steps"])))
        is_whole = saved and marks == {(VERSION, trunk.ranks.size, saved["run"]["steps"])}
        return cls(trunk, saved, path) if saved and is_whole else None

    @property
    def is_done(self) -> bool:
        return bool(self._steps == self._saved["run"]["steps"])

    @property
    def position(self) -> Position:
        run, steps = self._saved["run"], self._steps
        return steps, run["tokens"] * steps // run["steps"], run["flops"] * steps / run["steps"]

    def step(self) -> Any:
        """Pass over a step, and give what the last saved one returned, for a loop that prints its loss."""
        self._steps += 1
        if self.is_done:
            try:
                self._restore()
            except Exception:
                self._path.unlink(
                    missing_ok=True
                )  # The model may have been changed, so the retry starts anew.
                raise
        return self._saved["result"]

    def _restore(self) -> None:
        trunk, saved = self._trunk, self._saved
        trunk.adopt_optimizers()
        for optimizer, state in zip(innermost(trunk.rates.optimizers), saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        snapshot = from_portable(from_checkpoint(saved["program"]), trunk.training.find())
        snapshot.random = saved["random"]
        snapshot.restore(only_step=True)
        trunk.load_state_dict(saved["run"])


def _file(folder: Path, trunk: Trunk) -> Path:
    return folder / f"rank-{trunk.ranks.rank}.pt"


def _plain(result: Any) -> Any:
    """Keep of a step's result what `torch.load` opens safely."""
    if isinstance(result, Tensor):
        return result.detach()
    if isinstance(result, dict):
        return {key: _plain(value) for key, value in result.items() if type(key) in SCALARS}
    if isinstance(result, list | tuple):
        return tuple(map(_plain, result))
    return result if type(result) in SCALARS else None
