"""The chart of the recommended run's expected curve."""

from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.planning.plans import Plan
from sl_tracker.points.sizes import format_size
from sl_tracker.report.chart import BLUE, Axis, Chart, Layer, Line, axis_of, band, star
from sl_tracker.wording import format_number

# The steep start of training would squeeze the decay into a corner.
_FIRST_SHARE = 0.05


def expected_curve_chart(fit: FittedLaw, plan: Plan) -> Chart:
    rows = plan.curve[plan.curve["step"] >= _FIRST_SHARE * plan.curve["step"].max()]
    end = rows.iloc[-1]
    layers: list[Layer] = [
        band(rows["tokens"], rows["low"], rows["high"], "95% interval"),
        Line(rows["tokens"], rows["loss"], "Expected loss", BLUE),
        star(end["tokens"], end["loss"], f"At the end: {format_number(end['loss'])}"),
    ]
    x = Axis.around(f"D, {fit.data_unit}", rows["tokens"], log=False, text=format_size, margin=0.03)
    y = axis_of(fit, "loss", rows["low"], rows["high"])
    return Chart("The expected curve", x, y, layers, caption=f"With {plan.schedule}.")
