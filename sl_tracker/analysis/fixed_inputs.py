"""A law with its further inputs as a plan chose them, and how the loss moves when one of them changes."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sl_tracker.design.input_runs import TRIAL
from sl_tracker.design.suggest import suggest
from sl_tracker.effects.effects import Effects
from sl_tracker.errors import InputError
from sl_tracker.fitting.at_inputs import SurfaceAt
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array, interval
from sl_tracker.planning.hyperparameters import InputSearch
from sl_tracker.planning.plans import Plan
from sl_tracker.points.table import usable

_STEPS = np.linspace(0, 1, 60)


@dataclass(frozen=True, eq=False)
class FixedInputs:
    """The inputs of one plan. A setting that the plan chose keeps to its rule at other sizes."""

    fit: Fit
    effects: Effects
    plan: Plan
    is_capped: bool = False

    @property
    def _surface(self) -> SurfaceAt:
        space, plan = self.effects.space, self.plan
        values = np.array([[(plan.inputs | plan.at)[name] for name in space.names]])
        follows = np.array([name in plan.inputs for name in space.names], dtype=bool)
        return SurfaceAt.of(
            self.fit.surface, self.effects, values, follows, space.logs(plan.params, plan.tokens)[None]
        )

    def as_law(self) -> Fit:
        """Give an ordinary law in N and D, with each point's loss as it would be with these inputs."""
        fit, surface, logs = self.fit, self._surface, self.effects.space.tried_logs
        points = fit.points.copy()
        moved = fit.sample.loss * np.exp(self.effects.excess(surface.inputs_at(logs), logs)[0])
        points.loc[usable(points).index[fit.sample.rows], "loss"] = moved
        settings = replace(fit.settings, inputs=(), mixture=())
        return replace(
            fit,
            settings=settings,
            surface=surface,
            points=points,
            effects=None,
            run_checks=lambda: fit.diagnostics,
        )

    @property
    def trials(self) -> pd.DataFrame:
        """The runs of `suggest` that try other inputs. There are none if it has no answer.

        Nor are there under a cap on total parameters, since they would seek sparsities that it rules out.
        """
        if self.is_capped:
            return pd.DataFrame()
        with suppress(InputError):
            runs = suggest(self.fit, target_params=self.plan.params, target_tokens=self.plan.tokens).runs
            return runs[runs["run"].str.startswith(TRIAL)]
        return pd.DataFrame()

    def profile(self, name: str) -> pd.DataFrame:
        """Give the planned run's relative `extra` loss, with its interval, at each `value` of one input."""
        space, plan = self.effects.space, self.plan
        at, search = space.names.index(name), InputSearch.unbounded(self.effects, plan.params, plan.tokens)
        ends = np.array([end[0, at] for end in search.limits(1)])
        if at < len(space.axes):
            grid = space.axes[at].value(np.interp(_STEPS, (0, 1), space.axes[at].position(ends)))
        else:
            grid = np.interp(_STEPS**2, (0, 1), ends)
        extra, low, high = interval(self._extra(at, grid, search.logs, self.fit.surface.size))
        return pd.DataFrame({"value": grid, "extra": extra, "low": low, "high": high})

    def measured(self, name: str) -> pd.DataFrame:
        """Give each run with its `value` of one input, and its `extra` loss at its own N and D.

        The effects of the other inputs are taken out, and the law's error is left in.
        """
        space, rows = self.effects.space, self.fit.residuals.iloc[self.fit.sample.rows]
        values = space.tried[:, space.names.index(name)]
        errors = rows["error"] - rows["error"].groupby(space.cell).transform("median")
        return rows.assign(
            value=values, extra=self._extra(space.names.index(name), values, space.tried_logs, 1)[0] - errors
        )

    def _extra(self, at: int, values: Array, logs: Array, rows: int) -> Array:
        chosen = self._surface.inputs_at(logs)
        moved = self.effects.space.with_value(chosen, at, values)
        return np.asarray(
            np.expm1(self.effects.excess(moved, logs, rows) - self.effects.excess(chosen, logs, rows))
        )
