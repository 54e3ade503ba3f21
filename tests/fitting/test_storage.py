import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sl_tracker
from sl_tracker import Fit, InputError
from tests.fitting.simulate import grid

SAMPLE = Path(__file__).with_name("fit_v1.json")
reuses_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@settings(reuses_fixtures, max_examples=10)
@given(
    st.integers(0, 1000), st.sampled_from(["default", "chinchilla", "tied", "kaplan"]), st.text(min_size=1)
)
def test_a_saved_fit_answers_exactly_as_before(seed, law, note):
    points = grid(noise=0.01, seed=seed).assign(note=note, score=[None, *range(29)])
    points.loc[3, "loss"] = None
    fit = sl_tracker.fit(points, law=law, draws=30, seed=seed)
    fit.save("fit.json")
    loaded = Fit.load("fit.json")
    pd.testing.assert_frame_equal(loaded.ridge([1e20, 1e24]), fit.ridge([1e20, 1e24]), check_exact=True)
    pd.testing.assert_frame_equal(loaded.points, fit.points, check_dtype=False)
    assert (loaded.settings, loaded.diagnostics, str(loaded)) == (fit.settings, fit.diagnostics, str(fit))


def test_a_published_law_saves_too():
    Fit.published("kaplan").save("fit.json")
    assert Fit.load("fit.json").coefficients == Fit.published("kaplan").coefficients


def test_a_version_1_file_opens():
    fit = Fit.load(SAMPLE)
    assert fit.predict("100M", "2B").loc[0, ["loss", "low", "high"]].tolist() == pytest.approx(
        [0.535204, 0.516318, 0.573943], rel=1e-5
    )
    assert (fit.study, len(fit.points), len(fit.backtests)) == ("code_bytes", 45, 5)


def test_a_newer_file_asks_for_an_upgrade():
    Path("fit.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"version": 3}))
    with pytest.raises(InputError, match=r"version 3.*upgrade"):
        Fit.load("fit.json")


@reuses_fixtures
@given(st.floats(0, 0.999))
def test_a_file_cut_short_is_called_damaged(share):
    data = SAMPLE.read_bytes().strip()
    Path("fit.json").write_bytes(data[: int(share * len(data))])
    with pytest.raises(InputError, match="damaged"):
        Fit.load("fit.json")


@settings(reuses_fixtures, max_examples=150)
@given(st.data(), st.sampled_from([None, "text", -1, [], {}, [1, 2]]))
def test_a_file_with_a_wrong_value_is_refused_or_still_answers(data, wrong):
    record = parent = json.loads(SAMPLE.read_text())
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        parent = parent[key]
    parent[key] = wrong
    Path("fit.json").write_text(json.dumps(record))
    try:
        fit = Fit.load("fit.json")
    except InputError as error:
        assert "fit.json" in str(error)
    else:
        forecast = fit.predict("100M", "2B").iloc[0]
        assert 0 < forecast["low"] <= forecast["loss"] <= forecast["high"]


def test_a_failed_save_keeps_the_old_file(monkeypatch):
    fit = Fit.load(SAMPLE)
    fit.save("fit.json")
    before = Path("fit.json").read_bytes()

    def full_disk(path, text, **options):
        path.write_bytes(text[:100].encode())
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit.save("fit.json")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("fit.json", before)]


def test_the_notebook_display_keeps_names_as_text():
    fit = sl_tracker.fit(grid(noise=0.001).assign(study="<script>x</script>"), draws=20)
    assert "&lt;script&gt;" in fit._repr_html_() and "<script>" not in fit._repr_html_()
