"""Sets one recipe's best loss at each budget against another's, draw by draw."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.result import reach_columns
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array, group_close_values, interval

BETTER, WORSE, CANNOT_TELL, DEPENDS = "better", "worse", "cannot tell", "depends on the budget"
# A verdict needs the whole interval beyond this factor: two runs of one recipe can differ by as much.
VERDICT_MARGIN = 1.05

CROSSING_COLUMNS = ["study", "flops", "low", "high", "chance", "better_above", "established"]

# Each frontier has this many rows.
_ROWS = 500
# Two studies' residuals are never taken to be more correlated than this.
_MOST_SHARED = 0.95


@dataclass(frozen=True)
class Frontier:
    """The best size and its loss at each of `flops`. Row 0 is the best fit, and the rest are draws."""

    flops: Array
    params: Array
    loss: Array

    @classmethod
    def of(cls, fit: FittedLaw, flops: Array, random: np.random.Generator) -> "Frontier":
        """Trace a fit's frontier without its perturbations, since recipes largely share that error."""
        surface = fit.surface.first(_ROWS)
        surface = replace(surface, perturbations=0 * surface.perturbations)
        sized = surface.law.has_optimum
        params = surface.best_params(flops) if sized else np.sqrt(flops) + np.zeros((surface.size, 1))
        loss = surface.law_loss(params, flops / fit.cost(params))
        # Fits with one seed share their random numbers, which would hide the difference between their draws.
        order = np.r_[0, 1 + np.resize(random.permutation(surface.size - 1), _ROWS - 1)]
        return cls(flops, params[order] if sized else np.nan * loss[order], loss[order])

    def narrowed(self, share: float) -> "Frontier":
        """Cut each draw's distance from the best fit to `share` of what it was."""
        params, loss = (values[0] * (values / values[0]) ** share for values in (self.params, self.loss))
        return Frontier(self.flops, params, loss)

    def with_local_misses(self, fit: FittedLaw) -> "Frontier":
        """Move every other draw by the law's mean miss on runs of about that compute.

        Where two laws miss alike this cancels. Where one bends away from its runs and the other does not,
        as among the smallest, the interval must hold the gap that the runs themselves show.
        """
        rows = fit.residuals
        nearness = np.exp(-(np.subtract.outer(np.log(self.flops), np.log(rows["flops"].to_numpy())) ** 2) / 2)
        # The added weight fades the miss to nothing beyond the data.
        miss = nearness @ np.log1p(rows["error"].to_numpy()) / (nearness.sum(axis=1) + 1)
        loss = self.loss.copy()
        loss[1::2] = np.minimum.accumulate(loss[1::2] * np.exp(-miss), axis=1)
        return Frontier(self.flops, self.params, loss)

    def flops_for(self, loss: Array) -> Array:
        """Find the compute at which each row reaches its row of `loss`. It is 0 or infinite off the table."""
        logs = [
            np.interp(-np.log(wanted), -np.log(own), np.log(self.flops), left=-np.inf, right=np.inf)
            for wanted, own in zip(loss, self.loss, strict=True)
        ]
        return np.asarray(np.exp(logs))


def compare_pair(
    pair: Mapping[str, FittedLaw], frontiers: Mapping[str, Frontier], budgets: Array, level: float
) -> tuple[pd.DataFrame, list[tuple[object, ...]]]:
    """Give a row for each budget, and one for each crossing. `pair` holds the study and then the baseline."""
    share = _unshared_error(*pair.values())
    paired = {name: frontiers[name].narrowed(share).with_local_misses(fit) for name, fit in pair.items()}
    table = _by_budget(pair, paired, budgets, level)
    return table, _crossings(paired, table, level)


def overall_verdict(table: pd.DataFrame) -> str:
    """Sum up one study's verdicts at the budgets that are not bets."""
    told = set(table.loc[~table["bet"], "verdict"]) - {CANNOT_TELL}
    return DEPENDS if len(told) > 1 else next(iter(told), CANNOT_TELL)


def _by_budget(
    pair: Mapping[str, FittedLaw], frontiers: Mapping[str, Frontier], budgets: Array, level: float
) -> pd.DataFrame:
    ours, theirs = frontiers.values()
    at = np.searchsorted(ours.flops, budgets)
    losses = {"loss": ours.loss[0, at], "baseline_loss": theirs.loss[0, at]}
    table = pd.DataFrame({"study": next(iter(pair)), "flops": budgets, **losses})
    with np.errstate(divide="ignore"):
        multiplier = budgets / ours.flops_for(theirs.loss[:, at])
    factors = {"multiplier": multiplier, "params_ratio": ours.params[:, at] / theirs.params[:, at]}
    for name, values in factors.items():
        table[name], table[f"{name}_low"], table[f"{name}_high"] = joint_interval(values, level)
    bet = np.zeros(len(budgets), dtype=bool)
    for prefix, (name, fit) in zip(("", "baseline_"), pair.items(), strict=True):
        params = frontiers[name].params[0, at]
        tokens = budgets / fit.cost(params)
        table[f"{prefix}params"], table[f"{prefix}tokens_per_param"] = params, tokens / params
        # Backtests check a law's loss beyond the data, but not the small gap between two laws.
        covered = (budgets >= fit.sample.flops.min()) & (budgets <= 1.05 * fit.sample.flops.max())
        bet |= reach_columns(fit, params, tokens, budgets)["bet"] | ~covered
    sides = [table["multiplier_low"] > VERDICT_MARGIN, table["multiplier_high"] < 1 / VERDICT_MARGIN]
    return table.assign(bet=bet, verdict=np.select(sides, [BETTER, WORSE], CANNOT_TELL))


def _crossings(
    frontiers: Mapping[str, Frontier], table: pd.DataFrame, level: float
) -> list[tuple[object, ...]]:
    """Find where the curves cross.

    A crossing is established if the verdicts on its two sides are opposite.
    """
    (study, ours), (baseline, theirs) = frontiers.items()
    shown = (ours.flops >= table["flops"].min()) & (ours.flops <= table["flops"].max())
    known = table[~table["bet"]]
    rows: list[tuple[object, ...]] = []
    for places, rising in _sign_changes(ours.flops[shown], (theirs.loss - ours.loss)[:, shown]):
        below = known["flops"] < places[0]
        before, after = (WORSE, BETTER) if rising else (BETTER, WORSE)
        established = before in set(known["verdict"][below]) and after in set(known["verdict"][~below])
        low, high = np.nanquantile(places, [(1 - level) / 2, (1 + level) / 2])
        chance = np.isfinite(places[1:]).mean()
        rows.append((study, places[0], low, high, chance, study if rising else baseline, established))
    return rows


def _unshared_error(first: FittedLaw, second: FittedLaw) -> float:
    """Estimate the share of two fits' spread that does not cancel in their difference.

    Where two studies ran the same (N, D), the law misses both alike, and resampling each alone takes that
    misfit for noise. So the spread shrinks with the correlation of their residuals, as in a paired test.
    """
    rows = pd.concat([fit.residuals.assign(side=side) for side, fit in enumerate((first, second))])
    size, budget = (group_close_values(rows[name].to_numpy()) for name in ("params", "tokens"))
    rows = rows.assign(cell=size * len(rows) + budget)
    paired = rows.pivot_table("error", "cell", "side").dropna()
    freedom = len(paired) - len(first.coefficients) - 3
    if freedom < 1 or (paired.std() < 1e-9).any():
        return 1.0
    # Ranks are used so that one shared outlier is not taken for agreement, and then the low end of the
    # estimate.
    correlation = min(paired.rank().corr().to_numpy()[0, 1], _MOST_SHARED)
    correlation = np.tanh(np.arctanh(max(correlation, 0)) - 1 / np.sqrt(freedom))
    # A large run that only one study made moves only that study's law, so less of the error is shared.
    weights = rows.pivot_table("flops", "cell", "side") ** 0.5
    overlaps = weights.loc[paired.index].sum() / weights.sum()
    return float(np.sqrt(1 - max(correlation, 0) * np.sqrt(overlaps.to_numpy().prod())))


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
