"""Turns a size and its token budgets into a run that can be launched, by the recipe of the study.

Each setting comes from the first of these that has it: the user, the study's own runs, a rule of thumb.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.plain import stable_id
from sl_tracker.planning.request import read_recipe_numbers, read_sizes
from sl_tracker.planning.schedule import USUAL_DECAY, fewest_steps, warmup_for, warmups_in_a_run
from sl_tracker.planning.shapes import Transformer, TransformerFamily
from sl_tracker.points.exclusions import NOT_ANNEALED
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable
from sl_tracker.wording import listed, pluralize

# Sizes within this share of each other are the same model.
SAME_SIZE = 0.03
# The rules of thumb are power laws in compute, from DeepSeek LLM (Bi et al. 2024): a factor and an exponent.
_USUAL_RATE, _USUAL_BATCH = (0.3118, -0.125), (0.292, 0.3271)
_USUAL_RATIO = 20
_LABELS = {"lr": "learning rate", "batch_tokens": "batch size", "warmup_steps": "warm-up"}


@dataclass(frozen=True)
class Launch:
    """All that a training script needs for one run.

    Attributes:
        id: Twelve hexadecimal digits that depend only on what is trained.
        shape: The name of one of your sizes, WIDTHxDEPTH for a built-in transformer, "as RUN" for a size
            that the study has trained, or "" if no shapes were given.
        width, depth, heads: These are None unless the model is a built-in transformer.
        params: Its N.
        tokens_per_step: The batch size.
        warmup_steps: The steps over which the rate rises to `lr`.
        lr: The peak learning rate. It is NaN where nothing suggests one.
        steps: The optimizer steps up to the last budget.
        budgets: The total tokens at which the run is annealed, each a whole number of steps.
    """

    id: str
    shape: Any
    width: int | None
    depth: int | None
    heads: int | None
    params: float
    tokens_per_step: int
    warmup_steps: int
    lr: float
    steps: int
    budgets: list[int]


def describe_launch(run: Mapping[str, Any], unit: str) -> str:
    """Put the fields of a `Launch` in words."""
    shape = f"shape {run['shape']}" if run["shape"] != "" else ""
    if run["width"]:
        shape = f"width {run['width']}, {pluralize(run['depth'], 'layer')}, {pluralize(run['heads'], 'head')}"
        shape += f" (N {format_size(run['params'])})"
    steps = f"{run['steps']:,} steps of {run['tokens_per_step']:,} {unit}"
    steps += f", {run['warmup_steps']:,} of them warm-up"
    rate = "" if math.isnan(run["lr"]) else f"learning rate {run['lr']:.3g}"
    return "; ".join(filter(None, [shape, steps, rate]))


@dataclass(frozen=True)
class Pace:
    """The batch size and the warm-up of one run, and the shortest budget that they allow."""

    tokens_per_step: int
    warmup_steps: int
    fewest_steps: int

    def budgets(self, wanted: Iterable[float]) -> list[int]:
        """Round budgets down to whole steps, and drop those that are too short for the warm-up."""
        steps = {int(tokens / self.tokens_per_step + 1e-9) for tokens in wanted}
        return [count * self.tokens_per_step for count in sorted(steps) if count >= self.fewest_steps]


@dataclass(frozen=True)
class Recipe:
    """The rules that give each size its shape, batch size, warm-up and learning rate.

    Attributes:
        names: The user's name for each of their sizes, by its N.
    """

    fit: FittedLaw | None = None
    names: Mapping[float, Any] = field(default_factory=dict)
    decay: float = USUAL_DECAY
    vocabulary: int | None = None
    context: int | None = None
    tokens_per_step: int | None = None
    warmup_steps: int | None = None

    @classmethod
    def of(cls, fit: FittedLaw | None, given: Mapping[str, Any], decay: float = USUAL_DECAY) -> "Recipe":
        """Read `sizes` and the other keywords that `suggest` and `plan` share."""
        sizes = {} if given.get("sizes") is None else read_sizes(given["sizes"])
        return cls(fit, {params: name for name, params in sizes.items()}, decay, **read_recipe_numbers(given))

    @cached_property
    def family(self) -> TransformerFamily | None:
        if self.vocabulary is None or self.context is None:
            return None
        return TransformerFamily(self.vocabulary, self.context, self._count)

    def buildable(self, params: float, most: float = math.inf) -> float | None:
        """Give the N of the nearest model that can be built, or None if it would be mostly embedding."""
        if self.family is None:
            return params
        if params in self.names or len(self._runs_of_size(params)):
            return params if params >= self.family.smallest else None
        return self.family.nearest(params, most)

    def pace(self, params: float, shortest: float, run: str = "") -> Pace:
        """Choose the batch size and the warm-up of a size, or of the trunk `run` that goes on.

        What is free to choose is made to suit a budget of `shortest` tokens.
        """
        warmup = (
            self.warmup_steps
            if self.warmup_steps is not None
            else self._followed("warmup_steps", params, run)
        )
        batch = self.tokens_per_step or self._followed("batch_tokens", params, run)
        weights = self._weights(params)
        if batch is None:
            steps = fewest_steps(warmup_for(0, 1) if warmup is None else warmup, self.decay)
            tokens = max(_USUAL_RATIO * weights, shortest)
            usual = min(_rule_of_thumb(_USUAL_BATCH, weights, tokens), shortest / steps)
            batch = self.whole_batch(2 ** math.floor(math.log2(max(usual, 1))))
        elif not self.tokens_per_step and batch not in self._runs["batch_tokens"].to_numpy():
            batch = self.whole_batch(batch)
        if warmup is None:
            warmup = warmup_for(weights, batch, shortest // batch / warmups_in_a_run(self.decay))
        return Pace(round(batch), round(warmup), fewest_steps(round(warmup), self.decay))

    @property
    def _count(self) -> str:
        return self.fit.settings.count if self.fit else FitSettings.count

    def _weights(self, params: float) -> float:
        """Give about how many parameters a model of this N has."""
        return params / 6 if self._count == "flops_per_token" else params

    def whole_batch(self, tokens: float) -> int:
        """Round a batch size to whole sequences, and to a power of two or one and a half times that."""
        sequences = max(tokens / (self.context or 1), 1)
        unit = max(2 ** math.floor(math.log2(sequences) - 1), 1)
        return int(sequences // unit * unit * (self.context or 1))

    def rate(self, params: float, tokens: float, run: str = "") -> float:
        rate = self._followed("lr", params, run)
        if rate is None:
            is_text = self.fit is None or self.fit.data_unit == "tokens"
            rate = _rule_of_thumb(_USUAL_RATE, self._weights(params), tokens) if is_text else math.nan
        return float(f"{rate:.3g}")

    def transformer(self, params: float) -> Transformer | None:
        """Give the built-in shape with this N, unless that is one of the user's sizes or of the study's."""
        if self.family is None or params in self.names or len(self._runs_of_size(params)):
            return None
        return self.family.exactly(params)

    def launch(self, params: float, pace: Pace, lr: float, budgets: Sequence[int]) -> Launch:
        built, same = self.transformer(params), self._runs_of_size(params)
        name = self.names.get(params, f"as {same.index[-1]}" if len(same) else str(built or ""))
        width, depth, heads = (built.width, built.depth, built.heads) if built else (None, None, None)
        batch, warmup = pace.tokens_per_step, pace.warmup_steps
        run_id = stable_id(params, width, lr, list(budgets), batch, warmup)
        return Launch(
            run_id, name, width, depth, heads, params, batch, warmup, lr, budgets[-1] // batch, [*budgets]
        )

    def sources(self, tuned: Iterable[str] = ()) -> list[str]:
        """Say where the settings come from that the user did not give, and that are not among `tuned`."""
        given = {"batch_tokens": self.tokens_per_step, "warmup_steps": self.warmup_steps}
        free = [name for name in _LABELS if given.get(name) is None and name not in tuned]
        followed = [_LABELS[name] for name in free if self._runs[name].notna().any()]
        guessed = [_LABELS[name] for name in free if _LABELS[name] not in followed]
        notes = []
        if followed:
            advice = " Only a sweep shows whether that rate is the best." * (_LABELS["lr"] in followed)
            notes.append(f"The study's own runs give the {listed(followed)}, carried on by size.{advice}")
        if guessed:
            advice = " Tune the rate before you trust it." * (_LABELS["lr"] in guessed)
            if len(self._runs):
                advice = " The runs record none; if you know theirs, keep to the same rules."
            notes.append(f"Rules of thumb for transformers under AdamW give the {listed(guessed)}.{advice}")
        return notes

    @cached_property
    def _runs(self) -> pd.DataFrame:
        """The N and the settings of each run that feeds the law, from the shortest run to the longest."""
        columns = ["run", "params", "tokens", *_LABELS]
        points = usable(self.fit.points) if self.fit else pd.DataFrame()
        table = points.reindex(columns=columns).sort_values(["tokens", "run"]).set_index("run")
        values = table.drop(columns="tokens").apply(pd.to_numeric, errors="coerce").astype(float)
        by_run = values.where(values > 0).groupby("run", sort=False)
        # A value that changes along a run was logged from its schedule, and is no setting.
        settings = pd.DataFrame(by_run.last().where(by_run.max() <= 1.01 * by_run.min()))
        if self.fit and "lr" in points:
            # In a table of whole curves, the annealed rows hold the last rate and the others the peak.
            early = self.fit.points[self.fit.points["left_out"].str.startswith(NOT_ANNEALED)]
            settings["lr"] = np.fmax(settings["lr"], early.groupby("run")["lr"].max().reindex(settings.index))
        return settings

    def _runs_of_size(self, params: float) -> pd.DataFrame:
        return self._runs[self._runs["params"].between(params / (1 + SAME_SIZE), params * (1 + SAME_SIZE))]

    def _followed(self, name: str, params: float, run: str) -> float | None:
        """Give the value that the run or its size had, or else that of a power law in N through all."""
        same = self._runs.loc[self._runs.index == run] if run else self._runs_of_size(params)
        if len(own := same[name].dropna()):
            return float(own.iloc[-1])
        known = self._runs[["params", name]].dropna().groupby("params")[name].last()
        if known.nunique() < 2:
            return float(known.iloc[0]) if len(known) else None
        sizes, values = np.log(known.index.to_numpy(float)), np.log(known.to_numpy())
        sizes, at = sizes - sizes.mean(), math.log(params) - sizes.mean()
        # The small constant keeps sizes that are nearly the same from giving a steep line.
        return float(np.exp(values.mean() + at * (sizes @ values) / (sizes @ sizes + 0.1)))


def _rule_of_thumb(rule: tuple[float, float], params: float, tokens: float) -> float:
    return float(rule[0] * (6 * params * tokens) ** rule[1])
