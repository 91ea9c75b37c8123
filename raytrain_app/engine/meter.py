"""Collecting the run's losses, counts and incidents, and one rank's times, until they are sent as metrics."""

import resource
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.core.loss_metrics import LossNames, loss_metrics
from raytrain_app.core.metrics import Incident, LossSums, RankMetrics, Term, identify_sample
from raytrain_app.core.selection import LOWEST_LOSS_KEY
from raytrain_app.core.spec import DataSpec
from raytrain_app.engine.guard.recovery import RankEvents
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.tally import Tally

_KIB_PER_GIB = 2**20
_BYTES_PER_GIB = 2**30


class Meter:
    """Accumulates sums and counts, from which the monitor computes means.

    The losses, counts and incidents are those of all ranks, so any one survivor of a failure has them all. The work
    done, the times and the warnings are this rank's own.

    A "window" is the steps from one logged step to the next. Losses, gradient norms and rates cover one window, while
    `counts` covers the whole run.
    """

    def __init__(self, data: DataSpec, terms: Sequence[Term], group: Group, warmup_steps: int) -> None:
        self._data = data
        self._terms = terms
        self._group = group
        self._tally = Tally(data, terms)

        self.counts: Counter[str] = Counter()
        # The counts by tag wait here until they are needed, so that a step formats no metric keys.
        self._uncounted_tags = np.zeros(self._tally.table_size)

        # These cover the current window.
        self._loss_sums = self.new_loss_sums()
        self._grad_norms: list[float] = []
        # These two give the rates. They cover only this group's part of the window, so they are not checkpointed.
        self._work_done: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}

        # These wait for the next `collect_metrics`.
        self.validation: LossSums | None = None
        self.incidents: list[Incident] = []
        self.image: bytes | None = None
        self._warnings: list[str] = []
        self._pauses: list[tuple[str, float, float]] = []

        self._activity_start: float | None = None
        # GPU utilisation is measured only from the end of the warm-up.
        self._warmup_steps_left = warmup_steps
        self._warm_since = None if warmup_steps else time.time()

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def has_steps_to_log(self) -> bool:
        """Whether this group has taken a step since the last window was closed."""
        return bool(self._work_done["steps"])

    def new_loss_sums(self) -> LossSums:
        """Returns zeroed sums of the right shape for this run."""
        return LossSums.zeros(len(self._data.embodiments), len(self._terms), len(self._data.modes))

    def new_validation_sums(self) -> LossSums:
        """Returns zeroed sums that also have a row for each source."""
        data = self._data
        return LossSums.zeros(len(data.embodiments), len(self._terms), len(data.modes), len(data.sources))

    def validation_metrics(self) -> dict[str, float]:
        """Returns the losses and the task's metrics of the validation that has not been sent yet."""
        if self.validation is None:
            return {}
        data = self._data
        names = LossNames(self._terms, embodiments=data.embodiments, modes=data.modes, sources=data.sources)
        return loss_metrics("val", self.validation, names)

    def step_metrics(self, result: StepResult, lr: float) -> dict[str, float]:
        """Returns the figures of one step. A step that was not applied has none."""
        if result.tally is None:
            return {}
        return {"train/loss": self._tally.mean_loss(result.tally), "train/grad_norm": result.grad_norm, "train/lr": lr}

    def warn(self, message: str) -> None:
        """Queues a warning for the user."""
        self._warnings.append(message)

    def record_step(self, step: int, batch: Batch, result: StepResult, flops: float = 0.0) -> None:
        """Records a training step."""
        self._work_done["steps"] += 1
        self._warmup_steps_left -= 1
        if self._warmup_steps_left == 0:
            self._warm_since = time.time()
        for rank_events in result.all_events:
            self.record_events(step, rank_events)

        if result.tally is not None:
            self._grad_norms.append(result.grad_norm)
            self._loss_sums += self._tally.loss_sums(result.tally)
            self._uncounted_tags += result.tally[: self._tally.table_size]
            self.counts.update(self._tally.token_counts(result.tally, batch))
            self._record_work(batch, result.rows, flops)
        elif result.action == "skipped":
            self.counts["guard/steps_skipped"] += 1
            self.counts[f"guard_skipped/{result.cause}"] += 1
            self.counts["guard/samples_skipped"] += result.discarded_samples
        else:
            self.counts["guard/steps_empty"] += 1

    def record_events(self, step: int, rank_events: RankEvents) -> None:
        """Turns the guard's events into incidents, and counts the retries and the dropped training samples."""
        tags = rank_events.tags
        for event in rank_events.events:
            incident = Incident(
                step=step,
                rank=rank_events.rank if event.is_local else None,
                kind=event.kind,
                action=event.action,
                phase=event.phase,
                samples=[identify_sample(self._data, tags, row) for row in event.rows],
                detail=event.detail,
            )
            self.incidents.append(incident)
            if event.action == "retried":
                self.counts[f"guard_retried/{event.kind}"] += 1
            elif event.action == "dropped" and event.phase != "validation":
                self.counts["guard/samples_dropped"] += len(event.rows)
                self.counts[f"guard_dropped/{event.kind}"] += len(event.rows)
                for embodiment in tags["embodiment"][event.rows]:
                    self.counts[f"guard_dropped_embodiment/{self._data.embodiments[embodiment]}"] += 1

    def record_time(self, activity: str) -> None:
        """Attributes the time since the previous call to `activity`. The first call only starts the clock."""
        now = time.perf_counter()
        seconds = 0.0 if self._activity_start is None else now - self._activity_start
        self._activity_start = now
        wait_seconds = min(seconds, self._group.wait_seconds)
        self._group.wait_seconds = 0.0

        self.counts[f"seconds/{activity}"] += seconds  # type: ignore[assignment]
        if activity in ("validation", "checkpoint", "restarts"):
            end = time.time()
            self._pauses.append((activity, end - seconds, end))
        elif activity == "data_wait":
            self._add_seconds("data_wait", seconds)
        else:
            self._add_seconds("compute", seconds - wait_seconds)
            self._add_seconds("communication", wait_seconds)

    def restart_rates(self) -> None:
        """Starts to measure the window's rates afresh, because the ranks' work adds up only within one group."""
        self._work_done = Counter()
        self._seconds = {}

    def collect_metrics(self, state: TrainState, close_window: bool) -> RankMetrics:
        """Returns the metrics to send. They include the window's losses and rates only if `close_window` is true."""
        metrics = RankMetrics(state.step, self._group.rank, self._group.world_size, validation=self.validation)
        metrics.gauges["train/updates"] = state.updates
        if state.best is not None:
            metrics.gauges[LOWEST_LOSS_KEY] = state.best
        if close_window:
            self._close_window(state, metrics)

        self._count_tags()
        metrics.counts = dict(self.counts)
        metrics.warmup_ended_at = self._warm_since
        metrics.incidents = self.incidents
        metrics.warnings = self._warnings
        metrics.pauses = self._pauses
        metrics.samples_image = self.image
        self.validation = None
        self.incidents = []
        self._warnings = []
        self._pauses = []
        self.image = None
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Returns the run's counts, its open window, and whatever has not been sent yet."""
        self._count_tags()
        return {
            "counts": dict(self.counts),
            "sums": self._loss_sums.to_json(),
            "norms": list(self._grad_norms),
            "incidents": [asdict(incident) for incident in self.incidents],
            "validation": None if self.validation is None else self.validation.to_json(),
            "warnings": list(self._warnings),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.counts = Counter(state_dict["counts"])
        self._uncounted_tags[:] = 0
        self._loss_sums = LossSums.from_json(state_dict["sums"])
        self._grad_norms = list(state_dict["norms"])
        self.incidents = [Incident(**incident) for incident in state_dict.get("incidents", [])]
        validation = state_dict.get("validation")
        self.validation = None if validation is None else LossSums.from_json(validation)
        self._warnings += [warning for warning in state_dict.get("warnings", []) if warning not in self._warnings]
        # The stored counts account for the time until now.
        self._activity_start = None

    def _record_work(self, batch: Batch, rows: np.ndarray, flops: float) -> None:
        self._work_done["samples"] += len(rows)
        self._work_done["flops"] += round(flops)
        for kind, tokens in batch.tokens.items():
            self._work_done[f"tokens/{kind}"] += int(tokens[rows].sum())

    def _add_seconds(self, key: str, seconds: float) -> None:
        self._seconds[key] = self._seconds.get(key, 0.0) + seconds

    def _close_window(self, state: TrainState, metrics: RankMetrics) -> None:
        """Moves the window's figures into `metrics`, and opens a new window."""
        metrics.gauges["train/lr"] = state.lr
        if self._grad_norms:
            metrics.gauges["train/grad_norm"] = sum(self._grad_norms) / len(self._grad_norms)
        if state.loss_scale.dynamic:
            metrics.gauges["train/loss_scale"] = state.loss_scale.value
        metrics.train = self._loss_sums
        metrics.work_done = dict(self._work_done)
        metrics.seconds = self._seconds
        metrics.memory = _peak_memory_gib(state.parameters[0].device)

        self._loss_sums = self.new_loss_sums()
        self._grad_norms = []
        self.restart_rates()

    def _count_tags(self) -> None:
        self.counts.update(self._tally.tag_counts(self._uncounted_tags))
        self._uncounted_tags[:] = 0


def _peak_memory_gib(device: torch.device) -> dict[str, float]:
    memory = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _KIB_PER_GIB}
    if device.type == "cuda":
        memory["gpu"] = torch.cuda.max_memory_allocated(device) / _BYTES_PER_GIB
    return memory
