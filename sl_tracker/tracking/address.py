"""Decides which store to talk to, and tells whether two addresses name the same one. Loads no MLflow."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from sl_tracker.credentials import escape_credentials, public_uri, without_masked_fields

_RELATIVE_FOLDER = re.compile(r"(?:file:|(?!databricks))([^/:][^:]*)")
_DEFAULT_PORTS = {"http": 80, "https": 443, "postgresql": 5432, "mysql": 3306, "mssql": 1433}
_FIRST_MLFLOW_WITH_SQLITE_DEFAULT = (3, 7)


def resolve_uri(tracking_uri: str | None) -> str:
    """The store that MLflow would use, named so that it is the same from any folder.

    The result still holds the credentials; `public_uri` gives the form to print or to save.
    """
    uri = os.fspath(tracking_uri or configured_uri() or _default_uri())
    if folder := _RELATIVE_FOLDER.fullmatch(uri):
        return Path(folder[1]).absolute().as_uri()
    path = uri.removeprefix("sqlite:///")
    return escape_credentials(uri) if path in (uri, ":memory:") else f"sqlite:///{Path(path).absolute()}"


def configured_uri() -> str:
    """The address from `mlflow.set_tracking_uri` or MLFLOW_TRACKING_URI, or "" if there is none."""
    # Importing MLflow takes seconds and starts a telemetry thread that draws from the global `random`.
    mlflow = sys.modules.get("mlflow")
    if mlflow and mlflow.is_tracking_uri_set():
        return str(mlflow.get_tracking_uri())
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def _default_uri() -> str:
    """MLflow's own rule, applied here so that the answer does not depend on whether MLflow is loaded."""
    has_runs = any(file.parent.name.isdigit() for file in Path("mlruns").glob("*/meta.yaml"))
    try:
        installed = metadata.version("mlflow")
    except metadata.PackageNotFoundError:
        installed = metadata.version("mlflow-skinny")
    version = tuple(map(int, re.findall(r"\d+", installed)[:2]))
    return "mlruns" if has_runs or version < _FIRST_MLFLOW_WITH_SQLITE_DEFAULT else "sqlite:///mlflow.db"


def same_store(first: str, second: str) -> bool:
    """Whether two resolved addresses differ only in credentials, database driver or spelling."""
    return _canonical(first) == _canonical(second)


def _canonical(uri: str) -> tuple[object, ...]:
    base, _, query = without_masked_fields(public_uri(uri)).partition("?")
    scheme, _, rest = (f"file://{base}" if base.startswith("/") else base).partition("://")
    scheme = scheme.partition("+")[0].lower()
    host, _, path = rest.partition("/")
    if port := _DEFAULT_PORTS.get(scheme):
        host = host.lower().removesuffix(f":{port}")
    fields = sorted(field for field in parse_qsl(query) if field[0] != "user")
    return scheme, host, unquote(path).rstrip("/"), fields


def with_credentials(saved_uri: str) -> str:
    """The address to connect to for a store that was saved without its credentials.

    MLFLOW_TRACKING_URI lends its credentials if it names the same store. It never changes the store.
    """
    configured = configured_uri()
    if configured and same_store(resolve_uri(public_uri(configured)), saved_uri):
        return resolve_uri(configured)
    return without_masked_fields(public_uri(saved_uri))


def is_on_disk(uri: str) -> bool:
    """Whether a resolved address names a SQLite file or a folder, and not a server."""
    return uri.startswith(("sqlite:", "file:", "/"))


def needs_global_uri(uri: str) -> bool:
    """SageMaker's plugin signs and routes each request by MLflow's global address, not the client's."""
    return uri.startswith("arn:")
