import shutil

import pandas as pd
import pytest

import sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.report.folder import write_analysis
from sl_tracker.sources.reading import read_points
from tests.report.studies import CHROMIUM_FLAGS, DRAWS, TARGET, complaints_of
from tests.requirements import unavailable


@pytest.fixture(scope="session")
def ladder(ladder_csv):
    return pd.read_csv(ladder_csv)


@pytest.fixture(scope="session")
def ladder_fit(ladder):
    return sl_tracker.fit(ladder, draws=DRAWS)


@pytest.fixture(scope="session")
def ladder_analysis(ladder_fit, ladder_csv):
    curves = read_points(ladder_csv.with_name("ladder_curves.csv"))
    return Analysis(ladder_fit, budget=TARGET, curves=curves, title="ladder")


@pytest.fixture(scope="session")
def ladder_report(ladder_analysis, tmp_path_factory):
    return write_analysis(ladder_analysis, tmp_path_factory.mktemp("analysis"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def show(browser):
    """Opens a report; the test fails if the page complains or asks for anything."""
    context = browser.new_context(offline=True)
    complaints, requests = complaints_of(context), []
    context.on("request", lambda request: requests.append(request.url))

    def opened(path, width=1000, theme="light"):
        page = context.new_page()
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]", timeout=90_000)
        return page

    yield opened
    context.close()
    assert complaints == []
    assert all(url.startswith("file:") and url.endswith(".html") for url in requests)
