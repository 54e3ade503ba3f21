"""Seeded studies in which the best inputs are known, and must come back."""

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from tests.effects.planted import DOMAINS, SIZES, Decay, Experts, Mixing, chinchilla, ladder, measured

SEEDS = range(6)


def test_a_best_value_that_moves_with_scale_comes_back_with_its_price():
    held = 0
    for seed in range(12):
        world = Decay(seed)
        plan = sl_tracker.plan(sl_tracker.fit(world.runs, inputs=["weight_decay"], draws=200), flops=5e21)
        tuned, truth = plan.tuning["weight_decay"], world.best(plan.params, plan.tokens)
        assert plan.inputs == {"weight_decay": tuned.value}
        assert tuned.value == pytest.approx(truth, rel=0.3)
        assert tuned.high / tuned.low < 4
        assert not tuned.edge
        price = np.ptp(
            [world.loss(plan.params, plan.tokens, x) for x in (truth, truth * tuned.missed / tuned.value)]
        )
        assert 0.5 < tuned.price / price < 2
        held += (
            tuned.low < truth < tuned.high
            and plan.low < world.loss(plan.params, plan.tokens, tuned.value) < plan.high
        )
    assert held >= 11


def test_intervals_hold_for_new_values_at_a_larger_size():
    inside = []
    for seed in SEEDS:
        world = Decay(seed)
        new = ladder({"weight_decay": np.geomspace(0.01, 0.8, 6)}, sizes=[2e9])
        truth = measured(new, world.loss(new["params"], new["tokens"], new["weight_decay"]), seed + 100)[
            "loss"
        ]
        forecast = sl_tracker.fit(world.runs, inputs="weight_decay", draws=200).predict(
            new["params"], new["tokens"], at=new
        )
        assert (forecast["loss"] / truth - 1).abs().mean() < 0.015
        inside += truth.between(forecast["low"], forecast["high"]).tolist()
    assert np.mean(inside) >= 0.9


def swept_ladder(name, usual, others, cells):
    """A ladder at the usual value, and the other values at a few of its N and D."""
    runs = ladder({name: [usual]}, SIZES[:4])
    swept = runs.iloc[cells].drop(columns=name).merge(pd.Series(others, name=name), how="cross")
    return pd.concat([runs, swept], ignore_index=True)


@pytest.mark.parametrize("cells", [[1], [0, 1], [1, 4]])
def test_sweeps_at_a_few_sizes_give_no_rule_for_the_directions_that_they_do_not_span(cells):
    def loss(params, tokens, rate):
        return chinchilla(params, tokens) * (1 + 0.015 * np.log(rate / (4e-3 * (params / 2e7) ** -0.35)) ** 2)

    runs = swept_ladder("lr", 4e-3, [1e-3, 2e-3, 8e-3, 1.6e-2], cells)
    for seed in SEEDS[:3]:
        fit = sl_tracker.fit(measured(runs, loss(*runs.to_numpy().T), seed), inputs="lr", draws=200)
        plan = sl_tracker.plan(fit, params=4e8, flops=6 * 4e8 * 6e10)
        tuned = plan.tuning["lr"]
        assert 5e-4 < tuned.value < 8e-3
        assert tuned.low < 4e-3 * 20**-0.35 < tuned.high
        assert plan.low < loss(plan.params, plan.tokens, tuned.value) < plan.high
        assert (tuned.formula, plan.bet) == ("", True)
        assert "lr varied at too few sizes" in str(plan)
        # The ladder's own rate was measured at every size.
        usual = fit.predict(1.2e8, 2.4e9, at={"lr": 4e-3}).iloc[0]
        assert not usual["bet"]
        assert usual["high"] / usual["low"] < 1.05


def test_experts_tried_at_one_size_are_a_bet_at_another():
    world, runs = Experts(0), swept_ladder("experts", 1, [4, 16, 64], [1])
    fit = sl_tracker.fit(measured(runs, world.loss(*runs.to_numpy().T), 0), inputs="experts", draws=200)
    plan = sl_tracker.plan(fit, flops=2e19)
    assert (plan.inputs, plan.tuning["experts"].edge, plan.bet) == ({"experts": 64}, "highest", True)
    assert plan.low < world.loss(plan.params, plan.tokens, 64) < plan.high


@pytest.mark.parametrize(
    ("values", "best", "miss"),
    [
        ([0, 0.05, 0.1, 0.15, 0.2, 0.3], 0.12, lambda x: (x - 0.12) ** 2 * 3),
        ([0, 0.01, 0.03, 0.1, 0.3, 1], 0.06, lambda x: 0.01 * np.log((x + 0.01) / 0.07) ** 2),
        ([0.8, 0.9, 0.95, 0.98, 0.99, 0.999], 0.97, lambda x: 0.01 * np.log((1 - x) / 0.03) ** 2),
        ([-2.5, -1, 0, 1, 2], -0.4, lambda x: 0.01 * (x + 0.4) ** 2),
        ([256, 512, 1024, 2048, 4096, 8192], 1500, lambda x: 0.02 * np.log(x / 1500) ** 2),
    ],
)
def test_a_setting_on_any_scale_has_its_best_found(values, best, miss):
    runs = ladder({"knob": values})
    runs = measured(runs, chinchilla(runs["params"], runs["tokens"]) * (1 + miss(runs["knob"])), 0, 0.001)
    plan = sl_tracker.plan(sl_tracker.fit(runs, inputs=["knob"], draws=200), flops=5e20)
    assert miss(plan.inputs["knob"]) < 5e-4
    assert plan.tuning["knob"].low <= best <= plan.tuning["knob"].high


def test_two_settings_that_interact_are_chosen_together_or_one_for_the_other():
    runs = ladder({"lr": np.geomspace(1e-4, 1e-2, 6)}).merge(ladder({"decay": np.geomspace(0.01, 1, 5)}))
    rate, decay = np.log(runs["lr"] / 1e-3), np.log(runs["decay"] / 0.1)
    excess = 0.008 * (rate**2 + decay**2 + rate * decay)
    fit = sl_tracker.fit(
        measured(runs, chinchilla(runs["params"], runs["tokens"]) * (1 + excess), 0),
        inputs=["lr", "decay"],
        draws=50,
    )
    assert sl_tracker.plan(fit, flops=1e20).inputs == pytest.approx({"lr": 1e-3, "decay": 0.1}, rel=0.15)
    plan = sl_tracker.plan(fit, flops=1e20, at={"decay": 0.4})
    assert plan.inputs == pytest.approx({"lr": 5e-4}, rel=0.15)
    assert plan.loss == pytest.approx(
        fit.predict(plan.params, plan.tokens, at=plan.inputs | plan.at)["loss"][0]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_the_best_mixture_comes_back_for_one_loss_or_several(seed):
    world = Mixing(seed)
    shares = {"loss_web": 0.2, "loss_code": 0.5, "loss_books": 0.3}
    for points, losses, weights in (
        (world.pooled, None, (1 / 3,) * 3),
        (world.runs, shares, [*shares.values()]),
    ):
        plan = sl_tracker.plan(
            sl_tracker.fit(points, mixture="weight_*", losses=losses, draws=50), flops=1e20
        )
        (best, regret), found = world.best(weights), [plan.inputs[name] for name in DOMAINS]
        assert sum(found) == pytest.approx(1)
        assert found == pytest.approx(best, abs=0.08)
        assert regret(found) < 0.002


@pytest.mark.parametrize(
    "factor",
    [
        lambda weights: 1 + 0.3 * ((weights - [0.45, 0.3, 0.15, 0.1]) ** 2).sum(axis=1),
        lambda weights: 1 + 0.1 * np.exp(-3 * weights) @ [1, 0.8, 0.5, 0.4],
        lambda weights: 1 - 0.05 * np.log(weights + 0.01) @ [0.45, 0.3, 0.15, 0.1],
    ],
)
def test_the_best_mixture_comes_back_from_laws_of_other_forms(factor):
    grid, regrets = np.random.default_rng(0).dirichlet([8, 6, 3, 2], 100_000), []
    for seed in SEEDS[:3]:
        weights = pd.DataFrame(np.random.default_rng(seed).dirichlet(np.ones(4), 40)).add_prefix("weight_")
        runs = ladder(weights, SIZES[:3], [20])
        loss = chinchilla(runs["params"], runs["tokens"]) * factor(runs[weights.columns].to_numpy())
        plan = sl_tracker.plan(
            sl_tracker.fit(measured(runs, loss, seed), mixture="weight_*", draws=20), flops=2e18
        )
        regrets.append(factor(np.array([[*plan.inputs.values()]]))[0] - factor(grid).min())
    # One run's own noise is 0.002.
    assert np.mean(regrets) < 0.001


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_a_mixture_keeps_to_its_bounds_and_to_each_domains_tokens(seed):
    world = Mixing(seed)
    fit = sl_tracker.fit(world.runs, mixture=DOMAINS, losses="loss_*", draws=50)
    limits = {
        "bounds": {"weight_books": (0.5, None)},
        "domain_tokens": {"weight_code": "1B"},
        "max_epochs": 2,
    }
    plan = sl_tracker.plan(fit, flops=1e20, **limits)
    found = [plan.inputs[name] for name in DOMAINS]
    assert found[1] * plan.tokens <= 2e9 * (1 + 1e-6)
    assert found[2] >= 0.5 - 1e-9
    assert not plan.tuning["weight_code"].edge
    assert sum(found) == pytest.approx(1)
    assert (
        world.best(allowed=lambda grid: (grid[:, 2] >= 0.5) & (grid[:, 1] * plan.tokens <= 2e9))[1](found)
        < 0.002
    )


def test_experts_and_size_are_chosen_under_a_cap_and_set_against_a_dense_model():
    budget, cap, held, misses = 2e21, 2e10, [], []
    sizes, counts = np.meshgrid(np.geomspace(1e8, cap, 400), np.arange(1, 129))
    for world in map(Experts, SEEDS):
        fit = sl_tracker.fit(world.runs, inputs=["experts"], draws=200)
        plan = sl_tracker.plan(fit, flops=budget, max_total_params=cap)
        experts, tuned = plan.inputs["experts"], plan.tuning["experts"]
        assert experts == round(experts)
        assert plan.total_params == pytest.approx(world.total(plan.params, experts), rel=0.01)
        assert plan.total_params <= cap
        losses = np.where(
            world.total(sizes, counts) <= cap, world.loss(sizes, budget / 6 / sizes, counts), np.inf
        )
        reached = world.loss(plan.params, plan.tokens, experts)
        # The plan gets nine tenths of what the best choice gains over the best dense model.
        assert reached - losses.min() < 0.1 * (losses[0].min() - losses.min())
        assert world.loss(plan.dense.params, plan.tokens, 1) == pytest.approx(reached, rel=0.01)
        dense = plan.params * experts**world.power
        held += [
            tuned.low <= counts.flat[losses.argmin()] <= tuned.high,
            plan.dense.low < dense < plan.dense.high,
        ]
        misses.append(abs(plan.dense.params / dense - 1))
    assert np.mean(held) >= 0.9
    assert np.mean(misses) < 0.15
