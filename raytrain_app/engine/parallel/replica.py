"""One rank's forward and backward passes, which return their faults and do not raise them."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import to_device
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.memory import free_unused_memory, split_into_micro_batches
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.model_sync import ModelSync
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.parallel.statistics import share_batch_statistics
from raytrain_app.engine.task_runner import MicroBatchError, TaskRunner


@dataclass
class BackwardResult:
    """What one rank knows after its forward and backward passes. All of it is on the host."""

    # This is `[rows, terms]`. It has no rows if a micro-batch raised an exception.
    losses: np.ndarray
    # This is the norm without the loss scale. It is infinite if the gradient or a buffer is not finite in fp32.
    grad_norm: float = 0.0
    # This has a flag for each trained parameter, which is true if this rank's loss reached it.
    used_parameters: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    errors: list[MicroBatchError] = field(default_factory=list)

    @cached_property
    def loss_is_nonfinite(self) -> np.ndarray:
        """A flag for each row, which is true if any of its terms is a NaN or an infinity."""
        return ~np.isfinite(self.losses).all(axis=1)


class Replica:
    """One rank's copy of the model, with its gradients and buffers.

    In both kinds of pass, `token_weights` gives the weight of one token's loss in each term.
    """

    def __init__(
        self, task_runner: TaskRunner, parallel: Parallel, group: Group, base_names: Iterable[str] = ()
    ) -> None:
        model = task_runner.model
        self.trained_parameters = parallel.parameters
        self.task_runner = task_runner
        self.buffers = Buffers(model, base_names)
        self.model_sync = ModelSync(self.buffers, group)
        self.parallel = parallel
        task_runner.model_in_use = parallel.running_pass
        parallel.attach(copy_from_rank_zero=True)
        self._group = group
        self._is_reducer_prepared = False
        # A reentrant checkpoint runs a backward pass of its own, so a parameter may get its gradient in several parts.
        # DDP takes the first part for the whole, so the reduction must then wait for the end of the backward pass.
        # The collectives stay the same, so the ranks need not agree on this. It is None until a graph has been seen.
        self._is_reentrant: bool | None = None
        self.model_sync.copy_from_rank_zero()

    def attach(self, *, copy_from_rank_zero: bool) -> None:
        """Joins the group's reduction, after `parallel.detach`. Every rank must call it."""
        self.parallel.attach(copy_from_rank_zero=copy_from_rank_zero)
        if copy_from_rank_zero:
            self.model_sync.copy_from_rank_zero()
        else:
            self.model_sync.agree()

    def forward_backward(
        self,
        batch: Batch,
        rows: np.ndarray,
        *,
        micro_batch_size: int | None,
        token_weights: np.ndarray,
        loss_scale: float,
        overlap_fn: Callable[[], None],
    ) -> BackwardResult:
        """Leaves on every rank the gradient of all ranks' rows, multiplied by `loss_scale`. Every rank must call it.

        `overlap_fn` runs on the host while the device and the network are busy. It is left out after an exception.
        """
        loss_factors = token_weights * loss_scale * self.parallel.divisor
        micro_batches = split_into_micro_batches(rows, micro_batch_size)
        self.parallel.zero_grad(will_accumulate=len(micro_batches) > 1, is_local=False)
        self._is_reducer_prepared = False

        losses: list[Tensor] = []
        errors = share_batch_statistics(self.task_runner, self._group, self.buffers, batch, micro_batches)
        for index, micro_batch_rows in enumerate([] if errors else micro_batches):
            is_last = index == len(micro_batches) - 1
            losses_or_error = self._run_micro_batch(batch, micro_batch_rows, loss_factors, reduce_gradients=is_last)
            if isinstance(losses_or_error, Tensor):
                losses.append(losses_or_error)
                continue
            errors.append(losses_or_error)
            free_unused_memory(self.task_runner.device)
            # After a single sample has run out of memory, the loop goes on, so that one try finds all such samples.
            if losses_or_error.failure is not None or len(micro_batch_rows) > 1:
                break

        # A rank that failed early, has no rows or has a reentrant model must still take part in the reduction.
        if not self._is_reducer_prepared:
            self.parallel.prepare_for_backward()
        if errors:
            losses = []
        else:
            overlap_fn()
        result = self._finish_reduction(losses, loss_scale)
        result.errors = errors
        return result

    def local_forward_backward(
        self, batch: Batch, rows: np.ndarray, *, token_weights: np.ndarray, loss_scale: float
    ) -> BackwardResult:
        """Runs one micro-batch on this rank alone, and then restores the buffers that were last saved."""
        self.parallel.zero_grad(will_accumulate=True, is_local=True)
        # A compiled model would be compiled again for every new batch size.
        with self.task_runner.eager_mode():
            losses_or_error = self._run_micro_batch(batch, rows, token_weights * loss_scale, reduce_gradients=False)
        if isinstance(losses_or_error, Tensor):
            result = self._read_from_device([losses_or_error], loss_scale)
            result.used_parameters = self.parallel.gradient_counts > 0
            if (self.parallel.gradient_counts > 1).any():
                self._is_reentrant = True
        else:
            free_unused_memory(self.task_runner.device)
            result = BackwardResult(losses=np.zeros((0, len(token_weights))), errors=[losses_or_error])
        self.buffers.restore()
        return result

    def _run_micro_batch(
        self, batch: Batch, rows: np.ndarray, loss_factors: np.ndarray, *, reduce_gradients: bool
    ) -> Tensor | MicroBatchError:
        """Accumulates the gradient of these rows' losses, each term times its factor, and returns the losses.

        An exception is returned as text, so that its traceback and the failed graph are freed when this returns.
        """
        try:
            # The prefetcher recognises only the batch's own arrays, so a whole batch must not be copied.
            micro_batch = batch if np.array_equal(rows, np.arange(len(batch))) else batch.take(rows)
            with self.parallel.running_pass():
                losses = self.task_runner.compute_losses(micro_batch, active_terms=loss_factors != 0)
                self.task_runner.phase = "backward"
                if losses.requires_grad:
                    grad_output = to_device(loss_factors.astype(np.float32), losses.device).expand_as(losses)
                    if self._is_reentrant is None:
                        self._is_reentrant = _has_reentrant_checkpoint(losses)
                    self.parallel.is_reentrant = self._is_reentrant
                    if reduce_gradients and not self._is_reentrant:
                        self.parallel.prepare_for_backward()
                        self._is_reducer_prepared = True
                    with self.task_runner.crashes.running(micro_batch, "backward"):
                        losses.backward(grad_output)
            return losses.detach()
        except Exception as error:
            return self.task_runner.describe_error(error, rows)

    def _finish_reduction(self, losses: list[Tensor], loss_scale: float) -> BackwardResult:
        """Waits for the reduced gradient, and times the part of the reduction that the backward pass did not hide."""
        start = _timestamp(self.task_runner.device)
        used_parameters = self.parallel.finalize_backward()
        end = _timestamp(self.task_runner.device)
        result = self._read_from_device(losses, loss_scale)
        result.used_parameters = used_parameters
        # CUDA events can be compared only once the device has passed them, which the read has made sure of.
        if self._group.world_size > 1:
            self._group.wait_seconds += _seconds_between(start, end)
        return result

    def _read_from_device(self, losses: list[Tensor], loss_scale: float) -> BackwardResult:
        """Copies the gradient's norm and the losses to the host. This is a healthy step's only wait for the device."""
        squared_norm = self.parallel.squared_norm()
        buffers = self.buffers.expected_finite()
        if buffers:
            # Zero times a NaN or an infinity is a NaN, so a bad buffer spoils the norm and a good one leaves it alone.
            buffer_maxima = [maximum.float() for maximum in torch._foreach_norm(buffers, math.inf)]
            squared_norm = squared_norm + 0 * torch.stack(buffer_maxima).sum()

        flat_losses = [micro_batch_losses.flatten() for micro_batch_losses in losses]
        values = torch.cat([squared_norm[None], *flat_losses]).cpu().numpy()
        host_squared_norm = values[0]
        host_losses = values[1:].reshape(-1, len(self.task_runner.terms))
        grad_norm = math.sqrt(host_squared_norm) / loss_scale if np.isfinite(host_squared_norm) else math.inf
        return BackwardResult(losses=host_losses, grad_norm=grad_norm)


def _has_reentrant_checkpoint(losses: Tensor) -> bool:
    """Searches the autograd graph for the node of a reentrant checkpoint. The other kind adds no node."""
    pending = [losses.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if "Checkpoint" in node.name():
            return True
        seen.add(node)
        pending.extend(next_node for next_node, _ in node.next_functions)
    return False


def _timestamp(device: torch.device) -> Any:
    """Marks this moment on the device's timeline without waiting for it. Returns a CUDA event, or else seconds."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def _seconds_between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    milliseconds = start.elapsed_time(end)
    return milliseconds / 1000
