import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from sl_tracker.errors import InputError
from sl_tracker.tracking.spool.recorder import Point, Recorder
from sl_tracker.tracking.study_journal import Journal
from tests.stores import Store


def journal_of(store, study=None, tell=print):
    return Journal(store.uri, store.experiment, study, tell)


def append_five(store, name):
    journal = journal_of(store)
    for number in range(5):
        while not journal.append({"by": name, "number": number, "after": len(journal.entries)}):
            pass
    return journal.run_id


def assert_one_journal(store, pool):
    run_ids = set(pool.map(append_five, [store] * 4, "abcd"))
    journal = journal_of(store)
    assert run_ids == {journal.run_id}
    assert [entry["after"] for entry in journal.entries] == list(range(20))
    assert len({(entry["by"], entry["number"]) for entry in journal.entries}) == 20


@pytest.mark.parametrize("kind", ["served_store", "postgres_store"])
def test_drivers_that_start_together_share_one_journal(kind, request, monkeypatch):
    # `connect` lends these to the environment for a while, which threads would take from each other.
    for name, value in {"TIMEOUT": "120", "MAX_RETRIES": "2", "BACKOFF_FACTOR": "1"}.items():
        monkeypatch.setenv(f"MLFLOW_HTTP_REQUEST_{name}", value)
    with ThreadPoolExecutor(4) as pool:
        assert_one_journal(request.getfixturevalue(kind), pool)


@pytest.mark.parametrize("place", ["sqlite:///{}/new/store.db", "file://{}/mlruns"])
def test_processes_that_find_no_store_make_one_between_them(place, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_one_journal(Store(place.format(tmp_path), "ladder"), pool)


def test_each_study_has_its_own_journal_and_a_deleted_one_starts_anew(store):
    first, other = journal_of(store), journal_of(store, "it's another")
    assert first.append({"event": "halt"})
    assert (journal_of(store).entries, journal_of(store, "it's another").run_id) == (
        first.entries,
        other.run_id,
    )
    assert other.entries == []

    store.client.delete_run(first.run_id)

    with pytest.raises(InputError, match="has been deleted"):
        first.read()
    assert journal_of(store).entries == []
    assert journal_of(store).trunk_of("job") != first.trunk_of("job")


def test_a_journal_of_a_newer_version_is_refused(store):
    store.client.set_tag(journal_of(store).run_id, "sl.journal_version", "2")
    with pytest.raises(InputError, match="upgrade sl-tracker"):
        journal_of(store)


def test_the_studys_marks_come_and_go_and_a_users_stay(store):
    journal = journal_of(store)
    recorder = Recorder(experiment=store.experiment, tracking_uri=store.uri, trunk=journal.trunk_of("job"))
    for budget in (100, 200, 400):
        recorder.point(Point(budget, budget, 1000, budget, 6000 * budget, 3 - budget / 1000))
    recorder.close()
    store.client.set_tag(journal.points_of("job")[400].run_id, "sl.left_out", "a bad node")

    def reasons():
        return (
            store.points().sort_values("tokens")["left_out"].str.removeprefix("tagged sl.left_out: ").tolist()
        )

    journal.mark_left_out(["job"], {("job", 100): "too fast", ("job", 400): "too fast"})
    assert reasons() == ["by the study, too fast", "", "a bad node"]
    journal.mark_left_out(["job"], {})
    assert reasons() == ["", "", "a bad node"]


def test_the_journal_waits_out_an_outage(served_store, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    told = []
    journal = journal_of(served_store, tell=lambda text: (told.append(text), server.start()))
    server.kill()

    assert journal.append({"event": "halt"})

    assert len(told) == 1 and "cannot be reached" in told[0]
    assert journal_of(served_store).entries == [{"event": "halt"}]
