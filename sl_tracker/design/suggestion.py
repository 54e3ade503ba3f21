"""Suggested runs, as trunks with decay branches: what they cost, and the table that a launcher reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from sl_tracker.fitting.fit_settings import COUNTS
from sl_tracker.fitting.summary import describe_run, format_setting
from sl_tracker.numerics import Array
from sl_tracker.planning.launch import Launch
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_flops

START, EXTEND, HOLD_OUT = "start", "extend", "hold out"


def added_tokens(budget: Array | float, reached: Array | float, decay: float) -> Array:
    """Count the tokens trained to gain a point at `budget`, on a trunk whose longest point is `reached`."""
    return np.asarray((1 - decay) * np.maximum(budget - reached, 0) + decay * budget)


def round_down(values: Array | float) -> Array:
    """Round down to three significant digits, so that numbers are round and a budget still holds."""
    unit = 10.0 ** np.maximum(np.floor(np.log10(values)) - 2, 0)
    return np.asarray(np.floor(values / unit + 1e-9) * unit)


@dataclass(frozen=True)
class Trunk:
    """One suggested run. `uncertainty` is the share that is left at the target after it and those before."""

    action: str
    run: str
    launch: Launch
    flops: float
    flops_per_token: float
    uncertainty: float = np.nan
    checkpoint: str | None = None
    inputs: Mapping[str, float] = field(default_factory=dict)


def runs_table(trunks: Sequence[Trunk]) -> pd.DataFrame:
    rows = [
        {"action": trunk.action, "run": trunk.run}
        | {"params": trunk.launch.params, "budgets": trunk.launch.budgets, "tokens": trunk.launch.budgets[-1]}
        | {"flops": trunk.flops, "uncertainty": trunk.uncertainty}
        | vars(trunk.launch)
        | {"checkpoint": trunk.checkpoint}
        | dict(trunk.inputs)
        for trunk in trunks
    ]
    # Whole numbers stay whole beside the None of a model that has no built-in shape.
    optional = ("shape", "width", "depth", "heads", "checkpoint")
    return pd.DataFrame(rows).assign(
        **{name: pd.Series([row[name] for row in rows], dtype=object) for name in optional}
    )


@dataclass(frozen=True, eq=False, repr=False)
class Suggestion:
    """The runs to do, from `sl_tracker.suggest`. Printing it shows them.

    `runs` has a row for each trunk, with `action`, `run`, `params`, `budgets`, `tokens`, `flops` and
    `uncertainty`, and with what it takes to launch it: `id`, `shape`, `width`, `depth`, `heads`,
    `tokens_per_step`, `warmup_steps`, `lr`, `steps` and `checkpoint`. `flops` is their total, and
    `saved_flops` is what branches and extensions save against training every point from scratch. Each of
    a law's further `inputs` has a column too.
    """

    runs: pd.DataFrame
    flops: float
    saved_flops: float
    decay: float
    count: str
    unit: str
    target_params: float | None
    target_tokens: float | None
    notes: tuple[str, ...]
    inputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        runs = self.runs
        shown = runs[["id", "action", "run", *["shape"] * bool((runs["shape"] != "").any())]].assign(
            params=runs["params"].map(format_size),
            batch=runs["tokens_per_step"].map("{:,}".format),
            **{"warm-up": runs["warmup_steps"], "lr": runs["lr"].map("{:.3g}".format, na_action="ignore")},
            steps=runs["steps"].map("{:,}".format),
            budgets=[" ".join(map(format_size, budgets)) for budgets in runs["budgets"]],
            FLOPs=runs["flops"].map(format_flops),
        )
        shown = shown.assign(
            **{name: runs[name].map(format_setting, na_action="ignore") for name in self.inputs}
        )
        if runs["uncertainty"].notna().any():
            shown["uncertainty left"] = runs["uncertainty"].map("{:.0%}".format)
        lines = [f"These runs take {format_flops(self.flops)} FLOPs."]
        if self.saved_flops > 1e-9 * self.flops:
            factor = 1 + self.saved_flops / self.flops
            lines[0] += (
                f" Branches save {format_flops(self.saved_flops)}: from scratch they would cost "
                f"{factor:.2f}×."
            )
        if self.target_params and self.target_tokens:
            target = describe_run(self.target_params, self.target_tokens, self.count, self.unit)
            lines.append(f"The target is {target}.")
        table = shown.to_string(index=False, na_rep="–")
        return "\n".join([table, "", *lines, f"N counts {COUNTS[self.count]}.", *self.notes])

    __repr__ = __str__
