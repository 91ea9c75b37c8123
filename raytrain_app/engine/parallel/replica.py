"""One rank's forward and backward passes. They report faults and never raise them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import to_device
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.memory import release, split
from raytrain_app.engine.objective import MicroBatchError, TaskRunner
from raytrain_app.engine.parallel.gradients import Gradients
from raytrain_app.engine.parallel.group import Group


@dataclass
class BackwardResult:
    losses: np.ndarray  # [rows, terms]; empty after a mishap
    norm: float = 0.0  # of the unscaled gradient; infinite if that or a buffer is not finite in fp32
    used: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    mishaps: list[MicroBatchError] = field(default_factory=list)

    @property
    def bad_losses(self) -> np.ndarray:
        return ~np.isfinite(self.losses).all(1)


class Replica:
    def __init__(self, objective: TaskRunner, group: Group) -> None:
        model = objective.model
        self.objective = objective
        self.buffers = Buffers(model)
        self.gradients = Gradients([p for p in model.parameters() if p.requires_grad], group)
        self._group = group
        self._armed = False
        group.broadcast([*(p.detach() for p in model.parameters() if not p.requires_grad), *self.buffers.persistent()])

    def forward_backward(
        self,
        batch: Batch,
        rows: np.ndarray,
        size: int | None,
        weights: np.ndarray,
        scale: float,
        overlap_fn: Callable[[], None],
    ) -> BackwardResult:
        """Leaves `scale` x the gradient of all ranks' rows on every rank. Every rank must call it.

        `overlap_fn` runs on the host while the device and the network are busy.
        """
        factors = weights * scale * self.gradients.divisor
        parts = split(rows, size)
        losses: list[Tensor] = []
        mishaps: list[MicroBatchError] = []
        self.gradients.zero(local_backwards=len(parts) > 1)
        self._armed = False
        for position, part in enumerate(parts):
            outcome = self._backward(batch, part, factors, arm=position == len(parts) - 1)
            if isinstance(outcome, Tensor):
                losses.append(outcome)
                continue
            mishaps.append(outcome)
            release(self.objective.device)
            if outcome.failure or len(part) > 1:  # else go on, to find every sample that does not fit alone
                break
        if not self._armed:
            self.gradients.arm()
        if not mishaps:
            overlap_fn()
        before = self._mark()
        used = self.gradients.complete()
        after = self._mark()
        result = self._read([] if mishaps else losses, scale)
        if self._group.size > 1:  # the part of the averaging that backward did not hide
            self._group.waited += after - before if isinstance(after, float) else before.elapsed_time(after) / 1000
        result.used, result.mishaps = used, mishaps
        return result

    def _mark(self) -> Any:
        """Now, on the device's own timeline, without waiting for it."""
        if self.objective.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self.objective.device).record_event(torch.cuda.Event(enable_timing=True))

    def probe(self, batch: Batch, rows: np.ndarray, weights: np.ndarray, scale: float) -> BackwardResult:
        """One micro-batch on this rank alone, leaving the buffers as they were."""
        self.gradients.zero()
        with self.objective.uncompiled():  # every size would be compiled anew
            outcome = self._backward(batch, rows, weights * scale, arm=False)
        if isinstance(outcome, Tensor):
            result = self._read([outcome], scale)
        else:
            release(self.objective.device)
            result = BackwardResult(np.zeros((0, len(weights))), mishaps=[outcome])
        self.buffers.restore()
        return result

    def _backward(self, batch: Batch, rows: np.ndarray, factors: np.ndarray, arm: bool) -> Tensor | MicroBatchError:
        try:
            losses = self.objective.losses(batch if len(rows) == len(batch) else batch.take(rows), factors != 0)
            self.objective.phase = "backward"
            if losses.requires_grad:
                seed = to_device(factors.astype(np.float32), losses.device).expand_as(losses)
                if arm:
                    self.gradients.arm()
                    self._armed = True
                losses.backward(seed)
            return losses.detach()
        except Exception as error:
            return self.objective.mishap(error, rows)

    def _read(self, losses: list[Tensor], scale: float) -> BackwardResult:
        """The step's one wait for the device."""
        health = self.gradients.squared_norm()
        if watched := self.buffers.watched():
            health = health + 0 * torch.stack([n.float() for n in torch._foreach_norm(watched, math.inf)]).sum()
        values = torch.cat([health[None], *(each.flatten() for each in losses)]).cpu().numpy()
        norm = math.sqrt(values[0]) / scale if np.isfinite(values[0]) else math.inf
        return BackwardResult(values[1:].reshape(-1, len(self.objective.terms)), norm)
