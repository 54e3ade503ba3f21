"""The trade between model size and tokens under a set of constraints. Every plan is solved here.

Arguments broadcast against (rows of the surface, m), so one call answers for many budgets and all the draws.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.fitting.repeated_data import Corpus
from sl_tracker.fitting.surface import Surface
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array, find_root, interval_columns, minimize

# This stands for "without limit" in searches over parameters and tokens.
UNLIMITED = 1e30
# A goal needs one search inside another, so each takes fewer steps. They still place the size within 1e-5.
_OUTER_STEPS, _INNER_STEPS = 32, 38

# A goal needs one search inside another, so it is solved for only some rows of the surface: at least
# _GOAL_ROWS, and enough that _ROWS_OUTSIDE of them fall outside an interval.
_GOAL_ROWS, _ROWS_OUTSIDE = 200, 10


@dataclass(frozen=True)
class Tradeoff:
    """A law under constraints.

    `best` and `cheapest` give (params, tokens), with NaN tokens where no run meets the request.
    """

    surface: Surface
    served_tokens: Array | float = 0.0
    quality: Array | float = 1.0
    corpus: Corpus | None = None
    max_tokens: float = UNLIMITED
    max_params: float = UNLIMITED
    tokens_per_param: float | None = None
    # When given, these sizes are answered one by one and no other is searched.
    sizes: Array | None = None
    # The share that the intervals of its answers hold.
    level: float = DEFAULT_LEVEL

    @property
    def goal_rows(self) -> int:
        return max(_GOAL_ROWS, round(_ROWS_OUTSIDE / (1 - self.level)))

    @property
    def caps_size(self) -> bool:
        return self.max_params < UNLIMITED

    def first(self, count: int) -> "Tradeoff":
        return replace(
            self, surface=self.surface.first(count), corpus=self.corpus and self.corpus.first(count)
        )

    def any_shape(self) -> "Tradeoff":
        """Lift the constraints on size, so that their cost can be measured."""
        return replace(self, max_params=UNLIMITED, tokens_per_param=None, sizes=None)

    def loss(self, params: Array | float, tokens: Array | float) -> Array:
        if self.corpus is not None:
            params, tokens = self.corpus.worth(params, tokens)
        return self.surface(params, np.multiply(tokens, self.quality))

    def serving_flops(self, params: Array | float) -> Array:
        """Count the FLOPs of serving. A forward pass costs 2N, which is a third of a training step."""
        return self.surface.cost(params) * self.served_tokens / 3

    def total_flops(self, params: Array | float, tokens: Array | float) -> Array:
        return self.surface.cost(params) * np.add(tokens, self.served_tokens / 3)

    def largest_run(self) -> tuple[Array, Array]:
        """Give the run with the lowest loss that the constraints allow, whatever it costs."""
        params = np.array([self.max_params]) if self.sizes is None else self.sizes
        if self.tokens_per_param is None:
            return params, np.full_like(params, self.max_tokens)
        if self.sizes is None:
            params = np.minimum(params, self.max_tokens / self.tokens_per_param)
        tokens = params * self.tokens_per_param
        return params, np.where(tokens <= self.max_tokens * (1 + 1e-12), tokens, np.nan)

    def best(self, budget: Array | float) -> tuple[Array, Array]:
        """Find the run with the lowest loss whose training and serving fit in `budget`."""
        budget = self._spread(budget)
        if (ratio := self.tokens_per_param) is not None:
            params, tokens = self.largest_run()
            fits = self.total_flops(params, tokens) <= budget
            if self.sizes is None:
                params = np.where(
                    fits, params, find_root(lambda n: self.total_flops(n, ratio * n) - budget, 1, params)
                )
                return params, ratio * params
            return params + 0 * budget, np.where(fits, tokens, np.nan)
        if self.sizes is None:
            largest = np.maximum(self._largest_affordable(budget), 1)
            params = minimize(lambda n: self.loss(n, np.fmax(self._affordable(n, budget), 1)), 1, largest)
        else:
            params = self.sizes + 0 * budget
        return params, self._affordable(params, budget)

    def cheapest(self, loss: Array | float) -> tuple[Array, Array]:
        """Find the run that reaches `loss` with the fewest FLOPs of training and serving."""
        loss = self._spread(loss)
        params, tokens = self.largest_run()
        reaches = self.loss(params, tokens) <= loss
        ratio = self.tokens_per_param
        if self.sizes is None:
            # Start from the smallest size that can reach the goal at all, or from one parameter if every size
            # can.
            smallest = find_root(lambda n: self.loss(n, ratio * n if ratio else tokens) - loss, 1, params)
            smallest = np.nan_to_num(smallest, nan=1)
            if ratio is None:
                params = minimize(
                    lambda n: self.total_flops(n, self._needed(n, loss)), smallest, params, steps=_OUTER_STEPS
                )
            else:
                params = smallest
        params = params + 0 * loss
        return params, np.where(reaches, ratio * params if ratio else self._needed(params, loss), np.nan)

    def valley(self, budget: Array | float, within: float) -> tuple[Array, Array]:
        """Find the smallest and the largest size whose loss on `budget` is `within` of the best."""
        free = self.any_shape()
        params, tokens = free.best(budget)
        limit = free.loss(params, tokens) + within
        largest = free._largest_affordable(free._spread(budget))

        def excess(size: Array) -> Array:
            return free.loss(size, np.fmax(free._affordable(size, budget), 1)) - limit

        # If the loss never passes the limit on one side, the valley extends to the end of the range.
        low, high = (
            np.fmax(find_root(excess, 1, params), 1),
            np.fmin(find_root(excess, params, largest), largest),
        )
        return low + 0 * tokens, high + 0 * tokens

    def _spread(self, values: Array | float) -> Array:
        return np.asarray(np.zeros((self.surface.size, 1)) + values)

    def _affordable(self, params: Array, budget: Array | float) -> Array:
        tokens = np.minimum(budget / self.surface.cost(params) - self.served_tokens / 3, self.max_tokens)
        return np.where(tokens >= 1, tokens, np.nan)

    def _largest_affordable(self, budget: Array) -> Array:
        params = find_root(lambda n: self.total_flops(n, 1) - budget, 1e-3, UNLIMITED * UNLIMITED)
        return np.minimum(np.nan_to_num(params, nan=1), self.max_params)

    def _needed(self, params: Array, loss: Array) -> Array:
        """Find the tokens that bring `params` to `loss`, for a size that can reach it."""
        tokens = find_root(lambda d: self.loss(params, d) - loss, 1, self.max_tokens, steps=_INNER_STEPS)
        return np.where(np.isnan(tokens), np.where(self.loss(params, 1) <= loss, 1, self.max_tokens), tokens)


@dataclass(frozen=True)
class Solution:
    """One question, solved for the best fit and for every draw.

    The question is either a `budget` or a `goal`. A goal is the loss to reach, shaped (1, 1) or with a row
    for each row of the surface.
    """

    tradeoff: Tradeoff
    budget: float = np.nan
    goal: Array | None = None

    @cached_property
    def solver(self) -> Tradeoff:
        return self.tradeoff if self.goal is None else self.tradeoff.first(self.tradeoff.goal_rows)

    @cached_property
    def runs(self) -> tuple[Array, Array]:
        """Params and tokens, with a row for each draw and a column for each candidate size."""
        if self.goal is None:
            return self.solver.best(self.budget)
        return self.solver.cheapest(self.goal[: self.tradeoff.goal_rows])

    @cached_property
    def winners(self) -> np.ndarray:
        """For each row, the column of the best candidate size."""
        objective = self.solver.loss if self.goal is None else self.solver.total_flops
        return np.asarray(np.nan_to_num(objective(*self.runs), nan=np.inf).argmin(axis=1))

    @property
    def run(self) -> tuple[float, float]:
        """The best fit's answer. Its tokens are NaN if there is none."""
        params, tokens = (float(values[0, self.winners[0]]) for values in self.runs)
        return params, tokens

    @property
    def possible(self) -> bool:
        return not np.isnan(self.run[1])

    def intervals(self) -> dict[str, float]:
        """Give the answer and how it moves from draw to draw. A chosen candidate size is held fixed."""
        params, tokens = (values[:, self.winners[0]] for values in self.runs)
        if self.tradeoff.sizes is None:
            # A draw that never reaches the goal counts as needing the largest size allowed, and unlimited
            # tokens.
            largest = self.tradeoff.largest_run()[0]
            params = np.where(np.isnan(tokens), largest if self.tradeoff.caps_size else np.inf, params)
        tokens = np.nan_to_num(tokens, nan=np.inf)
        amounts = {"params": params, "tokens": tokens, "flops": self.tradeoff.surface.cost(params) * tokens}
        amounts["loss"] = self.tradeoff.loss(*self.run).ravel()
        return {
            key: float(end)
            for name, draws in amounts.items()
            for key, end in interval_columns(name, draws, self.tradeoff.level).items()
        }

    def size_penalties(self) -> pd.DataFrame:
        """Give each candidate's run, and what its size costs against a free choice on the same compute."""
        params, tokens = (values[0] for values in self.runs)
        free = self.tradeoff.any_shape().first(self.tradeoff.goal_rows)
        spent = self.tradeoff.total_flops(params, tokens)
        loss = free.loss(params, tokens)
        extra = np.maximum(loss - free.loss(*free.best(spent)), 0)
        wasted = np.clip(1 - free.total_flops(*free.cheapest(loss)) / spent, 0, 1)
        columns = {"params": params, "tokens": tokens, "flops": free.surface.cost(params) * tokens}
        for name, values in {
            "loss": self.tradeoff.loss(params, tokens),
            "extra_loss": extra,
            "wasted": wasted,
        }.items():
            columns |= interval_columns(name, values, self.tradeoff.level)
        draws = self.winners[1:]
        columns["chance_best"] = np.bincount(draws, minlength=len(params)) / (len(draws) or np.nan)
        return pd.DataFrame(columns)

    @property
    def spent(self) -> float:
        """The FLOPs of training and serving the best fit's answer."""
        return float(self.tradeoff.total_flops(*self.run).item())
