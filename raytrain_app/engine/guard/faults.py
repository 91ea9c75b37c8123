"""Faults scripted in `guard.faults`, for rehearsal. They strike where real ones do and get no special handling."""

import math
import os
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raytrain_app.config.schema import Fault
from raytrain_app.core.batch import Batch
from raytrain_app.engine.parallel.group import Group
from raytrain_app.utils.storage import Location

_SPIKE = 1e6


@dataclass
class _Live:
    fault: Fault
    victims: np.ndarray  # keys of the samples that it sticks to, through retries and searches
    spent: bool = False


class FaultInjector:
    def __init__(self, faults: Sequence[Fault], group: Group, folder: Location | None) -> None:
        self._folder = folder
        self._faults = [fault for fault in faults if fault.rank % group.size == group.rank]
        self._live: list[_Live] = []
        self.validated_at = 0

    def begin_step(self, step: int, batch: Batch) -> Batch:
        return self._begin(
            [f for f in self._faults if f.phase != "validation" and _due(f, step - 1, step)], step, batch
        )

    def is_due(self, step: int) -> bool:
        return any(_due(fault, step - 1, step) for fault in self._faults)

    def begin_validation(self, step: int, batch: Batch) -> Batch:
        """Call for each batch. A fault strikes the first batch of the first validation at or after its step."""
        since, self.validated_at = self.validated_at, step
        return self._begin([f for f in self._faults if f.phase == "validation" and _due(f, since, step)], step, batch)

    def _begin(self, faults: list[Fault], step: int, batch: Batch) -> Batch:
        self._live = []
        taken = 0
        for fault in faults:
            if fault.kind in ("kill", "hang"):
                self._once(fault, step)
            count = fault.samples or (fault.kind.startswith("nonfinite") or fault.kind == "spike")
            rows, taken = slice(taken, taken + count), taken + count
            floats = [name for name, values in batch.inputs.items() if values.dtype.kind == "f"]
            if fault.kind == "nonfinite_input" and floats:
                poisoned = batch.inputs[floats[0]].copy()
                poisoned[rows] = np.nan
                batch = replace(batch, inputs=batch.inputs | {floats[0]: poisoned})
            else:
                self._live.append(_Live(fault, batch.tags["key"][rows]))
        return batch

    def _once(self, fault: Fault, step: int) -> None:
        """The step will be taken again after the restart, so a file remembers that the fault has struck."""
        marker = self._folder and self._folder / ".rehearsed" / f"{fault.kind}-{fault.phase}-{step}-{fault.rank}"
        if marker and not marker.exists():
            marker.write_bytes(b"")
            if fault.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Event().wait()

    def maybe_raise(self, phase: str, batch: Batch) -> None:
        """Raises what is due in this phase of this micro-batch."""
        for live in self._live:
            fault = live.fault
            if phase != fault.phase.replace("validation", "forward"):
                continue
            if fault.kind == "error":
                raise RuntimeError(f"an error scripted for step {fault.step}")
            if fault.kind != "oom":
                continue
            if fault.above:
                hit = len(batch) > fault.above
            elif fault.samples:
                hit = bool(np.isin(batch.tags["key"], live.victims).any())
            else:
                hit, live.spent = not live.spent, True
            if hit:
                raise torch.OutOfMemoryError(f"out of memory, as scripted, in {fault.phase}")

    def corrupt(self, batch: Batch, losses: Tensor) -> Tensor:
        """Spoils the victims' rows of `losses` `[B, terms]`, or their gradients."""
        for live in self._live:
            kind = live.fault.kind
            hit = torch.from_numpy(np.isin(batch.tags["key"], live.victims)).to(losses.device)[:, None]
            if kind in ("nonfinite_input", "nonfinite_loss"):  # the first, where no input is a float
                losses = losses * torch.where(hit, math.nan, 1.0)
            elif kind in ("nonfinite_grad", "spike") and losses.requires_grad:
                losses = losses.clone()
                losses.register_hook(torch.where(hit, _SPIKE if kind == "spike" else math.nan, 1.0).mul)
            elif live.fault.phase == "backward" and losses.requires_grad:
                losses.register_hook(lambda _: self.maybe_raise("backward", batch))
        return losses


def _due(fault: Fault, after: int, step: int) -> bool:
    """Whether the fault has a step in (after, step]."""
    if step < fault.step:
        return False
    return after < (step - (step - fault.step) % fault.every if fault.every else fault.step)
