"""Computes the values that the template page.html shows. Each section of the page has a function here."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from raytrain_app.config import yamltext
from raytrain_app.core.selection import DEFAULT_MONITOR, describe_choices
from raytrain_app.core.sim import SUCCESS_KEY
from raytrain_app.redaction import redact, remember_secrets
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.console import as_one_line
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.publisher import SAMPLES_IMAGE_FILE
from raytrain_app.telemetry.report.charts import data_uri, line_chart
from raytrain_app.telemetry.report.history import History
from raytrain_app.telemetry.report.incidents import incident_section
from raytrain_app.telemetry.report.policy_charts import chunk_chart, reach_animation, success_chart
from raytrain_app.telemetry.stats import Row, with_prefix
from raytrain_app.telemetry.timing import STEP_PARTS

REPORT_FILE = "report.html"
_MAX_EMBODIMENT_CHARTS = 24
_MAX_GPUS_LISTED = 16
# Each of these completes the sentence "The run ... 600 steps".
_VERBS_BY_STATUS = {
    "finished": "finished",
    "failed": "failed after",
    "interrupted": "was stopped after",
    "running": "has taken",
}

# Values for the template, by the names that it uses.
_Context = dict[str, Any]


def render(folder: Path, name: str) -> str:
    """Returns the HTML of the report on the run in `folder`. A run without summary.json is taken to be running."""
    progress = Progress.load(folder)
    summary_file = folder / "summary.json"
    summary = json.loads(summary_file.read_bytes()) if summary_file.exists() else progress.summary("running")
    steps = summary["steps"]
    monitor = summary["best"]["monitor"] if summary.get("best") else DEFAULT_MONITOR
    history = History.read(folder, steps, monitor)
    embodiments = _embodiments_by_size(history.latest)
    image_file = folder / SAMPLES_IMAGE_FILE
    job_file = folder / "config.yaml"
    results_file = folder / scores.FILE
    results = json.loads(results_file.read_bytes()) if results_file.exists() else None
    return _load_template().render(
        name=name,
        summary=summary,
        outcome=_describe_outcome(summary),
        choices=" ".join(describe_choices(summary)),
        **_monitor_section(history, monitor),
        # A summary of format version 1 has no warnings.
        warnings=[as_one_line(redact(warning)) for warning in summary.get("warnings", [])],
        latest=history.latest,
        has_source_losses=any(key.startswith("val_stats_source_loss/") for key in history.latest),
        embodiments=embodiments,
        **_score_sections(results),
        **_closed_loop_section(results, history),
        **_loss_section(history, embodiments, progress.sources),
        samples_image=data_uri("image/png", image_file.read_bytes()) if image_file.exists() else None,
        requested_by_source=with_prefix("train_stats_source_requested/", history.latest),
        percentage_by_mode=with_prefix("train_stats_mode/", history.latest),
        **_time_section(history, summary),
        **_gpu_section(history),
        **incident_section(history),
        job_yaml=_without_secrets(job_file) if job_file.exists() else "",
    )


def _without_secrets(job_file: Path) -> str:
    text = job_file.read_text(encoding="utf-8")
    remember_secrets(yamltext.parse(text, origin=job_file.name))
    return redact(text)


def _load_template() -> jinja2.Template:
    # Names come from the user's data, so everything is escaped.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["number"] = _format_number
    return environment.get_template("page.html")


def _format_number(value: float | None, pattern: str = "{:.4g}") -> str:
    return "\N{EN DASH}" if value is None else pattern.format(value)


def _embodiments_by_size(latest: Row) -> list[str]:
    """Returns the embodiments that were trained on or validated, starting with the one that had the most samples."""
    percentages = with_prefix("train_stats_embodiment/", latest)
    embodiments = percentages.keys() | with_prefix("val_stats_loss/", latest).keys()
    return sorted(embodiments, key=lambda embodiment: (-percentages.get(embodiment, 0), embodiment))


def _describe_outcome(summary: Mapping[str, Any]) -> str:
    """Returns the sentence with which the page begins."""
    sentence = f"The run {_VERBS_BY_STATUS[summary['status']]} {_format_count(summary['steps'], 'step')}"
    # If another metric has chosen `best/`, the lowest loss is not that model's.
    is_chosen_by_loss = not summary.get("best") or summary["best"]["val_loss"] == summary["best/val_loss"]
    if summary["best/val_loss"] is not None and is_chosen_by_loss:
        sentence += f" at a best validation loss of {summary['best/val_loss']:.4g}"
    dropped = _format_count(summary["samples_dropped"], "sample")
    skipped = _format_count(summary["steps_skipped"], "step")
    restarts = _format_count(summary["restarts"], "restart")
    outcome = f"{sentence}, with {dropped} dropped, {skipped} skipped and {restarts}."
    if summary.get("rollbacks"):
        rollbacks = _format_count(summary["rollbacks"], "rollback")
        outcome += f" Its model diverged, which took {rollbacks}. The figures leave out the steps that were undone."
    return outcome


def _format_count(count: int, noun: str) -> str:
    """Returns, for example, "no steps", "1 step" or "1,200 steps"."""
    if not count:
        return f"no {noun}s"
    if count == 1:
        return f"{count} {noun}"
    return f"{count:,} {noun}s"


def _score_sections(results: Mapping[str, Any] | None) -> _Context:
    """Returns the open-loop part of eval.json: the scores and the predicted chunks."""
    if not results:
        return {"results": None, "score_rows": [], "score_notes": [], "chunk_charts": {}}
    return {
        "results": results,
        "score_rows": scores.format_table(results),
        "score_notes": scores.format_notes(results),
        "chunk_charts": {embodiment: chunk_chart(chunks) for embodiment, chunks in results["chunks"].items()},
    }


def _closed_loop_section(results: Mapping[str, Any] | None, history: History) -> _Context:
    """Returns the table of success rates, the episodes in motion, and a chart if several steps have been scored."""
    results = results or {"closed_loop": {}}
    entries = results["closed_loop"]
    clips = []
    for name, entry in entries.items():
        for clip in entry.get("clips", ()):
            caption = f"{name}, seed {clip['seed']}: {'success' if clip['success'] else 'no success'}"
            clips.append((caption, data_uri("image/webp", base64.b64decode(clip["webp"]))))
    low, rates, high = (
        [(step, 100 * rate) for step, rate in history.series(SUCCESS_KEY + suffix)] for suffix in ("_low", "", "_high")
    )
    return {
        "closed_loop_rows": scores.format_closed_loop_table(results),
        "closed_loop_notes": scores.format_closed_loop_notes(results),
        "animations": {name: reach_animation(entry["reaches"]) for name, entry in entries.items() if entry["reaches"]},
        "clips": clips,
        "success_chart": success_chart(rates, low, high) if len(rates) > 1 else None,
    }


def _loss_section(history: History, embodiments: list[str], sources_by_embodiment: Mapping[str, list[str]]) -> _Context:
    """Returns a chart of the whole run's loss, if it has any metrics, and one for each of the largest embodiments."""
    loss_chart = None
    if history.latest:
        lines = {"training": history.series("train/loss"), "validation": history.series("val/loss")}
        loss_chart = line_chart(lines, history.incident_steps(), is_wide=True)

    embodiment_charts = {}
    # The chart of a single embodiment would only repeat that of the whole run.
    if len(embodiments) > 1:
        for embodiment in embodiments[:_MAX_EMBODIMENT_CHARTS]:
            lines = {
                "training": history.series(f"train_stats_loss/{embodiment}"),
                "validation": history.series(f"val_stats_loss/{embodiment}"),
            }
            incident_steps = history.incident_steps(sources_by_embodiment.get(embodiment, []))
            embodiment_charts[embodiment] = line_chart(lines, incident_steps, is_wide=False)
    return {"loss_chart": loss_chart, "embodiment_charts": embodiment_charts}


def _monitor_section(history: History, monitor: str) -> _Context:
    """Returns a chart of the metric that has chosen `best/`, unless another chart shows it."""
    points = [] if monitor in (DEFAULT_MONITOR, SUCCESS_KEY) else history.series(monitor)
    chart = line_chart({"validation": points}, incident_steps={}, is_wide=True) if points else None
    return {"monitor": monitor, "monitor_chart": chart}


def _time_section(history: History, summary: Mapping[str, Any]) -> _Context:
    """Returns the fractions of wall time by cause, and each rank's percentages of step time by part."""
    wall_time_fractions = {}
    if summary["goodput"] is not None:
        wall_time_fractions = {"steps_that_were_kept": summary["goodput"], **summary["badput"]}

    ranks = set()
    for key in with_prefix("time_rank/", history.latest):
        rank_text, _, _ = key.partition("_")
        ranks.add(int(rank_text))
    step_time_by_rank = {}
    for rank in sorted(ranks):
        step_time_by_rank[str(rank)] = [history.mean(f"time_rank/{rank}_{part}") for part in STEP_PARTS]
    # A run with many ranks logs only their mean.
    if not ranks and "time/compute" in history.latest:
        step_time_by_rank["all"] = [history.mean(f"time/{part}") for part in STEP_PARTS]
    return {"wall_time_fractions": wall_time_fractions, "step_time_by_rank": step_time_by_rank}


def _gpu_section(history: History) -> _Context:
    """Returns a chart of OFU and MFU, if either was measured, and the GPUs with the lowest mean OFU."""
    lines = {
        "OFU": history.series("ofu/overall"),
        "MFU": history.series("train/mfu"),
        "slowest GPU": history.series("ofu/slowest"),
    }
    utilisation_chart = None
    if any(lines.values()):
        utilisation_chart = line_chart(lines, incident_steps={}, is_wide=True, is_percentage=True)
    gpu_means = [(history.mean(f"ofu_gpu/{gpu}"), gpu) for gpu in with_prefix("ofu_gpu/", history.latest)]
    return {"utilisation_chart": utilisation_chart, "slowest_gpus": sorted(gpu_means)[:_MAX_GPUS_LISTED]}
