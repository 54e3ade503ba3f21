import shutil

import pytest

from sl_tracker.tracking.publishing import publisher
from tests.publishing.ladders import log_ladder, without_drawing
from tests.stores import Store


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


@pytest.fixture(scope="session")
def ladder_database(new_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    store = Store(new_database(folder), "ladder")
    store.client.create_experiment("ladder", (folder / "artifacts").as_uri())
    log_ladder(store)
    return folder / "store.db"


@pytest.fixture
def ladder(ladder_database, tmp_path):
    """A store that already holds five trunks with four branches each."""
    return Store(f"sqlite:///{shutil.copy(ladder_database, tmp_path)}", "ladder")
