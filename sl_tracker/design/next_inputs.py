"""Chooses the values of further inputs to try next: those that best tell the plausible optima apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sl_tracker.effects.search import within_bounds
from sl_tracker.effects.space import InputSpace
from sl_tracker.numerics import Array, evenly_spaced
from sl_tracker.planning.hyperparameters import InputSearch

# This many draws give their best inputs, and each is a candidate at every N and D, with so many random ones.
_OPTIMA, _RANDOM = 40, 60
# The candidates are tried at no more than this many N and D, and weighed by no more than this many draws.
_MOST_CELLS, _MOST_DRAWS = 8, 400
_DIGITS = 3
# Trials may pass the range that was tried by this share of it, since the best may lie past its edge.
WIDENING = 0.2


class Cell(NamedTuple):
    """An N and a D at which runs exist, so that a new one can be compared with them, and its cost."""

    params: float
    tokens: float
    flops: float


class Trial(NamedTuple):
    """A run to try. `uncertainty` is the share of today's that is left after it and those before it."""

    cell: Cell
    values: Array
    uncertainty: float


@dataclass(frozen=True)
class TrialChoice:
    """A choice of trials for the search at a target. The draws stand in for the law's uncertainty.

    What is to be narrowed is how the losses of the draws' own optima differ, since that decides the regret. A
    trial is worth the variance of those differences that it would explain.
    """

    search: InputSearch
    cells: Sequence[Cell]
    seed: int = 0
    # Whether the search's bounds hold at every size, and do not move along with a setting's best value.
    is_confined: bool = False

    def choose(self, flops: float, count: int, pending: Sequence[tuple[Cell, Array]] = ()) -> list[Trial]:
        """Give at most `count` trials within `flops`, allowing for those that are `pending`."""
        effects = self.search.effects
        rows = min(effects.main.draws, _MOST_DRAWS) + 1
        optima = self.search.optima(min(_OPTIMA + 1, rows))
        wanted = effects.excess(optima, self.search.logs, rows)[1:]
        wanted = wanted - wanted.mean(axis=1, keepdims=True)
        affordable = sorted((cell for cell in self.cells if cell.flops <= flops), key=lambda cell: cell.flops)
        groups = [(cell, values[None]) for cell, values in pending]
        groups += [
            (affordable[at], self._candidates(optima, affordable[at]))
            for at in evenly_spaced(len(affordable), _MOST_CELLS)
        ]
        if len(groups) == len(pending):
            return []
        runs = [(cell, each) for cell, values in groups for each in values]
        seen, noise = (
            np.hstack(part) for part in zip(*(self._observed(*group, rows) for group in groups), strict=True)
        )
        costs, is_open = np.array([cell.flops for cell, _ in runs]), np.arange(len(runs)) >= len(pending)
        wanted, seen = wanted - wanted.mean(axis=0), seen - seen.mean(axis=0)

        def observe(at: int) -> None:
            # This is the update of an ensemble square-root filter.
            own = seen[:, [at]].copy()
            total = float(np.mean(own**2)) + noise[at] ** 2
            gain = 1 / (len(own) * total * (1 + noise[at] / np.sqrt(total)))
            for ensemble in (wanted, seen):
                ensemble -= gain * own @ (own.T @ ensemble)

        for at in range(len(pending)):
            observe(at)
        trials, before = list[Trial](), np.sum(wanted**2) + 1e-30
        while len(trials) < count and (is_open := is_open & (costs <= flops)).any():
            explained = ((wanted.T @ seen) ** 2).sum(axis=0) / (np.mean(seen**2, axis=0) + noise**2)
            # A trial takes one of the places as well as its compute.
            worth = (explained + 1e-30) / (costs + flops / (count - len(trials)))
            at = int(np.where(is_open, worth, -1).argmax())
            observe(at)
            is_open[at], flops = False, flops - costs[at]
            trials.append(Trial(*runs[at], float(np.sqrt(np.sum(wanted**2) / before))))
        return trials

    def _candidates(self, optima: Array, cell: Cell) -> Array:
        """List inputs for one N and D that have not been tried there: the optima, and others around them."""
        search, space, random = self.search, self.search.effects.space, np.random.default_rng(self.seed)
        low, high = (end[0] for end in search.limits(1))
        spread = optima[random.integers(len(optima), size=_RANDOM)]
        for at, axis in enumerate(space.axes):
            ends = axis.position(np.array([low[at], high[at]]))
            spread[:, at] = axis.value(np.interp(random.random(_RANDOM), (0, 1), ends))
        if space.domains:
            weights = space.split(spread)[1]
            shaken = random.gamma(1 + 6 * len(space.domains) * weights) * np.sqrt(weights + 1e-3)
            weights[:] = within_bounds(shaken, space.split(low)[1], space.split(high)[1], space.varied_share)
        logs = space.logs(cell.params, cell.tokens)[None]
        moved = search.effects.follow(np.vstack([optima, spread]), search.logs, logs).reshape(-1, len(low))
        moved = np.clip(moved, low, high) if self.is_confined else self._sensible(moved, cell)
        tried = {tuple(each) for each in space.tried[self._runs_at(logs)]}
        fresh = [each for each in np.unique(rounded(space, moved), axis=0) if tuple(each) not in tried]
        return np.array(fresh).reshape(-1, len(low))

    def _sensible(self, values: Array, cell: Cell) -> Array:
        """Keep trials near the values of any run, and drop those with more total parameters than any had."""
        space, sparsity = self.search.effects.space, self.search.effects.sparsity
        for at, axis in enumerate(space.axes):
            values[:, at] = np.clip(values[:, at], *axis.value(np.array([-1, 1]) * (1 + 2 * WIDENING)))
        if not (sparsity and sparsity.coefficients):
            return values
        largest = sparsity.total_params(space, space.tried, np.exp(space.log_scales[:, 0])).max()
        totals = sparsity.total_params(space, values, np.array(cell.params))
        return np.asarray(values[totals <= 1.001 * largest])

    def _runs_at(self, logs: Array) -> np.ndarray:
        space = self.search.effects.space
        return np.asarray(space.cell == space.cell[np.abs(space.tried_logs - logs).sum(axis=1).argmin()])

    def _observed(self, cell: Cell, values: Array, rows: int) -> tuple[Array, Array]:
        """Give what each draw expects of these trials against the runs of the cell, and the noise of that."""
        effects, space = self.search.effects, self.search.effects.space
        logs = space.logs(cell.params, cell.tokens)[None]
        others = np.flatnonzero(self._runs_at(logs))
        level = effects.excess(space.tried[others[evenly_spaced(len(others), 32)]], logs, rows).mean(
            axis=1, keepdims=True
        )
        excess = effects.excess(values, logs, rows)
        return (excess - level)[1:], effects.main.noise(excess[0]) * np.sqrt(1 + 1 / len(others))


def rounded(space: InputSpace, values: Array) -> Array:
    """Round rows of inputs, in place, to values that a person might have chosen."""
    settings, weights = space.split(values)
    for at, axis in enumerate(space.axes):
        # A value near 1 needs its digits after the nines.
        digits = _DIGITS + 2 * (axis.scale == "tail")
        short = np.array([float(f"{x:.{digits}g}") for x in settings[:, at]])
        settings[:, at] = short.round() if axis.is_whole else short
        settings[:, at] = np.where(np.isfinite(axis.position(settings[:, at])), settings[:, at], axis.lowest)
    if space.domains:
        weights[:] = round_mixtures(weights, space.varied_share)
    return values


def round_mixtures(weights: Array, total: float = 1.0) -> Array:
    """Round each row to three decimals. Its largest weight makes up the sum."""
    rounded = weights.round(_DIGITS)
    rounded[np.arange(len(rounded)), rounded.argmax(axis=1)] += total - rounded.sum(axis=1)
    return np.asarray(rounded.round(9))
