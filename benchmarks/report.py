"""Time to analyze a fit and write its report, the report's size, and how fast it responds in Chromium."""

import shutil
import tempfile
import time
import uuid
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

import sl_tracker
from benchmarks.fit_speed import simulated_study
from benchmarks.timing import print_table, seconds
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.report.folder import write_analysis
from tests.report.studies import CHROMIUM_FLAGS

# Milliseconds from a slider's move to the next painted frame, averaged over a sweep.
_SWEEP = """async () => {
  const slider = document.querySelector("[name=budget]"), started = performance.now();
  slider.scrollIntoView();
  for (let step = 0; step < 20; step++) {
    slider.value = step / 10;
    slider.dispatchEvent(new Event("input", {bubbles: true}));
    await new Promise(requestAnimationFrame);
  }
  return (performance.now() - started) / 20;
}"""


def measure(count: int, browser: Browser, folder: Path) -> list[str]:
    ids = [uuid.uuid4().hex for _ in range(count)]
    fit = sl_tracker.fit(simulated_study(count).assign(run_id=ids, name=ids, experiment_id="1"))
    writing = seconds(lambda: write_analysis(Analysis(fit), folder), repeats=2)
    report, page = folder / "report.html", browser.new_page()
    started = time.perf_counter()
    page.goto(report.as_uri())
    page.wait_for_selector("body[data-ready]")
    drawing, moving = time.perf_counter() - started, page.evaluate(_SWEEP)
    page.close()
    return [
        f"{count:,}",
        f"{writing:.1f}",
        f"{report.stat().st_size / 1e6:.1f}",
        f"{drawing:.1f}",
        f"{moving:.0f}",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        rows = [measure(count, browser, Path(folder)) for count in (50, 1000, 10_000)]
    print_table(
        ["Points", "Analyze and write (s)", "Report (MB)", "All charts drawn (s)", "Slider (ms)"], rows
    )


if __name__ == "__main__":
    main()
