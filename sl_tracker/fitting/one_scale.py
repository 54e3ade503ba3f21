"""The law in scale for runs that vary further inputs and only one of N, D and C: a power law with a floor.

Such studies have few sizes, often two to five, and a plain fit would turn their noise into curvature. So the
exponent has a prior, and small runs count for less. For each exponent on a grid the law is linear, which
gives the posterior in closed form.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.regression import mirrored_normals, student_scales
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import PERTURBATIONS, Surface, TokenCost
from sl_tracker.laws.forms import FLOPS, Law
from sl_tracker.numerics import Array, group_close_values

# The prior on the log of the exponent in N or D is Student's t. At one ratio of the two, C has half of it.
_EXPONENT, _EXPONENT_SPREAD, _FREEDOM = 0.3, 0.5, 4
_GRID = np.geomspace(0.005, 5, 1000)
# The best run usually misses the law by this much in log loss, and one that is `_DOUBLING` above it by twice
# as much. The runs can show the misses to be larger.
_MISFIT, _DOUBLING = 0.001, 0.03
# The form may stop holding beyond the runs, so the progress that it promises is uncertain by this share.
_PROGRESS_DOUBT = 0.3
# `misfit_growth` is a parabola where the misfit here is a line. This factor makes them meet at 0.2.
_LAG = 3.5
# A level departs from the law if it misses by more than this many standard errors.
_SURE = 3


@dataclass(frozen=True, eq=False)
class OneScale:
    """The posterior of L = E + A / x^alpha, where x is the variable of `law`.

    Attributes:
        errors: The standard error of each log loss in the sample.
    """

    sample: Sample
    errors: Array
    law: Law

    @cached_property
    def _scale(self) -> Array:
        return self.sample.inputs[self.law.scales[0].column]

    @cached_property
    def levels(self) -> int:
        return int(group_close_values(self._scale).max()) + 1

    @cached_property
    def _by_exponent(self) -> tuple[Array, Array, Array, Array]:
        """Fit the loss of the largest run and its part above the floor, for each exponent on the grid.

        The result has those two, a root of their covariance, the factor that the residuals put on it, and
        the share of the posterior up to that exponent.
        """
        loss, spare = self.sample.loss, _FREEDOM + len(self.sample) - 2
        spreads = loss * np.hypot(_MISFIT * (1 + np.log(loss / loss.min()) / _DOUBLING), self.errors)
        falls = np.expm1(-_GRID[:, None] * np.log(self._scale / self._scale.max()))
        design = np.stack([falls**0, falls], axis=-1) / spreads[:, None]
        # QR keeps its precision where a steep exponent makes one column vastly longer.
        basis, triangle = np.linalg.qr(design)
        root = np.linalg.inv(triangle)
        best = (root @ (loss / spreads @ basis)[..., None])[..., 0]
        squares = _FREEDOM + (((design @ best[..., None])[..., 0] - loss / spreads) ** 2).sum(axis=1)
        usual = _EXPONENT / (2 if self.law.scales[0] == FLOPS else 1)
        prior = -(_FREEDOM + 1) / 2 * np.log1p((np.log(_GRID / usual) / _EXPONENT_SPREAD) ** 2 / _FREEDOM)
        density = prior - spare / 2 * np.log(squares) + np.linalg.slogdet(root)[1]
        if not (is_possible := (best[:, 1] > 0) & (best[:, 1] <= best[:, 0])).any():
            raise InputError(
                f"the loss does not fall as the {self.law.scales[0].noun} grows, so no scaling law "
                "describes it"
            )
        chances = np.exp(np.where(is_possible, density - density[is_possible].max(), -np.inf))
        return best, root, squares / spare, chances.cumsum() / chances.sum()

    def surface(self, draws: int = 0, seed: int = 0) -> Surface:
        """Give the law at the median exponent, and draws. With one level it is a constant."""
        cost, zeros = TokenCost.of(self.sample), np.zeros(draws + 1)
        if self.levels == 1:
            level = float(self.sample.loss.mean())
            coefficients = {"E": level + zeros, "A": zeros, "alpha": zeros}
            return Surface(self.law, coefficients, cost, np.tile(zeros, (len(PERTURBATIONS), 1)), level)
        (best, root, variance, shares), random = self._by_exponent, np.random.default_rng(seed)
        at = np.searchsorted(shares, np.r_[0.5, random.permutation((np.arange(draws) + 0.5) / max(draws, 1))])
        normals = mirrored_normals(draws, 5, random) * student_scales((draws, 5), random)
        normals = np.vstack([np.zeros(5), normals])
        size = np.sqrt(variance[at])
        level, reducible = (best[at] + size[:, None] * (root[at] @ normals[:, :2, None])[..., 0]).T
        reducible = np.clip(reducible, 0, level)
        coefficients = {
            "E": level - reducible,
            "A": reducible * self._scale.max() ** _GRID[at],
            "alpha": _GRID[at],
        }
        shift, lag = normals[:, 2:4].T * size * _MISFIT
        gain = np.log1p(np.clip(_PROGRESS_DOUBT * normals[:, 4], -0.95, 0.95))
        perturbations = np.array([shift, gain, np.clip(_LAG * lag / _DOUBLING, -2, 2), zeros])
        return Surface(self.law, coefficients, cost, perturbations, float(level[0]))

    def departures(self) -> tuple[Sample, Array]:
        """Give a point of each level, and how far the log loss lies above the law there.

        The law gives up small runs for the sake of larger ones, and this is what it lost. Each is shrunk by
        its own error, and the largest level has none, so forecasts beyond it are those of the law alone.
        """
        level, weights = group_close_values(self._scale), self.errors**-2
        misses = np.log(self.sample.loss / self.surface().fitted(self.sample))
        misses, variances = np.bincount(level, weights * misses), 1 / np.bincount(level, weights)
        misses = misses * variances
        misses *= np.clip(1 - _SURE**2 * variances / (misses**2 + 1e-30), 0, 1)
        return self.sample.where(np.unique(level, return_index=True)[1]), np.r_[misses[:-1], 0]

    def diagnose(self) -> list[Diagnostic]:
        column, _, noun = self.law.scales[0]
        if self.levels == 2:
            finding = f"There are only 2 {noun}s, which cannot show how the gain fades, so that is a guess."
            advice = f"Train a third {noun} before going beyond them."
            return [Diagnostic("few_points", False, finding, advice)]
        if self.levels == 3:
            finding = f"There are only 3 {noun}s, which leave none over to test the curve in scale."
            return [Diagnostic(f"few_{column}", False, finding, "Add a larger run before going far.")]
        return []
