"""Solves one question, a budget or a goal, for the best fit and for every draw."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.laws.forms import Array
from sl_tracker.planning.tradeoff import Tradeoff

# A goal needs one search inside another, so it is solved for this many rows of the surface.
GOAL_ROWS = 200


@dataclass(frozen=True)
class Choice:
    """Either `budget` is set, or `goal`: the loss to reach, (1, 1) or one for each row of the surface."""

    tradeoff: Tradeoff
    budget: float = np.nan
    goal: Array | None = None

    @cached_property
    def solver(self) -> Tradeoff:
        return self.tradeoff if self.goal is None else self.tradeoff.first(GOAL_ROWS)

    @cached_property
    def runs(self) -> tuple[Array, Array]:
        """Params and tokens, with a row for each draw and a column for each candidate size."""
        if self.goal is None:
            return self.solver.best(self.budget)
        return self.solver.cheapest(self.goal[:GOAL_ROWS])

    @cached_property
    def winners(self) -> np.ndarray:
        """The best column of each row."""
        objective = self.solver.loss if self.goal is None else self.solver.total_flops
        return np.asarray(np.nan_to_num(objective(*self.runs), nan=np.inf).argmin(axis=1))

    @property
    def run(self) -> tuple[float, float]:
        """The best fit's answer; its tokens are NaN if there is none."""
        params, tokens = (float(values[0, self.winners[0]]) for values in self.runs)
        return params, tokens

    @property
    def possible(self) -> bool:
        return not np.isnan(self.run[1])

    def intervals(self) -> dict[str, float]:
        """The answer, and how it moves from draw to draw. A chosen candidate size is held fixed."""
        params, tokens = (values[:, self.winners[0]] for values in self.runs)
        if self.tradeoff.sizes is None:
            # A draw that never reaches the goal asks for as much as it may have.
            largest = self.tradeoff.largest_run()[0]
            params = np.where(np.isnan(tokens), largest if self.tradeoff.caps_size else np.inf, params)
        tokens = np.nan_to_num(tokens, nan=np.inf)
        amounts = {"params": params, "tokens": tokens, "flops": self.tradeoff.surface.cost(params) * tokens}
        fields = {
            key: float(end) for name, values in amounts.items() for key, end in self._ends(name, values)
        }
        loss, low, high = np.ravel(self.tradeoff.surface.interval(self.tradeoff.loss(*self.run))).tolist()
        return fields | {"loss": loss, "low": low, "high": high}

    def prices(self) -> pd.DataFrame:
        """For each column: its run, and what its size costs against a free choice on the same compute."""
        params, tokens = (values[0] for values in self.runs)
        free = self.tradeoff.any_shape().first(GOAL_ROWS)
        spent = self.spent(params, tokens)
        loss = free.loss(params, tokens)
        extra = np.maximum(loss - free.loss(*free.best(spent)), 0)
        wasted = np.clip(1 - free.total_flops(*free.cheapest(loss)) / spent, 0, 1)
        columns = {"params": params, "tokens": tokens, "flops": free.surface.cost(params) * tokens}
        columns |= zip(
            ("loss", "low", "high"), free.surface.interval(self.tradeoff.loss(params, tokens)), strict=True
        )
        columns |= [*self._ends("extra_loss", extra), *self._ends("wasted", wasted)]
        draws = self.winners[1:]
        columns["chance_best"] = np.bincount(draws, minlength=len(params)) / (len(draws) or np.nan)
        return pd.DataFrame(columns)

    def spent(self, params: Array | float, tokens: Array | float) -> Array:
        return self.tradeoff.total_flops(params, tokens)

    def _ends(self, name: str, values: Array) -> list[tuple[str, Array]]:
        names = (name, f"{name}_low", f"{name}_high")
        return list(zip(names, self.tradeoff.surface.interval(values), strict=True))
