import re

import pytest

import sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.planning.request import PlanRequest
from sl_tracker.report.analysis_charts import charts_of
from sl_tracker.scores.score_curve import fit_score
from tests.report.studies import DRAWS, html_of, scored


@pytest.fixture(scope="module")
def analysis():
    return Analysis(sl_tracker.fit(scored(), draws=DRAWS))


def test_a_score_is_forecast_for_the_recommended_run(analysis):
    expected = fit_score(analysis.fit, "acc_easy").predict(analysis.run.params, analysis.run.tokens)
    found = analysis.tables["scores"].set_index("name").loc["acc_easy"]
    names = ["score", "score_low", "score_high"]
    assert list(found[names]) == pytest.approx(list(expected.iloc[0][names]))


def test_better_tokens_raise_the_score(analysis):
    better = Analysis(analysis.fit, request=PlanRequest(quality=4))
    assert better.scores.forecasts["score"][0] > analysis.scores.forecasts["score"][0]


def test_a_score_at_chance_or_on_two_scales_gets_words_and_no_number(analysis):
    rows = analysis.scores.forecasts.set_index("name").loc[["acc_hard", "acc_mixed"]]
    assert rows["score"].isna().all()
    assert "cannot be forecast yet" in rows["problem"]["acc_hard"]
    assert "percentages" in rows["problem"]["acc_mixed"]


def test_the_emergence_chart_shows_the_step_rate_under_the_jump(analysis):
    lines = {layer.label: layer.y for layer in charts_of(analysis)["emergence_1"].legend}
    assert list(lines["p^5"]) == pytest.approx(list(lines["p, the rate of one step"] ** 5))


def test_the_page_gains_a_section_for_each_kind_of_data(analysis):
    page = html_of(analysis)
    assert re.findall(r'<section id="([\w-]+)"', page)[-3:] == ["scores", "emergence", "sampling"]
    assert "acc_hard cannot be forecast yet" in page
    assert "at equal FLOPs" in page


def test_a_score_named_error_is_not_taken_for_the_residual():
    points = scored().assign(error=lambda rows: 1 - rows["acc_easy"])[["params", "tokens", "loss", "error"]]
    analysis = Analysis(sl_tracker.fit(points, draws=DRAWS))
    dots = next(layer for layer in charts_of(analysis)["score_1"].legend if layer.label == "Measured")
    assert list(dots.y) == list(analysis.tables["points"]["error"]) == list(points["error"])
