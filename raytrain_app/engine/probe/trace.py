"""One training pass over a few samples, which records the parameters that it reads and those that get a gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.core.tracing import TorchCall, TraceCalls
from raytrain_app.engine.parallel.replica import Replica

# Python code can choose its layers by the data only after one of these calls.
_VALUE_READS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy"}


@dataclass(frozen=True)
class Trace:
    """What a pass did. Each array has a flag for each trained parameter."""

    is_read: np.ndarray
    has_gradient: np.ndarray
    # This is true if the code read a tensor's values in Python, so that other samples may reach other layers.
    may_branch: bool

    @property
    def is_cut_off(self) -> np.ndarray:
        """Flags the parameters that the forward pass used, but that the backward pass did not reach."""
        return self.is_read & ~self.has_gradient


def merge_traces(traces: Sequence[Trace | None]) -> Trace | None:
    """Returns what any of the ranks' passes did, or None if no rank completed one."""
    completed = [trace for trace in traces if trace is not None]
    if not completed:
        return None
    return Trace(
        is_read=np.any([trace.is_read for trace in completed], axis=0),
        has_gradient=np.any([trace.has_gradient for trace in completed], axis=0),
        may_branch=any(trace.may_branch for trace in completed),
    )


def trace_training_pass(replica: Replica, batch: Batch) -> Trace | None:
    """Runs a batch forward and backward on this rank alone, and clears the gradients. Returns None if that raises."""
    read_ids: set[int] = set()
    call_names: set[str] = set()

    def record(call: TorchCall) -> None:
        # The engine's own calls come before and after this phase.
        if replica.task_runner.phase == "forward":
            read_ids.update(map(id, call.tensors))
            call_names.add(call.name)

    replica.buffers.save()
    with TraceCalls(record):
        result = replica.local_forward_backward(
            batch, np.arange(len(batch)), token_weights=replica.task_runner.term_weights, loss_scale=1.0
        )
    torch._foreach_zero_(replica.reducer.gradients)
    if result.errors:
        return None
    return Trace(
        is_read=np.array([id(parameter) in read_ids for parameter in replica.trained_parameters]),
        has_gradient=result.used_parameters,
        may_branch=not _VALUE_READS.isdisjoint(call_names),
    )
