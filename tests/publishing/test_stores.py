"""One suite over SQLite, a server with basic auth and proxied artifacts, and PostgreSQL.

`make test` runs it again with the oldest MLflow supported.
"""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp
from threading import Barrier, get_ident

import mlflow
import pandas as pd
import pytest
from sqlalchemy import Engine, MetaData, create_engine, event

import sl_tracker
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.tracking import importer, many_points
from sl_tracker.tracking.mlflow_internals import artifact_repository
from sl_tracker.tracking.publishing import publisher
from sl_tracker.tracking.publishing.publisher import finish_publication
from sl_tracker.tracking.reading.experiments import Experiments
from sl_tracker.tracking.reading.lineage import Lineage
from tests.publishing import jobs
from tests.publishing.ladders import SIZES, Trunk, analysis_ids, current, log_ladder, true_loss
from tests.real_stores import PASSWORD


def download(store, run_id):
    return Path(
        artifact_repository(store.client, store.client.get_run(run_id)).download_artifacts(
            "", mkdtemp(dir=".")
        )
    )


def training_data(store):
    return [run.to_dictionary() for run in store.runs() if run.data.tags["sl.kind"] != "analysis"]


def test_the_life_of_a_study(any_store, refit):
    store = any_store
    log_ladder(store, SIZES[:1])
    waiting = refit(store)
    assert (waiting.code, waiting.json["status"], analysis_ids(store)) == (0, "too few points", [])

    log_ladder(store, SIZES[1:4])
    first, again = refit(store), refit(store)
    assert (first.code, again.code, again.json["status"]) == (0, 0, "unchanged")
    assert analysis_ids(store) == [first.json["run_id"]] == [current(store)]

    Trunk(store, SIZES[4]).branch().end()
    before = training_data(store)
    second = refit(store)
    assert second.code == 0
    assert analysis_ids(store) == [first.json["run_id"], current(store)]
    assert training_data(store) == before

    folder = download(store, current(store))
    entries = json.loads((folder / "ledger.json").read_text())["entries"]
    assert [(entry["analysis_id"], entry["inside"]) for entry in entries] == [
        (first.json["run_id"], True)
    ] * 4
    written = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    said = second.out + second.err + again.out + str(store.runs("analysis"))
    assert not any(PASSWORD.encode() in text for text in [*written, said.encode()])


def test_the_current_model_loads_and_takes_integers(any_store, quick, monkeypatch):
    log_ladder(any_store)
    fit = sl_tracker.analyze(any_store.experiment, tracking_uri=any_store.uri, draws=100).fit
    monkeypatch.setenv("MLFLOW_TRACKING_URI", any_store.uri)
    model = mlflow.pyfunc.load_model(f"models:/{any_store.experiment}-law@current")
    runs = pd.DataFrame({"params": [2_000_000_000, 70_000_000], "tokens": [10_000_000_000, 3_000_000_000]})
    forecast = model.predict(runs)
    pd.testing.assert_frame_equal(forecast, fit.predict(runs["params"], runs["tokens"]))
    assert forecast["loss"][0] == pytest.approx(true_loss(2e9, 1e10), rel=0.01)


def test_jobs_that_race_publish_one_analysis(any_store, tmp_path):
    log_ladder(any_store)
    barrier = jobs.CONTEXT.Barrier(3)
    racers = [jobs.start(any_store, tmp_path, barrier=barrier) for _ in range(3)]
    assert [jobs.finish(job) for job in racers] == [0, 0, 0]
    versions = any_store.client.search_model_versions(f"name = '{any_store.experiment}-law'")
    assert analysis_ids(any_store) == [version.run_id for version in versions] == [current(any_store)]


def test_imported_points_are_analyzed_with_a_whole_report(guarded_store, cli, ladder_csv):
    where = ("--experiment", guarded_store.experiment, "--tracking-uri", guarded_store.uri)
    pd.read_csv(ladder_csv).query("params > 5e5 and tokens > 2e7").to_csv("some.csv", index=False)
    assert cli("import", "some.csv", *where).code == 0
    result = cli("fit", *where, "--draws", 100, "--json")
    folder = download(guarded_store, result.json["run_id"])
    assert sl_tracker.Fit.load(folder / "fit.json").coefficients == result.json["coefficients"]
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    assert files >= {f"tables/{name}.csv" for name in ("points", "optimum_by_budget", "extrapolations")}
    figures = ("surface", "isoflop", "residuals_params", "residuals_tokens", "forecast")
    assert files >= {f"figures/{name}.png" for name in figures}
    assert PASSWORD not in (folder / "report.html").read_text() + result.out


def test_a_wrong_password_is_exit_1_and_is_not_shown(guarded_store, cli):
    wrong = uuid.uuid4().hex
    result = cli("refit", "--experiment", "any", "--tracking-uri", guarded_store.uri.replace(PASSWORD, wrong))
    assert (result.code, "refused the credentials" in result.err) == (1, True)
    assert wrong not in result.out + result.err


def test_jobs_can_finish_one_publication_at_the_same_instant(postgres_store, quick, monkeypatch):
    """Each first write of a tag or an alias is an insert, and the database refuses all but one."""
    store, jobs_at_once = postgres_store, 4
    log_ladder(store, SIZES[:4])
    with monkeypatch.context() as patch:
        patch.setattr(publisher, "finish_publication", lambda _, series, __: (series, ""))
        run_id = sl_tracker.analyze(store.experiment, tracking_uri=store.uri, draws=100).run_id
    lineage = Lineage(Experiments.read(store.experiment, store.uri, None, False), AnalysisOptions())
    series, barrier = lineage.series_of(""), Barrier(jobs_at_once)
    met = set()

    def insert_together(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT INTO experiment_tags") and get_ident() not in met:
            met.add(get_ident())
            barrier.wait(60)

    event.listen(Engine, "before_cursor_execute", insert_together)
    try:
        with ThreadPoolExecutor(jobs_at_once) as pool:
            list(pool.map(lambda _: finish_publication(store.client, series, lineage), range(jobs_at_once)))
    finally:
        event.remove(Engine, "before_cursor_execute", insert_together)
    assert current(store) == run_id


def database_rows(store, experiment):
    """All that any table holds about the experiment's runs, with each run's random id masked."""
    engine, schema = create_engine(store.uri), MetaData()
    ids = {run.info.run_id: run.data.tags["sl.id"] for run in store.runs(experiment=experiment)}
    with engine.connect() as connection:
        schema.reflect(connection)
        found = [
            (
                table.name,
                ids[row["run_uuid"]],
                repr({**row, "experiment_id": 0}).replace(row["run_uuid"], "id"),
            )
            for table in schema.tables.values()
            if "run_uuid" in table.columns
            for row in connection.execute(table.select()).mappings()
            if row["run_uuid"] in ids
        ]
    engine.dispose()
    return sorted(found)


@pytest.mark.parametrize("database", ["store", "postgres_store"])
def test_an_import_in_bulk_leaves_the_rows_that_the_public_calls_do(request, database, monkeypatch, tmp_path):
    store = request.getfixturevalue(database)
    table = pd.DataFrame({"params": [1e7, 2e7, 4e7], "tokens": 1e9, "loss": [3.1, float("inf"), 2.9]})
    table = table.assign(
        status=["ok", "ok", "crashed"], note=["it's \0 é", "", "x" * 9000], **{"pass@8": 0.0}
    )
    monkeypatch.setattr(importer, "time_ns", lambda: 10**18)
    bulk, public = f"{store.experiment} in bulk", f"{store.experiment} by calls"
    for name in (bulk, public):
        store.client.create_experiment(name, str(tmp_path / "files"))

    with monkeypatch.context() as patch:
        patch.delattr(mlflow.MlflowClient, "create_run")
        importer.import_points(table, bulk, tracking_uri=store.uri)
    monkeypatch.setattr(many_points, "inserts_runs", lambda client: False)
    importer.import_points(table, public, tracking_uri=store.uri)

    written = database_rows(store, bulk)
    assert written == database_rows(store, public)
    assert {name for name, *_ in written} == {"runs", "tags", "params", "metrics", "latest_metrics"}
