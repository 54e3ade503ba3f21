"""Decides which store, workspace and run a trunk belongs to: when it is new, resumed or forked."""

import os
import platform
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from sl_tracker.credentials import public_uri
from sl_tracker.errors import InputError
from sl_tracker.tracking.address import configured_uri, resolve_uri, same_store, with_credentials
from sl_tracker.tracking.mlflow_internals import current_workspace, open_run_ids
from sl_tracker.tracking.spool.files import Header

VERSION = 2
_REQUIRED = ("trunk", "experiment", "experiment_id", "run_id", "name")

# The runs that trunks of this process have joined. A run holds one size and one curve, so a ladder inside
# one `mlflow.start_run` must not pile into it.
_joined: set[str] = set()


@dataclass(frozen=True)
class Identity:
    """What a checkpoint keeps of a trunk's place in MLflow. docs/spool-format.md describes each field."""

    trunk: str
    experiment: str = ""
    experiment_id: str = ""
    run_id: str = ""
    name: str = ""
    study: str = ""
    ends_run: int = 1
    tracking_uri: str = ""
    workspace: str = ""
    redirected: int = 0
    owner: str = ""
    run_was_active: int = 0
    forked_from: str = ""
    parent_experiment: str = ""
    parent_experiment_id: str = ""
    ancestor_run_id: str = ""

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> "Identity":
        """Read what `save` gave, in this or an earlier version. Raises InputError for anything else."""
        state = state if isinstance(state, Mapping) else {}
        if isinstance(version := state.get("version"), int) and version > VERSION:
            raise InputError(f"the run's saved state has version {version}; upgrade sl-tracker to read it")
        types: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        saved = {name: state[name] for name in types if name in state}
        is_whole = saved.keys() >= set(_REQUIRED) and all(isinstance(saved[k], types[k]) for k in saved)
        if not is_whole or not saved["trunk"].isalnum():
            raise InputError(
                f"resume and parent take what state_dict() gave, with the text of {', '.join(_REQUIRED)}"
            )
        return cls(**saved)

    def save(self) -> dict[str, str | int]:
        return {"version": VERSION, **asdict(self)}

    def header(self, ends_joined_run: bool, time: int) -> Header:
        """The first line of a spool file for this trunk."""
        shared = {field.name for field in fields(Header)} & asdict(self).keys()
        values: dict[str, Any] = {name: getattr(self, name) for name in shared}
        values |= {
            "ends_run": bool(self.ends_run and (ends_joined_run or not self.run_id)),
            "side_job": not self.ends_run,
            "redirected": bool(self.redirected),
        }
        return Header(**values, time=time)


def choose_store(tracking_uri: str | None, saved: Identity | None) -> tuple[str, str]:
    """The address, with its credentials, and the workspace. Only an explicit address overrides `saved`."""
    if saved is None or not saved.tracking_uri:
        return resolve_uri(tracking_uri), current_workspace()
    uri = resolve_uri(tracking_uri) if tracking_uri else with_credentials(saved.tracking_uri)
    if same_store(uri, saved.tracking_uri):
        return uri, saved.workspace
    return uri, current_workspace() or saved.workspace


def new_trunk(
    uri: str, workspace: str, experiment: str, run_id: str, name: str, parent: Identity | None
) -> Identity:
    """A trunk that joins `run_id`, else the active run if no trunk has, and else gets a run of its own."""
    trunk = Identity(
        uuid.uuid4().hex, experiment, name=name, tracking_uri=public_uri(uri), workspace=workspace
    )
    active = _active_run(uri, workspace)
    if active and not run_id and active.run_id not in _joined:
        run_id = active.run_id
    if run_id and not (parent and run_id == parent.run_id):
        trunk = _join(trunk, run_id)
    if parent:
        return _fork(trunk, parent)
    if experiment or trunk.run_id:
        return trunk
    if active:
        return replace(trunk, experiment_id=active.experiment_id)
    # `mlflow.set_experiment` sets the id too, and in another store it would be somebody else's experiment.
    is_for_this_store = not configured_uri() or _is_global_store(uri)
    return replace(
        trunk,
        experiment=os.environ.get("MLFLOW_EXPERIMENT_NAME", ""),
        experiment_id=os.environ.get("MLFLOW_EXPERIMENT_ID", "") if is_for_this_store else "",
    )


def _fork(trunk: Identity, parent: Identity) -> Identity:
    forked = replace(
        trunk,
        experiment=trunk.experiment or parent.experiment,
        study=parent.study,
        forked_from=parent.trunk,
        parent_experiment=parent.experiment,
    )
    if parent.tracking_uri and not same_store(parent.tracking_uri, trunk.tracking_uri):
        return forked
    # Ids mean something only in the store that gave them.
    return replace(
        forked,
        experiment_id=parent.experiment_id,
        parent_experiment_id=parent.experiment_id,
        ancestor_run_id=parent.run_id or parent.ancestor_run_id,
    )


def resumed_trunk(saved: Identity, uri: str, workspace: str, run_id: str, explicit: bool) -> Identity:
    """The same trunk in a new attempt. `explicit` says that the caller named the store."""
    moved = explicit and not same_store(uri, saved.tracking_uri)
    trunk = replace(
        saved, tracking_uri=public_uri(uri), workspace=workspace, redirected=int(saved.redirected or moved)
    )
    is_held_here = saved.run_id and saved.run_id in {run_id, *_runs_held_here()}
    return _join(trunk, saved.run_id) if is_held_here and saved.ends_run else trunk


def is_abandoned(trunk: Identity, run_id: str) -> bool:
    """Whether nobody is left to end the run that a resumed trunk once joined.

    An active run belongs to the process that opened it. A run that was named by its id may belong to a
    launcher that is still there, so it counts as abandoned only once the caller names another run.
    """
    if not trunk.run_id or not (trunk.run_was_active or run_id not in ("", trunk.run_id)):
        return False
    if trunk.run_id in _joined:
        # This very process joined it, so only MLflow can tell whether it has let go since.
        return bool(trunk.run_was_active) and trunk.run_id not in {run_id, *_runs_held_here()}
    pid = trunk.owner.partition(" ")[0]
    return not (pid.isdigit() and _process_signature(int(pid)) == trunk.owner)


def _join(trunk: Identity, run_id: str) -> Identity:
    _joined.add(run_id)
    is_active = run_id in open_run_ids()
    return replace(trunk, run_id=run_id, owner=_process_signature(os.getpid()), run_was_active=int(is_active))


def _runs_held_here() -> set[str]:
    """The runs that are open in this process, and the one that its next `mlflow.start_run` will reopen."""
    return {*open_run_ids(), os.environ.get("MLFLOW_RUN_ID", "")}


def _process_signature(pid: int) -> str:
    """Tells a living process from any other, even one that reuses its id. It is "" where Linux cannot say."""
    with suppress(OSError):
        state, *others = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if state != b"Z":
            return f"{pid} {int(others[18])} {platform.node()}"  # That field is the time when it started.
    return ""


def _is_global_store(uri: str) -> bool:
    return same_store(resolve_uri(public_uri(configured_uri())), uri)


def _active_run(uri: str, workspace: str) -> Any:
    """The info of this thread's active run, if in the same store. There is none unless MLflow is loaded."""
    mlflow = sys.modules.get("mlflow")
    run = mlflow and mlflow.active_run()
    return run.info if run and _is_global_store(uri) and workspace == current_workspace() else None
