"""The monitor actor: the one place where all workers' figures meet. It lives on the driver's node."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from raytrain_app.config.schema import Ofu
from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.runfolder.mirror import BackgroundUpload, LocalMirror
from raytrain_app.runtime.cluster.nodes import WorkerLocation, this_node
from raytrain_app.runtime.monitor.samplers import Samplers
from raytrain_app.telemetry import jsonl, progress
from raytrain_app.telemetry.publisher import INCIDENTS, METRICS, PICTURE, Publisher
from raytrain_app.telemetry.stats import MetricSchema, Row
from raytrain_app.telemetry.wandb_sink import WandbRun, WandbSink

FILES = (METRICS, INCIDENTS, PICTURE, progress.FILE)
_SEND_EVERY_S = 30.0


@dataclass(frozen=True)
class Receipt:
    incarnation: str  # a new one has none of the reports after `step`, and needs them again
    step: int
    stop: bool


@dataclass(frozen=True)
class Status:
    messages: list[tuple[bool, str]]
    latest: Row
    started: str  # the newest attempt
    lost: bool  # whether its workers have been lost since
    failures: int
    fatal: str


class Monitor:
    def __init__(self, mirror: LocalMirror, schema: MetricSchema, wandb: WandbRun, ofu: Ofu) -> None:
        self._mirror = mirror
        self._samplers = Samplers(ofu, lambda topic, text: self._publisher.warn_once(topic, text))
        self._publisher: Publisher = Publisher(mirror.local, schema, self._forward, self._samplers.aggregator.row)
        self._wandb = WandbSink(wandb, mirror.local, lambda text: self._publisher.messages.append((True, text)))
        self._stop = self._fatal = ""
        self._facts: dict[str, Any] = {}
        self._preempted: str | None = None
        self._rows = BackgroundUpload(mirror, FILES, self._cannot_store)
        self._wandb_files = BackgroundUpload(mirror, ["wandb"], self._cannot_store)
        self._sent_at = time.monotonic()
        self._controllers: dict[str, Any] = {}

    def record(
        self, attempt: Attempt, place: WorkerLocation, reports: Sequence[RankMetrics], incarnation: str
    ) -> Receipt:
        """Reports meant for an earlier incarnation are passed over, or they would overtake those that died with it."""
        if attempt.model_info != self._facts:
            self._facts = attempt.model_info
            self._wandb.describe(attempt.model_info)
        self._publisher.record(attempt, reports if incarnation == self._publisher.incarnation else [])
        if attempt.id == self._publisher.progress.attempt:
            self._samplers.follow(attempt, place)
        return Receipt(self._publisher.incarnation, self._publisher.progress.step, self._stop == attempt.id)

    def _forward(self, row: Row) -> None:
        self._wandb.log(row)
        if self._publisher.picture_step == row["global_step"]:
            self._wandb.show(int(row["global_step"]), (self._mirror.local / PICTURE).read_bytes())

    def publish(self) -> None:
        self._publisher.publish()
        if time.monotonic() - self._sent_at > _SEND_EVERY_S:
            self._sent_at = time.monotonic()
            self._rows.start(self._position())
            self._wandb_files.start(None)

    def flush_metrics(self, step: int) -> bool:
        """Whether the rows up to `step` are safely stored, as they should be before its checkpoint counts."""
        self._publisher.publish()
        attempt, published = self._position()
        if self._rows.sent and self._rows.sent[0] == attempt and self._rows.sent[1] >= step:
            return True
        if published >= step:
            self._rows.start(self._position())
        return False

    def _position(self) -> tuple[str, int]:
        return self._publisher.progress.attempt, self._publisher.progress.step

    def preempted(self, ranks: list[int]) -> None:
        self._preempted = self._publisher.progress.attempt
        self._publisher.messages.append(
            (True, f"Preemption notice for ranks {ranks}. Saving a checkpoint and going on.")
        )

    def lost(self, rank: int | None, detail: str, failure: bool = True) -> None:
        self._publisher.lost(rank, detail, failure and self._preempted != self._publisher.progress.attempt)

    def fatal(self, text: str) -> None:
        self._fatal = self._fatal or text

    def status(self, stop: str) -> Status:
        """For the driver, which names the attempt that should stop every time, in case this actor is a new one."""
        self._stop = stop
        self._samplers.collect()
        state, messages = self._publisher.progress, self._publisher.messages
        told = [messages.popleft() for _ in range(len(messages))]
        return Status(told, state.latest, state.attempt, bool(state.pending_failure), state.failures, self._fatal)

    def share_controller(self, fit: str, handle: Any) -> None:
        """Passes Ray Train's controller from its callback to the driver."""
        self._controllers = {fit: handle}

    def controller(self, fit: str) -> Any:
        return self._controllers.get(fit)

    def close(self, status: str) -> tuple[progress.Progress, Status, str | None]:
        self._samplers.collect()
        self._samplers.close()
        self._publisher.close()
        self._wandb.tabulate(jsonl.read(self._mirror.local / INCIDENTS))
        state = self._publisher.progress
        self._rows.finish()
        self._wandb.conclude(state.summary(status))
        if status == "finished":
            self._wandb.keep_model(self._best)
        self._wandb.close()
        self._wandb_files.finish()
        return state, self.status(""), self._wandb.url

    def _best(self) -> Path:
        folder = self._mirror.folder
        name = "best" if (folder / "best").exists() else "final"
        self._mirror.download(f"{name}/{file.name}" for file in (folder / name).files())
        return self._mirror.local / name

    def _cannot_store(self, error: OSError) -> None:
        self._publisher.warn_once("storage", f"Cannot store the metrics: {error}. Training goes on.")


def start_monitor(mirror: LocalMirror, schema: MetricSchema, wandb: WandbRun, ofu: Ofu) -> Any:
    """Ray restarts it whenever it dies. It then reads its state from the run's folder."""
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, "label_selector": this_node()}
    return ray.remote(**options)(Monitor).remote(mirror, schema, wandb, ofu)
