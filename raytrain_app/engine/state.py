"""The state of training: the model, the optimiser, the EMA of the weights, and the counters that go with them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.base import RunBase
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.guard.spikes import SpikeDetector
from raytrain_app.engine.memory import MicroBatch
from raytrain_app.engine.model_checkpoint import load_model_entries, model_entries, stored_names
from raytrain_app.engine.optimizer import ScheduledOptimizer
from raytrain_app.engine.parallel.group import Group, PeerLost
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.precision import LossScale
from raytrain_app.engine.schedules import ema_decay
from raytrain_app.errors import Diverged
from raytrain_app.model_state.shards import RowShard
from raytrain_app.model_state.stored import Loadable, load_into, row_chunks

# `torch.nn.utils.clip_grad_norm_` adds the same amount to the norm.
_CLIP_EPSILON = 1e-6


class TrainState:
    """Holds what training changes. All of it but `micro_batch` is the same on every rank, unless the run is sharded.

    A rank of a sharded run has only its own rows of the optimiser's state and the EMA. The methods that all ranks must
    then call together say so.

    Only `apply_update` changes the weights, the optimiser, the EMA and the loss scale, so a skipped step leaves them
    bit-identical.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ResolvedConfig,
        *,
        parallel: Parallel,
        group: Group,
        is_fp16: bool,
        buffers: Buffers,
        base: RunBase | None = None,
    ) -> None:
        self._config = config
        self._buffers = buffers
        self.model = model
        self.parallel = parallel
        self._group = group
        # A fine-tuned model has a base, which is no part of the state but for any tensors of it that have changed.
        self.base = base
        if base is not None:
            base.attach(buffers)
        # These are the parameters that are trained. Gradients, flags and `ema` all follow their order.
        self.parameters = parallel.parameters
        self._names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        # `step` counts all steps, and `updates` only those that were applied. The schedules follow `updates`.
        self.step = 0
        self.updates = 0
        # This is the learning rate of the last update.
        self.lr = 0.0
        # Rollbacks lower this factor on the schedule's rate, and `rollback.py` stores it.
        self.lr_factor = 1.0
        # This is the lowest validation loss so far.
        self.best: float | None = None
        # This is true if the state was loaded from a checkpoint that a run of format version 1 wrote.
        self.was_saved_by_version_1 = False
        self.optimizer = ScheduledOptimizer(model, config, parallel, group)
        self._weights = self.optimizer.weights
        self.loss_scale = LossScale(value=config.train.loss_scale if is_fp16 else 1.0, dynamic=is_fp16)
        self.micro_batch = MicroBatch(ceiling=config.train.micro_batch_size)
        self.spike_detector = SpikeDetector(config.guard)
        # Each of these has the shape of what this rank updates of its parameter.
        self.ema: list[Tensor] | None = None
        self.reset_ema()
        # Together with the model's entries, these make the state dict of step 0.
        self.initial_values = self._values()

    @property
    def is_sharded(self) -> bool:
        """Whether this rank holds only a part of the state, which is then of no use without the other ranks."""
        return self.parallel.shard != "none"

    def reset_ema(self) -> None:
        """Starts the EMA, if the job has one, from the current weights."""
        if self._config.train.ema_decay is not None:
            self.ema = [weights.detach().clone() for weights in self._weights.tensors()]

    @torch.no_grad()
    def apply_update(self, *, used_parameters: np.ndarray, grad_norm: float, loss_scale: float) -> None:
        """Unscales and clips the gradients, steps the optimiser, and updates the EMA. Every rank must call it.

        The gradients include `loss_scale`, and `grad_norm` does not.
        """
        gradients = self.parallel.local_gradients()
        max_norm = self._config.optim.clip_norm or math.inf
        clip_factor = min(1.0, max_norm / (grad_norm + _CLIP_EPSILON))
        factor = clip_factor / loss_scale
        if factor != 1:
            torch._foreach_mul_(list(gradients), factor)
        self.lr = self.optimizer.step(used_parameters, update=self.updates, lr_factor=self.lr_factor)
        self.parallel.publish_weights()
        self._update_ema()
        self.updates += 1
        self.loss_scale.update(loss_scale)
        self.spike_detector.record(grad_norm)

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Swaps the EMA's weights into the model for a while, so no second model is needed. The buffers stay.

        In a sharded run, every rank must enter it and leave it.
        """
        if self.ema is None:
            yield
            return
        with self._swapped(self.ema, by_pointer=not self.is_sharded):
            yield

    @contextmanager
    def use_weights(self, values: Sequence[Loadable]) -> Iterator[None]:
        """Gives the trained parameters these whole values for a while. Their own wait on the host.

        In a sharded run, every rank must enter it and leave it.
        """
        own_rows = [torch.empty_like(weights, device="cpu") for weights in self._weights.tensors()]
        for target, source in zip(self._weights.entries(own_rows), values, strict=True):
            load_into(target, source)
        with self._swapped(own_rows, by_pointer=False):
            yield

    def ema_entries(self) -> dict[str, Tensor | RowShard]:
        """Returns the live EMA by the names of the parameters. It is empty if the job has none."""
        if self.ema is None:
            return {}
        return dict(zip(self._names, self._weights.entries(self.ema), strict=True))

    def describe_base(self) -> dict[str, Any] | None:
        """Returns the base's record for a checkpoint or an export, with the names of the tensors that have changed."""
        if self.base is None or self.base.record is None:
            return None
        return self.base.record.to_json() | {"changed": sorted(self.base.changed_names())}

    def is_finite(self) -> bool:
        """Returns whether the trained weights, their EMA and the optimiser's state are free of NaN and infinity.

        In a sharded run, every rank must call it, and all get the same answer.
        """
        is_finite = self._is_own_part_finite()
        return not self._group.any(not is_finite) if self.is_sharded else is_finite

    def _is_own_part_finite(self) -> bool:
        tensors: list[Tensor] = [*self._weights.tensors(), *(self.ema or ())]
        tensors.extend(self._buffers.changing_values())
        tensors.extend(self.optimizer.state_tensors())
        non_empty = [tensor.detach() for tensor in tensors if tensor.numel()]
        # On the CPU, this is many times faster than a maximum norm. A NaN reaches both extremes.
        extremes = [extreme for tensor in non_empty for extreme in tensor.aminmax()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def check_finite(self) -> None:
        """Raises Diverged if this rank's part of the state is not fit to be saved. It runs no collective."""
        if not self._is_own_part_finite():
            raise Diverged(
                "The model diverged: its weights or optimiser state are not finite, so they were not saved. "
                "Run the job again with a lower optim.lr to continue from the last checkpoint."
            )

    def prepare_state_dict(self) -> None:
        """Must come before `state_dict` in a sharded run, on every rank, whenever the state has changed."""
        self.optimizer.prepare_state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Returns JSON values, and the live tensors of `model_entries`, `optimizer/KEY/NAME` and `ema/NAME`.

        `micro_batch` differs between the ranks, so it has a state dict of its own and is not included.
        """
        state_dict = self._values()
        omitted = set()
        if self.base is not None and (base := self.describe_base()):
            state_dict["base"] = base
            omitted = _unchanged_names(base) | self.base.omitted_tables()
        state_dict |= model_entries(self._buffers, omitted)
        state_dict |= self.optimizer.state_dict()
        state_dict |= {f"ema/{name}": entry for name, entry in self.ema_entries().items()}
        return state_dict

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a stored state. Raises JobError if its parameters are not those of this model.

        A fine-tuned model must have adopted the state's base first.
        """
        if self.base is not None:
            self.base.restore(but_for=stored_names(state_dict))
        load_model_entries(self._buffers, state_dict)
        if self.parallel.shard == "full":
            # This only drops gathered copies. Under the other settings, every rank has loaded the whole weights.
            self.parallel.publish_weights()
        self.optimizer.load_state_dict(state_dict)
        self._load_ema(state_dict)
        self.step = state_dict["step"]
        self.updates = state_dict["updates"]
        self.lr = state_dict["lr"]
        self.best = state_dict["best"]
        self.was_saved_by_version_1 = "run_format_version" not in state_dict
        self.loss_scale.load_state_dict(state_dict["loss_scale"])
        self.spike_detector.load_state_dict(state_dict["spikes"])

    def _values(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "updates": self.updates,
            "lr": self.lr,
            "best": self.best,
            "run_format_version": 2,
            "loss_scale": self.loss_scale.state_dict(),
            "spikes": self.spike_detector.state_dict(),
        }

    def _update_ema(self) -> None:
        max_decay = self._config.train.ema_decay
        if self.ema is not None and max_decay is not None:
            torch._foreach_lerp_(self.ema, list(self._weights.tensors()), 1 - ema_decay(max_decay, self.updates))

    @contextmanager
    def _swapped(self, others: list[Tensor], *, by_pointer: bool) -> Iterator[None]:
        """Exchanges this rank's weights with these tensors for a while."""
        indices = range(len(others))
        self._swap(others, indices, by_pointer=by_pointer)
        has_peers = True
        try:
            yield
        except PeerLost:
            has_peers = False
            raise
        finally:
            # A sharded run that has lost a rank restarts from its checkpoint, so its state no longer matters.
            if has_peers or not self.is_sharded:
                # The reverse order also restores parameters that share memory.
                self._swap(others, reversed(indices), by_pointer=by_pointer)

    @torch.no_grad()
    def _swap(self, others: list[Tensor], indices: Iterable[int], *, by_pointer: bool) -> None:
        if self.is_sharded:
            # Under `shard: full`, the other ranks may still be gathering this rank's rows for passes of their own.
            self._group.all_reduce([0])
        all_weights = self._weights.tensors()
        for index in indices:
            weights = all_weights[index]
            other = others[index]
            if by_pointer:
                weights.data, other.data = other.data, weights.data
            else:
                _swap_values(weights, other)
        self.parallel.publish_weights()

    def _load_ema(self, state_dict: Mapping[str, Any]) -> None:
        if self.ema is None:
            return
        entries = self._weights.entries(self.ema)
        for index, (name, weights) in enumerate(zip(self._names, self._weights.tensors(), strict=True)):
            if f"ema/{name}" in state_dict:
                load_into(entries[index], state_dict[f"ema/{name}"])
            else:
                # The stored run had no EMA, so it starts from the weights that have just been loaded.
                self.ema[index].copy_(weights)


def _swap_values(first: Tensor, second: Tensor) -> None:
    """Works through the rows in small ranges, so that the device needs almost no room."""
    first_rows, second_rows = torch.atleast_1d(first, second)
    for rows in row_chunks(len(first_rows), first_rows[:1].nbytes):
        kept = first_rows[rows].clone()
        first_rows[rows] = second_rows[rows]
        second_rows[rows] = kept


def _unchanged_names(base: Mapping[str, Any]) -> set[str]:
    return set(base["tensors"]).difference(base["changed"])
