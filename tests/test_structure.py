"""Rules for the code as a whole, beside the import contracts in pyproject.toml."""

import ast
import dataclasses
import graphlib
import inspect
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import get_args, get_type_hints

import grimp
import pytest

import sl_tracker
from sl_tracker.planning.request import PlanRequest
from tests.requirements import unavailable

ROOT = Path(__file__).parents[1]
PUBLIC = [getattr(sl_tracker, name) for name in sl_tracker.__all__]
FUNCTIONS = [each for each in PUBLIC if inspect.isfunction(each)]
METHODS = [
    getattr(kind, name)
    for kind in (sl_tracker.Fit, sl_tracker.ScoreCurve, sl_tracker.Sampling)
    for name, member in vars(kind).items()
    if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, classmethod))
]
each_call = pytest.mark.parametrize("call", FUNCTIONS + METHODS, ids=lambda call: call.__qualname__)


@each_call
def test_a_public_call_documents_its_arguments_errors_and_an_example(call):
    text = inspect.getdoc(call)
    assert "Raises:" in text and "Example:" in text
    assert [name for name in inspect.signature(call).parameters if name != "self" and name not in text] == []


@each_call
def test_a_public_call_spells_out_its_keywords_and_returns_an_exported_type(call):
    kinds = [parameter.kind for parameter in inspect.signature(call).parameters.values()]
    # The keywords of add_law are the names of the user's own coefficients.
    assert inspect.Parameter.VAR_KEYWORD not in kinds or call is sl_tracker.add_law
    result = get_type_hints(call)["return"]
    assert all(
        kind in PUBLIC for kind in (result, *get_args(result)) if kind.__module__.startswith("sl_tracker")
    )


@pytest.mark.parametrize(
    ("call", "passed_inward"),
    [
        (sl_tracker.plan, PlanRequest),
        *(
            (call, sl_tracker.FitSettings)
            for call in (sl_tracker.fit, sl_tracker.compare, sl_tracker.analyze)
        ),
    ],
)
def test_keywords_have_the_defaults_of_the_object_that_carries_them(call, passed_inward):
    keywords = inspect.signature(call).parameters
    for field in dataclasses.fields(passed_inward):
        assert keywords[field.name].default == (
            None if field.default is dataclasses.MISSING else field.default
        )


def test_no_module_imports_itself_by_any_route():
    graph = grimp.build_graph("sl_tracker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "sl_tracker.callbacks.run" in graphlib.TopologicalSorter(imports).static_order()


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        re.match(r"[\w-]+", line)[0] for lines in (project["dependencies"], *extras) for line in lines
    }
    imported = set()
    for path in (*(ROOT / "sl_tracker").rglob("*.py"), *(ROOT / "callbacks").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                )
                imported |= {name.partition(".")[0] for name in names}
    owners = packages_distributions()
    assert not [
        name
        for name in imported - sys.stdlib_module_names - {"sl_tracker"}
        if not declared & {owner.lower().replace("_", "-") for owner in owners.get(name, [name])}
    ]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_program_fails_under_ci_and_is_skipped_elsewhere(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="no browser") as raised:
        unavailable("no browser")
    assert raised.type is outcome.Exception
