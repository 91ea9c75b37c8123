"""One micro-batch through the task, down to a masked sum per sample and term."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples, Task, seed_everything, terms_and_metrics
from raytrain_app.core.metrics import Term
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.parallel.group import RankError
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.prefetch import DevicePrefetcher
from raytrain_app.errors import JobError, format_list


@dataclass(frozen=True)
class MicroBatchError:
    """A micro-batch raised: out of memory, or else with `failure`."""

    rows: np.ndarray
    phase: str
    detail: str
    failure: RankError | None


class TaskRunner:
    def __init__(
        self, task: Task, model: nn.Module, device: torch.device, precision: Precision, fault_injector: FaultInjector
    ) -> None:
        self.task, self.model, self.device, self.fault_injector = task, model, device, fault_injector
        self.terms = terms_and_metrics(task)
        self.phase = "transfer"
        self.staging = DevicePrefetcher(device)
        self._precision, self._compiled = precision, False

    def tokens(self, batch: Batch, validating: bool = False) -> np.ndarray:
        """`[B, terms]`."""
        for term in self.terms:
            if term.kind not in batch.tokens and (validating or not term.is_metric):
                raise JobError(
                    f"The term {term.name} counts {term.kind} tokens. The data has: {format_list(batch.tokens)}."
                )
        none = np.zeros(len(batch), np.int64)
        return np.stack([batch.tokens.get(term.kind, none) for term in self.terms], axis=1)

    def losses(self, batch: Batch, active: np.ndarray | None = None) -> Tensor:
        """`[B, terms]` in fp32. Terms that are not `active` stay out of the graph, and validation has none that are."""
        self._seed(int(batch.tags["key"][0]))
        self.phase = "transfer"
        self.fault_injector.maybe_raise("transfer", batch)
        samples = Samples(batch, self.device, active is None, self.staging.claim(batch))
        self.phase = "forward"
        with self._precision.autocast():
            losses = self.task.losses(self.model, samples)
        self.fault_injector.maybe_raise("forward", batch)
        sums = []
        for position, term in enumerate(self.terms):
            if term.name not in losses and (term.optional or (term.is_metric and not samples.validating)):
                sums.append(torch.zeros(len(batch), device=self.device))
                continue
            if term.name not in losses:
                raise JobError(f"The task declares the term {term.name}, but returned only: {format_list(losses)}.")
            total = _masked_sum(term, losses[term.name], samples.masks.get(term.kind), batch)
            sums.append(total if active is None or active[position] else total.detach())
        return self.fault_injector.corrupt(batch, torch.stack(sums, dim=1))

    def compile(self, backend: str) -> None:
        self.model.compile(backend=backend)
        self._compiled = True

    def uncompiled(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    def mishap(self, error: Exception, rows: np.ndarray) -> MicroBatchError:
        detail = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        return MicroBatchError(rows, self.phase, detail, None if is_oom(error) else RankError.of(error))

    def _seed(self, key: int) -> None:
        """The model's own randomness, such as dropout, follows from the samples. There is none to save or restore."""
        seed_everything(key)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(key)


def _masked_sum(term: Term, loss: Tensor, mask: Tensor | None, batch: Batch) -> Tensor:
    if mask is None:
        count = int(batch.tokens[term.kind][0])
        fits = loss.shape[:1] == (len(batch),) and math.prod(loss.shape[1:]) == count
        wanted = f"{len(batch)} samples of {count} tokens"
    else:
        fits, wanted = loss.shape == mask.shape, f"a mask of shape {list(mask.shape)}"
    if not fits:
        raise JobError(f"The term {term.name} has shape {list(loss.shape)}, for {wanted}. Return one loss per token.")
    loss = loss.float() if mask is None else torch.where(mask, loss.float(), 0.0)
    return loss.reshape(len(batch), -1).sum(1)


def nonfinite_inputs(batch: Batch) -> np.ndarray:
    """The rows that hold a NaN or an infinity. This reads host memory, so it costs no wait for the device."""
    bad = np.zeros(len(batch), bool)
    for values in batch.inputs.values():
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            bad |= ~finite.reshape(len(batch), -1).all(1)
    return np.flatnonzero(bad)
