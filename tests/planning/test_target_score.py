import numpy as np
import pytest

import sl_tracker
from sl_tracker import Impossible, InputError, plan


def accuracy(loss):
    return 0.25 + 0.7 / (1 + np.exp(2 * (loss - 3)))


@pytest.fixture(scope="module")
def points(make_study):
    points, noise = make_study(), np.random.default_rng(1).normal(0, 0.005, size=(2, 35))
    return points.assign(acc=accuracy(points["loss"]) + noise[0], guess=0.25 + noise[1])


@pytest.fixture(scope="module")
def scored(points):
    return sl_tracker.fit(points, draws=100)


def test_a_target_score_is_planned_with_the_doubt_of_both_steps(scored):
    result = plan(scored, score={"acc": 0.78})
    assert result.score.score == pytest.approx(0.78)
    assert accuracy(result.loss) == pytest.approx(0.78, abs=0.02)
    by_loss = plan(scored, loss=result.loss)
    assert result.flops_high / result.flops_low > by_loss.flops_high / by_loss.flops_low


def test_a_score_beyond_the_budget_says_what_the_budget_scores(scored):
    with pytest.raises(Impossible, match=r"and acc 0\.") as caught:
        plan(scored, score={"acc": 0.78}, flops=1e18)
    assert caught.value.nearest.score.score == pytest.approx(accuracy(caught.value.nearest.loss), abs=0.02)


def test_a_stated_ceiling_bounds_the_target(cli, points):
    points.to_csv("points.csv", index=False)
    command = ["plan", "--csv", "points.csv", "--draws", 20, "--score", "acc=0.82", "--chance", 0.25]
    assert cli(*command, "--score-ceiling", 0.95, "--json").json["score"]["score"] == pytest.approx(0.82)
    assert "where the fitted curve ends" in cli(*command, "--score-ceiling", 0.81).err


def test_a_task_at_chance_gets_no_plan(scored):
    with pytest.raises(InputError, match="cannot be forecast yet"):
        plan(scored, score={"guess": 0.5})


def test_the_command_takes_a_score(cli, points):
    points.to_csv("points.csv", index=False)
    result = cli("plan", "--csv", "points.csv", "--draws", 20, "--score", "acc=0.7", "--json")
    assert result.json["score"]["score"] == pytest.approx(0.7)
    assert "NAME=VALUE" in cli("plan", "--csv", "points.csv", "--score", "0.7").err


def test_a_law_fitted_to_the_score_itself(points):
    fit = sl_tracker.fit(points.assign(acc=1 - points["loss"] / 10), metric="acc", ceiling=1, draws=20)
    result = plan(fit, score={"acc": 0.76})
    assert (result.loss, result.score.score) == pytest.approx((0.24, 0.76))
    with pytest.raises(InputError, match="ceiling"):
        plan(fit, score={"acc": 76})
