"""A policy's pictures, as SVG: its chunks against the true actions, and the demo's arms in motion."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from raytrain_app.telemetry.report.charts import data_uri

_REACH_S = 3


def chunk_chart(chunks: Mapping[str, Any]) -> str:
    figure = Figure(figsize=(9.2, 2.1))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.2, top=0.88, wspace=0.22)
    true = np.array(chunks["true"], float)
    for column, (dimension, axes) in enumerate(
        zip(chunks["dimensions"], figure.subplots(1, true.shape[1], squeeze=False)[0], strict=True)
    ):
        axes.plot(chunks["frames"], true[:, column], color="#6b7280", lw=1.2)
        for chunk in chunks["predicted"]:
            values = np.array(chunk["actions"], float)[:, column]
            axes.plot(chunk["frames"], values, color="#d9730d", lw=1.5, marker="o", ms=3, markevery=[0])
        axes.set_title(f"dimension {int(dimension)}", fontsize=8)
        axes.set_xlabel("frame", fontsize=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri("image/svg+xml", svg.getvalue())


def animation(reaches: Sequence[Mapping[str, Any]]) -> str:
    """One reach after another, for ever. A goal is green if the arm ends on it."""
    poses = [
        " ".join(f"{x:.3f},{y:.3f}" for x, y in [(0, 0), *joints]) for each in reaches for joints in each["joints"]
    ]

    def changing(attribute: str, values: Sequence[str]) -> str:
        timing = f'dur="{_REACH_S * len(reaches)}s" calcMode="discrete" repeatCount="indefinite"'
        return f'<animate attributeName="{attribute}" values="{";".join(values)}" {timing}/>'

    xs, ys = ([f"{each['goal'][axis]:.3f}" for each in reaches] for axis in (0, 1))
    colours = ["#1e7d46" if each["reached"] else "#c0392b" for each in reaches]
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-1.1 -1.1 2.2 2.2"><g transform="scale(1 -1)">'
        '<circle r="1" fill="#f6f7f9"/><circle r="0.05" fill="#1f2937"/>'
        f'<circle r="0.06" cx="{xs[0]}" cy="{ys[0]}" fill="{colours[0]}">'
        f"{changing('cx', xs)}{changing('cy', ys)}{changing('fill', colours)}</circle>"
        f'<polyline points="{poses[0]}" fill="none" stroke="#2563a8" stroke-width="0.04" stroke-linecap="round" '
        f'stroke-linejoin="round">{changing("points", poses)}</polyline></g></svg>'
    )
    return data_uri("image/svg+xml", svg.encode())
