"""A law, fitted, published or typed in, and the questions that it answers."""

import os
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting import backtests as backtesting
from sl_tracker.fitting.allocation import allocations
from sl_tracker.fitting.cost import Cost
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.optimum import Optimum, best_params
from sl_tracker.fitting.reach import REACHES, reach
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.sizes import Sizes, read_sizes
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array, law_named
from sl_tracker.laws.published import PUBLISHED
from sl_tracker.points.columns import FIRST_COLUMNS
from sl_tracker.points.table import usable

# No measured exponent comes near this; one above it is a slip such as 34 for 0.34.
_STEEPEST = 3
# Losses computed at a time, which bounds memory however many runs are asked about.
_BATCH = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    settings: Settings
    surface: Surface
    backtests: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(backtesting.COLUMNS)))
    objective: float = np.nan
    # The study's whole table, rows left out included. Empty for a published or typed law.
    points: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(FIRST_COLUMNS)))
    # As a fit file holds them, so that a saved law answers without solving anything again.
    saved_diagnostics: list[Diagnostic] | None = None

    @classmethod
    def published(cls, name: str) -> "Fit":
        if name not in PUBLISHED:
            raise InputError(f"there is no published law {name!r}; choose from {', '.join(PUBLISHED)}")
        given = PUBLISHED[name]
        return cls._given(Settings(law=given.law, count=given.count), given.coefficients)

    @classmethod
    def from_coefficients(cls, **coefficients: float) -> "Fit":
        """E + (A/N^alpha + B/D^beta)^k, where k is 1 unless given."""
        law = law_named("coupled" if "k" in coefficients else "chinchilla")
        if set(coefficients) != set(law.coefficients):
            raise InputError(f"a law needs E, A, B, alpha, beta and perhaps k, not {', '.join(coefficients)}")
        for name, value in coefficients.items():
            if not (0 < value < np.inf or (name == "E" and value == 0)):
                raise InputError(
                    f"{name}={value} is not allowed: E is zero or more, and the rest are positive"
                )
        for name in ("alpha", "beta"):
            if coefficients[name] * coefficients.get("k", 1) > _STEEPEST:
                raise InputError(
                    f"{name}={coefficients[name]:g} is too steep for an exponent; most are near 0.3"
                )
        return cls._given(Settings(law=law.name), coefficients)

    @classmethod
    def _given(cls, settings: Settings, coefficients: dict[str, float]) -> "Fit":
        law = law_named(settings.law)
        return cls(
            settings, Surface(law, {name: np.array([float(coefficients[name])]) for name in law.coefficients})
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Fit":
        from sl_tracker.fitting.storage import read_fit

        return read_fit(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        from sl_tracker.fitting.storage import write_fit

        write_fit(self, path)

    def predict(self, params: Sizes, tokens: Sizes) -> pd.DataFrame:
        """The loss of each run, with its 95% interval, its reach beyond the data, and whether it is a bet."""
        size, data = read_sizes(params=params, tokens=tokens)
        stride = max(1, _BATCH // self.surface.size)
        batches = [slice(first, first + stride) for first in range(0, len(size), stride)]
        losses = np.hstack([self.surface.interval(self.surface(size[at], data[at])) for at in batches])
        runs = {"params": size, "tokens": data, "flops": self.cost(size) * data}
        columns = runs | dict(zip(("loss", "low", "high"), losses, strict=True))
        if (ceiling := self.settings.ceiling) is not None:
            columns |= dict(zip(("score", "score_high", "score_low"), ceiling - losses, strict=True))
        return pd.DataFrame(columns | self.reach(**runs))

    def ridge(self, flops: Sizes) -> pd.DataFrame:
        """The compute-optimal run for each budget."""
        (budget,) = read_sizes(flops=flops)
        sizes = best_params(self.surface, budget)
        data = budget / self.cost(sizes)
        columns = {"flops": budget}
        for name, values in (("params", sizes), ("tokens", data)):
            columns |= dict(
                zip((name, f"{name}_low", f"{name}_high"), self.surface.interval(values), strict=True)
            )
        # The loss is that of the run recommended, so that it agrees with `predict`.
        forecast = self.predict(sizes[0], data[0])
        return pd.DataFrame(columns).join(forecast[["loss", "low", "high", *REACHES, "bet"]])

    def optimum(self, flops: float | str) -> Optimum:
        """The compute-optimal run for one budget."""
        if np.ndim(flops):
            raise InputError("optimum takes one budget; ridge takes several")
        return Optimum(
            **{str(name): value for name, value in self.ridge(flops).to_dict("records")[0].items()}
        )

    def reach(self, params: Array, tokens: Array, flops: Array) -> dict[str, np.ndarray]:
        """How far runs lie beyond the data. One is a bet past the backtests that held, or far below it."""
        if not len(self.sample):
            return dict.fromkeys(REACHES, params * np.nan) | {"bet": np.ones(params.shape, dtype=bool)}
        reaches = reach(self.sample, params, tokens, flops)
        beyond = [reaches[name] > 1.01 * limit for name, limit in self.supported_reach.items()]
        below = [params < self.sample.params.min() / 2, tokens < self.sample.tokens.min() / 2]
        return reaches | {"bet": np.any(beyond + below, axis=0)}

    @property
    def study(self) -> str:
        return str(self.points["study"].iloc[0]) if len(self.points) else ""

    @property
    def cost(self) -> Cost:
        """FLOPs per token, as a function of N."""
        return self.surface.cost

    @property
    def coefficients(self) -> dict[str, float]:
        return {name: float(values[0]) for name, values in self.surface.coefficients.items()}

    @property
    def errors(self) -> dict[str, float]:
        """Standard errors, as half the range that holds 68% of the draws: A and B have very long tails."""
        return {
            name: float(np.ptp(np.quantile(values[1:], [0.1587, 0.8413])) / 2) if len(values) > 1 else np.nan
            for name, values in self.surface.coefficients.items()
        }

    @property
    def formula(self) -> str:
        return "L = " + self.surface.law.formula.format(
            **{k: f"{v:.4g}" for k, v in self.coefficients.items()}
        )

    @cached_property
    def sample(self) -> Sample:
        return Sample.of(usable(self.points))

    @cached_property
    def residuals(self) -> pd.DataFrame:
        """The rows that fed the law, with the fitted loss and its relative error."""
        rows = usable(self.points)
        variables = {"N": rows["params"], "D": rows["tokens"], "C": rows["flops"]}
        arrays = {name: values.to_numpy(float) for name, values in variables.items()}
        fitted = self.surface.law.loss(arrays, self.surface.first(1).coefficients)
        return rows.assign(fitted=fitted, error=fitted / rows["loss"] - 1)

    @cached_property
    def supported_reach(self) -> dict[str, float]:
        return backtesting.supported_reach(self.backtests)

    @property
    def hidden_size_error(self) -> float:
        """The mean relative miss on the largest size, by a fit that did not see it."""
        errors = self.backtests.loc[self.backtests["test"] == backtesting.HIDDEN_SIZE, "error"]
        return float(errors.iloc[0]) if len(errors) else np.nan

    @cached_property
    def allocations(self) -> pd.DataFrame:
        return allocations(self.sample, self.surface)

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        if self.saved_diagnostics is not None:
            return self.saved_diagnostics
        from sl_tracker.fitting.checks import diagnose

        return diagnose(self) if len(self.sample) else []

    def __str__(self) -> str:
        from sl_tracker.fitting.summary import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<Fit {self.formula}>"

    def _repr_html_(self) -> str:
        from sl_tracker.fitting.summary import as_html

        return as_html(self)


def require_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise InputError(
            f"a law comes from sl_tracker.fit or Fit.published, and this is a {type(fit).__name__}"
        )
