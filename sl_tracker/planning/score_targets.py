"""Converts a target score to a loss to reach, and a planned loss to a score."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array, find_root, interval
from sl_tracker.planning.plans import ScoreForecast
from sl_tracker.planning.request import PlanRequest
from sl_tracker.scores.score_curve import ScoreCurve, fit_score, scores_at


@dataclass(frozen=True)
class ScoreTarget:
    """Converts between the loss and the score `name`.

    Without a `curve`, the score is the law's own metric and the loss is its distance from the ceiling.
    """

    fit: Fit
    name: str
    curve: ScoreCurve | None = None

    @classmethod
    def of(cls, fit: Fit, request: PlanRequest) -> "ScoreTarget | None":
        name = fit.settings.metric if request.score is None else next(iter(request.score))
        if name == fit.settings.metric and fit.settings.ceiling is not None:
            return cls(fit, name)
        if request.score is None:
            return None
        curve = fit_score(
            fit, name, chance=request.chance, ceiling=request.score_ceiling, steps=request.steps
        )
        return cls(fit, name, curve)

    def loss_for(self, target: float) -> Array:
        """Give a loss for each draw of the curve, so that its uncertainty reaches the plan's cost."""
        if self.curve is None:
            if not isinstance(target, Real) or not -np.inf < float(target) < self._ceiling:
                raise InputError(
                    f"{self.name} stays under its ceiling of {self._ceiling:g}, so not {target!r}"
                )
            return np.array([[self._ceiling - float(target)]])
        best, link = np.array([self.curve.loss_for(target)]), self.curve.link
        assert link is not None
        wanted, lowest, highest = link(best)[0], best / 100, best * 100
        losses = find_root(lambda loss: link(loss) - wanted, lowest, highest)
        # In some draws no loss is low enough to reach the target, and in others every loss is.
        return np.where(np.isnan(losses), np.where(link(highest) >= wanted, highest, 0), losses)

    def score_at(self, loss: Array, level: float) -> ScoreForecast:
        if self.curve is None:
            return ScoreForecast(self.name, *np.ravel(interval(self._ceiling - loss, level)).tolist())
        scores = scores_at(self.curve, loss, level)
        return ScoreForecast(self.name, *(scores[key].item() for key in ("score", "score_low", "score_high")))

    @property
    def _ceiling(self) -> float:
        return self.fit.settings.ceiling or 0.0
