"""One training pass over a few samples, which records the parameters that it reads and those that get a gradient."""

import random
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import seed_everything
from raytrain_app.core.tracing import TorchCall, TraceCalls
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.snapshot import Snapshot
from raytrain_app.model_state.slots import Slot

# Python code can choose its layers by the data after one of these calls. Their results, or their sizes, depend on it.
_VALUE_READS = {"__bool__", "__int__", "__index__", "__float__", "__contains__", "__array__", "item", "tolist", "numpy"}
_VALUE_READS |= {"equal", "allclose", "nonzero", "argwhere", "unique", "masked_select"}
# Under `shard: full`, these packages make calls of their own in the middle of the forward pass.
_SHARDING_PACKAGES = ("torch.distributed.", "raytrain_app.engine.parallel.fsdp.")


@dataclass(frozen=True)
class Trace:
    """What a pass did. Each array has a flag for each trained parameter."""

    is_read: np.ndarray
    has_gradient: np.ndarray
    # This flags those that other samples or later steps may reach, because the code around them may branch.
    may_branch: np.ndarray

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
        may_branch=np.any([trace.may_branch for trace in completed], axis=0),
    )


def trace_training_pass(replica: Replica, batch: Batch, snapshot: Snapshot) -> Trace | None:
    """Runs a batch forward and backward on this rank alone, and clears the gradients. Returns None if that raises."""
    model = replica.task_runner.model
    read_ids: set[int] = set()
    branching_modules: set[nn.Module] = set()
    buffers = replica.buffers
    sharded = _ShardedParameters([buffers.slots[name] for name in buffers.sharded_names & buffers.trained_names])

    def record(call: TorchCall) -> None:
        # The engine's own calls come before and after this phase.
        if replica.task_runner.phase != "forward" or (buffers.sharded_names and _is_called_by_sharding()):
            return
        read_ids.update(map(sharded.id_at_rest, call.tensors))
        if _reads_values(call):
            branching_modules.add(_running_module() or model)

    buffers.save()
    with TraceCalls(record):
        result = replica.local_forward_backward(
            batch, np.arange(len(batch)), token_weights=replica.task_runner.term_weights, loss_scale=1.0
        )
    torch._foreach_zero_(replica.parallel.gradients)
    if result.errors:
        return None
    has_counted = snapshot.has_counted() or bool(buffers.extra_state.changing_names)
    if has_counted or _has_drawn_in_python(seed=int(batch.tags["key"][0])):
        branching_modules.add(model)
    branching_ids = {id(parameter) for module in branching_modules for parameter in module.parameters()}
    return Trace(
        is_read=np.array([id(parameter) in read_ids for parameter in replica.trained_parameters]),
        has_gradient=result.used_parameters,
        may_branch=np.array([id(parameter) in branching_ids for parameter in replica.trained_parameters]),
    )


class _ShardedParameters:
    """While a sharded parameter is gathered, its slot holds another object, with which the pass computes."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = [(slot, id(slot.get())) for slot in slots]
        # The references are weak, because a gathered weight keeps its memory while anything refers to it.
        self._known: dict[int, tuple[weakref.ref[Any], int]] = {}

    def id_at_rest(self, tensor: Tensor) -> int:
        """Returns the id of the parameter for which a tensor stands, or else its own."""
        if not self._slots or not isinstance(tensor, nn.Parameter) or not tensor.requires_grad:
            return id(tensor)
        if id(tensor) not in self._known or self._known[id(tensor)][0]() is not tensor:
            self._known[id(tensor)] = (weakref.ref(tensor), id(tensor))
            self._known |= {id(slot.get()): (weakref.ref(slot.get()), rest_id) for slot, rest_id in self._slots}
        _, rest_id = self._known[id(tensor)]
        return rest_id


def _reads_values(call: TorchCall) -> bool:
    if call.name == "__getitem__":
        return any(index.dtype == torch.bool for index in call.tensors[1:])
    # With only a condition, `where` is `nonzero`.
    return call.name in _VALUE_READS or (call.name == "where" and isinstance(call.result, tuple))


def _running_module() -> nn.Module | None:
    """Returns the innermost module on the call stack that has submodules to choose from."""
    for frame in _frames():
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and next(owner.children(), None) is not None:
            return owner
    return None


def _is_called_by_sharding() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(_SHARDING_PACKAGES) for frame in _frames())


def _frames() -> Iterator[FrameType]:
    """Yields the frames of the call stack, from the innermost."""
    frame = sys._getframe(1)
    yield frame
    while frame.f_back is not None:
        frame = frame.f_back
        yield frame


def _has_drawn_in_python(seed: int) -> bool:
    """Returns whether Python's or NumPy's generator has moved since it was seeded, as stochastic depth makes it."""
    next_draws = (random.random(), np.random.random())
    seed_everything(seed)
    return next_draws != (random.random(), np.random.random())
