"""The plan for the target budget, and the alternatives to it that the report shows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

from sl_tracker.design.suggest import suggest
from sl_tracker.design.suggestion import Suggestion
from sl_tracker.errors import InputError
from sl_tracker.fitting.repeated_data import corpus_size
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.run_findings import reach_columns
from sl_tracker.numerics import Array, interval_columns
from sl_tracker.planning.planner import make_plan, runs_for_budgets, tradeoff_for
from sl_tracker.planning.plans import Plan
from sl_tracker.planning.request import RECIPE_KEYWORDS, PlanRequest
from sl_tracker.planning.tradeoff import Solution

T = TypeVar("T")

# Alternatives have these multiples of the recommended run's size, and serve these multiples of its tokens.
_OTHER_SIZES = (0.1, 0.3, 3, 10)
_SERVED = (1, 10, 100)


class PlanAlternatives:
    """The recommended `plan`. The other answers are made on first use, since a printed fit needs none.

    All of them keep to the constraints of `request`, which is the plan's own with its budget in FLOPs.
    Where a question has no answer, the planner's reason stands in its place.
    """

    def __init__(self, fit: Fit, plan: Plan, request: PlanRequest, budgets: Array) -> None:
        self._fit, self.plan, self.request, self._budgets = fit, plan, request, budgets
        self._tradeoff, self.data = tradeoff_for(fit, request)

    @cached_property
    def loss(self) -> Array:
        """The recommended run's loss in each draw, with the quality and the repeats of its tokens counted."""
        return self.data.loss(self._fit.surface, self.plan.params, self.plan.tokens)

    @cached_property
    def by_budget(self) -> pd.DataFrame:
        return runs_for_budgets(self._fit, self._tradeoff, self.data, self._budgets)

    @cached_property
    def next_runs(self) -> Suggestion | str:
        fit = self._fit
        if unique := self.request.unique_tokens:
            # `suggest` keeps within the corpus that the points record.
            fit = replace(
                fit, points=fit.points.assign(unique_tokens=np.fmin(unique, corpus_size(fit.points)))
            )
        asked = self.request.given
        given = {name: asked[name] for name in ("sizes", *RECIPE_KEYWORDS) if name in asked}
        return _or_reason(
            lambda: suggest(fit, target_params=self.plan.params, target_tokens=self.plan.tokens, **given)
        )

    @cached_property
    def other_sizes(self) -> Plan | str:
        """A plan whose candidates are smaller and larger models on the same budget."""
        if len(self.plan.candidates) > 1:
            return self.plan
        if self.request.params or self.request.tokens_per_param:
            return "the request fixes the size"
        sizes = tuple(float(f"{factor * self.plan.params:.2g}") for factor in _OTHER_SIZES)
        return _or_reason(lambda: make_plan(self._fit, replace(self.request, params=sizes)))

    @cached_property
    def limited_data(self) -> Plan | str | None:
        """The plan with repeats, if the runs recorded a corpus that the recommended run would exhaust."""
        corpus = corpus_size(self._fit.points)
        if self.plan.epochs is not None or not self.plan.tokens > corpus:
            return None
        return _or_reason(lambda: make_plan(self._fit, replace(self.request, unique_tokens=corpus)))

    @cached_property
    def serving(self) -> pd.DataFrame:
        """For each number of served tokens, the cheapest run that matches the recommended one."""
        if self.request.params or self.request.tokens_per_param:
            return pd.DataFrame()
        size, data = self.plan.params, self.plan.tokens
        served = np.array([float(f"{factor * data:.0e}") for factor in _SERVED])
        tradeoff = replace(self._tradeoff, served_tokens=served)
        # One search for all three takes a third of the time that three plans would.
        params, tokens = Solution(tradeoff, goal=self.loss + 0 * served).runs
        saved = 1 - tradeoff.total_flops(params, tokens) / tradeoff.total_flops(size, data)
        columns = {"served_tokens": served}
        for name, values in {"params": params, "tokens": tokens, "saved": np.maximum(saved, 0)}.items():
            columns |= interval_columns(name, values)
        flops = self._fit.cost(params[0]) * tokens[0]
        reach = reach_columns(self._fit, params[0], tokens[0], flops, self.data)
        return pd.DataFrame(columns | reach).dropna(subset="tokens")


def _or_reason(question: Callable[[], T]) -> T | str:
    try:
        return question()
    except InputError as error:
        return str(error)
