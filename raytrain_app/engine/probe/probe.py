"""The probe, which examines the model on a few real samples before the first step and leaves no trace."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples
from raytrain_app.core.notes import Note
from raytrain_app.engine.memory import free_unused_memory, halve, is_oom
from raytrain_app.engine.modes import TrainingModes, eval_mode
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.independence import find_dependent_terms, uses_batch_statistics
from raytrain_app.engine.probe.snapshot import Snapshot
from raytrain_app.engine.probe.trace import Trace, merge_traces, trace_training_pass
from raytrain_app.engine.task_runner import find_nonfinite_inputs
from raytrain_app.errors import JobError, format_list

_MAX_ROWS = 8
# It takes two samples to see one affect the other.
_MIN_ROWS = 2
_MAX_TRIES = 6
_MAX_LISTED_NAMES = 6


class ProbeResult(NamedTuple):
    """What the probe found. It is the same on every rank."""

    notes: list[Note]
    # This says why the model cannot be meant, if it cannot.
    refusal: str | None
    trace: Trace | None


@dataclass
class _Findings:
    """What one rank found."""

    notes: list[Note] = field(default_factory=list)
    refusal: str | None = None


class Probe:
    """Runs each check on every rank, on that rank's own samples, and combines the results.

    An exception from the model only ends the check that met it. The first step then meets it too, under the guard.
    """

    def __init__(
        self, replica: Replica, modes: TrainingModes, group: Group, *, micro_batch_size: int | None, validates: bool
    ) -> None:
        self._replica = replica
        self._task_runner = replica.task_runner
        self._model = replica.task_runner.model
        self._modes = modes
        self._group = group
        self._micro_batch_size = micro_batch_size
        self._validates = validates

    def run(self, batches: Sequence[Batch]) -> ProbeResult:
        """Examines the model on samples of this rank's first shards, and settles its modes. All ranks must call it."""
        with self._group.sync_errors("while examining the model"):
            snapshot = Snapshot(self._model, self._task_runner.task, self._task_runner.device)
        # Other batch sizes would make a compiled model compile again.
        with torch.compiler.set_stance("force_eager"):
            with self._group.sync_errors("while examining the model"):
                findings = _Findings()
                with eval_mode(self._model):
                    batch = self._choose_samples(batches)
                    if len(batch):
                        self._ask_task(batch, findings)
                        self._check_independence(batch, findings)
                snapshot.restore()
                local_trace = self._trace(batch)
                findings.notes += _unregistered_parameter_notes(self._model, snapshot)
                snapshot.restore()
            trace = merge_traces(self._group.all_gather_object(local_trace))
            self._freeze_teachers(batch, trace, snapshot)

        # The ranks' notes differ only in the numbers that they quote, so the first rank that has any speaks for all.
        all_findings = self._group.all_gather_object(findings)
        notes = next((found.notes for found in all_findings if found.notes), [])
        refusal = next((found.refusal for found in all_findings if found.refusal), None)
        return ProbeResult([*self._modes.notes(), *notes], refusal, trace)

    def _choose_samples(self, batches: Sequence[Batch]) -> Batch:
        """Returns a micro-batch whose losses are finite. If there is none, it returns one whose inputs are finite."""
        size = min(_MAX_ROWS, len(batches[0]), self._micro_batch_size or _MAX_ROWS)
        size = max(size, _MIN_ROWS)
        pool = batches[0] if len(batches[0]) >= _MIN_ROWS else Batch.join(batches)
        has_tokens = self._task_runner.count_tokens(pool)[:, self._task_runner.term_weights != 0].any(axis=1)
        candidates = np.setdiff1d(np.flatnonzero(has_tokens), find_nonfinite_inputs(pool))
        fallback_rows = candidates[:size]

        for _ in range(_MAX_TRIES):
            rows = candidates[:size]
            if not len(rows):
                break
            is_finite = self._has_finite_losses(pool.take(rows))
            if is_finite is None:
                # Either the size or one of the samples is at fault, so the next try changes both.
                size = max(halve(size), _MIN_ROWS)
                candidates = np.roll(candidates, -size)
            elif is_finite.all():
                return pool.take(rows)
            else:
                candidates = candidates[~np.isin(candidates, rows[~is_finite])]
        return pool.take(fallback_rows[:size])

    @torch.no_grad()
    def _has_finite_losses(self, batch: Batch) -> np.ndarray | None:
        """Returns a flag for each row, or None if the forward pass raises."""
        try:
            losses = self._task_runner.compute_losses(batch, active_terms=self._task_runner.term_weights != 0)
            return losses.isfinite().all(dim=1).cpu().numpy()
        except Exception:
            return None

    @torch.no_grad()
    def _ask_task(self, batch: Batch, findings: _Findings, *, autocast: bool = False) -> None:
        """Calls the task's `model_notes` in fp32. If that fails, it tries fewer samples or the job's precision."""
        precision = self._task_runner.precision
        try:
            samples = Samples(batch, self._task_runner.device)
            with precision.autocast() if autocast else nullcontext():
                findings.notes += self._task_runner.task.model_notes(self._model, samples)
            return
        except JobError as error:
            findings.refusal = str(error)
            return
        except Exception as error:
            should_halve = is_oom(error) and len(batch) > 1
            detail = self._task_runner.describe_error(error, np.arange(len(batch))).detail

        free_unused_memory(self._task_runner.device)
        if should_halve:
            self._ask_task(batch.take(slice(halve(len(batch)))), findings, autocast=autocast)
        elif precision.name != "fp32" and not autocast:
            # Some kernels, such as flash attention, take no fp32.
            self._ask_task(batch, findings, autocast=True)
        elif self._has_finite_losses(batch) is not None:
            # The model itself runs, so no step will show this error.
            findings.notes.append(Note(f"The task's checks of the model were left out, because they raised {detail}"))

    def _check_independence(self, batch: Batch, findings: _Findings) -> None:
        if findings.refusal or len(batch) < _MIN_ROWS or uses_batch_statistics(self._model):
            return
        # A task may have the engine sum statistics over the whole global batch, and its loss then depends on them.
        has_batch_statistics = self._task_runner.task.batch_statistics_size(self._model) > 0
        names = [] if has_batch_statistics else self._dependent_terms(batch, validating=False)
        if not names and self._validates and self._task_runner.task.metrics:
            names = self._dependent_terms(batch, validating=True)
        if names:
            findings.refusal = (
                f"{format_list(names)}: this loss or metric compares samples, because a sample's value changes with "
                "the other samples in its micro-batch. A batch is divided between workers and micro-batches, so the "
                "result would depend on that division. Compute each value from one sample, and put any negatives into "
                "that sample's own row. If no comparison is meant, look in task.model and the loss for a mean, a "
                "softmax or a broadcast over the first axis, or for a missing batch_first=True."
            )

    def _dependent_terms(self, batch: Batch, *, validating: bool) -> list[str]:
        is_exact = self._task_runner.precision.is_exact
        try:
            return find_dependent_terms(self._task_runner, batch, validating=validating, is_exact=is_exact)
        except Exception:
            return []

    def _trace(self, batch: Batch) -> Trace | None:
        """Traces a training pass over the two samples that BatchNorm needs. After a failure, it tries others."""
        rows = np.arange(len(batch))
        size = min(_MIN_ROWS, self._micro_batch_size or _MIN_ROWS)
        for trial_rows in (rows[:size], rows[size : 2 * size], rows[-1:]):
            trace = trace_training_pass(self._replica, batch.take(trial_rows)) if len(trial_rows) else None
            if trace is not None:
                return trace
        return None

    def _freeze_teachers(self, batch: Batch, trace: Trace | None, snapshot: Snapshot) -> None:
        """Returns to evaluation mode each part that arrived in it and runs without gradients, as a teacher does."""
        if trace is None:
            return
        parts = self._modes.parts_that_arrived_in_eval_mode()
        teachers = [part for part in parts if self._runs_without_gradients(part, trace)]
        if not teachers:
            return
        # The mode itself may have cut the gradient off, by switching on a reentrant checkpoint.
        with self._group.sync_errors("while examining the model"):
            self._modes.apply(frozen_parts=teachers)
            local_trace = self._trace(batch)
            snapshot.restore()
        frozen_trace = merge_traces(self._group.all_gather_object(local_trace)) or trace
        self._modes.apply(frozen_parts=[part for part in teachers if self._runs_without_gradients(part, frozen_trace)])

    def _runs_without_gradients(self, part: nn.Module, trace: Trace) -> bool:
        part_ids = {id(parameter) for parameter in part.parameters()}
        is_in_part = [id(parameter) in part_ids for parameter in self._replica.trained_parameters]
        return bool(trace.is_read[is_in_part].any() and not trace.has_gradient[is_in_part].any())


def _unregistered_parameter_notes(model: nn.Module, snapshot: Snapshot) -> list[Note]:
    """Names the tensors that have just got a gradient although the optimiser does not have them, and clears it."""
    registered_ids = {id(parameter) for parameter in model.parameters()}
    names = []
    for name, tensor in snapshot.tensors.items():
        if tensor.is_leaf and tensor.grad is not None and id(tensor) not in registered_ids:
            tensor.grad = None
            names.append(name)
    if not names:
        return []
    text = (
        f"These tensors get a gradient but are never updated, because they are not registered parameters of "
        f"task.model: {format_list(names, _MAX_LISTED_NAMES)}. Make them part of the model, with nn.Parameter, "
        "nn.ModuleList or nn.ParameterList, or call requires_grad_(False) on them."
    )
    return [Note(text)]
