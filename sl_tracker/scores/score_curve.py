"""`fit_score`: a downstream score, forecast through the loss."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.fitting.intervals import read_level
from sl_tracker.fitting.result import Fit, Sizes, require_fit
from sl_tracker.limits import DEFAULT_LEVEL, MAX_STEPS
from sl_tracker.numerics import Array, find_root, interval_columns
from sl_tracker.scores.link import Link, ScoreSample, fit_link, lack_of_signal
from sl_tracker.scores.score_columns import check_score_range, full_scale, read_score, steps_in_name
from sl_tracker.wording import format_level

_BATCH = 1000
_WORSE_THAN_CHANCE = 0.1

_CURVE_ROWS = 7


@dataclass(frozen=True, eq=False)
class ScoreCurve:
    """A score against loss, from `fit_score`.

    With k `steps` the link gives the rate p of one step, and the score is p^k.
    """

    fit: Fit
    name: str
    points: pd.DataFrame
    steps: int
    # These are the scores at 0 and at 1 of the link: (0, 100) for percentages, and (1, 0) for an error rate.
    worst: float
    best: float
    # The link is None if the score cannot be forecast yet, and `refusal` then says why.
    link: Link | None
    refusal: str = ""

    @property
    def chance(self) -> float:
        """The fitted score of guessing."""
        return float(_score(self, self.link.floor)[0, 0]) if self.link else math.nan

    @property
    def ceiling(self) -> float:
        """The fitted best possible score."""
        return float(_score(self, self.link.top)[0, 0]) if self.link else math.nan

    def at_loss(self, loss: ArrayLike, *, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
        """Give the score of runs whose loss is known.

        Args:
            loss: One loss or several.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            A row for each, with `loss`, `score`, `score_low` and `score_high`.

        Raises:
            InputError: A loss is not above zero, or the level is out of range.

        Example:
            >>> scores = curve.at_loss([0.7, 0.6])
        """
        losses = np.ravel(np.asarray(loss, dtype=float))
        if not (losses > 0).all():
            raise InputError(f"a loss must be above zero, not {losses[~(losses > 0)][0]:g}")
        level = read_level(level, self.fit.surface.size - 1)
        return pd.DataFrame({"loss": losses} | scores_at(self, losses, level))

    def predict(self, params: Sizes, tokens: Sizes, *, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
        """Forecast the score of runs.

        Args:
            params, tokens: The runs, as for `Fit.predict`.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            The table of `Fit.predict` with `score`, `score_low` and `score_high`. The interval holds the
            uncertainty of both the loss and the curve. The scores are NaN if the curve has a `refusal`.

        Raises:
            InputError: A size or the level is out of range.

        Example:
            >>> forecast = curve.predict("50M", "1B")
        """
        runs = self.fit.predict(params, tokens, level=level)
        batches = [runs[first : first + _BATCH] for first in range(0, len(runs), _BATCH)]
        scores = [
            scores_at(self, self.fit.surface(batch["params"], batch["tokens"]), level) for batch in batches
        ]
        return runs.assign(**{name: np.hstack([part[name] for part in scores]) for name in scores[0]})

    def loss_for(self, target: float) -> float:
        """Find the loss at which a run is expected to reach a score.

        Args:
            target: The score, on the scale of the table's own.

        Returns:
            The loss, which `plan` can take as its goal.

        Raises:
            InputError: The score cannot be forecast yet, or the curve never reaches the target.

        Example:
            >>> loss = curve.loss_for(0.65)
        """
        if self.link is None:
            raise InputError(self.refusal)
        _check_number("the target", target)
        link = self.link

        def expected(loss: Array) -> Array:
            return np.ravel(_score(self, link(loss))[0])

        ends = link.frontier * np.array([[1e-6], [1e6]])
        loss = float(find_root(lambda loss: expected(loss) - target, ends[0], ends[1], steps=40)[0])
        if math.isnan(loss):
            best, worst = expected(ends[:, 0])
            raise InputError(
                f"no loss gives {self.name} {target:g}: a target must lie between chance, {worst:.3g}, and "
                f"{best:.3g}, where the fitted curve ends. Larger runs may show that it goes further"
            )
        return loss


def scores_at(curve: ScoreCurve, loss: Array, level: float = DEFAULT_LEVEL) -> dict[str, Array]:
    """Give the score's columns for losses shaped (m,), or (draws, m) as the fit's surface gives them."""
    share = curve.link(loss) if curve.link else np.full((1, loss.shape[-1]), np.nan)
    columns = interval_columns("score", _score(curve, share), level)
    return columns | {"step_rate": share[0]} if curve.steps > 1 else columns


def _score(curve: ScoreCurve, share: Array) -> Array:
    return curve.worst + (curve.best - curve.worst) * share**curve.steps


def fit_score(
    fit: Fit,
    name: str,
    *,
    chance: float | None = None,
    ceiling: float | None = None,
    steps: int | None = None,
) -> ScoreCurve:
    """Fit the score in column `name` of the fit's points against their loss.

    Args:
        fit: A law that was fitted to points.
        name: The column or metric that holds the score, as fractions or as percentages.
        chance: The score of guessing. It is fitted unless given.
        ceiling: The best possible score. It is fitted unless given.
        steps: The number of consecutive correct steps that the score needs. A name like "exact_match@5"
            implies it.

    Returns:
        The curve. If the score has not yet moved enough to be forecast, its `refusal` says why.

    Raises:
        InputError: The points have no such score, or its values are out of range or on two scales.

    Example:
        >>> curve = sl_tracker.fit_score(fit, "accuracy", chance=0.25)
    """
    require_fit(fit)
    steps = steps_in_name(name) if steps is None else steps
    if isinstance(steps, bool) or not isinstance(steps, Integral) or not 1 <= steps <= MAX_STEPS:
        raise InputError(f"steps must be a whole number from 1 to {MAX_STEPS:,}, not {steps!r}")
    points = read_score(fit, name)
    worst, best = _ends(points, name, chance, ceiling)
    loss, observed = points["loss"].to_numpy(), points["score"].to_numpy()

    def share_of(score: ArrayLike) -> Array:
        return np.asarray(((np.asarray(score) - worst) / (best - worst)) ** (1 / steps))

    share = share_of(observed)
    floor, top = (None if end is None else float(share_of(end)) for end in (chance, ceiling))
    # A k-step score of zero says only that p is small, and a score near zero gives p only roughly.
    known = (share > 0) | (steps == 1)
    weight = (share[known] / share.max(initial=1e-9)) ** max(steps - 2, 0)
    trunk = pd.factorize(points["run"][known])[0]
    sample = ScoreSample(loss[known], share[known], trunk, weight, floor, top)
    link, refusal = None, ""
    if lack := lack_of_signal(sample):
        refusal = f"{name} cannot be forecast yet: {lack}."
        if len(points):
            refusal += f" Its {len(points)} values run from {observed.min():.3g} to {observed.max():.3g}."
    else:
        link = fit_link(sample, fit.surface.size - 1, fit.settings.seed)
    return ScoreCurve(fit, name, points, steps, worst, best, link, refusal)


def _ends(
    points: pd.DataFrame, name: str, chance: float | None, ceiling: float | None
) -> tuple[float, float]:
    """Give the worst and the best score that the column's scale allows."""
    given = {word: value for word, value in (("chance", chance), ("ceiling", ceiling)) if value is not None}
    for word, value in given.items():
        _check_number(word, value)
    scale = full_scale(points, name, max(given.values(), default=0))
    score = points["score"]
    if ceiling is None:
        rises = len(points) < 2 or points["loss"].rank().cov(score.rank()) <= 0
    elif ceiling == chance:
        raise InputError(f"chance and ceiling must differ, and both are {ceiling:g}")
    else:
        rises = ceiling == scale or ceiling > (score.median() if chance is None else chance)
        low, high = (0, ceiling) if rises else (ceiling, scale)
        check_score_range(points, name, low, high, f"its ceiling is {ceiling:g}")
    if chance is not None:
        if scale > 1 and 0 < chance < 1 and score.min() > 10 * chance:
            raise InputError(f"{name} holds percentages, so its chance is one too; not {chance:g}")
        if (chance - score if rises else score - chance).quantile(0.75) > _WORSE_THAN_CHANCE * scale:
            raise InputError(f"a quarter of the {name} values are far worse than its chance of {chance:g}")
    return (0.0, scale) if rises else (scale, 0.0)


def _check_number(word: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 100:
        raise InputError(f"{word} must be a fraction from 0 to 1 or a percentage up to 100, not {value!r}")


def describe_score(
    curve: ScoreCurve, params: Sizes, tokens: Sizes, level: float
) -> tuple[dict[str, Any], str]:
    """Give one run's score as JSON keys and in words.

    One that cannot be forecast yet is NaN, with the reason.
    """
    name = curve.name
    run = curve.predict(params, tokens, level=level).iloc[0]
    record = {key: run[key] for key in ("score", "score_low", "score_high")}
    record |= {"score_name": name, "score_note": curve.refusal}
    if curve.refusal:
        return record, curve.refusal
    seen = curve.points["score"]
    lines = [
        f"{name} {run['score']:.3g} "
        f"({format_level(level)}: {run['score_low']:.3g} to {run['score_high']:.3g})",
        f"Through the loss, from {len(seen):,} points that score {seen.min():.3g} to {seen.max():.3g}; "
        f"the fitted curve runs from {round(curve.chance, 4):.3g} to {curve.ceiling:.3g}.",
    ]
    record |= {"chance": curve.chance, "ceiling": curve.ceiling}
    if curve.steps > 1:
        losses = np.append(curve.points["loss"], run["loss"])
        table = curve.at_loss(np.linspace(losses.max(), losses.min(), _CURVE_ROWS))
        table = table[["loss", "step_rate", "score"]]
        record |= {"steps": curve.steps, "step_rate": run["step_rate"], "step_curve": table}
        shown = table.set_axis(["loss", "p", f"p^{curve.steps}"], axis=1)
        lines.append(
            f"It needs {curve.steps} right steps in a row, each with chance p = {run['step_rate']:.3g}. "
            "A jump in the score is a smooth rise in p, not a new ability:"
        )
        lines.append(shown.to_string(index=False, float_format="{:.3g}".format))
    return record, "\n".join(lines)
