"""Studies and page actions that the report's tests share."""

import numpy as np
import pandas as pd

from sl_tracker.report.analysis_charts import charts_of
from sl_tracker.report.html_page import render_page

# Chromium otherwise calls home as it starts.
CHROMIUM_FLAGS = [
    f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")
]
DRAWS = 100
TARGET = 2e17
AWKWARD_NAMES = (
    "</script><img src=x onerror=\"document.title='ran'\">",
    '=HYPERLINK("a","b")',
    "$\\frac{$ it's <b>bold</b> &amp; {{ 7 * 7 }}",
    "[link](#x) **bold** 模型",
)


def grid(sizes=6, budgets=5, noise=0.003, seed=0):
    """Trunks with branches, on a law like Chinchilla's."""
    params = np.repeat(np.geomspace(2e7, 6e8, sizes).round(), budgets)
    tokens = np.tile(np.geomspace(5e8, 2e10, budgets).round(), sizes)
    scatter = np.exp(np.random.default_rng(seed).normal(0, noise, len(params)))
    loss = (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * scatter
    runs = [f"trunk-{index // budgets}" for index in range(len(params))]
    return pd.DataFrame({"run": runs, "params": params, "tokens": tokens, "loss": loss})


def two_recipes(first, second):
    """Two studies on one grid, of which the second has lower losses."""
    better = grid(seed=1).assign(study=second, loss=lambda rows: 0.98 * rows["loss"])
    return pd.concat([grid().assign(study=first), better], ignore_index=True)


def scored():
    """A study with a plain score, one at chance, one of five steps, one on two scales, and pass@k."""
    points, rng = grid(), np.random.default_rng(1)
    skill = 1 / (1 + np.exp(2.5 * (points["loss"] - 3.1)))
    noise = rng.normal(0, 0.004, (3, len(points)))
    scores = {
        "acc_easy": 0.25 + 0.7 * skill + noise[0],
        "acc_hard": 0.25 + noise[1],
        "exact_match@5": (0.2 + 0.75 * skill + noise[2]) ** 5,
        "acc_mixed": (0.25 + 0.7 * skill) * np.resize([1, 100], len(points)),
    }
    return points.assign(**scores, **{f"pass@{k}": (0.4 * skill) ** k**-0.4 for k in (1, 4, 16, 64)})


def html_of(analysis):
    return render_page(analysis, charts_of(analysis))


def complaints_of(context):
    """Collects (address, text) of every console error or warning, and of every uncaught exception."""
    found = []
    context.on("weberror", lambda failure: found.append(("", str(failure.error))))
    context.on(
        "console",
        lambda message: (
            message.type in ("error", "warning", "trace")
            and found.append((message.location["url"], message.text))
        ),
    )
    return found


def tile(frame, name):
    return frame.inner_text(f"#lab-{name} strong")


def click_point(page, frame, chart, index):
    dot = frame.locator(f"[data-figure={chart}] .point").nth(index)
    dot.evaluate("dot => dot.scrollIntoView({block: 'center'})")
    # Plotly takes the pointer on a layer above the dots.
    dot.hover(force=True)
    frame.wait_for_selector(f"[data-figure={chart}] .hovertext")
    page.mouse.down()
    page.mouse.up()
    frame.wait_for_selector("#card")
