import argparse
import math
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from sl_tracker.demo.corpus import CONTEXT, load_corpus
from sl_tracker.demo.demo import longest_job
from tests.stores import Store, free_port

TEXT = Path(argparse.__file__)


def test_the_demo_is_a_checked_study_and_a_second_one_launches_nothing(cli, tmp_path):
    folder = tmp_path / "sl-tracker-demo"

    first = cli("demo", "--steps", 256)
    second = cli("demo", "--steps", 256, "--json")

    assert (first.code, second.code) == (0, 0), first.err
    assert "started" in first.err and "started" not in second.err
    assert "Held-out error" in first.out and "the published forecast was" in first.out
    assert f"mlflow ui --backend-store-uri sqlite:///{folder}/mlflow.db" in first.out
    assert Path(second.json["report"]).is_relative_to(folder)
    assert {path.name for path in tmp_path.iterdir()} == {folder.name}
    assert second.json["holdout_error"] < 0.05 and abs(second.json["check"]["error"]) < 0.05
    assert second.json["spent_flops"] <= second.json["budget_flops"] and not second.json["failures"]
    points = Store(second.json["tracking_uri"], second.json["experiment"]).points()
    assert points.loc[points["left_out"] == "", "params"].nunique() >= 4
    suggested = first.out.partition("Ask the law:")[2]
    assert cli(*shlex.split(suggested)[1:]).code == 0


def test_no_byte_of_the_validation_windows_is_trained_on_and_no_window_twice():
    corpus = load_corpus(TEXT)

    def covered(starts):
        return set((starts[:, None] + np.arange(CONTEXT + 1)).flatten().tolist())

    assert not covered(corpus.training) & covered(corpus.validation)
    assert 3200 < math.prod(longest_job(len(corpus.training), 3200)) <= len(set(corpus.training))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--text", "missing.txt"], "missing.txt"),
        (["--text", "short.txt"], "at least 30,000 bytes of text, and short.txt has 5"),
        (["--steps", 10], "--steps must be from 256"),
        (["--text", TEXT, "--steps", 12_801], "not 12801"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, tmp_path, words, message):
    (tmp_path / "short.txt").write_text("hello")

    result = cli("demo", *words)

    assert result.code == 1
    assert message in result.err
    assert not (tmp_path / "sl-tracker-demo").exists()


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_named_store_is_tried_before_any_training(cli, monkeypatch, by_flag):
    uri = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db" if by_flag else uri)

    result = cli("demo", "--text", TEXT, *(["--tracking-uri", uri] if by_flag else []))

    assert result.code == 1
    assert f"{uri} cannot be reached" in result.err
    assert "started" not in result.err


def test_without_torch_the_demo_says_how_to_get_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    result = cli("demo")

    assert result.code == 1
    assert "pip install 'sl-tracker[torch]'" in result.err
