"""Reads a study's registered model, asking only for what every registry offers.

Unity Catalog refuses filters on models and any ordering, and lists versions without their tags. Other servers
have no registry, or deny this user the use of it. An analysis is published all the same.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from sl_tracker.credentials import redact
from sl_tracker.errors import SlTrackerError
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import every_page
from sl_tracker.tracking.mlflow_internals import registry_uri

ALIAS = "current"
# Every description of our models has these words, which identify them where a registry keeps no tags.
OUR_WORDS = "A scaling law"
# A server without a registry answers 500, so only these signs mean that a later try may go better.
_PASSING = re.compile(r"timed out|timeout|Connection(Error| refused| aborted)|\b(429|50[234])\b")
_NEWEST_RUNS_TRIED = 5


class RegistryRefusal(SlTrackerError):
    """The registry is absent, lacks a feature, or does not let this user use it."""


@contextmanager
def refusals(client: MlflowClient) -> Iterator[None]:
    """Turn the registry's lasting errors into `RegistryRefusal`. An outage stays an error."""
    try:
        yield
    except (MlflowException, NotImplementedError, ImportError) as error:
        code = getattr(error, "error_code", "")
        is_outage = code in ("TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED") or _PASSING.search(
            str(error)
        )
        # A database answers BAD_REQUEST to all but one of the jobs that insert the same row at once.
        if is_outage or (code == "BAD_REQUEST" and "IntegrityError" in str(error)):
            raise
        text = redact(redact(str(error), client.tracking_uri), registry_uri(client))
        raise RegistryRefusal(" ".join(text.split())[:300] or "it is not implemented") from None


def is_unity_catalog(client: MlflowClient) -> bool:
    return registry_uri(client).startswith(("databricks-uc", "uc:"))


def tag_key(client: MlflowClient, key: str) -> str:
    """Spell the key of a model's or a version's tag. Unity Catalog reserves the dot."""
    return key.replace(".", "_") if is_unity_catalog(client) else key


@dataclass(frozen=True)
class RegisteredLaw:
    """What the registry holds under one name.

    Attributes:
        is_foreign: Whether the name belongs to a model that is no scaling law.
        versions: Its versions, oldest first.
        current: The version that has the alias, or zero.
        refusal: Why the registry cannot be used, if it cannot.
    """

    name: str
    exists: bool = False
    is_foreign: bool = False
    description: str = ""
    versions: Sequence[ModelVersion] = field(default_factory=list)
    current: int = 0
    refusal: str = ""

    @classmethod
    def read(cls, client: MlflowClient, name: str) -> "RegisteredLaw":
        if is_unity_catalog(client) and name.count(".") != 2:
            return cls(name, refusal="Unity Catalog needs three levels: give --model CATALOG.SCHEMA.NAME")
        try:
            with refusals(client):
                return cls._read(client, name)
        except RegistryRefusal as error:
            return cls(name, refusal=str(error))

    @classmethod
    def _read(cls, client: MlflowClient, name: str) -> "RegisteredLaw":
        try:
            model = client.get_registered_model(name)
        except MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                return cls(name)
            raise
        description = model.description or ""
        is_ours = model.tags.get(tag_key(client, keys.KIND)) == keys.ANALYSIS or OUR_WORDS in description
        # Filters cannot escape a quote, and a user may have put one into the name. Some servers ignore them.
        where = f'name = "{name}"' if "'" in name else f"name = '{name}'"
        versions = [found for found in _search_versions(client, where) if found.name == model.name]
        versions.sort(key=lambda version: int(version.version))
        return cls(name, True, not is_ours, description, versions, int(model.aliases.get(ALIAS, 0)))

    @classmethod
    def find(cls, client: MlflowClient, name: str, run_ids: Sequence[str]) -> "RegisteredLaw":
        """Find the model that these runs, newest first, were registered in. It had `name`, unless renamed."""
        model = cls.read(client, name)
        if model.refusal or model.holds(run_ids):
            return model
        others = (cls.read(client, other) for other in _possible_names(client, name, run_ids))
        return next((other for other in others if other.holds(run_ids)), model)

    def holds(self, run_ids: Collection[str]) -> bool:
        return not self.is_foreign and not {version.run_id for version in self.versions}.isdisjoint(run_ids)


def _search_versions(client: MlflowClient, where: str) -> list[ModelVersion]:
    return list(every_page(partial(client.search_model_versions, where)))


def _possible_names(client: MlflowClient, former_name: str, run_ids: Sequence[str]) -> Iterator[str]:
    try:
        with refusals(client):
            for run_id in run_ids[:_NEWEST_RUNS_TRIED]:
                versions = _search_versions(client, f"run_id = '{run_id}'")
                yield from (version.name for version in versions if version.run_id == run_id)
        return
    except RegistryRefusal:
        pass
    # Unity Catalog searches versions by name only, and a model that is renamed there stays in its schema.
    schema = former_name.rpartition(".")[0] if is_unity_catalog(client) else ""
    try:
        with refusals(client):
            models = list(every_page(client.search_registered_models))
    except RegistryRefusal:
        return
    yield from (model.name for model in models if model.name.startswith(schema))
