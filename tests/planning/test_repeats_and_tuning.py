import numpy as np
import pandas as pd
import pytest

import sl_tracker
from benchmarks import planning as benchmark
from sl_tracker import plan


@pytest.fixture(scope="module")
def with_repeats(make_study):
    """Small models, so that only the repeats of the data are discounted; their true R_D* is 5."""
    epochs = np.array([2, 4, 8, 16, 32, 64] * 2)
    params, unique = np.repeat([1e7, 2e7], 6), 1e9
    worth = unique * (1 + 5 * (1 - np.exp(-(epochs - 1) / 5)))
    loss = 1.8 + 480 / params**0.35 + 2100 / worth**0.37
    repeated = pd.DataFrame(
        {"params": params, "tokens": epochs * unique, "loss": loss, "unique_tokens": unique}
    )
    repeated = repeated.assign(study="", run=[f"repeat {index}" for index in repeated.index])
    points = pd.concat([make_study(noise=0).assign(unique_tokens=1e11), repeated])
    return sl_tracker.fit(points, law="chinchilla", draws=50)


def test_repeated_points_set_the_constants_and_leave_the_fresh_law_alone(with_repeats):
    assert with_repeats.coefficients["beta"] == pytest.approx(0.37, rel=1e-3)
    law = plan(with_repeats, flops=1e20, unique_tokens="2B").repetition
    assert (law.source, law.points, law.supported_epochs) == ("fitted", 12, 64)
    assert law.token_repeats == pytest.approx(5, rel=0.05)
    # These runs say nothing of oversized models, so that constant stays as published.
    assert law.param_repeats == pytest.approx(5.31, abs=0.01)
    published = plan(with_repeats, flops=1e20, unique_tokens="2B", repetition="published").repetition
    assert published.error > 10 * law.error


def test_a_corpus_larger_than_the_run_changes_nothing(fitted):
    fresh, limited = plan(fitted, flops=1e20), plan(fitted, flops=1e20, unique_tokens="10T")
    assert (limited.params, limited.loss) == pytest.approx((fresh.params, fresh.loss), rel=1e-5)


def test_a_large_model_that_repeats_nothing_has_the_fresh_laws_loss():
    fitted = sl_tracker.Fit.published("muennighoff")
    result = plan(fitted, flops=1e21, params="30B", unique_tokens="10B")
    assert result.epochs < 1
    assert result.loss == pytest.approx(fitted.predict(result.params, result.tokens)["loss"].item())


def test_support_ends_where_the_runs_overfit(with_repeats):
    points = with_repeats.points.drop(columns="left_out")
    points.loc[points["tokens"] > 20 * points["unique_tokens"], "loss"] *= 1.2
    result = plan(sl_tracker.fit(points, law="chinchilla", draws=20), flops=1e20, unique_tokens="2B")
    assert result.repetition.supported_epochs == 16


def test_untested_epochs_are_a_bet(fitted):
    assert not plan(fitted, flops=1e19, unique_tokens="5B").bet
    assert plan(fitted, flops=1e19, unique_tokens="100M").bet


def test_a_plan_that_outgrows_the_recorded_corpus_says_so(with_repeats):
    assert "Give unique_tokens" in str(plan(with_repeats, flops=1e24))
    assert "Give unique_tokens" not in str(plan(with_repeats, flops=1e19))


def test_datablations_is_forecast_better_than_if_repeats_were_fresh(published_data):
    *_, (_, runs, fresh, published, fitted) = benchmark.repeats(published_data)
    assert runs > 240
    assert max(fitted, published) < fresh


def sweep(points, rates):
    """The best rate is 0.3 N^-0.4 D^0.1, and a wrong one adds loss."""
    runs = points.merge(pd.DataFrame({"lr": rates}), how="cross")
    runs["loss"] *= (
        1 + 0.01 * np.log(runs["lr"] / (0.3 * runs["params"] ** -0.4 * runs["tokens"] ** 0.1)) ** 2
    )
    return runs.assign(run=runs["run"] + runs["lr"].astype(str))


def test_a_sweep_gives_its_power_law_back(make_study):
    fit = sl_tracker.fit(sweep(make_study(noise=0), np.geomspace(1e-4, 3e-2, 30)), draws=20)
    result = plan(fit, flops=1e22)
    tuned, truth = result.tuning["lr"], 0.3 * result.params**-0.4 * result.tokens**0.1
    assert tuned.value == pytest.approx(truth, rel=0.05)
    assert tuned.low < truth < tuned.high
    assert list(result.tuning) == ["lr"]
    assert "widen the sweep" not in str(result)


def test_a_sweep_that_stops_short_of_the_best_rate_is_named(make_study):
    fit = sl_tracker.fit(sweep(make_study(noise=0), [1e-4, 2e-4, 4e-4]), draws=20)
    assert "widen the sweep" in str(plan(fit, flops=1e22))


def test_one_rate_for_each_size_is_no_sweep(make_study):
    points = make_study().assign(lr=lambda rows: 10 / rows["params"] ** 0.5)
    assert plan(sl_tracker.fit(points, draws=20), flops=1e22).tuning == {}


def test_steplaws_held_out_size_lands_within_a_quarter_percent(published_data):
    excess = [row[-1] for row in benchmark.tuning(published_data)]
    assert len(excess) == 2
    assert max(excess) <= 0.0025
