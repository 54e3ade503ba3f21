"""The trade between model size and tokens under a set of constraints. Every plan is solved here.

Arguments broadcast against (rows of the surface, m), so one call answers for many budgets and all draws.
"""

from dataclasses import dataclass, replace

import numpy as np

from sl_tracker.fitting.search import minimize, solve
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array
from sl_tracker.planning.corpus import Corpus

# Stands for "without limit" in searches over parameters and tokens.
VAST = 1e30
# A goal nests one search in another. These few steps still place the size within 1e-5.
_OUTER_STEPS, _INNER_STEPS = 32, 38


@dataclass(frozen=True)
class Tradeoff:
    """`best` and `cheapest` give (params, tokens), with NaN tokens where no run meets the request."""

    surface: Surface
    served_tokens: Array | float = 0.0
    quality: Array | float = 1.0
    corpus: Corpus | None = None
    max_tokens: float = VAST
    max_params: float = VAST
    tokens_per_param: float | None = None
    # When given, these sizes are answered one by one and no other is searched.
    sizes: Array | None = None

    @property
    def caps_size(self) -> bool:
        return self.max_params < VAST

    def first(self, count: int) -> "Tradeoff":
        return replace(
            self, surface=self.surface.first(count), corpus=self.corpus and self.corpus.first(count)
        )

    def any_shape(self) -> "Tradeoff":
        """Without the constraints on size, to price them against."""
        return replace(self, max_params=VAST, tokens_per_param=None, sizes=None)

    def loss(self, params: Array | float, tokens: Array | float) -> Array:
        if self.corpus is not None:
            params, tokens = self.corpus.worth(params, tokens)
        return self.surface(params, np.multiply(tokens, self.quality))

    def serving_flops(self, params: Array | float) -> Array:
        """A forward pass is a third of a training step: 2N of 6N."""
        return self.surface.cost(params) * self.served_tokens / 3

    def total_flops(self, params: Array | float, tokens: Array | float) -> Array:
        return self.surface.cost(params) * np.add(tokens, self.served_tokens / 3)

    def largest_run(self) -> tuple[Array, Array]:
        """The run with the lowest loss that the constraints allow, whatever it costs."""
        params = np.array([self.max_params]) if self.sizes is None else self.sizes
        if self.tokens_per_param is None:
            return params, np.full_like(params, self.max_tokens)
        if self.sizes is None:
            params = np.minimum(params, self.max_tokens / self.tokens_per_param)
        tokens = params * self.tokens_per_param
        return params, np.where(tokens <= self.max_tokens * (1 + 1e-12), tokens, np.nan)

    def best(self, budget: Array | float) -> tuple[Array, Array]:
        """The run with the lowest loss whose training and serving fit in `budget`."""
        budget = self._spread(budget)
        if (ratio := self.tokens_per_param) is not None:
            params, tokens = self.largest_run()
            fits = self.total_flops(params, tokens) <= budget
            if self.sizes is None:
                params = np.where(
                    fits, params, solve(lambda n: self.total_flops(n, ratio * n) - budget, 1, params)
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
        """The run that reaches `loss` with the fewest FLOPs of training and serving."""
        loss = self._spread(loss)
        params, tokens = self.largest_run()
        reaches = self.loss(params, tokens) <= loss
        ratio = self.tokens_per_param
        if self.sizes is None:
            # The smallest size that can reach the goal at all; one parameter if every size can.
            smallest = solve(lambda n: self.loss(n, ratio * n if ratio else tokens) - loss, 1, params)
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
        """The smallest and largest size whose loss on `budget` is `within` of the best."""
        free = self.any_shape()
        params, tokens = free.best(budget)
        limit = free.loss(params, tokens) + within
        largest = free._largest_affordable(free._spread(budget))

        def excess(size: Array) -> Array:
            return free.loss(size, np.fmax(free._affordable(size, budget), 1)) - limit

        # A side with no crossing stays within the limit to its end.
        low, high = np.fmax(solve(excess, 1, params), 1), np.fmin(solve(excess, params, largest), largest)
        return low + 0 * tokens, high + 0 * tokens

    def _spread(self, values: Array | float) -> Array:
        return np.asarray(np.zeros((self.surface.size, 1)) + values)

    def _affordable(self, params: Array, budget: Array | float) -> Array:
        tokens = np.minimum(budget / self.surface.cost(params) - self.served_tokens / 3, self.max_tokens)
        return np.where(tokens >= 1, tokens, np.nan)

    def _largest_affordable(self, budget: Array) -> Array:
        params = solve(lambda n: self.total_flops(n, 1) - budget, 1e-3, VAST * VAST)
        return np.minimum(np.nan_to_num(params, nan=1), self.max_params)

    def _needed(self, params: Array, loss: Array) -> Array:
        """The tokens that bring `params` to `loss`, for a size that can reach it."""
        tokens = solve(lambda d: self.loss(params, d) - loss, 1, self.max_tokens, steps=_INNER_STEPS)
        return np.where(np.isnan(tokens), np.where(self.loss(params, 1) <= loss, 1, self.max_tokens), tokens)
