import numpy as np
import pytest

from sl_tracker import fit_score

RUN = ("predict", "--params", "7B", "--tokens", "300B")


@pytest.fixture
def saved(fit_with, runs):
    acc = 1 / (1 + np.exp(2 * (runs["loss"] - 2.9)))
    passes = {f"pass@{k}": acc ** (k**-0.5) for k in (1, 4, 16)}
    fit = fit_with(acc=acc.mask(acc.index == 3), chain=acc**4, flat=0.25, **passes)
    fit.save("fit.json")
    return fit


def test_a_saved_fit_forecasts_its_scores(cli, saved):
    found = cli(*RUN, "--fit", "fit.json", "--score", "acc", "--json").json
    expected = fit_score(saved, "acc").predict("7B", "300B").iloc[0]
    for key in ("loss", "score", "score_low", "score_high"):
        assert found[key] == pytest.approx(expected[key])


def test_a_task_at_chance_gets_no_number(cli, saved):
    found = cli(*RUN, "--fit", "fit.json", "--score", "flat", "--json").json
    assert [found[key] for key in ("score", "score_low", "score_high")] == [None] * 3
    assert "cannot be forecast yet" in found["score_note"]
    assert "flat cannot be forecast yet" in cli(*RUN, "--fit", "fit.json", "--score", "flat").out


def test_steps_and_sampling(cli, saved):
    words = (*RUN, "--fit", "fit.json", "--score", "chain", "--steps", 4, "--sampling")
    found = cli(*words, "--json").json
    assert found["score"] == pytest.approx(found["step_rate"] ** 4)
    assert found["sampling"]["winner"] == "small"
    text = cli(*words).out
    assert "p^4" in text
    assert found["sampling"]["verdict"] in text


def test_options_without_a_score_are_refused(cli, saved):
    result = cli(*RUN, "--fit", "fit.json", "--chance", 0.25)
    assert (result.code, "--score" in result.err) == (1, True)


def test_a_metric_logged_in_mlflow_is_a_score(cli, saved, store):
    saved.points[::3].to_csv("runs.csv", index=False)
    experiment = ("--experiment", store.experiment, "--tracking-uri", store.uri)
    assert cli("import", "runs.csv", *experiment).code == 0
    sources = (experiment, ("--csv", "runs.csv"))
    logged, table = (
        cli(*RUN, *source, "--score", "pass@1", "--draws", 20, "--json").json for source in sources
    )
    assert logged["score"] == pytest.approx(table["score"])
