"""What can be told from code without running it: whose it is, and which names it uses."""

import dis
import inspect
import sys
import sysconfig
from enum import Enum, auto
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_OURS = ("sl_tracker.callbacks", "sl_tracker.tracking")
_FRAMEWORKS = frozenset(
    {"torch", "numpy", "scipy", "pandas", "lightning", "pytorch_lightning", "transformers", "accelerate"}
)
_BY_COMPUTED_NAME = frozenset({"getattr", "setattr", "hasattr", "delattr"})
_WHOLE_NAMESPACE = frozenset({"vars", "__dict__", "globals"})


class Author(Enum):
    USER = auto()  # the code is read, and every name in it is followed
    LIBRARY = auto()  # the code is read for the variables of its own module
    FRAMEWORK = auto()  # Python itself, or a library that is known to keep its state in its objects
    SL_TRACKER = auto()


class Names(NamedTuple):
    variables: frozenset[str]  # globals
    mentioned: frozenset[str]  # variables, attributes, and texts that may be the names of attributes
    computes_names: bool  # whether it reaches attributes by names that are not written in it
    assigns_outside: bool  # whether it has a `global` or a `nonlocal` variable that it assigns to
    imports: frozenset[str]  # modules that it imports as it runs, with dots in front if they are relative


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    variables = {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}
    mentioned = {
        *(part for name in code.co_names for part in name.split(".")),
        *code.co_freevars,
        *(text for text in code.co_consts if type(text) is str),
    }
    computes = not _WHOLE_NAMESPACE.isdisjoint(code.co_names) or any(
        each.opname == "LOAD_GLOBAL" and each.argval in _BY_COMPUTED_NAME and not _names_it(instructions[at:])
        for at, each in enumerate(instructions)
    )
    assigns = any(
        each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in instructions
    )
    # An import's level and its list of names are loaded just before it.
    imports = {
        "." * instructions[at - 2].argval + each.argval
        for at, each in enumerate(instructions)
        if each.opname == "IMPORT_NAME"
    }
    for inner in (names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        variables |= inner.variables
        mentioned |= inner.mentioned
        imports |= inner.imports
        computes |= inner.computes_names
        assigns |= inner.assigns_outside
    return Names(frozenset(variables), frozenset(mentioned), computes, assigns, frozenset(imports))


def _names_it(call: list[dis.Instruction]) -> bool:
    """Whether a call such as `getattr(self.config, "name", None)` has the name written out."""
    rest = [each for each in call[1:12] if each.opname not in ("LOAD_ATTR", "PUSH_NULL")]
    formats = any(each.opname.startswith(("FORMAT_", "BINARY_OP")) for each in rest[2:4])
    return len(rest) > 1 and type(rest[1].argval) is str and rest[1].opname == "LOAD_CONST" and not formats


def package_of(function: Any) -> str:
    """The top-level package that defines a function, under any decorators."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(inspect.unwrap(function), "__module__", None) or "").partition(".")[0]


@cache
def author_of(module: str | None, own_packages: frozenset[str]) -> Author:
    """The user's code is that which is not installed, or is installed in one of the user's own packages."""
    module = module or ""
    package = module.partition(".")[0]
    if module.startswith(_OURS):
        return Author.SL_TRACKER
    if package in _FRAMEWORKS or package == "builtins":
        return Author.FRAMEWORK
    if package == "__main__" or (package in own_packages and package not in sys.stdlib_module_names):
        return Author.USER
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        built_in = package in sys.stdlib_module_names or module in sys.modules
        return Author.FRAMEWORK if built_in else Author.USER
    if {"site-packages", "dist-packages"}.intersection(Path(file).parts):
        return Author.LIBRARY
    return Author.FRAMEWORK if Path(file).is_relative_to(sysconfig.get_path("stdlib")) else Author.USER
