"""`Fit`, the law that users hold, and the questions about runs that it answers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.fitting.at_inputs import At, SurfaceAt, input_columns, read_at, values_for_runs
from sl_tracker.fitting.backtests import REACHES
from sl_tracker.fitting.fit_file import read_fit, write_fit
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.intervals import in_compute, read_level
from sl_tracker.fitting.repeated_data import TrainingData
from sl_tracker.fitting.run_findings import reach_columns as reach_columns
from sl_tracker.fitting.summary import fit_as_html, fit_as_text
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import PARAMS, law_named
from sl_tracker.laws.published import PUBLISHED
from sl_tracker.limits import DEFAULT_LEVEL, MAX_SIZE
from sl_tracker.numerics import Array, interval, interval_columns
from sl_tracker.points.sizes import parse_size

Sizes = ArrayLike

# No measured exponent comes near this; one above it is a slip such as 34 for 0.34.
_STEEPEST = 3
# This many losses are computed at a time, which bounds memory however many runs are asked about.
_BATCH = 1_000_000


@dataclass(frozen=True)
class Forecast:
    """One run and its expected loss.

    Attributes:
        params, tokens, flops: The run's N, D and training FLOPs.
        loss, low, high: Its loss and its interval, whose ends are NaN for a published or typed law.
        reach_params, reach_tokens, reach_flops: Its N, D and C over the largest that were fitted.
        bet: Whether it lies further out than the backtests held, or far below the data.
        compute_low, compute_high: The interval in compute: `high` and `low` are the losses that the law
            expects of these multiples of the run's compute. `compute_high` is infinite if `low` is under the
            law's floor.
        level: The share that the intervals hold.
    """

    params: float
    tokens: float
    flops: float
    loss: float
    low: float
    high: float
    reach_params: float
    reach_tokens: float
    reach_flops: float
    bet: bool
    compute_low: float
    compute_high: float
    level: float

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> Self:
        """Make one from a row of `Fit.predict` or `Fit.ridge`."""
        return cls(**{each.name: row[each.name] for each in fields(cls)})


@dataclass(frozen=True)
class Optimum(Forecast):
    """The best run for a budget, with the intervals of its size and its tokens."""

    params_low: float
    params_high: float
    tokens_low: float
    tokens_high: float


class Fit(FittedLaw):
    """A scaling law, from `sl_tracker.fit`, a file or the literature.

    It holds `coefficients`, `errors`, `formula`, `points`, `residuals`, `backtests`, `holdout_error`,
    `diagnostics` and the other attributes of `FittedLaw`. Printing it gives a summary.
    """

    @classmethod
    def published(cls, name: str) -> "Fit":
        """Give a law from the literature. It has no intervals, and holds only for its authors' data.

        Args:
            name: besiroglu, hoffmann, kaplan, kaplan-params or muennighoff.

        Returns:
            The law.

        Raises:
            InputError: There is no such law.

        Example:
            >>> chinchilla = sl_tracker.Fit.published("besiroglu")
        """
        if name not in PUBLISHED:
            raise InputError(f"there is no published law {name!r}; choose from {', '.join(PUBLISHED)}")
        given = PUBLISHED[name]
        return cls._given(FitSettings(law=given.law, count=given.count), given.coefficients)

    @classmethod
    def from_coefficients(
        cls, *, E: float, A: float, B: float, alpha: float, beta: float, k: float | None = None
    ) -> "Fit":
        """Give the law E + (A/N^alpha + B/D^beta)^k, which has no intervals.

        Args:
            E, A, B, alpha, beta: The coefficients. E may be zero, and the others are positive.
            k: The coupling, which is 1 unless given.

        Returns:
            The law.

        Raises:
            InputError: A coefficient is out of range.

        Example:
            >>> law = sl_tracker.Fit.from_coefficients(E=1.69, A=406.4, B=410.7, alpha=0.34, beta=0.28)
        """
        given = {"E": E, "A": A, "B": B, "alpha": alpha, "beta": beta, "k": 1 if k is None else k}
        for name, value in given.items():
            if not (0 < value < np.inf or (name == "E" and value == 0)):
                raise InputError(
                    f"{name}={value} is not allowed: E is zero or more, and the rest are positive"
                )
        for name in ("alpha", "beta"):
            if given[name] * given["k"] > _STEEPEST:
                raise InputError(f"{name}={given[name]:g} is too steep for an exponent; most are near 0.3")
        return cls._given(FitSettings(law="chinchilla" if k is None else "coupled"), given)

    @classmethod
    def _given(cls, settings: FitSettings, values: Mapping[str, float]) -> "Fit":
        law = law_named(settings.law)
        return cls(
            settings, Surface(law, {name: np.array([float(values[name])]) for name in law.coefficients})
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Fit":
        """Give the fit that `save` or an analysis wrote to `path`. Nothing is fitted again.

        Args:
            path: The fit file.

        Returns:
            The law, with its draws, its points and its findings.

        Raises:
            InputError: The file is missing, damaged, too large, or from a newer release.

        Example:
            >>> fit.save("fit.json")
            >>> same = sl_tracker.Fit.load("fit.json")
        """
        return read_fit(path, cls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the law, its draws and its points to `path` as JSON, replacing any file there.

        Args:
            path: The file to write.

        Raises:
            OSError: The file cannot be written. An earlier file is then left as it was.

        Example:
            >>> fit.save("fit.json")
        """
        write_fit(self, path)

    def predict(
        self,
        params: Sizes,
        tokens: Sizes | None = None,
        *,
        at: At | None = None,
        unique_tokens: float | str | None = None,
        repetition: str | None = None,
        quality: float = 1.0,
        level: float = DEFAULT_LEVEL,
    ) -> pd.DataFrame:
        """Forecast the loss of runs.

        Args:
            params: One model size or several, as numbers or as text such as "7B".
            tokens: One token count, or one for each size. A law in N alone needs none.
            at: The law's further inputs, as a mapping or a DataFrame, with one value or one for each run.
                Any that is not given takes its value in `reference_inputs`.
            unique_tokens, repetition, quality: The size of the corpus, the constants for its repeats, and the
                worth of one token, as for `sl_tracker.plan`.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            A row for each run, with the fields of `Forecast` as columns. If the law was fitted with a
            ceiling, `score`, `score_low` and `score_high` give the metric itself. With `unique_tokens`
            there is also `epochs`. Each further input has a column, and `reach_inputs` is above 1 outside the
            values that were tried. Each of several `losses` has NAME, NAME_low and NAME_high.

        Raises:
            InputError: A size is not a positive number, the lengths differ, or the level is not between 0
                and 1 or is too high for the number of draws. Also if an input is unknown, or if the question
                is about another value of something that never varied among the runs.

        Example:
            >>> forecasts = fit.predict(params=["30M", "60M"], tokens="1B")
        """
        unique = None if unique_tokens is None else _read_one("unique_tokens", unique_tokens)
        data = TrainingData.of(self, unique, repetition, _read_one("quality", quality))
        return forecast_runs(self, params, tokens, data, level, at)

    def ridge(self, flops: Sizes, *, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
        """Find the compute-optimal run for each of several budgets.

        Args:
            flops: The budgets.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            A row for each budget, with the fields of `Optimum` as columns.

        Raises:
            InputError: A budget or the level is out of range, or the law has only one variable.

        Example:
            >>> best_runs = fit.ridge([1e17, 1e18, 1e19])
        """
        (budget,) = read_sizes(flops=flops)
        sizes = self.surface.best_params(budget)
        data = budget / self.cost(sizes)
        # The loss is that of the recommended run, so that it agrees with `predict`.
        forecast = self.predict(sizes[0], data[0], level=level)
        columns = interval_columns("params", sizes, level) | interval_columns("tokens", data, level)
        outcome = ["loss", "low", "high", *REACHES, "bet", "compute_low", "compute_high", "level"]
        return pd.DataFrame({"flops": budget} | columns).join(forecast[outcome])

    def optimum(self, flops: float | str, *, level: float = DEFAULT_LEVEL) -> Optimum:
        """Find the compute-optimal run for one budget. `sl_tracker.plan` adds constraints and costs.

        Args:
            flops: The budget.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            The run, its loss and their intervals.

        Raises:
            InputError: The budget or the level is out of range, or the law has only one variable.

        Example:
            >>> best_size = fit.optimum(flops=1e18).params
        """
        if np.ndim(flops):
            raise InputError("optimum takes one budget; ridge takes several")
        return Optimum.from_row(self.ridge(flops, level=level).to_dict("records")[0])

    def __str__(self) -> str:
        return fit_as_text(self)

    def __repr__(self) -> str:
        return f"<Fit {self.formula}>"

    def _repr_html_(self) -> str:
        return fit_as_html(self)


def forecast_runs(
    fit: FittedLaw,
    params: Sizes,
    tokens: Sizes | None,
    data: TrainingData,
    level: float = DEFAULT_LEVEL,
    at: At | None = None,
) -> pd.DataFrame:
    """Give the table of `Fit.predict`."""
    effects, given = fit.effects, read_at(at, fit.effects)
    if tokens is None and effects and fit.sample.has_tokens:
        tokens = effects.space.held_scales.get("tokens")
    if tokens is None and fit.law.scales != (PARAMS,):
        raise InputError(f"the {fit.law.name} law needs the run's training tokens (--tokens, or tokens=)")
    size, length = read_sizes(params=params, tokens=1 if tokens is None else tokens)
    level = read_level(level, fit.surface.size - 1)
    size, length, values = values_for_runs(fit, size, length, given)
    stride = max(1, _BATCH // fit.surface.size // (1 + 10 * values.shape[1]))
    batches = [slice(first, first + stride) for first in range(0, len(size), stride)]
    surfaces = (
        SurfaceAt.of(fit.surface, effects, values[rows]) if effects else fit.surface for rows in batches
    )
    losses = np.hstack(
        [
            interval(data.loss(each, size[rows], length[rows]), level)
            for each, rows in zip(surfaces, batches, strict=True)
        ]
    )
    further = [
        input_columns(fit, data, size[rows], length[rows], values[rows], level) for rows in batches if effects
    ]
    if tokens is None:
        length = np.full_like(size, np.nan)
    runs = {"params": size, "tokens": length, "flops": fit.cost(size) * length}
    columns = runs | dict(zip(("loss", "low", "high"), losses, strict=True))
    if (ceiling := fit.settings.ceiling) is not None:
        columns |= dict(zip(("score", "score_high", "score_low"), ceiling - losses, strict=True))
    if data.corpus is not None:
        columns["epochs"] = length / data.unique_tokens
    columns |= reach_columns(fit, **runs, data=data)
    if not effects:
        return pd.DataFrame(columns | in_compute(fit.surface, *losses)).assign(level=level)
    table = pd.concat(further, ignore_index=True)
    # The frontier is that of the reference inputs, so the intervals are moved there to be priced in compute.
    columns |= in_compute(fit.surface, *(losses / table.pop("factor").to_numpy()))
    columns["bet"] |= table.pop("bet").to_numpy()
    columns |= {name: table[name].to_numpy() for name in table.columns if name not in columns}
    return pd.DataFrame(columns).assign(level=level)


def require_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise InputError(
            f"a law comes from sl_tracker.fit or Fit.published, and this is a {type(fit).__name__}; "
            "call sl_tracker.fit on the table first"
        )


def read_sizes(**named: Sizes) -> list[Array]:
    """Read sizes, given as numbers or text, into flat arrays of one length. A single value is repeated."""
    arrays = [_read_size(name, np.ravel(values)) for name, values in named.items()]
    if len({len(array) for array in arrays} - {1}) > 1:
        lengths = " and ".join(f"{len(array)} {name}" for name, array in zip(named, arrays, strict=True))
        raise InputError(f"give one value, or one for each run, not {lengths}")
    return list(np.broadcast_arrays(*arrays))


def _read_one(name: str, value: float | str) -> float:
    if np.ndim(value):
        raise InputError(f"{name} takes one value for all the runs")
    return float(_read_size(name, np.ravel(value))[0])


def _read_size(name: str, values: np.ndarray) -> Array:
    sizes = (
        values.astype(float) if values.dtype.kind in "iuf" else np.array([*map(parse_size, values.tolist())])
    )
    if not len(sizes):
        raise InputError(f"{name} is empty; give at least one value")
    if (wrong := sizes[~((sizes > 0) & (sizes <= MAX_SIZE))]).size:
        raise InputError(f"{name} must be positive and at most {MAX_SIZE:g}, not {wrong[0]:g}")
    return sizes
