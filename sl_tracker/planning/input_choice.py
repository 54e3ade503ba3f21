"""Chooses the further inputs of a planned run together with its size and its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sl_tracker.effects.effects import Effects
from sl_tracker.effects.space import SUM_TOLERANCE
from sl_tracker.errors import InputError
from sl_tracker.fitting.at_inputs import SurfaceAt
from sl_tracker.fitting.input_findings import MOST_INPUT_REACH
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array, find_root, interval
from sl_tracker.planning.held_scales import FixedTokens
from sl_tracker.planning.hyperparameters import InputSearch
from sl_tracker.planning.plans import DenseModel
from sl_tracker.planning.request import PlanRequest
from sl_tracker.planning.tradeoff import UNLIMITED, Solution, Tradeoff
from sl_tracker.points.sizes import format_size

# The run and its inputs are each chosen for the other this many times.
_ROUNDS = 2
# The sparsities that are compared under a cap, first over the whole range and then twice around the best.
_SPARSITIES = np.linspace(0, 1, 9)
# A run may do better on fewer tokens, if a scarce domain can then have a larger weight.
_SHORTER = (0.85, 0.7, 0.5, 0.3)


class Candidate(NamedTuple):
    """Some inputs, the search that found them, and the tradeoff between N and D that they leave."""

    values: Array
    search: InputSearch
    tradeoff: Tradeoff


@dataclass(frozen=True, eq=False)
class InputChoice:
    """The inputs for one request.

    Attributes:
        tradeoff: The request's constraints on the law in N and D, at the reference inputs.
        solve: Answers the request's question for a tradeoff, or gives the nearest answer that exists.
    """

    fit: Fit
    effects: Effects
    request: PlanRequest
    tradeoff: Tradeoff
    solve: Callable[[Tradeoff], Solution]

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The least and the most that the request allows of each input, or NaN."""
        space, request = self.effects.space, self.request
        fixed = self.effects.arrange(
            {name: np.array([value]) for name, value in (request.at or {}).items()}, 1
        )[0]
        low, high = fixed.copy(), fixed.copy()
        for name, ends in (request.bounds or {}).items():
            if name in space.held and ends[0] <= space.held[name] <= ends[1]:
                continue
            if name not in space.names:
                space.arrange({name: np.array(ends)}, 2)
            at = space.names.index(name)
            if not (np.isnan(fixed[at]) or ends[0] <= fixed[at] <= ends[1]):
                raise InputError(
                    f"at puts {name} at {fixed[at]:g}, outside its bounds of {ends[0]:g} to {ends[1]:g}"
                )
            if np.isnan(fixed[at]):
                # An end that the input's scale does not have, such as zero for a rate, bounds nothing.
                on_scale = np.isfinite(
                    space.axes[at].position(np.array(ends)) if at < len(space.axes) else ends
                )
                low[at], high[at] = np.where(on_scale, ends, np.nan)
        least, most = (
            space.split(np.nan_to_num(low))[1].sum(),
            space.split(np.nan_to_num(high, nan=1))[1].sum(),
        )
        if space.domains and not least - SUM_TOLERANCE <= space.varied_share <= most + SUM_TOLERANCE:
            raise InputError(
                "no mixture keeps to these bounds, since its weights would sum to between "
                f"{least:.3g} and {most:.3g}"
            )
        return low, high

    @cached_property
    def _supplies(self) -> Array:
        """The most tokens that each input's domain can give."""
        space, given = self.effects.space, self.request.domain_tokens or {}
        if unknown := [name for name in given if name not in space.domains]:
            known = ", ".join(space.domains) or "none"
            raise InputError(
                f"domain_tokens names {unknown[0]!r}, but the weights that vary in this law are {known}"
            )
        return np.array([given.get(name, np.inf) * (self.request.max_epochs or 1) for name in space.names])

    @cached_property
    def _longest(self) -> float:
        """The most tokens for which some mixture keeps to both the bounds and the supplies."""
        space, (low, high) = self.effects.space, self._bounds
        supplies, least, most = (
            space.split(each)[1] for each in (self._supplies, np.nan_to_num(low), np.nan_to_num(high, nan=1))
        )
        if not np.isfinite(supplies).any():
            return UNLIMITED
        total = min(space.varied_share, most.sum()) * (1 - 1e-9)
        filled = find_root(lambda tokens: np.minimum(most, supplies / tokens).sum() - total, 1, UNLIMITED)
        longest = float(np.fmin(filled, (supplies / np.maximum(least, 1e-30)).min()))
        if isinstance(self.tradeoff, FixedTokens) and longest < self.tradeoff.max_tokens * (1 - 1e-6):
            raise InputError(
                f"the domains can supply {format_size(longest)} tokens, and the law holds only for runs of "
                f"{format_size(self.tradeoff.max_tokens)}; allow more epochs (max_epochs)"
            )
        return longest

    def _candidate(self, params: float, tokens: float, sparsity: float = np.nan) -> Candidate:
        """Find the best inputs for a run, and the limits that they put on its size and its tokens."""
        effects, (low, high) = self.effects, (each.copy() for each in self._bounds)
        tokens = min(tokens, self._longest)
        high = np.where(
            np.isfinite(self._supplies), np.fmin(high, np.minimum(self._supplies / tokens, 1)), high
        )
        search = InputSearch(
            effects, params, tokens, np.where(low > high, high, low), high, not self.request.extrapolate
        )
        is_free, best = self._bounds[0] != self._bounds[1], search
        if not np.isnan(sparsity):
            is_sparsity = np.arange(len(low)) == self._sparsity_index
            best = replace(
                search, low=np.where(is_sparsity, sparsity, low), high=np.where(is_sparsity, sparsity, high)
            )
        # A setting that the request bounds stays where it was put, so that it cannot drift out of its bounds.
        follows = is_free & np.isnan(low) & np.isnan(high) & (np.arange(len(low)) != self._sparsity_index)
        surface = SurfaceAt.of(self.fit.surface, effects, best.best[None], follows, search.logs)
        return Candidate(best.best, search, self._limited(replace(self.tradeoff, surface=surface), best.best))

    def _limited(self, tradeoff: Tradeoff, values: Array) -> Tradeoff:
        if self.request.domain_tokens and not isinstance(tradeoff, FixedTokens):
            longest = float((self._supplies / np.maximum(values, 1e-30)).min())
            tradeoff = replace(tradeoff, max_tokens=min(tradeoff.max_tokens, longest))
        if cap := self.request.max_total_params:
            largest = float(find_root(lambda size: self._total_params(values, size) - cap, 1e-9, 2 * cap)) * (
                1 - 1e-12
            )
            sizes = None if tradeoff.sizes is None else tradeoff.sizes[tradeoff.sizes <= largest * (1 + 1e-9)]
            tradeoff = replace(tradeoff, max_params=min(tradeoff.max_params, largest), sizes=sizes)
        return tradeoff

    @cached_property
    def _sparsity_index(self) -> int:
        return self.effects.space.names.index(self.effects.sparsity.name) if self.effects.sparsity else -1

    def _total_params(self, values: Array, params: Array | float) -> Array:
        assert self.effects.sparsity is not None
        return self.effects.sparsity.total_params(self.effects.space, values, np.asarray(params))

    def _compare(self, candidates: list[Candidate], budget: float) -> Array:
        """Give each candidate's loss on a budget, in the best fit and in each draw."""
        losses = np.full((self.tradeoff.surface.size, len(candidates)), np.inf)
        for at, each in enumerate(candidates):
            if each.tradeoff.sizes is None or each.tradeoff.sizes.size:
                solution = Solution(each.tradeoff.first(1), budget)
                losses[:, at] = each.tradeoff.loss(*solution.run)[:, 0] if solution.possible else np.inf
        return losses

    def _sparsities(self, usual: Candidate, budget: float) -> tuple[list[Candidate], Array]:
        """Try sparsities from dense to the best without a cap, which leave ever less room for active ones."""
        at, search = self._sparsity_index, usual.search
        axis, ends = self.effects.space.axes[at], [end[0, at] for end in search.limits(1)]
        found, losses = dict[float, Candidate](), dict[float, Array]()
        for _ in range(3):
            grid = np.clip(axis.value(np.interp(_SPARSITIES, (0, 1), axis.position(np.array(ends)))), *ends)
            grid = np.unique(np.clip(grid.round(), *ends) if axis.is_whole else grid)
            for x in sorted({*grid.tolist()} - {*found}):
                found[x] = self._candidate(search.params, search.tokens, x)
                losses[x] = self._compare([found[x]], budget)
            winner = int(np.argmin([losses[x][0, 0] for x in grid.tolist()]))
            ends = [grid[max(winner - 1, 0)], grid[min(winner + 1, len(grid) - 1)]]
        return list(found.values()), np.hstack(list(losses.values()))

    @cached_property
    def _comparison(self) -> tuple[list[Candidate], Array]:
        """The last round's candidates, and their losses."""
        if self.request.max_total_params and not (
            self.effects.sparsity and self.effects.sparsity.coefficients
        ):
            raise InputError(
                "max_total_params needs runs that record total_params, and an input such as experts that "
                "explains them; for a dense model give max_params"
            )
        solution = self.solve(self.tradeoff.first(1))
        for _ in range(_ROUNDS):
            params, tokens = solution.run
            budget = solution.spent if solution.goal is not None else solution.budget
            usual = self._candidate(params, tokens)
            candidates = [usual]
            if (
                self.request.max_total_params
                and usual.search.low[self._sparsity_index] != usual.search.high[self._sparsity_index]
            ):
                candidates, losses = self._sparsities(usual, budget)
            else:
                if usual.tradeoff.max_tokens < min(1.001 * tokens, self.tradeoff.max_tokens):
                    candidates += [self._candidate(params, tokens * factor) for factor in (1.25, *_SHORTER)]
                losses = self._compare(candidates, budget)
            winner = candidates[int(losses[0].argmin())]
            if winner.tradeoff.sizes is not None and not winner.tradeoff.sizes.size:
                cap = format_size(self.request.max_total_params or 0)
                raise InputError(
                    f"with these inputs every size in params has more than {cap} parameters in total"
                )
            solution = self.solve(winner.tradeoff.first(1))
        return candidates, losses

    @property
    def chosen(self) -> Candidate:
        candidates, losses = self._comparison
        return candidates[int(losses[0].argmin())]

    def plan_fields(self, params: float, tokens: float, loss: float, level: float) -> dict[str, Any]:
        """Give the fields of a `Plan` that concern the inputs, for the run that was chosen with them."""
        effects, space, (_, search, tradeoff) = self.effects, self.effects.space, self.chosen
        assert isinstance(tradeoff.surface, SurfaceAt)
        if len(space.path):
            space.require_on_path(params, tokens)
        search = replace(search, params=params, tokens=tokens)
        values = tradeoff.surface.inputs_at(search.logs).ravel().copy()
        for at, axis in enumerate(space.axes):
            values[at] = (
                values[at].round() if axis.is_whole and search.low[at] != search.high[at] else values[at]
            )
        draws = np.vstack([values, search.draws(level)[1:]])
        candidates, losses = self._comparison
        if self.request.max_total_params:
            at = self._sparsity_index
            draws[1:, at] = np.array([each.values[at] for each in candidates])[losses.argmin(axis=1)][
                1 : len(draws)
            ]
        observed = self.fit.sample.loss * np.exp(effects.tried_excess)
        capped = self._sparsity_index if self.request.max_total_params else None
        tuning = search.describe(draws, observed, loss, level, capped) if space.names else {}
        if self.request.max_total_params and (name := space.names[self._sparsity_index]) in tuning:
            tuning[name] = replace(tuning[name], **self._price_under_cap(values[self._sparsity_index]))
        reach = float(effects.reach(values[None], search.logs).max(initial=0))
        # The loss at the ladder's own value was measured, but it is still a guess that this is the best.
        given = np.where(search.low == search.high, values, np.nan)[None]
        named = dict(zip(space.names, values.tolist(), strict=True))
        fields = {
            "inputs": {
                name: value
                for name, value in (named | dict(space.held)).items()
                if name not in (self.request.at or {})
            },
            "at": dict(self.request.at or {}),
            "tuning": tuning,
            "reach_inputs": reach,
            "bet": reach > MOST_INPUT_REACH or bool(space.is_guess(given, search.logs).any()),
        }
        if effects.sparsity:
            total = self._total_params(values, params).item()
            fields |= {
                "total_params": None if np.isnan(total) else total,
                "dense": self._dense(values, params, tokens, level),
            }
        return fields

    def _price_under_cap(self, best: float) -> dict[str, Any]:
        """Price a missed sparsity with the size chosen anew, since the cap ties the two together."""
        candidates, losses = self._comparison
        tried = np.array([each.values[self._sparsity_index] for each in candidates])
        possible = np.flatnonzero(np.isfinite(losses[0]))
        nearest = [possible[np.abs(tried[possible] - best * factor).argmin()] for factor in (0.5, 2)]
        worse, winner = max(nearest, key=lambda at: losses[0, at]), losses[0].argmin()
        regret = (losses[1:, winner] - losses[1:].min(axis=1)).mean()
        return {
            "price": float(losses[0, worse] - losses[0, winner]),
            "missed": float(tried[worse]),
            "regret": float(regret),
        }

    def _dense(self, values: Array, params: float, tokens: float, level: float) -> DenseModel | None:
        """Find the dense model that reaches the same loss on the same tokens, if the law can tell."""
        effects, at, space = self.effects, self._sparsity_index, self.effects.space
        assert effects.sparsity is not None
        dense = np.where(np.arange(len(values)) == at, effects.sparsity.dense, values)[None]
        logs = space.logs(params, tokens)[None]
        if (
            space.held_scales.keys() & {"params", "tokens_per_param"}
            or not effects.reach(dense, logs)[0, at] <= MOST_INPUT_REACH
        ):
            return None
        surface = self.chosen.tradeoff.surface
        assert isinstance(surface, SurfaceAt)
        sparse, same = (
            replace(self.tradeoff, surface=replace(surface, values=each, anchor=logs))
            for each in (values[None], dense)
        )
        loss = sparse.loss(params, tokens)
        sizes = find_root(lambda size: same.loss(size, tokens) - loss, params / 1e3 + 0 * loss, params * 1e6)
        size, low, high = np.ravel(interval(np.nan_to_num(sizes, nan=np.inf), level)).tolist()
        return DenseModel(
            size, low, high, float(self.fit.cost(size) / self.fit.cost(params)) if size < np.inf else np.inf
        )
