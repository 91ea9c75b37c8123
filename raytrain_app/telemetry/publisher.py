"""Collects every rank's metrics and publishes each step once, even if the workers or the monitor restart.

A step is published when the metrics of all ranks have arrived, or when it is clear that the missing ones never will.
Its row goes to metrics.jsonl, its incidents go to incidents.jsonl, and what the user should know is queued for the
driver's console. When the workers restart from a checkpoint, both files are rolled back to the checkpoint's step.
Warnings are kept in the run's `Progress`.
"""

import io
import math
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from raytrain_app.core.metrics import Attempt, Incident, RankMetrics
from raytrain_app.core.selection import Best
from raytrain_app.redaction import redact
from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.late_scores import merge_scores
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.stats import MetricSchema, Row, reduce_metrics
from raytrain_app.telemetry.timing import RankTimings
from raytrain_app.utils.storage import Location

METRICS_FILE = "metrics.jsonl"
INCIDENTS_FILE = "incidents.jsonl"
SAMPLES_IMAGE_FILE = "samples.png"
# These kinds befall the whole run and not a step, so they stay in the file when their step is undone.
RUN_INCIDENT_KINDS = ("worker_lost", "storage", "diverged")
_MAX_MESSAGES = 1000
# The console gets this many incidents of a kind. After that it gets only the 10th, the 100th and so on.
_INCIDENTS_ALWAYS_SHOWN = 3


class Message(NamedTuple):
    """A line for the driver's console."""

    text: str
    is_warning: bool
    # A publisher that replaces a dead one repeats its warnings. The console shows these only the first time.
    is_shown_once: bool = False


def read_metrics(run: Location) -> Iterator[Row]:
    """Yields the rows of metrics.jsonl in a run's folder, which may be remote."""
    if (run / METRICS_FILE).is_file():
        with (run / METRICS_FILE).open() as file:
            yield from jsonl.parse(io.BufferedReader(file))


class Publisher:
    """Writes the metrics and incidents in `folder`, and continues from the progress that is stored there.

    `on_row` is called with each row that is written. `extra_metrics` takes all ranks' metrics of a step, and returns
    more entries for that step's row.
    """

    def __init__(
        self,
        folder: Path,
        schema: MetricSchema,
        on_row: Callable[[Row], None],
        extra_metrics: Callable[[Sequence[RankMetrics]], Row] = lambda rank_metrics: {},
    ) -> None:
        # A new id tells the workers that the monitor has restarted, and needs their unpublished metrics again.
        self.incarnation = uuid.uuid4().hex
        self.progress = Progress.load(folder)
        self.progress.sources = dict(schema.sources)
        self.messages: deque[Message] = deque(maxlen=_MAX_MESSAGES)
        # The step of the image in samples.png, if this publisher has written one.
        self.samples_image_step: int | None = None
        # Why the last call of `publish` could not write, if it could not.
        self.write_error: OSError | None = None
        self._folder = folder
        self._schema = schema
        self._on_row = on_row
        self._extra_metrics = extra_metrics
        self._timings = RankTimings()
        # The metrics that are not published yet, by step, and then by generation and rank.
        self._pending: dict[int, dict[tuple[int, int], RankMetrics]] = {}
        # The newest generation of workers that this publisher has heard from.
        self._generation: int | None = None
        # This is set from a regrouping until a step of the new generation is published.
        self.is_progress_stale = False
        # Whether the files may hold records from after `progress.step`.
        self._needs_rollback = True
        self._incident_counts: Counter[tuple[str, str]] = Counter()
        self._warned_topics: set[str] = set()
        self._has_unsaved_warnings = False
        # These are the closed-loop scores by step, and those of them that are known to be in the file.
        self._scores: dict[int, Row] = {}
        self._written_scores: dict[int, Row] = {}

    def record_metrics(self, attempt: Attempt, rank_metrics: Sequence[RankMetrics]) -> None:
        """Keeps metrics until `publish` writes them.

        They may arrive late, repeatedly, or in any order between ranks. Each rank's own must arrive in order.
        """
        if attempt.id in self.progress.retired_attempts:
            return
        if attempt.id != self.progress.attempt:
            self._start_attempt(attempt)
        elif self._generation is not None and attempt.generation > self._generation:
            self._info(attempt.description)
            self.is_progress_stale = True
        self._generation = max(attempt.generation, self._generation or 0)
        self._record_divergences(attempt)
        for metrics in rank_metrics:
            # Warnings do not wait for the other ranks, because a run that fails may never publish their step.
            for warning in metrics.warnings:
                self.warn_once(topic=warning, text=warning)
            if metrics.step > self.progress.step:
                metrics_by_rank = self._pending.setdefault(metrics.step, {})
                metrics_by_rank.setdefault((metrics.generation, metrics.rank), metrics)

    def record_scores(self, scores_by_step: dict[int, Row]) -> bool:
        """Keeps closed-loop scores until their steps are published. Returns whether any is yet to be written."""
        self._scores = scores_by_step
        return self._scores != self._written_scores

    def record_worker_failure(self, rank: int | None, detail: str, step: int = 0, is_step_exact: bool = False) -> None:
        """Notes that a worker was lost after `step`. `rank` is None if the failure cannot be put down to one rank.

        The incident is written once the run has gone on, or when it ends.
        """
        if not is_step_exact:
            step = max([step, self.progress.step, *self._pending])
        incident = Incident(
            step=step, rank=rank, kind="worker_lost", action="restarted", phase="", samples=[], detail=detail
        )
        self.progress.pending_failures.append(asdict(incident))
        workers = "the workers" if rank is None else f"rank {rank}"
        self._show_warning(f"Lost {workers} after step {step:,}: {detail}")
        self._save_progress()

    def record_outage(self, detail: str) -> None:
        """Notes that the storage has begun to fail. No restart undoes this incident."""
        step = max([self.progress.step, *self._pending])
        incident = Incident(step=step, rank=None, kind="storage", action="retried", phase="", samples=[], detail=detail)
        self.progress.unwritten_failures.append(asdict(incident) | {"detail": redact(detail)})
        self._needs_rollback = True
        self._has_unsaved_warnings = True

    def record_recovery(self) -> None:
        """Notes that the run has outlived the failures so far."""
        self.progress.count_restarts()
        self._needs_rollback = True
        self.publish()
        self._save_progress()

    def publish(self, without_waiting_until: float = 0) -> None:
        """Writes each step whose metrics have arrived from all ranks. After a failed write, the next call retries.

        Each rank sends its metrics in order, so those that are missing from an earlier step died with their rank.
        That step is written from the ones that arrived, and so are all steps up to `without_waiting_until`.
        """
        previous_step = self.progress.step
        metrics_by_step = {step: _newest_generation(arrived) for step, arrived in sorted(self._pending.items())}
        complete_steps = [step for step, rank_metrics in metrics_by_step.items() if _is_complete(rank_metrics)]
        last_step = max([without_waiting_until, *complete_steps])
        try:
            self._roll_back_files()
            for step, rank_metrics in metrics_by_step.items():
                if step <= last_step:
                    self._publish_step(rank_metrics)
                    self.progress.step = step
            self._write_divergences()
            self._write_scores()
            self.write_error = None
        except OSError as error:
            self.write_error = error
            self._needs_rollback = True
            self.warn_once(
                "files", f"Cannot write the metrics: {error}. Training goes on, and they are kept for later."
            )
        if self.progress.step != previous_step:
            self._pending = {step: by_rank for step, by_rank in self._pending.items() if step > self.progress.step}
        if self.progress.step != previous_step or self._has_unsaved_warnings:
            self._save_progress()

    def close(self) -> None:
        """Publishes what is left at the end of the run."""
        self.publish(without_waiting_until=math.inf)
        # The run did not go on after these failures.
        incidents = [failure | {"action": "stopped"} for failure in self.progress.pending_failures]
        if incidents:
            with suppress(OSError):
                jsonl.append(self._folder / INCIDENTS_FILE, incidents)
        self.progress.pending_failures = []
        # The time from here until the run is resumed does not count against goodput.
        self.progress.last_sent_at = None
        self._save_progress()

    def warn(self, text: str) -> None:
        """Queues a warning for the console, and keeps it for the report. Any thread may call it."""
        self._keep_warning(topic=text, text=text)
        self._show_warning(text)

    def warn_once(self, topic: str, text: str) -> None:
        """Does what `warn` does, unless there has already been one about `topic`."""
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self._keep_warning(topic, text)
            self.messages.append(Message(text, is_warning=True, is_shown_once=True))

    def take_messages(self) -> list[Message]:
        """Removes the queued messages and returns them, oldest first."""
        # Copying the queue and then clearing it would lose a message that another thread adds in between.
        return [self.messages.popleft() for _ in range(len(self.messages))]

    def _info(self, text: str) -> None:
        self.messages.append(Message(text, is_warning=False))

    def _show_warning(self, text: str) -> None:
        """Only queues the warning. That is enough for an incident, which has its own file and part of the report."""
        self.messages.append(Message(text, is_warning=True))

    def _keep_warning(self, topic: str, text: str) -> None:
        self.progress.add_warning(topic, text)
        self._has_unsaved_warnings = True

    def _save_progress(self) -> None:
        self._has_unsaved_warnings = False
        try:
            self.progress.save(self._folder)
        except OSError as error:
            self.warn_once("files", f"Cannot write the metrics: {error}. Training goes on.")

    def _start_attempt(self, attempt: Attempt) -> None:
        # The previous attempt's last steps are published first, so that their time is counted as undone.
        self.publish(without_waiting_until=math.inf)
        self.progress.start_attempt(attempt)
        self._pending = {}
        self._scores = {}
        self._written_scores = {}
        self._needs_rollback = True
        # The console tells of a divergence before it tells of the rollback.
        self._record_divergences(attempt)
        self._info(attempt.description)
        # Nothing is pending, so this only rolls the files back.
        self.publish()
        self._save_progress()

    def _record_divergences(self, attempt: Attempt) -> None:
        """Keeps each new divergence. One that ends the run needs no warning, because the error tells of it."""
        for incident in attempt.divergences:
            if asdict(incident) in self.progress.divergences:
                continue
            self.progress.divergences.append(asdict(incident))
            if incident.action == "rolled_back":
                self.warn(f"The model diverged at step {incident.step:,}: {incident.detail}.")

    def _write_divergences(self) -> None:
        progress = self.progress
        if progress.written_divergences < len(progress.divergences):
            jsonl.append(self._folder / INCIDENTS_FILE, progress.divergences[progress.written_divergences :])
            progress.written_divergences = len(progress.divergences)
            self._save_progress()

    def _write_scores(self) -> None:
        scores = {step: row for step, row in self._scores.items() if step <= self.progress.step}
        if scores and scores != self._written_scores:
            for row in merge_scores(self._folder / METRICS_FILE, scores):
                self._on_row(row)
            self._written_scores = scores
            self.progress.sim = {"sim/step": max(scores), **scores[max(scores)]}
            self._save_progress()

    def _roll_back_files(self) -> None:
        """Removes the records after `progress.step`, which a restart or an interrupted write has left behind."""
        progress = self.progress
        # Without an attempt, there is no step to go back to.
        if not self._needs_rollback or not progress.attempt:
            return
        jsonl.roll_back(self._folder / METRICS_FILE, is_undone=lambda row: row["global_step"] > progress.step)
        jsonl.roll_back(
            self._folder / INCIDENTS_FILE,
            is_undone=lambda incident: incident["step"] > progress.step,
            is_permanent=lambda incident: incident["kind"] in RUN_INCIDENT_KINDS,
        )
        jsonl.append(self._folder / INCIDENTS_FILE, progress.unwritten_failures)
        progress.unwritten_failures = []
        self._needs_rollback = False

    def _publish_step(self, rank_metrics: list[RankMetrics]) -> None:
        """Writes one step. `rank_metrics` has the metrics that have arrived, in order of rank."""
        first = rank_metrics[0]
        row = self._build_row(rank_metrics)
        if first.samples_image:
            (self._folder / SAMPLES_IMAGE_FILE).write_bytes(first.samples_image)
            self.samples_image_step = first.step

        incidents = first.incidents
        jsonl.append(self._folder / INCIDENTS_FILE, [asdict(incident) for incident in incidents])

        # Metrics without sums only mark a checkpoint, and get no row, or else carry what a callback has logged.
        has_sums = first.train or first.validation
        if has_sums or first.logged:
            written = row if has_sums else {key: row[key] for key in ("global_step", "epoch", *first.logged)}
            jsonl.append(self._folder / METRICS_FILE, [written])
            self._on_row(written)
        self.is_progress_stale &= first.generation != self._generation
        self.progress.record_row(row, best=first.best, stop=first.stop)

        for incident in incidents:
            self._warn_of_incident(incident)
        if "val/loss" in row:
            self._info(_describe_validation(row, self._schema.monitor, first.best))

    def _build_row(self, rank_metrics: list[RankMetrics]) -> Row:
        row = reduce_metrics(rank_metrics, self._schema)
        row |= self.progress.update_goodput(rank_metrics[0])
        row |= self._extra_metrics(rank_metrics)
        if not _is_complete(rank_metrics):
            return row
        timing = self._timings.update(rank_metrics)
        row |= timing.row
        for topic, warning in timing.warnings.items():
            self.warn_once(topic, warning)
        return row

    def _warn_of_incident(self, incident: Incident) -> None:
        """Warns of the first few incidents of a kind and then ever more rarely, so as not to flood the console."""
        key = (incident.kind, incident.action)
        self._incident_counts[key] += 1
        count = self._incident_counts[key]
        is_power_of_ten = str(count).rstrip("0") == "1"
        if count <= _INCIDENTS_ALWAYS_SHOWN:
            self._show_warning(incident.describe())
        elif is_power_of_ten:
            self._show_warning(f"{incident.describe()}; {count:,} like it so far, all in {INCIDENTS_FILE}")


def _describe_validation(row: Row, monitor: str, best: Best | None) -> str:
    step = int(row["global_step"])
    scores = [f"{key} {row[key]:.4g}" for key in dict.fromkeys(["val/loss", monitor]) if key in row]
    is_best = best is not None and best.step == step and best.value == row.get(monitor)
    remark = " (the best so far)" if is_best else ""
    return f"step {step:,}: {', '.join(scores)}{remark}"


def _newest_generation(arrived: dict[tuple[int, int], RankMetrics]) -> list[RankMetrics]:
    """Returns one generation's metrics of a step, in order of rank. An earlier one may have begun to send them too."""
    newest = max(metrics.generation for metrics in arrived.values())
    return [metrics for _, metrics in sorted(arrived.items()) if metrics.generation == newest]


def _is_complete(rank_metrics: Sequence[RankMetrics]) -> bool:
    return len(rank_metrics) == rank_metrics[0].world_size
