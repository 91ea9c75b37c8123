"""Line charts as SVG. No user's text goes into them: names stand beside them, in the page."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

_LINES = ("#2563a8", "#d9730d", "#6b7280", "#7c3aad")
_MARKS = {
    "dropped": "#c0392b",
    "skipped": "#111827",
    "retried": "#b7950b",
    "restarted": "#7c3aad",
    "stopped": "#7c3aad",
}


def data_uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def chart(
    lines: Mapping[str, Sequence[tuple[float, float]]],
    marks: Mapping[str, Collection[int]],
    wide: bool,
    percent: bool = False,
) -> str:
    figure = Figure(figsize=(9.2, 2.8) if wide else (4.5, 2.3))
    figure.subplots_adjust(left=0.065 if wide else 0.13, right=0.97, bottom=0.19, top=0.87)
    axes = figure.subplots()
    for (label, points), colour in zip(lines.items(), _LINES, strict=False):
        if points:
            axes.plot(
                *zip(*points, strict=True), "o-" if len(points) < 25 else "-", color=colour, lw=1.3, ms=3, label=label
            )
    for action, steps in marks.items():
        style = {"color": _MARKS.get(action, "grey"), "transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(list(steps), [0] * len(steps), "^", ms=6, label=action, **style)  # type: ignore[arg-type]
    values = [value for points in lines.values() for _, value in points]
    if percent:
        axes.set_ylim(0, max([100, *values]))
    elif values and 0 < 10 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{'%' * percent}"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    if values or marks:
        axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=6,
            fontsize=8,
            frameon=False,
            borderaxespad=0,
            columnspacing=1,
        )
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri("image/svg+xml", svg.getvalue())
