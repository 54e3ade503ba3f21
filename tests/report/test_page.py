"""The report as a file, in Chromium with no network."""

from io import BytesIO
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.planning.planner import plan
from sl_tracker.points.sizes import format_size, parse_size
from tests.report.studies import AWKWARD_NAMES, DRAWS, click_point, grid, html_of, tile


def test_on_a_phone_it_fits_and_every_slider_shows_the_planners_numbers(show, ladder_report, ladder_analysis):
    page = show(ladder_report, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".chart").count() == page.locator(".chart .plot-container").count() == 8
    assert page.locator("[data-figure=residuals_params] .point").count() == 45
    assert page.locator("#recommendation .facts").bounding_box()["y"] < 250
    assert tile(page, "loss") == ladder_analysis.verdict.facts[0].value

    asked = {}
    for slider, place, field in [
        ("budget", "1", "flops"),
        ("served", "0.5", "served_tokens"),
        ("worth", "0.3", "quality"),
        ("size", "0.5", "params"),
    ]:
        charts = page.inner_html("#lab-valley .scatterlayer"), page.inner_html("#lab-ridge .scatterlayer")
        page.fill(f"[name={slider}]", place)
        asked[field] = page.input_value(f"[name={field}]")
        answer = plan(ladder_analysis.fit, **asked)
        assert float(tile(page, "loss")) == pytest.approx(answer.loss, abs=1e-4)
        assert parse_size(tile(page, "run")) == pytest.approx(answer.tokens, rel=0.006)
        assert float(tile(page, "price").rstrip("%")) == pytest.approx(100 * answer.wasted, abs=0.06)
        assert tile(page, "size") == format_size(answer.params)
        assert page.inner_html("#lab-valley .scatterlayer") != charts[0]
        assert page.inner_html("#lab-ridge .scatterlayer") != charts[1]

    page.fill("[name=budget]", "-3")
    assert "No allowed model fits" in page.inner_text("#lab-problem")
    page.click("#lab-reset")
    assert not page.is_visible("#lab-problem")
    assert tile(page, "price") == "0.0%"


def test_names_stay_text_on_the_page(show, tmp_path):
    html, _, metric, _ = AWKWARD_NAMES
    points = grid(4, 4).rename(columns={"loss": metric})
    points = points.assign(run=sorted(AWKWARD_NAMES * 4), study=html, run_id=html, experiment_id="1")
    points["left_out"] = [*[""] * 15, html]
    fit = sl_tracker.fit(points, metric=metric, draws=DRAWS)
    alerts = [Diagnostic("drift", True, html, metric)]
    analysis = Analysis(fit, alerts=alerts, title=html, ui=MlflowUi("https://mlflow.example/team"))
    (tmp_path / "report.html").write_text(html_of(analysis), encoding="utf-8")

    page = show(tmp_path / "report.html")
    assert page.title().startswith(html)
    assert page.locator("img").count() == 0
    assert html in page.inner_text(".warnings")
    assert html in page.inner_text("#left-out")
    assert page.text_content("[data-figure=forecast] .ytitle").startswith(f"L, {metric[:30]}")
    # In two charts, because two quick clicks in one are a double click.
    for chart, index in (("surface", 0), ("trunks", 5)):
        click_point(page, page, chart, index)
        name = points["run"][index]
        assert page.text_content("#card-name") == name
        assert page.text_content(f"[data-figure={chart}] .hovertext").startswith(name[:35])
        assert page.get_attribute("#card a", "href").startswith(
            "https://mlflow.example/team/#/experiments/1/runs/%3C"
        )
        page.keyboard.press("Escape")
    assert page.locator("img").count() == 0


# Gives the labels of every axis, each with the edges of its box.
_TICKS = """() => [...document.querySelectorAll(".xaxislayer-above, .yaxislayer-above")].map((axis) =>
  [...axis.querySelectorAll("text")].map((label) => {
    const { left, right, top, bottom } = label.getBoundingClientRect();
    return { text: label.textContent, left, right, top, bottom };
  }))"""
_DRAWN_TO_FIT = """() => [...document.querySelectorAll(".chart")].every(
  (chart) => +chart.querySelector("svg").getAttribute("width") === chart.clientWidth)"""


def readable_ticks(page):
    axes = page.evaluate(_TICKS)
    for labels in axes:
        assert len({label["text"] for label in labels}) == len(labels) >= 2, labels
        for one, other in pairwise(labels):
            assert one["right"] < other["left"] or other["bottom"] < one["top"], labels
    return [[label["text"] for label in labels] for labels in axes]


def test_ticks_stay_readable_when_a_chart_is_zoomed_or_a_phone_is_turned(show, ladder_report):
    page = show(ladder_report, width=800)
    for width in (340, 800):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(_DRAWN_TO_FIT)
        whole = readable_ticks(page)
        assert page.evaluate("document.documentElement.scrollWidth") == width

    plot = page.locator("[data-figure=residuals_params] .nsewdrag")
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box = plot.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 3
    seen = [whole]
    for _ in range(2):
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 60, y + 40, steps=4)
        page.mouse.up()
        # Two drags any closer together would count as a double click.
        page.wait_for_timeout(600)
        seen.append(readable_ticks(page))
        assert sum(now != before for now, before in zip(*seen[-2:], strict=True)) == 2
    page.mouse.dblclick(x, y)
    page.wait_for_timeout(600)
    assert readable_ticks(page) == whole


def test_the_theme_follows_the_system_and_the_switch_with_its_charts(show, ladder_report):
    page = show(ladder_report, theme="dark")

    def is_dark():
        """Judge by the pixels of the page, of a chart and of the lab."""
        shots = [page.locator(part).first.screenshot() for part in ("h1", ".chart", "#lab-valley", "form")]
        greys = [Image.open(BytesIO(shot)).convert("L") for shot in shots]
        assert all(np.ptp(np.asarray(grey)) > 150 for grey in greys)
        (dark,) = {np.median(grey) < 128 for grey in greys}
        return dark

    assert is_dark()
    page.emulate_media(color_scheme="light")
    page.wait_for_selector("[data-theme=light]")
    assert not is_dark()
    page.get_by_role("button", name="Dark theme").click()
    assert is_dark()
