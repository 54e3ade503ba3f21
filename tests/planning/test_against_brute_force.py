"""Random laws under random mixes of constraints, against a search of every (N, D) on a fine grid."""

import numpy as np
import pytest

import sl_tracker
from sl_tracker import Fit, Impossible
from sl_tracker.laws.forms import PARAM_REPEATS, TOKEN_REPEATS


def random_case(seed):
    random = np.random.default_rng(seed)

    def between(low, high):
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    law = {"E": between(0.5, 2), "A": between(200, 900), "B": between(400, 3000)}
    law |= {"alpha": between(0.28, 0.42), "beta": between(0.28, 0.42)}
    if seed % 2:
        law["k"] = between(0.5, 1)
    choices = {
        "params": [between(1e8, 3e9), between(1e8, 1e11), between(1e9, 1e11)],
        "max_params": between(3e9, 2e10),
        "tokens_per_param": between(5, 300),
        "served_tokens": between(1e9, 1e13),
        "unique_tokens": between(3e9, 3e11),
        "quality": between(0.3, 3),
    }
    limits = {name: value for name, value in choices.items() if random.random() < 0.4}
    if "unique_tokens" in limits and random.random() < 0.5:
        limits["max_epochs"] = between(1, 10)
    return law, limits, between(1e20, 1e24)


def outcome(law, limits, params, tokens):
    """The loss and total FLOPs of runs, from the papers' formulas; infinite where a constraint is broken."""
    E, A, B, alpha, beta, k = (law.get(name, 1) for name in ("E", "A", "B", "alpha", "beta", "k"))
    quality, size, data = limits.get("quality", 1), params, tokens
    if unique := limits.get("unique_tokens"):
        suited = (alpha * A / (beta * B) * (quality * unique) ** beta) ** (1 / alpha)
        base, fresh = np.minimum(params, suited), np.minimum(tokens, unique)
        size = base * (1 + PARAM_REPEATS * (1 - np.exp(-(params / base - 1) / PARAM_REPEATS)))
        size = params if "k" in law else size
        data = fresh * (1 + TOKEN_REPEATS * (1 - np.exp(-(tokens / fresh - 1) / TOKEN_REPEATS)))
    loss = E + (A / size**alpha + B / (quality * data) ** beta) ** k
    flops = 6 * params * tokens + 2 * params * limits.get("served_tokens", 0)
    allowed = params <= limits.get("max_params", np.inf) * (1 + 1e-9)
    allowed = allowed & (tokens <= (unique or np.inf) * limits.get("max_epochs", np.inf) * (1 + 1e-9))
    return np.where(allowed, loss, np.inf), np.where(allowed, flops, np.inf)


def every_run(law, limits):
    params = np.array(limits.get("params", np.geomspace(1e4, 1e14, 400)))[:, None]
    ratio = limits.get("tokens_per_param")
    return outcome(law, limits, params, params * ratio if ratio else np.geomspace(1e6, 1e17, 400))


def checked_outcome(law, limits, plan):
    if plan.epochs and plan.epochs < 0.999:
        limits = limits | {"unique_tokens": None}
    loss, flops = outcome(law, limits, plan.params, plan.tokens)
    assert plan.loss == pytest.approx(loss, rel=1e-6)
    assert plan.flops + plan.serving_flops == pytest.approx(flops)
    assert plan.params in limits.get("params", [plan.params])
    assert plan.tokens_per_param == pytest.approx(limits.get("tokens_per_param", plan.tokens_per_param))
    return loss, flops


@pytest.mark.parametrize("seed", range(40))
def test_no_run_within_the_budget_has_a_lower_loss(seed):
    law, limits, budget = random_case(seed)
    losses, flops = every_run(law, limits)
    best = losses[flops <= budget].min(initial=np.inf)
    try:
        plan = sl_tracker.plan(Fit.from_coefficients(**law), flops=budget, **limits)
    except Impossible:
        assert best == np.inf
        return
    loss, spent = checked_outcome(law, limits, plan)
    assert spent <= budget * (1 + 1e-9)
    assert loss <= best * (1 + 1.01e-4)


@pytest.mark.parametrize("seed", range(100, 125))
def test_no_cheaper_run_reaches_the_goal(seed):
    law, limits, scale = random_case(seed)
    fit = Fit.from_coefficients(**law)
    goal = fit.optimum(scale / 10).loss
    losses, flops = every_run(law, limits)
    least = flops[losses <= goal].min(initial=np.inf)
    try:
        plan = sl_tracker.plan(fit, loss=goal, **limits)
    except Impossible as refusal:
        assert least == np.inf
        assert refusal.nearest.loss > goal or refusal.nearest.params not in limits["params"]
        return
    loss, spent = checked_outcome(law, limits, plan)
    assert loss <= goal * (1 + 1e-7)
    assert spent <= least * (1 + 1e-6)
