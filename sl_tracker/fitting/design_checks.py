"""Diagnostics of the study's design: what these runs can and cannot tell."""

from collections.abc import Iterator

import numpy as np

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.optimum import best_params, has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import COLUMNS, WORDS
from sl_tracker.points.levels import levels

# Exponents of the optimum this far apart put N* a factor of 1.6 apart after 100 times the compute.
_ALLOCATION_GAP = 0.1


def check(fit: Fit) -> Iterator[Diagnostic]:
    yield from _few_levels(fit)
    yield from _few_points(fit)
    if has_optimum(fit.surface.law):
        for each in (
            [_one_line] if fit.sample.on_one_line else [_loose_exponents, _unbracketed, _methods_disagree]
        ):
            yield from each(fit)
    yield from _loose_floor(fit)


def _few_levels(fit: Fit) -> Iterator[Diagnostic]:
    for letter in fit.surface.law.variables:
        count, word = levels(fit.sample.variables[letter]).max() + 1, WORDS[letter]
        if count < 4:
            effect = (
                "cannot show how the gain from it fades" if count < 3 else "leave none over to test its curve"
            )
            yield Diagnostic(
                f"few_{COLUMNS[letter]}",
                bool(count < 3),
                f"There are only {count} {word}s, which {effect}.",
                f"Train at least four {word}s, each about twice the last.",
            )


def _few_points(fit: Fit) -> Iterator[Diagnostic]:
    points = fit.sample.cell.max() + 1
    free = fit.surface.law.free - len(fit.settings.pin)
    if points < free + 2:
        yield Diagnostic(
            "few_points",
            True,
            f"{points} distinct points cannot test a law with {free} free coefficients: it passes through "
            "them all.",
            "Add token budgets to each trunk; a branch costs a fifth of a run.",
        )


def _one_line(fit: Fit) -> Iterator[Diagnostic]:
    size, tokens = np.log(fit.sample.params), np.log(fit.sample.tokens)
    slope = np.polyfit(size - size.mean(), tokens, 1)[0]
    line = "Token counts follow from model sizes along one line"
    if abs(slope - 1) < 0.1:
        line = f"All runs have about {np.exp((tokens - size).mean()):,.3g} tokens per parameter"
    elif abs(slope + 1) < 0.1:
        line = "All runs have the same compute"
    yield Diagnostic(
        "unidentified",
        True,
        f"{line}, so the effects of N and D cannot be told apart, and the optimum is not determined.",
        "Give some sizes a quarter and four times their tokens. Until then, trust forecasts along that "
        "line only.",
    )


def _loose_exponents(fit: Fit) -> Iterator[Diagnostic]:
    """Judged by what each variable does to the loss, since alpha and beta trade off against k harmlessly."""
    sample = fit.sample
    middle = np.exp(np.log([sample.params, sample.tokens]).mean(axis=1))
    for axis, letter in enumerate("ND"):
        ends = np.tile(middle[:, None], 2)
        ends[axis] = sample.variables[letter].min(), sample.variables[letter].max()
        loss = np.log(fit.surface.law_loss(*ends))
        gain, low, _ = fit.surface.interval(loss[:, :1] - loss[:, 1:])
        if low[0] < max(0.1 * gain[0], 1e-3):
            yield Diagnostic(
                "unidentified",
                True,
                f"A larger {WORDS[letter]} has no clear effect in these runs ({gain[0]:.1%} of the loss "
                "over its "
                "whole range), so its exponent and the optimum are not determined.",
                f"Widen the range of {WORDS[letter]}s, and check that the learning rate suits each.",
            )


def _unbracketed(fit: Fit) -> Iterator[Diagnostic]:
    flops = np.array([fit.sample.flops.max()])
    size = best_params(fit.surface.first(1), flops)[0]
    best, tried = (flops / fit.cost(size) / size)[0], fit.sample.tokens / fit.sample.params
    if not tried.min() / 1.5 <= best <= tried.max() * 1.5:
        yield Diagnostic(
            "optimum_outside",
            False,
            f"The optimum lies near {best:,.3g} tokens per parameter, outside the {tried.min():,.3g} to "
            f"{tried.max():,.3g} that the runs cover, so no run confirms it.",
            f"Add runs with {'fewer' if best < tried.min() else 'more'} tokens per parameter.",
        )


def _methods_disagree(fit: Fit) -> Iterator[Diagnostic]:
    surface, *others = fit.allocations.to_dict("records")
    for other in others:
        apart = not other["low"] <= surface["exponent"] <= other["high"]
        if apart and abs(other["exponent"] - surface["exponent"]) > _ALLOCATION_GAP:
            yield Diagnostic(
                "methods_disagree",
                False,
                f"The best size grows as C^{surface['exponent']:.2f} on the surface, "
                f"but as C^{other['exponent']:.2f} by the {other['method']} method.",
                "Treat the best size as less sure than its interval; more sizes at the largest budget "
                "would settle it.",
            )


def _loose_floor(fit: Fit) -> Iterator[Diagnostic]:
    if "E" not in fit.coefficients or "E" in fit.settings.pin:
        return
    floor, low, high = (value[0] for value in fit.surface.interval(fit.surface.coefficients["E"][:, None]))
    if high - low > 0.25 * fit.surface.frontier:
        yield Diagnostic(
            "floor",
            False,
            f"The floor E is not pinned down: {floor:.3g}, but anywhere from {low:.3g} to {high:.3g}.",
            "Do not read it as the entropy of the data. Larger runs narrow it; if you know it, pin it.",
        )
