"""`Findings`: all that may be wrong with an answer, in one ranked list.

Badges, notes, printed answers, JSON, exit codes and MLflow's descriptions all read this list, and none of
them judges for itself, so they cannot disagree.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pandas as pd

from sl_tracker.fitting.backtests import HOLDOUT_TEST, failed, vouching
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.wording import format_percent, format_ratio, pluralize

BET = "bet"
SERIOUS, NOTE, SOUND = "serious", "note", "sound"

# The three groups below are each in order of importance. Doubts about the law come first. A name that is in
# no group counts as such a doubt, so that a new check is never hidden by oversight.
_DOUBTS = ("unidentified", "few_points", "poor_fit", "backtest", "failed_backtest")
# These concern the run that was asked about. They are urgent, but say nothing against the law.
_ABOUT_THE_RUN = ("idle_compute", "corpus", "input_edge", BET)
# These can wait for a careful reader, unless they are serious.
_REMARKS = (
    "given_law", "no_optimum", "optimum_outside", "methods_disagree", "few_params", "few_tokens", "few_flops",
    "baseline", "far_backtest", "published_repeats", "sweep_edge", "input_cost",
    "outlier", "arc", "floor", "seed_noise",
)  # fmt: skip
_RANKS = {name: rank for rank, name in enumerate((*_DOUBTS, "", *_ABOUT_THE_RUN, *_REMARKS))}

# These come from a study's history and its running trunks. The fit itself may be sound in spite of them.
_ALERTS = {
    "drift of the optimum": "The law has drifted",
    "drift of points": "The law has drifted",
    "off track": "A trunk is off track",
}


@dataclass(frozen=True)
class Badge:
    """A few words on how far an answer can be trusted. `level` is "serious", "note" or "sound"."""

    text: str
    level: str


class Findings(tuple[Diagnostic, ...]):
    """Diagnostics without repeats, with the one that matters most first."""

    def __new__(cls, found: Iterable[Diagnostic] = ()) -> "Findings":
        def rank(each: Diagnostic) -> tuple[bool, bool, int]:
            return not each.serious, each.serious and each.name in _ALERTS, _RANKS.get(each.name, _RANKS[""])

        return super().__new__(cls, sorted(dict.fromkeys(found), key=rank))

    @property
    def failed(self) -> bool:
        """Whether any finding is serious, so that nobody should act on the answer as it is."""
        return any(found.serious for found in self)

    @property
    def urgent(self) -> tuple[Diagnostic, ...]:
        """The findings that even a reader in a hurry must see."""
        return tuple(found for found in self if found.serious or found.name not in _REMARKS)

    @property
    def notes(self) -> tuple[Diagnostic, ...]:
        """The findings that are not urgent."""
        return self[len(self.urgent) :]

    @property
    def doubts(self) -> tuple[Diagnostic, ...]:
        """The urgent findings that concern the law, and not just the run that was asked about."""
        return tuple(found for found in self.urgent if found.name not in _ABOUT_THE_RUN)

    @property
    def badge(self) -> Badge:
        """The law's standing, which the first finding decides."""
        if not self.doubts:
            return Badge("Passes its checks", SOUND)
        first = self[0]
        if first.serious:
            return Badge(_ALERTS.get(first.name, "Failed its checks"), SERIOUS)
        return Badge("A backtest failed" if first.name.endswith("backtest") else "Use with care", NOTE)

    @property
    def caveat(self) -> str:
        """The sentence that must come before any answer. It is empty if the law passes its checks."""
        if not self.doubts:
            return ""
        if self[0].serious and self[0].name not in _ALERTS:
            return "This fit failed its checks: do not spend on its answer."
        return f"{self.badge.text}."

    def record(self) -> dict[str, object]:
        """Give the keys that every answer has in `--json`."""
        return {"failed_checks": self.failed, "caveat": self.caveat, "findings": self}

    def around(self, *answer: str) -> str:
        """Put the doubts about the law before the paragraphs of an answer, and the other findings after."""
        before = [self.caveat, *map(labelled, self.doubts)] if self.doubts else []
        after = map(labelled, self[len(self.doubts) :])
        return "\n\n".join(filter(None, ["\n".join(before), *answer, "\n".join(after)]))


def labelled(found: Diagnostic) -> str:
    return f"{found.label}: {found}"


def failed_backtests(backtests: pd.DataFrame) -> Iterator[Diagnostic]:
    """Report the failed rows of the table, except the held-out size, which has a check of its own."""
    misses = failed(backtests)
    rows = backtests[misses & (backtests["test"] != HOLDOUT_TEST)]
    if rows.empty:
        return
    listed = "; ".join(
        f"“{row['test']}” missed by {format_percent(row['error'])} at {format_ratio(row['reach_flops'])} "
        "the compute that it saw"
        for row in rows.to_dict("records")
    )
    finding = f"{misses.sum()} of {pluralize(len(backtests), 'backtest')} failed: {listed}."
    trusted = vouching(backtests)
    # Every law fails at some distance. A failure beyond all the successes only shows where that is.
    if trusted.any() and (trusted | misses).all():
        reach = format_ratio(backtests["reach_flops"][trusted].max())
        yield Diagnostic("far_backtest", False, finding, f"The others held, up to {reach} the compute.")
    else:
        advice = "Train a run beyond the largest, and see whether the law forecasts it."
        yield Diagnostic("failed_backtest", False, finding, advice)
