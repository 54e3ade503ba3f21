"""When refit acts, and what its exit code says."""

import json
import math
from pathlib import Path

import pytest
from mlflow import MlflowClient

import sl_tracker
from sl_tracker.tracking.reading import tracked_study
from tests.publishing.ladders import (
    BUDGETS,
    EVALUATIONS,
    SIZES,
    Trunk,
    analysis_ids,
    current,
    log_ladder,
    true_loss,
)


def names(result):
    return [warning["name"] for warning in result.json["warnings"] if warning["serious"]]


def artifact(store, run_id, name):
    return Path(store.client.get_run(run_id).info.artifact_uri.removeprefix("file://"), name)


def test_what_does_not_feed_the_law_changes_nothing(ladder, refit):
    trunks = [run.info for run in ladder.runs("trunk")]
    refit(ladder)
    ladder.client.set_tag(trunks[0].run_id, "mlflow.note.content", "a note")
    ladder.client.log_metric(trunks[0].run_id, "theirs", 1.0)
    Trunk(ladder, 5e9)
    Trunk(ladder, 5e9, study="other").branch().end()
    result = refit(ladder)
    assert (result.code, [study["status"] for study in result.json["studies"]]) == (
        0,
        ["unchanged", "too few points"],
    )
    assert "at least 2 model sizes" in result.json["studies"][1]["error"]


def test_settings_and_the_version_are_inputs(ladder, refit, monkeypatch):
    statuses = [refit(ladder, *words).json["status"] for words in ([], ["--seed", 1], ["--flops", "1e21"])]
    statuses.append(refit(ladder, "--flops", 10**21).json["status"])
    monkeypatch.setattr(tracked_study, "__version__", "99")
    statuses.append(refit(ladder, "--flops", "1e21").json["status"])
    assert statuses == ["analyzed"] * 3 + ["unchanged", "analyzed"]


def test_inputs_that_change_and_change_back_are_published_each_time(ladder, refit):
    trunk = ladder.runs("trunk")[0].info
    first = refit(ladder).json
    ladder.client.set_tag(trunk.run_id, "sl.left_out", "bad node")
    second = refit(ladder).json
    assert [row["left_out"] for row in second["left_out"]] == ["tagged sl.left_out: bad node"] * 4
    ladder.client.delete_tag(trunk.run_id, "sl.left_out")
    third = refit(ladder).json
    assert [each["points"] for each in (first, second, third)] == [20, 16, 20]
    assert (third["coefficients"], current(ladder)) == (first["coefficients"], third["run_id"])


def test_a_deleted_analysis_is_made_again_and_the_ledger_with_it(store, refit):
    log_ladder(store, SIZES[:4])
    first = refit(store).json["run_id"]
    Trunk(store, SIZES[4]).branch().end()
    store.client.delete_run(refit(store).json["run_id"])
    again = refit(store).json["run_id"]
    assert analysis_ids(store) == [first, again] == [first, current(store)]
    assert len(json.loads(artifact(store, again, "ledger.json").read_text())["entries"]) == 4


def test_a_deleted_model_is_made_again(ladder, refit):
    refit(ladder)
    ladder.client.delete_registered_model("ladder-law")
    assert refit(ladder).json["run_id"] == current(ladder) == analysis_ids(ladder)[1]
    assert refit(ladder).json["status"] == "unchanged"


def test_a_damaged_earlier_analysis_is_named_with_the_way_out(ladder, refit):
    first = refit(ladder).json["run_id"]
    artifact(ladder, first, "ledger.json").write_text("{")
    result = refit(ladder, "--seed", 1)
    assert (result.code, first in result.err, current(ladder)) == (1, True, first)
    ladder.client.delete_run(first)
    assert refit(ladder, "--seed", 1).code == 0


def test_a_fit_that_fails_its_checks_is_published_but_not_current(ladder, refit):
    good = [run.info for run in ladder.runs("trunk")]
    first = refit(ladder).json["run_id"]
    for trunk in good[1:4]:
        ladder.client.delete_run(trunk.run_id)
    result = refit(ladder)
    assert (result.code, result.json["current"], current(ladder)) == (3, False, first)
    assert ladder.runs("analysis")[-1].data.tags["sl.checks"] == "failed"
    assert (refit(ladder).code, current(ladder)) == (0, first)


def test_points_outside_their_intervals_are_drift_until_they_leave(ladder, refit):
    refit(ladder)
    odd = Trunk(ladder, 2e9).branch(factor=1.1).end()
    result = refit(ladder)
    assert (result.code, "drift of points" in names(result)) == (3, True)
    ladder.client.set_tag(ladder.runs("trunk")[0].info.run_id, "mlflow.runName", "another name")
    later = refit(ladder)
    assert (later.code, "drift of points" in names(later)) == (3, True)
    assert refit(ladder).json["caveat"] == ladder.runs("analysis")[-1].data.tags["sl.caveat"]
    ladder.client.set_tag(odd.run_id, "sl.left_out", "a bad node")
    assert names(refit(ladder)) == []
    assert ladder.runs("analysis")[-1].data.metrics["sl/fit/ledger/inside"] == 0


def test_an_optimum_that_leaves_its_interval_is_drift(ladder, refit):
    refit(ladder)
    pinned = ("--law", "chinchilla", "--pin", "alpha=0.15")
    for words in (pinned, (*pinned, "--seed", 1)):
        assert "drift of the optimum" in names(refit(ladder, *words))
    assert names(refit(ladder)) == []


def test_a_bad_study_does_not_stop_the_others(store, refit):
    for rank, params in enumerate(SIZES[:3]):
        trunk = Trunk(store, params, study="a rising loss")
        for step, tokens in enumerate(BUDGETS[:3]):
            trunk.branch([tokens], (3 + 0.1 * rank + 0.1 * step) / true_loss(params, tokens))
    log_ladder(store, study="good")
    # Sizes in millions, a loss of zero and a loss that is not a number.
    Trunk(store, 124, study="odd").branch([10]).branch([20], 0).branch([30], math.nan).end()
    result = refit(store)
    assert (result.code, [study["status"] for study in result.json["studies"]]) == (
        3,
        ["failed", "analyzed", "too few points"],
    )
    assert analysis_ids(store) == [current(store, "ladder-law.good")]


def test_a_running_trunk_is_watched_without_a_new_analysis_each_time(ladder, refit):
    refit(ladder)
    big = Trunk(ladder, 3e9, name="big")

    def after(evaluations, factor):
        big.evaluate(evaluations, factor)
        result = refit(ladder)
        return result.code, result.json["status"], [found["name"] for found in result.json["watch"]]

    assert after(EVALUATIONS[:6], 1) == (0, "unchanged", ["on track"])
    assert "On track: big" in ladder.runs("analysis")[0].data.tags["sl.watch"]
    assert after(EVALUATIONS[6:8], 1.03) == (3, "analyzed", ["off track"])
    assert "big is at loss" in ladder.runs("analysis")[1].data.tags["mlflow.note.content"]
    assert refit(ladder).code == 0
    assert after(EVALUATIONS[8:9], 1.03) == (3, "unchanged", ["off track"])
    assert after(EVALUATIONS[9:10], 1) == (0, "analyzed", ["on track"])
    assert len(analysis_ids(ladder)) == 3


def test_a_trunks_final_loss_is_forecast_beside_its_curve_and_scored_in_the_ledger(ladder, refit):
    big, budget, widths = Trunk(ladder, 3e9, name="big"), 2e10, []
    big.plan([budget])
    longer = [5e8 * step for step in range(1, 31)]
    for part in (longer[:4], longer[4:12], longer[12:13], longer[13:]):
        big.evaluate(part)
        (status,) = refit(ladder).json["watch"]
        assert (status["name"], "annealed, after 20B tokens" in status["finding"]) == ("on track", True)
        (shown,) = (run for run in ladder.runs("forecast") if run.info.lifecycle_stage == "active")
        widths.append(
            shown.data.metrics["sl/forecast/final_high"] - shown.data.metrics["sl/forecast/final_low"]
        )
    # One more evaluation is no reason for a new forecast.
    assert widths[0] > widths[1] == widths[2] > widths[3]
    curve = {
        each.step: each.value for each in ladder.client.get_metric_history(shown.info.run_id, "sl/trunk/loss")
    }
    assert (shown.info.run_name, max(curve)) == ("expected: big", 20_000)
    assert curve[10_000] == pytest.approx(1.04 * true_loss(3e9, 1e10), rel=0.005)
    assert len(ladder.points()) == len(SIZES) * len(BUDGETS) + 1

    big.branch([budget]).end()
    for _ in range(2):
        ledger = sl_tracker.analyze(ladder.experiment, tracking_uri=ladder.uri, draws=50).only.analysis.ledger
        assert ledger["tokens_so_far"].fillna(0).tolist() == [0, 2e9, 6e9, 1.5e10]
        assert ledger["inside"].all()
    assert ledger["forecast"].iloc[-1] == pytest.approx(true_loss(3e9, budget), rel=0.005)


def test_trunks_are_watched_before_there_is_a_law(store, refit):
    for params in SIZES:
        Trunk(store, params).evaluate(EVALUATIONS).end()
    Trunk(store, 3e9).evaluate(EVALUATIONS[:4], 1.2)
    result = refit(store)
    assert (result.code, result.json["status"], result.json["watch"][0]["name"]) == (
        3,
        "too few points",
        "off track",
    )


def test_an_empty_experiment_waits_and_a_missing_one_is_an_error(store, refit):
    missing = refit(store)
    assert (missing.code, "there is no experiment 'ladder'" in missing.err) == (1, True)
    store.client.create_experiment("ladder")
    assert refit(store).code == 0


def test_a_model_that_is_not_ours_is_never_touched(store, refit):
    log_ladder(store, SIZES[:3])
    store.client.create_registered_model("theirs")
    result = refit(store, "--model", "theirs")
    assert (result.code, "not a scaling law" in result.err) == (1, True)
    assert store.client.search_model_versions() == analysis_ids(store) == []


def test_a_registry_that_ignores_filters_does_not_mix_up_models(ladder, refit, monkeypatch):
    refit(ladder, "--model", "another")
    ladder.client.create_registered_model("a classifier")
    models, versions = MlflowClient.search_registered_models, MlflowClient.search_model_versions
    monkeypatch.setattr(MlflowClient, "search_registered_models", lambda client, *_, **__: models(client))
    monkeypatch.setattr(MlflowClient, "search_model_versions", lambda client, *_: versions(client))
    first, again = refit(ladder).json, refit(ladder).json
    assert (first["model_uri"], first["current"], again["status"]) == (
        "models:/ladder-law/1",
        True,
        "unchanged",
    )
