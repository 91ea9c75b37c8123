"""What can be known of a sweep's trials before the first one starts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.prepare import ProgressFn
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.runfolder.record import training_settings
from raytrain_app.sweeps.file import Sweep
from raytrain_app.tasks import find_task
from raytrain_app.telemetry.stats import comparable_keys


class Preflight:
    """Tries each listed value and the ends of each range, one key at a time. Listed values get their key's type."""

    def __init__(self, sweep: Sweep, job: Mapping[str, Any]) -> None:
        self._sweep = sweep
        self.cases: list[tuple[str, Job]] = []  # the first has every key's first value
        first = {key: dimension.examples()[0] for key, dimension in sweep.space.items()}
        for key, dimension in sweep.space.items():
            for position, value in enumerate(dimension.examples()):
                with _blaming("space"):
                    case = read_job(job, first | {key: value})
                    _, settings = find_task(case.task)
                    case = replace_keys(case, {"task": settings.model_dump(mode="json")})
                if dimension.listed:
                    dimension.values[position] = _value_of(case, key)
                if position or not self.cases:
                    self.cases.append((key, case))
        self._distinct = [self.cases[0], *(each for each in self.cases[1:] if each[0].startswith(("task.", "data.")))]
        self.bytes_to_read = max(JobResolver(case).bytes_to_read for _, case in self._distinct)

    def prepare(self, run: Executor, tell: ProgressFn = lambda progress: None) -> Fingerprint:
        """Prepares the data that the trials will share. Returns what may not change when the sweep resumes."""
        sweep = self._sweep
        identity: Fingerprint | None = None
        for key, case in self._distinct:
            resolver = JobResolver(case)
            resolver.prepare(run, tell)
            with _blaming(f"space.{key}" if identity else ""):
                resolved = resolver.resolve()
            require_metric(sweep.metric, resolved)
            if identity is None:
                length = Fingerprint({"train.steps": resolved.config.train.steps}, models=[])
                identity = resolver.identity() | training_settings(resolver.job) | length
        assert identity is not None
        values = sweep.model_dump(mode="json", exclude={"job", "name", "samples", "max_concurrent", "space"})
        values["space"] = list(sweep.space)
        for key, dimension in sweep.space.items():
            values[f"space.{key}"] = {dimension.kind: dimension.values}
        return identity | Fingerprint(values, models=[("", sweep)])


def require_metric(metric: str, resolved: ResolvedJob) -> None:
    if metric not in (keys := comparable_keys(resolved.metric_schema())):
        unscored = metric.startswith(("val", "best")) and "val/loss" not in keys
        fix = "Nothing is held out: raise data.validation." if unscored else suggest_nearest(metric, keys)
        raise JobError(f"metric: the job does not report {metric}. {fix}")


def _value_of(job: Job, key: str) -> Any:
    value = job.model_dump(mode="json")
    for part in key.split("."):
        value = value[int(part)] if isinstance(value, list) else value[part]
    return value


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise JobError(f"{where}: {error}" if where else str(error)) from None
