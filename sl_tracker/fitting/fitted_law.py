"""What a fit holds, and the figures that follow directly from it. Nothing here fits anything."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.effects.domains import domain_effects
from sl_tracker.effects.effects import Effects
from sl_tracker.fitting.allocation import allocation_exponents
from sl_tracker.fitting.backtests import BACKTEST_COLUMNS, holdout_error, supported_reach
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.findings import Findings, failed_backtests
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface, TokenCost
from sl_tracker.laws.forms import FLOPS, SCALES, Law
from sl_tracker.numerics import Array
from sl_tracker.points.origins import origins_of
from sl_tracker.points.schema import FIRST_COLUMNS
from sl_tracker.points.table import usable
from sl_tracker.wording import shorten

# Sizes are rounded, so a run may pass the backtests' reach by this factor.
_LEEWAY = 1.01


@dataclass(frozen=True, eq=False, repr=False)
class FittedLaw:
    """The contents of a `Fit`, which the fit file stores and the summary describes.

    Attributes:
        settings: The law's name and the other choices that shaped the fit.
        surface: The best fit and its draws.
        points: The study's whole table, including the rows left out. It is empty for a published or typed
            law.
        backtests: How the law did on runs that were hidden from it.
        objective: What the solver minimised.
        run_checks: Gives the diagnostics, from what the fit has already found or from a fit file.
        effects: How the further inputs move the loss, if there are any. The surface, the formula and the
            coefficients then describe runs with the `reference_inputs`.
    """

    settings: FitSettings
    surface: Surface
    points: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(FIRST_COLUMNS)))
    backtests: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(BACKTEST_COLUMNS)))
    objective: float = np.nan
    run_checks: Callable[[], list[Diagnostic]] = list
    effects: Effects | None = None

    @property
    def law(self) -> Law:
        """The form that was fitted."""
        return self.surface.law

    @property
    def study(self) -> str:
        """The name of the study, which may be empty."""
        return str(self.points["study"].iloc[0]) if len(self.points) else ""

    @property
    def columns(self) -> dict[str, str]:
        """The column, key or formula that gave each of params, tokens, flops and loss."""
        return origins_of(self.points)

    @property
    def cost(self) -> TokenCost:
        """The FLOPs of training on one token, as a function of N: `fit.cost(7e9)`."""
        return self.surface.cost

    @property
    def coefficients(self) -> dict[str, float]:
        """The best fit's coefficients, by name."""
        return {name: float(values[0]) for name, values in self.surface.coefficients.items()}

    @property
    def errors(self) -> dict[str, float]:
        """Standard errors, as half the range of 68% of the draws, since A and B have very long tails."""
        return {
            name: float(np.ptp(np.quantile(values[1:], [0.1587, 0.8413])) / 2) if len(values) > 1 else np.nan
            for name, values in self.surface.coefficients.items()
        }

    @property
    def formula(self) -> str:
        """The law as text, with its coefficients filled in."""
        if self.coefficients.get("A") == 0 and not self.law.has_optimum:
            return f"L = {self.coefficients['E']:.4g}"
        return "L = " + self.law.formula.format(**{k: f"{v:.4g}" for k, v in self.coefficients.items()})

    @cached_property
    def sample(self) -> Sample:
        """The rows that fed the law, as arrays. Each loss is as it would be with the reference inputs."""
        sample = Sample.of(usable(self.points), self.settings.input_names)
        return replace(sample, loss=sample.loss / self._input_factors)

    @property
    def _input_factors(self) -> Array | float:
        return np.exp(self.effects.tried_excess) if self.effects else 1.0

    @property
    def reference_inputs(self) -> dict[str, float]:
        """The further inputs of the best run, or of the usual dense one if there are experts.

        A forecast takes these where it is given none. A setting whose best value moves with N and D moves
        too.
        """
        if self.effects is None:
            return {}
        space = self.effects.space
        return dict(zip(space.names, space.tried[self.effects.reference].tolist(), strict=True)) | dict(
            space.held
        )

    @property
    def domain_effects(self) -> pd.DataFrame:
        """What each domain of a mixture helps and harms, at the largest N and D that were fitted.

        There is a row for each `domain` and `loss`. `change`, with its 95% interval from `low` to `high`, is
        the relative change in the loss when the domain's weight rises by `step` from the average mixture, and
        the others make room in proportion. The table is empty for a law without a mixture.
        """
        return domain_effects(self.effects)

    @cached_property
    def residuals(self) -> pd.DataFrame:
        """The rows that fed the law, with the `fitted` loss and its relative `error`."""
        rows, fitted = usable(self.points), self.surface.fitted(self.sample) * self._input_factors
        fitted = fitted[np.argsort(self.sample.rows)]
        return rows.assign(fitted=fitted, error=fitted / rows["loss"] - 1)

    @cached_property
    def data_unit(self) -> str:
        """What D counts: tokens, unless the runs say images or samples."""
        units = list(usable(self.points)["unit"].dropna().unique()) if "unit" in self.points else []
        return (
            shorten(units[0], 20) if len(units) == 1 and isinstance(units[0], str) and units[0] else "tokens"
        )

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """What may be wrong with the fit, by its checks. The one that matters most is first."""
        return list(Findings(self.run_checks()))

    @cached_property
    def findings(self) -> Findings:
        """The diagnostics and every failed backtest. `findings.failed` says if the fit failed its checks."""
        return Findings([*self.diagnostics, *failed_backtests(self.backtests)])

    @cached_property
    def supported_reach(self) -> dict[str, float]:
        """How far beyond the data, in N, D and C, the backtests held."""
        return supported_reach(self.backtests)

    @cached_property
    def trusted_range(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest `params`, `tokens` and `flops` of a run that is not a bet."""
        ranges = {}
        for scale, reach in zip(SCALES, self.supported_reach.values(), strict=True):
            values = self.sample.inputs[scale.column]
            low = 0.0 if scale == FLOPS else float(values.min()) / 2
            ranges[scale.column] = low, _LEEWAY * reach * float(values.max())
        return ranges

    def in_metric(self, table: pd.DataFrame) -> pd.DataFrame:
        """Give a table of points or forecasts in the metric's own values, where higher is better.

        `loss` takes the metric's name. The table of a law without a ceiling is given back as it is.
        """
        if (ceiling := self.settings.ceiling) is None:
            return table
        sources = {"loss": "loss", "fitted": "fitted", "low": "high", "high": "low"}
        table = table.assign(**{name: ceiling - table[of] for name, of in sources.items() if of in table})
        name = self.settings.metric
        return table.drop(columns=list({name} - {"loss"}), errors="ignore").rename(columns={"loss": name})

    @property
    def holdout_error(self) -> float:
        """The mean relative miss on the largest size, by a fit that did not see it.

        NaN if that was not tested.
        """
        return holdout_error(self.backtests)

    @cached_property
    def allocations(self) -> pd.DataFrame:
        """The exponent a in N* ∝ C^a, by each method that the points allow."""
        return allocation_exponents(self.sample, self.surface)
