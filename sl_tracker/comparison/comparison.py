"""`Comparison`: recipes against a baseline, as data and in words."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.comparison.pairs import Pair
from sl_tracker.comparison.verdicts import CONTRARY_RATIO, VERDICT_MARGIN
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import COUNTS
from sl_tracker.fitting.result import Sizes, read_sizes
from sl_tracker.numerics import interval_columns
from sl_tracker.wording import format_flops, format_level, format_ratio, pluralize

# This many runs are forecast at a time, which bounds memory however many are asked about.
_BATCH = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Recipes against a baseline, from `sl_tracker.compare`. Printing it explains it.

    Attributes:
        verdicts: One answer for each study.
        table: A row for each study and budget. Its `multiplier` is the baseline's compute over the compute
            that the study needs for the same loss.
        crossings: Where the fitted curves cross.
        evidence: A row for each study, with its matched runs and the `trend` of its multiplier.
        level: The share that the intervals hold.
    """

    baseline: str
    verdicts: dict[str, str]
    table: pd.DataFrame
    crossings: pd.DataFrame
    evidence: pd.DataFrame
    count: str
    notes: tuple[str, ...]
    level: float
    _pairs: Mapping[str, Pair] = field(default_factory=dict)

    def predict(self, study: str, params: Sizes, tokens: Sizes) -> pd.DataFrame:
        """Forecast runs of a study, even one with too few runs for a law of its own.

        Args:
            study: One of the studies that were set against the baseline.
            params, tokens: The runs, as for `Fit.predict`.

        Returns:
            A row for each run: `params`, `tokens`, `flops`, its `loss` with `low` and `high`, the
            `baseline_loss` of the same run, and `loss_ratio`, the first loss over the second, with its ends.
            A metric with a ceiling has `score`, `score_low` and `score_high` too.

        Raises:
            InputError: There is no such study, or a size is not a positive number.

        Example:
            >>> comparison = sl_tracker.compare("recipes.csv", baseline="old")
            >>> forecast = comparison.predict("new", params="50M", tokens="1B")
        """
        if study not in self._pairs:
            raise InputError(f"study must be one of {', '.join(map(repr, self._pairs))}, not {study!r}")
        pair, (size, length) = self._pairs[study], read_sizes(params=params, tokens=tokens)
        parts = []
        for at in np.array_split(np.arange(len(size)), len(size) // _BATCH + 1):
            ours, theirs = (pair.loss(recipe, size[at], length[at]) for recipe in (pair.study, pair.baseline))
            columns = interval_columns("loss", ours, self.level) | {"baseline_loss": theirs[0]}
            parts.append(pd.DataFrame(columns | interval_columns("loss_ratio", ours / theirs, self.level)))
        runs = pd.DataFrame({"params": size, "tokens": length, "flops": pair.study.cost(size) * length})
        table = runs.join(pd.concat(parts, ignore_index=True))
        if (ceiling := pair.study.settings.ceiling) is not None:
            table[["score", "score_high", "score_low"]] = ceiling - table[["loss", "low", "high"]]
        return table

    def record(self) -> dict[str, Any]:
        """Give the comparison as `--json` prints it."""
        return {name: value for name, value in vars(self).items() if name != "_pairs"}

    def explain(self, study: str) -> str:
        """Say in sentences what one study's answer rests on, and how it changes with scale."""
        (row,) = self.evidence[self.evidence["study"] == study].to_dict("records")
        return " ".join(self._sentences(study, row))

    def _sentences(self, study: str, row: Mapping[Any, Any]) -> Iterator[str]:
        pair, names = self._pairs[study], (study or "the unnamed study", self.baseline or "the unnamed study")
        for name, other, recipe in ((*names, pair.study), (*names[::-1], pair.baseline)):
            if recipe.fit is None:
                runs = pluralize(len(recipe.sample), "run")
                yield f"With {runs}, {name} has no law of its own, and borrows the shape of {other}'s."
        if pair.shape.law.has_optimum and not pair.anchor.has_best_size:
            yield "The runs' tokens follow from their sizes, so the recipes are compared along that path."
        if row["matched"]:
            ahead = f"{row['wins']:,} of {row['matched']:,}"
            yield f"Where both ran the same N and D, {names[0]} is ahead in {ahead}."
            ratio, leads = row["largest_ratio"], 2 * row["wins"] > row["matched"]
            if (ratio if leads else 1 / ratio) > CONTRARY_RATIO:
                yield f"But in the largest its loss is {abs(ratio - 1):.1%} {'higher' if leads else 'lower'}."
        else:
            yield "No run has the N and D of one of the baseline's; matched runs would tell much more."
        if not np.isfinite([row["trend"], row["trend_low"], row["trend_high"]]).all():
            return
        trend, low, high = (format_ratio(row[f"trend{end}"], 3) for end in ("", "_low", "_high"))
        if row["trend_low"] <= 1 <= row["trend_high"]:
            change = "No clear trend with scale"
        elif (row["trend"] > 1) == (self.table.loc[self.table["study"] == study, "multiplier"].iloc[0] > 1):
            change = "The gap grows with scale"
        else:
            change = "The gap fades with scale"
        yield f"{change}: each tenfold in compute changes the multiplier by {trend} ({low} to {high})."

    def __str__(self) -> str:
        parts = [self._describe(study) for study in self.verdicts]
        legend = [
            f"Multiplier: {self.baseline} needs this many times the compute for the same loss.",
            f"A verdict needs the whole interval to be over {VERDICT_MARGIN - 1:.0%} away from 1.",
            f"Optimal N: the best size on that budget, against {self.baseline}'s.",
            f"N counts {COUNTS[self.count]}.",
        ]
        return "\n\n".join([*parts, "\n".join([*legend, *self.notes])])

    __repr__ = __str__

    def _describe(self, study: str) -> str:
        rows = self.table[self.table["study"] == study]
        shown = {
            "FLOPs": rows["flops"].map(format_flops),
            "loss": rows["loss"].map("{:.4f}".format),
            "baseline": rows["baseline_loss"].map("{:.4f}".format),
            f"multiplier ({format_level(self.level)})": _factors(rows, "multiplier"),
            f"optimal N ({format_level(self.level)})": _factors(rows, "params_ratio"),
            "verdict": rows["verdict"] + rows["bet"].map({True: " (a bet)", False: ""}),
        }
        crossings = [
            f"The fitted curves cross at {format_flops(row['flops'])} FLOPs ({format_flops(row['low'])} to "
            f"{format_flops(row['high'])}, in the {row['chance']:.0%} of draws that cross), "
            f"with {row['better_above']} ahead above. "
            f"The data {'establishes' if row['established'] else 'does not establish'} this."
            for row in self.crossings[self.crossings["study"] == study].to_dict("records")
        ] or [f"The fitted curves do not cross up to {format_flops(self.table['flops'].max())} FLOPs."]
        heading = f"{study} against {self.baseline}: {self.verdicts[study]}"
        return "\n".join(
            [heading, pd.DataFrame(shown).to_string(index=False), self.explain(study), *crossings]
        )


def _factors(rows: pd.DataFrame, name: str) -> list[str]:
    ends = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
    return [
        "–" if math.isnan(value) else f"{value:.3g}× ({low:.3g} to {high:.3g})" for value, low, high in ends
    ]
