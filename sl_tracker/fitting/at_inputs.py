"""A law with its further inputs fixed, as a surface in N and D, and the values that fix them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.effects.effects import Effects
from sl_tracker.effects.experts import with_dense_as_one
from sl_tracker.errors import InputError
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.input_findings import MOST_INPUT_REACH
from sl_tracker.fitting.repeated_data import TrainingData
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface
from sl_tracker.numerics import Array, interval
from sl_tracker.points.sizes import parse_number

At = Mapping[str, Any] | pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class SurfaceAt(Surface):
    """The law in N and D, times the effect of some inputs.

    Attributes:
        values: The inputs, shaped (1, inputs) or with a row for each run that is asked about.
        follows: Marks the settings that keep to their rule as N and D move, from the logs `anchor`.
    """

    effects: Effects
    values: Array
    follows: np.ndarray | None = None
    anchor: Array | None = None

    @classmethod
    def of(
        cls,
        base: Surface,
        effects: Effects,
        values: Array,
        follows: np.ndarray | None = None,
        anchor: Array | None = None,
    ) -> "SurfaceAt":
        shared = {each.name: getattr(base, each.name) for each in fields(Surface)}
        return cls(**shared, effects=effects, values=values, follows=follows, anchor=anchor)

    def inputs_at(self, logs: Array) -> Array:
        if self.follows is None or self.anchor is None:
            return self.values
        return np.where(self.follows, self.effects.follow(self.values, self.anchor, logs), self.values)

    def __call__(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        with np.errstate(all="ignore"):
            logs = self.effects.space.logs(np.atleast_1d(params), np.atleast_1d(tokens))
            excess = self.effects.forecast(self.inputs_at(logs), logs, self.size)
        # A search for the best size passes through absurd runs, where a curve must not promise absurd gains.
        most = 0.2 + 4 * np.ptp(self.effects.tried_excess)
        return np.asarray(super().__call__(params, tokens) * np.exp(np.clip(excess, -most, 100)))

    def fitted(self, sample: Sample) -> Array:
        return np.asarray(self.first(1)(sample.params, sample.tokens)[0])


def read_at(at: At | None, effects: Effects | None) -> dict[str, Array]:
    """Read the values of further inputs, as numbers or text. A DataFrame may have other columns too."""
    if at is not None and not isinstance(at, Mapping | pd.DataFrame):
        raise InputError(f"at maps each input to its values, as in {{'experts': 64}}, and is not {at!r}")
    if at is None or (isinstance(at, Mapping) and not at):
        return {}
    if effects is None:
        raise InputError(
            "this law has no further inputs to set; fit it with inputs= or mixture= (--input, --mixture)"
        )
    if isinstance(at, pd.DataFrame):
        known = (*effects.space.names, *effects.space.held)
        at = {str(name): at[name] for name in ([name for name in known if name in at] or at)}
    return {name: read_values(name, values) for name, values in at.items()}


def read_values(name: str, given: Any) -> Array:
    several = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", None) != 0
    try:
        items = given if several else [given]
        if np.asarray(items).dtype.kind not in "iufb":
            items = [parse_number(each) if isinstance(each, str) else each for each in items]
        values = np.ravel(np.asarray(items, dtype=float))
    except (InputError, TypeError, ValueError):
        values = np.array([np.nan])
    if not (values.size and np.isfinite(values).all()):
        raise InputError(f"{name} must be given as finite numbers, not {str(given)[:80]!r}")
    return with_dense_as_one(name, values)


def values_for_runs(
    fit: FittedLaw, params: Array, tokens: Array, given: Mapping[str, Array]
) -> tuple[Array, Array, Array]:
    """Check a question about runs, and give N, D and all the inputs that vary, with a row for each run."""
    if (effects := fit.effects) is None:
        return params, tokens, np.zeros((len(params), 0))
    lengths = {"runs": len(params)} | {name: len(values) for name, values in given.items()}
    if len(several := {length: name for name, length in lengths.items() if length > 1}) > 1:
        counts = " and ".join(f"{length} {name}" for length, name in several.items())
        raise InputError(f"give one value, or one for each run, not {counts}")
    params, tokens = (np.resize(each, max(lengths.values())) for each in (params, tokens))
    require_held_scales(fit, params, tokens)
    values = effects.arrange(given, len(params))
    return params, tokens, effects.complete(values, effects.space.logs(params, tokens))


def require_held_scales(fit: FittedLaw, params: Array | float, tokens: Array | float) -> None:
    assert fit.effects is not None
    if len(fit.effects.space.path):
        fit.effects.space.require_on_path(params, tokens)
        return
    asked = {"params": params} | (
        {"tokens": tokens, "tokens_per_param": tokens / params} if fit.sample.has_tokens else {}
    )
    for name, values in asked.items():
        fit.effects.space.require_held(name, values)


def input_columns(
    fit: FittedLaw, data: TrainingData, params: Array, tokens: Array, values: Array, level: float
) -> pd.DataFrame:
    """Give the columns that inputs add to a forecast, and the `factor` by which they move the loss."""
    assert fit.effects is not None
    effects, space = fit.effects, fit.effects.space
    logs = space.logs(params, tokens)
    reach = effects.reach(values, logs).max(axis=1, initial=0)
    columns: dict[str, Any] = dict(zip(space.names, values.T, strict=True)) | dict(space.held)
    columns |= {
        "reach_inputs": reach,
        "bet": (reach > MOST_INPUT_REACH) | space.is_guess(values, logs).any(axis=1),
        "factor": np.exp(effects.excess(values, logs)[0]),
    }
    if effects.sparsity and effects.sparsity.coefficients:
        columns["total_params"] = effects.sparsity.total_params(space, values, params)
    if len(effects.responses) > 1:
        base = data.loss(fit.surface, params, tokens)
        for name, excess in effects.forecast_each(values, logs, fit.surface.size).items():
            columns |= dict(
                zip(
                    (name, f"{name}_low", f"{name}_high"), interval(base * np.exp(excess), level), strict=True
                )
            )
    return pd.DataFrame(columns)
