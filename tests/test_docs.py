"""Runs each page's Python blocks and `$ sl-tracker` lines, in order, in an empty folder."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker.laws.forms import LAWS
from tests.test_structure import FUNCTIONS, METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(python|console)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def training_code():
    """The names that the README's snippet takes from its reader. Each step stands for 4M tokens."""
    import torch

    torch.manual_seed(0)
    model, symbols = torch.nn.Embedding(8, 8), torch.arange(8)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def validation_loss(batch=symbols):
        return torch.nn.functional.cross_entropy(model(batch), batch)

    def train_step(batch):
        validation_loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    code = {
        "model": model,
        "optimizer": optimizer,
        "train_step": train_step,
        "validation_loss": validation_loss,
    }
    return code | {"batch_size": 2000, "context": 2000, "batches": [symbols.clone() for _ in range(100)]}


def test_the_readme_trains_three_points_and_its_commands_run(store, cli, ladder_csv, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    run_snippets(PAGES[0], cli, ladder_csv, training_code())
    points = store.points().sort_values("tokens")
    assert points[["tokens", "left_out"]].to_numpy().tolist() == [[1e8, ""], [2e8, ""], [4e8, ""]]
    assert points["loss"].is_monotonic_decreasing


@each_page([page for page in PAGES[1:] if BLOCK.search(page.read_text())])
def test_snippets_run(page, cli, ladder_csv, monkeypatch):
    monkeypatch.setattr("sl_tracker.laws.forms.LAWS", dict(LAWS))
    run_snippets(page, cli, ladder_csv, {"__name__": "__main__"})


def run_snippets(page, cli, ladder_csv, names):
    shutil.copy(ladder_csv, "ladder.csv")
    shutil.copy(ladder_csv.with_name("ladder_curves.csv"), ".")
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(text, str(page), "exec"), names)
            continue
        for line in re.findall(r"^\$ sl-tracker (.*)", text.replace("\\\n", " "), re.MULTILINE):
            result = cli(*shlex.split(line, comments=True))
            assert result.code == 0, f"{line}\n{result.err}"


@each_page(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_examples_in_docstrings_run(ladder_csv, store, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.setattr("sl_tracker.laws.forms.LAWS", dict(LAWS))
    monkeypatch.setattr("sl_tracker.report.png.write_png", lambda *_: None)
    table = pd.read_csv(shutil.copy(ladder_csv, "ladder.csv"))
    shutil.copy(ladder_csv.with_name("ladder_curves.csv"), ".")
    table.head(20).to_csv("some.csv", index=False)
    assert cli("import", "some.csv", "--experiment", "ladder").code == 0
    pd.concat([table.assign(study="old"), table.assign(study="new")]).to_csv("recipes.csv", index=False)
    scores = {f"pass@{k}": np.exp(-3 * table["loss"] * k**-0.35) for k in (1, 4, 16)}
    fit = sl_tracker.fit(table.assign(accuracy=0.25 + 0.7 / (1 + np.exp(5 * table["loss"] - 3.5)), **scores))
    given = {
        "fit": fit,
        "curve": sl_tracker.fit_score(fit, "accuracy"),
        "sampling": sl_tracker.fit_sampling(fit),
    }
    for call in FUNCTIONS + METHODS:
        examples = doctest.DocTestParser().get_examples(call.__doc__)
        assert examples, call
        exec("".join(example.source for example in examples), {"sl_tracker": sl_tracker, **given})
