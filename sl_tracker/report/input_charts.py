"""The charts of a law's further inputs: the price of each value, beside the runs that tried it."""

import numpy as np

from sl_tracker.analysis.fixed_inputs import FixedInputs
from sl_tracker.fitting.summary import format_setting
from sl_tracker.points.sizes import format_size
from sl_tracker.report.chart import (
    BLUE,
    Axis,
    Chart,
    Layer,
    Line,
    band,
    measured_dots,
    percent_tick,
    plain_tick,
    scale_of,
    star,
)
from sl_tracker.wording import shorten

# The settings come first, and then the domains with the largest weights.
_MOST_CHARTS = 6
# A few runs that nearly diverged would squeeze the others into a line.
_SHOWN_SHARE = 0.97


def input_charts(inputs: FixedInputs) -> dict[str, Chart]:
    """Give the charts by file name. The inputs' names are the user's, so the charts are numbered."""
    space, chosen = inputs.effects.space, inputs.plan.inputs | inputs.plan.at
    domains = sorted(space.domains, key=lambda name: -chosen[name])
    # One weight of two says all that the other could.
    names = [*space.settings, *domains[: 1 if len(domains) == 2 else None]][:_MOST_CHARTS]
    return {
        f"input_{number}": _profile_chart(inputs, name, chosen[name]) for number, name in enumerate(names, 1)
    }


def _profile_chart(inputs: FixedInputs, name: str, chosen: float) -> Chart:
    space, path, rows = inputs.effects.space, inputs.profile(name), inputs.measured(name)
    is_log = name in space.settings and space.axes[space.names.index(name)].scale == "log"
    text = format_size if rows["value"].min() >= 1e4 else plain_tick
    x = Axis.around(shorten(name, 40), rows["value"], path["value"], chosen, log=is_log, text=text)
    shown = np.array([rows["extra"].min(), rows["extra"].quantile(_SHOWN_SHARE), path["extra"].min(), 0])
    y = Axis.around("Extra loss", shown, min(path["high"].max(), 2 * shown[1]), log=False, text=percent_tick)
    layers: list[Layer] = [
        band(path["value"], path["low"], path["high"], "95% interval"),
        measured_dots(rows, "value", rows["extra"], "params", "Measured, at its own size"),
        Line(path["value"], path["extra"], "At the recommended size", BLUE),
        star(chosen, 0, f"{'Given' if name in inputs.plan.at else 'Recommended'}: {format_setting(chosen)}"),
    ]
    return Chart(f"Loss against {shorten(name, 40)}", x, y, layers, scale_of(inputs.fit, rows, "params"))
