"""One rank's sums, counts, times and incidents between two reports."""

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


class Meter:
    def __init__(self, data: DataSpec, terms: Sequence[Term], group: Group, warmup_steps: int) -> None:
        self._data, self._terms, self._group = data, terms, group
        self._names = {"embodiment": data.embodiments, "mode": data.modes, "source": data.sources}
        self.sums = self.blank()
        self.counts: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.picture: bytes | None = None
        self._incidents: list[Incident] = []
        # Samples and tokens by tag, not yet in `counts`. The last column is for samples without a mode.
        self._mix = {tag: np.zeros((2, len(names) + 1), np.int64) for tag, names in self._names.items()}
        self._norms: list[float] = []
        # Rates are over this process's part of the window, so none of this is checkpointed.
        self._done: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}
        self._pauses: list[tuple[str, float, float]] = []
        self._lap_start: float | None = None
        self._warm_in, self._warm_since = warmup_steps, None if warmup_steps else time.time()

    def blank(self) -> LossSums:
        return LossSums.zeros(len(self._data.embodiments), len(self._terms), len(self._data.modes))

    def add(self, step: int, batch: Batch, outcome: StepResult, flops: float = 0.0) -> None:
        self._done["steps"] += 1
        self._warm_in -= 1
        if self._warm_in == 0:
            self._warm_since = time.time()
        self.add_events(step, batch, outcome.events)
        if outcome.action == "applied":
            rows = outcome.rows
            self._norms.append(outcome.norm)
            self.sums.add(batch.tags["embodiment"][rows], outcome.losses, outcome.tokens, batch.tags["mode"][rows])
            self._done.update(samples=len(rows), flops=round(flops))
            for kind, tokens in batch.tokens.items():
                for counter in (self.counts, self._done):
                    counter[f"tokens/{kind}"] += int(tokens[rows].sum())
            every_kind = sum(tokens[rows] for tokens in batch.tokens.values())
            for tag, (samples, tokens) in self._mix.items():
                np.add.at(samples, batch.tags[tag][rows], 1)
                np.add.at(tokens, batch.tags[tag][rows], every_kind)
        elif self._group.rank == 0 and outcome.action == "skipped":
            self.counts.update({"guard/steps_skipped": 1, f"guard_skipped/{outcome.cause}": 1})
            self.counts["guard/samples_skipped"] += outcome.lost
        elif self._group.rank == 0:
            self.counts["guard/steps_empty"] += 1

    def add_events(self, step: int, batch: Batch, events: Sequence[Event]) -> None:
        for event in events:
            samples = [self._name(batch, row) for row in event.rows]
            rank = self._group.rank if event.local else None
            self._incidents.append(Incident(step, rank, event.kind, event.action, event.phase, samples, event.detail))
            if event.action == "retried":
                self.counts[f"guard_retried/{event.kind}"] += 1
            elif event.action == "dropped" and event.phase != "validation":
                self.counts.update({"guard/samples_dropped": len(samples), f"guard_dropped/{event.kind}": len(samples)})
                names = (self._data.embodiments[each] for each in batch.tags["embodiment"][event.rows])
                self.counts.update(f"guard_dropped_embodiment/{name}" for name in names)

    def _name(self, batch: Batch, row: int) -> dict[str, Any]:
        numbers = {tag: int(batch.tags[tag][row]) for tag in ("index", "episode", "frame")}
        return {"source": self._data.sources[batch.tags["source"][row]]} | {k: v for k, v in numbers.items() if v >= 0}

    def lap(self, activity: str) -> None:
        """Books the time since the last lap. The clock starts with the first batch."""
        now = time.perf_counter()
        seconds, self._lap_start = now - (self._lap_start or now), now
        waited, self._group.waited = min(seconds, self._group.waited), 0.0
        if self._group.rank == 0:
            self.counts[f"seconds/{activity}"] += seconds  # type: ignore[assignment]
        if activity in ("validation", "checkpoint"):
            self._pauses.append((activity, time.time() - seconds, time.time()))
            return
        parts = (
            {"data_wait": seconds}
            if activity == "data_wait"
            else {"compute": seconds - waited, "communication": waited}
        )
        for part, value in parts.items():
            self._seconds[part] = self._seconds.get(part, 0.0) + value

    def snapshot(self) -> dict[str, Any]:
        """The whole run's counts and open window, on rank 0. Every rank must call it, just after `report`."""
        counts: Counter[str] = Counter()
        sums = self.blank()
        for own_counts, own_sums in self._group.gather_object((self.counts, self.sums)):
            counts.update(own_counts)
            sums += own_sums
        return {
            "counts": dict(counts),
            "sums": sums.to_json(),
            "norms": list(self._norms),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Rank 0 takes over what all ranks had, so the number of ranks may differ."""
        self._norms = saved["norms"]
        if self._group.rank == 0:
            self.counts = Counter(saved["counts"])
            self.sums = LossSums.from_json(saved["sums"])

    def collect_metrics(self, state: TrainState, close_window: bool, validation: LossSums | None = None) -> RankMetrics:
        report = RankMetrics(state.step, self._group.rank, self._group.size, validation=validation)
        report.gauges["train/updates"] = state.updates
        if state.best is not None:
            report.gauges["best/val_loss"] = state.best
        if close_window and self._done["steps"]:
            report.gauges["train/lr"] = state.lr
            if self._norms:
                report.gauges["train/grad_norm"] = sum(self._norms) / len(self._norms)
            if state.loss_scale.dynamic:
                report.gauges["train/loss_scale"] = state.loss_scale.value
            report.train, report.done, report.seconds = self.sums, dict(self._done), self._seconds
            report.memory = _peak_memory(state.parameters[0].device)
            self.sums, self._norms, self._done, self._seconds = self.blank(), [], Counter(), {}
        for tag, mix in self._mix.items():
            for unit, values in zip(("samples", "tokens"), mix, strict=True):
                pairs = zip(self._names[tag], values.tolist(), strict=False)
                self.counts.update({f"{tag}_{unit}/{name}": count for name, count in pairs if count})
            mix[:] = 0
        report.counts, report.warm_since = dict(self.counts), self._warm_since
        report.incidents, report.warnings, report.pauses = self._incidents, self.warnings, self._pauses
        self._incidents, self.warnings, self._pauses = [], [], []
        report.picture, self.picture = self.picture, None
        return report


def _peak_memory(device: torch.device) -> dict[str, float]:
    memory = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    return memory | ({"gpu": torch.cuda.max_memory_allocated(device) / 2**30} if device.type == "cuda" else {})
