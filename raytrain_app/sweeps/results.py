"""How a sweep ends: a leaderboard, a plot and `best.yaml`."""

import io
import json
from collections.abc import Mapping
from typing import Any

from raytrain_app.config import yamltext
from raytrain_app.config.jobfile import read_job
from raytrain_app.job.resolver import JobResolver
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.trial_log import TrialLog, TrialRecord

_MOST_ROWS = 20
_MOST_PANELS = 8
_STYLES = {"finished": ("#2563a8", "o"), "stopped": ("#9ca3af", "o"), "best": ("#d9730d", "*")}


def format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def leaderboard(sweep: Sweep, trial_log: TrialLog) -> list[list[str]]:
    rows = [["trial", sweep.metric, "steps", "status", *sweep.space]]
    for entry in trial_log.ranked(sweep.mode)[:_MOST_ROWS]:
        metric = "-" if entry.metric is None else format_value(float(entry.metric))
        rows.append([entry.trial, metric, f"{entry.steps:,}", entry.status, *map(format_value, entry.params.values())])
    return rows


def best_job(job: Mapping[str, Any], entry: TrialRecord) -> str:
    values = JobResolver(read_job(job, entry.params)).job.model_dump(mode="json")
    del values["run"]["name"]
    return yamltext.dump(values)


def plot(sweep: Sweep, trial_log: TrialLog) -> bytes:
    """The metric by step, and then by each key. A trial without a value is a cross on the top edge."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, NullFormatter

    ranked, keys = trial_log.ranked(sweep.mode), list(sweep.space)[:_MOST_PANELS]
    kinds = ["best" if not place and each.status == "finished" else each.status for place, each in enumerate(ranked)]
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        columns, rows = min(3, len(keys) + 1), len(keys) // 3 + 1
        figure = Figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
        curves, *panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flat
        values = []
        for entry, kind in reversed(list(zip(ranked, kinds, strict=True))):
            if points := trial_log.curve(entry, sweep.metric):
                values += [value for _, value in points]
                colour = _STYLES.get(kind, ("#c0392b",))[0]
                curves.plot(*zip(*points, strict=True), ".-", color=colour, lw=1.2, ms=4, label=kind)
            for key, axes in zip(keys, panels, strict=False):
                dimension, value = sweep.space[key], entry.params[key]
                x = dimension.values.index(value) if dimension.listed else value
                if kind in _STYLES and entry.metric is not None:
                    axes.plot(x, entry.metric, _STYLES[kind][1], color=_STYLES[kind][0], ms=12 if kind == "best" else 6)
                else:
                    axes.plot(x, 1, "x", color="#c0392b", transform=axes.get_xaxis_transform(), clip_on=False)
        for key, axes in zip(keys, panels, strict=False):
            dimension = sweep.space[key]
            axes.set_xlabel(key)
            if dimension.listed:
                axes.set_xticks(range(len(dimension.values)), [format_value(value)[:20] for value in dimension.values])
                axes.set_xlim(-0.5, len(dimension.values) - 0.5)
            elif dimension.loguniform:
                axes.set_xscale("log")
                axes.set_xlim(dimension.values[0] / 1.2, dimension.values[1] * 1.2)
                axes.xaxis.set(major_formatter=plain, minor_formatter=NullFormatter())
        for axes in panels[len(keys) :]:
            axes.set_visible(False)
        if values and 0 < 30 * min(values) < max(values):
            curves.set_yscale("log")
            curves.yaxis.set(major_formatter=plain, minor_formatter=NullFormatter())
        curves.set(xlabel="step", ylabel=sweep.metric)
        if legend := dict(zip(*curves.get_legend_handles_labels()[::-1], strict=True)):
            curves.legend(legend.values(), legend.keys(), frameon=False)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
