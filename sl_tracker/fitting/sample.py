"""Chooses the rows that feed a law, and holds them as arrays in an order independent of the table's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.laws.forms import SCALES, Law, law_named
from sl_tracker.numerics import Array, LeastSquares, group_close_values, number_groups
from sl_tracker.points.exclusions import exclude_for_law

# If log tokens scatter by less than this about a line in log N, the runs lie on that line.
_LEAST_SPREAD = 0.15
# This stands for D in a table of size and loss alone, whose law never reads it.
_NO_TOKENS = 1.0


@dataclass(frozen=True)
class Sample:
    """The points that a law is fitted to.

    Attributes:
        inputs: N, D, C and any further inputs, by column.
        trunk: The number of each point's trunk, counted from zero.
        rows: The position of each point in the table that it came from.
    """

    inputs: Mapping[str, Array]
    loss: Array
    trunk: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, points: pd.DataFrame, further_inputs: Sequence[str] = ()) -> "Sample":
        names = ("params", "tokens", "flops", *further_inputs, "loss")
        columns = {name: points[name].to_numpy(float) for name in names}
        if np.isnan(columns["tokens"]).all():
            columns |= {
                "tokens": np.full(len(points), _NO_TOKENS),
                "flops": 6 * _NO_TOKENS * columns["params"],
            }
        trunk = pd.factorize(points["run"], sort=True)[0]
        order = np.lexsort([trunk, *reversed(columns.values())])
        loss = columns.pop("loss")
        return cls(columns, loss, trunk, np.arange(len(points))).where(order)

    def __len__(self) -> int:
        return len(self.loss)

    def where(self, keep: np.ndarray) -> "Sample":
        inputs = {name: values[keep] for name, values in self.inputs.items()}
        return Sample(inputs, self.loss[keep], pd.factorize(self.trunk[keep])[0], self.rows[keep])

    @property
    def params(self) -> Array:
        return self.inputs["params"]

    @property
    def tokens(self) -> Array:
        return self.inputs["tokens"]

    @property
    def flops(self) -> Array:
        return self.inputs["flops"]

    @property
    def has_tokens(self) -> bool:
        """Whether D and C are known. They are not in a table of size and loss alone."""
        return not len(self) or bool((self.tokens != _NO_TOKENS).any())

    @cached_property
    def size(self) -> np.ndarray:
        """The number of each point's model size, from the smallest up."""
        return group_close_values(self.params)

    @cached_property
    def cell(self) -> np.ndarray:
        """A number that points share if they differ only in their seed."""
        sizes = (group_close_values(values, 1e-3) for values in (self.params, self.tokens))
        return number_groups(*sizes, *list(self.inputs.values())[len(SCALES) :])

    @cached_property
    def on_one_line(self) -> bool:
        """Whether token counts follow from sizes, so that the effects of the two cannot be told apart."""
        line = LeastSquares(np.log(self.params / self.params[0])[:, None], np.log(self.tokens))
        return bool(line.sum_of_squares / len(self) < _LEAST_SPREAD**2)

    def lack(self, law: Law, pinned: int = 0) -> str:
        """Say what the sample lacks to determine `law`, or give "" if it lacks nothing."""
        needed, distinct, lacks = max(law.free - pinned, 3), self.cell.max(initial=-1) + 1, []
        if distinct < needed:
            lacks.append(f"at least {needed} points at different sizes or budgets (there are {distinct})")
        for scale in law.scales:
            count = group_close_values(self.inputs[scale.column]).max(initial=-1) + 1
            if count < (least := 2 if law.has_optimum else 3):
                lacks.append(
                    f"at least {least} {scale.noun}s (there {'is' if count == 1 else 'are'} {count})"
                )
        return " and ".join(lacks)


def select_points(points: pd.DataFrame, settings: FitSettings) -> pd.DataFrame:
    """Prepare one study's table for its law.

    The rows that the law does not describe get their reason, and `params` and `loss` come to hold the count
    and the metric that the settings ask for.
    """
    law = law_named(settings.law)
    points, inputs = points.reset_index(drop=True), settings.input_names
    # A mixture may move a loss by any amount, so a run is judged only against those of the same mixture.
    mixtures = (
        points.groupby(list(settings.mixture), dropna=False).ngroup() if settings.mixture else points["study"]
    )
    points = exclude_for_law(
        points.assign(study=mixtures), higher_is_better=settings.higher_is_better, inputs=inputs
    ).assign(study=points["study"])
    if settings.count == "flops_per_token":
        points["params"] = points["flops"] / points["tokens"]
    elif settings.count != "params":
        _use_column(points, "params", settings.count, f"count={settings.count!r}")
    if settings.ceiling is not None:
        _use_ceiling(points, settings.metric, settings.ceiling)
    if not (law.has_optimum or settings.input_names):
        _keep_frontier(points, law.scales[0].column)
    return points


def _use_column(points: pd.DataFrame, target: str, source: str, user: str) -> None:
    if source not in points:
        raise InputError(f"{user} needs a column named {source}, and the points have none")
    points[target] = pd.to_numeric(points[source], errors="coerce").astype(float)
    points.loc[(points["left_out"] == "") & points[target].isna(), "left_out"] = f"no {source}"


def _use_ceiling(points: pd.DataFrame, metric: str, ceiling: float) -> None:
    used = points["left_out"] == ""
    if (top := points.loc[used, "loss"].max()) >= ceiling:
        raise InputError(
            f"{metric} reaches {top:g}, but it must stay under its ceiling of {ceiling:g}; "
            "if it is a percentage, the ceiling is 100"
        )
    points["loss"] = ceiling - points["loss"]


def _keep_frontier(points: pd.DataFrame, column: str) -> None:
    """Keep only the best runs at each value of `column`, which is what a law in one variable describes."""
    used = points[points["left_out"] == ""]
    cells = used.groupby([column, *({"params", "tokens"} - {column})], dropna=False)["loss"].transform("mean")
    ordered = cells.iloc[np.lexsort([cells, used[column]])]
    beaten = ordered.index[ordered > ordered.cummin()]
    points.loc[beaten, "left_out"] = f"a run with no more {column} has a lower loss"


def count_in_use(points: pd.DataFrame, settings: FitSettings) -> str:
    """Name the count that N really is, since the table's own `params` may equal one of the other counts."""

    def is_params(column: str) -> bool:
        return column in points and bool((points[column] == points["params"]).all())

    if settings.count != "params" or is_params("active_params"):
        return settings.count
    if is_params("total_params"):
        return (
            "total_params"
            if "active_params" in points and points["active_params"].notna().all()
            else "params"
        )
    return "non_embedding_params" if is_params("non_embedding_params") else "params"
