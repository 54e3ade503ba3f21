"""The SMS study and the vision ladder, with short budgets."""

import argparse
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(store, monkeypatch, capsys):
    def run(name, *words):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
        monkeypatch.setattr(sys, "argv", [name, "--experiment", store.experiment, *map(str, words)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out, store.points()

    return run


def test_the_sms_study_has_the_published_sizes(run_example):
    out, points = run_example("sms_study.py", argparse.__file__, "--scale", 0.1)

    assert (points["left_out"] == "").all()
    assert (len(points), points["params"].min(), points["params"].max()) == (24, 588, 53_724)
    assert "Held-out error" in out


def test_the_vision_ladder_counts_convolutions_and_forecasts_an_error_rate(run_example):
    out, points = run_example("vision_ladder.py", "--steps", 160)

    smallest = points.sort_values("flops").iloc[0]
    first, others = 144 * 9 * 1 * 4, 36 * 9 * 4 * 8 + 9 * 9 * 8 * 8 + 72 * 10
    # Two FLOPs a product, forward and twice backward; the images themselves need no gradient.
    assert smallest["flops"] / smallest["tokens"] == pytest.approx(4 * first + 6 * others, rel=0.02)
    assert (len(points), (points["left_out"] == "").all()) == (20, True)
    forecast = float(re.search(r"error rate of ([\d.]+)%", out)[1]) / 100
    assert 0 < forecast < points["error"].min()
