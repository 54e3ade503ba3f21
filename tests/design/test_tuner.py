import numpy as np
import pytest

from benchmarks.tuner import GOAL, SHARE, read_studies, replay
from sl_tracker.design.tuner import Sweep, TuningRule


def sweep_from(start, loss_at, params=1e6, tokens=2e7):
    sweep = Sweep(params, tokens, {start: loss_at(*start)})
    while trials := sweep.next_trials():
        sweep = Sweep(params, tokens, {**sweep.losses, trials[0]: loss_at(*trials[0])})
    return sweep


def bowl(best, cliff=8.0):
    return lambda lr: np.inf if lr > cliff * best else 3 * (1 + 0.02 * np.log(lr / best) ** 2)


@pytest.mark.parametrize("off", [1 / 1000, 1 / 30, 1 / 3, 1, 3, 30, 1000])
def test_a_planted_rate_comes_back_from_far_off_starts(off):
    sweep = sweep_from((3e-3 * off,), bowl(3e-3))
    assert sweep.is_bracketed
    assert np.exp(sweep.parabola(0).lowest) == pytest.approx(3e-3, rel=0.02)
    assert len(sweep.losses) <= 4 + abs(np.log2(off)) + (off != 1)


def test_a_loss_that_falls_up_to_a_cliff_gives_the_last_rate_before_it():
    sweep = sweep_from((1e-3,), lambda lr: np.inf if lr > 5e-3 else 3 * lr**-0.05)
    assert np.exp(sweep.parabola(0).lowest) == pytest.approx(4e-3)


def test_a_sweep_ends_where_the_rate_does_not_matter_or_nothing_trains():
    flat = sweep_from((1e-3,), lambda lr: 3.0)
    assert len(flat.losses) <= 4
    assert TuningRule((1e-3,), (1e6, 2e7), [flat])(1e6, 2e7) == (1e-3,)
    hopeless = sweep_from((1e-3,), lambda lr: np.inf)
    assert (hopeless.best, len(hopeless.losses)) == (None, 7)


def test_pending_trials_are_not_asked_for_again():
    sweep = Sweep(1e6, 2e7, {})
    assert sweep.next_trials([(4.0,)]) == [(2.0,), (8.0,)]
    assert sweep.next_trials([(2.0,), (4.0,), (8.0,)]) == []
    assert Sweep(1e6, 2e7, {(4.0,): 3.0}).next_trials([(2.0,)]) == [(8.0,)]


@pytest.mark.parametrize("exponents", [(0, 0), (-0.5, -0.2), (-1, 0.3)])
def test_the_rule_carries_the_rate_to_a_far_larger_run(exponents):
    def best(params, tokens):
        return 5e-3 * (params / 1e6) ** exponents[0] * (tokens / 2e7) ** exponents[1]

    rule = TuningRule((1e-3,), (1e6, 2e7))
    for params in (1e6, 4e6, 16e6):
        for tokens in (1e7, 4e7, 16e7):
            sweep = sweep_from(rule(params, tokens), bowl(best(params, tokens)), params, tokens)
            rule = TuningRule(rule.start, rule.origin, [*rule.sweeps, sweep])
    assert rule(1e8, 2e9)[0] == pytest.approx(best(1e8, 2e9), rel=0.25)


def test_step_laws_best_losses_are_found_on_a_tenth_of_the_runs(published_data):
    cells = list(replay(read_studies(published_data / "steplaw_sweep.csv")[0], (3, 2)))
    assert len(cells) == 17
    assert all(cell["runs"] <= SHARE * cell["of"] and cell["found"] <= GOAL for cell in cells)
