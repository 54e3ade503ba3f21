"""The first runs of a study, laid out to fit a budget.

Sizes double, and so do the budgets on each trunk. Small models are cheap to train far past the central ratio
of tokens to parameters, and that is what separates the exponent of N from that of D. No point costs more than
the largest size does at that ratio. One run of the next size is held out to test the law.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sl_tracker.design.jobs import trunk_tokens
from sl_tracker.design.suggestion import HOLD_OUT, START, Trunk, round_down
from sl_tracker.errors import InputError
from sl_tracker.fitting.surface import TokenCost
from sl_tracker.numerics import find_root
from sl_tracker.planning.launch import Pace, Recipe
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_flops

# Four sizes show whether the law bends, and one more is held out.
_FEWEST_SIZES, _MOST_SIZES = 5, 7
# Where small models are ruled out, the sizes lie closer together, but at least this factor apart.
_CLOSEST = 1.3
_MULTIPLES = 2.0 ** np.arange(-3, 4)
_BRANCHES = 5
_SMALLEST_MODEL = 100


@dataclass(frozen=True)
class LadderDesign:
    """Ladders of one recipe, whose models have at most `most_params`."""

    recipe: Recipe
    cost: TokenCost
    most_params: float

    def for_ratio(self, flops: float, ratio: float) -> list[Trunk]:
        """Choose the sizes for `flops`, with budgets around `ratio` tokens per parameter."""
        smallest = self._smallest(ratio)
        lowest_top = smallest * _CLOSEST ** (_FEWEST_SIZES - 1)
        if lowest_top > self.most_params:
            raise InputError(
                f"a ladder's sizes would run from {format_size(smallest)} to {format_size(lowest_top)}, "
                f"which is larger than the target{self._why_no_smaller}"
            )

        def sizes_up_to(top: float) -> list[float]:
            span = min(top / smallest, 2 ** (_MOST_SIZES - 1))
            count = min(int(np.log(span) / np.log(_CLOSEST) + 1.001), _MOST_SIZES)
            wanted = (
                np.geomspace(top / span, top, count)
                if span < 64
                else round_down(top / 64) * 2 ** np.arange(count)
            )
            built = (self.recipe.buildable(round(n), self.most_params) for n in wanted)
            return sorted({n for n in built if n})

        if (least := self._flops(sizes_up_to(lowest_top), ratio)) > flops:
            raise InputError(
                f"a ladder takes at least {format_flops(1.01 * least)} FLOPs, not {format_flops(flops)}"
                + self._why_no_smaller
            )
        highest = min(self.most_params, (flops / 6 / ratio) ** 0.5 * 10)
        top = _most_within(lambda n: self._flops(sizes_up_to(n), ratio), flops, lowest_top, highest)
        sizes = sizes_up_to(top)
        if self.recipe.family and top < 0.99 * highest:
            # Shapes come in steps, so longer budgets take up what the next shape would have overrun.
            ratio = _most_within(lambda more: self._flops(sizes, more), flops, ratio, 2 * ratio)
        return self._trunks(sizes, ratio)

    def for_sizes(self, flops: float, sizes: Sequence[float]) -> list[Trunk]:
        """Choose the ratio of tokens to parameters at which these sizes cost `flops`."""
        usable = sorted({n for n in sizes if n <= self.most_params and self.recipe.buildable(n)})
        if len(usable) < _FEWEST_SIZES:
            dropped = ", once those are dropped that are larger than the target or mostly embedding"
            raise InputError(
                f"a ladder needs {_FEWEST_SIZES} sizes, one of them to hold out, not {len(usable)}"
                + dropped * (len(usable) < len(set(sizes)))
            )
        lowest = max(1, *(self._shortest(n) / n / multiples[-2:][0] for n, multiples in _multiples(usable)))
        if (least := self._flops(usable, lowest)) > flops:
            raise InputError(
                f"these sizes need {format_flops(1.01 * least)} FLOPs even with the shortest sound budgets, "
                f"not {format_flops(flops)}; give smaller sizes or a larger budget"
            )
        highest = flops / usable[-1] ** 2
        return self._trunks(
            usable, _most_within(lambda each: self._flops(usable, each), flops, lowest, highest)
        )

    def _shortest(self, params: float) -> float:
        """Give the fewest tokens that a run can have, with the smallest batch and warm-up allowed."""
        pace = self.recipe.pace(params, 1)
        return 1.001 * pace.tokens_per_step * pace.fewest_steps

    def _smallest(self, ratio: float) -> float:
        """Give the smallest size that is not mostly embedding, and whose central budget is long enough."""
        family = self.recipe.family
        return max(_SMALLEST_MODEL, family.smallest if family else 0, self._shortest(_SMALLEST_MODEL) / ratio)

    @property
    def _why_no_smaller(self) -> str:
        if not (self.recipe.family or self.recipe.tokens_per_step or self.recipe.warmup_steps):
            return ""
        return (
            "; smaller models would be mostly embedding or too short for their warm-up, so a smaller "
            "vocabulary, batch or warm-up would help"
        )

    def _flops(self, sizes: Sequence[float], ratio: float) -> float:
        layout = self._layout(sizes, ratio)
        return sum(
            self._flops_per_token(n) * trunk_tokens(budgets, self.recipe.decay) for n, _, budgets in layout
        )

    def _flops_per_token(self, params: float) -> float:
        shape = self.recipe.transformer(params)
        return shape.flops_per_token if shape else self.cost(params).item()

    def _layout(self, sizes: Sequence[float], ratio: float) -> list[tuple[float, Pace, list[int]]]:
        layout = []
        for n, multiples in _multiples(sizes):
            wanted = ratio * n * multiples
            pace = self.recipe.pace(n, wanted[0])
            if budgets := pace.budgets(wanted):
                layout.append((n, pace, budgets))
        return layout

    def _trunks(self, sizes: Sequence[float], ratio: float) -> list[Trunk]:
        trunks = []
        for n, pace, budgets in self._layout(sizes, ratio):
            # The rate is that of the central budget, so that it follows one rule from size to size.
            launch = self.recipe.launch(n, pace, self.recipe.rate(n, ratio * n), budgets)
            action = HOLD_OUT if n == sizes[-1] else START
            per_token = self._flops_per_token(n)
            trunks.append(
                Trunk(
                    action,
                    format_size(n),
                    launch,
                    per_token * trunk_tokens(budgets, self.recipe.decay),
                    per_token,
                )
            )
        return trunks


def _multiples(sizes: Sequence[float]) -> list[tuple[float, np.ndarray]]:
    """Give each size's budgets, as multiples of the central ratio."""
    rungs = [(n, _MULTIPLES[1.01 * (sizes[-2] / n) ** 2 >= _MULTIPLES][-_BRANCHES:]) for n in sizes[:-1]]
    return [*rungs, (sizes[-1], np.ones(1))]


def _most_within(cost: Callable[[float], float], flops: float, low: float, high: float) -> float:
    """Find the highest value, between one that is affordable and `high`, whose cost is within `flops`."""
    affordable = [low]

    def excess(value: np.ndarray) -> np.ndarray:
        if (over := cost(float(value)) - flops) <= 0:
            affordable.append(float(value))
        return np.array(over or -1.0)

    find_root(excess, low, high, steps=16)
    return max(affordable)
