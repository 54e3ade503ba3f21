import numpy as np
import pytest

from sl_tracker import InputError, fit_sampling


def passes(runs, b, samples=(1, 4, 16, 64), scale=1):
    a = -0.7 * (runs["loss"] / 2.4) ** 4
    return {f"pass@{k}": scale * np.exp(a * k**b) for k in samples}


@pytest.mark.parametrize("scale", [1, 100])
def test_the_curve_is_recovered_and_extended(fit_with, runs, scale):
    sampling = fit_sampling(fit_with(**passes(runs, -0.4, scale=scale)))
    a = -0.7 * (runs["loss"].iloc[-1] / 2.4) ** 4
    assert sampling.models.iloc[-1][["a", "b"]].tolist() == pytest.approx([a, -0.4])
    far = sampling.curve(1000).iloc[-1]
    assert far["coverage"] == pytest.approx(np.exp(a * 1000**-0.4))
    assert far["low"] < far["coverage"] < far["high"] < 1


def test_a_lower_level_narrows_the_intervals_and_is_named(fit_with, runs):
    sampling = fit_sampling(fit_with(**passes(runs, -0.4)))
    wide, narrow = sampling.curve(1000), sampling.curve(1000, level=0.5)
    assert ((wide["low"] < narrow["low"]) & (narrow["high"] < wide["high"])).all()
    assert "(50%: " in sampling.against("7B", "100B", level=0.5).verdict


def test_intervals_hold_what_more_samples_would_measure(fit_with, runs):
    random = np.random.default_rng(0)
    columns = {name: random.binomial(500, values) / 500 for name, values in passes(runs, -0.4).items()}
    truth = runs.assign(measured=random.binomial(500, passes(runs, -0.4, [128])["pass@128"]) / 500)
    found = fit_sampling(fit_with(**columns)).curve(128).merge(truth)
    assert found["measured"].between(found["low"], found["high"]).mean() >= 0.9
    assert (found["high"] - found["low"]).max() < 0.2


@pytest.mark.parametrize(("b", "winner"), [(-0.6, "small"), (-0.05, "large")])
def test_many_small_samples_against_one_large(fit_with, runs, b, winner):
    duel = fit_sampling(fit_with(**passes(runs, b))).against_largest
    assert duel.table["samples"].tolist() == [33, 16, 8, 4, 2]
    assert duel.winner == winner
    assert f"{winner} model" in duel.verdict


def test_a_tie_within_the_noise_is_not_called(fit_with, runs):
    random = np.random.default_rng(0)
    columns = {name: 0.5 + random.normal(0, 0.01, len(runs)) for name in passes(runs, 0)}
    assert fit_sampling(fit_with(**columns)).against_largest.winner == "cannot tell"


def test_a_model_not_yet_trained_is_forecast_through_its_loss(fit_with, runs, law):
    duel = fit_sampling(fit_with(**passes(runs, -0.6))).against("7B", "300B")
    truth = np.exp(-0.7 * (law(7e9, 3e11) / 2.4) ** 4)
    assert duel.table["large_low"][0] < truth < duel.table["large_high"][0]
    assert duel.table[["samples", "bet"]].iloc[[0, -1]].to_numpy().tolist() == [[233, True], [7, False]]


def test_there_may_be_nothing_to_compare(fit_with, runs):
    columns = passes(runs, -0.4)
    assert "no measured model" in fit_sampling(fit_with(**columns)).against("40M", "1B").verdict
    del columns["pass@1"]
    sampling = fit_sampling(fit_with(**columns))
    assert "pass@1" in sampling.against("7B", "1T").verdict
    assert sampling.against_largest.winner != "cannot tell"


def test_tasks_are_kept_apart(fit_with, runs):
    math = {f"math/{name}": values for name, values in passes(runs, -0.2).items()}
    code = {f"code_{name.replace('@', '_at_')}": values for name, values in passes(runs, -0.5).items()}
    fit = fit_with(**math, **code)
    assert [fit_sampling(fit, task).models["b"][0] for task in ("math", "code")] == pytest.approx(
        [-0.2, -0.5]
    )
    with pytest.raises(InputError, match="'code', 'math'"):
        fit_sampling(fit, "law")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k, values: values * (100 if k == 64 else 1), "percentages mixed with fractions"),
        (lambda k, values: values * (1 if k == 64 else 100), "percentages mixed with fractions"),
        (lambda k, values: values.mask(values.index < 9, values * 100), "mixes percentages with fractions"),
        (lambda k, values: -values, "out of range"),
        (lambda k, values: values * 0, "cannot be forecast yet"),
        (lambda k, values: values * np.nan, "no pass@k"),
    ],
)
def test_unusable_columns(fit_with, runs, change, message):
    columns = {name: change(int(name[5:]), values) for name, values in passes(runs, -0.4).items()}
    with pytest.raises(InputError, match=message):
        fit_sampling(fit_with(**columns))
