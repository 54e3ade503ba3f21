import json
import os
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sl_tracker.errors import InputError
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool import upload
from sl_tracker.tracking.spool.files import Appender
from sl_tracker.tracking.spool.recorder import Recorder
from tests.stores import free_port

HEADER = spool.Header("abc123", "sqlite:///unused.db", "ladder", "", "", "small", True, 1)
NUMBERS = st.dictionaries(st.text(max_size=8), st.floats(allow_nan=False), max_size=4)
TEXTS = st.dictionaries(st.text(max_size=8), st.text(max_size=8), max_size=3)


def record(kind, **fields):
    return st.fixed_dictionaries({"kind": st.just(kind), "time": st.integers(0, 2**50), **fields})


STEP = st.integers(0, 2**40)
RECORDS = st.lists(
    record("metrics", step=STEP, metrics=NUMBERS)
    | record("facts", facts=TEXTS)
    | record("point", step=STEP, budget=STEP, metrics=NUMBERS, facts=TEXTS, problem=st.text(max_size=8)),
    max_size=8,
)


def written(folder, records, header=HEADER):
    appender = Appender(spool.new_file(Path(folder), header.trunk), header)
    for one in records:
        appender.append([one])
    appender.append([])
    return appender.path


def metrics(step):
    return {"kind": "metrics", "time": step, "step": step, "metrics": {"loss": 1.0}}


END = {"kind": "end", "time": 9, "failed": False}


@given(RECORDS, st.data())
def test_a_file_cut_at_any_byte_gives_its_whole_records_and_goes_on_from_there(records, data):
    with tempfile.TemporaryDirectory() as folder:
        path = written(folder, records)
        whole = path.read_bytes()
        cut = whole[: data.draw(st.integers(0, len(whole)))]
        path.write_bytes(cut)
        before = list(spool.read_records(path))
        assert spool.read_header(path) == (HEADER if b"\n" in cut else None)
        assert [one for one, _ in before] == records[: max(cut.count(b"\n") - 1, 0)]

        path.write_bytes(whole)
        after = list(spool.read_records(path, before[-1][1] if before else 0))
        assert [one for one, _ in before + after] == records


@given(RECORDS.filter(bool), st.data())
def test_any_bytes_in_place_of_a_line_cost_that_line_alone(records, data):
    junk = st.binary(max_size=20) | st.sampled_from([b"[]", b'{"kind":"point"}', b'{"kind":[]}', b"\0" * 9])
    with tempfile.TemporaryDirectory() as folder:
        path = written(folder, records)
        lines = path.read_bytes().split(b"\n")
        index = data.draw(st.integers(0, len(records) - 1))
        lines[index + 1] = data.draw(junk).replace(b"\n", b"")
        path.write_bytes(b"\n".join(lines))
        assert [one for one, _ in spool.read_records(path)] == [*records[:index], None, *records[index + 1 :]]


@given(RECORDS)
def test_batches_keep_every_record_in_order_and_send_only_metrics_together(records):
    batches = list(upload.batches((one, position) for position, one in enumerate(records)))
    assert [one for batch, _, _ in batches for one in batch] == records
    for batch, _, position in batches:
        assert batch[-1] is records[position]
        assert len(batch) == 1 or {one["kind"] for one in batch} == {"metrics"}


@pytest.mark.parametrize("damage", [(b'"step":2', b"\0\0\0"), (b'"time":2', b'"time":-2')])
def test_sync_sends_around_a_damaged_or_refused_line_and_keeps_the_file(store, cli, damage):
    path = written(spool.default_folder(), [metrics(1), metrics(2), metrics(3), END])
    path.write_bytes(path.read_bytes().replace(*damage))

    result = cli("sync", "--tracking-uri", store.uri)

    assert result.code == 1
    assert (
        f"{path.with_suffix('.damaged')} has lines that are damaged or that MLflow refuses (1)" in result.err
    )
    assert store.history(store.runs("trunk")[0], "loss") == [(1, 1.0), (3, 1.0)]
    assert cli("sync").out.startswith("Nothing to send")


@pytest.mark.parametrize(
    ("first_line", "message"),
    [({"spool": 3}, "has format 3.*upgrade"), ({"spool": 1}, "damaged in its first line"), ([], "damaged")],
)
def test_a_newer_or_headless_file_is_named_and_kept_while_others_are_sent(store, cli, first_line, message):
    good = written(spool.default_folder(), [metrics(1), END])
    bad = good.with_name("000.1-1.jsonl")
    bad.write_text(json.dumps(first_line) + "\n")
    with pytest.raises(InputError, match=message):
        spool.read_header(bad)

    result = cli("sync", "--tracking-uri", store.uri, "--json")

    assert (result.code, result.json["records"], result.json["files_left"]) == (1, 2, 1)
    assert str(bad) in result.err
    assert spool.files(good.parent) == [bad]


def test_a_file_with_no_end_is_kept_for_a_week_and_a_lost_bookmark_doubles_nothing(store, cli):
    path = written(spool.default_folder(), [metrics(1), metrics(2)])
    sent = [cli("sync", "--tracking-uri", store.uri, "--json").json["records"] for _ in range(2)]
    path.with_suffix(".sent").write_text("{")
    os.utime(path, (0, 0))
    sent.append(cli("sync", "--tracking-uri", store.uri, "--json").json["records"])

    assert sent == [2, 0, 2]
    assert store.history(store.runs("trunk")[0], "loss") == [(1, 1.0), (2, 1.0)]
    assert list(path.parent.iterdir()) == []


def test_the_variable_moves_no_run_that_has_begun_in_another_store(store, cli, monkeypatch, tmp_path):
    path = written(spool.default_folder(), [metrics(1)])
    cli("sync", "--tracking-uri", store.uri)
    with path.open("ab") as file:
        file.write(spool.encode(metrics(2)))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other.db")

    assert cli("sync").code == 0
    assert len(store.history(store.runs("trunk")[0], "loss")) == 2
    assert not (tmp_path / "other.db").exists()


def test_the_late_spool_of_a_failed_attempt_does_not_reopen_or_fail_a_finished_run(store, cli):
    later = spool.Header(**vars(HEADER) | {"time": 100})
    for header, end in ((later, END | {"time": 200}), (HEADER, END | {"failed": True})):
        written(spool.default_folder(), [metrics(1), end], header)
        cli("sync", "--tracking-uri", store.uri)

    assert [run.info.status for run in store.runs()] == ["FINISHED"]


def test_a_folder_that_is_not_there_is_an_error(cli):
    result = cli("sync", "--spool", "typo")
    assert (result.code, result.err) == (1, "sl-tracker: the spool 'typo' is not a folder\n")


def test_records_are_not_kept_in_memory_while_the_server_is_away(monkeypatch):
    monkeypatch.setattr("sl_tracker.tracking.spool.writer.CLOSE_SECONDS", 0)
    recorder = Recorder(experiment="ladder", tracking_uri=f"http://127.0.0.1:{free_port()}")
    tracemalloc.start()
    for step in range(30_000):
        recorder.log(step, {"loss": 1.0})
    recorder.state_dict()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    recorder.close()

    [path] = spool.files(spool.default_folder())
    assert path.read_bytes().count(b'"metrics":{') == 30_000
    assert kept < 30_000 * 8
    path.unlink()
