import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sl_tracker
from sl_tracker import Fit, InputError, TooFewPoints
from sl_tracker.fitting.coordinates import FamilyCoordinates
from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import LAWS
from sl_tracker.sources.reading import read_points
from tests.fitting.simulate import BESIROGLU, grid, law


def fit(points, **options):
    return sl_tracker.fit(points, draws=40, **options)


@st.composite
def laws(draw, coupled=False):
    """Random laws in which both terms matter over the grid."""
    alpha, beta = draw(st.floats(0.1, 0.9)), draw(st.floats(0.1, 0.9))
    k = draw(st.floats(0.3, 1.3)) if coupled else 1
    size_term, token_term = draw(st.floats(0.2, 2)), draw(st.floats(0.2, 2))
    truth = {"E": draw(st.floats(0, 3)), "alpha": alpha / k, "beta": beta / k}
    truth |= {"A": (size_term * 1e8**alpha) ** (1 / k), "B": (token_term * 1e10**beta) ** (1 / k)}
    return truth | ({"k": k} if coupled else {})


@given(laws())
def test_noise_free_points_give_their_law_back(truth):
    assert fit(grid(truth=truth), law="chinchilla").coefficients == pytest.approx(truth, rel=1e-4, abs=1e-5)


@settings(max_examples=25)
@given(laws(coupled=True))
def test_the_priors_give_way_to_noise_free_points(truth):
    fitted = fit(grid(truth=truth))
    assert fitted.coefficients == pytest.approx(truth, rel=1e-3, abs=1e-4)
    assert fitted.predict(1e11, 1e13)["loss"][0] == pytest.approx(law(1e11, 1e13, **truth), rel=1e-3)


def test_chinchilla_reaches_the_known_optimum(published_data):
    points = pd.read_csv(published_data / "chinchilla.csv").query("not epoch_excluded")
    fitted = sl_tracker.fit(points, law="chinchilla")
    assert fitted.objective == pytest.approx(1.018274e-3, rel=1e-6)
    assert fitted.optimum(5.76e23).params == pytest.approx(73e9, rel=0.02)
    # Epoch's bootstrap standard errors.
    errors = {name: fitted.errors[name] for name in ("E", "alpha", "beta")}
    assert errors == pytest.approx({"E": 0.026, "alpha": 0.015, "beta": 0.021}, rel=0.2)


def test_gemstones_reaches_the_known_optimum(published_data):
    fitted = fit(published_data / "gemstones.csv", law="chinchilla")
    assert fitted.objective == pytest.approx(1.964086e-3, rel=1e-6)


def test_tied_exponents_on_raw_residuals_reproduce_gadre(published_data):
    points = pd.read_csv(published_data / "gadre.csv").query("study == 'rpj' and paper_fit_set")
    expected = {"E": 1.8366, "A": 166.2, "B": 287.2, "alpha": 0.2729, "beta": 0.2729}
    assert fit(points, law="tied", residuals="raw").coefficients == pytest.approx(expected, rel=1e-3)


def test_kaplans_form_is_recovered():
    truth = {"E": 0.5, "A": 6.4e13**0.74, "B": 1.8e13, "alpha": 0.74, "k": 0.103}
    assert fit(grid(truth=truth | {"beta": 1}), law="kaplan").coefficients == pytest.approx(truth, rel=1e-3)


@pytest.mark.parametrize("name", ["params", "tokens", "flops"])
def test_one_variable_laws_follow_the_best_runs(name):
    best = pd.DataFrame({"params": np.geomspace(1e6, 1e9, 7)}).assign(tokens=lambda t: 20 * t["params"])
    best["flops"] = 6 * best["params"] * best["tokens"]
    best["loss"] = 1.5 + 300 / best[name] ** 0.2
    worse = best.assign(
        params=best["params"] * 1.1, tokens=best["tokens"] * 1.1, flops=np.nan, loss=best["loss"] * 1.1
    )
    fitted = fit(pd.concat([best, worse]), law=name)
    assert fitted.coefficients == pytest.approx({"E": 1.5, "A": 300, "alpha": 0.2}, rel=1e-4)
    assert fitted.points["left_out"].str.contains("lower loss").sum() == len(worse)
    size = {"params": 1e10, "tokens": 2e11, "flops": 1.2e22}[name]
    assert fitted.predict(1e10, 2e11)["loss"][0] == pytest.approx(1.5 + 300 / size**0.2, rel=1e-4)
    with pytest.raises(InputError, match="one variable"):
        fitted.optimum(1e21)


@pytest.mark.parametrize("name", ["chinchilla", "coupled", "default"])
@pytest.mark.parametrize("pinned", list(BESIROGLU))
def test_pinning_the_true_value_leaves_the_rest_true(name, pinned):
    fitted = fit(grid(), law=name, pin={pinned: BESIROGLU[pinned]})
    assert fitted.coefficients[pinned] == BESIROGLU[pinned]
    assert fitted.errors[pinned] == 0
    assert {name: fitted.coefficients[name] for name in BESIROGLU} == pytest.approx(BESIROGLU, rel=1e-3)


def test_a_pin_at_another_value_holds_and_costs_fit():
    free, pinned = (fit(grid(noise=0.002), law="chinchilla", pin=pin) for pin in ({}, {"E": 0}))
    assert pinned.coefficients["E"] == 0
    assert pinned.objective > 2 * free.objective
    assert fit(grid(), law="tied", pin={"beta": 0.3}).coefficients["alpha"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("name", "pin"),
    [
        ("coupled", {}),
        ("coupled", {"A": 500, "beta": 0.4}),
        ("tied", {"B": 9}),
        ("kaplan", {}),
        ("flops", {}),
    ],
)
def test_the_solvers_form_is_the_law_and_its_jacobian_is_right(name, pin):
    sample = Sample.of(read_points(grid()))
    form = FamilyCoordinates(LAWS[name], sample, pin)
    at = form.starts()[:1] * 0.9
    curve, jacobian = form.curve(at)
    natural = LAWS[name].loss(sample.inputs, form.coefficients(at))
    assert curve[0] - form.log_loss == pytest.approx(np.log(natural / sample.loss))
    nudged = form.curve(at + 1e-7 * np.eye(at.shape[1]))[0]
    assert jacobian[0] == pytest.approx((nudged - curve) / 1e-7, abs=1e-4)


def test_a_users_law_fits_plans_and_reloads(monkeypatch):
    monkeypatch.setattr("sl_tracker.laws.forms.LAWS", dict(LAWS))
    sl_tracker.add_law("mine", lambda N, D, E, A, B, p: E + A / N**p + B / D**p, E=1, A=100, B=100, p=0.3)
    truth = {"E": 1.7, "A": 400, "B": 1500, "alpha": 0.35, "beta": 0.35}
    fit(grid(truth=truth), law="mine").save("mine.json")
    fitted = Fit.load("mine.json")
    assert fitted.coefficients == pytest.approx({"E": 1.7, "A": 400, "B": 1500, "p": 0.35}, rel=1e-4)
    assert fitted.optimum(1e22).params == pytest.approx(
        Fit.from_coefficients(**truth).optimum(1e22).params, rel=1e-3
    )
    monkeypatch.setattr("sl_tracker.laws.forms.LAWS", LAWS)
    with pytest.raises(InputError, match=r"no law 'mine'.*add_law"):
        Fit.load("mine.json")


def test_a_users_law_must_name_its_starts():
    with pytest.raises(InputError, match="start for each of A, p"):
        sl_tracker.add_law("mine", lambda N, A, p: A / N**p, A=1)
    with pytest.raises(InputError, match="built-in"):
        sl_tracker.add_law("tied", lambda N, A: A / N, A=1)


def test_another_count_of_n_keeps_the_true_cost(ladder_csv):
    points = pd.read_csv(ladder_csv)
    fitted = fit(points, count="non_embedding_params")
    assert fitted.sample.params.min() == 24576
    assert "outside the embeddings" in str(fitted)
    largest = points.iloc[-1]
    forecast = fitted.predict(largest["non_embedding_params"], largest["tokens"])
    assert forecast["flops"][0] == pytest.approx(largest["flops"], rel=0.04)
    per_token = fit(points, count="flops_per_token").optimum(1e17)
    assert per_token.params * per_token.tokens == pytest.approx(1e17)


def test_a_metric_where_higher_is_better():
    points = grid(truth={"E": 0.1, "A": 20, "B": 40, "alpha": 0.25, "beta": 0.25})
    points["accuracy"] = 1 - points.pop("loss")
    with pytest.raises(InputError, match=r"does not improve.*ceiling"):
        fit(points, metric="accuracy")
    forecast = fit(points, metric="accuracy", ceiling=1).predict(1e10, 1e12).iloc[0]
    assert forecast["score"] == pytest.approx(0.9 - 20 / 1e10**0.25 - 40 / 1e12**0.25, rel=1e-4)
    assert forecast["score_low"] < forecast["score"] < forecast["score_high"]
    with pytest.raises(InputError, match="the ceiling is 100"):
        fit(points.assign(accuracy=points["accuracy"] * 100), metric="accuracy", ceiling=1)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (grid(sizes=2, budgets=2), "at least 6 points"),
        (grid(sizes=1, budgets=8), r"at least 2 model sizes \(there is 1\).*law in tokens"),
        (grid(sizes=8, budgets=1), "at least 2 token budgets"),
        (grid().assign(annealed=False), "30 left out: not annealed"),
    ],
)
def test_too_few_points_say_what_is_lacking(points, message):
    with pytest.raises(TooFewPoints, match=message):
        fit(points)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"law": "cubic"}, "no law 'cubic'"),
        ({"pin": {"gamma": 1}}, "no 'gamma' to pin"),
        ({"pin": {"alpha": -1}}, "cannot be pinned"),
        ({"law": "chinchilla", "pin": BESIROGLU}, "nothing is left"),
        ({"draws": 10**9}, "draws must be"),
        ({"seed": -1}, "seed must be"),
        ({"count": "non_embedding_params"}, "needs a column"),
        ({"count": []}, "count must be text"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sl_tracker.fit(grid(), **options)


@pytest.mark.parametrize(
    ("factors", "count"),
    [
        ({"non_embedding_params": 0.8}, "params"),
        ({"non_embedding_params": 1, "total_params": 1}, "params"),
        ({"non_embedding_params": 1, "total_params": 1.2}, "non_embedding_params"),
        ({"active_params": 0.5, "total_params": 1}, "params"),
    ],
)
def test_outputs_name_the_count_that_params_really_holds(factors, count):
    points = grid()
    points = points.assign(**{name: points["params"] * factor for name, factor in factors.items()})
    assert fit(points).settings.count == count


def test_a_layer_count_taken_for_the_loss_is_refused():
    points = grid()
    points["loss"] = np.log2(points["params"] / 1e6).round() - 1e-3 * np.log(points["tokens"])
    with pytest.raises(InputError, match="does not improve"):
        fit(points)


def test_scores_need_a_law_and_a_column_that_is_no_loss():
    points = grid(noise=0.001).assign(bpb_mmlu=lambda table: table["loss"] / 2)
    for ask in (sl_tracker.fit_sampling, lambda law: sl_tracker.fit_score(law, "bpb_mmlu")):
        with pytest.raises(InputError, match="this is a DataFrame"):
            ask(points)
    with pytest.raises(InputError, match="fit it with --metric"):
        sl_tracker.fit_score(fit(points), "bpb_mmlu")
