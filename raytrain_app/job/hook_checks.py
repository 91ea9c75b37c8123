"""Checks the callbacks and the monitored metric before any worker starts."""

import difflib
import math
from collections.abc import Iterator

from raytrain_app.config.references import import_object
from raytrain_app.core.callback import (
    HOOKS,
    class_of,
    find_callbacks,
    is_ray_callback,
    overrides,
    require_no_arguments,
)
from raytrain_app.core.logged import key_problem
from raytrain_app.core.notes import Note
from raytrain_app.core.selection import DEFAULT_MONITOR, usual_mode
from raytrain_app.core.sim import is_success_key
from raytrain_app.errors import JobError, format_list
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.telemetry.stats import MetricSchema, validation_keys

_MAX_NEAR_NAMES = 3
_NOTHING_HELD_OUT = "Raise data.validation, or add a source with `split: validation`."


def check_hooks(job: ResolvedJob) -> list[Note]:
    """Raises JobError for a callback that cannot be used, or a monitor that no validation would give."""
    schema = job.metric_schema()
    _check_ray_callbacks(job)
    _require_monitor(job, schema)
    return [Note(text) for text in (*_monitor_warnings(job, schema), *_callback_warnings(job, schema))]


def declared_metrics(job: ResolvedJob, schema: MetricSchema) -> list[str]:
    """Returns the keys that the callbacks promise to log at each validation."""
    keys = []
    for position, callback in enumerate(find_callbacks(job.config.callbacks)):
        subject = f"callbacks.{position}: {class_of(callback).__name__}.validation_metrics"
        if not isinstance(callback.validation_metrics, list | tuple):
            raise JobError(f'{subject} must be a list of keys, such as ["val/bleu"].')
        for key in callback.validation_metrics:
            problem = key_problem(key, schema.terms)
            if problem or not key.startswith("val/"):
                raise JobError(f"{subject} has {key!r}, but {problem or 'each must start with val/'}. Rename it.")
            keys.append(key)
    return keys if schema.validation_rows else []


def wrong_mode_warning(metric: str, mode: str, *, mode_key: str, outcome: str) -> str | None:
    """Returns a warning if the metric's name speaks against the mode. `outcome` says what would come of that."""
    right_mode = usual_mode(metric)
    if right_mode in (None, mode):
        return None
    direction = "higher" if right_mode == "max" else "lower"
    return f"{mode_key} is {mode}, but a {direction} {metric} is better, so {outcome}. Set {mode_key} to {right_mode}."


def _check_ray_callbacks(job: ResolvedJob) -> None:
    for position, reference in enumerate(job.config.ray_callbacks):
        key = f"ray_callbacks.{position}"
        callback = import_object(reference, key)
        if not is_ray_callback(callback):
            raise JobError(
                f"{key}: {reference} is not a ray.train.UserCallback. A raytrain_app.Callback goes under callbacks."
            )
        require_no_arguments(callback, key)


def _require_monitor(job: ResolvedJob, schema: MetricSchema) -> None:
    monitor = job.config.checkpoint.monitor
    if is_success_key(monitor):
        # `sim_checks` looks at this one.
        return
    keys = [*validation_keys(schema), *declared_metrics(job, schema)]
    if not schema.validation_rows:
        if monitor != DEFAULT_MONITOR:
            raise JobError(f"checkpoint.monitor: there is no {monitor}, since nothing is held out. {_NOTHING_HELD_OUT}")
        if job.config.train.early_stopping:
            raise JobError(f"train.early_stopping needs validations, and nothing is held out. {_NOTHING_HELD_OUT}")
    elif monitor not in keys:
        near_names = [key for key in keys if key == f"val/{monitor}"]
        near_names = near_names or difflib.get_close_matches(monitor, keys, n=_MAX_NEAR_NAMES)
        choices = f"Did you mean {' or '.join(near_names)}?" if near_names else f"It gives: {format_list(keys)}."
        raise JobError(
            f"checkpoint.monitor: this job's validation gives no {monitor}. {choices} "
            "A metric of your own must be in task.metrics, or in a callback's validation_metrics."
        )


def _monitor_warnings(job: ResolvedJob, schema: MetricSchema) -> Iterator[str]:
    checkpoint = job.config.checkpoint
    train = job.config.train
    if not schema.validation_rows and not is_success_key(checkpoint.monitor):
        if checkpoint.mode != "min":
            yield "checkpoint.mode has no effect, because nothing is held out. See data.validation."
        return
    outcome = "best/ would hold the worst model"
    if warning := wrong_mode_warning(checkpoint.monitor, checkpoint.mode, mode_key="checkpoint.mode", outcome=outcome):
        yield warning
    # The first validation sets the value to beat, and the last one ends the run in any case.
    validations = math.ceil(train.steps / train.validate_every)
    if train.early_stopping and train.early_stopping > validations - 2:
        noun = "validation" if validations == 1 else "validations"
        yield (
            f"train.early_stopping has no effect, because it is {train.early_stopping:,} and the run has only "
            f"{validations:,} {noun}. Lower it, or lower train.validate_every."
        )


def _callback_warnings(job: ResolvedJob, schema: MetricSchema) -> Iterator[str]:
    for callback in find_callbacks(job.config.callbacks):
        callback_class = class_of(callback)
        name = callback_class.__name__
        methods = [method for method in dir(callback_class) if callable(getattr(callback_class, method, None))]
        unknown_hooks = [method for method in methods if method.startswith("on_") and method not in HOOKS]
        if unknown_hooks:
            yield f"The run never calls {format_list(unknown_hooks)} of {name}. The hooks are {format_list(HOOKS)}."
        elif not any(overrides(callback, hook) for hook in HOOKS):
            yield f"The callback {name} has no effect, because it has none of the hooks {format_list(HOOKS)}."
        if overrides(callback, "on_validation_end") and not schema.validation_rows:
            yield f"{name}.on_validation_end is never called, because nothing is held out. See data.validation."
