"""Registries that are absent or limited, Unity Catalog, and artifact stores whose library is missing."""

import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact import artifact_repository_registry

import sl_tracker
from sl_tracker.tracking.mlflow_internals import artifact_repository
from sl_tracker.tracking.publishing import publisher
from tests.flaky_proxy import FlakyProxy
from tests.publishing.ladders import SIZES, Trunk, analysis_ids, current, log_ladder
from tests.publishing.test_identity import ledger_of, links, tag_trunks
from tests.publishing.unity_catalog import TOKEN, UnityCatalog


@pytest.fixture
def catalog(monkeypatch, tmp_path):
    with UnityCatalog() as running:
        variables = {
            "MLFLOW_REGISTRY_URI": "databricks-uc",
            "DATABRICKS_HOST": running.uri,
            "DATABRICKS_TOKEN": TOKEN,
            "DATABRICKS_CONFIG_FILE": str(tmp_path / "none"),
            # The SDK would look for other credentials and hosts.
            "MLFLOW_ENABLE_DB_SDK": "false",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield running


def test_the_life_of_a_law_in_unity_catalog(store, refit, catalog, tmp_path):
    log_ladder(store, SIZES[:4], study="Main")
    unnamed = refit(store)
    assert (unnamed.code, "--model CATALOG.SCHEMA.NAME" in unnamed.json["registry_refusal"]) == (0, True)
    named = ("--model", "ml.laws.Ladder")
    first = refit(store, *named).json
    assert (first["run_id"], first["model_uri"]) == (unnamed.json["run_id"], "models:/ml.laws.ladder-main/1")

    model = catalog.models["ml.laws.renamed"] = catalog.models.pop("ml.laws.ladder-main")
    Trunk(store, SIZES[4], study="Main").branch().end()
    second = refit(store, *named).json
    assert (second["model_uri"], len(ledger_of(store, second["run_id"]))) == ("models:/ml.laws.renamed/2", 4)
    assert (model["aliases"], refit(store, *named).json["status"]) == (
        [{"alias": "current", "version": "2"}],
        "unchanged",
    )
    assert "model" in [file.path for file in store.client.list_artifacts(second["run_id"])]

    for path, data in catalog.files.items():
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path[1:]).write_bytes(data)
    law = mlflow.pyfunc.load_model(str(tmp_path / "Models/ml/laws/renamed/2"))
    forecasts = [law.predict({"params": [size], "tokens": ["2B"]}) for size in (10**9, 1e9, "1B")]
    assert len({forecast["loss"].item() for forecast in forecasts}) == 1
    assert law.metadata.get_output_schema().input_names() == list(forecasts[0])

    tag_trunks(store, "sl.left_out", "a bug")
    assert refit(store, *named).code == 3
    assert all(each["description"].startswith("**Withdrawn") for each in (model, model["versions"][1]))


def test_a_job_without_a_model_name_does_not_displace_the_registered_law(store, refit, catalog):
    log_ladder(store, SIZES[:4])
    named = ("--model", "ml.laws.ladder")
    refit(store, *named)
    assert refit(store).json["model_uri"].startswith("runs:/")

    Trunk(store, SIZES[4]).branch().end()
    second = refit(store, *named)

    assert (second.code, second.json["model_uri"]) == (0, "models:/ml.laws.ladder/2")
    assert links(store) == [second.json["run_id"]]


def test_a_folder_is_written_whatever_the_registry(ladder, catalog, monkeypatch):
    monkeypatch.setattr("sl_tracker.report.png.write_png", lambda *_: None)
    report = sl_tracker.analyze("ladder", tracking_uri=ladder.uri, out="out", draws=50).report
    assert (Path(report).exists(), catalog.models) == (True, {})


def test_the_artifact_store_keeps_its_databricks_profile(monkeypatch):
    monkeypatch.setattr(artifact_repository_registry, "get_artifact_repository", lambda uri: uri)
    run = SimpleNamespace(info=SimpleNamespace(artifact_uri="dbfs:/databricks/mlflow-tracking/1/a"))
    client = SimpleNamespace(tracking_uri="databricks://team")
    assert artifact_repository(client, run) == "dbfs://team@databricks/databricks/mlflow-tracking/1/a"


@pytest.mark.parametrize(
    ("refused", "status", "registers"),
    [("model", 404, False), ("model-versions/create", 403, False), ("alias", 404, True)],
    ids=["absent", "read-only", "no aliases"],
)
def test_a_limited_registry_costs_only_what_it_lacks(
    served_store, refit, monkeypatch, refused, status, registers
):
    store = served_store
    log_ladder(store, SIZES[:4])
    with FlakyProxy(store.uri, lambda ask, _: (status, False) if refused in ask.path else None) as proxy:
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", proxy.uri)
        first = refit(store)
        Trunk(store, SIZES[4]).branch().end()
        second, again = refit(store), refit(store)
    assert [(each.code, each.json["current"]) for each in (first, second, again)] == [(0, False)] * 3
    assert (again.json["status"], str(status) in again.json["registry_refusal"]) == ("unchanged", True)
    assert second.json["model_uri"].startswith("models:/" if registers else "runs:/")
    assert links(store) == analysis_ids(store)[1:] == [second.json["run_id"]]
    assert store.runs("analysis")[1].data.metrics["sl/fit/ledger/inside"] > 0
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert (refit(store).json["status"], current(store)) == ("unchanged", second.json["run_id"])


def test_without_a_registry_a_slow_job_still_gives_way(store, refit, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "nothing-serves-this:")
    log_ladder(store, SIZES[:4])
    slow = publisher.create_draft

    def meanwhile(*args):
        monkeypatch.setattr(publisher, "create_draft", slow)
        Trunk(store, SIZES[4]).branch().end()
        sl_tracker.analyze("ladder", tracking_uri=store.uri, draws=100)
        return slow(*args)

    monkeypatch.setattr(publisher, "create_draft", meanwhile)
    assert refit(store).json["status"] == "unchanged"
    assert [run.data.metrics["sl/fit/points"] for run in store.runs("analysis")] == [20]


def test_an_outage_of_the_registry_is_an_error(ladder, refit, monkeypatch):
    def down(*_):
        raise MlflowException("API request failed with timeout exception")

    monkeypatch.setattr(MlflowClient, "get_registered_model", down)
    assert (refit(ladder).code, analysis_ids(ladder)) == (1, [])


def test_s3_without_boto3_is_a_message(store, refit, monkeypatch):
    for module in ("boto3", "botocore"):
        for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
            monkeypatch.setitem(sys.modules, name, None)
    store.client.create_experiment("ladder", "s3://a-bucket/files")
    log_ladder(store, SIZES[:4])
    result = refit(store)
    assert (result.code, "pip install boto3" in result.err, "Traceback" in result.err) == (1, True, False)
    assert analysis_ids(store) == []
