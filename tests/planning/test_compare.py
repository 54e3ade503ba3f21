import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import Fit, InputError
from sl_tracker.comparison.verdicts import joint_interval


def compare(*studies, **choices):
    return sl_tracker.compare(pd.concat(studies), draws=100, **choices)


def test_a_known_multiplier_is_found_with_its_interval(make_study):
    result = compare(make_study("a"), make_study("b", seed=1, efficiency=2))
    covered = result.table[~result.table["bet"]]
    assert result.verdicts == {"b": "better"}
    assert list(covered["multiplier"]) == pytest.approx([2] * len(covered), rel=0.15)
    assert (covered["multiplier_low"] < 2).all() and (covered["multiplier_high"] > 2).all()
    assert result.table["bet"].iloc[-1]


def test_the_baseline_can_be_chosen(make_study):
    result = compare(make_study("a"), make_study("b", seed=1, efficiency=2), baseline="b", flops="1e18")
    assert result.verdicts == {"a": "worse"}
    assert result.table["multiplier"].item() == pytest.approx(0.5, rel=0.1)


def test_two_seeds_cannot_be_told_apart(make_study):
    # Each verdict may be wrong one time in twenty.
    seeds = [make_study(f"seed {seed}", seed=seed) for seed in range(9)]
    verdicts = [compare(*pair).verdicts for pair in zip(seeds[::2], seeds[1::2], strict=False)]
    assert [verdict for pair in verdicts for verdict in pair.values()] == ["cannot tell"] * 4


def test_two_halves_of_a_real_study_cannot_be_told_apart(ladder_csv):
    points = pd.read_csv(ladder_csv)
    halves = points.assign(study=np.where(pd.factorize(points["params"])[0] % 2, "odd", "even"))
    result = compare(halves)
    assert result.verdicts == {"odd": "cannot tell"}
    assert not result.crossings["established"].any()


def test_a_misfit_that_both_share_does_not_hide_a_small_gain(ladder_csv):
    points, random = pd.read_csv(ladder_csv), np.random.default_rng(0)
    old, new = (points["loss"] * factor * random.lognormal(0, 0.001, len(points)) for factor in (1, 0.98))
    assert (
        compare(points.assign(study="a", loss=old), points.assign(study="b", loss=new)).verdicts["b"]
        == "better"
    )


def test_curves_that_cross_are_found(make_study):
    steeper = {"E": 1.4, "A": 480 * 1.3, "B": 2100 * 1.3}
    result = compare(make_study("a"), make_study("b", seed=1, **steeper))
    # The reducible loss is 0.4 / 0.3 where they cross.
    law = Fit.from_coefficients(E=1.8, A=480, B=2100, alpha=0.35, beta=0.37)
    (crossing,) = result.crossings.to_dict("records")
    assert crossing["low"] < sl_tracker.plan(law, loss=1.8 + 0.4 / 0.3).flops < crossing["high"]
    assert (crossing["better_above"], crossing["established"]) == ("b", True)
    assert result.verdicts == {"b": "depends on the budget"}


def test_a_shift_of_the_best_size_is_found(make_study):
    result = compare(make_study("a"), make_study("b", seed=1, B=2100 / 2), flops=1e18)
    (row,) = result.table.itertuples()
    assert 1.5 < row.params_ratio_low < 2 ** (1 / (0.35 + 0.37)) < row.params_ratio_high < 4


def test_a_recipe_that_costs_more_per_token_is_charged_for_it(make_study):
    dense, costly = make_study("a"), make_study("b", seed=1)
    costly["flops"] = 12 * costly["params"] * costly["tokens"]
    assert compare(dense, costly, flops=1e18).table["multiplier"].item() == pytest.approx(0.5, rel=0.1)


def test_a_law_in_compute_alone_compares_without_sizes(make_study):
    result = compare(make_study("a"), make_study("b", seed=1, efficiency=3), law="flops")
    assert result.verdicts == {"b": "better"}
    assert result.table["params_ratio"].isna().all()


def test_two_experiments_are_two_studies(cli, store, make_study):
    for name, efficiency in (("adamw", 1), ("muon", 3)):
        make_study(efficiency=efficiency)[::2].drop(columns="study").to_csv("runs.csv", index=False)
        assert cli("import", "runs.csv", "--experiment", name, "--tracking-uri", store.uri).code == 0
    experiments = ["--experiment", "adamw", "--experiment", "muon", "--tracking-uri", store.uri]
    assert cli("compare", *experiments, "--draws", 100, "--json").json["verdicts"] == {"muon": "better"}


def test_gadres_corpora(cli, published_data):
    result = cli("compare", "--csv", published_data / "gadre.csv", "--draws", 200, "--json").json
    # All are scored on C4, so training on C4 wins.
    assert (result["baseline"], result["verdicts"]) == ("c4", {"refinedweb": "worse", "rpj": "worse"})
    assert all(0.2 < row["multiplier"] < 1 for row in result["table"] if row["flops"] < 1e20)


def test_runs_that_score_at_chance_give_no_verdict(published_data):
    # Both corpora score at chance below 1e17 FLOPs. Above it RedPajama is ahead in most matched runs.
    choices = {"studies": ["c4", "rpj"], "metric": "acc_mean17", "ceiling": 1, "draws": 200}
    result = sl_tracker.compare(published_data / "gadre.csv", flops=[1e16, 4e16], **choices)
    assert result.verdicts == {"rpj": "cannot tell"}
    assert set(result.table["verdict"]) == {"cannot tell"}


def test_losses_on_each_corpus_own_text_are_refused(published_data):
    with pytest.raises(InputError, match="different text"):
        sl_tracker.compare(published_data / "loss_to_loss.csv", draws=20)


@pytest.mark.parametrize("column", ["validation_set", "tokenizer"])
def test_losses_recorded_as_different_are_refused(make_study, column):
    with pytest.raises(InputError, match="'x' in 'a'; 'y' in 'b'"):
        compare(make_study("a").assign(**{column: "x"}), make_study("b").assign(**{column: "y"}))


def test_a_recorded_validation_set_settles_the_doubt(make_study):
    studies = [make_study("a"), make_study("b", efficiency=100)]
    with pytest.raises(InputError, match="different text"):
        compare(*studies)
    result = compare(*(study.assign(validation_set="v") for study in studies))
    assert result.verdicts == {"b": "better"}
    assert "validation_set" not in str(result)


def test_what_cannot_be_compared_is_explained(make_study, fitted):
    other_count = sl_tracker.fit(make_study(), count="flops_per_token", draws=20)
    for source, words in [
        (make_study("only"), "two or more studies"),
        (pd.concat([make_study("a"), make_study("b")[:3]]), "study 'b': too few points"),
        ({"a": fitted, "b": Fit.published("hoffmann")}, "not a law fitted to runs"),
        ({"a": fitted, "b": other_count}, "same count"),
    ]:
        with pytest.raises(InputError, match=words):
            sl_tracker.compare(source)


def test_fits_without_names_are_refused_with_an_example(fitted):
    with pytest.raises(InputError, match="fits by name, as in"):
        sl_tracker.compare([fitted, fitted])


def test_the_band_holds_all_budgets_at_once():
    values = np.random.default_rng(0).normal(size=(4000, 6))
    _, low, high = joint_interval(values)
    assert ((values >= low) & (values <= high)).all(axis=1).mean() == pytest.approx(0.95, abs=0.005)


def test_one_study_is_not_a_comparison(make_study, cli):
    with pytest.raises(sl_tracker.InputError, match="name them with --studies"):
        sl_tracker.compare(make_study("a"), studies="ab")
    assert "name them with --studies" in cli("compare", "--csv", "any.csv", "--study", "a").err
