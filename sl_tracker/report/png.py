"""Draws a chart as a PNG. It does not use pyplot, so the user's backend and open figures are left alone."""

import warnings
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox, TransformedBbox
from PIL import Image

from sl_tracker.report.chart import (
    COLORMAP,
    GRID,
    INK,
    NOTE_ANCHORS,
    Area,
    Axis,
    Chart,
    Dots,
    Layer,
    Line,
    Note,
)

_STYLE = {
    "font.size": 9.5,
    # Names of runs and metrics are the user's, and "$" in one is not TeX.
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": INK,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": INK,
    "ytick.color": INK,
}
_DASHES = {"solid": "-", "dash": "--", "dot": ":"}
_MARKERS = {"circle": "o", "star": "*", "diamond": "D"}
_DPI = 200


def write_png(chart: Chart, path: Path) -> None:
    # "default" first: the user's own style (TeX text, a dark theme) must not reach these figures.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = FigureCanvasAgg(draw_figure(chart))
        canvas.draw()  # type: ignore[no-untyped-call]
        pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    Image.fromarray(pixels).convert("RGB").save(path, dpi=(_DPI, _DPI), compress_level=2)


def draw_figure(chart: Chart) -> Figure:
    """Draw with fixed margins, so that figures line up in a paper and each is laid out only once."""
    figure = Figure(figsize=(6.6, 4.6), dpi=_DPI)
    axes = figure.add_axes((0.125, 0.205, 0.705 if chart.scale else 0.84, 0.72))
    axes.set(xscale="log" if chart.x.log else "linear", xlim=(chart.x.low, chart.x.high))
    axes.set(yscale="log" if chart.y.log else "linear", ylim=(chart.y.low, chart.y.high))
    axes.minorticks_off()
    for side, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        ticks = axis.ticks()
        side.set_ticks(list(ticks), list(ticks.values()))
        side.set_label_text(axis.label)
    axes.grid(color=GRID, linewidth=0.6)
    axes.set_axisbelow(True)
    figure.text(0.125, 0.95, chart.title, fontsize=11, fontweight="bold")
    for order, layer in enumerate(chart.layers, start=3):
        _draw_layer(axes, layer, chart.scale, order)
    if chart.scale:
        _draw_scale(figure, chart.scale)
    legend = figure.legend(loc="center", bbox_to_anchor=(0.5, 0.052), ncols=3, frameon=False, fontsize=8.5)
    for key, layer in zip(legend.legend_handles, chart.legend, strict=True):
        # Shaded dots have no single colour, so their key in the legend takes the layer's own.
        if isinstance(key, PathCollection):
            key.set_facecolor(layer.color)
    return figure


def _draw_layer(axes: Axes, layer: Layer, scale: Axis | None, order: int) -> None:
    match layer:
        case Line(x, y, label, color, width, dash):
            axes.plot(x, y, _DASHES[dash], label=label, color=color, linewidth=0.85 * width, zorder=order)
        case Area(x, y, label, color, opacity):
            axes.fill(x, y, label=label, color=color, alpha=opacity, linewidth=0, zorder=order)
        case Dots(x, y, label, color, marker, size, shade):
            colors = color if shade is None or scale is None else COLORMAP(scale.position(shade))
            axes.scatter(
                x,
                y,
                (size * (1.1 if marker == "star" else 0.9)) ** 2,
                colors,
                marker=_MARKERS[marker],
                label=label,
                edgecolors="white",
                linewidths=0.4 if size > 3 else 0,
                zorder=order,
            )
        case Note(x, y, text, color, side):
            align, offset = NOTE_ANCHORS[side]
            axes.annotate(
                text,
                (x, y),
                (offset, 0),
                textcoords="offset points",
                ha=align,
                va="center",
                color=color,
                fontsize=8,
                path_effects=[withStroke(linewidth=3, foreground="white")],
                zorder=order,
            )


def _draw_scale(figure: Figure, scale: Axis) -> None:
    """Draw the colour bar by hand, since one with axes of its own takes a third of the figure's time."""
    left, bottom, width, height = 0.85, 0.205, 0.016, 0.72
    box = TransformedBbox(Bbox.from_bounds(left, bottom, width, height), figure.transFigure)
    bar = BboxImage(box, cmap=COLORMAP, origin="lower")
    bar.set_data(np.linspace(0, 1, 256)[:, None])
    figure.add_artist(bar)
    ticks, right = scale.ticks(), left + width
    for level, label in zip(bottom + height * scale.position(list(ticks)), ticks.values(), strict=True):
        figure.add_artist(Line2D([right, right + 0.004], [level, level], color=INK, linewidth=0.7))
        figure.text(right + 0.011, level, label, fontsize=8.5, va="center_baseline")
    figure.text(0.96, bottom + height / 2, scale.label, rotation=90, ha="center", va="center")
