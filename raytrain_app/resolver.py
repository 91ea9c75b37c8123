"""Where a job, its task and its data meet. Nothing here needs Ray."""

import glob
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrain_app import demo
from raytrain_app.config.references import is_reference
from raytrain_app.config.schema import Job, Source
from raytrain_app.core.contract import Task, terms_and_metrics
from raytrain_app.core.spec import Chunks, DataSpec
from raytrain_app.data.formats.files import is_pattern
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.mixture import Mixture
from raytrain_app.data.plan import DataShard, TrainingPlan, ValidationPlan
from raytrain_app.data.prepare import DatasetPreparer, FilePreparer, ProgressFn
from raytrain_app.data.robot.statistics import format_ranges
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.stream import BatchStream
from raytrain_app.demo.dataset import demo_dataset
from raytrain_app.errors import JobError
from raytrain_app.export import find_export, read_meta
from raytrain_app.tasks import find_task
from raytrain_app.telemetry.stats import MetricSchema
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

_DEFAULT_STEPS = 1000
_MOST_VALIDATIONS = 20


@dataclass(frozen=True)
class ResolvedJob:
    """All that a worker needs. The user's own code is named in `job`, and imported where it runs."""

    job: Job  # resolved
    mixture: Mixture

    @property
    def steps(self) -> int:
        return self.job.train.steps or 0

    @property
    def training_rows(self) -> int:
        return sum(len(member.training) for member in self.mixture.sources)

    @property
    def weights(self) -> list[float]:
        sources = self.job.data.sources
        if all(source.weight is None for source in sources):
            return [len(member.training) for member in self.mixture.sources]
        return [0 if each.split == "validation" else 1.0 if each.weight is None else each.weight for each in sources]

    def metric_schema(self) -> MetricSchema:
        held_out = sum(len(member.validation) for member in self.mixture.sources)
        pairs = zip(self.mixture.sources, self.weights, strict=True)
        members = [(member, weight) for member, weight in pairs if weight]
        requested = {"source": _percent({member.name: weight for member, weight in members})}
        sources = defaultdict(list)
        for tag in ("embodiment", "mode"):
            shares: dict[str, float] = defaultdict(float)
            for member, weight in members:
                for label, rows in member.mix(tag).items():
                    shares[label] += weight * rows / len(member.training) * bool(label)
            requested[tag] = _percent(shares)
        if isinstance(self.mixture.layout, Chunks):
            requested["mode"] = _percent(self.mixture.layout.modes)
        for member in self.mixture.sources:
            for label in member.labels("embodiment"):
                sources[label].append(member.name)
        names, terms = self.mixture.spec.embodiments, terms_and_metrics(self.task())
        rows_of = {member.name: len(member.training) for member, _ in members}
        return MetricSchema(
            names,
            terms,
            self.job.train.batch_size,
            self.training_rows,
            held_out,
            rows_of,
            requested,
            dict(sources),
            self.mixture.spec.modes,
        )

    def task(self) -> Task:
        task_class, settings = find_task(self.job.task)
        return task_class(settings, self.mixture.spec)

    def training(self, share: DataShard, first: int) -> BatchStream:
        sizes = [len(member.training) for member in self.mixture.sources]
        plan = TrainingPlan(sizes, self.weights, self.job.train.batch_size, self.job.run.seed)
        return BatchStream(self.mixture, plan, share, first, self.steps)

    def validation(self, share: DataShard) -> BatchStream | None:
        plan = ValidationPlan([len(member.validation) for member in self.mixture.sources], self.job.train.batch_size)
        return BatchStream(self.mixture, plan, share, 0, plan.batches) if plan.batches else None


class JobResolver:
    """A job with its defaults filled in, checked as far as it can be before its rows are read."""

    def __init__(self, job: Job, trains: bool = True) -> None:
        self.job = job = job.model_copy(deep=True)
        task_class, settings = find_task(job.task)
        job.task = settings.model_dump(mode="json")
        job.optim.lr = job.optim.lr or task_class.default_lr(settings)
        job.run.storage = submission.durable_path(job.run.storage, "run.storage")
        job.run.init_from = job.run.init_from and submission.portable_path(Location.of(job.run.init_from))
        job.data.cache = job.data.cache and submission.durable_path(job.data.cache, "data.cache")
        self._cache = cache_of(job)
        self._layout = task_class.layout(settings)
        self._preparations = [self._open(position, source) for position, source in enumerate(job.data.sources)]
        self.bytes_to_read = sum(each.bytes_to_read for each in self._preparations)
        self._members: list[PreparedSource] = []
        names = [source.name for source in job.data.sources]
        if twice := next((name for position, name in enumerate(names) if name in names[:position]), None):
            raise JobError(f"data.sources: two sources are called {twice}. Give each its own `name`.")
        if trains and all(source.weight == 0 or source.split == "validation" for source in job.data.sources):
            raise JobError("data.sources: none is trained on. Give one `split: train` and a positive weight.")

    def _open(self, position: int, source: Source) -> FilePreparer | DatasetPreparer:
        try:
            if (
                is_reference(source.path)
                and not source.path.startswith(demo.PREFIX)
                and not os.path.exists(source.path)
            ):
                source.name = source.name or source.path.partition(":")[2]
                source.embodiment = source.embodiment or source.name
                return DatasetPreparer(source, self._layout, self._cache)
            if source.path.startswith(demo.PREFIX):
                location = demo_dataset(source.path, self._cache)
            else:
                location = Location.of(source.path)
                source.path = submission.portable_path(location)
            preparation = FilePreparer(source, location, self._layout, self._cache)
        except JobError as error:
            raise JobError(f"data.sources.{position}: {error}") from None
        except OSError as error:
            raise JobError(
                f"data.sources.{position}: {error}. Check its `path`, run.storage and your access."
            ) from None
        if is_pattern(location):
            while glob.has_magic(location.name):
                location = location.parent
        source.name = source.name or location.name
        source.embodiment = source.embodiment or preparation.embodiment or location.name
        return preparation

    def prepare(self, run: Executor, tell: ProgressFn = lambda progress: None) -> None:
        # An explicit validation source replaces the share that would be held out of the others.
        share = 0 if any(each.split == "validation" for each in self.job.data.sources) else self.job.data.validation
        self._members = self._members or [
            preparation.member(run, 1 if source.split == "validation" else share, tell)
            for source, preparation in zip(self.job.data.sources, self._preparations, strict=True)
        ]

    def identity(self) -> dict[str, Any]:
        """What may not change when a run resumes: the model, and which samples make up each step."""
        job = self.job
        identity = {f"task.{key}": value for key, value in job.task.items() if key not in ("model_args", "metrics")}
        identity["task.metrics"] = sorted(job.task.get("metrics") or ())
        identity |= {f"task.model_args.{key}": value for key, value in job.task["model_args"].items()}
        identity |= {"run.seed": job.run.seed, "train.batch_size": job.train.batch_size, "optim.name": job.optim.name}
        identity |= {"run.init_from": job.run.init_from, "data.validation": job.data.validation}
        for position, (source, member) in enumerate(zip(job.data.sources, self._members, strict=True)):
            content = f"{member.store.rows} rows with checksum {member.store.location.name[:12]}"
            facts: dict[str, Any] = {
                "content": content,
                "embodiment": member.labels("embodiment"),
                "weight": source.weight,
            }
            facts |= {"split": source.split, "stride": source.stride, "relative": source.relative}
            # Not their checksum, which another release of a codec may change.
            facts["cameras"] = [f"{key}: {store.total('present')} frames" for key, store in member.cameras.items()]
            identity |= {f"data.sources.{position}.{key}": value for key, value in facts.items()}
        return identity

    def assemble(self, resumed: DataSpec | None = None) -> ResolvedJob:
        """Call after `prepare`. A resumed run keeps the description of its data that it started with."""
        job, earlier = self.job, resumed
        if job.run.init_from and not resumed:
            try:
                meta = read_meta(find_export(Location.of(job.run.init_from)))
            except JobError as error:
                raise JobError(f"run.init_from: {error}") from None
            if meta["task"]["use"] == job.task["use"]:
                earlier = DataSpec.model_validate(meta["data"])
        resolved = ResolvedJob(job, Mixture(self._members, self._layout, earlier, adapt=not resumed))
        epoch = max(1, resolved.training_rows) / job.train.batch_size
        steps = job.train.steps or (
            math.ceil(round(job.train.epochs * epoch, 6)) if job.train.epochs else _DEFAULT_STEPS
        )
        job.train.steps, job.train.epochs = max(1, steps), None
        epochs_apart = math.ceil(steps / _MOST_VALIDATIONS / math.ceil(epoch))
        job.train.validate_every = job.train.validate_every or max(1, epochs_apart) * math.ceil(epoch)
        # Wrong references, arguments and names show here, without building the model.
        resolved.task().model_factory()
        terms_and_metrics(resolved.task())
        return resolved


def cache_of(job: Job) -> Location:
    return Location.of(job.data.cache) if job.data.cache else Location.of(job.run.storage) / ".cache"


def _percent(shares: Mapping[str, float]) -> dict[str, float]:
    total = sum(shares.values())
    return {name: 100 * share / total for name, share in shares.items() if share}


def describe(resolved: ResolvedJob) -> list[str]:
    """A line for each source."""
    lines = []
    for member, weight in zip(resolved.mixture.sources, resolved.weights, strict=True):
        held = f"{len(member.validation):,} held out" if len(member.validation) else "none held out"
        robot = resolved.mixture.spec.robots.get(member.embodiment)
        widths = ""
        if robot:
            relative = f" ({format_ranges(robot.relative)} relative)" if robot.relative else ""
            cameras = f", cameras {len(member.cameras)}" if member.cameras else ""
            widths = f"{member.embodiment}, state {robot.state.width}, action {robot.action.width}{relative}{cameras}; "
        share = weight / sum(resolved.weights)
        lines.append(
            f"{member.name}: {widths}{len(member.training):,} rows to train on, {held}; {share:.1%} of each batch"
        )
    return lines
