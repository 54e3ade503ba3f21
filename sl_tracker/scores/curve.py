"""A downstream score, forecast through the loss."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit, require_fit
from sl_tracker.fitting.search import solve
from sl_tracker.fitting.sizes import Sizes
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array
from sl_tracker.limits import MAX_STEPS
from sl_tracker.scores.columns import check_range, full_scale, read_score
from sl_tracker.scores.emergence import steps_in_name
from sl_tracker.scores.link import Evidence, Link, fit_link
from sl_tracker.scores.signal import lack_of_signal

_BATCH = 1000
_WORSE_THAN_CHANCE = 0.1


@dataclass(frozen=True, eq=False)
class ScoreCurve:
    """A score against loss. With k `steps` the link gives the rate p of one step, and the score is p^k."""

    fit: Fit
    name: str
    points: pd.DataFrame
    steps: int
    # The score at 0 and at 1 of the link: (0, 100) for percentages, (1, 0) for an error rate.
    worst: float
    best: float
    # None where the score cannot be forecast yet, and `refusal` says why.
    link: Link | None
    refusal: str = ""

    @property
    def chance(self) -> float:
        return float(self._score(self.link.floor)[0, 0]) if self.link else math.nan

    @property
    def ceiling(self) -> float:
        return float(self._score(self.link.top)[0, 0]) if self.link else math.nan

    def at_loss(self, loss: ArrayLike) -> pd.DataFrame:
        """The score of a run whose loss is known."""
        losses = np.ravel(np.asarray(loss, dtype=float))
        if not (losses > 0).all():
            raise InputError(f"a loss must be above zero, not {losses[~(losses > 0)][0]:g}")
        return pd.DataFrame({"loss": losses} | self.through(losses))

    def predict(self, params: Sizes, tokens: Sizes) -> pd.DataFrame:
        """`Fit.predict` with the score added. Its interval holds the doubt about the loss and the curve."""
        runs = self.fit.predict(params, tokens)
        batches = [runs[first : first + _BATCH] for first in range(0, len(runs), _BATCH)]
        scores = [self.through(self.fit.surface(batch["params"], batch["tokens"])) for batch in batches]
        return runs.assign(**{name: np.hstack([part[name] for part in scores]) for name in scores[0]})

    def through(self, loss: Array) -> dict[str, Array]:
        """Scores for losses shaped (m,), or (draws, m) as the fit's surface gives them."""
        share = self.link(loss) if self.link else np.full((1, loss.shape[-1]), np.nan)
        names = ("score", "score_low", "score_high")
        columns = dict(zip(names, Surface.interval(self._score(share)), strict=True))
        return columns | ({"step_rate": share[0]} if self.steps > 1 else {})

    def loss_for(self, target: float) -> float:
        """The loss at which a run is expected to reach `target`."""
        if self.link is None:
            raise InputError(self.refusal)
        _check_number("the target", target)
        link = self.link

        def expected(loss: Array) -> Array:
            return np.ravel(self._score(link(loss))[0])

        ends = link.frontier * np.array([[1e-6], [1e6]])
        loss = float(solve(lambda loss: expected(loss) - target, ends[0], ends[1], steps=40)[0])
        if math.isnan(loss):
            best, worst = expected(ends[:, 0])
            raise InputError(
                f"no loss gives {self.name} {target:g}: a target must lie between chance, {worst:.3g}, and "
                f"{best:.3g}, where the fitted curve ends. Larger runs may show that it goes further"
            )
        return loss

    def _score(self, share: Array) -> Array:
        return self.worst + (self.best - self.worst) * share**self.steps


def fit_score(
    fit: Fit,
    name: str,
    *,
    chance: float | None = None,
    ceiling: float | None = None,
    steps: int | None = None,
) -> ScoreCurve:
    """Fit the score in column `name` of the fit's points against their loss.

    `chance` is the score of guessing and `ceiling` the best possible; either is fitted unless given.
    `steps` is k for a score that needs k right steps in a row; a name like "exact_match@5" implies it.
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
    evidence = Evidence(loss[known], share[known], trunk, weight, floor, top)
    if lack := lack_of_signal(evidence):
        span = (
            f" Its {len(points)} values run from {observed.min():.3g} to {observed.max():.3g}."
            if len(points)
            else ""
        )
        return ScoreCurve(
            fit, name, points, steps, worst, best, None, f"{name} cannot be forecast yet: {lack}.{span}"
        )
    link = fit_link(evidence, fit.surface.size - 1, fit.settings.seed)
    return ScoreCurve(fit, name, points, steps, worst, best, link)


def _ends(
    points: pd.DataFrame, name: str, chance: float | None, ceiling: float | None
) -> tuple[float, float]:
    """The worst and the best score that the column's scale allows."""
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
        check_range(points, name, low, high, f"its ceiling is {ceiling:g}")
    if chance is not None:
        if scale > 1 and 0 < chance < 1 and score.min() > 10 * chance:
            raise InputError(f"{name} holds percentages, so its chance is one too; not {chance:g}")
        if (chance - score if rises else score - chance).quantile(0.75) > _WORSE_THAN_CHANCE * scale:
            raise InputError(f"a quarter of the {name} values are far worse than its chance of {chance:g}")
    return (0.0, scale) if rises else (scale, 0.0)


def _check_number(word: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 100:
        raise InputError(f"{word} must be a fraction from 0 to 1 or a percentage up to 100, not {value!r}")
