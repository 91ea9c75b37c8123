"""Finding the rows whose finite but absurd values would wreck a model's running statistics.

Such a row does little to the training loss, because BatchNorm scales it away. The running variance keeps it for
a hundred steps or more, though, and spoils every validation and export in that time.

A row is an outlier only on two pieces of evidence. The running statistics jumped in its step, and the row is far
beyond both those statistics and the other rows where it enters them. Nothing is remembered between steps, so a resumed
run decides alike.
"""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.config.schema import Guard
from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.guard.layers import Call, CallMode, has_rows
from raytrain_app.engine.guard.recovery import NO_ROWS, Recovery
from raytrain_app.engine.guard.tracked import TrackedTensor
from raytrain_app.engine.memory import free_unused_memory, split_into_micro_batches
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.errors import JobError
from raytrain_app.model_state.slots import Slot

# A float tensor is taken for a running statistic if the forward pass changes it, or if its name has one of these words.
_STATISTIC_NAME = re.compile(r"(^|_)(running|moving|mean|var|variance|std)(_|$)")
# A larger tensor is a queue or a codebook, which would take too long to compare in every step.
_MAX_STATISTIC_SIZE = 2**16
# The rows are looked at if a step multiplies a statistic by more than this.
_JUMP = 10
# In validation no statistic moves. The rows are looked at if a loss is more than this many times the median.
_LOSS_JUMP = 100
# An outlier is more than this many times as large as the next row, and as the running standard deviation.
_GAP = 1000
# Among fewer rows than this, such a gap may open in one channel by chance, so only the whole rows are compared.
_MIN_ROWS_BY_CHANNEL = 8


class OutlierWatch:
    """Looks for outliers on one rank, in the tries whose running statistics jump.

    Each try calls `compare_statistics` after its passes, and `find_rows` once it has read its result from the device.
    """

    def __init__(self, replica: Replica, settings: Guard) -> None:
        self._buffers = replica.buffers
        self._task_runner = replica.task_runner
        self._injects_outliers = any(fault.kind == "outlier" for fault in settings.faults)
        # The statistics were picked from this list, which `Buffers` replaces when it finds another changing tensor.
        self._guarded: list[TrackedTensor] | None = None
        self._statistics: list[TrackedTensor] = []
        self._has_jumped: Tensor | None = None

    def check_injected_faults(self) -> None:
        """Refuses to inject an outlier that the guard would not look for, since the model would then train on it."""
        if self._injects_outliers and not any(self._moves(tracked.slot) for tracked in self._find_statistics()):
            raise JobError(
                "guard.faults has an outlier, but the model has no running statistics for it to wreck, such as those "
                "of a BatchNorm in training mode. Remove that fault, or inject a spike and set guard.spike_factor."
            )

    def compare_statistics(self) -> None:
        """Compares the statistics with the copies that were saved at the start of the step."""
        before = []
        after = []
        for tracked in self._find_statistics():
            tensor = tracked.slot.get()
            if tensor is not None and tracked.values is not None and tensor.shape == tracked.values.shape:
                before.append(tracked.values.flatten())
                after.append(tensor.flatten())
        if not before:
            return
        with torch.no_grad():
            # A statistic near zero, such as the variance of a rare category, may rightly grow by any factor.
            limits = torch.cat(before).abs_().clamp_(min=1).mul_(_JUMP)
            has_jumped = (torch.cat(after).abs_() > limits).any()
        # The copy is complete once the try has read its losses, so it adds no wait for the device.
        self._has_jumped = has_jumped.to("cpu", non_blocking=True)

    def find_rows(self, recovery: Recovery) -> np.ndarray:
        """Returns the try's outliers. It changes no gradient and no buffer, so a false lead costs no retry."""
        has_jumped = bool(self._has_jumped)
        self._has_jumped = None
        if not has_jumped:
            return NO_ROWS
        state_after_try = Buffers(self._task_runner.model)
        state_after_try.set_changing(self._buffers.changing_names)
        outliers = [NO_ROWS]
        with state_after_try.left_unchanged():
            for rows in split_into_micro_batches(recovery.rows, recovery.micro_batch_size):
                self._buffers.restore()
                outliers.append(_find_outliers(self._task_runner, recovery.batch, rows, validating=False))
        return np.concatenate(outliers)

    def _find_statistics(self) -> list[TrackedTensor]:
        if self._guarded is not self._buffers.guarded:
            self._guarded = self._buffers.guarded
            self._statistics = [tracked for tracked in self._guarded if self._is_statistic(tracked.slot)]
        return self._statistics

    def _moves(self, statistic: Slot) -> bool:
        """Returns False for a frozen BatchNorm's statistics, and for a constant that is only named like a statistic."""
        if statistic.key != "running_var":
            return statistic.name in self._buffers.changing_names
        # The probe holds BatchNorm's statistics still, so it never sees them change.
        module_name, _, _ = statistic.name.rpartition(".")
        return self._task_runner.model.get_submodule(module_name).training

    def _is_statistic(self, slot: Slot) -> bool:
        tensor = slot.get()
        if tensor is None or not tensor.is_floating_point() or tensor.layout != torch.strided:
            return False
        if tensor.numel() > _MAX_STATISTIC_SIZE or tensor.element_size() == 1 or tensor.device != self._buffers.device:
            return False
        return slot.name in self._buffers.changing_names or bool(_STATISTIC_NAME.search(slot.key))


def find_validation_outliers(task_runner: TaskRunner, batch: Batch, rows: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Returns the rows that training would drop as outliers, if one of `losses` is large enough to spoil their mean."""
    if len(rows) < 2 or losses.max() <= _LOSS_JUMP * max(1, np.quantile(losses, 0.5, method="lower")):
        return NO_ROWS
    if not any(name.endswith("running_var") for name, _ in task_runner.model.named_buffers()):
        return NO_ROWS
    return _find_outliers(task_runner, batch, rows, validating=True)


@torch.no_grad()
def _find_outliers(task_runner: TaskRunner, batch: Batch, rows: np.ndarray, *, validating: bool) -> np.ndarray:
    """Runs a forward pass over one micro-batch, and returns its outliers."""
    if len(rows) < 2:
        return NO_ROWS
    watcher = _MagnitudeWatcher(batch.tags["source"][rows], validating=validating)
    active_terms = None if validating else task_runner.term_weights != 0
    has_failed = False
    try:
        with task_runner.eager_mode(), watcher:
            task_runner.compute_losses(batch.take(rows), active_terms)
    except Exception:
        # The model has just run these rows, so it lacks memory or cannot run without gradients. What was seen counts.
        has_failed = True
    if has_failed:
        free_unused_memory(task_runner.device)
    return rows[watcher.is_outlier]


class _MagnitudeWatcher(CallMode):
    """Flags the outliers at the first layer with running statistics that has any."""

    def __init__(self, sources: np.ndarray, *, validating: bool) -> None:
        super().__init__()
        self.is_outlier = np.zeros(len(sources), bool)
        self._sources = sources
        self._validating = validating

    def run(self, call: Call) -> Any:
        if self.is_outlier.any() or not has_rows(call.input, len(self._sources)):
            return call.run()
        running_mean = call.running_mean
        running_var = call.running_var
        if running_mean is not None and running_var is not None:
            if self._validating or call.updates_running_statistics:
                self._judge(self._magnitudes_by_channel(call.input, running_mean, running_var))
        elif call.reduces_first_axis and not self._validating:
            magnitudes = call.input.abs().reshape(len(self._sources), -1).amax(dim=1, keepdim=True)
            # Values that are never negative may be the squares of a variance, which would square a gap too.
            self._judge(magnitudes if (call.input < 0).any() else magnitudes.sqrt())
        return call.run()

    def _magnitudes_by_channel(self, values: Tensor, running_mean: Tensor, running_var: Tensor) -> Tensor:
        """Returns each row's largest distance from the mean as `[rows, channels]`, in standard deviations."""
        # The axes are the rows, any axis that was merged with them, the channels, and the positions in a picture.
        values = values.reshape(len(self._sources), len(values) // len(self._sources), len(running_mean), -1)
        above = values.amax(dim=(1, 3)) - running_mean
        below = running_mean - values.amin(dim=(1, 3))
        return torch.maximum(above, below) / running_var.clamp(min=1).sqrt()

    def _judge(self, magnitudes: Tensor) -> None:
        host_magnitudes = magnitudes.cpu().double().numpy()
        if not np.isfinite(host_magnitudes).all():
            return
        # Each source may have a scale of its own, so a row is compared only with the rows of its source.
        for source in np.unique(self._sources):
            is_in_source = self._sources == source
            self.is_outlier[is_in_source] = _flag_rows_beyond_gap(host_magnitudes[is_in_source])


def _flag_rows_beyond_gap(magnitudes: np.ndarray) -> np.ndarray:
    """Flags the few rows of `[rows, channels]` that a wide gap parts from all the other rows, in any channel."""
    row_count = len(magnitudes)
    if row_count < 2:
        return np.zeros(row_count, bool)
    if row_count < _MIN_ROWS_BY_CHANNEL:
        magnitudes = magnitudes.max(axis=1, keepdims=True)
    descending = np.sort(magnitudes, axis=0)[::-1]
    max_outliers = max(1, row_count // 4)
    largest = descending[:max_outliers]
    is_before_gap = largest > _GAP * np.maximum(descending[1 : max_outliers + 1], 1)
    smallest_outlier = np.where(is_before_gap, largest, np.inf).min(axis=0)
    # A sparse channel has one value in most rows, so those say nothing about how large its other values may be.
    is_sparse = (magnitudes == descending[row_count // 2]).sum(axis=0) > row_count / 2
    return ((magnitudes >= smallest_outlier) & ~is_sparse).any(axis=1)
