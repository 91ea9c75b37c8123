"""One rank's sums, counts and incidents between two reports."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_app.batch import Batch
from raytrain_app.engine.group import Group
from raytrain_app.engine.recovery import Event
from raytrain_app.engine.state import State
from raytrain_app.engine.step import Outcome
from raytrain_app.reports import Incident, Report, Sums, Term
from raytrain_app.spec import DataSpec


class Meter:
    def __init__(self, data: DataSpec, terms: Sequence[Term], group: Group) -> None:
        self._data, self._terms, self._group = data, terms, group
        self.sums = self.blank()
        self.counts: Counter[str] = Counter()
        self.warnings: list[str] = []
        self._incidents: list[Incident] = []
        self._modes = np.zeros(len(data.modes) + 1, np.int64)  # the last is for samples without a mode
        self._norms: list[float] = []
        self._steps = 0
        self._seconds = 0.0
        self._lap_start: float | None = None

    def blank(self) -> Sums:
        return Sums.zeros(len(self._data.embodiments), len(self._terms))

    def add(self, step: int, batch: Batch, outcome: Outcome) -> None:
        self._steps += 1
        self.add_events(step, batch, outcome.events)
        if outcome.action == "applied":
            self._norms.append(outcome.norm)
            self.sums.add(batch.tags["embodiment"][outcome.rows], outcome.losses, outcome.tokens)
            np.add.at(self._modes, batch.tags["mode"][outcome.rows], 1)
            for kind, tokens in batch.tokens.items():
                count = int(tokens[outcome.rows].sum())
                self.counts.update({f"tokens/{kind}": count, f"window_tokens/{kind}": count})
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
        name: dict[str, Any] = {"source": self._data.sources[batch.tags["source"][row]]}
        return name | {
            tag: int(batch.tags[tag][row]) for tag in ("index", "episode", "frame") if batch.tags[tag][row] >= 0
        }

    def lap(self, activity: str) -> None:
        """Books the time since the last lap. The clock starts with the first batch."""
        now = time.perf_counter()
        seconds, self._lap_start = now - (self._lap_start or now), now
        if self._group.rank == 0:
            self.counts[f"seconds/{activity}"] += seconds  # type: ignore[assignment]
        if activity not in ("validation", "checkpoint"):
            self._seconds += seconds

    def snapshot(self) -> dict[str, Any]:
        """The whole run's counts and open window, on rank 0. Every rank must call it."""
        counts: Counter[str] = Counter()
        sums, modes = self.blank(), np.zeros_like(self._modes)
        for own_counts, own_sums, own_modes in self._group.collect((self.counts, self.sums, self._modes)):
            counts.update(own_counts)
            sums, modes = sums + own_sums, modes + own_modes
        window = {"norms": list(self._norms), "steps": self._steps, "seconds": self._seconds, "modes": modes.tolist()}
        return {"counts": dict(counts), "sums": {name: each.tolist() for name, each in vars(sums).items()}} | window

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Rank 0 takes over what all ranks had, so the number of ranks may differ."""
        self._norms, self._steps, self._seconds = saved["norms"], saved["steps"], saved["seconds"]
        if self._group.rank == 0:
            self.counts, self._modes = Counter(saved["counts"]), np.array(saved["modes"])
            self.sums = Sums(**{name: np.array(values) for name, values in saved["sums"].items()})

    def report(self, state: State, close_window: bool, validation: Sums | None = None) -> Report:
        report = Report(state.step, self._group.rank, self._group.size, validation=validation)
        report.gauges["train/updates"] = state.updates
        if state.best is not None:
            report.gauges["best/val_loss"] = state.best
        if close_window and self._steps:
            report.gauges |= {
                "train/steps_per_sec": self._steps / max(self._seconds, 1e-9),
                "train/window_steps": self._steps,
                "train/lr": state.lr,
            }
            if self._norms:
                report.gauges["train/grad_norm"] = sum(self._norms) / len(self._norms)
            if state.loss_scale.dynamic:
                report.gauges["train/loss_scale"] = state.loss_scale.value
            report.train = self.sums
            self._count_window()
            self.sums, self._norms, self._steps, self._seconds = self.blank(), [], 0, 0.0
        report.counts = dict(self.counts)
        for key in report.counts if report.train else ():
            if key.startswith("window_tokens/"):
                self.counts[key] = 0
        report.incidents, report.warnings, self._incidents, self.warnings = self._incidents, self.warnings, [], []
        return report

    def _count_window(self) -> None:
        for prefix, names, counts in (
            ("samples", self._data.embodiments, self.sums.samples),
            ("modes", self._data.modes, self._modes),
        ):
            self.counts.update({f"{prefix}/{name}": int(n) for name, n in zip(names, counts, strict=False) if n})
        self._modes[:] = 0
