"""Suggested and planned runs come with all that it takes to launch them."""

import numpy as np
import pytest
import torch

import sl_tracker
from sl_tracker import InputError, suggest
from sl_tracker.planning.shapes import TransformerFamily


def check_launchable(run, decay=0.2):
    steps = [budget / run["tokens_per_step"] for budget in run["budgets"]]
    assert all(count.is_integer() for count in steps)
    assert steps[-1] == run["steps"]
    assert steps[0] >= max(128, 5 * run["warmup_steps"])
    assert (1 - decay) * steps[0] >= 2 * run["warmup_steps"] - 1
    assert 0 < run["lr"] < 0.1


@pytest.mark.parametrize("seed", range(25))
def test_any_first_ladder_can_be_launched_or_is_refused_with_a_budget_that_can(seed):
    random = np.random.default_rng(seed)
    options = {
        "vocabulary": [None, 256, 32_000, 256_000],
        "tokens_per_step": [None, None, 4096, 2**20],
        "warmup_steps": [None, None, 0, 1000],
        "decay": [0.2, 0.2, 0.1, 0.8],
        "sizes": [None, None, None, list(4e8 * 1.8 ** np.arange(6))],
    }
    given = {name: values[random.integers(4)] for name, values in options.items()}
    given["context"], flops = given["vocabulary"] and 1024, 10 ** random.uniform(13, 23)
    try:
        ladder = suggest(flops=flops, **given)
    except InputError as refusal:
        flops = float(str(refusal).split(" FLOPs")[0].split()[-1])
        ladder = suggest(flops=flops, **given)
    assert 0.75 * flops < ladder.flops <= flops
    assert ladder.runs["id"].nunique() == len(ladder.runs) >= 5
    assert ladder.runs["action"].iloc[-1] == "hold out"
    for run in ladder.runs.to_dict("records"):
        check_launchable(run, given["decay"])
        assert run["tokens_per_step"] == (given["tokens_per_step"] or run["tokens_per_step"])
        assert run["tokens_per_step"] % (given["context"] or 1) == 0
        if run["width"]:
            assert given["vocabulary"] * run["width"] <= run["params"] / 2


def test_a_built_in_shape_has_the_parameters_of_the_model_that_it_describes():
    run = suggest(flops=1e16, vocabulary=300, context=64).runs.iloc[0]
    layer = torch.nn.TransformerEncoderLayer(run["width"], run["heads"], 4 * run["width"], bias=False)
    matrices = sum(weights.numel() for weights in layer.parameters() if weights.dim() == 2)
    assert run["params"] == run["depth"] * matrices + 300 * run["width"]
    assert run["shape"] == f"{run['width']}x{run['depth']}"


@pytest.mark.parametrize("count", ["params", "non_embedding_params", "flops_per_token"])
def test_the_family_has_a_shape_near_any_size(count):
    family = TransformerFamily(32_000, 2048, count)
    for size in np.geomspace(family.smallest, 1e12, 60):
        assert family.nearest(size) == pytest.approx(size, rel=0.08)
    assert family.nearest(family.smallest / 2) is None


def test_sizes_keep_their_names_and_those_that_are_mostly_embedding_are_dropped():
    sizes = {"tiny": "5M", "xs": "60M", "s": "124M", "m": "350M", "l": "760M", "xl": "1.5B"}
    ladder = suggest(flops=1e21, sizes=sizes, vocabulary=50_257, context=1024)
    assert list(ladder.runs["shape"]) == ["xs", "s", "m", "l", "xl"]
    assert "mostly embedding, and are not used: tiny" in str(ladder)
    written = suggest(flops=1e21, sizes=[f"{name}={size}" for name, size in sizes.items()])
    assert list(written.runs["shape"]) == list(sizes)


@pytest.fixture(scope="module")
def recorded(make_study):
    study = make_study()
    study["lr"], study["batch_tokens"] = 3e-3 * (study["params"] / 1e7) ** -0.5, 65_536
    return sl_tracker.fit(study.assign(warmup_steps=150), draws=20)


def test_next_runs_keep_to_the_rules_of_the_studys_own_runs(recorded):
    suggestion = suggest(recorded, flops=3e21, target_flops=1e23, vocabulary=8192, context=1024)
    runs = suggestion.runs
    assert runs["params"].max() > 1e9
    assert list(runs["lr"]) == pytest.approx(list(3e-3 * (runs["params"] / 1e7) ** -0.5), rel=0.03)
    assert (set(runs["tokens_per_step"]), set(runs["warmup_steps"])) == ({65_536}, {150})
    for run in runs.to_dict("records"):
        check_launchable(run)
        assert run["shape"] == (
            f"as {run['params']:.0f}" if run["params"] <= 6.4e8 else f"{run['width']}x{run['depth']}"
        )
    assert "Rules of thumb" not in str(suggestion)


def test_a_run_keeps_its_id_for_as_long_as_it_is_the_same_run():
    ladder = suggest(flops=1e19, tokens_per_step=65_536).runs
    assert list(suggest(flops="1e19", tokens_per_step="65536").runs["id"]) == list(ladder["id"])
    assert not set(suggest(flops=1e19, tokens_per_step=32_768).runs["id"]) & set(ladder["id"])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"vocabulary": 256}, "both vocabulary and context"),
        ({"vocabulary": 2.5, "context": 8}, "whole number"),
        ({"vocabulary": 1e12, "context": 8}, "every model would be mostly embedding"),
        ({"vocabulary": 256, "context": 1000, "tokens_per_step": 4096}, "whole number of sequences"),
        (
            {"vocabulary": 256_000, "context": 8, "target_params": "50M", "target_tokens": "1B"},
            "larger than the",
        ),
        ({"warmup_steps": -5}, "warmup_steps"),
        ({"checkpoints": {"a": "."}}, "no runs yet"),
    ],
)
def test_wrong_launch_settings_are_explained(given, words):
    with pytest.raises(InputError, match=words):
        suggest(flops=1e20, **given)


def test_a_plan_is_a_run_of_the_built_in_family_within_its_budget_and_limits():
    law = sl_tracker.Fit.published("besiroglu")
    plan = sl_tracker.plan(law, flops=1e23, max_params="7B", vocabulary=32_000, context=4096)
    run = plan.launch
    check_launchable(vars(run))
    assert 6.7e9 < run.params == 12 * run.depth * run.width**2 + 32_000 * run.width <= 7e9
    assert 0.95e23 < 6 * run.params * run.budgets[0] <= 1e23
    assert f"width {run.width}, {run.depth} layers, {run.heads} heads" in str(plan)
    assert "Rules of thumb" in str(plan)


def test_a_plan_chooses_among_named_sizes_and_follows_the_studys_rules(recorded):
    plan = sl_tracker.plan(recorded, flops=1e21, sizes={"s": "300M", "m": "2.5B", "l": "30B"})
    assert (plan.launch.shape, plan.params, plan.launch.tokens_per_step) == ("m", 2.5e9, 65_536)
    assert plan.launch.lr == pytest.approx(3e-3 * 250**-0.5, rel=0.03)
    with pytest.raises(InputError, match="give one of them"):
        sl_tracker.plan(recorded, flops=1e21, sizes={"s": "300M"}, params="1B")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"vocabulary": 256_000, "context": 64}, "half embedding"),
        ({"tokens_per_step": 2**24}, "too few for a warm-up"),
    ],
)
def test_a_plan_that_cannot_be_launched_says_why(fitted, given, words):
    plan = sl_tracker.plan(fitted, flops=1e16, **given)
    assert plan.launch is None
    assert words in str(plan)


def test_the_commands_and_the_report_give_the_same_settings(cli, ladder_csv, tmp_path):
    source = ("--csv", ladder_csv, "--draws", 20, "--vocabulary", 256, "--context", 256)
    source += ("--tokens-per-step", 16_384, "--warmup-steps", 128)
    launch = cli("plan", *source, "--flops", "1e18", "--json").json["launch"]
    check_launchable(launch)
    asked = ("--target-flops", "1e18", "--checkpoints", f"wsd-d384x10-s0={tmp_path}", "--json")
    runs = cli("suggest", *source, *asked).json["runs"]
    assert {(run["tokens_per_step"], run["warmup_steps"]) for run in (launch, *runs)} == {(16_384, 128)}
    assert "extend" in [run["action"] for run in runs]
    assert cli("fit", *source, "--flops", "1e18", "--out", tmp_path / "analysis").code == 0
    page = (tmp_path / "analysis" / "report.html").read_text()
    assert f"{launch['steps']:,} steps of 16,384 tokens, 128 of them warm-up" in page
    assert "Launch with" in page
