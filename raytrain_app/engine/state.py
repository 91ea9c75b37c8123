"""The state of training: the model, the optimiser, the EMA of the weights, and the counters that go with them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.base import RunBase
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.guard.spikes import SpikeDetector
from raytrain_app.engine.memory import MicroBatch, copy_to_host
from raytrain_app.engine.model_checkpoint import load_model_entries, model_entries, stored_names
from raytrain_app.engine.optimizer import ScheduledOptimizer
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.precision import LossScale
from raytrain_app.engine.schedules import ema_decay
from raytrain_app.errors import Diverged
from raytrain_app.model_state.exported import EXTRA_FILE_STEM, dense_tensors_of, extra_tensors, keys_of_tensors

# `torch.nn.utils.clip_grad_norm_` adds the same amount to the norm.
_CLIP_EPSILON = 1e-6


class TrainState:
    """Holds what training changes. All of it but `micro_batch` is the same on every rank.

    Only `apply_update` changes the weights, the optimiser, the EMA and the loss scale, so a skipped step leaves them
    bit-identical.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ResolvedConfig,
        *,
        parallel: Parallel,
        is_fp16: bool,
        buffers: Buffers,
        base: RunBase | None = None,
    ) -> None:
        self._config = config
        self._buffers = buffers
        self.model = model
        self.parallel = parallel
        # A fine-tuned model has a base, which is no part of the state but for any tensors of it that have changed.
        self.base = base
        if base is not None:
            base.attach(buffers)
        # These are the parameters that are trained. Gradients, flags and `ema` all follow their order.
        self.parameters = parallel.parameters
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
        self.optimizer = ScheduledOptimizer(model, config)
        self.loss_scale = LossScale(value=config.train.loss_scale if is_fp16 else 1.0, dynamic=is_fp16)
        self.micro_batch = MicroBatch(ceiling=config.train.micro_batch_size)
        self.spike_detector = SpikeDetector(config.guard)
        self.ema: list[Tensor] | None = None
        self.reset_ema()
        # Together with the model's entries, these make the state dict of step 0.
        self.initial_values = self._values()

    def reset_ema(self) -> None:
        """Starts the EMA, if the job has one, from the current weights."""
        if self._config.train.ema_decay is not None:
            self.ema = [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def apply_update(self, *, used_parameters: np.ndarray, grad_norm: float, loss_scale: float) -> None:
        """Unscales and clips the gradients, steps the optimiser, and updates the EMA.

        The gradients include `loss_scale`, and `grad_norm` does not.
        """
        gradients = self.parallel.local_gradients()
        max_norm = self._config.optim.clip_norm or math.inf
        clip_factor = min(1.0, max_norm / (grad_norm + _CLIP_EPSILON))
        factor = clip_factor / loss_scale
        if factor != 1:
            torch._foreach_mul_(list(gradients), factor)
        self.lr = self.optimizer.step(gradients, used_parameters, update=self.updates, lr_factor=self.lr_factor)
        self._update_ema()
        self.updates += 1
        self.loss_scale.update(loss_scale)
        self.spike_detector.record(grad_norm)

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Swaps the EMA's weights into the model for a while, so no second model is needed. The buffers stay."""
        self._swap_ema_weights()
        try:
            yield
        finally:
            self._swap_ema_weights()

    def describe_base(self) -> dict[str, Any] | None:
        """Returns the base's record for a checkpoint or an export, with the names of the tensors that have changed."""
        if self.base is None or self.base.record is None:
            return None
        return self.base.record.to_json() | {"changed": sorted(self.base.changed_names())}

    def copy_weights(self, base: Mapping[str, Any] | None = None) -> dict[str, dict[str, Tensor]]:
        """Returns host copies of an export's tensors, by file: `model`, and `ema` and `extra` if there are any.

        Tied weights get a copy per name. With the result of `describe_base`, the base is left out.
        """
        omitted_keys = keys_of_tensors(self.model, _unchanged_names(base)) if base else set()

        def state_dict_to_export() -> dict[str, Any]:
            return {key: value for key, value in self.model.state_dict().items() if key not in omitted_keys}

        state_dict = state_dict_to_export()
        weights = {"model": copy_to_host(dense_tensors_of(state_dict))}
        if self.ema is not None:
            with self.use_ema_weights():
                weights["ema"] = copy_to_host(dense_tensors_of(state_dict_to_export()))
        changed = [self._buffers.slots[name] for name in self._buffers.changing_names]
        if extra := extra_tensors(state_dict, changed=changed, resized=self._buffers.resized_slots()):
            weights[EXTRA_FILE_STEM] = copy_to_host(extra)
        return weights

    def is_finite(self) -> bool:
        """Returns whether the trained weights, their EMA and the optimiser's state are free of NaN and infinity."""
        tensors: list[Tensor] = [*self.parameters, *(self.ema or ())]
        tensors.extend(self._buffers.changing_values())
        tensors.extend(self.optimizer.state_tensors())
        non_empty = [tensor.detach() for tensor in tensors if tensor.numel()]
        # On the CPU, this is many times faster than a maximum norm. A NaN reaches both extremes.
        extremes = [extreme for tensor in non_empty for extreme in tensor.aminmax()]
        return bool(torch.stack(extremes).isfinite().all())

    def check_finite(self) -> None:
        """Raises Diverged if the state is not fit to be saved."""
        if not self.is_finite():
            raise Diverged(
                "The model diverged: its weights or optimiser state are not finite, so they were not saved. "
                "Run the job again with a lower optim.lr to continue from the last checkpoint."
            )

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
        if self.ema is not None:
            for index, (name, _) in enumerate(self._named_trained_parameters()):
                state_dict[f"ema/{name}"] = self.ema[index]
        return state_dict

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a stored state. Raises JobError if its parameters are not those of this model.

        A fine-tuned model must have adopted the state's base first.
        """
        if self.base is not None:
            self.base.restore(but_for=stored_names(state_dict))
        load_model_entries(self._buffers, state_dict)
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
            torch._foreach_lerp_(self.ema, list(self.parameters), 1 - ema_decay(max_decay, self.updates))

    def _swap_ema_weights(self) -> None:
        if self.ema is None:
            return
        for parameter, average in zip(self.parameters, self.ema, strict=True):
            parameter_data = parameter.data
            parameter.data = average.data
            average.data = parameter_data

    def _load_ema(self, state_dict: Mapping[str, Any]) -> None:
        if self.ema is None:
            return
        for index, (name, parameter) in enumerate(self._named_trained_parameters()):
            # If the stored run had no EMA, it starts from the weights that have just been loaded.
            self.ema[index].copy_(state_dict.get(f"ema/{name}", parameter))

    def _named_trained_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, parameter) for name, parameter in self.model.named_parameters() if parameter.requires_grad]


def _unchanged_names(base: Mapping[str, Any]) -> set[str]:
    return set(base["tensors"]).difference(base["changed"])
