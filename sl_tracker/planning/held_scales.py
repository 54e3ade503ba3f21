"""Plans with a law whose runs all had one size, one token count, or one ratio of the two."""

from dataclasses import dataclass, replace

import numpy as np

from sl_tracker.fitting.at_inputs import require_held_scales
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.numerics import Array, find_root
from sl_tracker.planning.request import PlanRequest
from sl_tracker.planning.tradeoff import Tradeoff


def held_scales(fit: FittedLaw) -> dict[str, float]:
    return fit.effects.space.held_scales if fit.effects and fit.sample.has_tokens else {}


def within_held_scales(fit: FittedLaw, request: PlanRequest, budget: float) -> PlanRequest:
    """Add what the law holds to the request's constraints, and refuse a request for anything else."""
    if not (held := held_scales(fit)) or fit.effects is None:
        return request
    space = fit.effects.space
    if request.match:
        require_held_scales(fit, *request.match)
    if len(space.path) and budget < np.inf:
        params, tokens = np.exp(space.path).T
        nearest = np.abs(np.log(fit.cost(params) * tokens / budget)).argmin()
        return replace(
            request, tokens_per_param=request.tokens_per_param or tokens[nearest] / params[nearest]
        )
    if "tokens_per_param" in held:
        space.require_held("tokens_per_param", request.tokens_per_param or held["tokens_per_param"])
        return replace(request, tokens_per_param=held["tokens_per_param"])
    if "tokens" in held and request.tokens_per_param:
        request = replace(request, params=request.params or (held["tokens"] / request.tokens_per_param,))
        space.require_held("tokens", np.multiply(request.params or (), request.tokens_per_param or 1))
        request = replace(request, tokens_per_param=None)
    if "params" in held:
        space.require_held(
            "params", np.array([*(request.params or ()), min(request.max_params or np.inf, held["params"])])
        )
        request = replace(request, params=(held["params"],), max_params=None)
    if "tokens" in held and request.params and len(request.params) == 1 and not request.has_goal:
        # The size and the tokens are both settled, so a budget is a question about the tokens that it buys.
        cost, served = fit.cost(request.params[0]).item(), request.served_tokens / 3
        if budget < np.inf:
            space.require_held("tokens", max(budget / cost - served, 1))
        return replace(request, flops=cost * (held["tokens"] + served), hours=None, dollars=None)
    return request


@dataclass(frozen=True)
class FixedTokens(Tradeoff):
    """The choice of a size when every run trains on `max_tokens`."""

    def best(self, budget: Array | float) -> tuple[Array, Array]:
        budget, (params, tokens) = self._spread(budget), self.largest_run()
        fits = self.total_flops(params, tokens) <= budget * (1 + 1e-12)
        if self.sizes is not None:
            return params + 0 * budget, np.where(fits, tokens, np.nan)
        params = np.where(fits, params, find_root(lambda n: self.total_flops(n, tokens) - budget, 1, params))
        return params, tokens + 0 * params

    def cheapest(self, loss: Array | float) -> tuple[Array, Array]:
        loss, (params, tokens) = self._spread(loss), self.largest_run()
        reaches = self.loss(params, tokens) <= loss
        if self.sizes is None:
            params = np.nan_to_num(find_root(lambda n: self.loss(n, tokens) - loss, 1, params), nan=1)
        return params + 0 * loss, np.where(reaches, tokens, np.nan)
