"""What a pair's draws say: the multiplier and a verdict at each budget, its trend, and any crossing."""

import numpy as np
import pandas as pd

from sl_tracker.comparison.gap import runs_of
from sl_tracker.comparison.pairs import Pair
from sl_tracker.fitting.result import reach_columns
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array, interval, interval_columns

BETTER, WORSE, CANNOT_TELL, DEPENDS = "better", "worse", "cannot tell", "depends on the budget"
# A verdict needs the whole interval beyond this factor: two runs of one recipe can differ by as much.
VERDICT_MARGIN = 1.05
# If the largest matched runs go the other way by this factor in loss, there is no verdict near or past them.
CONTRARY_RATIO, _NEAR_THE_LARGEST = 1.01, 2

CROSSING_COLUMNS = ["study", "flops", "low", "high", "chance", "better_above", "established"]

# Frontiers are tabulated this many decades past the budgets, which bounds the multipliers that can be read.
_MARGIN, _PER_DECADE = 4, 4
# Budgets are rounded, so one may pass a recipe's runs by this factor and still be covered by them.
_LEEWAY = 1.05


class PairAnswers:
    """The answers for the recipe `study` against `baseline`, at `budgets`."""

    def __init__(self, pair: Pair, study: str, baseline: str, budgets: Array, level: float) -> None:
        self._pair, self._study, self._baseline, self._level = pair, study, baseline, level
        low, high = np.log10(budgets[0]) - _MARGIN, np.log10(budgets[-1]) + _MARGIN
        grid = np.union1d(budgets, np.logspace(low, high, int((high - low) * _PER_DECADE)))
        self._ours, self._theirs = (pair.frontier(recipe, grid) for recipe in (pair.study, pair.baseline))
        self._budgets, self._at = budgets, np.searchsorted(grid, budgets)
        with np.errstate(divide="ignore"):
            self._multiplier = budgets / self._ours.flops_for(self._theirs.loss[:, self._at])
        cells = runs_of(pair.baseline, pair.study).pivot_table(["loss", "flops"], "cell", "side").dropna()
        # These hold each matched N and D, the largest first.
        self._matched_flops = cells["flops"][1].to_numpy() if len(cells) else np.empty(0)
        self._matched_ratios = (cells["loss"][1] / cells["loss"][0]).to_numpy() if len(cells) else np.empty(0)
        self.table = self._by_budget()

    def _by_budget(self) -> pd.DataFrame:
        pair, budgets, at, ours, theirs = self._pair, self._budgets, self._at, self._ours, self._theirs
        losses = {"loss": ours.loss[0, at], "baseline_loss": theirs.loss[0, at]}
        table = pd.DataFrame({"study": self._study, "flops": budgets, **losses})
        factors = {
            "multiplier": self._multiplier,
            "params_ratio": ours.params[:, at] / theirs.params[:, at],
            "loss_ratio": ours.loss[:, at] / theirs.loss[:, at],
        }
        for name, values in factors.items():
            table[name], table[f"{name}_low"], table[f"{name}_high"] = joint_interval(values, self._level)
        bet = np.zeros(len(budgets), dtype=bool)
        for prefix, recipe, frontier in (("", pair.study, ours), ("baseline_", pair.baseline, theirs)):
            params = frontier.params[0, at]
            tokens = budgets / recipe.cost(params)
            table[f"{prefix}params"], table[f"{prefix}tokens_per_param"] = params, tokens / params
            # Backtests check a law's loss beyond the data, but not the small gap between two recipes.
            flops = recipe.sample.flops
            bet |= (budgets < flops.min() / _LEEWAY) | (budgets > flops.max() * _LEEWAY)
            bet |= reach_columns(pair.shape, params, tokens, budgets)["bet"]
        sides = [table["multiplier_low"] > VERDICT_MARGIN, table["multiplier_high"] < 1 / VERDICT_MARGIN]
        if len(ratios := self._matched_ratios):
            # The fit takes one odd run for noise, but the largest may show a recipe that fails at scale.
            is_smaller = budgets < self._matched_flops[0] / _NEAR_THE_LARGEST
            sides[0] &= is_smaller | (ratios[0] < CONTRARY_RATIO)
            sides[1] &= is_smaller | (ratios[0] > 1 / CONTRARY_RATIO)
        _, table["low"], table["high"] = interval(ours.loss[:, at], self._level)
        return table.assign(bet=bet, verdict=np.select(sides, [BETTER, WORSE], CANNOT_TELL))

    def verdict(self) -> str:
        """Sum up the verdicts at the budgets that are not bets."""
        told = set(self.table.loc[~self.table["bet"], "verdict"]) - {CANNOT_TELL}
        return DEPENDS if len(told) > 1 else next(iter(told), CANNOT_TELL)

    def evidence(self) -> dict[str, object]:
        """Count the matched runs, and give the factor by which the multiplier changes in each decade."""
        pair = self._pair
        ratios = self._matched_ratios
        counts = {
            "runs": len(pair.study.sample),
            "matched": len(ratios),
            "wins": int((ratios < 1).sum()),
            "largest_ratio": float(ratios[0]) if len(ratios) else np.nan,
        }
        trend = np.full(len(self._multiplier), np.nan)
        if len(covered := np.flatnonzero(~self.table["bet"])) > 1:
            first, last = covered[[0, -1]]
            decades = np.log10(self._budgets[last] / self._budgets[first])
            with np.errstate(divide="ignore", invalid="ignore"):
                trend = (self._multiplier[:, last] / self._multiplier[:, first]) ** (1 / decades)
        shape = self._baseline if pair.anchor is pair.baseline else self._study
        ends = {name: float(end) for name, end in interval_columns("trend", trend, self._level).items()}
        return {"study": self._study, "shape": shape, **counts, **ends}

    def crossings(self) -> list[tuple[object, ...]]:
        """Find where the curves cross.

        A crossing is established if the verdicts on its two sides are opposite.
        """
        ours, shown = self._ours, slice(self._at[0], self._at[-1] + 1)
        known = self.table[~self.table["bet"]]
        rows: list[tuple[object, ...]] = []
        for places, rising in _sign_changes(ours.flops[shown], (self._theirs.loss - ours.loss)[:, shown]):
            below = known["flops"] < places[0]
            before, after = (WORSE, BETTER) if rising else (BETTER, WORSE)
            established = before in set(known["verdict"][below]) and after in set(known["verdict"][~below])
            low, high = np.nanquantile(places, [(1 - self._level) / 2, (1 + self._level) / 2])
            chance, ahead = np.isfinite(places[1:]).mean(), self._study if rising else self._baseline
            rows.append((self._study, places[0], low, high, chance, ahead, established))
        return rows


def joint_interval(values: Array, level: float = DEFAULT_LEVEL) -> tuple[Array, Array, Array]:
    """Give row 0, and a band that holds `level` of the other rows in all columns at once.

    With one interval for each budget, some budget would often show a difference by chance.
    """
    draws = values[1:]
    ranks = draws.argsort(axis=0, kind="stable").argsort(axis=0)
    depth = np.minimum(ranks, len(draws) - 1 - ranks).min(axis=1)
    outside = np.quantile(depth, 1 - level, method="lower")
    return interval(values, 1 - 2 * (outside + 1) / len(values))


def _sign_changes(flops: Array, gap: Array) -> list[tuple[Array, bool]]:
    """Find each sign change in row 0 of `gap`.

    For each, give the place of the nearest like change in every row (NaN if a row has none), and whether the
    gap turns positive there.
    """
    positive = gap > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        place = np.log(flops[:-1]) + np.diff(np.log(flops)) * gap[:, :-1] / -np.diff(gap)
    changes = np.diff(positive)
    found = []
    for column in np.flatnonzero(changes[0]):
        rising = bool(positive[0, column + 1])
        alike = np.where(changes & (positive[:, 1:] == rising), place, np.inf)
        nearest = alike[np.arange(len(gap)), np.abs(alike - place[0, column]).argmin(axis=1)]
        found.append((np.where(np.isfinite(nearest), np.exp(nearest), np.nan), rising))
    return found
