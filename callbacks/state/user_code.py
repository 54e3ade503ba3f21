"""What can be told from code without running it: whose it is, and which names it uses."""

import dis
import inspect
import sys
import sysconfig
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_OURS = ("sl_tracker.callbacks", "sl_tracker.tracking")
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "builtins"}


class Names(NamedTuple):
    variables: frozenset[str]  # globals
    used: frozenset[str]  # variables of any kind, and attributes
    texts: frozenset[str]  # which may be keys


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    variables = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    used = {*code.co_names, *code.co_freevars}
    texts = {each for each in code.co_consts if isinstance(each, str)}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            variables |= names_in(inner).variables
            used |= names_in(inner).used
            texts |= names_in(inner).texts
    return Names(frozenset(variables), frozenset(used), frozenset(texts))


def package_of(function: Any) -> str:
    """The top-level package that defines a function, under any decorators."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(inspect.unwrap(function), "__module__", None) or "").partition(".")[0]


@cache
def is_users(module: str | None, packages: frozenset[str]) -> bool:
    """Code that is not installed, or that is installed in one of the user's own `packages`."""
    package = (module or "").partition(".")[0]
    if package in _FRAMEWORKS or is_ours(module):
        return False
    if package in packages or package == "__main__":
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        return package not in sys.stdlib_module_names and module not in sys.modules
    path = Path(file)
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not installed and not path.is_relative_to(sysconfig.get_path("stdlib"))


def is_ours(module: str | None) -> bool:
    return (module or "").startswith(_OURS)
