"""Formats the contents of eval.json as tables with notes, for the console and for the report."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.core.sim import wilson_interval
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
    metric_names = _metric_names(results)
    headings = ["embodiment", "val loss"]
    headings += [_POLICY_HEADINGS.get(name, name) for name in metric_names]

    rows = [headings]
    for embodiment in results["embodiments"]:
        loss = metrics.get(f"val_stats_loss/{embodiment}")
        if loss is None:
            continue
        row = [embodiment, format_number(loss)]
        row += [format_number(metrics.get(f"val_stats_metric/{embodiment}_{name}")) for name in metric_names]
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
    return notes + _robot_notes(results)


def format_closed_loop_table(results: Mapping[str, Any]) -> list[list[str]]:
    """Returns a row of headings, a row for each environment, and one for all of them if there are several."""
    counts = {}
    for name, entry in results["closed_loop"].items():
        # An earlier release stored only the rate and the number of episodes.
        successes = round((entry["success"] or 0) * entry["goals"])
        counts[name] = (successes, entry["goals"], len(entry.get("failed", ())))
    rows = [["environment", "success", "95% interval", "episodes", "failed"]]
    rows += [_closed_loop_row(name, *each) for name, each in counts.items()]
    if len(counts) > 1:
        rows.append(_closed_loop_row("all", *(sum(column) for column in zip(*counts.values(), strict=True))))
    has_failures = any(failed for _, _, failed in counts.values())
    return rows if has_failures else [row[:-1] for row in rows]


def format_closed_loop_notes(results: Mapping[str, Any]) -> list[str]:
    entries = results["closed_loop"].values()
    notes = ["Success is closed-loop: the share of simulated episodes in which the policy did its task."]
    if any(entry.get("failed") for entry in entries):
        notes.append(f"A failed episode could not be played to its end, and is no success. {FILE} has each cause.")
    return notes + results.get("clip_notes", []) if entries else []


def _closed_loop_row(name: str, successes: int, episodes: int, failed: int) -> list[str]:
    low, high = wilson_interval(successes, episodes)
    rates = [f"{successes / episodes:.1%}", f"{low:.1%} to {high:.1%}"] if failed < episodes else ["-", "-"]
    return [name, *rates, f"{episodes:,}", f"{failed:,}"]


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
    """Prints the tables and their notes, or nothing if there is no score."""
    rows = format_table(results)
    if len(rows) < 2 and not results["closed_loop"]:
        return
    console.info(f"Scores of {results['export']}/, from step {results['step']:,}:")
    console.print_table(rows)
    for note in format_notes(results):
        console.info(note)
    console.print_table(format_closed_loop_table(results))
    for note in format_closed_loop_notes(results):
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
