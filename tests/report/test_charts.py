import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.watch import Watch
from sl_tracker.points.curves import check_curves
from sl_tracker.points.sizes import format_size
from sl_tracker.report.analysis_charts import charts_of
from sl_tracker.report.chart import Axis, Dots, Line, Note, plain_tick, power_of_ten
from sl_tracker.report.plotly_figures import MOST_DRAWN, Cards
from tests.report.studies import DRAWS, grid, html_of


@pytest.fixture(scope="module")
def charts(ladder_analysis):
    return charts_of(ladder_analysis)


def layer(chart, label):
    return next(each for each in chart.legend if each.label.startswith(label))


@given(st.floats(-3, 25), st.floats(0, 12), st.sampled_from([plain_tick, format_size, power_of_ten]))
def test_any_range_gets_a_few_ticks_that_read_differently(start, decades, text):
    axis = Axis.around("", [10**start, 10 ** (start + decades)], text=text)
    ticks = axis.ticks()
    assert 2 <= len(ticks) <= 11
    assert len(set(ticks.values())) == len(ticks)
    assert all(axis.low <= value <= axis.high for value in ticks)


def test_no_dot_falls_outside_its_chart(charts):
    for chart in charts.values():
        for dots in (each for each in chart.layers if isinstance(each, Dots)):
            places = np.append(chart.x.position(dots.x), chart.y.position(dots.y))
            assert ((places > 0) & (places < 1)).all(), chart.title


def test_the_forecast_is_the_fits_own(charts, ladder_fit):
    line, area = layer(charts["forecast"], "Best loss"), layer(charts["forecast"], "95%")
    ridge = ladder_fit.ridge(line.x)
    assert list(line.y) == pytest.approx(list(ridge["loss"]))
    assert list(area.y) == pytest.approx([*ridge["low"], *ridge["high"][::-1]])


def test_a_contours_label_is_the_loss_there(charts, ladder_fit):
    notes = [each for each in charts["surface"].layers if isinstance(each, Note)]
    assert len(notes) >= 4
    losses = ladder_fit.predict([note.x for note in notes], [note.y for note in notes])["loss"]
    assert list(losses) == pytest.approx([float(note.text) for note in notes], rel=1e-3)


def test_the_target_valley_bottoms_out_at_the_recommendation(charts, ladder_analysis):
    valley = layer(charts["isoflop"], "Target")
    assert valley.x[valley.y.argmin()] == pytest.approx(ladder_analysis.optimum.params, rel=0.07)


def test_an_isoflop_study_is_drawn_at_its_own_budgets():
    flops, params = np.repeat([1e18, 3e18, 1e19, 6e19], 6), np.tile(np.geomspace(3e7, 1e9, 6), 4)
    tokens = flops / 6 / params
    points = pd.DataFrame(
        {"params": params, "tokens": tokens, "loss": 2 + 480 / params**0.35 + 2100 / tokens**0.37}
    )
    chart = charts_of(Analysis(sl_tracker.fit(points, draws=DRAWS)))["isoflop"]
    assert len(layer(chart, "Measured").x) == 24
    assert sum(isinstance(each, Line) and not each.label for each in chart.layers) == 4


def test_every_branch_hangs_below_its_trunk(charts):
    above, below, _ = np.reshape(layer(charts["trunks"], "Gain").y, (-1, 3)).T
    assert len(below) == 45
    assert (below < above).all()


def test_a_running_trunk_is_shown_against_its_band(ladder_fit, ladder_csv):
    table = pd.read_csv(ladder_csv.with_name("ladder_curves.csv")).query("phase != 'cosine'")
    is_largest = table["params"] == table["params"].max()
    table = table[~is_largest | ((table["phase"] == "trunk") & (table["tokens"] < 1e8))]
    table.loc[is_largest & (table["tokens"] > 4e7), "loss"] *= 1.1
    curves = check_curves(table.assign(running=is_largest, name=table["run"], run_id=table["run"]))
    curves["plan"] = "1:0.00175 9830:0.00175 12288:0"
    watch = Watch.of(curves, ladder_fit.points, None, set(curves["run_id"]))
    analysis = Analysis(ladder_fit, watch=watch.table, watch_ahead=watch.futures)
    charts = charts_of(analysis)
    assert min(layer(charts["on_track_1"], "Off track").x) > 4e7
    assert max(layer(charts["on_track_1"], "Still to come").x) == 12288 * 16384
    assert re.search("Running now.*d384.*off track", html_of(analysis), re.DOTALL)


def test_of_too_many_points_the_largest_and_the_worst_are_drawn():
    rows = pd.DataFrame({"flops": np.arange(10_000.0), "error": np.r_[0.001, -0.5, np.full(9998, 0.001)]})
    drawn = Cards.drawn(rows)
    assert drawn.sum() == MOST_DRAWN
    assert drawn[1]
    assert drawn[-100:].all()


@pytest.mark.parametrize(
    ("points", "settings", "flops"),
    [
        pytest.param(grid(2, 3), {}, None, id="fewest points"),
        pytest.param(grid(noise=0), {"law": "chinchilla"}, None, id="no noise"),
        pytest.param(grid(noise=0.2), {}, None, id="mostly noise"),
        pytest.param(grid(7, 7)[::8], {}, None, id="one ray"),
        pytest.param(grid(6, 1), {"law": "params"}, None, id="one budget"),
        pytest.param(
            grid().assign(loss=lambda rows: 2 + 400 / rows["params"] ** 0.3), {}, None, id="flat in D"
        ),
        pytest.param(grid(), {"count": "flops_per_token"}, 1e12, id="target far below"),
        pytest.param(grid(), {}, 1e40, id="target far beyond"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_awkward_study_still_gets_a_whole_report(points, settings, flops):
    analysis = Analysis(sl_tracker.fit(points, draws=DRAWS, **settings), budget=flops)
    text = html_of(analysis).partition("<main>")[2].partition("</main>")[0]
    assert analysis.verdict.headline in text
    assert not {"nan", "inf", "nan%", "nan×"} & set(text.replace("<", " ").replace(">", " ").split())
