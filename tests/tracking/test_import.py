import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from sl_tracker.sources.reading import read_points
from sl_tracker.tracking.importer import import_points
from tests.flaky_proxy import FlakyProxy
from tests.stores import Store

TABLE = """run,N,D,Val Loss,lr,pass@8,holdout,note
a,10M,1B,3.1234567890123457,0.001,0.25,False,=1+1
a,10M,2B,3.0,0.001,,False,<b>it's</b>
b,20M,1B,2.9,0.001,0.5,True,
c,20M,1B,2.95,0.01,0.4,False,
d,40M,1B,,0.001,,False,crashed
"""


@pytest.fixture
def table(tmp_path):
    (tmp_path / "runs.csv").write_text(TABLE)
    return tmp_path / "runs.csv"


def run_import(cli, store, file, *words):
    return cli(
        "import", file, "--experiment", store.experiment, "--tracking-uri", store.uri, "--json", *words
    )


def counts(result):
    return [result.json[name] for name in ("added", "updated", "unchanged")]


def test_a_table_reads_back_from_mlflow_as_it_reads_from_the_file(cli, served_store, table):
    assert counts(run_import(cli, served_store, table)) == [5, 0, 0]

    expected = read_points(table).replace({"note": {"": None}})
    pd.testing.assert_frame_equal(
        served_store.points()[list(expected)].fillna({"note": ""}),
        expected.fillna({"note": ""}),
        check_dtype=False,
    )
    assert expected["left_out"].ne("").tolist() == [False, False, False, True, True]


def test_importing_again_adds_only_what_is_new_in_any_order(cli, store, table):
    run_import(cli, store, table)
    header, *lines = TABLE.splitlines()
    table.write_text(
        "\n".join([header, "e,80M,1B,2.5,0.001,,False,", *reversed(lines)]).replace("0.25", "0.3")
    )

    assert counts(run_import(cli, store, table)) == [1, 1, 4]
    assert counts(run_import(cli, store, table)) == [0, 0, 6]
    assert len(store.runs()) == 6
    assert store.points()["pass@8"][0] == 0.3


def test_a_better_setting_imported_later_takes_the_place_of_the_earlier_best(store):
    for lr, loss in ((0.01, 3.0), (0.001, 2.9)):
        row = pd.DataFrame({"run": [str(lr)], "params": 1e7, "tokens": 1e9, "loss": loss, "lr": lr})
        import_points(row, store.experiment, tracking_uri=store.uri)

    assert store.points().query("left_out == ''")["loss"].tolist() == [2.9]


def test_rows_are_not_said_to_lose_a_sweep_when_the_experiment_has_others(store):
    sweep = rows([3.0, 2.9], lr=[0.01, 0.001])
    first = import_points(sweep, "ladder", tracking_uri=store.uri)
    second = import_points(sweep.assign(params=2e7), "ladder", tracking_uri=store.uri)

    assert (sum(first.left_out.values()), second.left_out) == (1, {})


def test_corrected_and_deleted_rows_are_pointed_out(cli, store, table):
    run_import(cli, store, table)
    store.client.delete_run(store.runs()[0].info.run_id)
    table.write_text(TABLE.replace("2.9,", "2.8,"))

    deleted, corrected = run_import(cli, store, table).json["notes"]

    assert "deleted stay out" in deleted
    assert "another loss: 1" in corrected


def test_a_study_is_given_to_rows_that_name_none(cli, store, table):
    run_import(cli, store, table, "--study", "c4")
    assert set(store.points()["study"]) == {"c4"}


@pytest.mark.parametrize(
    "text", [TABLE + "e,80M,1B,-2,,,,\n", "run,N\na,10M\n", TABLE.replace("note", "x" * 300)]
)
def test_a_bad_table_writes_nothing(cli, store, table, text):
    table.write_text(text)

    result = run_import(cli, store, table)

    assert (result.code, result.out) == (1, "")
    assert store.client.get_experiment_by_name(store.experiment) is None


def test_two_imports_at_once_make_each_run_once(store, table):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: import_points(table, "ladder", tracking_uri=store.uri), range(2)))

    assert sorted(result.added for result in results) == [0, 5]
    assert len(store.runs()) == 5


KILLED_AMID_A_TRANSACTION = """
import os, signal, sys
from sqlalchemy import Engine, event
from sl_tracker.cli.main import main
from sl_tracker.tracking import many_points

many_points.RUNS_A_TRANSACTION, inserts = 20, []

@event.listens_for(Engine, "after_cursor_execute")
def die(connection, cursor, statement, *rest):
    if statement.startswith("INSERT INTO metrics"):
        inserts.append(statement)
        if len(inserts) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

main(sys.argv[1:])
"""


def assert_whole(store, ladder_csv):
    assert [run.info.status for run in store.runs()] == ["FINISHED"] * 45
    assert sorted(store.points()["loss"]) == sorted(read_points(ladder_csv)["loss"])


def test_an_import_that_was_killed_is_completed(cli, store, ladder_csv):
    words = ["import", ladder_csv, "--experiment", store.experiment, "--tracking-uri", store.uri]
    subprocess.run([sys.executable, "-c", KILLED_AMID_A_TRANSACTION, *words], check=False)
    assert len(store.runs()) == 20

    assert cli(*words).code == 0

    assert_whole(store, ladder_csv)


@pytest.mark.parametrize("call", ["log-batch", "runs/update"])
def test_an_import_that_a_server_cut_short_is_completed(cli, served_store, ladder_csv, call):
    def fault(request, number):
        return (400, False) if number > 30 and call in request.path else None

    with FlakyProxy(served_store.uri, fault) as proxy:
        assert run_import(cli, Store(proxy.uri, served_store.experiment), ladder_csv).code == 1
    assert {run.info.status for run in served_store.runs()} == {"FINISHED", "RUNNING"}

    assert run_import(cli, served_store, ladder_csv).code == 0

    assert_whole(served_store, ladder_csv)


def test_an_import_slows_down_for_a_server_that_limits_the_rate(cli, served_store, ladder_csv, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with FlakyProxy(served_store.uri, lambda _, number: (429, False) if number == 40 else None) as proxy:
        result = run_import(cli, Store(proxy.uri, served_store.experiment), ladder_csv)

    assert counts(result) == [45, 0, 0]
    assert_whole(served_store, ladder_csv)


def rows(losses, **columns):
    return pd.DataFrame({"params": 1e7, "tokens": 1e9, "loss": losses, **columns})


@pytest.mark.parametrize(
    ("first", "grown", "study"),
    [
        (rows([3.1, 3.2]), rows([3.1, 3.2, 3.0, 3.15]), None),
        (
            rows([3.1, 3.2], dataset="web"),
            rows([3.1, 3.2, 3.1, 3.3], dataset=["web", "Web", "code", "web"]),
            None,
        ),
        (
            rows([3.1, 3.2], dataset="web"),
            rows([3.1, 3.2, 2.0, 3.3], dataset=["web", "web", "code", "web"]),
            "a",
        ),
    ],
)
def test_a_row_is_known_though_new_rows_change_the_names_made_up_for_it(store, first, grown, study):
    results = [
        import_points(table, "ladder", tracking_uri=store.uri, study=study)
        for table in (first, grown, grown, first)
    ]

    assert [(result.added, result.updated) for result in results] == [(2, 0), (2, 0), (0, 0), (0, 0)]
    assert store.points()["study"].nunique() == read_points(grown)["study"].nunique()


def test_rows_that_version_1_told_apart_by_their_capitals_are_known(store):
    table = rows([3.1, 3.2], dataset=["FineWeb", "fineweb"])
    # Version 0.1.0 called each spelling a study.
    import_points(table.assign(study=table["dataset"]), "ladder", tracking_uri=store.uri)

    again = import_points(table, "ladder", tracking_uri=store.uri)

    assert (again.added, again.unchanged, again.notes) == (0, 2, [])


def test_equal_numbers_in_another_study_or_on_another_corpus_are_other_points(store):
    for corpus, study in (("web", None), ("code", None), ("web", "a"), ("web", "b")):
        table = rows([3.1], dataset=corpus, run="r")
        assert import_points(table, "ladder", tracking_uri=store.uri, study=study).added == 1


def test_an_installed_sagemaker_plugin_is_silent_about_other_servers(
    served_store, table, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("mlflow"), "handlers", [caplog.handler])
    assert not served_store.runs()
    assert "resolving request headers" in caplog.text
    caplog.clear()

    import_points(table, served_store.experiment, tracking_uri=served_store.uri)

    assert caplog.text == ""


def test_a_score_is_fitted_on_the_same_rows_from_mlflow_as_from_the_file(cli, store, ladder_csv):
    points = pd.read_csv(ladder_csv).iloc[:20]
    points["accuracy"] = 1 - points["loss"] / points["loss"].max()
    points.loc[7, "loss"] = None
    points.to_csv("scored.csv", index=False)
    run_import(cli, store, "scored.csv")

    ask = ("predict", "--params", "5M", "--tokens", "1B", "--metric", "accuracy", "--ceiling", 1, "--json")
    logged = cli(*ask, "--experiment", store.experiment, "--tracking-uri", store.uri)
    assert logged.json["score"] == cli(*ask, "--csv", "scored.csv").json["score"]
