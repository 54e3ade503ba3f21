"""The overview of several studies, as a file in Chromium."""

from pathlib import Path

import pandas as pd

import sl_tracker
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.report.overview import ListedStudy, render_overview
from tests.report.studies import AWKWARD_NAMES, DRAWS, grid, two_recipes


def test_the_folders_overview_gives_compares_answer_and_opens_each_report(show, cli, tmp_path):
    points, out = two_recipes("base", AWKWARD_NAMES[0]), tmp_path / "out"
    pd.concat([points, grid(1, 2).assign(study="stray")]).to_csv(tmp_path / "runs.csv", index=False)
    flags = ["--draws", DRAWS, "--flops", 1e21, "--max-params", "1B", "--out", out]
    assert str(out / "overview.html") in cli("fit", "--csv", tmp_path / "runs.csv", *flags).out

    page = show(out / "overview.html", width=360, theme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("img").count() == 0
    for table, flops in zip(page.locator("table").all(), (1e21, 7.2e19), strict=True):
        row = sl_tracker.compare(points, flops=flops, draws=DRAWS).table.iloc[0]
        cells = [" ".join(text.split()) for text in table.locator("td").all_inner_texts()]
        assert cells[0] == "base"
        assert cells[1].startswith(row["verdict"])
        assert cells[2] == "{multiplier:.3g}× {multiplier_low:.3g} to {multiplier_high:.3g}".format(**row)
    awkward, base, stray = page.locator("article").all_inner_texts()
    assert all("at most 1B parameters" in text and "1B parameters on" in text for text in (awkward, base))
    assert "No law" in stray
    page.get_by_role("link", name=AWKWARD_NAMES[0]).click()
    page.wait_for_selector("#lab")
    assert AWKWARD_NAMES[0] in page.inner_text(".eyebrow")

    cli("fit", "--csv", tmp_path / "runs.csv", "--study", "base", *flags)
    assert not (out / "overview.html").exists()


def test_studies_that_do_not_compare_are_still_listed_with_the_reason():
    fits = {name: sl_tracker.fit(grid().assign(validation_set=name), draws=DRAWS) for name in ("c4", "pile")}
    studies = [ListedStudy(name, fit, f"{name}/report.html", ["It drifted."]) for name, fit in fits.items()]
    page = render_overview(studies, AnalysisOptions(), "")
    assert "different validation sets" in page
    assert "Multiplier" not in page
    assert 'href="pile/report.html"' in page
    assert "Needs a look: 2 of 2" in page


def test_four_runs_are_compared_at_every_scale_in_a_folder_and_in_mlflow(show, cli, store, tmp_path):
    points = two_recipes("base", "new").iloc[[*range(30), 36, 38, 46, 48]]
    points.to_csv("runs.csv", index=False)
    cli("fit", "--csv", "runs.csv", "--draws", DRAWS, "--out", "out")
    page = show(tmp_path / "out" / "overview.html", width=360)
    answer = sl_tracker.compare(points, draws=DRAWS)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.inner_text("#by-scale h3") == "new: better"
    assert page.inner_text("#by-scale figcaption") == answer.explain("new")
    for line, row in zip(page.locator("#by-scale li").all(), answer.table.itertuples(), strict=True):
        assert f"{row.multiplier:.3g}× {row.multiplier_low:.3g} to" in line.inner_text()

    for rows, shown in ((points, "4 of 4"), (two_recipes("base", "new").iloc[[47]], "5 of 5")):
        rows.to_csv("runs.csv", index=False)
        cli("import", "runs.csv", "--experiment", "recipes", "--tracking-uri", store.uri)
        outcomes = sl_tracker.analyze("recipes", tracking_uri=store.uri, draws=DRAWS)
        assert f"new is ahead in {shown}" in Path(outcomes.overview).read_text()
