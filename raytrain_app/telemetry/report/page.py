"""What the report says."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from raytrain_app.telemetry import scores
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.publisher import PICTURE
from raytrain_app.telemetry.report.charts import chart, data_uri
from raytrain_app.telemetry.report.history import History
from raytrain_app.telemetry.report.motion import animation, chunk_chart
from raytrain_app.telemetry.stats import with_prefix
from raytrain_app.telemetry.timing import PARTS

REPORT = "report.html"
_MOST_CHARTS = 24
_ENDINGS = {
    "finished": "finished",
    "failed": "failed after",
    "interrupted": "was stopped after",
    "running": "has taken",
}


def render(folder: Path, name: str) -> str:
    """`folder` holds a run's files. One without a summary is taken to be running."""
    progress, ended, job = Progress.load(folder), folder / "summary.json", folder / "config.yaml"
    summary = json.loads(ended.read_bytes()) if ended.exists() else progress.summary("running")
    history = History.read(folder, summary["steps"])
    latest = history.latest
    shares = with_prefix("train_stats_embodiment/", latest)
    robots = sorted(
        {*shares, *with_prefix("val_stats_loss/", latest)}, key=lambda robot: (-shares.get(robot, 0), robot)
    )

    def losses(train: str, validation: str, sources: list[Any], wide: bool) -> str:
        marks: dict[str, list[int]] = {}
        for (source, action), steps in sorted(history.marks.items(), key=lambda item: item[0][1]):
            if source in sources:
                marks.setdefault(action, []).extend(steps.values())
        return chart({"training": history.series(train), "validation": history.series(validation)}, marks, wide)

    ofu = {
        label: history.series(key)
        for label, key in (("OFU", "ofu/overall"), ("MFU", "train/mfu"), ("slowest GPU", "ofu/slowest"))
    }
    charts = {
        robot: losses(f"train_stats_loss/{robot}", f"val_stats_loss/{robot}", progress.sources.get(robot, []), False)
        for robot in (robots[:_MOST_CHARTS] if len(robots) > 1 else ())
    }
    ranks = sorted({int(key.partition("_")[0]) for key in with_prefix("time_rank/", latest)})
    scored = json.loads((folder / scores.FILE).read_bytes()) if (folder / scores.FILE).exists() else None
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["figure"] = lambda value, form="{:.4g}": "\N{EN DASH}" if value is None else form.format(value)
    return environment.get_template("page.html").render(
        name=name,
        summary=summary,
        outcome=_outcome(summary),
        latest=latest,
        robots=robots,
        overall=losses("train/loss", "val/loss", [None], True) if latest else None,
        charts=charts,
        scored=scored,
        scores=scores.table(scored) if scored else [],
        notes=scores.notes(scored) if scored else [],
        chunks={robot: chunk_chart(each) for robot, each in scored["chunks"].items()} if scored else {},
        reaches={robot: animation(each["reaches"]) for robot, each in scored["closed_loop"].items()} if scored else {},
        picture=data_uri("image/png", (folder / PICTURE).read_bytes()) if (folder / PICTURE).exists() else None,
        sources=with_prefix("train_stats_source_requested/", latest),
        modes=with_prefix("train_stats_mode/", latest),
        time={} if summary["goodput"] is None else {"steps_that_were_kept": summary["goodput"], **summary["badput"]},
        ranks={rank: [history.mean(f"time_rank/{rank}_{part}") for part in PARTS] for rank in ranks}
        or ({"all": [history.mean(f"time/{part}") for part in PARTS]} if "time/compute" in latest else {}),
        ofu=chart(ofu, {}, True, percent=True) if any(ofu.values()) else None,
        gpus=sorted((history.mean(f"ofu_gpu/{gpu}"), gpu) for gpu in with_prefix("ofu_gpu/", latest))[:16],
        incidents=history.incidents.most_common(),
        dropped=history.dropped.most_common(10),
        job=job.read_text(encoding="utf-8") if job.exists() else "",
    )


def _outcome(summary: Mapping[str, Any]) -> str:
    def counted(key: str, noun: str) -> str:
        return f"{summary[key] or 'no':{',' if summary[key] else ''}} {noun}{'s' * (summary[key] != 1)}"

    best = "" if summary["best/val_loss"] is None else f" at a best validation loss of {summary['best/val_loss']:.4g}"
    costs = counted("samples_dropped", "sample"), counted("steps_skipped", "step"), counted("restarts", "restart")
    ending = f"The run {_ENDINGS[summary['status']]} {counted('steps', 'step')}{best}"
    return ending + ", with {} dropped, {} skipped and {}.".format(*costs)
