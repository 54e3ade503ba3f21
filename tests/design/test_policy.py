"""The choices of a study that runs itself, on simulated training."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulator import SIZES, Simulation, World
from sl_tracker import InputError, plan
from sl_tracker.design.allocation import least_budget
from sl_tracker.design.jobs import CHECK, CRASHED, DIVERGED, FINISHED, LADDER, TUNE, Job
from sl_tracker.design.policy import decide, outline
from sl_tracker.design.study_settings import StudySettings


def settings(**given):
    usual = {"sizes": SIZES, "flops": 1e17, "target_flops": 1e18, "tokens_per_step": 16_384, "lr": 5e-3}
    return StudySettings.parse(**usual | given)


def run(world=None, workers=1, **given):
    simulation = Simulation(world or World())
    return simulation, simulation.run(settings(**given), workers)


def finished(simulation, role):
    return [each for each in simulation.results if each.job.role == role and each.status == FINISHED]


def rate_error(simulation, result):
    return result.job.lr / simulation.world.best_rate(result.params, result.job.budgets[-1])


def forecast_error(simulation, decision):
    return decision.fit.predict(*decision.target)["loss"].item() / simulation.world.loss(*decision.target) - 1


@pytest.fixture(scope="module")
def usual():
    return run()


def random_study(seed):
    random = np.random.default_rng(seed)
    smallest, spacing = 10 ** random.uniform(3, 7), random.choice([1.4, 2, 4])
    overhead, cliff = random.choice([0, 0.5, 2]), random.choice([1.5, 6])
    world = World(
        seed=seed,
        miscount=random.choice([0.6, 1, 2]),
        overhead=lambda params: 1 + overhead * (params / smallest) ** -0.4,
        cliff=lambda params: cliff,
        crashes=lambda job: int(job.id, 16) % 17 == 0,
    )
    given = {
        "sizes": {
            f"size {number}": round(smallest * spacing**number) for number in range(random.integers(3, 9))
        },
        "tokens_per_step": 2 ** round(np.log2(smallest / random.choice([3, 30, 300]))),
        "lr": world.best_rate(smallest, 20 * smallest) * random.choice([1 / 30, 1, 30]),
        "target_flops": None,
        "precision": random.choice([None, None, 0.1]),
    }
    flops = least_budget(settings(**given)) * random.choice([1, 4, 100])
    return world, settings(**given, flops=flops), int(random.choice([1, 2, 8]))


@pytest.mark.parametrize("seed", range(12))
def test_any_study_keeps_to_its_budget_with_sound_jobs_and_then_stays_finished(seed):
    world, study, workers = random_study(seed)
    simulation = Simulation(world)
    last = simulation.run(study, workers)
    assert max(simulation.spent, simulation.most_committed) <= study.flops * (1 + 1e-12)
    jobs = [result.job for result in simulation.results if result.status != "too costly"]
    assert len({job.id for job in jobs}) == len(jobs)
    for job in jobs:
        assert job.budgets[0] // job.tokens_per_step >= max(128, 5 * job.warmup_steps)
        assert not any(budget % job.tokens_per_step for budget in job.budgets)
        assert Job.from_record(json.loads(json.dumps(job.record())), study.sizes) == job
    again = decide(study, simulation.results[::-1], [], 4)
    assert (again.jobs, again.stop) == ((), last.stop)


def test_a_study_tunes_then_climbs_then_checks_one_larger_run(usual):
    simulation, decision = usual
    jobs = [result.job for result in simulation.results]
    roles = [job.role for job in jobs]
    assert roles == sorted(roles, key=[TUNE, LADDER, CHECK].index)
    assert roles.count(CHECK) == 1
    assert jobs[-1].params > max(job.params for job in jobs[:-1])
    assert len({job.size for job in jobs if job.role == TUNE}) >= 2
    assert any(len(job.budgets) > 1 for job in jobs if job.role == LADDER)
    assert decision.stop == "the budget is spent"
    assert 0.85e17 < simulation.spent <= 1e17
    assert abs(forecast_error(simulation, decision)) < 0.02


def test_each_decision_follows_from_the_results_alone_in_any_order(usual):
    results = usual[0].results
    for count in (0, 2, 7, len(results) - 1):
        shuffled = list(np.random.default_rng(count).permutation(results[:count]))
        assert decide(settings(), shuffled, [], 1).jobs == (results[count].job,)


@pytest.mark.parametrize(("off", "exponent"), [(1 / 100, -0.5), (1 / 3, 0), (3, -0.9), (100, -0.5)])
def test_the_best_rate_reaches_the_check_from_far_off_starts(off, exponent):
    simulation, decision = run(World(exponents=(exponent, -0.15)), lr=5e-3 * off)
    assert 1 / 1.5 < rate_error(simulation, finished(simulation, CHECK)[0]) < 1.5
    assert abs(forecast_error(simulation, decision)) < 0.025


def test_after_a_sweep_of_one_size_the_plan_follows_the_ladder_down_to_a_lower_rate():
    simulation, decision = run(flops=2.5e15)
    planned = plan(decision.fit, flops=1e17)
    assert len({each.job.size for each in finished(simulation, TUNE)}) == 1
    assert planned.launch.lr < finished(simulation, CHECK)[0].job.lr < planned.tuning["lr"].high
    assert "in doubt" in str(planned)


def test_a_start_on_a_plateau_of_stalled_runs_is_not_taken_for_the_best():
    class Stalling(World):
        def loss(self, params, tokens, lr=None):
            return (
                12.0 if lr and lr > 4 * self.best_rate(params, tokens) else super().loss(params, tokens, lr)
            )

    simulation, _ = run(Stalling(cliff=lambda params: np.inf), lr=0.5)
    assert 1 / 1.5 < rate_error(simulation, finished(simulation, CHECK)[0]) < 1.5


def test_a_study_whose_loss_ignores_the_rate_keeps_its_points():
    simulation, decision = run(World(curvature=0, noise=0, cliff=lambda params: np.inf))
    assert finished(simulation, CHECK)
    assert not decision.left_out


def test_a_diverged_rung_is_trained_again_at_a_lower_rate_and_so_are_larger_sizes():
    simulation, _ = run(World(cliff=lambda params: 6 if params < 5e6 else 0.8))
    first = next(each.job for each in simulation.results if each.status == DIVERGED and each.job.params > 5e6)
    again = next(each.job for each in finished(simulation, LADDER) if each.job.size == first.size)
    assert again.lr < 0.6 * first.lr
    assert [each.status for each in simulation.results if each.job.role == CHECK] == [FINISHED]


def test_a_rung_that_blew_up_or_was_badly_tuned_does_not_feed_the_law(usual):
    results = usual[0].results
    rung = finished(usual[0], LADDER)[-1]
    others = [result for result in results if result is not rung]
    blown = replace(rung, losses={budget: 1.3 * loss for budget, loss in rung.losses.items()})
    slow = usual[0].world.train(replace(rung.job, lr=rung.job.lr / 3), settings())
    for result, word in ((blown, "diverged"), (slow, "badly tuned")):
        decision = decide(settings(), [*others, result], [], 1)
        assert all(word in decision.left_out[result.job.id, budget] for budget in result.job.budgets)
        assert result.job.id not in set(decision.fit.points["run"])


def test_a_steep_and_noisy_loss_is_not_taken_for_one_that_blew_up():
    class Steep(World):
        def loss(self, params, tokens, lr=None):
            return (super().loss(params, tokens, lr) / 4) ** 6

    studies = [run(Steep(seed=seed, noise=0.2, cliff=lambda params: np.inf))[1] for seed in range(3)]
    assert not [reason for each in studies for reason in each.left_out.values() if "diverged" in reason]


@pytest.mark.parametrize("broken", [{192}, {128}, {512, 768, 1024, 1536}])
def test_sizes_that_crash_are_given_up_and_the_study_goes_on(broken):
    simulation, decision = run(World(crashes=lambda job: job.size in broken))
    crashed = [result.job.size for result in simulation.results if result.status == CRASHED]
    assert 1 <= len(crashed) == len(set(crashed)) <= 2
    assert finished(simulation, CHECK)
    assert abs(forecast_error(simulation, decision)) < 0.04


@pytest.mark.parametrize(
    ("world", "words", "most"),
    [
        (World(crashes=lambda job: True), "crashed", 2),
        (World(cliff=lambda params: 0), "even at a learning", 7),
    ],
)
def test_a_study_that_cannot_train_stops_soon_and_says_why(world, words, most):
    simulation, decision = run(world)
    assert words in decision.stop
    assert len(simulation.results) <= most


def test_several_workers_share_each_sweep_and_the_ladder_but_the_check_runs_alone(usual):
    def roles_after(results):
        return [job.role for job in decide(settings(), results, [], 8).jobs]

    results = usual[0].results
    assert roles_after([]) == [TUNE] * 3
    assert (
        roles_after([each for each in results if each.job.size == 128 and each.job.role == TUNE]).count(TUNE)
        == 3
    )
    assert roles_after([each for each in results if each.job.role == TUNE]).count(LADDER) >= 3
    assert roles_after(results[:-1]) == [CHECK]


def test_a_narrow_interval_stops_the_study_early_and_a_narrower_one_continues_it():
    simulation, decision = run(flops=1e20, target_flops=1e19, precision=0.08)
    forecast = decision.fit.predict(*decision.target).iloc[0]
    assert "as asked" in decision.stop
    assert forecast["high"] - forecast["low"] <= 2 * 0.08 * forecast["loss"]
    assert simulation.spent < 1e19
    assert simulation.results[-1].job.role == CHECK
    half_as_wide = (forecast["high"] - forecast["low"]) / 4 / forecast["loss"]
    assert decide(
        settings(flops=1e20, target_flops=1e19, precision=half_as_wide), simulation.results, [], 1
    ).jobs


@pytest.mark.parametrize(("factor", "checks"), [(0.5, 1), (1.2, 1), (3, 2)])
def test_a_larger_budget_continues_a_finished_study(usual, factor, checks):
    simulation = Simulation(results=list(usual[0].results))
    simulation.run(settings(flops=factor * 1e17))
    assert (len(simulation.results) > len(usual[0].results)) == (factor > 1)
    assert simulation.spent <= max(factor, 1) * 1e17
    assert len(finished(simulation, CHECK)) == checks


def test_a_larger_budget_continues_a_study_whose_check_took_the_largest_size():
    few = dict(list(SIZES.items())[:4])
    simulation, _ = run(sizes=few)
    spent = simulation.spent
    simulation.run(settings(sizes=few, flops=3e17))
    assert simulation.spent > 1.5 * spent


def test_larger_sizes_continue_a_study_that_had_run_out_of_them():
    simulation, decision = run(sizes=dict(list(SIZES.items())[:3]), flops=1e18, target_flops=1e20)
    assert "left for other sizes" in decision.stop
    simulation.run(settings(flops=1e18, target_flops=1e20))
    assert len(finished(simulation, CHECK)) == 2
    assert 0.7e18 < simulation.spent <= 1e18


def test_no_job_is_longer_than_the_corpus_or_costlier_than_the_target():
    simulation, _ = run(max_tokens="100M")
    assert max(result.job.budgets[-1] for result in simulation.results) <= 1e8
    simulation, _ = run(target_flops=1e16)
    assert max(result.flops for result in simulation.results) <= 1e16


@pytest.mark.parametrize("steps", [5000, 25_000])
def test_data_that_runs_out_limits_the_later_jobs_and_is_not_taken_for_a_divergence(steps):
    simulation, decision = run(World(data=steps * 16_384))
    assert sum(bool(result.ran_out_at) for result in simulation.results) == 1
    assert not [reason for reason in decision.left_out.values() if "diverged" in reason]
    assert all(rate_error(simulation, result) > 0.6 for result in finished(simulation, LADDER))
    assert steps > 20_000 or finished(simulation, CHECK)


def test_data_too_short_for_any_law_ends_the_first_sweep_at_its_rate_and_is_named():
    simulation, decision = run(World(data=600 * 16_384))
    assert 1 / 1.5 < rate_error(simulation, finished(simulation, LADDER)[0]) < 1.5
    assert "data runs out after 9,830,400 tokens" in decision.stop


def test_a_budget_too_small_for_any_study_is_refused_with_one_that_works():
    with pytest.raises(InputError, match=r"too small.* at least (\S+) to") as refusal:
        decide(settings(flops=1e13), [], [], 1)
    least = float(str(refusal.value).split("at least ")[1].split()[0])
    simulation, _ = run(World(miscount=1, overhead=lambda params: 1), flops=least)
    assert finished(simulation, CHECK)


def test_the_outline_is_a_whole_study_that_begins_with_the_first_job():
    jobs = outline(settings())
    assert jobs[0] == decide(settings(), [], [], 1).jobs[0]
    assert jobs[-1].role == CHECK
    assert 0.7e17 < sum(job.flops for job in jobs) <= 1e17


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sizes": [1e6, 2e6, 4e6]}, "must map"),
        ({"sizes": {1: "1M", 2: "2M"}}, "3 to 100 sizes"),
        ({"sizes": {1: 1.2, 2: 3.4, 3: 7}}, "plain count"),
        ({"sizes": {1: 1e6, 2: 1e6, 3: 2e6}}, "no two sizes"),
        ({"sizes": {1: 1e6, "1": 2e6, 3: 3e6}}, "no two sizes"),
        ({"lr": 0}, "lr"),
        ({"lr": "3m"}, "no unit"),
        ({"flops": float("nan")}, "flops"),
        ({"tokens_per_step": 0.5}, "whole number"),
        ({"warmup_steps": -1}, "warmup_steps"),
        ({"precision": 2}, "between 0 and 1"),
        ({"decay": 1}, "between 0 and 1"),
        ({"seed": "x"}, "seed"),
        ({"target_params": "7B"}, "both"),
        ({"max_tokens": "1M"}, "max_tokens allows 61 steps"),
    ],
)
def test_wrong_settings_are_explained(given, words):
    with pytest.raises(InputError, match=words):
        decide(settings(**given), [], [], 1)
