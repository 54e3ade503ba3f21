"""Diagnostics of how the law meets the points: patterns, outliers, seed noise and backtests."""

from collections.abc import Iterator

import numpy as np

from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.pattern import OUTLIER, find_pattern
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.result import Fit
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable

# Effects on the loss smaller than these change no decision.
_NOTABLE_PATTERN = 0.002
_NOTABLE_OUTLIER = 0.02
_NOTABLE_SEED_NOISE = 0.002
_NAMED_OUTLIERS = 3


def check(fit: Fit) -> Iterator[Diagnostic]:
    # The default gives up on small runs on purpose, so shape is judged on a fit that weighs all alike.
    plain = Regression(fit.sample, fit.settings)
    plain.polish(1e-6)
    yield from _arc(plain)
    yield from _outliers(fit, plain)
    yield from _seed_noise(fit)
    yield from _poor_fit(fit)
    yield from _backtests(fit)


def _arc(plain: Regression) -> Iterator[Diagnostic]:
    from scipy.special import fdtrc

    pattern = find_pattern(plain)
    if not pattern.used or not pattern.spare or (size := plain.noise * pattern.share**0.5) < _NOTABLE_PATTERN:
        return
    ratio = ((pattern.used + pattern.spare) / max(1 - pattern.share, 1e-9) - pattern.spare) / pattern.used
    if fdtrc(pattern.used, pattern.spare, ratio) < 0.01:
        yield Diagnostic(
            "arc",
            False,
            f"The residuals bend in an arc of about {size:.1%} across sizes and budgets: the law's form "
            "does not "
            "quite suit these runs. The intervals allow for it.",
            "Look at the smallest and shortest runs, which are often not yet on a power law, and at "
            "whether the "
            "learning rate suits each size.",
        )


def _outliers(fit: Fit, plain: Regression) -> Iterator[Diagnostic]:
    # Far from both fits: the largest run often leaves the plain one, and is no outlier for that.
    own = np.log1p(fit.residuals["error"].to_numpy()[fit.sample.rows])
    errors = np.where(np.abs(own) < np.abs(plain.errors), own, plain.errors)
    far = np.flatnonzero(np.abs(errors) > max(OUTLIER * plain.noise, _NOTABLE_OUTLIER))
    if not far.size:
        return
    worst = far[np.argsort(-np.abs(errors[far]))][:_NAMED_OUTLIERS]
    rows = usable(fit.points).iloc[fit.sample.rows[worst]]
    named = [
        f"{run} at {format_size(tokens)} tokens ({np.expm1(-error):+.1%})"
        for run, tokens, error in zip(rows["run"], rows["tokens"], errors[worst], strict=True)
    ]
    more = f", and {far.size - len(named)} more" if far.size > len(named) else ""
    yield Diagnostic(
        "outlier",
        False,
        f"Far from the trend of the other runs: {', '.join(named)}{more}.",
        "Look for a loss spike, a changed setting or a mistyped size; leave the run out if it is faulty.",
    )


def _seed_noise(fit: Fit) -> Iterator[Diagnostic]:
    cell, loss = fit.sample.cell, np.log(fit.sample.loss)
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


def _poor_fit(fit: Fit) -> Iterator[Diagnostic]:
    best = fit.residuals.sort_values("fitted")["error"].head(max(len(fit.residuals) // 2, 3))
    if (miss := best.abs().median()) > TOLERATED_ERROR:
        yield Diagnostic(
            "poor_fit",
            True,
            f"The law misses even the better half of the runs by {miss:.1%} as a rule.",
            "Check that all runs share their data, tokenizer and validation set; if not, assign each its "
            "study.",
        )


def _backtests(fit: Fit) -> Iterator[Diagnostic]:
    if (miss := fit.hidden_size_error) > TOLERATED_ERROR:
        yield Diagnostic(
            "backtest",
            bool(miss > 2 * TOLERATED_ERROR),
            f"Fitted without the largest size, the law misses it by {miss:.1%}.",
            "Check that size's recipe against the others, and train another near it before extrapolating.",
        )
    ours, baseline = fit.backtests["error"], fit.backtests["baseline_error"]
    if len(ours) and ours.mean() > max(1.5 * baseline.mean(), 0.01):
        yield Diagnostic(
            "baseline",
            False,
            f"In backtests a polynomial in the logs misses by {baseline.mean():.1%}, and the law by "
            f"{ours.mean():.1%}.",
            "Try another law, and keep extrapolations short.",
        )
