"""`suggest` and `run_study` choose the values and the mixtures to try."""

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from benchmarks.simulator import SIZES, Simulation, World
from sl_tracker.design.study_settings import StudySettings
from tests.effects.planted import DOMAINS, Decay, Experts, Mixing, chinchilla, measured


def test_trials_go_past_an_edge_until_the_best_value_is_bracketed():
    world = Decay(1)
    runs = world.runs.query("weight_decay < 0.04")
    for _ in range(3):
        fit = sl_tracker.fit(runs, inputs=["weight_decay"], draws=100)
        suggestion = sl_tracker.suggest(fit, target_flops=1e20, flops=3e19, runs=4)
        new = suggestion.runs[["params", "tokens", "weight_decay"]].astype(float)
        assert suggestion.flops <= 3e19
        assert suggestion.runs["id"].is_unique
        runs = pd.concat([runs, measured(new, world.loss(*new.to_numpy().T), len(runs))])
    assert "weight_decay" in str(suggestion)
    plan = sl_tracker.plan(sl_tracker.fit(runs, inputs=["weight_decay"], draws=100), flops=1e20)
    # The best value is more than twice the highest of the first runs.
    assert plan.inputs["weight_decay"] == pytest.approx(world.best(plan.params, plan.tokens), rel=0.3)


def test_suggested_mixtures_narrow_the_best_one_more_than_random_ones():
    widths = {"suggested": [], "random": []}
    for seed in range(4):
        world = Mixing(seed, count=8, sizes=[1e8], ratios=[20])
        suggested = sl_tracker.suggest(sl_tracker.fit(world.pooled, mixture=DOMAINS, draws=200), runs=8).runs
        assert (len(suggested), set(suggested["params"])) == (8, {1e8})
        assert suggested[DOMAINS].sum(axis=1).tolist() == pytest.approx([1] * 8)
        assert suggested["uncertainty"].is_monotonic_decreasing
        random = np.random.default_rng(seed).dirichlet(np.ones(3), 8)
        for kind, weights in (("suggested", suggested[DOMAINS].to_numpy()), ("random", random)):
            new = pd.DataFrame(weights, columns=DOMAINS).assign(params=1e8, tokens=2e9)
            new = measured(new, world.losses(1e8, 2e9, weights).mean(axis=1), seed)
            plan = sl_tracker.plan(sl_tracker.fit(pd.concat([world.pooled, new]), mixture=DOMAINS, draws=200))
            widths[kind].append(np.mean([each.high - each.low for each in plan.tuning.values()]))
    assert np.mean(widths["suggested"]) < np.mean(widths["random"])


def test_a_suggested_rate_and_batch_are_those_to_launch_with():
    runs = Decay(0).runs.rename(columns={"weight_decay": "lr"}).assign(lr=lambda rows: rows["lr"] / 100)
    runs = runs.merge(pd.Series([2**16, 2**18, 2**20], name="batch_tokens"), how="cross")
    runs["loss"] *= 1 + 0.005 * np.log(runs["batch_tokens"] / 2**18) ** 2
    suggested = sl_tracker.suggest(sl_tracker.fit(runs, inputs=["lr", "batch_tokens"], draws=50)).runs
    assert (suggested["tokens_per_step"] == suggested["batch_tokens"]).all()
    assert (suggested["steps"] * suggested["tokens_per_step"] == suggested["tokens"]).all()


def test_no_trial_has_more_parameters_in_total_than_any_run_had():
    runs = Experts(0).runs
    suggested = sl_tracker.suggest(sl_tracker.fit(runs, inputs="experts", draws=50)).runs
    trials = suggested[suggested["run"].str.startswith("trial")]
    assert 0 < Experts.total(trials["params"], trials["experts"]).max() <= 1.01 * runs["total_params"].max()


def test_a_target_that_the_law_does_not_hold_for_is_refused():
    runs = Mixing(0, sizes=[1e8], ratios=[20]).pooled
    with pytest.raises(sl_tracker.InputError, match="every run had params 100M"):
        sl_tracker.suggest(
            sl_tracker.fit(runs, mixture=DOMAINS, draws=20), target_params="7B", target_tokens="2B"
        )


def excess(inputs):
    weights = np.array([inputs[name] for name in DOMAINS])
    mixing = 0.05 * ([0.6, 0.3, 0.1] @ np.log(np.array([0.61, 0.31, 0.11]) / (weights + 0.01)))
    return mixing + 0.01 * np.log(inputs["weight_decay"] / 0.25) ** 2


STUDY = {"sizes": SIZES, "flops": 1e18, "tokens_per_step": 16_384, "lr": 3e-3, "target_flops": 1e20}


@pytest.mark.parametrize(("seed", "workers"), [(0, 1), (1, 4)])
def test_a_study_finds_its_best_inputs_within_its_budget_and_checks_them(seed, workers):
    settings = StudySettings.parse(**STUDY, inputs={"weight_decay": (0.01, 1)}, mixture=DOMAINS, seed=seed)
    simulation = Simulation(World(seed, effect=lambda job: 1 + excess(job.inputs)))
    simulation.run(settings, workers)
    jobs = [result.job for result in simulation.results if result.status == "finished"]
    assert simulation.most_committed <= settings.flops
    assert len({job.id for job in jobs}) == len(jobs)
    assert all(0.01 <= job.inputs["weight_decay"] <= 1 for job in jobs)
    assert [sum(job.inputs[name] for name in DOMAINS) for job in jobs] == pytest.approx([1] * len(jobs))
    assert jobs[-1].role == "check"
    assert excess(settings.inputs.usual) > 0.015
    assert excess(jobs[-1].inputs) < 0.003


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["weight_decay"]}, "maps each name to its range"),
        ({"inputs": {"weight_decay": (1, 1)}}, "two finite ends"),
        ({"inputs": {"weight_decay": (0, None)}}, "two finite ends"),
        ({"inputs": {"lr": (0.1, 1)}}, "another name"),
        ({"inputs": {"warmup_steps": (1, 100)}}, "setting of every job"),
        ({"mixture": "weight_*"}, "name is a letter"),
        ({"mixture": ["web"]}, "two weights"),
        ({"mixture": ["web", "code"], "flops": 1e14}, "flops=1e14 is too small for .* sizes and inputs"),
    ],
)
def test_bad_ranges_are_refused(options, message):
    with pytest.raises(sl_tracker.InputError, match=message):
        sl_tracker.run_study("true", **STUDY | options, dry_run=True)


def test_a_command_reads_its_inputs_and_a_whole_range_gives_integers():
    first = sl_tracker.run_study("echo {experts}", **STUDY, inputs={"experts": (1, 64)}, dry_run=True).runs
    assert first["experts"].tolist() == [8]
    with pytest.raises(sl_tracker.InputError, match="unknown placeholder"):
        sl_tracker.run_study("echo {experts}", **STUDY, dry_run=True)


def train(job):
    import torch

    from sl_tracker.callbacks import ScalingRun

    model, params = torch.nn.Linear(1, 1), 2e4 * job.size
    optimizer = torch.optim.SGD(model.parameters(), job.lr)

    def train_step(batch):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def evaluate():
        misses = 0.02 * np.log(job.lr / 0.01) ** 2 + 0.2 * (job.inputs["code"] - 0.25) ** 2
        return chinchilla(params, run.tokens) * (1 + misses)

    counts = {"active_params": params, "flops_per_token": 6 * params}
    with ScalingRun(
        model, optimizer, train_step, job=job, evaluate=evaluate, log_every=1000, **counts
    ) as run:
        while not run.done:
            run.step(torch.ones(1))


def test_a_real_study_publishes_a_law_in_its_mixture(store):
    sizes = {size: 2e4 * size for size in (1, 2, 4, 8)}
    place = {"experiment": store.experiment, "tracking_uri": store.uri, "workers": 1, "warmup_steps": 20}
    study = sl_tracker.run_study(
        train, sizes=sizes, flops=6e12, tokens_per_step=2048, lr=0.01, mixture=["code", "prose"], **place
    )
    assert study.spent_flops <= 6e12
    assert study.plan.inputs == pytest.approx({"code": 0.25, "prose": 0.75}, abs=0.05)
    assert study.runs.query("role == 'check'")["code"].item() == pytest.approx(0.25, abs=0.05)
    assert study.check["inside"]
