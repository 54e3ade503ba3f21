"""Which store to talk to, and how to name it without its password. Loads no MLflow."""

import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote

_USER_INFO = re.compile(r"(?<=://)[^/\s:@]*(?::\S*)?@")
_SECRET_FIELD = re.compile(r"(?i)([?&;][\w.-]*(?:password|pwd|secret|token|key|sig|signature)=)[^\s&;'\"]+")
_SECRET_VARIABLE = re.compile(r"(MLFLOW|DATABRICKS)_\w*(PASSWORD|TOKEN|SECRET)")
_RELATIVE_FOLDER = re.compile(r"(?:file:|(?!databricks))([^/:][^:]*)")
# Anything shorter would match ordinary words.
_SHORTEST_SECRET = 6


def resolve_uri(tracking_uri: str | None) -> str:
    """The store that MLflow would use, named so that it is the same from any folder."""
    uri = os.fspath(tracking_uri or _default_uri())
    if folder := _RELATIVE_FOLDER.fullmatch(uri):
        return Path(folder[1]).absolute().as_uri()
    path = uri.removeprefix("sqlite:///")
    return uri if path in (uri, ":memory:") else f"sqlite:///{Path(path).absolute()}"


def _default_uri() -> str:
    # Importing MLflow takes seconds and starts a telemetry thread that draws from the global `random`.
    if mlflow := sys.modules.get("mlflow"):
        return str(mlflow.get_tracking_uri())
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


def public_uri(uri: str) -> str:
    """The address without credentials. For a server it still works with MLflow's own variables."""
    return _SECRET_FIELD.sub(r"\1***", _USER_INFO.sub("", uri))


def redact(text: str, uri: str = "") -> str:
    """Text without credentials: those in any address, in `uri`, and in MLflow's variables."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)]
    if user_info := _USER_INFO.search(uri):
        password = user_info[0][:-1].partition(":")[2]
        secrets += [password, unquote(password)]
    text = public_uri(text)
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
