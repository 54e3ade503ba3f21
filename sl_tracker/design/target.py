"""The run that a study is meant to forecast."""

from dataclasses import dataclass

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.planning.request import Amount, check_count, read_amount

# This ratio of tokens to parameters is taken to be the best until a law says otherwise.
USUAL_RATIO = 20.0
# With no target given, the forecast is wanted this far beyond the runs.
DEFAULT_REACH = 10


@dataclass(frozen=True)
class Target:
    """A run given by its N and D, or as the optimum at a budget, or not given at all."""

    flops: float | None = None
    run: tuple[float, float] | None = None

    @classmethod
    def parse(cls, flops: Amount | None, params: Amount | None, tokens: Amount | None) -> "Target":
        if (params is None) != (tokens is None) or (flops is not None and params is not None):
            raise InputError("give the target as target_flops, or as both target_params and target_tokens")
        if params is None:
            return cls(None if flops is None else read_amount("target_flops", flops))
        run = read_amount("target_params", params), read_amount("target_tokens", tokens)
        check_count("each of target_params and target_tokens", *run)
        return cls(run=run)

    @property
    def is_given(self) -> bool:
        return bool(self.flops or self.run)

    def under(self, fit: FittedLaw | None, default_flops: float) -> tuple[float, float]:
        """Give its N and D by a law, if there is one. A target that was not given costs `default_flops`."""
        if self.run:
            return self.run
        flops = self.flops or default_flops
        if fit is None:
            params = (flops / 6 / USUAL_RATIO) ** 0.5
            return params, USUAL_RATIO * params
        params = fit.surface.first(1).best_params(np.array([flops])).item()
        return params, flops / fit.cost(params).item()
