"""Runs each page's Python blocks and `$ sl-tracker` lines, in order, in an empty folder."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from sl_tracker.laws.forms import LAWS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(python|console)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page([page for page in PAGES if BLOCK.search(page.read_text())])
def test_snippets_run(page, cli, ladder_csv, monkeypatch):
    shutil.copy(ladder_csv, "ladder.csv")
    monkeypatch.setattr("sl_tracker.laws.forms.LAWS", dict(LAWS))
    names = {"__name__": "__main__"}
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
