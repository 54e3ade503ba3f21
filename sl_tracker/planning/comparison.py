"""The result of `compare`."""

import math
from dataclasses import dataclass

import pandas as pd

from sl_tracker.fitting.settings import COUNTS
from sl_tracker.points.wording import compute

BETTER, WORSE, CANNOT_TELL, DEPENDS = "better", "worse", "cannot tell", "depends on the budget"
# A verdict needs the whole interval beyond this factor: two runs of one recipe can differ by as much.
MARGIN = 1.05


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`table` has a row for each study and budget; its `multiplier` is the baseline's compute over the
    compute that the study needs for the same loss. `verdicts` holds one answer for each study."""

    baseline: str
    verdicts: dict[str, str]
    table: pd.DataFrame
    crossings: pd.DataFrame
    count: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        parts = [
            "\n".join(
                [f"{study} against {self.baseline}: {verdict}", self._table(study), *self._crossings(study)]
            )
            for study, verdict in self.verdicts.items()
        ]
        legend = [
            f"Multiplier: {self.baseline} needs this many times the compute for the same loss.",
            f"A verdict needs the whole interval to be over {MARGIN - 1:.0%} away from 1.",
            f"Optimal N: the best size on that budget, against {self.baseline}'s.",
            f"N counts {COUNTS[self.count]}.",
        ]
        return "\n\n".join([*parts, "\n".join([*legend, *self.notes])])

    __repr__ = __str__

    def _table(self, study: str) -> str:
        rows = self.table[self.table["study"] == study]
        shown = {
            "FLOPs": rows["flops"].map(compute),
            "loss": rows["loss"].map("{:.4f}".format),
            "baseline": rows["baseline_loss"].map("{:.4f}".format),
            "multiplier (95%)": _factors(rows, "multiplier"),
            "optimal N (95%)": _factors(rows, "params_ratio"),
            "verdict": rows["verdict"] + rows["bet"].map({True: " (a bet)", False: ""}),
        }
        return pd.DataFrame(shown).to_string(index=False)

    def _crossings(self, study: str) -> list[str]:
        return [
            f"The fitted curves cross at {compute(row['flops'])} FLOPs ({compute(row['low'])} to "
            f"{compute(row['high'])}, in the {row['chance']:.0%} of draws that cross), "
            f"with {row['better_above']} ahead above. "
            f"The data {'establishes' if row['established'] else 'does not establish'} this."
            for row in self.crossings[self.crossings["study"] == study].to_dict("records")
        ] or [f"The fitted curves do not cross up to {compute(self.table['flops'].max())} FLOPs."]


def _factors(rows: pd.DataFrame, name: str) -> list[str]:
    ends = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
    return [
        "–" if math.isnan(value) else f"{value:.3g}× ({low:.3g} to {high:.3g})" for value, low, high in ends
    ]
