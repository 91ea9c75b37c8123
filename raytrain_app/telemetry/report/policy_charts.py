"""Draws a policy's results as SVG: its action chunks, its success by step, and the demo's arms in motion."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from raytrain_app.telemetry.report.charts import BLUE, FONT_SIZE, GREY, ORANGE, RED, data_uri, figure_uri, style_axes

_SECONDS_PER_REACH = 3
_GREEN = "#1e7d46"
_Points = Sequence[tuple[float, float]]


def chunk_chart(chunks: Mapping[str, Any]) -> str:
    """Draws one embodiment's entry of `chunks` in eval.json, with a panel for each action dimension."""
    true_actions = np.array(chunks["true"], dtype=float)
    figure = Figure(figsize=(9.2, 2.1))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.2, top=0.88, wspace=0.22)
    (panels,) = figure.subplots(nrows=1, ncols=true_actions.shape[1], squeeze=False)
    for column, (dimension, axes) in enumerate(zip(chunks["dimensions"], panels, strict=True)):
        axes.plot(chunks["frames"], true_actions[:, column], color=GREY, linewidth=1.2)
        for chunk in chunks["predicted"]:
            actions = np.array(chunk["actions"], dtype=float)[:, column]
            # A dot marks the frame at which the chunk starts.
            axes.plot(chunk["frames"], actions, color=ORANGE, linewidth=1.5, marker="o", markersize=3, markevery=[0])
        axes.set_title(f"dimension {int(dimension)}", fontsize=FONT_SIZE)
        style_axes(axes, x_label="frame")
    return figure_uri(figure)


def success_chart(rates: _Points, low: _Points, high: _Points) -> str:
    """Draws the percentage of episodes that succeeded by step, within its confidence interval."""
    steps, percentages = zip(*rates, strict=True)
    figure = Figure(figsize=(9.2, 2.4))
    figure.subplots_adjust(left=0.065, right=0.97, bottom=0.2, top=0.95)
    axes = figure.subplots()
    if len(low) == len(high) == len(rates):
        axes.fill_between(steps, [y for _, y in low], [y for _, y in high], color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(steps, percentages, "o-", color=BLUE, linewidth=1.3, markersize=3, clip_on=False)
    axes.set_ylim(0, 100)
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.grid(alpha=0.2)
    style_axes(axes, x_label="step")
    return figure_uri(figure)


def reach_animation(reaches: Sequence[Mapping[str, Any]]) -> str:
    """Animates an arm's reaches one after another, in a loop. A goal is green if the arm ends on it, and red if not."""
    poses = [_polyline_points(joints) for reach in reaches for joints in reach["joints"]]
    goals = [reach["goal"] for reach in reaches]
    goal_xs = [f"{x:.3f}" for x, _ in goals]
    goal_ys = [f"{y:.3f}" for _, y in goals]
    goal_colours = [_GREEN if reach["reached"] else RED for reach in reaches]

    def animate(attribute: str, values: Sequence[str]) -> str:
        timing = f'dur="{_SECONDS_PER_REACH * len(reaches)}s" calcMode="discrete" repeatCount="indefinite"'
        return f'<animate attributeName="{attribute}" values="{";".join(values)}" {timing}/>'

    workspace = '<circle r="1" fill="#f6f7f9"/>'
    base = '<circle r="0.05" fill="#1f2937"/>'
    goal = (
        f'<circle r="0.06" cx="{goal_xs[0]}" cy="{goal_ys[0]}" fill="{goal_colours[0]}">'
        f"{animate('cx', goal_xs)}{animate('cy', goal_ys)}{animate('fill', goal_colours)}</circle>"
    )
    arm = (
        f'<polyline points="{poses[0]}" fill="none" stroke="{BLUE}" stroke-width="0.04" stroke-linecap="round" '
        f'stroke-linejoin="round">{animate("points", poses)}</polyline>'
    )
    # SVG's y axis points down, so the drawing is flipped.
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-1.1 -1.1 2.2 2.2">'
        f'<g transform="scale(1 -1)">{workspace}{base}{goal}{arm}</g></svg>'
    )
    return data_uri("image/svg+xml", svg.encode())


def _polyline_points(joints: Sequence[Sequence[float]]) -> str:
    """Returns one pose in SVG's syntax. It starts at the arm's base, which is the origin."""
    return " ".join(f"{x:.3f},{y:.3f}" for x, y in [(0, 0), *joints])
