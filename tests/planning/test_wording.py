"""Answers call N and D what they are, and carry the law's caveats."""

import pytest

import sl_tracker
from sl_tracker.wording import format_dollars, format_ratio

RUN = ("--params", "50M", "--tokens", "1B", "--draws", "20")


@pytest.mark.parametrize(
    "mark", [lambda t: t.assign(unit="images"), lambda t: t.rename(columns={"tokens": "Images"})]
)
def test_images_are_not_called_tokens(make_study, mark, cli):
    mark(make_study()).to_csv("images.csv", index=False)
    fit = sl_tracker.fit("images.csv", draws=20)
    plan = sl_tracker.plan(fit, flops=1e20, served_tokens="1B")
    assert plan.unit == "images"
    for text in (str(plan), str(sl_tracker.suggest(fit)), cli("predict", *RUN, "--csv", "images.csv").out):
        assert "B images" in text
        assert "B tokens" not in text


def test_flops_per_token_are_not_called_parameters(make_study, cli):
    make_study().to_csv("study.csv", index=False)
    source = ("--csv", "study.csv", "--count", "flops_per_token")
    plan = cli("plan", "--flops", "1e20", "--draws", "20", *source).out
    assert "parameter" not in plan
    assert "× 6ND" not in plan
    assert cli("predict", *RUN, *source).out.startswith("50M FLOPs per token on 1B tokens (5e16 FLOPs)")


def test_a_law_in_one_variable_says_what_it_ignores(cli, ladder_csv):
    assert "This law ignores D" in cli("predict", *RUN, "--csv", ladder_csv, "--law", "params").out


def test_a_bet_below_the_data_is_not_blamed_on_its_reach(cli, ladder_csv):
    text = cli("predict", "--params", "7", "--tokens", "2", "--csv", ladder_csv).out
    assert "This is a bet: no fitted run is like it." in text


def test_suggested_runs_carry_the_warnings_of_their_law(make_study):
    points = make_study()
    fit = sl_tracker.fit(points[points["tokens"] == 20 * points["params"]], draws=20)
    assert "Warning: All runs have about 20 tokens per parameter" in str(sl_tracker.suggest(fit))


@pytest.mark.parametrize(
    "given", [{"sizes": [20, 50, 124, 350, 760]}, {"target_params": 7, "target_tokens": "2T"}]
)
def test_suggest_refuses_sizes_meant_in_millions(given):
    with pytest.raises(sl_tracker.InputError, match="is a plain count"):
        sl_tracker.suggest(flops=1e20, **given)


def test_money_and_ratios_read_as_people_write_them():
    assert [format_dollars(value) for value in (1.404, 140_400, 2.5e6)] == ["$1.40", "$140,000", "$2.5M"]
    assert [format_ratio(value, 3) for value in (18_234, 3e6)] == ["18,200×", "3M×"]


def test_every_answer_says_how_many_rows_were_left_out(make_study, cli):
    points = make_study()
    points.loc[[3, 8], "loss"] = 50
    points.to_csv("study.csv", index=False)
    fit = sl_tracker.fit(points, draws=20)
    for text in (fit, sl_tracker.plan(fit, flops=1e20), cli("predict", *RUN, "--csv", "study.csv").out):
        assert "Left out: 2 (diverged" in str(text)
