"""The further inputs that a study varies, and the values that it tries before it has a law of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

import numpy as np

from sl_tracker.design.jobs import Job
from sl_tracker.design.next_inputs import round_mixtures
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.planning.request import read_bounds
from sl_tracker.points.schema import check_input_name

# A range that spans this ratio is searched on a log scale, and one of this many whole numbers stays whole.
_WIDE, _MANY_WHOLE = 4, 3
# A job and a command's placeholders have these names already.
_OF_THE_JOB = {each.name for each in fields(Job)} | {"id", "steps", "folder", "job"}


@dataclass(frozen=True)
class InputRanges:
    """The range of each setting, and the names of a mixture's weights. It is false if there are none."""

    settings: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    mixture: tuple[str, ...] = ()

    @classmethod
    def parse(cls, inputs: Mapping[str, Sequence[float]] | None, mixture: Iterable[str]) -> "InputRanges":
        if not isinstance(inputs, Mapping | None):
            raise InputError(
                f"inputs maps each name to its range, as in {{'weight_decay': (0.01, 1)}}, not {inputs!r}"
            )
        names = FitSettings(inputs=list(inputs or ()), mixture=FitSettings.further((), mixture, None)[1])
        for name in names.input_names:
            check_input_name(name)
            if name in _OF_THE_JOB:
                raise InputError(f"{name} is a setting of every job, so a study cannot vary it as an input")
        if len(names.mixture) == 1:
            raise InputError("a mixture needs the names of two weights or more")
        return cls(
            {name: _read_range(name, ends) for name, ends in (inputs or {}).items()}, tuple(names.mixture)
        )

    def __bool__(self) -> bool:
        return bool(self.settings or self.mixture)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.settings, *self.mixture)

    @property
    def fit_settings(self) -> FitSettings:
        return FitSettings(inputs=tuple(self.settings), mixture=self.mixture)

    @property
    def freedom(self) -> int:
        """How many of the inputs can be chosen freely."""
        return len(self.settings) + max(len(self.mixture) - 1, 0)

    @property
    def usual(self) -> dict[str, float]:
        """The middle of each range, and equal weights."""
        return self._inputs(np.full(len(self.settings), 0.5), np.ones(len(self.mixture)))

    def first_trials(self, seed: int) -> list[dict[str, float]]:
        """Spread enough trials for a first law: a Latin hypercube that reaches both ends of each range."""
        count, random = 2 * self.freedom + 2, np.random.default_rng(seed)
        places = [random.permutation(np.linspace(0, 1, count)) for _ in self.settings]
        if len(self.mixture) == 2:
            first = random.permutation(np.linspace(0.05, 0.95, count))
            weights = np.column_stack([first, 1 - first])
        else:
            # Each domain leads one trial, so that every weight is seen both large and small.
            weights = random.dirichlet(np.ones(len(self.mixture) or 1), count)[:, : len(self.mixture)]
            weights[: len(self.mixture)] += 2 * np.eye(len(self.mixture))
        return [self._inputs(np.array([each[at] for each in places]), weights[at]) for at in range(count)]

    def typed(self, values: Mapping[str, float]) -> dict[str, float]:
        """Give values as a job holds them: within their ranges, and as integers where the range is whole."""
        typed = {name: float(values[name]) for name in self.mixture}
        for name, (low, high) in self.settings.items():
            value = min(max(float(f"{values[name]:.5g}"), low), high)
            typed[name] = round(value) if isinstance(low, int) else float(value)
        return typed

    def _inputs(self, places: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        values = {}
        for (name, (low, high)), place in zip(self.settings.items(), places, strict=True):
            value = low * (high / low) ** place if 0 < _WIDE * low <= high else low + (high - low) * place
            values[name] = float(f"{value:.3g}")
        if self.mixture:
            values |= zip(self.mixture, round_mixtures(weights[None] / weights.sum())[0], strict=True)
        return self.typed(values)


def _read_range(name: str, given: Any) -> tuple[float, float]:
    low, high = read_bounds(name, given)
    if not -np.inf < low < high < np.inf:
        raise InputError(f"the range of {name} needs two finite ends that differ, not {given!r}")
    is_whole = all(isinstance(end, Integral) for end in given) and high - low >= _MANY_WHOLE
    return (int(low), int(high)) if is_whole else (low, high)
