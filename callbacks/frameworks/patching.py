"""Tools to change a framework's objects for a while, and to ask which of its hooks the user wrote."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

# The callbacks of these packages are known, so only the hooks that come from elsewhere need to be found.
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "mlflow", "sl_tracker")


@contextmanager
def swapped(owner: object, **values: Any) -> Iterator[None]:
    """Give the attributes of an object or a class other values for a while."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    _set(owner, values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            vars(owner).pop(name, None)
        _set(owner, before)


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that logs or saves."""


def users_hooks(owner: object, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named methods that the user's code defines or overrides."""
    hooks = {name: getattr(owner, name, None) for name in names}
    return {
        name: hook
        for name, hook in hooks.items()
        if callable(hook) and str(getattr(hook, "__module__", "")).partition(".")[0] not in _FRAMEWORKS
    }


def missing_internal(trainer: object, paths: Iterable[str], framework: str) -> str:
    """A sentence about the first of these attributes that the trainer lacks, or "" if it has them all."""
    for path in paths:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            return (
                f"this version of {framework} has no trainer.{path}; "
                "docs/frameworks.md lists the tested versions"
            )
    return ""


def _set(owner: object, values: dict[str, Any]) -> None:
    if isinstance(owner, type):
        for name, value in values.items():
            setattr(owner, name, value)
    else:
        # Modules and data loaders have a `__setattr__` that would register or refuse the value.
        vars(owner).update(values)
