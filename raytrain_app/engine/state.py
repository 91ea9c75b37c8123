"""All that training changes, and the one way in which it changes: an applied update."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedConfig, ResolvedOptim
from raytrain_app.config.schema import Guard
from raytrain_app.engine.memory import MicroBatch
from raytrain_app.engine.precision import LossScale
from raytrain_app.errors import JobError, format_differences

_SPIKE_HISTORY = 10  # norms needed before a median means anything


def learning_rate(settings: ResolvedOptim, update: int, steps: int) -> float:
    """The rate of an update, counted from 0."""
    warmup = settings.warmup_steps
    if update < warmup:
        return settings.lr * (update + 1) / warmup
    if settings.schedule == "constant":
        return settings.lr
    return settings.lr * (1 + math.cos(math.pi * (update - warmup) / max(1, steps - warmup))) / 2


def ema_decay(ceiling: float, update: int) -> float:
    """The decay of an update, counted from 0. It starts low, so that the initial weights are soon forgotten."""
    return min(ceiling, (1 + update) / (10 + update))


class Spikes:
    def __init__(self, settings: Guard) -> None:
        self._factor = settings.spike_factor
        self.norms: deque[float] = deque(maxlen=max(settings.window, _SPIKE_HISTORY))

    def add(self, norm: float) -> None:
        if self._factor:
            self.norms.append(norm)

    def limit(self) -> float:
        if not self._factor or len(self.norms) < _SPIKE_HISTORY:
            return math.inf
        return self._factor * statistics.median(self.norms) or math.inf


class TrainState:
    def __init__(self, model: nn.Module, job: ResolvedConfig, fp16: bool) -> None:
        self.model = model
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.step = 0
        self.updates = 0
        self.lr = 0.0
        self.best: float | None = None
        kind = torch.optim.AdamW if job.optim.name == "adamw" else torch.optim.SGD
        self.optimizer = kind(self.parameters, weight_decay=job.optim.weight_decay, fused=True)
        self.loss_scale = LossScale(job.train.loss_scale if fp16 else 1.0, dynamic=fp16)
        self.micro_batch = MicroBatch(job.train.micro_batch_size)
        self.spikes = Spikes(job.guard)
        self._job = job
        self.restart_ema()

    def restart_ema(self) -> None:
        self.ema = None if self._job.train.ema_decay is None else [p.detach().clone() for p in self.parameters]

    @torch.no_grad()
    def apply(self, gradients: Sequence[Tensor], used: np.ndarray, norm: float, scale: float) -> None:
        """Clips, steps and averages. `gradients` are the parameters' own, and are `scale` times too large."""
        optim, train = self._job.optim, self._job.train
        factor = min(1.0, (optim.clip_norm or math.inf) / (norm + 1e-6)) / scale
        if factor != 1:
            torch._foreach_mul_(list(gradients), factor)
        self.lr = self.optimizer.param_groups[0]["lr"] = learning_rate(optim, self.updates, train.steps)
        # A parameter that no rank used has no gradient, not a zero one, so momentum and decay leave it alone.
        idle = np.flatnonzero(~used).tolist()
        for position in idle:
            self.parameters[position].grad = None
        self.optimizer.step()
        for position in idle:
            self.parameters[position].grad = gradients[position]
        if self.ema is not None:
            torch._foreach_lerp_(self.ema, list(self.parameters), 1 - ema_decay(train.ema_decay or 0, self.updates))
        self.updates += 1
        self.loss_scale.applied(scale)
        self.spikes.add(norm)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model with its EMA weights swapped in, and its current buffers. No second model is kept."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, average in zip(self.parameters, self.ema or (), strict=False):
            parameter.data, average.data = average.data, parameter.data

    def weights(self) -> dict[str, dict[str, Tensor]]:
        """Host copies of the model's `state_dict`, as `model` and as `ema`. Tied weights get a copy per name."""
        weights = {"model": _host_copy(self.model.state_dict())}
        if self.ema is not None:
            with self.averaged():
                weights["ema"] = _host_copy(self.model.state_dict())
        return weights

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Host copies of every tensor, and the rest as JSON. The schedule and the EMA's decay follow from `updates`."""
        tensors = {f"model/{name}": tensor for name, tensor in self._model_tensors().items()}
        for position, (name, parameter) in enumerate(self._trained().items()):
            tensors |= {
                f"optimizer/{key}/{name}": value for key, value in self.optimizer.state.get(parameter, {}).items()
            }
            if self.ema is not None:
                tensors[f"ema/{name}"] = self.ema[position]
        values = {name: getattr(self, name) for name in ("step", "updates", "lr", "best")}
        return _host_copy(tensors), values | {"loss_scale": asdict(self.loss_scale), "spikes": list(self.spikes.norms)}

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        saved = {name.removeprefix("model/"): tensor for name, tensor in tensors.items() if name.startswith("model/")}
        parameters = dict(self.model.named_parameters())
        was = {name: list(tensor.shape) for name, tensor in saved.items() if not self._buffer_slot(name)}
        if changes := format_differences(was, {name: list(each.shape) for name, each in parameters.items()}):
            raise JobError(f"The model has changed since this run's checkpoint. Use a new run.name.\n{changes}")
        for name, tensor in saved.items():
            if slot := self._buffer_slot(name):
                slot[0]._buffers[slot[1]] = tensor.to(self.parameters[0].device, copy=True)  # its shape may differ
            else:
                parameters[name].copy_(tensor)
        for position, (name, parameter) in enumerate(self._trained().items()):
            for key in ("step", "exp_avg", "exp_avg_sq"):
                if (value := tensors.get(f"optimizer/{key}/{name}")) is not None:
                    like = parameter if key != "step" else parameter.new_zeros(())
                    self.optimizer.state[parameter][key] = torch.empty_like(like).copy_(value)
            if self.ema is not None:
                self.ema[position].copy_(tensors.get(f"ema/{name}", parameter))
        self.step, self.updates, self.lr, self.best = (values[name] for name in ("step", "updates", "lr", "best"))
        if self.loss_scale.dynamic and values["loss_scale"]["dynamic"]:
            self.loss_scale = LossScale(**values["loss_scale"])
        self.spikes.norms.extend(values["spikes"])

    def _model_tensors(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def _buffer_slot(self, name: str) -> tuple[nn.Module, str] | None:
        path, _, leaf = name.rpartition(".")
        with suppress(AttributeError):
            if leaf in (module := self.model.get_submodule(path))._buffers:
                return module, leaf
        return None

    def finite(self) -> bool:
        moments = (tensor for each in self.optimizer.state.values() for tensor in each.values())
        tensors = [tensor.detach() for tensor in (*self.parameters, *(self.ema or ()), *moments) if tensor.numel()]
        return bool(torch.stack(torch._foreach_norm(tensors, math.inf)).isfinite().all())


def _host_copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
