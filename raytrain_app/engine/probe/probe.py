"""The probe, which examines the model on a few real samples before the first step and leaves no trace."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples
from raytrain_app.core.notes import Note
from raytrain_app.engine.memory import free_unused_memory, halve
from raytrain_app.engine.modes import TrainingModes, eval_mode
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.changing import find_changing_tensors
from raytrain_app.engine.probe.independence import find_dependent_terms, has_hidden_batch_norm, score_rows
from raytrain_app.engine.probe.samples import MIN_ROWS, choose_samples, has_finite_losses
from raytrain_app.engine.probe.snapshot import Snapshot
from raytrain_app.engine.probe.teachers import Teachers
from raytrain_app.engine.probe.trace import Trace, merge_traces, trace_training_pass
from raytrain_app.engine.probe.unsaved import unsaved_state_notes
from raytrain_app.errors import JobError, format_list

_MAX_LISTED_NAMES = 6
# The losses in training mode count as those in evaluation mode up to this relative difference.
_SAME_LOSS_TOLERANCE = 1e-5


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
    # These name the tensors that a forward pass changes.
    changing_names: set[str] = field(default_factory=set)


class Probe:
    """Runs each check on every rank, on that rank's own samples, and combines the results.

    An exception from the model only ends the check that met it. The first step then meets it too, under the guard.
    """

    def __init__(
        self,
        replica: Replica,
        modes: TrainingModes,
        teachers: Teachers,
        group: Group,
        *,
        micro_batch_size: int | None,
        validates: bool,
    ) -> None:
        self._replica = replica
        self._task_runner = replica.task_runner
        self._model = replica.task_runner.model
        self._modes = modes
        self._teachers = teachers
        self._group = group
        self._micro_batch_size = micro_batch_size
        self._validates = validates

    def run(self, batches: Sequence[Batch]) -> ProbeResult:
        """Examines the model on samples of this rank's first shards, and settles its modes. All ranks must call it."""
        with self._group.sync_errors("while examining the model"):
            snapshot = Snapshot(self._model, self._task_runner.task, self._task_runner.device)
        # Other batch sizes would make a compiled model compile again.
        with torch.compiler.set_stance("force_eager"):
            with self._group.sync_errors("while examining the model"), snapshot.watch():
                findings = _Findings()
                with eval_mode(self._model):
                    whole_rows, batch = choose_samples(self._task_runner, batches, self._micro_batch_size)
                    if len(batch):
                        self._ask_task(whole_rows, findings)
                snapshot.restore()
                with suppress(Exception):
                    self._compare_passes(batch, snapshot, findings)
                snapshot.restore()
                self._find_changing_tensors(batch, snapshot, findings)
                local_trace = self._trace(batch, snapshot)
                findings.notes += _unregistered_parameter_notes(self._model, snapshot)
                snapshot.restore()
            trace = merge_traces(self._group.all_gather_object(local_trace))
            if not self._teachers.are_known:
                self._find_teachers(batch, trace, snapshot)
                self._teachers.are_known = True

        # The ranks' notes differ only in the numbers that they quote, so the first rank that has any speaks for all.
        all_findings = self._group.all_gather_object(findings)
        buffers = self._replica.buffers
        buffers.set_changing(buffers.changing_names.union(*(found.changing_names for found in all_findings)))
        buffers.is_examined = True
        notes = next((found.notes for found in all_findings if found.notes), [])
        refusal = next((found.refusal for found in all_findings if found.refusal), None)
        return ProbeResult([*self._modes.notes(), *notes], refusal, trace)

    @torch.no_grad()
    def _ask_task(self, batch: Batch, findings: _Findings, *, autocast: bool = False) -> None:
        """Calls the task's `model_notes` in fp32. If that fails, it tries fewer samples or the job's precision."""
        precision = self._task_runner.precision
        try:
            samples = Samples(batch, self._task_runner.device)
            with (
                self._task_runner.model_in_use(),
                self._task_runner.crashes.running(batch),
                precision.autocast() if autocast else nullcontext(),
            ):
                findings.notes += self._task_runner.task.model_notes(self._model, samples)
            return
        except JobError as error:
            findings.refusal = str(error)
            return
        except Exception as error:
            described = self._task_runner.describe_error(error, np.arange(len(batch)))

        free_unused_memory(self._task_runner.device)
        if described.failure is None and len(batch) > 1:
            self._ask_task(batch.take(slice(halve(len(batch)))), findings, autocast=autocast)
        elif precision.name != "fp32" and not autocast:
            # Some kernels, such as flash attention, take no fp32.
            self._ask_task(batch, findings, autocast=True)
        elif has_finite_losses(self._task_runner, batch) is not None:
            # The model itself runs, so no step will show this error.
            text = f"The task's checks of the model were left out, because they raised {described.detail}"
            findings.notes.append(Note(text))

    def _compare_passes(self, batch: Batch, snapshot: Snapshot, findings: _Findings) -> None:
        """Looks for a comparison of samples in each mode, and for state that training changes and no export holds."""
        if findings.refusal or len(batch) < MIN_ROWS:
            return
        task_runner = self._task_runner
        batch = batch.take(slice(len(batch) // 2 * 2))
        rows = range(len(batch))
        # A task may have the engine sum statistics over the whole global batch, and its loss then depends on them.
        is_testable = not task_runner.task.batch_statistics_size(self._model) and not has_hidden_batch_norm(self._model)
        validating = self._validates and bool(task_runner.task.metrics)

        eval_losses = None
        with suppress(Exception), eval_mode(self._model):
            if is_testable:
                eval_losses = score_rows(task_runner, batch, rows, validating=validating)
                if names := find_dependent_terms(task_runner, batch, eval_losses, validating=validating).names:
                    findings.refusal = _describe_comparison(names)
                    return
        snapshot.restore()

        losses = score_rows(task_runner, batch, rows)
        # A layer that updates running statistics may rightly normalise by its batch, as BatchNorm does.
        changed_tensors = [snapshot.tensors[name] for name in snapshot.changed_names() if name in snapshot.tensors]
        has_running_statistics = any(tensor.is_floating_point() and tensor.ndim for tensor in changed_tensors)
        findings.notes += unsaved_state_notes(task_runner, self._replica.buffers, batch, snapshot)
        snapshot.restore()
        is_trained = task_runner.term_weights != 0
        is_tested = eval_losses is not None and np.allclose(
            losses[:, is_trained], eval_losses[:, is_trained], rtol=_SAME_LOSS_TOLERANCE, atol=0
        )
        if not is_testable or is_tested or has_running_statistics:
            return

        names, is_random = find_dependent_terms(task_runner, batch, losses, validating=False)
        if names and is_random:
            text = (
                f"{format_list(names)}: in training, a sample's loss changes with the other samples in its "
                "micro-batch. That suits mixup, but the result depends on scaling.workers and train.micro_batch_size. "
                "If the loss compares samples, put any negatives into each sample's own row."
            )
            findings.notes.append(Note(text))
        elif names:
            findings.refusal = _describe_comparison(names)

    def _find_changing_tensors(self, batch: Batch, snapshot: Snapshot, findings: _Findings) -> None:
        """Looks only once in a run, so that what is guarded does not depend on when the run restarts."""
        buffers = self._replica.buffers
        if buffers.is_examined:
            return
        with suppress(Exception):
            score_rows(self._task_runner, batch, range(len(batch)))
            if names := snapshot.written_narrowed_names():
                findings.refusal = findings.refusal or _describe_narrowed_writes(names)
            findings.changing_names = find_changing_tensors(self._task_runner, buffers, batch, snapshot)
        snapshot.restore()

    def _trace(self, batch: Batch, snapshot: Snapshot) -> Trace | None:
        """Traces a training pass over one sample, or over the two that BatchNorm may need, or else over others."""
        rows = np.arange(len(batch))
        for trial_rows in (rows[:1], rows[:MIN_ROWS], rows[MIN_ROWS : 2 * MIN_ROWS], rows[-1:]):
            trace = trace_training_pass(self._replica, batch.take(trial_rows), snapshot) if len(trial_rows) else None
            if trace is not None:
                return trace
            snapshot.restore()
        return None

    def _find_teachers(self, batch: Batch, trace: Trace | None, snapshot: Snapshot) -> None:
        """Returns to evaluation mode each part that arrived in it and runs without gradients, as a teacher does."""
        parts = self._modes.parts_that_arrived_in_eval_mode()
        suspects = [part for part in parts if trace is not None and self._runs_without_gradients(part, trace)]
        self._teachers.set_parts(suspects)
        if trace is None or not suspects:
            return
        # The mode itself may have cut the gradient off, by switching on a reentrant checkpoint.
        with self._group.sync_errors("while examining the model"), snapshot.watch():
            local_trace = self._trace(batch, snapshot)
            snapshot.restore()
        frozen_trace = merge_traces(self._group.all_gather_object(local_trace)) or trace
        self._teachers.set_parts([part for part in suspects if self._runs_without_gradients(part, frozen_trace)])

    def _runs_without_gradients(self, part: nn.Module, trace: Trace) -> bool:
        is_in_part = self._teachers.parameter_flags(part)
        return bool(trace.is_read[is_in_part].any() and not trace.has_gradient[is_in_part].any())


def resumes_despite(refusal: str) -> str:
    """Returns the warning that stands for a refusal in a run that has begun, which can always be resumed."""
    return f"This run resumes, but a new one would be refused. {refusal}"


def _describe_comparison(names: Sequence[str]) -> str:
    return (
        f"{format_list(names)}: this loss or metric compares samples, because a sample's value changes with "
        "the other samples in its micro-batch. A batch is divided between workers and micro-batches, so the "
        "result would depend on that division. Compute each value from one sample, and put any negatives into "
        "that sample's own row. If no comparison is meant, look in task.model and the loss for a mean, a "
        "softmax or a broadcast over the first axis, or for a missing batch_first=True."
    )


def _describe_narrowed_writes(names: Sequence[str]) -> str:
    return (
        f"The forward pass writes to frozen weights that are held in 16 bits, where small changes are rounded away: "
        f"{format_list(names, _MAX_LISTED_NAMES)}. Set finetune.frozen_dtype: fp32."
    )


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
