"""Collecting one rank's losses, counts, times and incidents until they are sent as metrics."""

import resource
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import Incident, LossSums, RankMetrics, Term
from raytrain_app.core.spec import DataSpec
from raytrain_app.engine.guard.recovery import Event
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.state import TrainState

_KIB_PER_GIB = 2**20
_BYTES_PER_GIB = 2**30


class Meter:
    """Accumulates one rank's metrics. It keeps sums and counts, because means can only be taken over all ranks.

    A "window" is the steps from one logged step to the next. Losses, gradient norms and rates cover one window, while
    `counts` covers the whole run. Rank 0 alone counts what is common to all ranks, so the ranks' counts add up.
    """

    def __init__(self, data: DataSpec, terms: Sequence[Term], group: Group, warmup_steps: int) -> None:
        self._data = data
        self._terms = terms
        self._group = group

        self.counts: Counter[str] = Counter()
        self._tag_counters = [
            _TagCounter("embodiment", data.embodiments),
            _TagCounter("mode", data.modes),
            _TagCounter("source", data.sources),
        ]

        # These cover the current window.
        self._loss_sums = self.new_loss_sums()
        self._grad_norms: list[float] = []
        # These two give the rates. They cover only this process's part of the window, so they are not checkpointed.
        self._work_done: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}

        # These wait for the next `collect_metrics`.
        self.image: bytes | None = None
        self._warnings: list[str] = []
        self._incidents: list[Incident] = []
        self._pauses: list[tuple[str, float, float]] = []

        self._activity_start: float | None = None
        # GPU utilisation is measured only from the end of the warm-up.
        self._warmup_steps_left = warmup_steps
        self._warm_since = None if warmup_steps else time.time()

    def new_loss_sums(self) -> LossSums:
        """Returns zeroed sums of the right shape for this run."""
        return LossSums.zeros(len(self._data.embodiments), len(self._terms), len(self._data.modes))

    def warn(self, message: str) -> None:
        """Queues a warning for the user."""
        self._warnings.append(message)

    def record_step(self, step: int, batch: Batch, result: StepResult, flops: float = 0.0) -> None:
        """Records a training step."""
        self._work_done["steps"] += 1
        self._warmup_steps_left -= 1
        if self._warmup_steps_left == 0:
            self._warm_since = time.time()
        self.record_events(step, batch, result.events)

        if result.action == "applied":
            self._record_update(batch, result, flops)
        elif self._group.rank == 0 and result.action == "skipped":
            self.counts["guard/steps_skipped"] += 1
            self.counts[f"guard_skipped/{result.cause}"] += 1
            self.counts["guard/samples_skipped"] += result.discarded_samples
        elif self._group.rank == 0:
            self.counts["guard/steps_empty"] += 1

    def record_events(self, step: int, batch: Batch, events: Sequence[Event]) -> None:
        """Turns the guard's events into incidents, and counts the retries and the dropped training samples."""
        for event in events:
            incident = Incident(
                step=step,
                rank=self._group.rank if event.is_local else None,
                kind=event.kind,
                action=event.action,
                phase=event.phase,
                samples=[self._identify_sample(batch, row) for row in event.rows],
                detail=event.detail,
            )
            self._incidents.append(incident)
            if event.action == "retried":
                self.counts[f"guard_retried/{event.kind}"] += 1
            elif event.action == "dropped" and event.phase != "validation":
                self.counts["guard/samples_dropped"] += len(event.rows)
                self.counts[f"guard_dropped/{event.kind}"] += len(event.rows)
                for embodiment in batch.tags["embodiment"][event.rows]:
                    self.counts[f"guard_dropped_embodiment/{self._data.embodiments[embodiment]}"] += 1

    def record_time(self, activity: str) -> None:
        """Attributes the time since the previous call to `activity`. The first call only starts the clock."""
        now = time.perf_counter()
        seconds = 0.0 if self._activity_start is None else now - self._activity_start
        self._activity_start = now
        wait_seconds = min(seconds, self._group.wait_seconds)
        self._group.wait_seconds = 0.0

        if self._group.rank == 0:
            self.counts[f"seconds/{activity}"] += seconds  # type: ignore[assignment]
        if activity in ("validation", "checkpoint"):
            end = time.time()
            self._pauses.append((activity, end - seconds, end))
        elif activity == "data_wait":
            self._add_seconds("data_wait", seconds)
        else:
            self._add_seconds("compute", seconds - wait_seconds)
            self._add_seconds("communication", wait_seconds)

    def collect_metrics(self, state: TrainState, close_window: bool, validation: LossSums | None = None) -> RankMetrics:
        """Returns the metrics to send. They include the window's losses and rates only if `close_window` is true."""
        metrics = RankMetrics(state.step, self._group.rank, self._group.world_size, validation=validation)
        metrics.gauges["train/updates"] = state.updates
        if state.best is not None:
            metrics.gauges["best/val_loss"] = state.best
        if close_window and self._work_done["steps"]:
            self._close_window(state, metrics)

        self._flush_tag_counters()
        metrics.counts = dict(self.counts)
        metrics.warmup_ended_at = self._warm_since
        metrics.incidents = self._incidents
        metrics.warnings = self._warnings
        metrics.pauses = self._pauses
        metrics.samples_image = self.image
        self._incidents = []
        self._warnings = []
        self._pauses = []
        self.image = None
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Returns the run's counts and its open window, summed over all ranks on rank 0. Every rank must call it."""
        self._flush_tag_counters()
        counts: Counter[str] = Counter()
        loss_sums = self.new_loss_sums()
        for rank_counts, rank_loss_sums in self._group.gather_object((self.counts, self._loss_sums)):
            counts.update(rank_counts)
            loss_sums += rank_loss_sums
        return {"counts": dict(counts), "sums": loss_sums.to_json(), "norms": list(self._grad_norms)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Gives rank 0 the totals of all the earlier ranks, so that the world size may differ from theirs."""
        self._grad_norms = list(state_dict["norms"])
        if self._group.rank == 0:
            self.counts = Counter(state_dict["counts"])
            self._loss_sums = LossSums.from_json(state_dict["sums"])

    def _record_update(self, batch: Batch, result: StepResult, flops: float) -> None:
        rows = result.rows
        self._grad_norms.append(result.grad_norm)
        self._loss_sums.add(batch.tags["embodiment"][rows], result.losses, result.tokens, mode=batch.tags["mode"][rows])
        self._work_done["samples"] += len(rows)
        self._work_done["flops"] += round(flops)
        for kind, tokens in batch.tokens.items():
            token_count = int(tokens[rows].sum())
            self.counts[f"tokens/{kind}"] += token_count
            self._work_done[f"tokens/{kind}"] += token_count
        tokens_per_sample = sum(tokens[rows] for tokens in batch.tokens.values())
        for counter in self._tag_counters:
            counter.add(batch.tags[counter.tag][rows], tokens_per_sample)

    def _identify_sample(self, batch: Batch, row: int) -> dict[str, Any]:
        """Returns the tags by which a user can find a sample in the data. A tag of -1 does not apply to it."""
        sample: dict[str, Any] = {"source": self._data.sources[batch.tags["source"][row]]}
        for tag in ("index", "episode", "frame"):
            value = int(batch.tags[tag][row])
            if value >= 0:
                sample[tag] = value
        return sample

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
        self._work_done = Counter()
        self._seconds = {}

    def _flush_tag_counters(self) -> None:
        for counter in self._tag_counters:
            self.counts.update(counter.pop_counts())


class _TagCounter:
    """Counts samples and tokens by the value of one tag. It uses arrays, so that a step formats no metric keys."""

    def __init__(self, tag: str, names: Sequence[str]) -> None:
        self.tag = tag
        self._names = names
        # A sample without a mode has the tag -1. That lands in the extra last slot, which is never read.
        self._samples = np.zeros(len(names) + 1, np.int64)
        self._tokens = np.zeros(len(names) + 1, np.int64)

    def add(self, tag_values: np.ndarray, tokens_per_sample: np.ndarray | int) -> None:
        np.add.at(self._samples, tag_values, 1)
        np.add.at(self._tokens, tag_values, tokens_per_sample)

    def pop_counts(self) -> dict[str, int]:
        """Returns the counts that are not zero, under their metric keys, and starts again from zero."""
        counts = {}
        for unit, totals in (("samples", self._samples), ("tokens", self._tokens)):
            for name, total in zip(self._names, totals.tolist(), strict=False):
                if total:
                    counts[f"{self.tag}_{unit}/{name}"] = total
            totals[:] = 0
        return counts


def _peak_memory_gib(device: torch.device) -> dict[str, float]:
    memory = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _KIB_PER_GIB}
    if device.type == "cuda":
        memory["gpu"] = torch.cuda.max_memory_allocated(device) / _BYTES_PER_GIB
    return memory
