"""Files that outlive the run: a branch's weights, and a fork for a separate job to decay."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sl_tracker.callbacks.core.learning_rates import innermost
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, reshard, unwrap
from sl_tracker.callbacks.settings import Folder
from sl_tracker.callbacks.state.randomness import read_states, write_states
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.errors import InputError

# Written last, so a fork that has it is whole.
_TRUNK_FILE = "trunk.pt"


def save_weights(model: nn.Module, path: Path, ranks: Ranks) -> None:
    """The whole, unwrapped model's `state_dict`, even if it is sharded."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    reshard(model)
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if ranks.rank == 0:
        save_whole(weights, path)


def save_fork(training: Training, trunk: dict[str, Any], folder: Path, ranks: Ranks) -> str:
    """Gives the problem, on every rank, if it could not be saved."""
    import torch.distributed.checkpoint as dcp

    problem = ""
    try:
        states = {key: each.state_dict() for key, each in _registered(training, False).items()}
        with training.weights_kept(), warnings.catch_warnings(action="ignore"):
            own = {
                "random": read_states(training.find().generators),
                # Batch norm's statistics differ by rank, and the shared files hold one rank's.
                "buffers": {name: local(each) for name, each in unwrap(training.model).named_buffers()},
                "state": states,
            }
            dcp.save(_shared(training), checkpoint_id=folder)  # type: ignore[attr-defined]
            save_whole(own, folder / f"rank-{ranks.rank}.pt")
    except (Exception, dcp.CheckpointException) as error:  # type: ignore[attr-defined]
        problem = f"{type(error).__name__}: {error}".strip().splitlines()[-1]  # it may hold a traceback
    if not ranks.first_problem(problem) and ranks.rank == 0:
        try:
            save_whole(trunk | {"ranks": ranks.size}, folder / _TRUNK_FILE)
        except (OSError, RuntimeError) as error:
            problem = str(error)
    return ranks.first_problem(problem)


def read_fork(folder: Folder) -> dict[str, Any]:
    """The trunk's side of a fork: its counters, its MLflow run and the budget."""
    path = Path(folder) / _TRUNK_FILE
    try:
        return dict(torch.load(path))
    except Exception as error:
        raise InputError(
            f"{folder} is not a whole fork ({type(error).__name__} reading {_TRUNK_FILE}); "
            "give one of the folders that a run made inside its fork_dir"
        ) from None


def load_fork(training: Training, folder: Folder, saved_ranks: int, ranks: Ranks) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_model_state_dict, set_state_dict

    with warnings.catch_warnings(action="ignore"):
        shared = _shared(training)
        dcp.load(shared, checkpoint_id=Path(folder))  # type: ignore[attr-defined]
    own = torch.load(Path(folder) / f"rank-{ranks.rank % saved_ranks}.pt", map_location="cpu")
    plain = _registered(training, False)
    if plain.keys() != own["state"].keys():
        raise InputError(
            f"state= must list what the trunk's did, in order: {', '.join(own['state']) or 'nothing'}"
        )
    for key, each in plain.items():
        each.load_state_dict(own["state"][key])
    for key, module in _registered(training, True).items():
        set_model_state_dict(module, shared[key])
    set_state_dict(
        training.model,
        innermost(training.updaters()),
        model_state_dict=shared["model"],
        optim_state_dict=shared["optimizer"],
    )
    if ranks.size == saved_ranks:
        for name, buffer in unwrap(training.model).named_buffers():
            local(buffer).copy_(own["buffers"][name])
        write_states(training.find().generators, own["random"])


def save_whole(contents: Any, path: Path) -> None:
    """The file appears complete or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        torch.save(contents, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _shared(training: Training) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict

    model, optimizer = get_state_dict(training.model, innermost(training.updaters()))
    modules = {key: get_model_state_dict(each) for key, each in _registered(training, True).items()}
    return {"model": model, "optimizer": optimizer, **modules}


def _registered(training: Training, modules: bool) -> dict[str, Any]:
    return {
        f"{index}:{type(each).__name__}": each
        for index, each in enumerate(training.state)
        if hasattr(each, "state_dict") and isinstance(each, nn.Module) == modules
    }
