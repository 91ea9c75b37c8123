"""Makes what a sweep shows when it ends: the leaderboard, `best.yaml` and the plot."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from raytrain_app.config import yamltext
from raytrain_app.config.jobfile import read_job
from raytrain_app.job.resolver import JobResolver
from raytrain_app.sweeps.file import Dimension, Sweep
from raytrain_app.sweeps.trial_log import TrialLog, TrialRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis


class _Style(NamedTuple):
    colour: str
    marker: str
    marker_size: int


class _LabelledTrial(NamedTuple):
    record: TrialRecord
    # This is "best" for the winning trial, and the status for any other.
    label: str


_MAX_LEADERBOARD_ROWS = 20
_MAX_PLOTTED_KEYS = 8
_MAX_COLUMNS = 3
_MAX_TICK_LABEL_LENGTH = 20
_PANEL_WIDTH_INCHES = 4.2
_PANEL_HEIGHT_INCHES = 3.4
# The metric gets a log scale if its largest value is more than this many times its smallest.
_LOG_SCALE_RATIO = 30
# The axis of a log-uniform key extends by this factor beyond each end of the range.
_LOG_AXIS_MARGIN = 1.2
_STYLE_BY_LABEL = {
    "finished": _Style(colour="#2563a8", marker="o", marker_size=6),
    "stopped": _Style(colour="#9ca3af", marker="o", marker_size=6),
    "best": _Style(colour="#d9730d", marker="*", marker_size=12),
}
_FAILURE_COLOUR = "#c0392b"


def format_value(value: Any) -> str:
    """Returns a metric or a swept value as short text."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):
        return value
    return json.dumps(value)


def leaderboard(sweep: Sweep, trial_log: TrialLog) -> list[list[str]]:
    """Returns a table of the best trials. Its first row holds the headings."""
    rows = [["trial", sweep.metric, "steps", "status", *sweep.space]]
    for record in trial_log.ranked(sweep.mode)[:_MAX_LEADERBOARD_ROWS]:
        metric = "-" if record.metric is None else format_value(float(record.metric))
        params = [format_value(value) for value in record.params.values()]
        rows.append([record.trial, metric, f"{record.steps:,}", record.status, *params])
    return rows


def best_job_yaml(job: Mapping[str, Any], record: TrialRecord) -> str:
    """Returns the trial's job as YAML. It has no `run.name`, so training it starts a new run."""
    trial_job = read_job(job, record.params)
    resolver = JobResolver(trial_job)
    values = resolver.job.model_dump(mode="json")
    if resolver.chooses_history:
        # The data will decide it again, as it did in the trial.
        del values["task"]["history"]
    del values["run"]["name"]
    return yamltext.dump(values)


def plot(sweep: Sweep, trial_log: TrialLog) -> bytes:
    """Returns a PNG. Its first panel shows the metric by step, and each other panel shows it by one swept key."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # The best trial is drawn last, so that it lies on top of the others.
    trials = _label_trials(trial_log.ranked(sweep.mode))[::-1]
    keys = list(sweep.space)[:_MAX_PLOTTED_KEYS]
    num_panels = 1 + len(keys)
    num_columns = min(_MAX_COLUMNS, num_panels)
    num_rows = math.ceil(num_panels / _MAX_COLUMNS)

    # Math text is off, because matplotlib would read a swept value that holds dollar signs as a formula.
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        size = (_PANEL_WIDTH_INCHES * num_columns, _PANEL_HEIGHT_INCHES * num_rows)
        figure = Figure(figsize=size, layout="constrained")
        curve_axes, *key_axes = figure.subplots(num_rows, num_columns, sharey=True, squeeze=False).flat
        for key, axes in zip(keys, key_axes, strict=False):
            _plot_metric_by_key(axes, trials, key=key, dimension=sweep.space[key])
        for unused_axes in key_axes[len(keys) :]:
            unused_axes.set_visible(False)
        _plot_metric_by_step(curve_axes, trials, trial_log=trial_log, metric=sweep.metric)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _label_trials(ranked: Sequence[TrialRecord]) -> list[_LabelledTrial]:
    trials = []
    for position, record in enumerate(ranked):
        is_best = position == 0 and record.status == "finished"
        trials.append(_LabelledTrial(record, label="best" if is_best else record.status))
    return trials


def _plot_metric_by_step(axes: "Axes", trials: Sequence[_LabelledTrial], trial_log: TrialLog, metric: str) -> None:
    all_values = []
    # The legend has one line for each label, however many trials have that label.
    line_by_label = {}
    for record, label in trials:
        curve = trial_log.curve(record, metric)
        if not curve:
            continue
        steps = [point.step for point in curve]
        values = [point.value for point in curve]
        colour = _STYLE_BY_LABEL[label].colour if label in _STYLE_BY_LABEL else _FAILURE_COLOUR
        (line,) = axes.plot(steps, values, ".-", color=colour, linewidth=1.2, markersize=4)
        line_by_label[label] = line
        all_values.extend(values)

    if all_values and 0 < _LOG_SCALE_RATIO * min(all_values) < max(all_values):
        axes.set_yscale("log")
        _use_plain_tick_labels(axes.yaxis)
    axes.set(xlabel="step", ylabel=metric)
    if line_by_label:
        axes.legend(line_by_label.values(), line_by_label.keys(), frameon=False)


def _plot_metric_by_key(axes: "Axes", trials: Sequence[_LabelledTrial], key: str, dimension: Dimension) -> None:
    for record, label in trials:
        value = record.params[key]
        x = dimension.values.index(value) if dimension.is_listed else value
        style = _STYLE_BY_LABEL.get(label)
        if style is not None and record.metric is not None:
            axes.plot(x, record.metric, style.marker, color=style.colour, markersize=style.marker_size)
        else:
            # A trial without a result is a cross on the top edge, which is at y = 1 under this transform.
            axes.plot(x, 1, "x", color=_FAILURE_COLOUR, transform=axes.get_xaxis_transform(), clip_on=False)

    axes.set_xlabel(key)
    if dimension.is_listed:
        tick_labels = [format_value(value)[:_MAX_TICK_LABEL_LENGTH] for value in dimension.values]
        axes.set_xticks(range(len(tick_labels)), tick_labels)
        axes.set_xlim(-0.5, len(tick_labels) - 0.5)
    elif dimension.loguniform:
        low, high = dimension.values
        axes.set_xscale("log")
        axes.set_xlim(low / _LOG_AXIS_MARGIN, high * _LOG_AXIS_MARGIN)
        _use_plain_tick_labels(axes.xaxis)


def _use_plain_tick_labels(axis: "Axis") -> None:
    """The default labels of a log axis are math text, which this plot has turned off."""
    from matplotlib.ticker import FuncFormatter, NullFormatter

    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
