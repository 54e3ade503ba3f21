"""Chooses the runs that shrink the forecast's uncertainty most for their FLOPs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.information import Knowledge
from sl_tracker.planning.measured import corpus_size
from sl_tracker.planning.trunks import COLUMNS, EXTEND, START, added_tokens, rounded, trunk_tokens
from sl_tracker.points.table import usable
from sl_tracker.points.wording import size

# Gain per FLOP alone fills every slot with the tiniest runs. So opening a run is also charged a share of
# the budget, and the share that leaves the least uncertainty is kept.
_SLOT_CHARGES = (0.0, 0.003, 0.03, 0.3, 3.0)
# However cheap, a point is not worth launching for under this share of what the best one gains.
_LEAST_GAIN = 0.02
_MOST_TRUNKS = 30
_MOST_STEPS = 24


def options_for(fit: Fit, params: float, tokens: float, sizes: Sequence[float] | None) -> pd.DataFrame:
    """Points worth weighing for a target: on new trunks, and further along trunks that have branches."""
    sample = fit.sample
    if sizes is None:
        larger = _doublings(sample.params.max(), max(params, sample.params.max()))[1:]
        sizes = [*_known_sizes(fit), *rounded(larger)]
    ratios = np.r_[np.quantile(sample.tokens / sample.params, [0.1, 0.9]), tokens / params]
    budgets = rounded(_doublings(sample.tokens.min(), max(2 * sample.tokens.max(), tokens)))
    trunks = _trunks(fit)
    unstarted = sorted(set(sizes) - set(trunks["params"]))
    rows = [(f"new-{size(n)}", n, d, 0.0) for n in unstarted for d in budgets]
    for run, n, reached in trunks.itertuples():
        further = [1.5 * reached, *_doublings(2 * reached, max(2 * reached, budgets[-1]))]
        rows += [(run, n, d, reached) for d in rounded(np.array(further))]
    options = pd.DataFrame(rows, columns=["run", "params", "tokens", "reached"])
    # A study at one ratio needs runs well off it before anything else.
    leeway = 4 if sample.on_one_line else 2
    sane = (options["tokens"] / options["params"]).between(ratios.min() / leeway, ratios.max() * leeway)
    # A run that repeated data would not feed the law.
    return options[sane & ~(options["tokens"] > corpus_size(fit))]


def choose_runs(
    fit: Fit, options: pd.DataFrame, targets: tuple[Array, Array], flops: float, runs: int, decay: float
) -> pd.DataFrame:
    """At most `runs` trunks for at most `flops`. `options` has run, params, tokens and reached."""
    params, tokens, reached = options[["params", "tokens", "reached"]].to_numpy(float).T
    trunk = pd.factorize(pd.MultiIndex.from_frame(options[["run", "params", "reached"]]))[0]
    per_token = fit.cost(params)
    before = Knowledge.of(fit, (params, tokens), targets)
    affordable = per_token * added_tokens(tokens, reached, decay) <= flops
    least_gain = _LEAST_GAIN * before.gains()[affordable].max(initial=0)

    def greedy(charge: float) -> tuple[float, list[int]]:
        knowledge, longest, left = replace(before), reached.copy(), flops
        opened, chosen = np.zeros(len(options), dtype=bool), list[int]()
        while True:
            costs, gains = per_token * added_tokens(tokens, longest, decay), knowledge.gains()
            allowed = (costs <= left) & (opened | (len(set(trunk[chosen])) < runs))
            allowed &= gains >= least_gain
            allowed[chosen] = False
            if not allowed.any():
                return knowledge.variance(), chosen
            pick = int(np.argmax(np.where(allowed, gains / (costs + ~opened * charge * flops / runs), -1)))
            knowledge.observe(pick)
            same = trunk == trunk[pick]
            opened[same], longest[same] = True, max(longest[pick], tokens[pick])
            left -= costs[pick]
            chosen.append(pick)

    chosen = min(map(greedy, _SLOT_CHARGES), key=lambda outcome: outcome[0])[1]
    after, rows = replace(before), []
    for number in pd.unique(trunk[chosen]):
        picks = [pick for pick in chosen if trunk[pick] == number]
        for pick in picks:
            after.observe(pick)
        first, budgets = picks[0], sorted(int(tokens[pick]) for pick in picks)
        spent = per_token[first] * trunk_tokens(budgets, decay, reached[first])
        left = np.sqrt(after.variance() / before.variance())
        action = EXTEND if reached[first] else START
        rows.append((action, options["run"].iloc[first], params[first], budgets, budgets[-1], spent, left))
    return pd.DataFrame(rows, columns=COLUMNS)


def _doublings(start: float, end: float) -> Array:
    steps = int(np.ceil(np.log2(end / start)))
    if steps > _MOST_STEPS:
        return np.geomspace(start, end, _MOST_STEPS)
    return start * 2.0 ** np.arange(steps + 1)


def _known_sizes(fit: Fit) -> list[float]:
    """The study's own sizes need no new configuration."""
    sizes = pd.Series(fit.sample.params).groupby(fit.sample.size).first()
    return list(sizes.iloc[:: -(len(sizes) // _MOST_STEPS + 1)])


def _trunks(fit: Fit) -> pd.DataFrame:
    """Only a run with branches is known to have a constant rate, and so a trunk that can go on."""
    runs = (
        usable(fit.points)
        .groupby("run")
        .agg(params=("params", "max"), reached=("tokens", "max"), points=("tokens", "nunique"))
    )
    trunks = runs.loc[runs["points"] > 1, ["params", "reached"]]
    return trunks.loc[(trunks["params"] * trunks["reached"]).nlargest(_MOST_TRUNKS).index]
