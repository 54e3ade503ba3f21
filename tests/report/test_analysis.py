import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import Fit, InputError
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.changes import changes_since
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.intervals import describe_in_compute
from sl_tracker.planning.planner import plan
from sl_tracker.planning.request import PlanRequest
from sl_tracker.points.sizes import format_size
from tests.report.studies import DRAWS, TARGET, grid


def fitted(points, **settings):
    return sl_tracker.fit(points, draws=DRAWS, **settings)


def test_the_verdict_gives_the_fits_own_optimum(ladder_fit, ladder_analysis):
    best, verdict = ladder_fit.optimum(TARGET), ladder_analysis.verdict
    assert vars(ladder_analysis.optimum) == pytest.approx(vars(best))
    size, tokens = format_size(best.params), format_size(best.tokens)
    assert verdict.headline == f"With 2e17 FLOPs, train {size} parameters on {tokens} tokens."
    ends = f"{best.low:.4f} to {best.high:.4f}, {describe_in_compute(best.compute_low, best.compute_high)}"
    assert verdict.lines[0] == f"Forecast loss: {best.loss:.4f} (95%: {ends})."
    assert f"{format_size(best.params_low)} to {format_size(best.params_high)}" in verdict.lines[1]
    assert verdict.lines[2].startswith("Reach: 8.4×")
    assert f"{ladder_fit.holdout_error:.1%}" in verdict.lines[3]


def test_the_default_target_is_round_and_about_ten_times_the_largest_run(ladder_fit):
    assert ladder_fit.sample.flops.max() == pytest.approx(2.4e16, rel=0.02)
    assert Analysis(ladder_fit).flops == 2e17


def test_a_bet_is_named_and_serious_warnings_come_first(ladder_fit):
    alert = Diagnostic("off track", True, "It left the band.", "Look.")
    far = Analysis(ladder_fit, budget=1e22, alerts=[alert]).verdict
    assert far.warnings[0] == alert
    assert far.urgent[-1].name == "bet"
    assert "the largest N" in far.urgent[-1].finding
    assert "Warning: It left the band. Look." in str(far)
    assert "bet" not in [found.name for found in Analysis(ladder_fit, budget=5e15).verdict.warnings]


def test_constraints_change_the_recommendation_and_not_the_optimum(ladder_fit, ladder_analysis):
    capped = Analysis(ladder_fit, budget=TARGET, request=PlanRequest(max_params=1e7, served_tokens=2e9))
    assert capped.verdict.headline.startswith("With 2e17 FLOPs, train 10M parameters")
    assert "FLOPs for serving" in capped.verdict.headline
    # Serving costs a third as much as training does, so training gets 2.26B / (2.26B + 2B / 3) of the budget.
    assert "spending 1.54e17 FLOPs on training" in capped.verdict.headline
    assert capped.optimum == ladder_analysis.optimum


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"flops": -1}, "flops"),
        ({"flops": float("nan")}, "flops"),
        ({"plan": {"loss": 2.5, "match": [1e7, 1e9]}}, "one goal"),
        ({"plan": {"colour": 1}}, "colour"),
    ],
)
def test_a_bad_request_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        AnalysisOptions.parse(FitSettings(), **given)


def test_a_law_without_points_is_refused():
    with pytest.raises(InputError, match="fitted to points"):
        Analysis(Fit.published("besiroglu"))


@pytest.mark.parametrize(
    ("law", "unit"), [("params", "parameters"), ("tokens", "tokens"), ("flops", "FLOPs")]
)
def test_a_law_in_one_variable_forecasts_along_it_and_recommends_nothing(law, unit):
    fit = fitted(grid(), law=law)
    analysis = Analysis(fit, budget=10 * fit.sample.flops.max())
    assert analysis.optimum is analysis.plans is None
    assert f"{unit}, expect loss" in analysis.verdict.headline
    assert getattr(analysis.run, f"reach_{law}") == pytest.approx(10)


def test_where_higher_is_better_the_verdict_gives_the_metric_itself():
    points = grid().assign(accuracy=lambda rows: 1 - rows["loss"] / 5)
    analysis = Analysis(fitted(points, metric="accuracy", ceiling=1))
    run = vars(analysis.run)
    expected = f"{1 - run['loss']:.4f} (95%: {1 - run['high']:.4f} to {1 - run['low']:.4f}"
    worth = describe_in_compute(run["compute_low"], run["compute_high"])
    assert analysis.verdict.lines[0] == f"Forecast accuracy: {expected}, {worth})."


def test_the_count_and_the_unit_in_use_are_named(ladder):
    analysis = Analysis(fitted(ladder.assign(unit="images"), count="non_embedding_params"))
    assert "non-embedding parameters" in analysis.verdict.headline
    assert analysis.verdict.headline.endswith(" images.")


def test_the_serving_table_agrees_with_the_planner(ladder_fit, ladder_analysis):
    table, run = ladder_analysis.plans.serving, ladder_analysis.run
    assert (np.diff(table["params"]) < 0).all()
    last = table.iloc[-1]
    answer = plan(ladder_fit, match=(run.params, run.tokens), served_tokens=last["served_tokens"])
    names = ["params", "params_low", "params_high", "tokens"]
    assert list(last[names]) == pytest.approx([getattr(answer, name) for name in names], rel=1e-3)


def test_limited_data_is_planned_only_where_the_corpus_would_run_out(ladder):
    fit = fitted(ladder.assign(unique_tokens=3e8))
    assert Analysis(fit, budget=1e18).plans.limited_data.epochs > 1
    assert Analysis(fit, budget=1e15).plans.limited_data is None


def test_changes_name_each_point_that_came_went_or_moved():
    points = grid()
    later = points.drop(index=0)
    later.loc[7, "loss"] *= 1.01
    before, now = fitted(points[:-2]), fitted(later)
    changes = changes_since(before, now, 1e21)
    found = {how: list(rows["tokens"]) for how, rows in changes.points.groupby("change")}
    tokens = points["tokens"]
    assert found == {"added": list(tokens[-2:]), "changed": [tokens[7]], "removed": [tokens[0]]}
    assert "2 points added" in changes.summary
    sizes = changes.quantities.set_index("quantity").loc["Best size", ["before", "now"]]
    assert list(sizes) == [format_size(fit.optimum(1e21).params) for fit in (before, now)]


def test_a_repeated_or_renumbered_row_is_counted_once():
    points = grid().drop(columns="run")
    changes = changes_since(fitted(points), fitted(pd.concat([points[-1:], points])), 1e21)
    assert list(changes.points["change"]) == ["added"]


def test_fits_of_different_counts_are_not_compared(ladder, ladder_fit):
    changes = changes_since(ladder_fit, fitted(ladder, count="non_embedding_params"), TARGET)
    assert "do not compare" in changes.summary
    assert changes.quantities.empty


def test_a_link_keeps_the_servers_prefix_and_quotes_ids():
    url = MlflowUi("https://ml.example/team/").run_url("1", 'a/"b', "report.html")
    path = "experiments/1/runs/a%2F%22b/artifacts/report.html"
    assert url == f"https://ml.example/team/#/{path}?workflowType=machine_learning"
    assert MlflowUi("", "team a").run_url("1", "b").endswith("=machine_learning&workspace=team%20a")
