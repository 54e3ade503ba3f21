"""The planner's answers for the target budget."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from sl_tracker.analysis.lab import Lab, build_lab
from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.choice import Choice
from sl_tracker.planning.constraints import tradeoff_for
from sl_tracker.planning.measured import corpus_size
from sl_tracker.planning.plan import plan
from sl_tracker.planning.request import BUDGETS, GOALS, Request
from sl_tracker.planning.result import Plan
from sl_tracker.planning.suggest import suggest
from sl_tracker.planning.tradeoff import Tradeoff
from sl_tracker.planning.trunks import Suggestion

T = TypeVar("T")

# Multiples of the recommended run's size, and of its tokens.
_OTHER_SIZES = (0.1, 0.3, 3, 10)
_SERVED = (1, 10, 100)
_SHAPE = ("params", "max_params", "tokens_per_param")


class Answers:
    """Only the plan is made at once: a fit that is merely printed needs none of the rest.

    Where a question has no answer, the planner's reason stands in its place.
    """

    def __init__(self, fit: Fit, flops: float, budgets: Array, request: Mapping[str, Any]) -> None:
        if named := [name for name in (*BUDGETS, *GOALS) if request.get(name) is not None]:
            raise InputError(f"an analysis is for one budget, given as flops; ask plan about {named[0]}")
        self._fit, self._budgets = fit, budgets
        self._asked = {**request, "flops": flops}
        self._any_shape = {name: value for name, value in self._asked.items() if name not in _SHAPE}
        self.plan = plan(fit, **self._asked)

    @cached_property
    def loss(self) -> Array:
        """The recommended run's in each draw, with its tokens' quality and repeats counted."""
        return self._tradeoff.loss(self.plan.params, self.plan.tokens)

    @cached_property
    def _tradeoff(self) -> Tradeoff:
        return tradeoff_for(self._fit, Request.of(self._any_shape))[0]

    @cached_property
    def lab(self) -> Lab:
        request = Request.of(self._asked)
        return build_lab(self._fit, self._budgets, self.plan.tokens, request, self.plan.hardware)

    @cached_property
    def next_runs(self) -> Suggestion | str:
        return self._or_reason(suggest, target_params=self.plan.params, target_tokens=self.plan.tokens)

    @cached_property
    def other_sizes(self) -> Plan | str:
        """A plan whose candidates are smaller and larger models on the same budget."""
        sizes = [float(f"{factor * self.plan.params:.2g}") for factor in _OTHER_SIZES]
        return self._or_reason(plan, **self._any_shape, params=sizes)

    @cached_property
    def limited_data(self) -> Plan | str | None:
        """None unless the runs recorded a corpus that the recommended run would exhaust."""
        corpus = corpus_size(self._fit)
        if self.plan.epochs is not None or not self.plan.tokens > corpus:
            return None
        return self._or_reason(plan, **self._asked | {"unique_tokens": corpus})

    @cached_property
    def serving(self) -> pd.DataFrame:
        """For each number of served tokens, the cheapest run that matches the recommended one."""
        size, data = self.plan.params, self.plan.tokens
        served = np.array([float(f"{factor * data:.0e}") for factor in _SERVED])
        tradeoff = replace(self._tradeoff, served_tokens=served)
        # All three in one search, at a third of the time that `plan` would take for them.
        params, tokens = Choice(tradeoff, goal=self.loss + 0 * served).runs
        saved = 1 - tradeoff.total_flops(params, tokens) / tradeoff.total_flops(size, data)
        columns = {"served_tokens": served}
        for name, values in {"params": params, "tokens": tokens, "saved": np.maximum(saved, 0)}.items():
            columns |= zip(
                (name, f"{name}_low", f"{name}_high"), tradeoff.surface.interval(values), strict=True
            )
        reach = self._fit.reach(params[0], tokens[0], self._fit.cost(params[0]) * tokens[0])
        return pd.DataFrame(columns | reach).dropna(subset="tokens")

    def _or_reason(self, question: Callable[..., T], **keywords: Any) -> T | str:
        try:
            return question(self._fit, **keywords)
        except InputError as error:
            return str(error)
