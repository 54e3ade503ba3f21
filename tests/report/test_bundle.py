import re
import subprocess
import sys
from html import unescape

import matplotlib
import pandas as pd
import pytest
from PIL import Image

import sl_tracker
from sl_tracker import Fit, InputError
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.fitting import estimate
from sl_tracker.planning.request import PlanRequest
from sl_tracker.points.table import unescape_formula
from sl_tracker.report import png
from sl_tracker.report.analysis_charts import charts_of
from sl_tracker.report.folder import write_analysis
from sl_tracker.report.png import write_png
from sl_tracker.sources import tables
from tests.report.studies import AWKWARD_NAMES, DRAWS, TARGET, grid, html_of


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*.*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def small_analysis():
    """A law in one variable, the quickest to write, with awkward text wherever a user can put it."""
    metric = AWKWARD_NAMES[2]
    points = grid(4, 1).rename(columns={"loss": metric}).assign(run=AWKWARD_NAMES, study=AWKWARD_NAMES[1])
    return Analysis(sl_tracker.fit(points, law="params", metric=metric, draws=DRAWS))


def test_the_folder_holds_the_fit_the_tables_the_figures_and_the_report(ladder_report, ladder_fit):
    folder = ladder_report.parent
    tables = ["points", "optimum_by_budget", "extrapolations", "backtests", "next_runs"]
    figures = ["forecast", "surface", "isoflop", "residuals_params", "residuals_tokens", "trunks"]
    assert set(contents(folder)) == {
        "fit.json",
        "report.html",
        *(f"tables/{name}.csv" for name in tables),
        *(f"figures/{name}.png" for name in figures),
    }
    assert Fit.load(folder / "fit.json").coefficients == ladder_fit.coefficients
    for name in figures:
        with Image.open(folder / "figures" / f"{name}.png") as image:
            assert image.size == (1320, 920)
            assert len(image.getcolors(1 << 24)) > 500


def test_the_tables_hold_the_fits_own_numbers(ladder_report, ladder_fit):
    points, budgets, beyond = (
        pd.read_csv(ladder_report.parent / "tables" / f"{name}.csv")
        for name in ("points", "optimum_by_budget", "extrapolations")
    )
    assert list(points["residual"]) == pytest.approx(list(ladder_fit.residuals["error"]))
    assert budgets.set_index("flops").loc[TARGET, "params"] == pytest.approx(
        ladder_fit.optimum(TARGET).params
    )
    assert list(beyond["high"]) == pytest.approx(
        list(ladder_fit.predict(beyond["params"], beyond["tokens"])["high"])
    )
    assert beyond["reach_params"].max() == pytest.approx(100)


def test_the_sections_come_in_order_and_only_with_data(ladder_report):
    assert re.findall(r'<section id="([\w-]+)"', ladder_report.read_text(encoding="utf-8")) == [
        *("recommendation", "backtests", "surface", "isoflop", "residuals", "trunks"),
        *("left-out", "changes", "next-runs", "lab", "plans"),
    ]


def test_a_point_left_out_is_listed_with_its_reason_and_no_residual():
    points = grid().assign(left_out=["bad node", *[""] * 29])
    analysis = Analysis(sl_tracker.fit(points, draws=DRAWS))
    assert list(analysis.tables["points"]["residual"].isna()) == [True, *[False] * 29]
    assert re.search(r'id="left-out".*trunk-0.*bad node.*id="changes"', html_of(analysis), re.DOTALL)


def test_names_stay_text_in_figures_and_tables(small_analysis, tmp_path):
    write_analysis(small_analysis, tmp_path / "new" / "folder")
    table = pd.read_csv(tmp_path / "new" / "folder" / "tables" / "points.csv")
    assert not table["run"].str.startswith("=").any()
    assert not table["study"].str.startswith("=").any()
    assert tuple(table["run"].map(unescape_formula)) == AWKWARD_NAMES


def test_a_second_analysis_replaces_the_first_and_keeps_the_users_files(small_analysis, tmp_path):
    for name in ("figures/surface.png", "tables/optimum_by_budget.csv", "figures/mine.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"old")
    write_analysis(small_analysis, tmp_path)
    assert {name for name, held in contents(tmp_path).items() if held == b"old"} == {
        "figures/mine.png",
        "notes.txt",
    }


def test_a_failure_midway_leaves_the_folder_as_it_was(small_analysis, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(png, "write_png", full_disk)
    (tmp_path / "fit.json").write_bytes(b"old")
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(InputError, match="No space left"):
            write_analysis(small_analysis, folder)
    assert [path.name for path in tmp_path.iterdir()] == ["fit.json"]
    assert (tmp_path / "fit.json").read_bytes() == b"old"


def test_a_file_in_the_folders_place_is_refused(small_analysis, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(InputError, match="cannot write the analysis"):
        write_analysis(small_analysis, tmp_path / "out")


def test_the_users_style_neither_reaches_a_figure_nor_changes(small_analysis, tmp_path):
    chart = charts_of(small_analysis)["forecast"]
    write_png(chart, tmp_path / "plain.png")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        write_png(chart, tmp_path / "styled.png")
        assert dict.__eq__(matplotlib.rcParams, before)
    assert (tmp_path / "styled.png").read_bytes() == (tmp_path / "plain.png").read_bytes()


def test_drawing_chooses_no_backend():
    script = """
import sys, sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.report.folder import write_analysis
import pandas as pd
points = pd.DataFrame({"params": [1e6, 1e7, 1e8, 1e9], "tokens": 1e10, "loss": [4, 3.2, 2.7, 2.4]})
write_analysis(Analysis(sl_tracker.fit(points, law="params", draws=20)), "out")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ten_thousand_long_named_points_make_a_page_under_8_mb():
    points = grid(100, 100)
    ids = [f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}" for number in range(len(points))]
    points = points.assign(run_id=ids, experiment_id="1", name=[text * 10 for text in ids])
    page = html_of(Analysis(sl_tracker.fit(points, draws=20)))
    assert len(page.encode()) < 8e6
    assert "Charts here draw 1,000 points" in page


def test_a_table_is_read_once_and_fitted_once_on_its_way_to_the_report(cli, ladder_csv, monkeypatch):
    calls = []

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or real(*args))

    count(tables, "find_columns")
    count(PlanRequest, "parse")
    count(estimate, "Estimate")
    monkeypatch.setattr(png, "write_png", lambda *_: None)
    assert cli("fit", "--csv", ladder_csv, "--draws", 20, "--out", "analysis").code == 0
    assert calls == ["parse", "find_columns", "Estimate"]


def text_of(page, section):
    """Give the words of one section of a page."""
    markup = re.search(f'<section id="{section}">(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(unescape(re.sub("<[^>]+>", " ", markup)).split())


def test_the_first_screen_leads_with_a_failure_and_names_the_constraints_and_columns():
    points = grid(noise=0.2).rename(columns={"params": "n_params", "loss": "val_loss"})
    analysis = Analysis(sl_tracker.fit(points, draws=DRAWS), request=PlanRequest(max_params=1e8, quality=0.5))
    page, verdict = html_of(analysis), analysis.verdict
    text = text_of(page, "recommendation")
    assert "failed its checks" in verdict.caveat
    assert f"{verdict.caveat} {verdict.headline} {verdict.given} Failed its checks" in text
    assert "at most 100M parameters" in verdict.given
    places = [text.index(found.finding) for found in verdict.warnings]
    assert places == sorted(places)
    assert "N from 'n_params'" in text
    assert "loss from 'val_loss'" in text
    assert verdict.caveat in text_of(page, "lab")


def test_a_law_in_compute_forecasts_no_sizes():
    page = html_of(Analysis(sl_tracker.fit(grid(), law="flops", draws=DRAWS)))
    assert "FLOPs L In compute Reach in C" in text_of(page, "plans")
    assert not re.search(r"\b[ND]\b|\d[kMBT]\b", text_of(page, "plans"))


def test_where_higher_is_better_the_tables_hold_the_metric():
    points = grid().assign(accuracy=lambda rows: 1 - rows["loss"] / 20).drop(columns="loss")
    analysis = Analysis(sl_tracker.fit(points, metric="accuracy", ceiling=1, draws=DRAWS))
    assert list(analysis.tables["points"]["accuracy"]) == pytest.approx(list(points["accuracy"]))
    assert "loss" not in analysis.tables["points"]
    page = html_of(analysis)
    assert "D accuracy In compute Reach in C" in text_of(page, "plans")
    assert f" {analysis.verdict.facts[0].value} " in text_of(page, "plans")
    assert any(f"{value:.4f}" in text_of(page, "residuals") for value in points["accuracy"])
