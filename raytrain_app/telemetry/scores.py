"""Formats the contents of eval.json as a table with notes, for the console and for the report."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.errors import format_list
from raytrain_app.telemetry.console import Console, format_number

FILE = "eval.json"
FORMAT_VERSION = 1
# A policy's table shows these metrics and no others, under these headings.
_POLICY_HEADINGS = {"action_error": "action error", "hold_error": "hold the state", "mean_action_error": "mean action"}
_BASELINES = {"hold_error": "holding the state", "mean_action_error": "the mean action"}


def format_table(results: Mapping[str, Any]) -> list[list[str]]:
    """Returns a row of headings, and then a row for each embodiment that has a score."""
    metrics = results["metrics"]
    closed_loop = results["closed_loop"]
    metric_names = _metric_names(results)
    headings = ["embodiment", "val loss"]
    headings += [_POLICY_HEADINGS.get(name, name) for name in metric_names]
    if closed_loop:
        headings.append("success")

    rows = [headings]
    for embodiment in results["embodiments"]:
        loss = metrics.get(f"val_stats_loss/{embodiment}")
        if loss is None and embodiment not in closed_loop:
            continue
        row = [embodiment, format_number(loss)]
        row += [format_number(metrics.get(f"val_stats_metric/{embodiment}_{name}")) for name in metric_names]
        if embodiment in closed_loop:
            row.append(f"{closed_loop[embodiment]['success']:.0%}")
        elif closed_loop:
            row.append("-")
        rows.append(row)
    return rows


def format_notes(results: Mapping[str, Any]) -> list[str]:
    """Returns the sentences that explain a policy's table."""
    notes = []
    error_ratio = results["metrics"].get("val/action_error_ratio")
    if error_ratio is not None:
        notes.append(
            "Errors are open-loop: the mean absolute error of held-out chunks, in raw units. "
            f"With robots weighed equally, the policy's is {error_ratio:.0%} of the better baseline's."
        )
    notes += _robot_notes(results)
    closed_loop_results = list(results["closed_loop"].values())
    if closed_loop_results:
        goals = closed_loop_results[0]["goals"]
        notes.append(f"Success is closed-loop: the share of {goals} unseen goals that the arm reached.")
    return notes


def _robot_notes(results: Mapping[str, Any]) -> list[str]:
    """Says what the means hide: a robot whose policy lost, and dimensions that outweigh the others."""
    notes = []
    for embodiment in results["embodiments"]:
        errors = {name: results["metrics"].get(f"val_stats_metric/{embodiment}_{name}") for name in _POLICY_HEADINGS}
        policy_error = errors.pop("action_error")
        if policy_error is None:
            continue
        unbeaten = [_BASELINES[name] for name, error in errors.items() if error is not None and error <= policy_error]
        if unbeaten:
            notes.append(f"On {embodiment}, the policy does not beat {' or '.join(unbeaten)}.")
        dimensions = results.get("dominant_dimensions", {}).get(embodiment)
        if dimensions:
            notes.append(
                f"The errors of {embodiment} say little about most of its action, because the values at "
                f"{format_list(dimensions)} vary far more than the rest."
            )
    return notes


def print_scores(results: Mapping[str, Any], console: Console) -> None:
    """Prints the table and its notes, or nothing if no embodiment has a score."""
    rows = format_table(results)
    if len(rows) < 2:
        return
    console.info(f"Scores of {results['export']}/, from step {results['step']:,}:")
    console.print_table(rows)
    for note in format_notes(results):
        console.info(note)


def _metric_names(results: Mapping[str, Any]) -> list[str]:
    """Returns the task's metrics that get a column. They are those with a value for at least one embodiment."""
    metrics = results["metrics"]
    names = []
    for key in metrics:
        name = key.removeprefix("val/")
        if any(f"val_stats_metric/{embodiment}_{name}" in metrics for embodiment in results["embodiments"]):
            names.append(name)
    if "action_error" in names:
        return list(_POLICY_HEADINGS)
    return names
