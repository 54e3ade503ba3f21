import pytest

from sl_tracker.tracking.publishing import publisher
from tests.publishing.ladders import without_drawing


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(publisher, "write_analysis", without_drawing)


@pytest.fixture
def refit(cli, quick):
    """Runs `sl-tracker refit --json` on a store."""

    def run(store, *words):
        where = ("--experiment", store.experiment, "--tracking-uri", store.uri)
        return cli("refit", *where, "--draws", 100, "--json", *words)

    return run
