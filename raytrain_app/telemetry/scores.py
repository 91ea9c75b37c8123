"""`eval.json` as a table."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.telemetry.console import Console, number

FILE = "eval.json"
FORMAT_VERSION = 1
_HEADINGS = {"action_error": "action error", "hold_error": "hold the state", "mean_action_error": "mean action"}


def table(results: Mapping[str, Any]) -> list[list[str]]:
    metrics, driven = results["metrics"], results["closed_loop"]
    names = [
        key[4:]
        for key in metrics
        if any(f"val_stats_metric/{robot}_{key[4:]}" in metrics for robot in results["embodiments"])
    ]
    names = [*_HEADINGS] if "action_error" in names else names
    rows = [["embodiment", "val loss", *(_HEADINGS.get(name, name) for name in names), *["success"] * bool(driven)]]
    for robot in results["embodiments"]:
        if (loss := metrics.get(f"val_stats_loss/{robot}")) is not None or robot in driven:
            values = [loss, *(metrics.get(f"val_stats_metric/{robot}_{name}") for name in names)]
            success = f"{driven[robot]['success']:.0%}" if robot in driven else "-"
            rows.append([robot, *map(number, values), *[success] * bool(driven)])
    return rows


def notes(results: Mapping[str, Any]) -> list[str]:
    lines = []
    if (ratio := results["metrics"].get("val/action_error_ratio")) is not None:
        lines.append(
            "Errors are open-loop: the mean absolute error of held-out chunks, in raw units. "
            f"With robots weighed equally, the policy's is {ratio:.0%} of the better baseline's."
        )
    if driven := list(results["closed_loop"].values()):
        lines.append(f"Success is closed-loop: the share of {driven[0]['goals']} unseen goals that the arm reached.")
    return lines


def show(results: Mapping[str, Any], console: Console) -> None:
    if (rows := table(results))[1:]:
        console.info(f"Scores of {results['export']}/, from step {results['step']:,}:")
        console.table(rows)
        for line in notes(results):
            console.info(line)
