"""One study against the baseline."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.comparison import BETTER, CANNOT_TELL, DEPENDS, MARGIN, WORSE
from sl_tracker.planning.frontier import Frontier, crossings, joint_interval, unshared_error

CROSSING_COLUMNS = ["study", "flops", "low", "high", "chance", "better_above", "established"]


@dataclass(frozen=True)
class Contest:
    table: pd.DataFrame
    crossings: list[tuple[object, ...]]

    @classmethod
    def of(cls, pair: Mapping[str, Fit], frontiers: Mapping[str, Frontier], budgets: Array) -> "Contest":
        """`pair` holds the study, then the baseline."""
        share = unshared_error(*pair.values())
        narrowed = {
            name: frontiers[name].narrowed(share).with_local_misses(fit) for name, fit in pair.items()
        }
        table = _by_budget(pair, narrowed, budgets)
        return cls(table, _crossings(narrowed, table))

    @property
    def verdict(self) -> str:
        """From the budgets that are not bets."""
        told = set(self.table.loc[~self.table["bet"], "verdict"]) - {CANNOT_TELL}
        return DEPENDS if len(told) > 1 else next(iter(told), CANNOT_TELL)


def _by_budget(pair: Mapping[str, Fit], frontiers: Mapping[str, Frontier], budgets: Array) -> pd.DataFrame:
    ours, theirs = frontiers.values()
    at = np.searchsorted(ours.flops, budgets)
    losses = {"loss": ours.loss[0, at], "baseline_loss": theirs.loss[0, at]}
    table = pd.DataFrame({"study": next(iter(pair)), "flops": budgets, **losses})
    with np.errstate(divide="ignore"):
        multiplier = budgets / ours.flops_for(theirs.loss[:, at])
    factors = {"multiplier": multiplier, "params_ratio": ours.params[:, at] / theirs.params[:, at]}
    for name, values in factors.items():
        table[name], table[f"{name}_low"], table[f"{name}_high"] = joint_interval(values)
    bet = np.zeros(len(budgets), dtype=bool)
    for prefix, (name, fit) in zip(("", "baseline_"), pair.items(), strict=True):
        params = frontiers[name].params[0, at]
        tokens = budgets / fit.cost(params)
        table[f"{prefix}params"], table[f"{prefix}tokens_per_param"] = params, tokens / params
        # Backtests vouch for a law's loss, but not for the small gap between two laws.
        covered = (budgets >= fit.sample.flops.min()) & (budgets <= 1.05 * fit.sample.flops.max())
        bet |= fit.reach(params, tokens, budgets)["bet"] | ~covered
    sides = [table["multiplier_low"] > MARGIN, table["multiplier_high"] < 1 / MARGIN]
    return table.assign(bet=bet, verdict=np.select(sides, [BETTER, WORSE], CANNOT_TELL))


def _crossings(frontiers: Mapping[str, Frontier], table: pd.DataFrame) -> list[tuple[object, ...]]:
    """One is established if the data gives opposite verdicts on its two sides."""
    (study, ours), (baseline, theirs) = frontiers.items()
    shown = (ours.flops >= table["flops"].min()) & (ours.flops <= table["flops"].max())
    known = table[~table["bet"]]
    rows: list[tuple[object, ...]] = []
    for places, rising in crossings(ours.flops[shown], (theirs.loss - ours.loss)[:, shown]):
        below = known["flops"] < places[0]
        before, after = (WORSE, BETTER) if rising else (BETTER, WORSE)
        established = before in set(known["verdict"][below]) and after in set(known["verdict"][~below])
        low, high = np.nanquantile(places, [0.025, 0.975])
        chance = np.isfinite(places[1:]).mean()
        rows.append((study, places[0], low, high, chance, study if rising else baseline, established))
    return rows
