"""The checks on a fit. Each finding says in plain words what may be wrong, and what to do."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.allocation import allocation_exponents
from sl_tracker.fitting.backtests import TOLERATED_ERROR, holdout_error
from sl_tracker.fitting.jumps import find_jump
from sl_tracker.fitting.regression import OUTLIER, Regression, measure_misfit
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import PARAMS, TOKENS, Law
from sl_tracker.numerics import Array, group_close_values, interval
from sl_tracker.points.origins import header_of
from sl_tracker.points.sizes import format_size
from sl_tracker.sources.checkpoints import possible_checkpoints
from sl_tracker.sources.headers import column_flag
from sl_tracker.wording import format_change, format_ratio

# Two exponents that differ by this much put the best size a factor of 1.6 apart at 100 times the compute.
_ALLOCATION_GAP = 0.1
# Levels that all lie within about a factor of two cannot show a power law.
_LEAST_SPAN = 1.9

# Effects on the loss smaller than these change no decision.
_NOTABLE_MISFIT = 0.002
_NOTABLE_OUTLIER = 0.02
_NOTABLE_SEED_NOISE = 0.002
_NAMED_OUTLIERS = 3


@dataclass(frozen=True)
class Diagnostic:
    """One finding about a fit, with advice. A fit with a `serious` finding should not be planned on."""

    name: str
    serious: bool
    finding: str
    advice: str

    @property
    def label(self) -> str:
        return "Warning" if self.serious else "Note"

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


def diagnose(
    plain: Regression, surface: Surface, backtests: pd.DataFrame, pin: Collection[str], rows: pd.DataFrame
) -> list[Diagnostic]:
    """Run every check, and put the serious findings first.

    Args:
        plain: The fit that weighs all points alike. The default gives up on small runs on purpose, so the
            shape of the residuals is judged on this one.
        surface: The fit that is being checked.
        backtests: Its backtests.
        pin: The coefficients that were held.
        rows: Each point's row of the points table.
    """
    sample, law = plain.sample, surface.law
    found = [*_few_levels(sample, law), *_few_points(sample, law.free - len(pin))]
    if law.has_optimum and sample.on_one_line:
        found += _one_line(sample)
    elif law.has_optimum:
        for check in (_loose_exponents, _unbracketed, _methods_disagree):
            found += check(sample, surface)
    if "E" in law.coefficients and "E" not in pin:
        found += _loose_floor(plain, surface)
    fitted = surface.fitted(sample)
    found += [
        *_arc(plain),
        *_outliers(plain, fitted, rows["run"].tolist()),
        *_jump(plain, rows),
        *_checkpoints(rows),
        *_seed_noise(sample),
    ]
    found += [*_poor_fit(sample, fitted), *_backtests(backtests)]
    return sorted(found, key=lambda diagnostic: not diagnostic.serious)


def _few_levels(sample: Sample, law: Law) -> Iterator[Diagnostic]:
    for column, _, word in law.scales:
        count = group_close_values(sample.inputs[column]).max() + 1
        advice = f"Train at least four {word}s, each about twice the last."
        span = sample.inputs[column].max() / sample.inputs[column].min()
        if count > 2 and span < _LEAST_SPAN:
            finding = f"The {word}s span only {format_ratio(span)}, so any quirk of one passes for a trend."
            yield Diagnostic(f"few_{column}", True, finding, advice)
        elif count < 4:
            effect = (
                "cannot show how the gain from it fades" if count < 3 else "leave none over to test its curve"
            )
            finding = f"There are only {count} {word}s, which {effect}."
            yield Diagnostic(f"few_{column}", bool(count < 3), finding, advice)


def _few_points(sample: Sample, free: int) -> Iterator[Diagnostic]:
    points = sample.cell.max() + 1
    if points < free + 2:
        yield Diagnostic(
            "few_points",
            True,
            f"{points} distinct points cannot test a law with {free} free coefficients: it can pass through "
            "nearly all of them.",
            "Add token budgets to each trunk; a branch costs a fifth of a run.",
        )


def _one_line(sample: Sample) -> Iterator[Diagnostic]:
    size, tokens = np.log(sample.params), np.log(sample.tokens)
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


def _loose_exponents(sample: Sample, surface: Surface) -> Iterator[Diagnostic]:
    """Judge by what each input does to the loss, since alpha and beta trade off against k harmlessly."""
    middle = np.exp(np.log([sample.params, sample.tokens]).mean(axis=1))
    for axis, (column, _, word) in enumerate((PARAMS, TOKENS)):
        ends = np.tile(middle[:, None], 2)
        ends[axis] = sample.inputs[column].min(), sample.inputs[column].max()
        loss = np.log(surface.law_loss(*ends))
        gain, low, _ = interval(loss[:, :1] - loss[:, 1:])
        if low[0] < max(0.1 * gain[0], 1e-3):
            yield Diagnostic(
                "unidentified",
                True,
                f"A larger {word} has no clear effect in these runs ({gain[0]:.1%} of the loss "
                "over its whole range), so its exponent and the optimum are not determined.",
                f"Widen the range of {word}s, and check that the learning rate suits each.",
            )


def _unbracketed(sample: Sample, surface: Surface) -> Iterator[Diagnostic]:
    flops = np.array([sample.flops.max()])
    size = surface.first(1).best_params(flops)[0]
    best, tried = (flops / surface.cost(size) / size)[0], sample.tokens / sample.params
    if not tried.min() / 1.5 <= best <= tried.max() * 1.5:
        yield Diagnostic(
            "optimum_outside",
            False,
            f"The optimum lies near {best:,.3g} tokens per parameter, outside the {tried.min():,.3g} to "
            f"{tried.max():,.3g} that the runs cover, so no run confirms it.",
            f"Add runs with {'fewer' if best < tried.min() else 'more'} tokens per parameter.",
        )


def _methods_disagree(sample: Sample, surface: Surface) -> Iterator[Diagnostic]:
    own, *others = allocation_exponents(sample, surface.first(1)).to_dict("records")
    for other in others:
        apart = not other["low"] <= own["exponent"] <= other["high"]
        if apart and abs(other["exponent"] - own["exponent"]) > _ALLOCATION_GAP:
            yield Diagnostic(
                "methods_disagree",
                False,
                f"The best size grows as C^{own['exponent']:.2f} on the surface, "
                f"but as C^{other['exponent']:.2f} by the {other['method']} method.",
                "Treat the best size as less sure than its interval; more sizes at the largest budget "
                "would settle it.",
            )


def _loose_floor(plain: Regression, surface: Surface) -> Iterator[Diagnostic]:
    floor, low, high = (value[0] for value in interval(surface.coefficients["E"][:, None]))
    # The default's priors hold E near a usual value, which the points alone may not bear out.
    alone = plain.form.coefficients(plain.best[None])["E"][0]
    low, high = min(low, alone), max(high, alone)
    if high - low > 0.25 * surface.frontier:
        yield Diagnostic(
            "floor",
            False,
            f"The floor E is not pinned down: {floor:.3g}, but anywhere from {low:.3g} to {high:.3g}.",
            "Do not read it as the entropy of the data. Larger runs narrow it; if you know it, pin it.",
        )


def _arc(plain: Regression) -> Iterator[Diagnostic]:
    misfit = measure_misfit(plain)
    if not misfit.used or not misfit.spare or (size := plain.noise * misfit.share**0.5) < _NOTABLE_MISFIT:
        return
    from scipy.special import fdtrc  # A saved law answers without SciPy, which is slow to import.

    ratio = ((misfit.used + misfit.spare) / max(1 - misfit.share, 1e-9) - misfit.spare) / misfit.used
    if fdtrc(misfit.used, misfit.spare, ratio) < 0.01:
        yield Diagnostic(
            "arc",
            False,
            f"The residuals bend in an arc of about {size:.1%} across sizes and budgets: the law's form "
            "does not quite suit these runs. The intervals allow for it.",
            "Look at the smallest and shortest runs, which are often not yet on a power law, and at "
            "whether the learning rate suits each size.",
        )


def _outliers(plain: Regression, fitted: Array, runs: Sequence[str]) -> Iterator[Diagnostic]:
    # An outlier must be far from both fits. The largest run often leaves the plain one, and is not faulty for
    # that.
    own = np.log(fitted / plain.sample.loss)
    errors = np.where(np.abs(own) < np.abs(plain.errors), own, plain.errors)
    far = np.flatnonzero(np.abs(errors) > max(OUTLIER * plain.noise, _NOTABLE_OUTLIER))
    if not far.size:
        return
    worst = far[np.argsort(-np.abs(own[far]))][:_NAMED_OUTLIERS]
    budgets = [
        f" at {format_size(tokens)} tokens" * plain.sample.has_tokens for tokens in plain.sample.tokens[worst]
    ]
    named = [
        f"{runs[at]}{budget} by {format_change(np.expm1(own[at]))}"
        for at, budget in zip(worst, budgets, strict=True)
    ]
    more = f", and {far.size - len(named)} more" if far.size > len(named) else ""
    yield Diagnostic(
        "outlier",
        False,
        f"Far from the trend of the other runs: the law misses {', '.join(named)}{more}.",
        "Look for a loss spike, a changed setting or a mistyped size; leave the run out if it is faulty.",
    )


def _jump(plain: Regression, rows: pd.DataFrame) -> Iterator[Diagnostic]:
    if jump := find_jump(plain, rows):
        remedy = "give the two groups a study each"
        if jump.formula:
            remedy = f"fit the later ones alone with {column_flag('study', jump.formula)} --study 1"
        yield Diagnostic(
            "jump",
            jump.is_clear,
            f"The loss jumps between earlier and later runs: {jump.later} are {abs(jump.change):.1%} "
            f"{'better' if jump.change < 0 else 'worse'} than the trend of the others, which bends the law.",
            "Look for a change of code, data or evaluation at that point. Train the earlier runs again, or "
            f"{remedy}.",
        )


def _checkpoints(rows: pd.DataFrame) -> Iterator[Diagnostic]:
    if step := possible_checkpoints(rows):
        cure = "keep only the last row of each run"
        if step != "tokens":
            cure = f"{column_flag('name', header_of(rows, 'run'))} keeps only the last of each run"
        yield Diagnostic(
            "checkpoints",
            False,
            f"Each run has rows at evenly spaced values of {step!r}. Are they checkpoints from the middle of "
            "a schedule? They were fitted as final losses.",
            f"If they are, {cure}. If each had a decay of its own, say so with --column annealed=1.",
        )


def _seed_noise(sample: Sample) -> Iterator[Diagnostic]:
    cell, loss = sample.cell, np.log(sample.loss)
    counts = np.bincount(cell)
    repeated = counts > 1
    squares = np.bincount(cell, (loss - (np.bincount(cell, loss) / counts)[cell]) ** 2)
    deviations = np.sqrt(squares[repeated] / (counts[repeated] - 1))
    if deviations.size and deviations.max() > _NOTABLE_SEED_NOISE:
        yield Diagnostic(
            "seed_noise",
            False,
            f"Runs with the same N and D scatter by {np.median(deviations):.2%} as a rule, "
            f"and by up to {deviations.max():.2%}.",
            "Smaller differences between runs mean nothing; add seeds where the scatter is largest.",
        )


def _poor_fit(sample: Sample, fitted: Array) -> Iterator[Diagnostic]:
    best = np.argsort(fitted)[: max(len(sample) // 2, 3)]
    if (miss := np.median(np.abs(fitted / sample.loss - 1)[best])) > TOLERATED_ERROR:
        yield Diagnostic(
            "poor_fit",
            True,
            f"The law misses even the better half of the runs by {miss:.1%} as a rule.",
            "Check that all runs share their data, tokenizer and validation set; if not, assign each its "
            "study.",
        )


def _backtests(backtests: pd.DataFrame) -> Iterator[Diagnostic]:
    if (miss := holdout_error(backtests)) > TOLERATED_ERROR:
        yield Diagnostic(
            "backtest",
            bool(miss > 2 * TOLERATED_ERROR),
            f"Fitted without the largest size, the law misses it by {miss:.1%}.",
            "Check that size's recipe against the others, and train another near it before extrapolating.",
        )
    ours, baseline = backtests["error"], backtests["baseline_error"]
    if len(ours) and ours.mean() > max(1.5 * baseline.mean(), 0.01):
        yield Diagnostic(
            "baseline",
            False,
            f"In backtests a polynomial in the logs misses by {baseline.mean():.1%}, and the law by "
            f"{ours.mean():.1%}.",
            "Try another law, and keep extrapolations short.",
        )
