"""Checks a sweep and prepares its data before the first trial, so that a mistake costs seconds and not hours."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.core.selection import DEFAULT_MONITOR, best_key
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.prepare import ProgressFn
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.job.hook_checks import declared_metrics, wrong_mode_warning
from raytrain_app.job.policy_defaults import job_of_stored_sweep
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.job.sim_checks import sim_metrics
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.trial_log import TrialLog
from raytrain_app.tasks import find_task
from raytrain_app.telemetry.stats import comparable_keys
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

# Only these keys can change the prepared rows or the model, or have values that the resolver alone can judge.
_KEYS_TO_RESOLVE = (
    *("task.", "data.", "finetune.", "checkpoint.monitor", "train.early_stopping", "callbacks.", "evaluate."),
    *("optim.args", "optim.groups", "optim.name", "optim.min_lr"),
)


class JobVariant(NamedTuple):
    """The sweep's job with one probe value for the swept `key`. Every other swept key has its first value."""

    key: str
    job: Job


def _ignore_progress(text: str) -> None:
    pass


class Preflight:
    """Validates the job with each listed value and with both ends of each range, one key at a time.

    The constructor finds the mistakes that show without reading any rows, and `prepare` finds the others.
    """

    def __init__(self, sweep: Sweep, job: Mapping[str, Any]) -> None:
        # The first of these is the baseline, in which every swept key has its first value.
        self.variants: list[JobVariant] = []
        # `prepare` collects the warnings of the jobs that it resolves. The same one may come from several of them.
        self.warnings: list[str] = []
        # These say how the release of format version 1 treated the baseline differently.
        self.corrections: list[str] = []
        baseline_values = {key: dimension.probe_values()[0] for key, dimension in sweep.space.items()}
        typed_space = dict(sweep.space)
        for key, dimension in sweep.space.items():
            jobs = [_read_trial_job(job, baseline_values | {key: value}) for value in dimension.probe_values()]
            # The first job of every key is the baseline, which is needed only once.
            new_jobs = jobs[1:] if self.variants else jobs
            self.variants.extend(JobVariant(key, trial_job) for trial_job in new_jobs)
            if dimension.is_listed:
                typed_values = [_value_at(trial_job, key) for trial_job in jobs]
                typed_space[key] = replace_keys(dimension, {dimension.kind: typed_values})

        # Run this sweep, and not the one that was passed in. The sweep's schema cannot know the type of a listed
        # value. Here each has the type of its job key, so `no` in a list for `optim.clip_norm` has become None.
        self.sweep = replace_keys(sweep, {"space": typed_space})

        baseline, *others = self.variants
        self._baseline = baseline
        keys_to_resolve = (*_KEYS_TO_RESOLVE, "optim.lr") if baseline.job.optim.min_lr else _KEYS_TO_RESOLVE
        self._variants_to_prepare = [variant for variant in others if variant.key.startswith(keys_to_resolve)]
        resolvers = (JobResolver(variant.job) for variant in [baseline, *self._variants_to_prepare])
        self.bytes_to_read = max(resolver.bytes_to_read for resolver in resolvers)

    def prepare(self, executor: Executor, on_progress: ProgressFn = _ignore_progress) -> Fingerprint:
        """Prepares the data that the trials will use. Returns what must stay the same when the sweep resumes."""
        job_identity = self._prepare_baseline(executor, on_progress)
        for variant in self._variants_to_prepare:
            resolver = JobResolver(variant.job)
            resolver.prepare(executor, on_progress)
            try:
                resolved = resolver.resolve()
            except JobError as error:
                # The baseline has no such error, so this key's value is the cause.
                raise JobError(f"space.{variant.key}: {error}") from None
            require_metric(self.sweep.metric, resolved)
            self.warnings += resolved.warnings
        return job_identity | _sweep_identity(self.sweep)

    def _prepare_baseline(self, executor: Executor, on_progress: ProgressFn) -> Fingerprint:
        """Prepares the baseline's data. Returns the job's keys that must stay the same for trials to be comparable."""
        resolver = JobResolver(self._baseline.job)
        resolver.prepare(executor, on_progress)
        resolved = resolver.resolve()
        require_metric(self.sweep.metric, resolved)
        self.warnings += resolved.warnings
        self.warnings += _ranking_warnings(self.sweep, resolved.config)
        self.corrections = [note.text for note in resolved.notes if note.is_correction]
        run_length = Fingerprint({"train.steps": resolved.config.train.steps}, models=[])
        return resolver.identity() | resolver.settings() | run_length


def job_as_begun(sweep: Sweep, job: dict[str, Any]) -> dict[str, Any]:
    """Returns the job with the defaults that it had when the sweep began. A fault in either is reported later."""
    if sweep.name:
        with suppress(JobError, OSError):
            first_values = {key: dimension.probe_values()[0] for key, dimension in sweep.space.items()}
            storage = submission.durable_path(read_job(job, first_values).run.storage, "run.storage")
            return job_of_stored_sweep(job, TrialLog(Location.of(storage) / sweep.name).identity)
    return job


def require_metric(metric: str, resolved: ResolvedJob) -> None:
    """Raises JobError unless the job logs this metric and trials can be compared by it."""
    schema = resolved.metric_schema()
    available_metrics = [*comparable_keys(schema), *declared_metrics(resolved, schema), *sim_metrics(resolved)]
    if metric in available_metrics:
        return
    needs_validation = metric.startswith(("val", "best"))
    if metric.startswith("sim") and not resolved.config.evaluate.envs:
        advice = "It has no simulator: add one to evaluate.envs."
    elif needs_validation and "val/loss" not in available_metrics:
        advice = "Nothing is held out: raise data.validation."
    else:
        advice = suggest_nearest(metric, available_metrics)
    raise JobError(f"metric: the job does not report {metric}. {advice}")


def _ranking_warnings(sweep: Sweep, job: Job) -> Iterator[str]:
    """Yields the doubts about whether the winning trial will be the one that the user wants."""
    if warning := wrong_mode_warning(sweep.metric, sweep.mode, mode_key="mode", outcome="the worst trial would win"):
        yield f"The sweep's {warning}"
    checkpoint = job.checkpoint
    key = best_key(checkpoint.monitor)
    fix = f"To rank them by that, set the sweep's metric to {key} and its mode to {checkpoint.mode}."
    if checkpoint.monitor != DEFAULT_MONITOR and "metric" not in sweep.model_fields_set:
        yield f"Trials are ranked by their last {sweep.metric}, but best/ is chosen by {checkpoint.monitor}. {fix}"
    elif job.train.early_stopping and sweep.metric == checkpoint.monitor:
        yield (
            f"Trials are ranked by their last {sweep.metric}, and one that stops early has had a better one, which "
            f"its best/ holds. {fix}"
        )


def _read_trial_job(job: Mapping[str, Any], params: Mapping[str, Any]) -> Job:
    """Returns the job with a trial's values. Unlike `read_job`, it also validates and converts the task's keys."""
    try:
        trial_job = read_job(job, params)
        _, settings = find_task(trial_job.task)
    except JobError as error:
        raise JobError(f"space: {error}") from None
    # Keys that the job leaves out stay out, because the task may choose them from its model.
    return replace_keys(trial_job, {"task": settings.model_dump(mode="json", include=settings.model_fields_set)})


def _value_at(job: Job, key: str) -> Any:
    """Returns the JSON value of a dotted key."""
    value: Any = job.model_dump(mode="json")
    for part in key.split("."):
        index = int(part) if isinstance(value, list) else part
        value = value[index]
    return value


def _sweep_identity(sweep: Sweep) -> Fingerprint:
    """Returns the sweep's own keys that must stay the same. The user may add samples or run more trials at once."""
    values = sweep.model_dump(mode="json", exclude={"job", "name", "samples", "max_concurrent", "space"})
    # The order of the swept keys matters, because it decides the values of each trial.
    values["space"] = list(sweep.space)
    for key, dimension in sweep.space.items():
        values[f"space.{key}"] = {dimension.kind: dimension.values}
    return Fingerprint(values, models=[("", sweep)])
