"""Draws line charts as SVG. No text from the user goes into them: the page puts names beside them, and escapes them."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

BLUE = "#2563a8"
ORANGE = "#d9730d"
GREY = "#6b7280"
RED = "#c0392b"
_PURPLE = "#7c3aad"
FONT_SIZE = 8

_LINE_COLOURS = (BLUE, ORANGE, GREY, _PURPLE)
_COLOURS_BY_ACTION = {
    "dropped": RED,
    "skipped": "#111827",
    "retried": "#b7950b",
    "restarted": _PURPLE,
    "stopped": _PURPLE,
    "rolled_back": ORANGE,
}
# A line with more points than this is drawn without a dot at each.
_MAX_DOTS = 24
# The y axis is logarithmic if the values are positive and the largest is more than this multiple of the smallest.
_LOG_SCALE_RATIO = 10


def data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def figure_uri(figure: Figure) -> str:
    """Returns the figure as the data URI of an SVG image."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri("image/svg+xml", svg.getvalue())


def style_axes(axes: Axes, x_label: str) -> None:
    """Gives the axes the look that all of the report's charts have."""
    axes.set_xlabel(x_label, fontsize=FONT_SIZE)
    axes.tick_params(labelsize=FONT_SIZE)
    axes.spines[["top", "right"]].set_visible(False)


def line_chart(
    lines: Mapping[str, Sequence[tuple[float, float]]],
    incident_steps: Mapping[str, Collection[int]],
    *,
    is_wide: bool,
    is_percentage: bool = False,
) -> str:
    """Returns a chart of values by step, as a data URI.

    `lines` has the (step, value) points of each label. `incident_steps` has the steps to mark on the x axis, by the
    incident's action. A wide chart fills the page's width, and any other fills half of it.
    """
    figure = Figure(figsize=(9.2, 2.8) if is_wide else (4.5, 2.3))
    figure.subplots_adjust(left=0.065 if is_wide else 0.13, right=0.97, bottom=0.19, top=0.87)
    axes = figure.subplots()
    _plot_lines(axes, lines)
    _mark_incidents(axes, incident_steps)

    values = [value for points in lines.values() for _, value in points]
    _set_y_axis(axes, values, is_percentage)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    style_axes(axes, x_label="step")
    axes.grid(alpha=0.2)
    if values or incident_steps:
        # The legend is one row above the chart, so that it hides no data.
        axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=6,
            fontsize=FONT_SIZE,
            frameon=False,
            borderaxespad=0,
            columnspacing=1,
        )
    return figure_uri(figure)


def _plot_lines(axes: Axes, lines: Mapping[str, Sequence[tuple[float, float]]]) -> None:
    for (label, points), colour in zip(lines.items(), _LINE_COLOURS, strict=False):
        if not points:
            continue
        steps, values = zip(*points, strict=True)
        line_format = "o-" if len(points) <= _MAX_DOTS else "-"
        axes.plot(steps, values, line_format, color=colour, linewidth=1.3, markersize=3, label=label)


def _mark_incidents(axes: Axes, incident_steps: Mapping[str, Collection[int]]) -> None:
    for action, steps in incident_steps.items():
        # With this transform, a height of 0 is on the x axis whatever the range of the values.
        axes.plot(
            list(steps),
            [0] * len(steps),
            "^",
            transform=axes.get_xaxis_transform(),
            clip_on=False,
            color=_COLOURS_BY_ACTION.get(action, "grey"),
            markersize=6,
            label=action,
        )


def _set_y_axis(axes: Axes, values: Sequence[float], is_percentage: bool) -> None:
    if is_percentage:
        axes.set_ylim(0, max([100, *values]))
    elif values and 0 < _LOG_SCALE_RATIO * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_minor_formatter(NullFormatter())
    unit = "%" if is_percentage else ""
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
