"""Validation of one rank's rows. It needs no collective, so a rank recovers from its faults alone."""

from collections.abc import Iterable

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples
from raytrain_app.core.metrics import LossSums
from raytrain_app.engine.guard.recovery import Event
from raytrain_app.engine.memory import release, split
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.objective import MicroBatchError, TaskRunner, nonfinite_inputs

_PICTURED = 4


def validate(
    objective: TaskRunner, batches: Iterable[Batch], step: int, size: int | None, meter: Meter, illustrate: bool = False
) -> LossSums:
    """Sums over every row that gives a finite loss. The others are left out, counted and named."""
    sums = meter.blank()
    modes = [(module, module.training) for module in objective.model.modules()]
    objective.model.eval()
    try:
        for batch in batches:
            batch = objective.fault_injector.begin_validation(step, batch)
            events, size = _score(objective, batch, size, sums)
            meter.add_events(step, batch, events)
            if illustrate and len(batch):
                illustrate, meter.picture = False, _picture(objective, batch, meter)
    finally:
        objective.model.train()  # some layers do more on this call than set a flag
        for module, training in modes:
            module.training = training
    return sums


@torch.no_grad()
def _picture(objective: TaskRunner, batch: Batch, meter: Meter) -> bytes | None:
    try:
        samples = Samples(batch.take(np.arange(min(_PICTURED, len(batch)))), objective.device, validating=True)
        return objective.task.picture(objective.model, samples)
    except Exception as error:  # it is only telemetry
        meter.warnings.append(f"No sample picture could be made: {type(error).__name__}: {str(error)[:200]}")
        return None


def _score(objective: TaskRunner, batch: Batch, size: int | None, sums: LossSums) -> tuple[list[Event], int | None]:
    tokens, first_size = objective.tokens(batch, validating=True), size
    bad = nonfinite_inputs(batch)
    events = [Event("nonfinite_input", "dropped", "validation", bad)] if len(bad) else []
    pending = split(np.setdiff1d(np.arange(len(batch)), bad), size)[::-1]
    failed_alone: set[int] = set()
    while pending:
        rows = pending.pop()
        if size and len(rows) > size:
            pending += split(rows, size)[::-1]
            continue
        losses = _forward(objective, batch, rows)
        if isinstance(losses, np.ndarray):
            known = np.isfinite(losses)  # a sample whose metric is not finite is left out of that metric alone
            finite = known[:, [not term.is_metric for term in objective.terms]].all(1)
            if not finite.any() and len(rows) > 1:  # one sample may have spoilt the others
                pending += np.array_split(rows, 2)[::-1]
                continue
            sums.add(
                batch.tags["embodiment"][rows[finite]],
                np.where(known, losses, 0)[finite],
                (known * tokens[rows])[finite],
                batch.tags["mode"][rows[finite]],
            )
            if not finite.all():
                events.append(Event("nonfinite_loss", "dropped", "validation", rows[~finite]))
            continue
        if losses.failure:
            raise losses.failure.error()
        release(objective.device)
        if len(rows) == 1 and rows[0] in failed_alone:
            events.append(Event("oom", "dropped", "validation", rows, f"does not fit alone: {losses.detail}"))
            size = first_size
        else:
            failed_alone.update(rows if len(rows) == 1 else ())
            events.append(Event("oom", "retried", "validation", rows, losses.detail))
            size = (len(rows) + 1) // 2
            pending.append(rows)
    return events, size


@torch.no_grad()
def _forward(objective: TaskRunner, batch: Batch, rows: np.ndarray) -> np.ndarray | MicroBatchError:
    try:
        return objective.losses(batch.take(rows)).cpu().numpy()
    except Exception as error:
        return objective.mishap(error, rows)
