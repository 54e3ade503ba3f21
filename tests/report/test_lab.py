"""The budget lab in Chromium, against `plan` itself."""

import re
import shlex
from decimal import Decimal

import numpy as np
import pytest

import sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.laws.forms import LAWS
from sl_tracker.planning.plans import Impossible
from sl_tracker.planning.request import PlanRequest
from sl_tracker.points.sizes import parse_size
from tests.report.studies import AWKWARD_NAMES, DRAWS, grid, html_of, tile

# Types into several fields at once, and gives the lab's tiles, or null if it refuses.
_TYPE = """(fields) => {
  const form = document.querySelector("#lab form").elements;
  for (const [name, text] of Object.entries(fields)) form[name].value = text;
  form.gpus.dispatchEvent(new Event("input", { bubbles: true }));
  if (!document.getElementById("lab-problem").hidden) return null;
  const texts = [...document.querySelectorAll("#lab-result [id]:not(.chart, .chart *, [hidden])")];
  return Object.fromEntries(texts.map((element) => [element.id.slice(4), element.textContent]));
}"""
_NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e-?\d+)?[kMBT]?"
_EMPTY = dict.fromkeys(("flops", "days", "dollars", "max_params", "params", "served_tokens"), "")


def steps_off(text, value, digits):
    """How far a shown number lies from `value`, in units of the last of its significant digits."""
    shown = parse_size(text.replace(",", ""))
    return abs(shown - value) / 10.0 ** (Decimal(f"{shown:.{digits}g}").adjusted() + 1 - digits)


def random_questions(analysis, count, seed=0):
    """Give what a lead might type, from below the data to a million times beyond it."""
    rng, run = np.random.default_rng(seed), analysis.run
    for _ in range(count):
        scale, gpus = 10 ** rng.uniform(-2, 6), int(rng.choice([1, 8, 256, 4096]))
        budgets = {
            "flops": analysis.flops,
            "days": run.days * run.hardware.gpus / gpus,
            "dollars": run.dollars,
        }
        kind = rng.choice(list(budgets))
        typed = {kind: scale * budgets[kind], "gpus": gpus, "quality": analysis.request.quality}
        for name, usual, share in (
            ("max_params", run.params, 0.5),
            ("params", run.params / 3, 0.2),
            ("served_tokens", 10 * run.tokens, 0.3),
        ):
            if rng.random() < share:
                typed[name] = usual * scale**0.5 * 10 ** rng.uniform(-1.5, 1)
        if typed.get("params", 0) > typed.get("max_params", np.inf):
            del typed["max_params"]
        if analysis.request.unique_tokens is None and rng.random() < 0.3:
            typed["quality"] = rng.uniform(0.3, 3)
        yield {name: f"{value:.4g}" for name, value in typed.items()}


def lab_errors(page, analysis, typed):
    """Type a question, and give how far each number is from `plan`'s, in units of its last digit."""
    shown = page.evaluate(_TYPE, _EMPTY | typed)
    asked = analysis.request.given | {"max_params": None, "params": None, "served_tokens": 0} | typed
    if "days" in asked:
        asked["hours"] = 24 * float(asked.pop("days"))
    try:
        plan = sl_tracker.plan(analysis.fit, **asked)
    except Impossible:
        assert shown is None, typed
        return {}
    assert shown is not None, typed
    assert ("bet" in shown) == plan.bet, typed
    size, run, loss, price, cost = (
        re.findall(_NUMBER, shown[name].replace("95%", ""))
        for name in ("size", "run", "loss", "price", "cost")
    )
    return {
        "params": steps_off(size[0], plan.params, 3),
        "tokens": steps_off(run[0], plan.tokens, 3),
        "loss": steps_off(loss[0], plan.loss, 4),
        "dollars": steps_off(cost[0], plan.dollars, 3) if not 0.01 <= plan.dollars < 1 else 0,
        "gpu_hours": steps_off(cost[2], plan.gpu_hours, 3),
        "wasted": abs(float(price[0]) - 100 * plan.wasted) / 0.1,
        "loss_interval": max(steps_off(loss[1], plan.low, 3), steps_off(loss[2], plan.high, 3)),
        "size_interval": max(steps_off(size[1], plan.params_low, 2), steps_off(size[2], plan.params_high, 2))
        if len(size) > 1
        else (plan.params_high / plan.params_low - 1) / 0.03,
    }


@pytest.fixture
def lab_of(show, tmp_path):
    def opened(analysis):
        analysis.fit.save(tmp_path / "fit.json")
        (tmp_path / "report.html").write_text(html_of(analysis), encoding="utf-8")
        return show(tmp_path / "report.html")

    return opened


@pytest.mark.parametrize(
    ("law", "limits"),
    [
        ("default", {}),
        ("chinchilla", {"unique_tokens": "40B", "quality": 0.5, "gpu": "A100"}),
        ("default", {"unique_tokens": "30B", "max_epochs": 4, "max_params": "1B"}),
        ("kaplan", {"tokens_per_param": 20}),
    ],
)
def test_typed_questions_get_the_planners_answers(lab_of, law, limits):
    points = grid().assign(
        flops=lambda rows: rows["tokens"] * (6 * rows["params"] + 4e4 * rows["params"] ** 0.4)
    )
    analysis = Analysis(sl_tracker.fit(points, law=law, draws=400), request=PlanRequest.parse(limits))
    page = lab_of(analysis)
    assert page.inner_text("#lab-answer") == analysis.verdict.headline
    answered = 0
    for typed in random_questions(analysis, 10):
        errors = lab_errors(page, analysis, typed)
        answered += bool(errors)
        for name, steps in errors.items():
            # Half a step is rounding alone. An interval's ends are interpolated more coarsely.
            assert steps <= (1 if name.endswith("interval") else 0.52), (name, typed)
    assert answered >= 7


def test_the_command_gives_the_labs_answer(lab_of, ladder_fit, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = PlanRequest.parse(
        {"gpu": f"H100 PCIe {AWKWARD_NAMES[0]}", "unique_tokens": "1T", "max_params": 2e7}
    )
    page = lab_of(Analysis(ladder_fit, request=request))
    assert tile(page, "size") == "20M"
    for typed in (
        {"flops": "5.76e23", "max_params": "7b"},
        {"gpus": "1,024", "days": "1.5", "mfu": "35%"},
        {"dollars": "$50,000", "price": "$2.50", "params": "1.3B, 3B", "served_tokens": "1 trillion"},
        {"flops": "2×10^21", "params": "", "max_params": "", "served_tokens": "0"},
    ):
        for name, text in typed.items():
            page.fill(f"[name={name}]", text)
        page.keyboard.press("Enter")
        command = page.inner_text("#lab-command")
        assert re.fullmatch(r'[\w .-]+ --gpu "H100 PCIe"[\w .-]*', command)
        plan = cli(*shlex.split(command)[1:], "--json").json
        for name, key, digits in (
            ("size", "params", 3),
            ("run", "tokens", 3),
            ("loss", "loss", 4),
            ("cost", "dollars", 3),
        ):
            assert steps_off(tile(page, name).lstrip("$"), plan[key], digits) <= 0.52, command
    assert command.startswith("sl-tracker plan --fit fit.json --flops 2e21 --unique-tokens 1T")
    page.select_option("[name=gpu]", "B200")
    assert "--gpu B200" in page.inner_text("#lab-command")


def test_a_law_of_your_own_is_answered_and_its_command_is_python(lab_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(LAWS, "mine", None)
    sl_tracker.add_law(
        "mine", lambda N, D, E, A, B, a: E + np.log1p(A / N**a) + B / D**a, E=2, A=400, B=900, a=0.3
    )
    page = lab_of(Analysis(sl_tracker.fit(grid(), law="mine", draws=DRAWS)))
    page.fill("[name=flops]", "3e22")
    plan = eval(page.inner_text("#lab-command"))
    assert plan.flops == pytest.approx(3e22)
    assert steps_off(tile(page, "size"), plan.params, 3) <= 0.52


def test_bad_typing_is_explained_and_leaves_no_answer_on_show(show, ladder_report):
    page = show(ladder_report)
    for name, text, message in [
        ("flops", "lots", "FLOPs takes a positive number, such as 1e21"),
        ("flops", "-1e21", "takes a positive number"),
        ("flops", "5,76e23", "takes a positive number"),
        ("flops", "1e21 constructor", "takes a positive number"),
        ("flops", AWKWARD_NAMES[0], "takes a positive number"),
        ("flops", "1e40", "The lab covers"),
        ("flops", "", "Type a budget"),
        ("days", "30m", "with no unit"),
        ("dollars", "0", "must be above zero"),
        ("gpus", "2.5", "whole number"),
        ("gpus", "", "needs a value"),
        ("max_params", "7", "at least 100, such as 7B"),
        ("max_params", "1,300B", "takes a positive number"),
        ("mfu", "40", "at most 1, such as 0.4 or 40%"),
        ("served_tokens", "1e25", "once its serving is paid for"),
    ]:
        page.fill(f"[name={name}]", text)
        assert message in page.inner_text("#lab-problem")
        assert not page.is_visible("#lab-answer")
        assert not page.is_visible("#lab-command")
        page.evaluate("document.getElementById('lab-reset').click()")
        assert page.is_visible("#lab-answer")


def test_the_reason_for_a_bet_and_both_walls_of_the_valley_are_shown(show, ladder_report, ladder_fit):
    page = show(ladder_report)
    page.evaluate(_TYPE, {"flops": "1e16", "params": "200k"})
    assert re.fullmatch(r"A bet\s+It takes [\d.]+× the largest D, but [^NC]*", page.inner_text("#lab-bet"))
    shown = page.evaluate(_TYPE, {"flops": "1e21", "params": "", "served_tokens": "10T"})
    plan = sl_tracker.plan(ladder_fit, flops=1e21, served_tokens="10T")
    assert steps_off(re.search(f"serving adds ({_NUMBER})", shown["cost"])[1], plan.serving_flops, 3) <= 0.52
    training = re.search(f"spending ({_NUMBER}) FLOPs on training", page.inner_text("#lab-answer"))
    assert steps_off(training[1], plan.flops, 3) <= 0.52
    losses = page.evaluate("document.getElementById('lab-valley').data[1].y")
    assert min(losses[0], losses[-1]) > min(losses) + 0.05
