"""A law that declares an input beyond N and D."""

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import Fit, InputError
from sl_tracker.laws.forms import LAWS, PARAMS, TOKENS, CustomLaw, Input
from sl_tracker.points.exclusions import NOT_BEST_SETTING
from tests.fitting.simulate import BESIROGLU, grid, law


def routed(N, D, x, E, A, B, alpha, beta, gain):
    return law(N * x**gain, D, E, A, B, alpha, beta)


def fit_with(column, points, monkeypatch):
    start = {"E": 1.5, "A": 400, "B": 2000, "alpha": 0.3, "beta": 0.3, "gain": 0.3}
    inputs = (PARAMS, TOKENS, Input(column, "x", column))
    monkeypatch.setitem(LAWS, "routed", CustomLaw.of("routed", inputs, routed, start))
    return sl_tracker.fit(points, law="routed", draws=20)


def study(column):
    points = pd.concat([grid().assign(**{column: value}) for value in (1, 4, 16)], ignore_index=True)
    return points.assign(
        loss=routed(points["params"], points["tokens"], points[column], **BESIROGLU, gain=0.5)
    )


def test_held_at_one_value_it_is_a_surface_in_n_and_d_that_plans_and_saves(monkeypatch):
    fit = fit_with("experts", study("experts"), monkeypatch)
    assert fit.coefficients == pytest.approx(BESIROGLU | {"gain": 0.5}, rel=1e-3)
    assert fit.residuals["error"].abs().max() < 1e-5
    assert fit.holdout_error < 1e-3
    assert "experts is held at 16." in str(fit)
    same = Fit.from_coefficients(**BESIROGLU | {"A": BESIROGLU["A"] / 4 ** BESIROGLU["alpha"]})
    fit.save("fit.json")
    for held in (fit, Fit.load("fit.json")):
        plan, expected = (sl_tracker.plan(each, flops=1e23) for each in (held, same))
        assert (plan.params, plan.loss) == pytest.approx((expected.params, expected.loss), rel=1e-2)


def test_a_setting_that_is_an_input_is_not_a_sweep_with_losers(monkeypatch):
    points = sl_tracker.read_points(study("batch_size"))
    assert (points["left_out"] == NOT_BEST_SETTING).sum() == 60
    assert len(fit_with("batch_size", points, monkeypatch).sample) == 90


def test_a_missing_input_is_named(monkeypatch):
    points = study("experts")
    with pytest.raises(InputError, match="needs a column named top_k"):
        fit_with("top_k", points, monkeypatch)
    points.loc[0, "experts"] = np.nan
    assert fit_with("experts", points, monkeypatch).points["left_out"][0] == "no experts"
