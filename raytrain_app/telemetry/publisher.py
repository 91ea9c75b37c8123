"""Collects every rank's reports and publishes each step once, through restarts of the workers or of itself."""

import io
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from raytrain_app.core.metrics import Attempt, Incident, RankMetrics
from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.stats import MetricSchema, Row, reduce_metrics, with_prefix
from raytrain_app.telemetry.timing import Pace
from raytrain_app.utils.storage import Location

METRICS, INCIDENTS, PICTURE = "metrics.jsonl", "incidents.jsonl", "samples.png"
_TOLD_IN_FULL = 3


def read_metrics(run: Location) -> Iterator[Row]:
    if (run / METRICS).is_file():
        with (run / METRICS).open() as file:
            yield from jsonl.parse(io.BufferedReader(file))


class Publisher:
    def __init__(
        self,
        folder: Path,
        schema: MetricSchema,
        forward: Callable[[Row], None],
        measure: Callable[[Sequence[RankMetrics]], Row] = lambda reports: {},
    ) -> None:
        """`forward` gets each row that is written, and `measure` adds to it."""
        self.incarnation = uuid.uuid4().hex
        self.progress = Progress.load(folder)
        self.messages: deque[tuple[bool, str]] = deque(maxlen=1000)  # for the console: whether it warns, and its text
        self._folder, self._scheme, self._forward = folder, schema, forward
        self._pending: dict[int, dict[int, RankMetrics]] = {}
        self._told: Counter[tuple[str, str]] = Counter()
        self._measure, self._pace = measure, Pace()
        self.progress.sources = dict(schema.sources)
        self.picture_step: int | None = None
        self._trimmed = False
        self._complained: set[str] = set()

    def record(self, attempt: Attempt, reports: Sequence[RankMetrics]) -> None:
        """Reports may come late, repeated or out of order between ranks, but each rank's come in order."""
        progress = self.progress
        if attempt.id in progress.retired:
            return
        if attempt.id != progress.attempt:
            self._begin(attempt)
        for report in reports:
            if report.step > progress.step:
                self._pending.setdefault(report.step, {}).setdefault(report.rank, report)

    def lost(self, rank: int | None, detail: str, failure: bool = True) -> None:
        """Workers were lost. The first word of it stands, and it becomes an incident once they are back."""
        progress = self.progress
        if not progress.pending_failure:
            step = max([progress.step, *self._pending])
            progress.pending_failure = asdict(Incident(step, rank, "worker_lost", "restarted", "", [], detail))
            progress.failures += failure
            who = "the workers" if rank is None else f"rank {rank}"
            self.messages.append((True, f"Lost {who} after step {step:,}: {detail}"))
            self.save()

    def publish(self) -> None:
        """Writes each step that all ranks have reported. If the disk refuses, those steps wait for the next call."""
        progress = self.progress
        before = progress.step
        try:
            self._trim()
            for step in sorted(self._pending):
                reports = [report for _, report in sorted(self._pending[step].items())]
                if len(reports) == reports[0].world_size:
                    self._publish(reports)
                    progress.step = step
        except OSError as error:
            self._trimmed = False
            self.warn_once(
                "files", f"Cannot write the metrics: {error}. Training goes on, and they are kept for later."
            )
        if progress.step != before:
            self._pending = {step: ranks for step, ranks in self._pending.items() if step > progress.step}
            self.save()

    def close(self) -> None:
        self.publish()
        progress = self.progress
        if progress.pending_failure:
            with suppress(OSError):
                jsonl.append(self._folder / INCIDENTS, [progress.pending_failure | {"action": "stopped"}])
        progress.heard_at = progress.pending_failure = None
        self.save()

    def save(self) -> None:
        try:
            self.progress.save(self._folder)
        except OSError as error:
            self.warn_once("files", f"Cannot write the metrics: {error}. Training goes on.")

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._complained:
            self._complained.add(topic)
            self.messages.append((True, text))

    def _begin(self, attempt: Attempt) -> None:
        self.publish()  # so that the steps about to be undone are booked as such
        self.progress.rewind(attempt)
        self._pending, self._trimmed = {}, False
        self.messages.append((False, attempt.description))
        self.publish()
        self.save()

    def _trim(self) -> None:
        """Takes the files back to `progress.step`, after a restart or a write that was cut short."""
        if self._trimmed or not self.progress.attempt:  # without one, there is no step to go back to
            return
        progress = self.progress
        jsonl.take_back(self._folder / METRICS, lambda row: row["global_step"] > progress.step, lambda row: False)
        jsonl.take_back(
            self._folder / INCIDENTS,
            lambda each: each["step"] > progress.step,
            lambda each: each["kind"] == "worker_lost",
        )
        jsonl.append(self._folder / INCIDENTS, progress.unwritten)
        progress.unwritten = []
        self._trimmed = True

    def _publish(self, reports: list[RankMetrics]) -> None:
        progress = self.progress
        row = reduce_metrics(reports, self._scheme) | progress.goodput(reports[0])
        times, warnings = self._pace.row(reports)
        row |= times | self._measure(reports)
        for topic, warning in warnings.items():
            self.warn_once(topic, warning)
        if reports[0].picture:
            (self._folder / PICTURE).write_bytes(reports[0].picture)
            self.picture_step = reports[0].step
        incidents = sorted((each for report in reports for each in report.incidents), key=lambda each: each.step)
        jsonl.append(self._folder / INCIDENTS, [asdict(each) for each in incidents])
        if reports[0].train or reports[0].validation:  # else it only marks a checkpoint
            jsonl.append(self._folder / METRICS, [row])
            self._forward(row)
        progress.latest |= row
        progress.first_validation = with_prefix("val_stats_loss/", row) | progress.first_validation
        for incident in incidents:
            self._tell(incident)
        for warning in (warning for report in reports for warning in report.warnings):
            self.warn_once(warning, warning)
        if "val/loss" in row:
            best = " (the best so far)" if row["val/loss"] == row.get("best/val_loss") else ""
            self.messages.append((False, f"step {reports[0].step:,}: val/loss {row['val/loss']:.4g}{best}"))

    def _tell(self, incident: Incident) -> None:
        """The first few of a kind, and then one in ever more."""
        key = (incident.kind, incident.action)
        self._told[key] += 1
        count = self._told[key]
        if count <= _TOLD_IN_FULL:
            self.messages.append((True, incident.describe()))
        elif str(count).rstrip("0") == "1":
            self.messages.append((True, f"{incident.describe()}; {count:,} like it so far, all in {INCIDENTS}"))
