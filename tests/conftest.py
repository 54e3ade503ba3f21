import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from sl_tracker.cli.main import main

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Test processes run side by side; more threads each would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.stores", "tests.real_stores"]

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keep each test's files, spool and store apart from the developer's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SL_TRACKER_SPOOL", str(tmp_path / "spool"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="session")
def ladder_csv():
    return ROOT / "examples" / "data" / "ladder.csv"


@pytest.fixture(scope="session")
def published_data():
    """The folder of published studies, which belong to their authors and are not in this repository."""
    folder = Path(os.environ.get("SL_TRACKER_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "chinchilla.csv").exists():
        if "SL_TRACKER_DATA" in os.environ:
            pytest.fail(f"SL_TRACKER_DATA names {folder}, which does not hold the published studies")
        pytest.skip("the published studies are absent; set SL_TRACKER_DATA to their folder")
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command in this process; gives its exit code, its output, and the JSON with --json."""

    def run(*words):
        capsys.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        parsed = json.loads(out) if "--json" in words and out else None
        return SimpleNamespace(code=code, out=out, err=err, json=parsed)

    return run
