"""Takes the ranks through the stages of a dry run, and tells the user what they found."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from raytrain_app.commands.dry_run import stages
from raytrain_app.commands.dry_run.batches import DryRunBatches
from raytrain_app.commands.dry_run.estimate import describe_memory, require_room_here
from raytrain_app.commands.dry_run.placement import Placement, free_host_bytes, place_ranks, usable_gpus
from raytrain_app.commands.dry_run.ranks import Ranks
from raytrain_app.core.crashes import CrashFindings
from raytrain_app.core.metrics import Attempt, Incident, RankMetrics
from raytrain_app.engine.state_size import format_bytes
from raytrain_app.errors import JobError
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.utils.storage import Location

# As in a real run, the first build of the model gets at least this long, because it may be a download.
_START_UP_TIMEOUT_S = 900.0
# The later stages build, save and load the model. They get `scaling.hang_timeout_s`, plus this many seconds and this
# many times as long as the first build took.
_EXTRA_TIMEOUT_S = 5.0
_EXTRA_BUILDS = 3
# A model that takes longer than this to build without weights is measured with them.
_PREVIEW_TIMEOUT_S = 120.0
# The weights of a larger model are deferred while it is measured.
_LARGE_WEIGHT_BYTES = 2**30


class StoredRun(NamedTuple):
    """A run that the job would resume from a checkpoint."""

    folder: Location
    id: str


class TooLargeToTry(Exception):
    """The job may fit its workers, but its state does not fit this machine. The message gives the sizes."""


def preview_job(job: ResolvedJob, spare_rank: Ranks) -> stages.Measurement | None:
    """Measures the job's model without its weights, if that can be done. The real build reports any failure."""
    with suppress(JobError):
        gpus = usable_gpus(job.config)
        (measurement,) = spare_rank.call(stages.preview, job, gpus, world_size=1, timeout_s=_PREVIEW_TIMEOUT_S)
        if measurement.size is not None:
            return measurement
    return None


class DryRunDriver:
    """The constructor has the model built once, to choose the ranks. `run` does the rest. Both raise JobError.

    The constructor raises TooLargeToTry if the dry run cannot take place here.
    """

    def __init__(
        self,
        job: ResolvedJob,
        ranks: Ranks,
        console: Console,
        stored_run: StoredRun | None,
        *,
        is_finished: bool,
        crashes: CrashFindings,
        preview: stages.Measurement | None,
        is_for_other_gpus: bool,
    ) -> None:
        self._job = job
        self._is_for_other_gpus = is_for_other_gpus
        self._ranks = ranks
        ranks.source_names = job.mixture.spec.sources
        self._console = console
        self._stored_run = stored_run
        gpus = usable_gpus(job.config)
        hang_timeout_s = job.config.scaling.hang_timeout_s
        self._start_up_timeout_s = max(_START_UP_TIMEOUT_S, hang_timeout_s)

        may_be_large = True
        if preview is not None and preview.size is not None:
            self._describe_memory(preview)
            self._place(preview)
            may_be_large = preview.size.weight_bytes > _LARGE_WEIGHT_BYTES

        started_at = time.monotonic()
        measurement, *_ = ranks.call(
            stages.measure, job, gpus, may_be_large, world_size=len(ranks), timeout_s=self._start_up_timeout_s
        )
        self._timeout_s = hang_timeout_s + _EXTRA_TIMEOUT_S + _EXTRA_BUILDS * (time.monotonic() - started_at)
        for line in measurement.group_lines:
            console.info(line)
        if preview is None:
            self._describe_memory(measurement)
        self._placement = self._place(measurement)
        self._dry_run = stages.DryRun(
            job=job,
            batches=DryRunBatches(job, self._placement.world_size, gpus),
            placement=self._placement,
            folder=ranks.folder / "run",
            has_stored_checkpoint=stored_run is not None,
            has_begun=stored_run is not None or is_finished,
            crashes=crashes,
        )
        self._dry_run.folder.mkdir()
        self._schema = job.metric_schema()
        self._publisher = Publisher(self._dry_run.folder, self._schema, on_row=lambda row: None)
        self._attempt = Attempt(id="dry run", step=0, world_size=self._placement.world_size, seconds=0, description="")
        self._metrics: list[RankMetrics] = []

    def run(self) -> None:
        dry_run = self._dry_run
        self._call(stages.join_group, self._placement)
        if self._stored_run is not None:
            for warning in self._call(stages.load_stored_run, dry_run, *self._stored_run):
                self._console.warn_once(warning)
        num_parameters = self._call(stages.train_to_checkpoint, dry_run)
        self._describe_first_step(num_parameters)
        mismatch, why_not_compared = self._call(stages.resume_and_export, dry_run)
        if mismatch and not dry_run.has_begun:
            raise JobError(mismatch)
        if mismatch:
            self._console.warn_once(mismatch)
        self._require_later_update()
        (warning,) = self._ranks.call(stages.score_export, dry_run, world_size=1, timeout_s=self._start_up_timeout_s)
        if warning:
            self._console.warn_once(warning)
        self._describe_outcome(why_not_compared)

    def _describe_memory(self, measurement: stages.Measurement) -> None:
        if measurement.size is not None:
            config = self._job.config
            for line in describe_memory(measurement.size, config, usable_gpus(config)):
                self._console.info(line)

    def _place(self, measurement: stages.Measurement) -> Placement:
        """Chooses the ranks, or raises if the state fits neither the job's workers nor this machine."""
        config = self._job.config
        gpus = usable_gpus(config)
        size = measurement.size
        room = measurement.room
        if size is None:
            return Placement(("cpu",))
        if not self._is_for_other_gpus:
            require_room_here(size, config, room, gpus)
        placement = place_ranks(
            config, size, gpus=gpus, free_gpu_bytes=measurement.free_gpu_bytes, free_host_bytes=free_host_bytes()
        )
        needed_bytes = size.peak_bytes(config.scaling.shard, placement.world_size)
        if not gpus:
            needed_bytes += size.checkpoint_bytes(has_base=config.finetune.is_active) // placement.world_size
        if room is not None and needed_bytes > room.capacity:
            raise TooLargeToTry(
                f"a rank here would need {format_bytes(needed_bytes)}, and {room.owner} has "
                f"{format_bytes(room.capacity)}"
            )
        return placement

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function in all ranks, and returns rank 0's result."""
        results = self._ranks.call(
            function,
            *arguments,
            world_size=self._placement.world_size,
            timeout_s=self._timeout_s,
            on_metrics=self._record_metrics,
        )
        return results[0]

    def _record_metrics(self, metrics: RankMetrics) -> None:
        """Publishes the metrics as the monitor does, and shows the warnings. Raises if the first step was skipped."""
        self._metrics.append(metrics)
        # The times of a few steps on a shared machine say nothing about stragglers, and without them none is named.
        metrics.seconds = {}
        if metrics.step > self._dry_run.batches.checkpoint_step:
            # The steps before the resume have given the model's warnings. One step is too few to judge it again.
            metrics.warnings = []
        if self._placement.shares_gpu:
            # A real worker has a GPU to itself, so it may not have to split these batches.
            metrics.incidents = [incident for incident in metrics.incidents if not _is_retried_oom(incident)]
        self._publisher.record_metrics(self._attempt, [metrics])
        self._publisher.publish()
        self._console.show_messages(message for message in self._publisher.take_messages() if message.is_warning)

        first_steps = [metrics for metrics in self._metrics if metrics.step == 1]
        has_all_ranks = len({metrics.rank for metrics in first_steps}) == self._placement.world_size
        if has_all_ranks and any(metrics.counts.get("guard/steps_skipped") for metrics in first_steps):
            cause, detail = _explain_skip(first_steps)
            raise JobError(f"The first step was skipped, for {cause}. Check the data and the model. {detail}")

    def _require_later_update(self) -> None:
        later_steps = [metrics for metrics in self._metrics if metrics.step > 1]
        skipped_steps = max(metrics.counts.get("guard/steps_skipped", 0) for metrics in later_steps)
        if skipped_steps == self._dry_run.batches.last_step - 1:
            cause, detail = _explain_skip(later_steps)
            raise JobError(
                f"Every step after the first was skipped, for {cause}. Lower optim.lr, or check the model. {detail}"
            )

    def _describe_first_step(self, num_parameters: int) -> None:
        sums = next(metrics.train for metrics in self._metrics if metrics.rank == 0 and metrics.train is not None)
        loss = sums.loss(self._schema.terms)
        loss_text = "no tokens" if loss is None else f"loss {loss:.4g}"
        self._console.info(
            f"One step of {self._dry_run.batches.first_shard_size} samples ran on {self._placement.devices[0]}, "
            f"with {num_parameters:,} parameters: {loss_text}."
        )

    def _describe_outcome(self, why_not_compared: str) -> None:
        console = self._console
        batches = self._dry_run.batches
        workers = "1 worker" if self._placement.world_size == 1 else f"{self._placement.world_size} workers"
        if self._placement.world_size > 1 and self._job.config.scaling.shard != "none":
            workers += f", with `shard: {self._job.config.scaling.shard}`"
        validation = "validation, " if batches.validates else ""
        console.info(f"{batches.last_step} steps, {validation}a checkpoint, a resume and the export ran on {workers}.")
        if self._placement.why_one_rank:
            console.info(f"Not tried: several workers, because {self._placement.why_one_rank}.")
        if why_not_compared:
            console.info(f"Not tried: comparing the export with the trained model, because {why_not_compared}.")


def _is_retried_oom(incident: Incident) -> bool:
    return incident.kind == "oom" and incident.action == "retried"


def _explain_skip(rank_metrics: list[RankMetrics]) -> tuple[str, str]:
    """Returns the kind of fault for which these steps were skipped, and the guard's detail about it."""
    incidents = [incident for metrics in rank_metrics for incident in metrics.incidents if incident.action == "skipped"]
    if not incidents:
        return "a fault", ""
    return incidents[0].kind, incidents[0].detail
